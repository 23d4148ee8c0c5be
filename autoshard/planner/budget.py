"""How much memory a plan may take. Every stage gets its answer from here."""

from __future__ import annotations

from typing import NamedTuple

from autoshard.options import Options

_BLOCKS_IN_FLIGHT = 2  # beside the one in use, FSDP holds a prefetched block and a block of whole gradients
_FULLEST_BUCKET = 2**25  # of gradients from eager code
_NEARLY_EVEN = 1.25  # a param_fraction up to this many even shares only leaves room for padding and small tensors


class Budget:
    """`limit` is never exceeded. Whoever passes only `param_fraction` gets FSDP's peak too, if that can be had.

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

    def derive(self, fsdp_peak: int, fsdp_stored: int, least_stored: float) -> int:
        """From FSDP's peak with nothing in flight, and the parameter bytes that it stores and that any plan must.

        What a loose fraction allows beyond FSDP's share, or constraints force, brings its gradients and state along.
        """
        allowed = min(self.most_stored, self._parameter_bytes) - _NEARLY_EVEN * fsdp_stored
        extra = max(0.0, allowed, least_stored - fsdp_stored) * (2 + self._options.optimizer_state)
        extra /= self._options.pipeline_ranks
        return min(self.limit, fsdp_peak + self.in_flight + int(extra))

    def cap(self, target: int, peak: int) -> int:
        """The peak that the passes may fill up to, if it is `peak` before them."""
        if self._options.reshard_after_forward:  # prefetching must not gather it all again at once
            target = min(target, peak + self.in_flight)
        return max(target, peak)


class EagerRoom(NamedTuple):
    """How the budget is shared out where a model runs module by module. All are bytes on one rank."""

    fixed: int  # parameters, gradients and the optimizer's state
    gradients: int  # whole ones, from when they are made until they have been reduced
    training: int  # for gathered weights, in a call with gradients
    inference: int  # the same without
    saved: int  # for what compiled modules keep for backward
    bucket: int  # for whole gradients that wait to be reduced


def eager_room(options: Options, stored: int, trained: int, gathered: int, largest: int) -> EagerRoom:
    """From the bytes that a rank stores and trains, those of all sharded weights, and those of the largest bundle.

    What eager code keeps is not known beforehand, so half of the free memory is left to it.
    """
    fixed = stored + int((1 + options.optimizer_state) * trained)
    in_use = min(gathered, _BLOCKS_IN_FLIGHT * largest)
    gradients = _BLOCKS_IN_FLIGHT * largest if trained else 0
    spare = max(0, options.memory_budget - fixed - in_use - gradients) // 2
    keeps = options.reshard_after_forward is False
    if options.reshard_after_forward is None:
        keeps = 2 * (gathered - in_use) <= spare and (options.param_fraction is None or options.budget_given)
    training = gathered if keeps else in_use
    saved = max(0, spare - (training - in_use))
    return EagerRoom(fixed, gradients, training, in_use + spare, saved, min(largest // 2, _FULLEST_BUCKET))


def can_replicate(options: Options, parameter_bytes: int, trained_bytes: int) -> bool:
    """Whether a model that runs module by module leaves half of the budget free with its weights whole."""
    if options.param_fraction is not None and options.param_fraction < 1:
        return False
    return 2 * (parameter_bytes + (1 + options.optimizer_state) * trained_bytes) <= options.memory_budget
