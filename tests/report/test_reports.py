import dataclasses
import io
import itertools
import json
import re
from unittest import mock

import pytest
import torch
from rich.console import Console
from torch import nn
from torch.distributed.tensor import Partial, Replicate, Shard

import autoshard
from autoshard import AutoshardError, CostModel, MemoryBudgetError, Plan
from autoshard.errors import show_bytes
from autoshard.plan.record import Baseline, CollectiveCause, Fallback, RepeatedWork
from autoshard.report.words import fold, show_time
from autoshard.tools import meshes
from tests.report_cases import MARKUP, Stack, markup_plan, overlapping, plan_stack, stack, stack_plan, two_axis_plan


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


def test_the_times_agree_with_the_timeline():
    """The plan's totals are sums that the simulator kept. Here they are read off the timeline instead."""
    plan = two_axis_plan()
    assert sum(span.time for span in plan.spans) == pytest.approx(plan.times["compute"] + plan.times["optimizer"])
    ends = [0.0, *(span.start + span.time for span in plan.spans)]
    idle = [span.start - end for span, end in zip(plan.spans, ends, strict=False)]
    assert min(idle) > -1e-12 and ends[-1] == pytest.approx(plan.step_time)
    assert sum(idle) == pytest.approx(plan.times["exposed communication"])
    assert 0 < sum(idle) < sum(item.time for item in plan.collectives)


def test_without_overlap_every_collective_is_exposed():
    plan = stack_plan().replan(cost_model=CostModel.preset("h100", overlap=0), baselines=False)
    assert plan.times["exposed communication"] == pytest.approx(sum(item.time for item in plan.collectives))


@pytest.mark.parametrize(("phase", "use"), [("forward", "gathered on tp"), ("backward", "gathered in backward on tp")])
def test_a_weight_that_is_gathered_is_not_called_tensor_parallel(phase, use, tmp_path):
    """Plans of format 1 have weights that an op gathers for itself, though `used_as` says otherwise."""
    plan = stack_plan()
    causes = tuple(CollectiveCause("", "", name, False, 1) for name in plan.parameters)
    gather = plan.collectives[0]._replace(kind="all_gather", axes=("tp",), phase=phase, causes=causes)
    gathering = dataclasses.replace(plan, collectives=[*plan.collectives, gather])
    assert "as stored" in str(plan) and "by column on tp" in plan.explain("layers.0.up", seconds=0)
    gathering.solver = None
    gathering.to_html(tmp_path / "plan.html")
    page = json.dumps(page_data(tmp_path / "plan.html"))
    for text in (str(gathering), gathering.explain("layers.0.up"), gathering.diff(markup_plan()), page):
        assert use in text
        assert not re.search(r"tensor parallel \([^)]*\) on (dp and )?tp|column on tp", text)
    assert "as stored" not in str(gathering) + page


def page_data(path):
    return json.loads(re.search(r'type="application/json">(.*?)</script>', path.read_text(encoding="utf-8"))[1])


def test_the_report_says_what_is_repeated_what_does_not_fit_and_who_won(tmp_path):
    plan = stack_plan()
    plan = dataclasses.replace(
        plan,
        repeated=[RepeatedWork(("tp",), 4, plan.times["compute"] / 4, "layers.1")],
        baselines={
            "DDP": Baseline(1.0, plan.memory_budget + 2**30, False, ("memory_budget", "param_fraction")),
            "HSDP": Baseline(0.0, 0, False, ("time_limit",)),
            "FSDP": Baseline(plan.step_time, plan.peak_memory, True),
        },
        found_by="FSDP",
        solver=None,
    )
    repeated = "4 ranks along tp repeat the same work (25% of compute, in layers.1)"
    plan.to_html(tmp_path / "plan.html")
    for text in (str(plan), (tmp_path / "plan.html").read_text(encoding="utf-8")):
        assert repeated in text and "the FSDP baseline was the best plan found" in text
        assert "1.00 GiB over the budget, stores more than param_fraction" in text
    assert line_with(plan, "HSDP").split(None, 1)[1] == "no: not solved within time_limit"
    assert repeated in plan.explain("layers.1.up") and "repeat" not in plan.explain("layers.2")
    assert repeated in stack_plan().diff(plan) and "B: the FSDP baseline" in stack_plan().diff(plan)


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
    plan = plan_stack((4,), memory_budget="3GiB", offload=False)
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


def test_pricing_keeps_the_decisions_and_changes_the_times():
    plan = two_axis_plan()
    assert plan.price(plan.options.cost_model).step_time == pytest.approx(plan.step_time)
    fast = CostModel.preset("h100", name="fast", device_memory=2**29)
    priced = plan.price(fast)
    assert priced.decisions == plan.decisions and priced.peak_memory == plan.peak_memory
    assert priced.times["compute"] == pytest.approx(plan.times["compute"])
    assert priced.times["exposed communication"] < plan.times["exposed communication"] / 2
    assert "solved for h100" in str(priced) and "32 x fast" in str(priced)
    assert re.search(r"peak, over a \S+ MiB budget", str(priced))
    assert priced.replan(memory_budget="8GiB").step_time < priced.step_time
    with pytest.raises(AutoshardError, match="cost_model"):
        plan.price("a100")


