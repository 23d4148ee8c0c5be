"""How much memory a plan may take. Every stage gets its answer from here."""

from __future__ import annotations

from autoshard.options import Options

_BLOCKS_IN_FLIGHT = 2  # beside the one in use, FSDP holds a prefetched block and a block of whole gradients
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
        return min(self.limit, fsdp_peak + self.in_flight + int(extra))

    def cap(self, target: int, peak: int) -> int:
        """The peak that the passes may fill up to, if it is `peak` before them."""
        if self._options.reshard_after_forward:  # prefetching must not gather it all again at once
            target = min(target, peak + self.in_flight)
        return max(target, peak)
