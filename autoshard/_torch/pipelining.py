"""Torch's pipeline schedules, as lists of what each rank does in turn."""

from __future__ import annotations

import functools
import types
from typing import Any, NamedTuple

RUN, SEND, RECEIVE = "run", "send", "receive"  # a pass itself, the sending of its results, the receiving of its inputs
FORWARD, BACKWARD, WEIGHT_GRADIENTS = range(3)  # only a zero-bubble schedule has the third, apart from the second
_KINDS = {
    **{"FORWARD": (RUN, FORWARD), "SEND_F": (SEND, FORWARD), "RECV_F": (RECEIVE, FORWARD)},
    **{"FULL_BACKWARD": (RUN, BACKWARD), "SEND_B": (SEND, BACKWARD), "RECV_B": (RECEIVE, BACKWARD)},
    **{"BACKWARD_INPUT": (RUN, BACKWARD), "BACKWARD_WEIGHT": (RUN, WEIGHT_GRADIENTS)},
}


class Action(NamedTuple):
    """An action is one pass of one microbatch through one stage."""

    stage: int
    phase: int
    microbatch: int


def _schedules() -> Any:
    from torch.distributed.pipelining import schedules  # slow to import

    return schedules


def _compute_order(rank: int, ranks: int, each: int, microbatches: int, phases: int) -> list[Any]:
    schedules = _schedules()
    if each == 1 and phases < 3:
        warmup = min(ranks - 1 - rank, microbatches)
        order = schedules._get_1f1b_rank_ops(
            1, ranks, warmup, microbatches - warmup, warmup, rank, lambda step: rank, lambda step: rank
        )
    else:
        rounds = next(n for n in range(max(1, microbatches // ranks), 0, -1) if not microbatches % n)
        sizes = types.SimpleNamespace(
            n_local_stages=each,
            pp_group_size=ranks,
            microbatches_per_round=microbatches // rounds,
            _n_microbatches=microbatches,
        )
        schedule = schedules.ScheduleInterleavedZeroBubble if phases == 3 else schedules.ScheduleInterleaved1F1B
        order = schedule._calculate_single_rank_operations(sizes, rank)
    return [action for action in order if action and (phases > 1 or action.computation_type == schedules.FORWARD)]


@functools.lru_cache(maxsize=64)
def actions(ranks: int, each: int, microbatches: int, phases: int) -> list[list[Action]]:
    """Return each rank's passes in order, given how many stages it has and how many passes a microbatch takes in each.

    With two passes that is 1F1B, which is interleaved if a rank has several stages. With three it is zero bubble.
    """
    if ranks == 1:
        return [[Action(0, phase, n) for n in range(microbatches) for phase in range(phases)]]
    orders = [_compute_order(rank, ranks, each, microbatches, phases) for rank in range(ranks)]
    return [[_ours(item)[1] for item in order] for order in orders]


def _ours(theirs: Any) -> tuple[str, Action]:
    kind, phase = _KINDS[theirs.computation_type.name]
    return kind, Action(theirs.stage_index, phase, theirs.microbatch_index)


@functools.lru_cache(maxsize=16)
def actions_with_transfers(ranks: int, each: int, microbatches: int, phases: int) -> list[list[tuple[str, Action]]]:
    """Like `actions`, with sends and receives where they cannot deadlock. A send directly follows its pass."""
    if ranks == 1:
        return [[(RUN, action) for action in actions(1, 1, microbatches, phases)[0]]]
    order = {rank: _compute_order(rank, ranks, each, microbatches, phases) for rank in range(ranks)}
    order = _schedules()._add_send_recv(order, stage_to_rank=lambda stage: stage % ranks, num_stages=ranks * each)
    return [list(map(_ours, order[rank])) for rank in range(ranks)]
