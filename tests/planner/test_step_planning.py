"""Plans for whole steps: the schedules, the cuts, their memory, and the search over meshes."""

import contextlib
import dataclasses
import itertools
import json
from collections import Counter

import pytest
import torch
import transformers as hf
from torch.distributed.fsdp import MixedPrecisionPolicy

import autoshard
from autoshard._torch import pipelining
from autoshard.cli import main
from autoshard.costs.optimizers import optimizer_cost
from autoshard.plan.pipeline import StageTimes, end_of, simulate_schedule
from autoshard.planner.saved_plan import recount_memory
from tests.planner.test_memory import Peak, Stack
from tests.stepping import forced_schedule, llama, mixtral, own_rows, with_pipeline
from tests.twins import FreeLinks, on_ranks, parallelize, refused

GPUS = {"cost_model": autoshard.CostModel.preset("h100"), "mixed_precision": MixedPrecisionPolicy(torch.bfloat16)}
SIZES = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 16, "max_position_embeddings": 2048}


def on_meta(layers, rows, vocabulary=1024):
    with torch.device("meta"):
        ids = torch.zeros(rows, 2048, dtype=torch.long)
        config = hf.LlamaConfig(num_hidden_layers=layers, vocab_size=vocabulary, **SIZES)
        return hf.LlamaForCausalLM(config), {"input_ids": ids, "labels": ids}


def test_every_schedule_finishes_and_has_the_textbook_bubble():
    for ranks, each, microbatches, trains in itertools.product((2, 3, 4), (1, 2, 3), range(1, 13), (False, True)):
        played = simulate_schedule([StageTimes((1, 2), (0, 0))] * (ranks * each), [0] * ranks, microbatches, trains)
        assert [len(row) for row in played] == [each * microbatches * (1 + trains)] * ranks
        rows = pipelining.actions_with_transfers(ranks, each, microbatches, 1 + trains)
        passes = [[action for kind, action in row if kind == pipelining.RUN] for row in rows]
        assert passes == pipelining.actions(ranks, each, microbatches, 1 + trains)
        transfers = Counter(kind for row in rows for kind, _ in row if kind != pipelining.RUN)
        assert list(transfers.values()) == [(ranks * each - 1) * microbatches * (1 + trains)] * 2
        if trains and not microbatches % ranks:
            assert played[0][-1].start + 2 == 3 * (each * microbatches + ranks - 1)


def test_every_zero_bubble_schedule_finishes_and_has_a_smaller_bubble():
    for ranks, each, microbatches in itertools.product((2, 3, 4), (1, 2, 3), range(1, 13)):
        whole, split = (
            simulate_schedule([StageTimes(compute, (0, 0))] * (ranks * each), [0] * ranks, microbatches)
            for compute in [(1, 2), (1, 1, 1)]
        )
        for row in split:
            starts = {item.action: item.start for item in row}
            assert len(starts) == 3 * each * microbatches
            assert all(starts[a._replace(phase=a.phase - 1)] < start for a, start in starts.items() if a.phase)
        rows = pipelining.actions_with_transfers(ranks, each, microbatches, 3)
        assert sum(kind == pipelining.SEND for row in rows for kind, _ in row) == 2 * (ranks * each - 1) * microbatches
        if not microbatches % ranks:
            assert end_of(split) - 3 * each * microbatches <= (end_of(whole) - 3 * each * microbatches) * 2 / 3


@pytest.mark.slow
def test_a_large_head_gets_a_stage_with_fewer_blocks():
    model, batch = on_meta(12, 7, vocabulary=2**17)
    plan = autoshard.make_plan(model, (4, 1), None, batch, pipeline_axis="pp", microbatches=7, **GPUS)
    times = [sum(stage.compute) for stage in plan.stages]
    assert "interleaved" not in plan.schedule and [stage.blocks for stage in plan.stages] == [4, 4, 4, 0]
    assert max(times) < 1.35 * min(times)
    assert plan.parameters["lm_head.weight"].holders == (3,) and plan.axis_names == ("pp", "dp")
    assert sum(plan.times.values()) - plan.times["hidden communication"] == pytest.approx(plan.step_time)
    with pytest.raises(autoshard.MemoryBudgetError) as refusal:
        plan.replan(memory_budget="1GiB")
    lean = plan.replan(memory_budget=refusal.value.smallest)
    assert max(stage.peak_memory for stage in lean.stages) == lean.peak_memory <= refusal.value.smallest


