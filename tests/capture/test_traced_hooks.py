"""Under join_batches=False, a hook is traced if a program can stand for it, and otherwise runs on every call."""

import logging
import time
import warnings

import peft
import pytest
import torch
from torch import nn

from tests.jobs import tiny_llama
from tests.twins import Net, beside_ddp, close, mlp, on_ranks, quiet, train_like_ddp


def stack():
    return Net(lambda s, x: s.net(x), net=nn.Sequential(*(mlp() for _ in range(3))))


def vectors(n):
    return {"x": torch.randn(n + 1, 8)}


def _halved(tensor):
    return tensor / 2


def pure_hooks(model, state):
    model.net[0].register_forward_pre_hook(lambda module, args: (args[0].clamp(max=state["most"]),))
    model.net[1].register_forward_hook(lambda module, args, out: state["kept"].append(out.detach().mean()))
    model.net[2].register_full_backward_hook(lambda module, ins, outs: (_halved(ins[0]),))
    for block in model.net:
        block[1].register_forward_hook(lambda module, args, out: out * 2 if isinstance(out, torch.Tensor) else None)


@on_ranks(2)
def test_hooks_that_only_compute_and_keep_tensors_cause_no_eager_part(mesh):
    parallel, ddp = beside_ddp(stack(), mesh)
    states = [{"most": 0.5, "kept": []} for _ in range(2)]
    for model, state in zip((parallel, ddp.module), states, strict=True):
        pure_hooks(model, state)
    with quiet():
        train_like_ddp(mesh, parallel, ddp, vectors)
        for state in states:
            state["most"] = 0.1
        train_like_ddp(mesh, parallel, ddp, vectors, steps=1)
    assert parallel.plan.eager == [] and len(states[0]["kept"]) == 4
    close(*(state["kept"] for state in states))


def _log(state):
    logging.getLogger(__name__).debug("called")


def _count(state):
    state["calls"] += 1


def _swallow(state):
    try:  # noqa: SIM105
        print("called", file=state["file"])
    except Exception:
        pass


class Sink:
    def __init__(self):
        self.lines = 0

    def write(self, text):
        self.lines += text == "\n"


EFFECTS = {
    "a counter": _count,
    "a list": lambda state: state["list"].append("called"),
    "a counter in a list": lambda state: state["counts"].__setitem__(0, state["counts"][0] + 1),
    "print": lambda state: print("called", file=state["file"]),
    "print in a try": _swallow,
    "logging": _log,
    "the clock": lambda state: time.perf_counter(),
}


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("name", EFFECTS)
@on_ranks(2)
def test_a_hook_with_a_side_effect_runs_once_in_each_call_until_it_is_removed(mesh, name):
    parallel, ddp = beside_ddp(stack(), mesh)
    states = [{"calls": 0, "list": [], "counts": [0], "file": Sink()} for _ in range(2)]
    handles = [
        model.net[1][0].register_forward_hook(lambda *args, state=state: EFFECTS[name](state) and None)
        for model, state in zip((parallel, ddp.module), states, strict=True)
    ]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        train_like_ddp(mesh, parallel, ddp, vectors)
    assert [part.module for part in parallel.plan.eager] == ["net.1.0"] and "hook" in parallel.plan.eager[0].reason
    assert states[0] | {"file": states[0]["file"].lines} == states[1] | {"file": states[1]["file"].lines}
    for handle in handles:
        handle.remove()
    train_like_ddp(mesh, parallel, ddp, vectors, steps=1)
    assert parallel._engine.builder.traces == 1


@pytest.mark.slow
@on_ranks(2)
def test_a_hook_that_reads_the_step_is_not_traced_for_ever(mesh):
    parallel, ddp = beside_ddp(stack(), mesh)
    schedule = {"step": 0}
    for model in (parallel, ddp.module):
        model.net[1].register_forward_hook(lambda module, args, out: out / (1 + schedule["step"]))
    for schedule["step"] in range(7):
        train_like_ddp(mesh, parallel, ddp, vectors, steps=1)
    assert parallel._engine.builder.traces <= 4 and "schedule" in parallel.plan.eager[0].reason


@on_ranks(2)
def test_transformers_hook_for_checkpointing_with_adapters(mesh):
    lm = tiny_llama(num_hidden_layers=2, use_cache=False)
    lm = peft.get_peft_model(lm, peft.LoraConfig("CAUSAL_LM", r=2, init_lora_weights=False)).train()
    parallel, ddp = beside_ddp(lm, mesh)
    for model in (parallel._model, ddp.module):
        model.enable_input_require_grads()
        model.gradient_checkpointing_enable()

    def tokens(n):
        ids = torch.randint(33, (2, 4 + n))
        return {"input_ids": ids, "labels": ids}

    with quiet():
        train_like_ddp(mesh, parallel, ddp, tokens)
    assert parallel.plan.eager == []
