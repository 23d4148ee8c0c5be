"""Reports of plans with microbatches and pipeline stages."""

import dataclasses
import html
import itertools
import json
import re
from unittest import mock

import pytest
from torch.distributed.tensor import Replicate, Shard

from autoshard.errors import show_bytes
from autoshard.plan.record import DenseMask, Fallback
from autoshard.report.figures import figures
from autoshard.report.page import page
from autoshard.report.page_data import block_spans, schedule_data
from autoshard.report.perfetto import trace
from autoshard.report.step import optimizer_start, schedule, timeline_end
from autoshard.report.strategy import strategy
from autoshard.report.usage_lines import lines_to_paste
from autoshard.report.words import show_time
from tests.report_cases import long_pipeline, microbatch_plan, pipeline_plan, plan_tokens, stack_plan


def table(text, title):
    """The cells of each row below the header."""
    (section,) = [part for part in str(text).split("\n\n") if part.startswith(title)]
    return [re.split(r"  +", line) for line in section.splitlines()[1:]]


def with_once(plan, choose):
    """`choose` gives for a parameter's name whether it is gathered once, and whether reduced once."""
    parameters = {}
    for name, item in plan.parameters.items():
        gathered, reduced = choose(name)
        parameters[name] = item._replace(gathered_once=gathered, reduced_once=reduced)
    return dataclasses.replace(plan, parameters=parameters, solver=None)


def test_the_text_and_the_page_show_the_stages_the_bubble_and_the_rate():
    plan = pipeline_plan()
    bubble = f"bubble {show_time(plan.times['bubble'])} ({plan.times['bubble'] / plan.step_time:.1%} of the step)"
    rate = f"{2 * 8 * 1024 / plan.step_time / 4:,.0f} tokens/s per GPU predicted"
    for text in (str(plan), html.unescape(page(plan))):
        for part in (bubble, rate, plan.schedule, "4 microbatches of 2 rows per rank", *lines_to_paste(plan)):
            assert part in text
        assert plan.stages[0].first in text and show_bytes(plan.stages[1].peak_memory) in text
        assert "per rank x count" in text and "(Replicate" not in text and "replicated on pp" not in text
    for number, (stage, row) in enumerate(zip(plan.stages, table(plan, "Stages")[:-1], strict=True)):
        assert row[:2] == [str(number), str(stage.rank)]
        assert row[3:6] == [str(stage.blocks), show_time(stage.compute[0]), show_time(sum(stage.compute[1:]))]
    assert [row[3] for row in table(plan, "Parameters")] == ["on 0-1", "on one of 0-1", "on one of 0-1"]


def test_a_plain_plan_has_a_rate_only_with_tokens():
    text = str(plan_tokens((2,), "cpu"))
    assert "tokens/s per rank predicted" in text
    assert not re.search("microbatch|bubble|once a step", text)
    assert "tokens/s" not in str(stack_plan())


def test_totals_count_every_microbatch():
    plan = microbatch_plan()
    assert any(item.repeats == 4 for item in plan.collectives)
    groups, calls = figures(plan)["collectives"], sum(item.repeats for item in plan.collectives)
    assert sum(group["exposed"] for group in groups) == pytest.approx(plan.times["exposed communication"])
    assert sum(int(row[3]) for row in table(plan, "Collectives")) == sum(group["calls"] for group in groups) == calls
    explained = dataclasses.replace(plan, solver=None).explain("")
    assert sum(int(row[4]) for row in table(explained, "Collectives") if row[3] == "activations") == sum(
        item.repeats for item in plan.collectives if not item.causes[0].parameter
    )


@pytest.mark.parametrize("make", [microbatch_plan, pipeline_plan, stack_plan])
def test_the_timeline_and_the_tables_add_up_to_the_headline(make):
    plan = make()
    times, passes = plan.times, [span for span in plan.spans if span.phase != "optimizer"]
    assert sum(span.repeats * span.time for span in passes) == pytest.approx(times["compute"])
    assert sum(item.repeats * item.exposed for item in plan.collectives) == pytest.approx(
        times["exposed communication"]
    )
    assert sum(times.values()) - times["hidden communication"] == pytest.approx(plan.step_time)
    drawn = sum(span.time for span in plan.spans) + sum(item.exposed for item in plan.collectives)
    assert drawn == pytest.approx(timeline_end(plan))
    if own := [stage for stage in plan.stages if stage.rank == plan.shown_rank]:
        busy = sum(stage.opening + plan.microbatches * sum(stage.compute) + stage.closing for stage in own)
        tied = sum(item.time for item in plan.collectives if (item.kind, item.axes) == ("all_reduce", ("pp",)))
        assert busy + tied + times["bubble"] + times["optimizer"] == pytest.approx(plan.step_time)


