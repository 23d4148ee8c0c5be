"""The predicted timeline in the trace event format, which Perfetto and chrome://tracing open."""

from __future__ import annotations

import json
from typing import Any

from autoshard.plan.record import PlanRecord
from autoshard.report.summary import title

_COMPUTE, _COMMUNICATION = 1, 2


def _slice(name: str, track: int, phase: str, start: float, time: float, **args: Any) -> dict[str, Any]:
    # Both ends are rounded to nanoseconds, since slices that overlap by a rounding error are dropped by the viewer.
    begin, end = round(1e9 * start), round(1e9 * (start + time))
    times = {"ts": begin / 1e3, "dur": max(0, end - begin - 1) / 1e3}
    return {"ph": "X", "pid": 1, "tid": track, "name": name, "cat": phase, **times, "args": args}


def trace(plan: PlanRecord) -> str:
    events: list[dict[str, Any]] = [
        {"ph": "M", "pid": 1, "name": "process_name", "args": {"name": f"{title(plan)} (predicted)"}},
        {"ph": "M", "pid": 1, "tid": _COMPUTE, "name": "thread_name", "args": {"name": "compute"}},
        {"ph": "M", "pid": 1, "tid": _COMMUNICATION, "name": "thread_name", "args": {"name": "communication"}},
    ]
    for span in plan.spans:
        name = f"{span.kind} {span.module}".rstrip()
        event = _slice(name, _COMPUTE, span.phase, span.start, span.time, recomputed=span.recomputed)
        memory = {"peak bytes": span.memory}
        events += [event, {"ph": "C", "pid": 1, "name": "memory", "ts": event["ts"], "args": memory}]
    for item in plan.collectives:
        args = {
            "bytes": item.bytes,
            "exposed us": 1e6 * item.exposed,
            "for": list(dict.fromkeys(cause.parameter or cause.module for cause in item.causes)),
        }
        name = f"{item.kind} on {'+'.join(item.axes)}"
        events.append(_slice(name, _COMMUNICATION, item.phase, item.start, item.time, **args))
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}, separators=(",", ":"))
