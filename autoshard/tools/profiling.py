"""Times real steps, and sets what they took beside what the plan predicts."""

from __future__ import annotations

import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.profiler import ProfilerActivity

from autoshard.comm.p2p import WAIT_LABEL
from autoshard.errors import AutoshardError, refuse
from autoshard.module import ParallelModule
from autoshard.plan.record import HOST_LINKS
from autoshard.report.plan import Plan
from autoshard.report.sheet import Report, Table, TextReport
from autoshard.report.words import show_time
from autoshard.runtime.execute.autograd_driver import BACKWARD_LABEL, RESUMED_LABEL
from autoshard.runtime.execute.schedule_driver import STEP_LABEL
from autoshard.runtime.execute.step import FORWARD_LABEL

_PHASES = {FORWARD_LABEL: "forward", BACKWARD_LABEL: "backward"}
_WHOLE = "forward_backward"
_FUNCTIONAL = "_c10d_functional::"
_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "linear", "matmul", "mv", "addmv", "dot", "_grouped_mm", "_mkl_linear")
_REST, _EXPOSED, _OUTSIDE = "pointwise and other", "exposed communication", "outside the model"
_OWN_FIELD = {
    "matmul": "compute_efficiency.matmul",
    "attention": "compute_efficiency.attention",
    "convolution": "compute_efficiency.convolution",
    _REST: "memory_efficiency.pointwise, op_overhead.pointwise",
    "optimizer": "memory_efficiency.optimizer, op_overhead.optimizer",
    _EXPOSED: "overlap, and the collectives below",
    _OUTSIDE: "",
}
_Seconds = defaultdict[Any, float]
_Event = Any  # of torch.profiler


class Timing(NamedTuple):
    """Pairs the measured and the predicted seconds of one step."""

    measured: float
    predicted: float


@dataclass(frozen=True, repr=False)
class Profile(Report):
    """A profile has the measured and predicted times of a step, its ops and its collectives. Print it for a table."""

    step: Timing  # measured without the profiler, which slows small ops down
    ops: dict[str, Timing]  # by kind; they add up to a step under the profiler
    collectives: dict[tuple[str, tuple[str, ...]], Timing]  # by kind and axes, from start to end

    def __rich__(self) -> TextReport:
        def cells(timing: Timing) -> list[str]:
            ratio = f"{timing.measured / timing.predicted:.2f}" if timing.predicted else ""
            return [show_time(timing.measured), show_time(timing.predicted), ratio]

        ops = [[kind, *cells(timing), _OWN_FIELD[kind]] for kind, timing in self.ops.items()]
        ops.append(["whole step, without the profiler", *cells(self.step), ""])
        collectives = [
            [f"{kind} on {'+'.join(axes)}", *cells(timing), f"axes.{axes[0]}.latency.{kind}, .bandwidth.{kind}"]
            for (kind, axes), timing in self.collectives.items()
        ]
        header = ["measured", "predicted", "ratio", "cost-model fields to tune"]
        tables = [
            Table([name, *header], "<>>><", rows) for name, rows in (("Ops", ops), ("Collectives", collectives)) if rows
        ]
        return TextReport("Time per step on this rank", tables)


def profile(model: ParallelModule, step_fn: Callable[[], object], *, steps: int = 5, warmup: int = 2) -> Profile:
    """Time the training step that `step_fn` runs, beside the plan's predictions. Every rank must call this.

    After `warmup` steps, it times `steps` without torch's profiler and as many under it. These are real steps, so an
    optimizer in `step_fn` changes the weights. For example::

        print(autoshard.profile(model, lambda: model(rows).mean().backward()))
    """
    if not isinstance(model, ParallelModule):
        refuse("model", type(model), "what auto_parallelize returned")
    if not callable(step_fn):
        refuse("step_fn", step_fn, "a function without arguments that runs one training step")
    for name, count, least in (("steps", steps, 1), ("warmup", warmup, 0)):
        if type(count) is not int or count < least:
            refuse(name, count, f"an integer, {least} or more")
    engine = model._engine
    on_gpu = engine.comm.device.type == "cuda"

    def timed() -> float:
        began = time.perf_counter()
        step_fn()
        if on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter() - began

    plain = statistics.median([timed() for _ in range(warmup + steps)][warmup:])
    activities = [ProfilerActivity.CPU, ProfilerActivity.CUDA] if on_gpu else [ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, acc_events=True) as profiler:
        engine.comm.barrier("autoshard.profile")  # the profiler takes longer to start on some ranks than on others
        profiled = sum(timed() for _ in range(steps))
    reading = _ProfilerTimes(profiler.events(), on_gpu)
    if not (reading.calls["backward"] or reading.calls[_WHOLE]) or engine.latest is None:
        raise AutoshardError("step_fn must call the model, and backward on its loss. It did not.")
    plan = engine.latest.step.plan
    predicted_ops, predicted_collectives = _predicted(plan, reading.calls)
    reading.ops[_OUTSIDE if not on_gpu else _EXPOSED] += max(0.0, profiled - sum(reading.ops.values()))
    collectives = reading.collectives(plan, model.graphs())
    return Profile(
        Timing(plain, sum(predicted_ops.values()) / steps),
        {
            k: Timing(reading.ops[k] / steps, predicted_ops[k] / steps)
            for k in _OWN_FIELD
            if reading.ops[k] or predicted_ops[k]
        },
        {key: Timing(collectives[key] / steps, seconds / steps) for key, seconds in predicted_collectives.items()},
    )


