"""Watches one run of a graph, if the profiler or anomaly mode is on."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from torch import Tensor

from autoshard._torch.autograd import is_profiling
from autoshard.compile.backends import Boxed
from autoshard.runtime.debug import anomaly
from autoshard.runtime.debug.source import PieceSource
from autoshard.runtime.debug.spans import SpanStack

Groups = Iterator[dict[int, Tensor]]  # a graph's outputs by their positions, as they are finished


def is_watching() -> bool:
    return is_profiling() or anomaly.is_checking()


class GraphWatch:
    """Runs a graph's pieces inside profiler spans, and looks for NaNs in their results."""

    def __init__(self, phase: str) -> None:
        self._phase, self._checks_nans = phase, anomaly.is_checking()
        self._spans = SpanStack(phase) if is_profiling() else None
        self._first_nan: anomaly.NanSource | None = None

    def run_piece(self, source: PieceSource, function: Boxed, inputs: list[Tensor]) -> Sequence[Tensor]:
        kept = inputs.copy() if self._checks_nans and not (self._first_nan and self._first_nan.is_origin) else None
        with self._spans.around(source) if self._spans else contextlib.nullcontext():
            outputs = function(inputs)
        if kept is not None and (found := anomaly.find_nan(source, kept, outputs)):
            self._first_nan = found if found.is_origin else self._first_nan or found
        return outputs

    def run_graph(self, groups: Groups) -> Groups:
        """In anomaly mode the whole graph runs before anything is raised, since other ranks wait in its collectives."""
        try:
            if not self._checks_nans:
                for group in groups:
                    if self._phase == "backward":  # autograd's own spans end and begin between two groups
                        self._close_spans()
                    yield group
                return
            finished = list(groups)
        finally:
            self._close_spans()
        if self._phase == "forward" and self._first_nan:
            anomaly.report_forward(self._first_nan)
        elif self._phase == "backward" and any(anomaly.has_nan(t) for group in finished for t in group.values()):
            raise anomaly.gradient_error(self._first_nan)
        while finished:
            yield finished.pop(0)

    def _close_spans(self) -> None:
        if self._spans:
            self._spans.move_to(())
