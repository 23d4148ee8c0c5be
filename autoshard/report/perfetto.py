"""The predicted timeline in the trace event format, which Perfetto and chrome://tracing open."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

from autoshard.plan.record import PlanRecord
from autoshard.report.step import optimizer_start, schedule, show_extent
from autoshard.report.summary import title, tracks

_COMPUTE = 1  # the first track
_SCHEDULE = 2  # the process that has a track for each rank of a pipeline


def _slice(name: str, track: int, phase: str, start: float, time: float, **args: Any) -> dict[str, Any]:
    # Both ends are rounded to nanoseconds, since slices that overlap by a rounding error are dropped by the viewer.
    begin, end = round(1e9 * start), round(1e9 * (start + time))
    times = {"ts": begin / 1e3, "dur": max(0, end - begin - 1) / 1e3}
    return {"ph": "X", "pid": 1, "tid": track, "name": name, "cat": phase, **times, "args": args}


def trace(plan: PlanRecord) -> str:
    process = f"{title(plan)} (predicted)"
    if extent := show_extent(plan):
        process += f": {extent}"
    events: list[dict[str, Any]] = [
        {"ph": "M", "pid": 1, "name": "process_name", "args": {"name": process}},
        {"ph": "M", "pid": 1, "tid": _COMPUTE, "name": "thread_name", "args": {"name": "compute"}},
    ]
    track_of = {axes: number for number, axes in enumerate(tracks(plan), _COMPUTE + 1)}
    for axes, number in track_of.items():
        name = f"communication on {'+'.join(axes)}"
        events.append({"ph": "M", "pid": 1, "tid": number, "name": "thread_name", "args": {"name": name}})
    for span in plan.spans:
        name = f"{span.kind} {span.module}".rstrip()
        event = _slice(name, _COMPUTE, span.phase, span.start, span.time, recomputed=span.recomputed)
        memory = {"peak bytes": span.memory}
        events += [event, {"ph": "C", "pid": 1, "name": "memory", "ts": event["ts"], "args": memory}]
    for item in plan.collectives:
        args = {
            "bytes": item.bytes,
            "calls a step": item.repeats,
            "exposed us": 1e6 * item.exposed,
            "for": list(dict.fromkeys(cause.parameter or cause.module for cause in item.causes)),
        }
        name = f"{item.kind} on {'+'.join(item.axes)}"
        events.append(_slice(name, track_of[item.axes], item.phase, item.start, item.time, **args))
    events += [event | {"pid": _SCHEDULE} for event in _schedule_events(plan)]
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}, separators=(",", ":"))


def _schedule_events(plan: PlanRecord) -> Iterator[dict[str, Any]]:
    """The gaps between a rank's slices are its bubble."""
    ranks = schedule(plan)
    if not ranks:
        return
    yield {"ph": "M", "name": "process_name", "args": {"name": f"The whole step under {plan.schedule} (predicted)"}}
    reduced = optimizer_start(ranks)
    for place, rank in enumerate(ranks):
        track = place + 1
        yield {"ph": "M", "tid": track, "name": "thread_name", "args": {"name": f"{plan.pipeline_axis}={place}"}}
        if rank.opening:
            yield _slice("once a step: gathers", track, "forward", 0.0, rank.opening)
        for (stage, number, microbatch), start, time in rank.actions:
            phase = ("forward", "backward", "weight gradients")[number]
            yield _slice(f"{phase} {microbatch}", track, phase, start, time, stage=stage, microbatch=microbatch)
        if rank.closing:
            yield _slice("once a step: reductions", track, "backward", rank.last_pass_end, rank.closing)
        if plan.training:
            yield _slice("optimizer", track, "optimizer", reduced, plan.step_time - reduced)
