"""The schedule as the page's JSON. A long one repeats itself, so it is packed; `assets/schedule.js` unpacks it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from autoshard.plan.record import PlanRecord
from autoshard.report.schedule import RankSchedule, optimizer_start, schedule
from autoshard.report.words import printable

_LEAST_REPEAT = 3


def schedule_data(plan: PlanRecord) -> dict[str, Any] | None:
    """Times are in nanoseconds."""
    ranks = schedule(plan)
    if not ranks:
        return None
    # In the steady state, the ranks' order comes round when each stage has passed as many microbatches as there
    # are ranks, or a few more where those do not divide the microbatches.
    each = len(plan.stages) // len(ranks)
    distances = sorted({1, 2, *(passes * each * n for passes in (1, 2) for n in range(len(ranks), 2 * len(ranks)))})
    return {
        "microbatches": plan.microbatches,
        "twice": plan.passes_twice,
        "optimizer": _ns(optimizer_start(ranks)),
        "step": _ns(plan.step_time),
        "stages": [[printable(s.first), printable(s.last), *map(_ns, s.compute)] for s in plan.stages],
        "ranks": [_rank(rank, distances) for rank in ranks],
    }


def _ns(seconds: float) -> int:
    return round(1e9 * seconds)


def _rank(rank: RankSchedule, distances: Sequence[int]) -> dict[str, Any]:
    """A kind is a stage, a direction and the wait before it. Each stage takes its microbatches in order."""
    kinds: dict[tuple[int, int, int], int] = {}
    order, clock = [], rank.opening
    for (stage, backward, _), start, time in rank.actions:
        order.append(kinds.setdefault((stage, int(backward), _ns(start - clock)), len(kinds)))
        clock = start + time
    times = {"opening": _ns(rank.opening), "closing": _ns(rank.closing)}
    return {**times, "kinds": list(kinds), "order": _packed(order, distances)}


def _packed(numbers: Sequence[int], distances: Sequence[int]) -> list[int | tuple[int, int]]:
    """A pair (distance, count) stands for that many numbers, each the same as the one that far before it."""
    packed: list[int | tuple[int, int]] = []
    at = 0
    while at < len(numbers):
        count, distance = max((_repeated(numbers, at, distance), distance) for distance in distances)
        if count >= _LEAST_REPEAT:
            packed.append((distance, count))
            at += count
        else:
            packed.append(numbers[at])
            at += 1
    return packed


def _repeated(numbers: Sequence[int], start: int, distance: int) -> int:
    end = start
    while distance <= end < len(numbers) and numbers[end] == numbers[end - distance]:
        end += 1
    return end - start
