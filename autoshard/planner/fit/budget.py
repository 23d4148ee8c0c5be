"""Says how much memory a plan may take. Every phase of planning gets its answer from here."""

from __future__ import annotations

from typing import NamedTuple

from autoshard.options import Options

_BLOCKS_IN_FLIGHT = 2  # beside the one in use, FSDP holds a prefetched block and a block of whole gradients
_FULLEST_BUCKET = 2**25  # of gradients from eager code
_NEARLY_EVEN = 1.25  # a param_fraction up to this many even shares only leaves room for padding and small tensors


class MemoryBudget:
    """A memory budget gives the peak that a plan may reach, and the bytes of parameters that a rank may store.

    `limit` is never exceeded. Whoever passes only `param_fraction` gets FSDP's peak too, if that can be had.
    `block_bytes` are those of the parameters that the largest block reads.
    """

    def __init__(self, options: Options, parameter_bytes: int, block_bytes: int) -> None:
        self._options, self._parameter_bytes = options, parameter_bytes
        self.limit = options.memory_budget
        self.in_flight = _BLOCKS_IN_FLIGHT * block_bytes
        self.is_derived = options.param_fraction is not None and not options.budget_given
        fraction = options.param_fraction
        self.most_stored = float("inf") if fraction is None else fraction * parameter_bytes * (1 + 1e-12)
        self.most_stored *= options.pipeline_ranks  # of all stages together

    @property
    def fullest_bucket(self) -> int:
        """The most that the weights or gradients in one bucket can be expected to have room for."""
        if self.is_derived or self._options.reshard_after_forward:
            return min(self._parameter_bytes, self.in_flight)
        return self._parameter_bytes

    def derive(self, fsdp_peak: int, fsdp_stored: int, least_stored: float, trained: float) -> int:
        """From FSDP's peak with nothing in flight, and the parameter bytes that it stores and that any plan must.

        What a loose fraction allows beyond FSDP's share, or constraints force, brings its gradients and state along.
        Weights in flight take at most half of what sharding saves. `trained` is the trained share of the bytes.
        """
        allowed = min(self.most_stored, self._parameter_bytes) - _NEARLY_EVEN * fsdp_stored
        extra = max(0.0, allowed, least_stored - fsdp_stored) * (2 + self._options.optimizer_state)
        extra /= self._options.pipeline_ranks
        saved = (self._parameter_bytes - fsdp_stored) * (1 + trained * (1 + self._options.optimizer_state))
        return min(self.limit, fsdp_peak + int(min(self.in_flight, max(saved, 0) / 2) + extra))

    def cap(self, target: int, peak: int) -> int:
        """The peak that the passes may fill up to, if it is `peak` before them."""
        if self._options.reshard_after_forward:  # prefetching must not gather it all again at once
            target = min(target, peak + self.in_flight)
        return max(target, peak)


class EagerRoom(NamedTuple):
    """An eager room is the budget of a call with eager parts, shared out by purpose. All are bytes on one rank."""

    fixed: int  # parameters, gradients and the optimizer's state
    least_weights: int  # the gathered weights in use, and those that are prefetched
    gradients: int  # whole ones, from when they are made until they have been reduced
    spare: int  # what those three leave. Eager code's activations and the following share it
    weights: int  # for gathered weights, including `least_weights`
    keeps_weights: bool  # whether that is room for all of them
    held_gradients: int  # for whole gradients that no_sync adds up
    programs: int  # for what the submodules' programs take beside their parameters
    bucket: int  # for whole gradients that wait to be reduced


def eager_room(
    options: Options,
    fixed: int,
    gathered: int,
    largest: int,
    whole_gradients: int | None,
    activations: int | None,
    accumulates: bool,
) -> EagerRoom:
    """Share out the budget.

    Args:
        fixed: What a rank's parameters take, with their gradients and the optimizer's state.
        gathered: The sharded weights that eager code may read, whole.
        largest: The largest unit of the weights that it may read.
        whole_gradients: The gradients of the sharded ones, or None in a call that computes no gradient.
        activations: What eager code takes. While that is None, half of the free memory is left to it.
        accumulates: Whether the model is called under no_sync.
    """
    in_use = min(gathered, _BLOCKS_IN_FLIGHT * largest)
    gradients = 0 if whole_gradients is None else _BLOCKS_IN_FLIGHT * largest
    spare = options.memory_budget - fixed - in_use - gradients
    free = max(0, spare // 2 if activations is None else spare - activations)
    may_hold = options.param_fraction is None or options.budget_given  # otherwise the user has asked for FSDP's peak
    keeps = options.reshard_after_forward is False
    if options.reshard_after_forward is None:
        keeps = may_hold and 2 * (gathered - in_use) <= free
    weights = gathered if keeps else in_use
    free = max(0, free - (weights - in_use))
    holds = accumulates and may_hold and not options.dtensor_params
    held = min(whole_gradients or 0, free // 2) if holds else 0
    bucket = min(largest // 2, _FULLEST_BUCKET)
    return EagerRoom(fixed, in_use, gradients, spare, weights, weights >= gathered, held, free - held, bucket)


def with_state(options: Options, stored: int, trained: int) -> int:
    """The bytes of some parameters, with the gradients and the optimizer's state of those that are trained."""
    return stored + int((1 + options.optimizer_state) * trained)


def can_replicate(options: Options, parameter_bytes: int, trained_bytes: int) -> bool:
    """Whether a model with eager parts leaves half of the budget free with its weights whole."""
    if options.param_fraction is not None and options.param_fraction < 1:
        return False
    return 2 * with_state(options, parameter_bytes, trained_bytes) <= options.memory_budget
