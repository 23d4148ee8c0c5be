"""What one rank does alone, or fails to do, neither hangs the others nor loses weights."""

import contextlib
import io
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import Replicate

import autoshard
from autoshard import unreported
from autoshard.params import state_dict
from tests.stepping import with_pipeline
from tests.twins import (
    FreeLinks,
    Net,
    close,
    gather,
    mlp,
    on_ranks,
    parallelize,
    place,
    refused,
    rows,
    step_both,
    train_both,
)

WHOLE = {"join_batches": False, "constraints": {"*": (Replicate(),)}}
ALONE = {
    "traced": mlp,
    "with eager parts": lambda: Net(lambda s, x: s.net(x if x.max() < 1e9 else -x), net=mlp()),
    "with dropout off": lambda: nn.Sequential(mlp(), nn.Dropout()),
}


@pytest.mark.parametrize("name", ALONE)
@on_ranks(2)
def test_one_rank_evaluates_whole_weights_alone(mesh, name):
    twin, x = ALONE[name]().eval(), torch.randn(4, 8)
    parallel = parallelize(twin, mesh, **WHOLE)
    for length in (3, 5):
        train_both(mesh, parallel, twin, x)
        if place(mesh) == length % 4 // 2:
            with torch.no_grad():
                close(parallel(given := torch.randn(length, 8)), twin(given))
        dist.barrier(mesh.get_group())


@pytest.mark.parametrize("way", ["save", "state_dict", "full_state_dict"])
@on_ranks(2)
def test_weights_from_two_steps_are_never_exported(mesh, way, tmp_path):
    model = parallelize(mlp(), mesh, param_fraction=0.6)
    optimizer = torch.optim.AdamW(model.parameters())
    for steps in (True, place(mesh) == 0):
        autoshard.save(tmp_path / "run", model, optimizer)
        earlier = model.full_state_dict()
        model(torch.randn(2, 8)).sum().backward()
        if steps:
            optimizer.step()
    with refused("Only some ranks have finished"):
        autoshard.save(tmp_path / "run", model, optimizer) if way == "save" else getattr(model, way)()
    autoshard.load(tmp_path / "run", model, optimizer)
    close(model.full_state_dict(), earlier, 0)


@pytest.mark.parametrize("way", ["an error in the step", "an update by hand"])
@on_ranks(2)
def test_weights_that_one_rank_has_not_updated_are_never_saved(mesh, way, tmp_path):
    model, x = parallelize(mlp(), mesh, param_fraction=0.6), torch.randn(2, 8)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    autoshard.save(tmp_path / "run", model)
    model(x).sum().backward()
    if way == "an error in the step":
        broken = mock.patch("torch.optim.sgd.sgd", fail) if place(mesh) else contextlib.nullcontext()
        with contextlib.suppress(OSError), broken:
            optimizer.step()
    elif place(mesh) == 0:
        with torch.no_grad():
            for parameter in model.parameters():
                parameter -= parameter.grad
    with refused("Only some ranks have finished"):
        autoshard.save(tmp_path / "run", model)
    autoshard.load(tmp_path / "run", model)
    model(x)


@on_ranks(2)
def test_shards_that_one_rank_has_pickled_end_in_an_error(mesh):
    model, x = parallelize(mlp(), mesh, torch.randn(2, 8), param_fraction=0.6), torch.randn(2, 8)
    torch.save(model.state_dict(), io.BytesIO())
    model(x)
    copies = {key: value.clone() for key, value in model.state_dict().items()}
    if place(mesh) == 1:
        torch.save(copies, io.BytesIO())
    with refused("Only some ranks have saved"):
        model(x)
    if place(mesh) == 0:
        with mock.patch.object(state_dict, "_PATIENCE", 0.1):
            with refused("only this rank's shards"):
                model.state_dict()
            with pytest.warns(autoshard.AutoshardWarning, match="only this rank's shards"):
                torch.save(copies, io.BytesIO())
    dist.barrier(mesh.get_group())
    model.load_state_dict(copies)  # which says nothing about the file
    assert would_fail_at_exit() == (place(mesh) == 0)
    with refused("Only some ranks have saved"):
        model(x)
    torch.save(model.state_dict(), io.BytesIO())
    assert not would_fail_at_exit()
    model(x)


def would_fail_at_exit():
    with mock.patch("os._exit") as leave:
        unreported.exit_if_any()
    return leave.called


def fail(*_, **__):
    raise OSError("a hook has failed")


@pytest.mark.parametrize("where", ["loss", "parameter", "input"])
@on_ranks(2)
def test_all_ranks_skip_the_batch_whose_backward_failed_on_one(mesh, where):
    twin, batches, done = nn.Sequential(mlp(), mlp(), mlp()), torch.randn(4, 4, 8), []
    parallel = parallelize(twin, mesh, param_fraction=0.6)
    for index, whole in enumerate(batches):
        with contextlib.ExitStack() as hooks, contextlib.suppress(OSError, autoshard.AutoshardError):
            parallel.zero_grad()
            loss = parallel(x := rows(mesh, whole).requires_grad_(where == "input")).sin().mean()
            if index == 1 and place(mesh) == 1:
                tensor = {"loss": loss, "input": x, "parameter": parallel.get_parameter("2.2.weight")}[where]
                hooks.enter_context(tensor.register_hook(fail))
            loss.backward()
            twin(whole).sin().mean().backward()
            step_both(parallel, twin)
            done.append(index)
    assert done == [0, 2, 3]


@pytest.mark.parametrize("stage", [0, 1])
@on_ranks(2)
def test_a_stage_that_raises_fails_the_others_and_can_be_saved(mesh, stage, tmp_path):
    def forward(s, tokens, labels):
        return nn.functional.cross_entropy(s.net(s.embed(tokens)), labels)

    twin = Net(forward, embed=nn.Embedding(8, 8), net=nn.Sequential(*[mlp() for _ in range(4)]))
    options = {"pipeline_axis": "pp", "microbatches": 4, "cost_model": FreeLinks.preset("cpu")}
    parallel, good = parallelize(twin, with_pipeline(mesh), **options), torch.arange(8)
    parallel.forward_backward(good, good)
    bad, start = [good, good], time.monotonic()
    bad[stage] = good + 1  # out of range in the last microbatch
    with refused("A stage of the pipeline failed"):
        parallel.forward_backward(*bad)
    assert gather(mesh, torch.tensor(time.monotonic() - start)[None]).max() < 60  # the timeout is 30 minutes
    autoshard.save(tmp_path / "run", parallel)
    parallel.zero_grad()
    close(parallel.forward_backward(good, good), loss := twin(good, good))
    loss.backward()
    step_both(parallel, twin)