@pytest.mark.parametrize(
    ("gathered", "reduced", "name", "words"),
    [
        (True, True, "sharded as ZeRO-1", "weights gathered once a step, gradients reduced once a step"),
        (True, False, "sharded as ZeRO-2", "weights gathered once a step, gradients reduced for each microbatch"),
        (False, False, "fully sharded (FSDP/ZeRO-3)", "weights gathered for each microbatch, gradients reduced for"),
        (False, True, "fully sharded (FSDP/ZeRO-3)", "weights gathered for each microbatch, gradients reduced once"),
    ],
)
def test_the_strategy_is_named_by_what_runs_once_a_step(gathered, reduced, name, words):
    for plan in (microbatch_plan(), pipeline_plan()):
        phrases = strategy(with_once(plan, lambda _: (gathered, reduced)))
        assert "4 microbatches" in phrases[0] and phrases[1] == f"weights {name} on dp" and words in phrases[2]


def test_mixed_choices_have_shares_and_show_in_a_diff():
    plan = with_once(microbatch_plan(), lambda _: (True, True))
    mixed = with_once(plan, lambda name: ("layers.0" not in name,) * 2)
    assert "75% sharded as ZeRO-1, 25% fully sharded (FSDP/ZeRO-3) on dp" in str(mixed)
    assert "75% of weights gathered once a step and the rest for each microbatch" in str(mixed)
    assert table(mixed, "Parameters")[1][-1] == "3 gathered, 3 reduced"
    name, before, after = table(plan.diff(mixed), "Parameters")[0]
    assert name == "layers.0.up.weight" and before == f"{after}; gathered and reduced once a step"
    assert "layers.0.up.weight" not in figures(mixed)["gathered_once"] != []


def test_recomputation_on_another_rank_is_not_called_nothing():
    plan = pipeline_plan()
    other = dataclasses.replace(plan, blocks=[plan.blocks[0]._replace(recomputed=1)])
    assert strategy(plan)[-1] == "nothing recomputed" and "1 of 4 blocks recomputed" in strategy(other)[-1]


@pytest.mark.parametrize("uneven", [0.0, 0.01])
def test_128_stages_fit_in_60_lines(uneven):
    plan = long_pipeline(microbatches=16, uneven=uneven)
    item, collective = plan.parameters["embed.weight"], plan.collectives[0]
    crowded = dataclasses.replace(
        plan,
        parameters={f"p{'x' * index}": item for index in range(300)},
        collectives=[collective._replace(axes=(f"axis{index}",)) for index in range(40)],
        fallbacks=[Fallback(f"my.op{index}", 1, 1e-3, 0, "head", "model.py:3") for index in range(20)],
        dense_masks=[DenseMask((8, index), "", 1, 8, 1e-3, 1e-3, "head", "") for index in range(5)],
    )
    for text in (str(plan), str(crowded)):
        assert len(text.splitlines()) <= 60 and lines_to_paste(plan)[-1] in text
        rows = table(text, "Stages")[:-1]
        ends = [[int(place) for place in row[1].split("-")] for row in rows]
        assert [place for end in ends for place in range(end[0], end[-1] + 1)] == list(range(16))
        assert (len(rows) > 1) == bool(uneven) and {row[3] for row in rows} == {"8"}
    assert "fallback op" in str(crowded).lower() and "dense attention mask" in str(crowded).lower()


def test_the_schedule_ends_where_the_planner_says():
    plan = plan_tokens({"pp": 4}, pipeline_axis="pp", microbatches=4)
    untied = plan.step_time - plan.times["optimizer"]
    assert 0.99 * untied < optimizer_start(schedule(plan)) <= untied
    assert strategy(plan) == ["pipeline of 4 stages on pp (zero-bubble 1F1B), 4 microbatches", "nothing recomputed"]
    assert "Alternatives" not in plan.explain("layers.1")


def test_a_first_round_and_a_plan_without_backward_are_played():
    plan = pipeline_plan()
    count = plan.microbatches * len(plan.stages) // 2
    twice = schedule(dataclasses.replace(plan, passes_twice=True))
    assert [len(rank.actions) for rank in twice] == [4 * count] * 2
    assert twice[0].actions[count].start == pytest.approx(sum(twice[1].actions[count - 1][1:]))
    forward = schedule(dataclasses.replace(plan, training=False))
    assert [item.action.phase for item in forward[0].actions] == [0] * count


@pytest.mark.parametrize(("ranks", "each", "microbatches"), [(16, 8, 256), (3, 2, 250), (16, 1, 256)])
def test_a_long_schedule_adds_little_to_the_page(ranks, each, microbatches):
    plan = long_pipeline(ranks, each, microbatches, uneven=0.002)
    assert len(json.dumps(schedule_data(plan), separators=(",", ":"))) < 100_000


def test_no_block_is_stretched_over_what_runs_once_a_step():
    plan = microbatch_plan()
    once, turns = [item for item in plan.collectives if item.repeats == 1], block_spans(plan)
    assert len(turns) == 8 and {item.phase for item in once} == {"forward", "backward"}
    assert all(item.start < turns[0].start or item.start >= turns[-1].end - 1e-12 for item in once)


