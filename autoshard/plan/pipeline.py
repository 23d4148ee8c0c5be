"""Predicts when each stage of a pipeline works on each microbatch, in the order that torch's schedule gives."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from autoshard._torch.pipelining import BACKWARD, FORWARD, WEIGHT_GRADIENTS, Action, actions


class StageTimes(NamedTuple):
    """Holds a stage's seconds for one microbatch."""

    compute: tuple[float, ...]  # of forward and backward, and of the weight gradients if those run apart
    transfer: tuple[float, float]  # from the end of each of the first two until the neighbour has its results


class TimedAction(NamedTuple):
    """Says when one action of a pipeline's schedule runs."""

    action: Action
    start: float
    time: float


def schedule_name(ranks: int, stages: int, splits_backward: bool = False) -> str:
    if ranks == 1:
        return ""
    return "interleaved " * (stages > ranks) + "zero-bubble " * splits_backward + "1F1B"


def simulate_schedule(
    stages: Sequence[StageTimes], ready: Sequence[float], microbatches: int, trains: bool = True
) -> list[list[TimedAction]]:
    """For each rank, which can begin at its time in `ready`."""
    orders = actions(len(ready), len(stages) // len(ready), microbatches, len(stages[0].compute) if trains else 1)
    clocks, played = list(ready), [list[TimedAction]() for _ in ready]
    arrives: dict[tuple[int, int, int], float] = {}
    left = sum(map(len, orders))
    while left:
        before = left
        for rank, order in enumerate(orders):
            done = played[rank]
            while len(done) < len(order):
                stage, phase, microbatch = action = order[len(done)]
                receives = stage != {FORWARD: 0, BACKWARD: len(stages) - 1, WEIGHT_GRADIENTS: stage}[phase]
                if receives and action not in arrives:
                    break
                start, time = max(clocks[rank], arrives.pop(action, 0.0)), stages[stage].compute[phase]
                clocks[rank] = start + time
                if phase != WEIGHT_GRADIENTS:
                    following = stage - 1 if phase == BACKWARD else stage + 1
                    arrives[following, phase, microbatch] = clocks[rank] + stages[stage].transfer[phase]
                done.append(TimedAction(action, start, time))
                left -= 1
        assert left < before, "the schedule cannot finish"
    return played


def end_of(played: Sequence[Sequence[TimedAction]]) -> float:
    """Return when the last rank has finished its last pass."""
    return max(row[-1].start + row[-1].time for row in played)
