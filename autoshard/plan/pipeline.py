"""Predicts when each stage of a pipeline works on each microbatch, in the order that torch's schedule gives."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from autoshard._torch.pipelining import Action, actions


class StageTimes(NamedTuple):
    """Holds a stage's seconds for one microbatch, each as a pair for forward and for backward."""

    compute: tuple[float, float]
    transfer: tuple[float, float]  # from the end of that pass until the neighbour has its results


class TimedAction(NamedTuple):
    """Says when one action of a pipeline's schedule runs."""

    action: Action
    start: float
    time: float


def schedule_name(ranks: int, stages: int) -> str:
    if ranks == 1:
        return ""
    return "1F1B" if stages == ranks else "interleaved 1F1B"


def simulate_schedule(
    stages: Sequence[StageTimes], ready: Sequence[float], microbatches: int, trains: bool = True
) -> list[list[TimedAction]]:
    """For each rank, which can begin at its time in `ready`."""
    orders = actions(len(ready), len(stages) // len(ready), microbatches, trains)
    clocks, played = list(ready), [list[TimedAction]() for _ in ready]
    arrives: dict[tuple[int, bool, int], float] = {}
    left = sum(map(len, orders))
    while left:
        before = left
        for rank, order in enumerate(orders):
            done = played[rank]
            while len(done) < len(order):
                stage, backward, microbatch = action = order[len(done)]
                is_first = stage == (len(stages) - 1 if backward else 0)
                if not is_first and action not in arrives:
                    break
                start, time = max(clocks[rank], arrives.pop(action, 0.0)), stages[stage].compute[backward]
                clocks[rank] = start + time
                following = stage - 1 if backward else stage + 1
                arrives[following, backward, microbatch] = clocks[rank] + stages[stage].transfer[backward]
                done.append(TimedAction(action, start, time))
                left -= 1
        assert left < before, "the schedule cannot finish"
    return played
