"""Errors, NaNs and profiler spans lead back to the model's modules and lines."""

import inspect
import re
import warnings

import pytest
import torch
from torch import nn
from torch.profiler import record_function

import autoshard
from autoshard.errors import show_bytes
from tests.twins import FreeLinks, Net, close, on_ranks, parallelize, place, refused


@torch.library.custom_op("test_debugging::workspace", mutates_args=())
def workspace(x: torch.Tensor, size: torch.Tensor) -> torch.Tensor:
    torch.empty(int(size), dtype=torch.uint8)
    return x.clone()


workspace.register_fake(lambda x, size: torch.empty_like(x))
workspace.register_autograd(lambda ctx, grad: (grad, None))


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("floor", torch.tensor(1.0))
        self.register_buffer("order", torch.arange(16))
        self.register_buffer("size", torch.tensor(1))

    def forward(self, x):
        x = x[:, self.order] * 2  # indexing
        x = workspace(x, self.size)  # allocating
        return (x.square() * self.floor + self.floor).sqrt()  # root


class Block(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.up, self.gate, self.down = nn.Linear(8, 16), Gate(), nn.Linear(16, 8)
        self.drop = nn.Dropout(dropout)

    def forward(self, x):
        with record_function("widen"):
            hidden = self.gate(self.up(x))
        with record_function("narrow"):
            return x + self.down(self.drop(hidden))


class Stack(nn.Module):
    def __init__(self, dropout=0.0, branches=False):
        super().__init__()
        self.layers, self.branches = nn.ModuleList(Block(dropout) for _ in range(4)), branches

    def forward(self, x):
        with record_function("trunk"):
            for number, layer in enumerate(self.layers):
                with record_function(f"turn {number}"):
                    x = layer(x) if not self.branches or x.numel() + x.isinf().sum() else x
        return x.square().mean()


def where(layer, marker):
    lines, first = inspect.getsourcelines(Gate.forward)
    line = first + next(number for number, text in enumerate(lines) if text.endswith(f"# {marker}\n"))
    return re.escape(f"layers.{layer}.gate at {__file__}:{line} ")


def prepared(mesh, twin=None, **options):
    model, x = parallelize(twin or Stack(), mesh, **{"param_fraction": 0.6} | options), torch.randn(4, 8)
    model.forward_backward(x)
    model.zero_grad()
    return model, x


WAYS = {
    "eager": {},
    "inductor": {"backend": "inductor"},
    "whole": {"backend": "inductor", "fold": False},
    "pass": {"passes": [lambda module: None]},
    "parts": {"twin": Stack(branches=True), "join_batches": False},
    "microbatches": {"microbatches": 2, "join_batches": False},
}


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("way", WAYS)
@on_ranks(2)
def test_errors_and_nans_name_the_module_and_the_line(mesh, way):
    model, x = prepared(mesh, **WAYS[way])
    model.layers[2].gate.order[3] = 99
    with pytest.raises((IndexError, RuntimeError), match=f"(?s)out of bounds.*forward pass of {where(2, 'indexing')}"):
        model.forward_backward(x)
    model.layers[2].gate.order[3] = 3

    model.layers[1].gate.size.fill_(2**60)
    advice = rf".*predicts a peak of {show_bytes(model.plan.peak_memory)} \(.*parameters.*memory_budget=\"[\d.]+KiB\""
    with pytest.raises(RuntimeError, match=f"(?s)allocate.*{where(1, 'allocating')}{advice}"):
        model.forward_backward(x)
    model.layers[1].gate.size.fill_(1)

    model.layers[2].gate.floor.fill_(-1)
    with (
        torch.autograd.set_detect_anomaly(True),
        pytest.warns(autoshard.AutoshardWarning, match=rf"{where(2, 'root')}\(aten.sqrt\) made a NaN"),
        pytest.raises(RuntimeError, match="PowBackward" if way == "parts" else rf"In forward, {where(2, 'root')}"),
    ):
        model.forward_backward(x)


@pytest.mark.parametrize("options", [{}, {"batch_axes": (), "cost_model": FreeLinks()}], ids=["rows", "widths"])
@on_ranks(2)
def test_a_nan_that_backward_makes_is_traced_too(mesh, options):
    model, x = prepared(mesh, **options)
    with torch.no_grad(), torch.autograd.set_detect_anomaly(True), pytest.warns(autoshard.AutoshardWarning):
        model(x * torch.nan)  # which has no bearing on the next call
    model.layers[1].gate.floor.zero_()
    loss = model(x)
    with torch.autograd.set_detect_anomaly(True), refused(rf"values. In backward, {where(1, 'root')}.* made a NaN"):
        loss.backward()


@on_ranks(2)
def test_a_nan_in_one_ranks_rows_stops_all_ranks(mesh):
    model, x = prepared(mesh)
    x[0, 0] = torch.nan if place(mesh) else 0
    with torch.autograd.set_detect_anomaly(True), warnings.catch_warnings(action="ignore"):
        with refused(r"layers.0.up at .* read a NaN.*came from an input" if place(mesh) else "another rank"):
            model(x).backward()
        model.zero_grad()
        model(x.nan_to_num()).backward()


@on_ranks(2)
def test_anomaly_mode_and_the_profiler_change_no_result(mesh):
    model, x = prepared(mesh, Stack(dropout=0.5), backend="inductor")

    def gradients(forward, backward):
        model.zero_grad()
        torch.manual_seed(1)
        with forward():
            loss = model(x)
        with backward():
            loss.backward()
        return [parameter.grad.to_local() for parameter in model.parameters()]

    def anomaly():
        return torch.autograd.set_detect_anomaly(True)

    usual = gradients(torch.enable_grad, torch.enable_grad)
    close(gradients(torch.profiler.profile, anomaly), usual, 0)
    close(gradients(anomaly, torch.profiler.profile), usual, 0)


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("way", ["eager", "inductor", "parts", "microbatches", "pass"])
@on_ranks(2)
def test_a_profile_has_the_blocks_and_the_users_spans(mesh, way):
    model, x = prepared(mesh, **WAYS[way])
    with torch.profiler.profile() as profile:
        model.forward_backward(x)

    def spans_around(event):
        while event := event.cpu_parent:
            yield from [event.name] if re.match("trunk|turn|layers|widen|narrow", event.name) else []

    products = [event for event in profile.events() if event.name in ("aten::mm", "aten::addmm")]
    forward = {("trunk", f"turn {n}", f"layers.{n} forward", s) for n in range(4) for s in ("widen", "narrow")}
    backward = {(f"layers.{n} backward",) for n in range(4)}
    found = {tuple(spans_around(event))[::-1] for event in products}
    assert found == forward | backward, sorted(found)


@pytest.mark.parametrize("fold", [True, False])
@on_ranks(2)
def test_numbered_modules_that_are_not_compiled_as_blocks_have_spans_too(mesh, fold):
    twin = Net(lambda net, x: net.layers(x).sum(), layers=nn.Sequential(*(nn.Linear(8, 8) for _ in range(3))))
    model, x = prepared(mesh, twin, fold=fold)
    with torch.profiler.profile() as profile:
        model.forward_backward(x)
    wanted = {f"layers.{number} {phase}" for number in range(3) for phase in ("forward", "backward")}
    assert wanted <= {event.name for event in profile.events()}