@pytest.mark.parametrize("steps", [{}, {"microbatches": 4}, {"microbatches": 4, "pipeline_axis": "pp"}])
def test_a_stored_plans_memory_is_counted_again_as_it_was_planned(steps):
    with torch.device("meta"):
        plan = autoshard.make_plan(Stack(4), (2, 1), torch.empty(64, 64), **steps)
    analysis = plan.solver.planner.analysis_for(plan.decisions)
    same, holds_more = recount_memory(plan, analysis, plan.options)
    assert not holds_more and (same.memory, same.spans, same.stages) == (plan.memory, plan.spans, plan.stages)
    more, holds_more = recount_memory(
        plan, analysis, dataclasses.replace(plan.options, optimizer=optimizer_cost(3, {}))
    )
    assert holds_more and more.peak_memory > plan.peak_memory
    assert all(after.memory > before.memory for before, after in zip(plan.spans, more.spans, strict=True))


def test_a_zero_bubble_schedule_is_left_out_where_it_does_not_pay():
    model, batch = on_meta(4, 128)
    plan = autoshard.make_plan(model, {"pp": 2}, None, batch, pipeline_axis="pp", microbatches=128, **GPUS)
    assert plan.schedule == "1F1B"


def test_interleaving_is_chosen_where_the_bubble_is_large():
    model, batch = on_meta(16, 4)
    plan = autoshard.make_plan(model, {"pp": 4}, None, batch, pipeline_axis="pp", microbatches=4, **GPUS)
    assert plan.schedule == "interleaved zero-bubble 1F1B" and plan.times["bubble"] < 0.15 * plan.step_time
    slow = autoshard.CostModel.preset("h100", intra_node={"bandwidth": 1e9})
    assert "interleaved" not in plan.replan(cost_model=slow).schedule


