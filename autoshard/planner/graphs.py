"""The graphs that one trace offers to a search: with whole logits or chunks of them, for each count of microbatches."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator

from autoshard.capture.logits import can_chunk_logits, chunk_logits
from autoshard.cut.microbatch import counts_for, microbatch_of
from autoshard.cut.rows import RowsInteractError
from autoshard.graph.joint import copied
from autoshard.options import Options
from autoshard.plan.decisions import Decisions
from autoshard.planner.estimate import Estimator
from autoshard.rules.analysis import GraphAnalysis

_LIKELY, _MOST_LIKELY = (
    1.05,
    2,
)  # counts whose estimates are within that factor of the best are solved for, up to so many


class Graphs:
    """Each is made when it is first asked for. `model` is the name that errors use."""

    def __init__(self, analysis: GraphAnalysis, options: Options, model: str) -> None:
        self._options, self._model = options, model
        self.whole = [analysis]  # where no logits leave the model, they can be had in chunks, at a price
        if not options.loss_only and can_chunk_logits(analysis.joint):
            self.whole.append(GraphAnalysis(chunk_logits(copied(analysis.joint), math.prod(options.whole_mesh))))
        self._cut = functools.cache(self._microbatch)

    @functools.cached_property
    def estimator(self) -> Estimator:
        return Estimator(self.whole[-1])

    def _microbatch(self, whole: GraphAnalysis, count: int) -> GraphAnalysis:
        """Under join_batches=False, the trace is of one microbatch already."""
        if count == 1 or not self._options.join_batches:
            return whole
        return GraphAnalysis(microbatch_of(whole, count, self._options, self._model))

    def under(self, options: Options) -> Iterator[GraphAnalysis]:
        return (self._cut(whole, options.microbatches or 1) for whole in self.whole)

    def find(self, decisions: Decisions) -> GraphAnalysis:
        """The graph that they were made for, or else the plain one."""
        graphs = (self._cut(whole, decisions.microbatches) for whole in self.whole)
        return next((graph for graph in graphs if graph.fingerprint == decisions.fingerprint), self.whole[0])

    def counts(self, options: Options) -> list[tuple[int, bool]]:
        """Those of microbatches to try in turn, each with whether it is likely to be the best. The last holds least."""
        if not options.join_batches or not options.whole_step:
            return [(options.microbatches or 1, True)]
        counts = counts_for(self.whole[0].joint, options)
        if len(counts) == 1:
            return [(counts[0], True)]
        times = {count: self.estimator.step_time(options, count) for count in counts}
        ranked = sorted((count for count in counts if times[count] < math.inf), key=times.__getitem__)
        likely = [count for count in ranked[:_MOST_LIKELY] if times[count] <= _LIKELY * times[ranked[0]]]
        more = [count for count in counts if count > max(likely, default=counts[-1])][:1]
        found = {count: count in likely for count in (*likely, *more, counts[-1])}
        try:
            self._cut(self.whole[0], next(count for count in found if count > 1))
        except RowsInteractError:
            return [(1, True)]
        return list(found.items())
