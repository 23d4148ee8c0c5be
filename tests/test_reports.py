import dataclasses
import io
import itertools
import json
import re

import pytest
import torch
from rich.console import Console
from torch import nn
from torch.distributed.tensor import Replicate, Shard

import autoshard
from autoshard import AutoshardError, CostModel, MemoryBudgetError, Plan
from autoshard.errors import show_bytes
from autoshard.plan.record import Fallback
from autoshard.report.names import fold
from autoshard.report.words import show_time
from report_cases import MARKUP, Stack, markup_plan, plan_stack, stack, stack_plan


def line_with(text, start):
    (line,) = [line for line in str(text).splitlines() if line.startswith(start)]
    return line


def test_the_report_speaks_in_the_users_names():
    plan = stack_plan()
    text = str(plan)
    assert "tensor parallel (layers column-then-row)" in text
    assert f"{show_time(plan.step_time)} predicted" in text
    assert f"{show_bytes(plan.peak_memory)} predicted peak" in text
    assert line_with(text, "layers.*.up.weight").split()[1:5] == ["3", "16384x4096", "Shard(0)", "Shard(0)"]
    for name, baseline in plan.baselines.items():
        assert show_time(baseline.step_time) in line_with(text, f"{name} ")
    assert all(item.kind in text for item in plan.collectives)
    assert not re.search(r"primals|mm_\d|\x1b", text)
    assert sum(plan.times.values()) - plan.times["hidden communication"] == pytest.approx(plan.step_time)
    assert sum(span.time for span in plan.spans) == pytest.approx(plan.times["compute"] + plan.times["optimizer"])
    assert all(item.exposed <= item.time for item in plan.collectives)


def test_the_report_names_splits_in_the_order_in_which_they_run():
    plan, other = stack_plan(), {"row": "column", "column": "row", "": ""}
    swapped = {name: item._replace(splits=tuple(map(other.get, item.splits))) for name, item in plan.parameters.items()}
    for parameters in (swapped, dict(reversed(swapped.items()))):
        assert "layers row-then-column" in str(dataclasses.replace(plan, parameters=parameters))


def test_the_report_counts_recomputed_blocks():
    free = plan_stack((2,), 2**16)
    assert "nothing recomputed" in str(free)
    tight = free.replan(memory_budget=int(0.8 * free.peak_memory), baselines=False)
    assert any(span.recomputed for span in tight.spans)
    assert re.search(r"[1-3] of [23] blocks recomputed", str(tight))


def test_any_report_fits_in_60_lines():
    plan = stack_plan()
    item, collective = next(iter(plan.parameters.values())), plan.collectives[0]
    crowded = dataclasses.replace(
        plan,
        inputs=("float32[8, 4096]",) * 200,
        parameters={f"p{'x' * index}": item._replace(local_bytes=index) for index in range(300)},
        collectives=[collective._replace(axes=(f"axis{index}",)) for index in range(40)],
        fallbacks=[Fallback(f"my.op{index}", 1, 1e-3, 0, "head", "model.py:3") for index in range(20)],
    )
    text = str(crowded)
    assert len(text.splitlines()) == 60
    assert "smaller parameters" in text and "17 other ops" in text and "others" in text


def test_folded_names_claim_only_their_members():
    names = [f"layers.{layer}.experts.{expert}.w" for layer in range(6) for expert in range(2)]
    assert list(fold(dict.fromkeys(names), names)) == ["layers.*.experts.*.w"]
    kinds = {name: name.split(".")[1] in "0125" for name in names}
    assert list(fold(kinds, names)) == ["layers.{0-2,5}.experts.{0-1}.w", "layers.{3-4}.experts.{0-1}.w"]
    assert list(fold(dict.fromkeys(names[:3]), names)) == ["layers.0.experts.{0-1}.w", "layers.1.experts.0.w"]


def test_names_stay_text_in_a_terminal():
    plan = markup_plan()
    console = Console(file=io.StringIO(), force_terminal=True, width=300)
    console.print(plan)
    for text in (str(plan), console.file.getvalue()):
        assert all(name in text for name in MARKUP[:3])
        assert "\x1b[2J" not in text and r"\x1b[2J\n$title" in text
    assert "not possible" not in plan.explain(f"{MARKUP[0]}.weight")


def test_explain_names_the_cause_and_prices_the_alternatives():
    plan = plan_stack((4,), constraints={"layers.*.up.weight": (Replicate(),)})
    text = plan.explain("layers.1.down.weight")
    assert re.search(r"all_reduce +dp +forward +activations .* tests.report_cases.py:\d+", text)
    kept = {"layers.*.up.weight": (Replicate(),), "layers.1.down.weight": (Replicate(),)}
    expected = plan.replan(constraints=kept, baselines=False)
    assert show_time(expected.step_time) in line_with(text, "(Replicate) ")
    assert show_bytes(expected.peak_memory) in line_with(text, "(Replicate) ")
    text = plan.explain("layers.*.up")
    assert "Constrained" in text and "sliced on dp" in text


def test_explain_reports_an_alternative_that_does_not_fit():
    plan = plan_stack((4,), memory_budget="3GiB")
    assert "over the memory budget" in line_with(plan.explain("layers"), "(Replicate) ")


def explained_elsewhere(mesh, plan):
    model = autoshard.auto_parallelize(Stack(8, 1), mesh, torch.randn(2, 8), backend="eager", plan=plan)
    return model.plan.explain("layers"), model.plan.replan(constraints=plan.placements, baselines=False).step_time


