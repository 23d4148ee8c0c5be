"""Decides how each op of a call runs when its rows go through in several parts, one after the other.

The parts are treated as the ranks of one more mesh axis, so the sharding rules say what each op makes of them. Nothing
can travel along that axis, apart from sums that only the loss and the gradients read.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import torch

from autoshard.errors import AutoshardError, NotPlannableError
from autoshard.graph.ir import Node, Value, is_free, is_zero
from autoshard.graph.layout import REPLICATE, SUM, Placement, Shard
from autoshard.rules.analysis import GraphAnalysis
from autoshard.rules.emit_context import Strategy
from autoshard.rules.expansion import strategy_for
from autoshard.rules.rule import ChunkedDim, Dim

aten = torch.ops.aten
_PLACING = (aten.scatter.src, aten.index_put.default)
_ZEROING = (aten.where.self, aten.masked_fill.Scalar, aten.masked_fill.Tensor)


class RowsInteractError(NotPlannableError):
    """Signals that the model's result for one row depends on others, so that they cannot run apart."""


class RowSplit:
    """Decides how each op runs when the arguments are cut into `count` microbatches, in the way that `pieces` says.

    What depends on no parameter and no random draw, such as a count of the labels, can also be had from all rows.
    """

    def __init__(self, analysis: GraphAnalysis, count: int, pieces: Mapping[Value, Shard], model: str) -> None:
        self._analysis, self._mesh, self._model, joint = analysis, (count,), model, analysis.joint
        starts = [item.value for item in joint.inputs if item.kind == "parameter" or item.requires_grad]
        starts += [output.tangent for output in joint.outputs if output.tangent is not None]
        starts += [value for node in analysis.draws for value in node.results]
        self._learned = analysis.downstream(starts)
        self._known: dict[object, Strategy | None] = {}
        self.placed: dict[Value, Placement] = dict(pieces)  # as they come about; any others are whole
        self.sums: list[Value] = []  # those of forward
        self._summed: dict[Value, Node] = {}  # what is computed from these, with the op that sums
        self._natural: dict[Node, Strategy] = {}
        for node in joint.nodes:
            self._follow(node)
        self.strategies: dict[Node, list[Strategy]] = {}  # an op may run both on a part of the rows and on all
        self.wanted: dict[Value, dict[Placement, None]] = {}
        self._want_results()
        for node in reversed(joint.nodes):
            self._serve(node)

    def placement(self, value: Value) -> Placement:
        return self.placed.get(value, REPLICATE)

    def _strategy(self, node: Node, pick: tuple[int, int] | None) -> Strategy | None:
        if (key := (self._analysis.signature[node], pick)) not in self._known:
            self._known[key] = strategy_for(node, self._analysis.rules[node], [pick], self._mesh)
        return self._known[key]

    def _splitting(self, node: Node, position: int, shard: Shard) -> Iterator[Strategy]:
        """The strategies under which one of the op's tensors, counted from its first operand, is cut so."""
        for index, factor in enumerate(self._analysis.rules[node].factors):
            roles = (*factor.operands, *factor.results)
            role = roles[position]
            if ChunkedDim in map(type, roles) or not isinstance(role, Dim) or role.dim != shard.dim:
                continue
            if not shard.block % role.scale and (found := self._strategy(node, (index, shard.block // role.scale))):
                yield found

    def _accepts(self, node: Node, strategy: Strategy) -> bool:
        return all(
            self.placement(value) in (wanted, REPLICATE) or value not in self._learned
            for value, (wanted,) in zip(node.operands, strategy.operands, strict=True)
        )

    def _follow(self, node: Node) -> None:
        parts = [(index, value) for index, value in enumerate(node.operands) if value in self.placed]
        summing = next((self._summed[value] for value in node.operands if value in self._summed), None)
        if summing is not None and not node.backward:
            self._summed.update(dict.fromkeys(node.results, summing))
        if not parts:
            return
        index, leader = max(parts, key=lambda pair: pair[1] in self._learned)
        placement = self.placed[leader]
        candidates = self._splitting(node, index, placement) if isinstance(placement, Shard) else self._linear(node)
        strategy = next((found for found in candidates if self._accepts(node, found)), None)
        placements = [] if strategy is None else [placement for (placement,) in strategy.results]
        is_cut = strategy is not None and (_are_cut(placements) or node.results[0] in self._learned)
        if leader not in self._learned and not is_cut:
            return  # it runs on all rows
        if strategy is None or not all(isinstance(p, Shard) or p in (SUM, REPLICATE) for p in placements):
            raise self._refusal(node)
        if summing is not None and not node.backward:
            raise self._refusal(summing)
        self._natural[node] = strategy
        for value, placement in zip(node.results, placements, strict=True):
            if placement == SUM and not node.backward:
                self.sums.append(value)
                self._summed[value] = node
            elif placement != REPLICATE:
                self.placed[value] = placement

    def _linear(self, node: Node) -> Iterator[Strategy]:
        """The ways to pass on gradients that are only this part's terms."""
        rule = self._analysis.rules[node]
        for index, factor in enumerate(rule.factors):
            if not factor.size and (found := self._strategy(node, (index, 0))):
                yield found
        pending = [self.placement(value) == SUM for value in node.operands]
        if _is_derivative(node, pending):
            operands = tuple((SUM if flag else REPLICATE,) for flag in pending)
            yield Strategy((None,), operands, ((SUM,),) * len(node.results))

    def _want_results(self) -> None:
        joint = self._analysis.joint
        left = [(output.name, output.value) for output in joint.outputs]
        left += [(item.name, item.update) for item in joint.inputs if item.update is not None]
        for name, value in left:
            if value in self.placed and value in self._learned:
                raise AutoshardError(
                    f"forward leaves a value for each row in {name}, which microbatches would overwrite. Keep a sum or "
                    "a mean over the rows there, or pass microbatches=1."
                )
            self._want(value, REPLICATE)
        for item in joint.inputs:
            if item.gradient is not None:
                wanted = self.placed.get(item.value, SUM)
                if self.placement(item.gradient) not in (wanted, REPLICATE):
                    raise self._refusal(item.gradient.node)
                self._want(item.gradient, wanted)

    def _want(self, value: Value, placement: Placement) -> None:
        if placement == SUM and self.placement(value) != SUM:
            placement = REPLICATE  # which the parts add only once
        self.wanted.setdefault(value, {})[placement] = None

    def _serve(self, node: Node) -> None:
        """Choose the strategies that give the op's results as its readers want them."""
        if is_free(node.results[0]):
            return
        natural, chosen = self._natural.get(node), dict[Strategy, None]()
        for position, value in enumerate(node.results):
            for placement in self.wanted.get(value, ()):
                if natural is not None and (value in self._learned or natural.results[position] == (placement,)):
                    chosen[natural] = None
                else:
                    chosen[self._giving(node, position, placement)] = None
        if len(chosen) > 1 and self._analysis.is_random(node):
            raise self._refusal(node)
        self.strategies[node] = list(chosen)
        for strategy in chosen:
            for value, (placement,) in zip(node.operands, strategy.operands, strict=True):
                self._want(value, placement)

    def _giving(self, node: Node, position: int, placement: Placement) -> Strategy:
        """For an op that could run on all rows. It does if it must, and its result is cut afterwards."""
        whole = self._strategy(node, None)
        assert whole is not None
        if not isinstance(placement, Shard):
            return whole
        if not node.backward and node.results[0] in self._summed:
            raise self._refusal(self._summed[node.results[0]])
        for strategy in self._splitting(node, len(node.operands) + position, placement):
            if _are_cut([placement for (placement,) in strategy.results]):
                return strategy
        return whole

    def _refusal(self, node: Node | None) -> RowsInteractError:
        where = ""
        if node is not None:
            where = f" in {node.origin.module or 'forward'}" + (
                f", at {node.origin.source}" if node.origin.source else ""
            )
            where += f" ({node.target}{' in backward' if node.backward else ''})"
        return RowsInteractError(
            f"The rows of {self._model} interact{where}, as under BatchNorm or a contrastive loss, so microbatches "
            "would change the result. Pass microbatches=1, or join_batches=False for the mean over the microbatches, "
            "as with accumulation by hand."
        )


def _are_cut(placements: Sequence[Placement]) -> bool:
    return all(isinstance(placement, Shard) or placement == REPLICATE for placement in placements)


def _is_derivative(node: Node, pending: Sequence[bool]) -> bool:
    """Whether the op is linear in those gradients, though its rule does not let a pending sum through."""
    if sum(pending) != 1:
        return False
    if node.target in _ZEROING:
        others = [item for item in node.args if not (isinstance(item, Value) and item.dtype == torch.bool)]
        others.remove(node.operands[pending.index(True)])
        return all(map(is_zero, others))
    if node.target in _PLACING:
        return pending[-1] and is_zero(node.operands[0])
    if node.target is aten._to_copy.default:
        return node.results[0].dtype.is_floating_point
    return pending[0] and "backward" in str(node.target) and str(node.target).startswith(("aten.", "autoshard."))