def _predicted(plan: Plan, calls: Counter[str]) -> tuple[_Seconds, _Seconds]:
    """Seconds by kind of op, and by collective, for that many runs of each phase.

    The collectives of a step in microbatches or stages are left out, since they are not those of one graph.
    """
    ops: _Seconds = defaultdict(float)
    collectives: _Seconds = defaultdict(float)
    if calls[_WHOLE]:
        times = plan.times
        for span in plan.spans:
            runs = calls["optimizer"] if span.phase == "optimizer" else calls[_WHOLE] * span.repeats
            ops[span.kind if span.kind in _OWN_FIELD else _REST] += runs * span.time
        ops[_EXPOSED] = calls[_WHOLE] * (times["exposed communication"] + times.get("bubble", 0.0))
        return ops, collectives
    for span in plan.spans:
        ops[span.kind if span.kind in _OWN_FIELD else _REST] += calls[span.phase] * span.time
    for item in plan.collectives:
        ops[_EXPOSED] += calls[item.phase] * item.exposed
        if item.kind not in HOST_LINKS:
            collectives[item.kind, item.axes] += calls[item.phase] * item.time
    return ops, collectives


def _kind(name: str) -> str | None:
    """None for an event that may hold other ops. Fused kernels have no event: they are the rest of a graph."""
    space, _, op = name.partition("::")
    if name.startswith(_FUNCTIONAL) or name == WAIT_LABEL:
        return _EXPOSED
    if space not in ("aten", "autoshard", "mkl", "mkldnn"):
        return None
    return (
        "attention"
        if "attention" in op
        else "convolution"
        if "convolution" in op
        else "matmul"
        if op in _PRODUCTS
        else None
    )


def _op_name(name: str) -> str:
    """The same for an op's forms, in place or not, in a graph and in the profiler."""
    return name.removeprefix(_FUNCTIONAL).partition(".")[0].removesuffix("_out").rstrip("_")


class _ProfilerTimes:
    """Sorts the profiler's events. On a CPU an op's time is the host's, and on a GPU that of its kernels."""

    def __init__(self, events: Iterable[_Event], on_gpu: bool) -> None:
        self._on_gpu = on_gpu
        self.calls: Counter[str] = Counter()
        self.ops: _Seconds = defaultdict(float)
        self._launches: list[tuple[str, _Event]] = []
        on_host = sorted((e for e in events if e.device_type.name == "CPU"), key=lambda e: e.time_range.start)
        self._transfers = [event for event in on_host if event.name.startswith("gloo:")]
        for event in on_host:
            if event.name in _PHASES:
                self.calls[_PHASES[event.name]] += 1
                self._add_graph(_PHASES[event.name], event)
            elif event.name == STEP_LABEL:
                self.calls[_WHOLE] += 1
                self._add_graph(_WHOLE, event)
            elif event.name == RESUMED_LABEL:
                self._add_graph("backward", event)
            elif event.name.startswith("Optimizer.step"):
                self.calls["optimizer"] += 1
                self.ops["optimizer"] += self._seconds(event)

    def _seconds(self, event: _Event) -> float:
        return 1e-6 * (event.device_time_total if self._on_gpu else event.cpu_time_total)

    def _known(self, event: _Event) -> Iterator[tuple[str, _Event]]:
        for child in event.cpu_children:
            yield from [(kind, child)] if (kind := _kind(child.name)) else self._known(child)

    def _add_graph(self, phase: str, graph: _Event) -> None:
        self.ops[_REST] += self._seconds(graph)
        for kind, event in self._known(graph):
            self.ops[_REST] -= self._seconds(event)
            if not (kind == _EXPOSED and self._on_gpu):  # there the host does not wait, and the kernels may be hidden
                self.ops[kind] += self._seconds(event)
            if kind == _EXPOSED and "wait" not in event.name:
                self._launches.append((phase, event))

    def _duration(self, launch: _Event) -> float:
        """Gloo does the work on a thread of its own, in the order of the launches."""
        while self._transfers and self._transfers[0].time_range.start < launch.time_range.start:
            del self._transfers[0]
        if self._on_gpu or not self._transfers:
            return self._seconds(launch)
        return max(self._seconds(launch), 1e-6 * self._transfers.pop(0).time_range.elapsed_us())

    def collectives(self, plan: Plan, graphs: Iterable[torch.fx.GraphModule]) -> _Seconds:
        """Seconds by planned kind and axes. The n-th launch of a torch op is the n-th use of that op in its graph."""
        planned: dict[tuple[str, str], list[tuple[str, tuple[str, ...]]]] = {}
        for phase, graph in zip(_PHASES.values(), graphs, strict=True):
            names = [node.target.name() for node in graph.graph.nodes if hasattr(node.target, "namespace")]
            starts = [_op_name(name) for name in names if name.startswith(_FUNCTIONAL) and "wait" not in name]
            for name, item in zip(
                starts, (c for c in plan.collectives if c.phase == phase and c.kind not in HOST_LINKS), strict=False
            ):
                planned.setdefault((phase, name), []).append((item.kind, item.axes))
        seconds: _Seconds = defaultdict(float)
        seen: Counter[tuple[str, str]] = Counter()
        for phase, launch in self._launches:
            key, duration = (phase, _op_name(launch.name)), self._duration(launch)
            if key in planned:
                seconds[planned[key][seen[key] % len(planned[key])]] += duration
                seen[key] += 1
        return seconds