@pytest.mark.slow
def test_the_search_finds_a_pipeline_for_a_slow_network_and_its_plan_can_be_applied():
    model, batch = on_meta(8, 1)
    options = GPUS | {"cost_model": autoshard.CostModel.preset("h100", node_size=2, inter_node={"bandwidth": 2e9})}
    ranking = autoshard.search_meshes(model, 8, None, batch, global_batch=32, microbatches="auto", **options)
    best, times = ranking.best, [item.plan.step_time for item in ranking.candidates if item.plan]
    assert best.pipeline_axis == "pp" and best.microbatches > 1 and times == sorted(times)
    assert any(not item.plan.stages for item in ranking.candidates if item.plan)
    assert any(name.startswith("3D") for name in best.baselines) and best.tokens == 32 * 2048
    assert f"microbatches={best.microbatches}" in str(ranking)
    options |= {"batch_axes": best.batch_axes, "pipeline_axis": "pp", "microbatches": best.microbatches}
    mesh, batch = dict(zip(best.axis_names, best.mesh_shape, strict=True)), on_meta(8, best.rows)[1]
    again = autoshard.make_plan(model, mesh, None, batch, **options)
    assert (again.decisions.fingerprint, again.inputs) == (best.decisions.fingerprint, best.inputs)
    assert again.step_time == pytest.approx(best.step_time, rel=0.03)
    for changes, text in [({"join_batches": False}, "join_batches"), ({"pipeline_axis": "pp"}, "one mesh")]:
        with refused(text):
            autoshard.search_meshes(model, 8, None, batch, microbatches=2, **changes)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "changes", "budget"),
    [
        (lambda rows: on_meta(8, rows), {"node_size": 2, "inter_node": {"bandwidth": 2e9}}, None),
        (lambda rows: on_meta(8, rows), {}, "6GiB"),
        (lambda rows: on_meta(4, rows, vocabulary=2**16), {"intra_node": {"bandwidth": 10e9}}, None),
    ],
    ids=["slow network", "tight budget", "slow links and a large head"],
)
def test_the_estimate_keeps_the_best_mesh_and_count_of_microbatches(build, changes, budget):
    options = GPUS | {"cost_model": autoshard.CostModel.preset("h100", **changes), "memory_budget": budget}
    options |= {"offload": False}
    model, batch = build(1)
    best = autoshard.search_meshes(model, 4, None, batch, global_batch=8, microbatches="auto", **options).best
    for pp, dp, tp in [(1, 4, 1), (1, 2, 2), (1, 1, 4), (2, 2, 1), (2, 1, 2), (4, 1, 1)]:
        axes = {"batch_axes": ("dp",), "pipeline_axis": "pp" if pp > 1 else None}
        mesh = {name: ranks for name, ranks in {"pp": pp, "dp": dp, "tp": tp}.items() if ranks > 1 or name == "dp"}
        for count in [count for count in (1, 2, 4, 8) if count * dp <= 8 and tp <= options["cost_model"].node_size]:
            with contextlib.suppress(autoshard.MemoryBudgetError):
                plan = autoshard.make_plan(model, mesh, None, build(8 // dp)[1], microbatches=count, **axes, **options)
                assert best.step_time < 1.03 * plan.step_time, (best.mesh_shape, best.microbatches, mesh, count)


@pytest.mark.slow
def test_the_command_line_plans_a_global_batch(tmp_path, capsys):
    on_meta(4, 1)[0].config.to_json_file(config := tmp_path / "config.json")
    saved = str(tmp_path / "plan.json")
    assert not main(
        ["plan", str(config), "--devices", "2", "--global-batch", "8", "--memory", "4GiB", "--save", saved, "--json"]
    )
    figures = json.loads(capsys.readouterr().out)
    assert figures["microbatches"] > 1 and len(figures["meshes"]) > 1
    assert not main(["price", saved, "--hardware", "a100"]) and "forward_backward" in capsys.readouterr().out
    assert not main(["plan", str(config), "--mesh", "2x2", "--pipeline", "--batch", "4"])
    assert "1F1B" in capsys.readouterr().out
    assert main(["plan", str(config), "--mesh", "2", "--global-batch", "8"]) and "--devices" in capsys.readouterr().err


@pytest.mark.slow
def test_experts_are_found_at_any_global_batch():
    """Their sorting is tried on fewer keys than a billion."""
    with torch.device("meta"):
        model, ids = mixtral(2), torch.zeros(2**19, 2**10, dtype=torch.long)
    plan = autoshard.make_plan(model, (1,), None, {"input_ids": ids, "labels": ids}, memory_budget=2**60, **GPUS)
    assert plan.solver.planner.analysis.expert_weights


@pytest.mark.slow
@pytest.mark.parametrize(("shape", "zero_bubble"), [*itertools.product([(2,), (2, 2)], [False, True])])
@on_ranks()
def test_each_ranks_peak_is_as_predicted(mesh, zero_bubble):
    mesh, ids = with_pipeline(mesh), torch.randint(48, (16, 256))
    options = {"param_fraction": 0.3, "memory_budget": "1GiB"} if mesh.ndim > 1 else {}
    parallel = parallelize(
        llama(), mesh, pipeline_axis="pp", microbatches=4, cost_model=FreeLinks.preset("cpu"), **options
    )
    optimizer, mine = torch.optim.AdamW(parallel.parameters()), own_rows(mesh, {"input_ids": ids, "labels": ids})
    for _ in range(3):
        state = [value for entries in optimizer.state.values() for value in entries.values()]
        with forced_schedule(zero_bubble), Peak([*parallel.parameters(), *state]) as live:
            parallel.forward_backward(**mine)
            optimizer.step()
            optimizer.zero_grad()
    predicted = parallel.plan.stages[mesh.get_local_rank("pp")].peak_memory
    assert 0.85 * predicted < live.bytes <= predicted
    profile = autoshard.profile(parallel, lambda: parallel.forward_backward(**mine), steps=1, warmup=0)
    assert profile.ops["matmul"].measured > 0 < profile.ops["matmul"].predicted