def test_perfetto_has_a_track_for_each_rank():
    plan = pipeline_plan()
    events = json.loads(trace(plan))["traceEvents"]
    names = [event["args"]["name"] for event in events if event["ph"] == "M"]
    assert {"pp=0", "pp=1"} <= set(names) and "one microbatch of 4" in names[0]
    slices = [event for event in events if event["ph"] == "X" and event["pid"] == 2]
    assert sum("stage" in event["args"] for event in slices) == 3 * plan.microbatches * len(plan.stages)
    assert max(event["ts"] + event["dur"] for event in slices) == pytest.approx(1e6 * plan.step_time, rel=1e-4)
    for a, b in itertools.pairwise(slices):
        assert a["tid"] != b["tid"] or a["ts"] + a["dur"] <= b["ts"]


def test_explain_leaves_the_pipelines_axis_alone():
    plan = plan_tokens({"dp": 2, "pp": 2}, pipeline_axis="pp", microbatches=4, constraints={"layers.*": (Shard(0),)})
    name = next(name for name, item in plan.parameters.items() if plan.shown_rank not in item.holders)
    text = plan.explain(name, seconds=0)
    assert f"held on pp={1 - plan.shown_rank}" in text
    assert "gradients" in [row[3] for row in table(text, f"Collectives on pp={1 - plan.shown_rank}")]
    rows = table(text, "Alternatives (dp)")
    assert [row[0] for row in rows[:3]] == ["(Shard(0)), chosen", "(Replicate)", "(Shard(1))"]
    constraints = {other: (Shard(0),) for other in plan.parameters if other.startswith("layers")}
    expected = plan.replan(constraints=constraints | {name: (Replicate(),)}, baselines=False)
    assert rows[1][1] == show_time(expected.step_time)


def test_a_diff_and_the_figures_cover_stages_and_microbatches():
    plan = pipeline_plan()
    assert plan.diff(plan).count("no difference") == 3
    text = plan.diff(stack_plan())
    assert "A: 4 microbatches of 2 rows" in text and "B: 1 microbatch" in text and "  bubble" in text
    assert [row[-1] for row in table(text, "Stages")] == ["absent"] * len(plan.stages)
    found = json.loads(json.dumps(figures(plan)))
    assert (found["microbatches"], found["microbatch_rows"], found["schedule"]) == (4, 2, plan.schedule)
    assert [stage["rank"] for stage in found["stages"]] == [stage.rank for stage in plan.stages]
    assert found["holders"]["head.weight"] == [0, 1] and found["placements"]["head.weight"] == ["on 0-1", "Shard(0)"]


def pasted(plan):
    """Runs the lines against stand-ins, and returns those."""
    world = mock.Mock()
    names = ("model", "inputs", "labels", "loss_of")
    with (
        mock.patch("torch.distributed.init_device_mesh", world.init_device_mesh),
        mock.patch("autoshard.auto_parallelize", world.autoshard.auto_parallelize),
    ):
        exec("\n".join(lines_to_paste(plan)), {name: getattr(world, name) for name in names})
    return world


def test_the_lines_to_paste_apply_a_pipeline():
    plan = plan_tokens({'d"p': 2, "pp": 2}, pipeline_axis="pp", microbatches=2, join_batches=False)
    world = pasted(plan)
    world.init_device_mesh.assert_called_once_with("cuda", (2, 2), mesh_dim_names=('d"p', "pp"))
    options = {"batch_axes": ('d"p',), "pipeline_axis": "pp", "microbatches": 2, "join_batches": False}
    world.autoshard.auto_parallelize.assert_called_once_with(world.model, world.init_device_mesh(), **options)
    world.autoshard.auto_parallelize().forward_backward.assert_called_once_with(world.inputs)
    assert lines_to_paste(plan)[-2].endswith('# 8 rows per rank, different along d"p, the same along pp')
    assert "2 microbatches of 4 rows per rank" in str(plan)


@pytest.mark.parametrize("training", [True, False])
def test_the_lines_to_paste_call_a_plain_model(training):
    inputs = ("float32[8, 4096]", "labels=int64[8]", "use_cache=False")
    world = pasted(dataclasses.replace(stack_plan(), training=training, inputs=inputs))
    assert world.autoshard.auto_parallelize.call_args.kwargs == {"batch_axes": ("dp", "tp")}
    world.autoshard.auto_parallelize().assert_called_once_with(world.inputs, labels=world.labels, use_cache=False)
    assert world.loss_of().backward.called == training


def test_the_page_says_where_the_fullest_rank_peaks():
    plan = pipeline_plan()
    fullest = max(plan.stages, key=lambda stage: stage.peak_memory)
    assert plan.peak_span.memory == pytest.approx(plan.peak_memory, rel=0.01)
    assert f"memory on pp={fullest.rank} peaks in" in page(dataclasses.replace(plan, shown_rank=1 - fullest.rank))
