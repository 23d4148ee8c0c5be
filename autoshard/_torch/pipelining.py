"""The orders of torch's pipeline schedules, and its runtime for them, with stages of ours."""

from __future__ import annotations

import functools
import logging
import types
from collections.abc import Sequence
from typing import Any, NamedTuple


class Action(NamedTuple):
    """One pass of one microbatch through one stage."""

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
    forward = _schedules().FORWARD
    return [
        [
            Action(action.stage_index, action.computation_type != forward, action.microbatch_index)
            for action in _compute_order(rank, ranks, each, microbatches, trains)
        ]
        for rank in range(ranks)
    ]


class ScheduledStage:
    """What torch's runtime asks of a stage. A subclass posts its own sends and receives, so that it can free them."""

    submod = None

    def __init__(self, number: int, count: int, rank: int, ranks: int) -> None:
        self.stage_index, self.num_stages, self.group_rank, self.group_size = number, count, rank, ranks
        self.is_first, self.is_last = number == 0, number == count - 1

    def run(self, backward: bool, microbatch: int) -> None:
        raise NotImplementedError

    def send(self, backward: bool, microbatch: int) -> None:
        raise NotImplementedError

    def receive(self, backward: bool, microbatch: int) -> None:
        raise NotImplementedError

    def forward_one_chunk(self, microbatch: int, *args: Any, **kwargs: Any) -> None:
        self.run(False, microbatch)

    def backward_one_chunk(self, microbatch: int, *args: Any, **kwargs: Any) -> None:
        self.run(True, microbatch)

    def get_fwd_send_ops(self, microbatch: int) -> list[Any]:
        self.send(False, microbatch)
        return []

    def get_bwd_send_ops(self, microbatch: int) -> list[Any]:
        self.send(True, microbatch)
        return []

    def get_fwd_recv_ops(self, microbatch: int) -> list[Any]:
        self.receive(False, microbatch)
        return []

    def get_bwd_recv_ops(self, microbatch: int) -> list[Any]:
        self.receive(True, microbatch)
        return []


@functools.lru_cache(maxsize=16)
def _with_transfers(ranks: int, each: int, microbatches: int, trains: bool) -> dict[int, list[Any]]:
    order = {rank: _compute_order(rank, ranks, each, microbatches, trains) for rank in range(ranks)}
    return _schedules()._add_send_recv(order, stage_to_rank=lambda stage: stage % ranks, num_stages=ranks * each)  # type: ignore[no-any-return]


def run_schedule(stages: Sequence[ScheduledStage], microbatches: int, trains: bool) -> None:
    """All ranks of the pipeline call this, each with its own stages."""
    ranks = stages[0].group_size
    if ranks == 1:
        for action in actions(1, 1, microbatches, trains)[0]:
            stages[0].run(action.backward, action.microbatch)
        return
    schedules = _schedules()
    runtime = schedules._PipelineScheduleRuntime(list(stages), microbatches, scale_grads=False)
    runtime.pipeline_order_with_comms = _with_transfers(ranks, len(stages), microbatches, trains)
    runtime._initialize_stages = lambda *args, **kwargs: None  # which would find the shapes by a trial step
    level = schedules.logger.level
    schedules.logger.setLevel(logging.CRITICAL)  # it prints every rank's whole schedule before an error
    try:
        runtime._step_microbatches(return_outputs=False)
    finally:
        schedules.logger.setLevel(level)
