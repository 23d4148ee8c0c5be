"""Torch's pipeline schedules, as lists of what each rank does in turn."""

from __future__ import annotations

import functools
import types
from typing import Any, NamedTuple

RUN, SEND, RECEIVE = "run", "send", "receive"  # a pass itself, the sending of its results, the receiving of its inputs
_KINDS = {"FORWARD": RUN, "FULL_BACKWARD": RUN, "SEND_F": SEND, "SEND_B": SEND, "RECV_F": RECEIVE, "RECV_B": RECEIVE}


class Action(NamedTuple):
    """An action is one pass of one microbatch through one stage."""

    stage: int
    backward: bool
    microbatch: int


def _schedules() -> Any:
    from torch.distributed.pipelining import schedules  # slow to import

    return schedules


def _compute_order(rank: int, ranks: int, each: int, microbatches: int, trains: bool) -> list[Any]:
    schedules = _schedules()
    if each == 1:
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
        order = schedules.ScheduleInterleaved1F1B._calculate_single_rank_operations(sizes, rank)
    return [action for action in order if action and (trains or action.computation_type == schedules.FORWARD)]


@functools.lru_cache(maxsize=64)
def actions(ranks: int, each: int, microbatches: int, trains: bool) -> list[list[Action]]:
    """For each rank, in order: under 1F1B if it has one stage, and else under interleaved 1F1B."""
    if ranks == 1:
        return [[Action(0, backward, n) for n in range(microbatches) for backward in (False, True)[: 1 + trains]]]
    return [list(map(_action, _compute_order(rank, ranks, each, microbatches, trains))) for rank in range(ranks)]


def _action(theirs: Any) -> Action:
    is_backward = theirs.computation_type.name in ("FULL_BACKWARD", "SEND_B", "RECV_B")
    return Action(theirs.stage_index, is_backward, theirs.microbatch_index)


@functools.lru_cache(maxsize=16)
def actions_with_transfers(ranks: int, each: int, microbatches: int, trains: bool) -> list[list[tuple[str, Action]]]:
    """Like `actions`, with sends and receives where they cannot deadlock. A send directly follows its pass."""
    if ranks == 1:
        return [[(RUN, action) for action in actions(1, 1, microbatches, trains)[0]]]
    order = {rank: _compute_order(rank, ranks, each, microbatches, trains) for rank in range(ranks)}
    order = _schedules()._add_send_recv(order, stage_to_rank=lambda stage: stage % ranks, num_stages=ranks * each)
    return [[(_KINDS[item.computation_type.name], _action(item)) for item in order[rank]] for rank in range(ranks)]