def test_work_that_ranks_repeat_is_found():
    """Links this slow are never used, and every rank has the same rows."""
    costs = CostModel.preset("h100", intra_node={"bandwidth": 1.0, "latency": 1.0})
    plan = autoshard.make_plan(Stack(64, 1), (4,), torch.empty(8, 64), batch_axes=(), cost_model=costs)
    assert "4 ranks along dp repeat the same work" in str(plan)
    assert "repeat the same" not in str(plan_stack((4,), 2**14))


def test_a_sweep_of_the_budget_says_what_cannot_be_met():
    plan = stack_plan()
    sweep = plan.sweep("memory_budget", ["1MiB", 2**36])
    assert sweep.plans[0] is None and sweep.plans[1].memory_budget == 2**36
    assert f"the smallest that can be met is {show_bytes(sweep.smallest[0])}" in line_with(sweep, "1.00 MiB")
    assert plan.sweep("memory_budget", sweep.smallest[:1]).plans[0].peak_memory <= sweep.smallest[0]
    with pytest.raises(AutoshardError, match="60GiB"):
        plan.sweep("memory_budget", [2**36, "much"])


def test_the_perfetto_timeline_keeps_overlapping_collectives_apart(tmp_path):
    plan = two_axis_plan()
    assert overlapping(plan)
    plan.to_perfetto(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    slices = sorted((event for event in events if event["ph"] == "X"), key=lambda event: (event["tid"], event["ts"]))
    assert len(slices) == len(plan.spans) + len(plan.collectives)
    assert max(event["ts"] + event["dur"] for event in slices) == pytest.approx(1e6 * plan.step_time, rel=1e-4)
    for a, b in itertools.pairwise(slices):
        assert a["tid"] != b["tid"] or a["ts"] + a["dur"] <= b["ts"]
    names = {event["args"]["name"] for event in events if event["name"] == "thread_name"}
    assert names >= {"compute", "communication on dp", "communication on tp"}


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

    assert autoshard.search_meshes(model, 2, args, memory_budget="1GiB").best.host_memory
    ranking = autoshard.search_meshes(model, 2, args, memory_budget="1GiB", offload=False)
    assert str(ranking).count("does not fit in 1.00 GiB") == len(ranking.candidates)
    with pytest.raises(MemoryBudgetError):
        _ = ranking.best
    with pytest.raises(AutoshardError, match="devices"):
        autoshard.search_meshes(model, 0, args)
    with pytest.raises(AutoshardError, match="Did you mean 'memory_budget'"):
        autoshard.search_meshes(model, 2, args, memory_budgt=1)
    with pytest.raises(AutoshardError, match=r"param_fraction=0\.1 cannot be met"):
        autoshard.search_meshes(model, 2, args, param_fraction=0.1)


class Scaled(nn.Linear):
    def forward(self, x, scale):
        return super().forward(x) * scale


@pytest.mark.parametrize(
    ("options", "traces"),
    [({}, 1), ({"join_batches": False}, 1), ({"global_batch": 6}, 2), ({"input_placements": {"scale": Partial()}}, 3)],
)
def test_meshes_share_a_trace_where_they_can_and_get_the_plans_of_make_plan(options, traces):
    model, scale = Scaled(512, 512, device="meta"), torch.ones(())
    with mock.patch.object(meshes, "trace_for_planning", wraps=meshes.trace_for_planning) as tracing:
        ranking = autoshard.search_meshes(model, 4, (torch.ones(8, 512), scale), **options)
    assert tracing.call_count == traces and "To apply the best" in str(ranking)
    options = {name: value for name, value in options.items() if name != "global_batch"}
    for item in ranking.candidates:
        args = torch.ones(item.rows, 512), scale
        alone = autoshard.make_plan(model, item.mesh_shape, args, batch_axes=item.batch_axes, **options)
        for field in ("decisions", "inputs", "step_time", "peak_memory", "baselines"):
            assert getattr(item.plan, field) == getattr(alone, field)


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


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("backend", ["eager", "inductor"])
def test_a_profile_measures_each_kind_of_op_and_collective(ranks, backend):
    profile, plan = ranks.run(profiled, (2,), backend, timeout=300)[0]
    assert profile.collectives.keys() == {(item.kind, item.axes) for item in plan.collectives} != set()
    for kind in ("matmul", "pointwise and other", "optimizer", "exposed communication"):
        assert min(profile.ops[kind]) > 0
        assert show_time(profile.ops[kind].measured) in line_with(profile, kind)
    assert all(min(timing) > 0 for timing in profile.collectives.values())
    assert profile.step.predicted == pytest.approx(2 * plan.step_time - plan.times["optimizer"])
