"""The pass that hides the collectives of tensor parallelism behind products, and the price of fused ops."""

import contextlib
from unittest import mock

import pytest
import torch
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.tensor import Shard

import autoshard
from autoshard.passes import chunks
from tests.late import late_collectives
from tests.planner.test_memory import Stack
from tests.stepping import batch, llama
from tests.twins import Watch, close, on_ranks, parallelize, step_both

H100 = autoshard.CostModel.preset("h100")
WITHOUT = tuple(name for name in autoshard.PASSES if name != "overlap")
COLUMNS, ROWS = ("q", "k", "v", "gate", "up"), ("o", "down")
TENSOR_PARALLEL = {f"*.{name}_proj.weight": (Shard(name in ROWS),) for name in (*COLUMNS, *ROWS)}


class QuickLinks(autoshard.CostModel):
    """Every op is worth splitting, and every collective worth hiding."""

    def op_time(self, op):
        return 1e-6 * op.flops * (op.kind != "pointwise") + 1e-12 * op.bytes

    def collective_time(self, collective):
        return 1e-9 * max(collective.bytes - 1024, 0) + 1e-12 * (collective.bytes != 1024)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    ("backend", "rows", "recomputes"),
    [("eager", 1, False), ("eager", 1, True), ("inductor", 1, False), ("eager", 2, True)],
)
@on_ranks(2)
def test_chunks_give_the_same_numbers(mesh, backend, rows, recomputes):
    twin, whole, counts = llama(3), batch(0, rows, length=16), []
    if recomputes:
        twin.gradient_checkpointing_enable({"use_reentrant": False})
    options = {"batch_axes": (), "constraints": TENSOR_PARALLEL, "cost_model": QuickLinks.preset("cpu", overlap=0.9)}
    for passes in (WITHOUT, autoshard.PASSES)[backend != "eager" :]:
        with (
            mock.patch.object(chunks, "LEAST_WIDTH", 1),
            late_collectives() if backend == "eager" else contextlib.nullcontext(),
        ):
            parallel = parallelize(twin, mesh, backend=backend, passes=passes, **options)
            ours, theirs = parallel(**whole).loss, twin(**whole).loss
            close(ours, theirs)
            torch.autograd.backward([ours, theirs])
            with Watch() as watch:
                parallel(**whole)
            step_both(parallel, twin)
        counts.append(len(watch.collectives))
    assert counts[-1] >= 3 * 4 * 2 and counts == sorted(set(counts))  # each block has two products to chunk, or more


def test_it_shortens_a_tensor_parallel_step_within_the_budget():
    with torch.device("meta"):
        model, examples = Stack(4, 8192), (torch.empty(8192, 8192),)
    options = {"batch_axes": ("dp",), "cost_model": H100, "mixed_precision": MixedPrecisionPolicy(torch.bfloat16)}
    plain = autoshard.make_plan(model, (2, 8), examples, passes=WITHOUT, **options)
    before, after = (plan.baselines["FSDP+TP"] for plan in (plain, plain.replan(passes=autoshard.PASSES)))
    assert after.step_time < 0.97 * before.step_time
    assert plain.replan(passes=autoshard.PASSES, memory_budget=before.peak_memory).baselines["FSDP+TP"].fits


def test_pointwise_ops_are_priced_as_fused_unless_the_backend_is_eager():
    with torch.device("meta"):
        model = torch.nn.Sequential(torch.nn.Linear(8, 4096), *(torch.nn.Tanh() for _ in range(8)))
        examples = (torch.empty(2**15, 8),)

    def pointwise(**options):
        with torch.no_grad():
            plan = autoshard.make_plan(model, (1,), examples, cost_model=H100, **options)
        return sum(span.time for span in plan.spans if span.kind == "pointwise")

    assert pointwise() == pytest.approx(pointwise(backend="eager") / 8, rel=0.25)
