"""The graphs that one trace offers to a search: with whole logits or chunks of them, for each count of microbatches."""

from __future__ import annotations

import copy
import dataclasses
import functools
import math
from collections.abc import Iterator

from autoshard.capture.batch import with_rows_on
from autoshard.capture.patterns.cross_entropy import can_chunk_logits, chunk_logits, find_loss_heads
from autoshard.graph.joint import copied
from autoshard.options import Options
from autoshard.partition.microbatch import counts_for, microbatch_of, own_rows, split_rows
from autoshard.partition.rows import RowsInteractError
from autoshard.plan.decisions import Decisions
from autoshard.planner.estimate import StepTimeEstimator
from autoshard.rules.analysis import GraphAnalysis

_LIKELY, _MOST_LIKELY = 1.05, 2  # counts estimated within that factor of the best are solved for, up to so many
_LARGE_LOGITS = 0.02  # of the budget. Several copies of them are alive at once


class GraphVariants:
    """The variants of a trace are its rewritten graphs, each made on first use. Errors call the model `model`."""

    def __init__(self, analysis: GraphAnalysis, options: Options, model: str) -> None:
        self._options, self._model = options, model
        self.whole = [analysis]  # where no logits leave the model, they can be had in chunks, at a price
        if not options.loss_only and can_chunk_logits(analysis.joint):
            self.whole.append(GraphAnalysis(chunk_logits(copied(analysis.joint), math.prod(options.whole_mesh))))
        self._cut = functools.cache(self._microbatch)

    def on_mesh(self, options: Options) -> GraphVariants:
        """Return the same graphs, with the rows shared out among the ranks of another mesh."""
        other = copy.copy(self)
        other._options, other._cut = options, functools.cache(other._microbatch)
        other.whole = [copy.copy(analysis) for analysis in self.whole]
        for analysis in other.whole:
            analysis.joint = with_rows_on(analysis.joint, self._options.data_ranks, options.mesh, options.batch_axes)
        return other

    @functools.cached_property
    def can_be_cut(self) -> bool:
        """Whether the rows can go through in more than one microbatch."""
        joint = self.whole[0].joint
        counts = counts_for(own_rows(joint), dataclasses.replace(self._options, microbatches=2))
        try:
            return counts[0] > 1 and not joint.ignored and bool(split_rows(self.whole[0], counts[0], self._model))
        except RowsInteractError:
            return False

    @functools.cached_property
    def estimator(self) -> StepTimeEstimator:
        return StepTimeEstimator(self.whole[-1], self._options.cost_model.device_type)

    def _microbatch(self, whole: GraphAnalysis, count: int) -> GraphAnalysis:
        """Under join_batches=False, the trace is of one microbatch already."""
        if count == 1 or not self._options.join_batches:
            return whole
        return GraphAnalysis(microbatch_of(whole, count, self._options, self._model))

    def under(self, options: Options) -> Iterator[GraphAnalysis]:
        """Yield the graphs to try. Whole logits come first, unless a microbatch's take a good part of the budget."""
        count, order = options.microbatches or 1, self.whole
        if options.whole_step and len(order) > 1:
            parts = math.prod(options.mesh) * (count if options.join_batches else 1) // options.own_ranks
            logits = sum(head.normalized.nbytes for head in find_loss_heads(order[0].joint)) / parts
            order = order[::-1] if logits > _LARGE_LOGITS * options.memory_budget else order
        return (self._cut(whole, count) for whole in order)

    def find(self, decisions: Decisions) -> GraphAnalysis:
        """Return the graph that these decisions were made for, or else the plain one."""
        graphs = (self._cut(whole, decisions.microbatches) for whole in self.whole)
        return next((graph for graph in graphs if graph.fingerprint == decisions.fingerprint), self.whole[0])

    def counts(self, options: Options) -> list[tuple[int, bool]]:
        """List the microbatch counts to try, each with whether it is likely the best. The last needs least memory."""
        if not options.join_batches or not options.whole_step:
            return [(options.microbatches or 1, True)]
        counts = counts_for(own_rows(self.whole[0].joint), options)
        if len(counts) == 1:
            return [(counts[0], True)]
        if not self.can_be_cut:
            return [(1, True)]
        times = {count: self.estimator.step_time(options, count) for count in counts}
        ranked = sorted((count for count in counts if times[count] < math.inf), key=times.__getitem__)
        likely = [count for count in ranked[:_MOST_LIKELY] if times[count] <= _LIKELY * times[ranked[0]]]
        # The estimate is least sure of what fits, so one count fewer is solved for too.
        likely += [count for count in counts if count < min(likely, default=0)][-1:]
        more = [count for count in counts if count > max(likely, default=counts[-1])][:1]
        return list({count: count in likely for count in (*likely, *more, counts[-1])}.items())