def test_explain_compares_under_one_cost_model(ranks):
    plan = autoshard.make_plan(Stack(8, 1), (2,), torch.randn(2, 8), cost_model=CostModel.preset("a100"))
    text, step_time = ranks.run(explained_elsewhere, (2,), plan)[0]
    assert re.search(f"chosen +{show_time(step_time)}", text) and "made for a100" in text
    with pytest.raises(AutoshardError, match="seconds"):
        plan.explain("layers", seconds=None)


def test_explain_works_on_a_loaded_plan(tmp_path):
    stack_plan().save(tmp_path / "plan.json")
    plan = Plan.load(tmp_path / "plan.json")
    text = plan.explain("layers.2")
    assert "layers.2.up.weight" in text and "layers.1" not in text
    assert "report_cases.py" in text and "not priced" in text
    with pytest.raises(AutoshardError, match=r"Did you mean 'layers\.1\.up\.weight'"):
        plan.explain("layers.1.up.wieght")
    with pytest.raises(AutoshardError, match="make_plan"):
        plan.sweep("overlap", [0.5])


def test_diff_shows_only_what_differs():
    plan = stack_plan()
    assert plan.diff(plan).count("no difference") == 2
    other = plan.replan(constraints={"layers.*.up.weight": (Replicate(), Replicate())}, baselines=False)
    text = plan.diff(other)
    assert re.search(r"\(Shard\(0\), Shard\(0\)\).*\(Replicate, Replicate\)", line_with(text, "layers.*.up.weight"))
    assert show_time(other.step_time) in line_with(text, "step time")
    assert "absent" in plan.diff(markup_plan())


def test_a_sweep_shows_where_the_plan_changes():
    plan = plan_stack((4,), 1024)
    before = repr(plan.options.cost_model)
    sweep = plan.sweep("intra_node.bandwidth", [1e3, 2e3, 1e13])
    assert sweep.plans[2].step_time < sweep.plans[1].step_time < sweep.plans[0].step_time
    assert line_with(sweep, "2000").endswith("same")
    assert "changes" in line_with(sweep, "1e+13")
    assert repr(plan.options.cost_model) == before
    with pytest.raises(AutoshardError, match="bandwidth"):
        plan.sweep("intra_node.bandwith", [1e9])


def test_the_perfetto_timeline_covers_the_step(tmp_path):
    plan = stack_plan()
    plan.to_perfetto(tmp_path / "trace.json")
    slices = [event for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"] if event["ph"] == "X"]
    assert len(slices) == len(plan.spans) + len(plan.collectives)
    assert max(event["ts"] + event["dur"] for event in slices) == pytest.approx(1e6 * plan.step_time, rel=1e-4)
    for a, b in itertools.pairwise(slices):
        assert a["tid"] != b["tid"] or a["ts"] + a["dur"] <= b["ts"]


def test_meshes_are_ranked_at_one_global_batch():
    with torch.device("meta"):
        model, args = stack()
    costs = CostModel.preset("h100")
    ranking = autoshard.search_meshes(model, 8, args, node_size=4, global_batch=4, cost_model=costs)
    shapes = {item.mesh_shape: (item.rows, item.batch_axes) for item in ranking.candidates}
    assert shapes == {(4, 2): (1, ("dp",)), (2, 4): (2, ("dp",))}
    assert len({item.plan.flops for item in ranking.candidates}) == 1
    assert ranking.best.step_time == min(item.plan.step_time for item in ranking.candidates)
    assert costs.node_size == 8

    ranking = autoshard.search_meshes(model, 2, args, memory_budget="1GiB")
    assert str(ranking).count("does not fit in 1.00 GiB") == len(ranking.candidates)
    with pytest.raises(MemoryBudgetError):
        _ = ranking.best
    with pytest.raises(AutoshardError, match="devices"):
        autoshard.search_meshes(model, 0, args)


def profiled(mesh, backend):
    torch.manual_seed(0)
    x = torch.randn(64, 128)
    constraints = {"*": (Shard(0),)}
    model = autoshard.auto_parallelize(Stack(128, 1), mesh, (x,), backend=backend, constraints=constraints)
    optimizer = torch.optim.AdamW(model.parameters())

    def step():
        for _ in range(2):
            model(x).backward()
        optimizer.step()
        optimizer.zero_grad()

    with pytest.raises(AutoshardError, match="backward"):
        autoshard.profile(model, lambda: None)
    with pytest.raises(AutoshardError, match="auto_parallelize"):
        autoshard.profile(nn.Identity(), step)
    return autoshard.profile(model, step, steps=2, warmup=1), model.plan


@pytest.mark.parametrize("backend", ["eager", "inductor"])
def test_a_profile_measures_each_kind_of_op_and_collective(ranks, backend):
    profile, plan = ranks.run(profiled, (2,), backend, timeout=300)[0]
    assert profile.collectives.keys() == {(item.kind, item.axes) for item in plan.collectives} != set()
    for kind in ("matmul", "pointwise and other", "optimizer", "exposed communication"):
        assert min(profile.ops[kind]) > 0
        assert show_time(profile.ops[kind].measured) in line_with(profile, kind)
    assert all(min(timing) > 0 for timing in profile.collectives.values())
    assert profile.step.predicted == pytest.approx(2 * plan.step_time - plan.times["optimizer"])
