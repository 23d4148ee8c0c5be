"""Follows the rows of one sort through a layer of experts, and collects the ops that run on them.

Between the sort and its undoing, every op must treat each row by itself. The order of the rows then does not matter, so
ranks can sort their own tokens, or send them to the experts.

The op that replaces the layer does not run the model's own sort and offsets, so `sorting` has to prove what those are.
Unless the graph also shows that every key is the number of an expert, it treats other keys as those offsets would.
"""

from __future__ import annotations

import hashlib
import heapq
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from autoshard.capture.moe.bounds import ALWAYS_FALSE, ALWAYS_TRUE, UNBOUNDED, Interval
from autoshard.capture.moe.row_indexing import RowIndexing, row_indexing
from autoshard.capture.moe.sorting import (
    InverseSortOrder,
    KeyCounts,
    RouterKeys,
    SortAnalysis,
    SortOrder,
    is_sort_of_keys,
)
from autoshard.capture.patterns.matching import PatternMismatch, require
from autoshard.graph.ir import Node, Value, is_free, is_zero
from autoshard.graph.joint import JointGraph
from autoshard.graph.mixture import EXPERT, SLOT, TOKEN, Mixture, MixturePass, StrayKeys, is_grouped_product
from autoshard.graph.sizes import sizes_in
from autoshard.kernels.mixture import EXPERTS
from autoshard.kernels.row_program import ROWS
from autoshard.kernels.seeded import is_random
from autoshard.rules import rule_for
from autoshard.rules.rule import Dim

aten = torch.ops.aten
_SHAPED = (aten.reshape.default, aten.expand.default, aten.slice_backward.default, aten.select_backward.default)
_SPLITS = (aten.split.Tensor, aten.split_with_sizes.default)
_BY_ROW = {
    *_SHAPED,
    *_SPLITS,
    *(aten._to_copy.default, aten.clone.default, aten.permute.default, aten.cat.default, aten.stack.default),
    *(aten.slice.Tensor, aten.select.int, aten.unbind.int),
    *(aten.sum.dim_IntList, aten.mean.dim),
}
_GRADIENT_VIEWS = (aten.permute.default, aten._to_copy.default)


def _is_transpose(node: Node) -> bool:
    """Of each expert's matrix."""
    return node.target is aten.permute.default and node.args[1][0] == 0


def _with_rows(value: Value, dim: int = 0) -> Value:
    return value.like([ROWS if index == dim else size for index, size in enumerate(value.shape)])


class UnsupportedOp(PatternMismatch):
    """Signals that an op cannot become part of a layer of experts."""

    def __init__(self, node: Node) -> None:
        self.node = node


class _PassDraft:
    """Collects one pass of a layer of experts. `side` has the mixture's own values, and the rest the graph's."""

    def __init__(self) -> None:
        self.replaced: list[Node] = []
        self.side = MixturePass([], [], [])
        self.operands: list[Value] = []
        self.results: list[Value] = []
        self.sums: list[tuple[Node, Value, Value]] = []  # an op that added rows to a tensor, that, and their total


class ExpertLayer:
    """Follows the sorted rows of one sort through both passes. Nothing changes unless the constructor returns."""

    def __init__(
        self,
        sorting: SortAnalysis,
        users: Mapping[Value, Sequence[Node]],
        position: Mapping[Node, int],
        joint: JointGraph,
    ) -> None:
        self._sorting, self.keys, self._slots = sorting, sorting.keys, sorting.keys.shape[0]
        readers = {node for value in sorting.derived for node in users.get(value, ())}
        readers = {node for node in readers if node.results[0] not in sorting.derived}
        counts = {node.argument("offs").shape[0] for node in readers if is_grouped_product(node)}
        require(len(counts) == 1 and self.keys.device == joint.device)
        self._experts, self.per_token = counts.pop(), 1
        self.sorted = Value((ROWS,), torch.int64, joint.device)
        self.offsets = Value((self._experts,), torch.int32, joint.device)
        self.passes = _PassDraft(), _PassDraft()
        self.zeros: list[Value] = []  # of the mixture, with an entry for each expert
        self._rows: dict[Value, Value] = {}  # the graph's sorted rows, and the mixture's value for each
        self._weights: dict[Value, Value] = {}
        self._key_rows: dict[Value, Value] = {}  # the same for those that follow from the keys alone, such as a mask
        self._grouped: Interval | None = None  # the keys that the offsets put in some expert's group
        self._allowed = UNBOUNDED  # the keys for which the model's own ops do not fail
        self._users, self._leaving = users, set(joint.results())
        queue = sorted((position[node], node) for node in readers)
        while queue:
            _, node = heapq.heappop(queue)
            self._pass = self.passes[node.backward]
            try:
                if self._take(node):
                    self._pass.replaced.append(node)
            except PatternMismatch:
                raise UnsupportedOp(node) from None
            later = {user for value in node.results if value in self._rows for user in users.get(value, ())} - readers
            readers |= later
            for user in later:
                heapq.heappush(queue, (position[user], user))
        require(self._leaving.isdisjoint(self._rows) and self.passes[0].results)
        for part in self.passes:
            part.replaced.sort(key=position.__getitem__)
            require(all(value.dtype.is_floating_point for value in part.results))
            require(all(value.device == joint.device for value in (*part.operands, *part.results)))
            require(
                not sizes_in([(node.args, node.kwargs, [v.shape for v in node.results]) for node in part.side.nodes])
            )
            require(not sizes_in([value.shape for value, _ in part.side.operands]))

    def _take(self, node: Node) -> bool:
        """False for an op that only reads the keys, as a balancing loss does."""
        indexing = row_indexing(node)
        meaning = self._sorting.meaning(indexing.indices) if indexing else None
        if indexing and meaning == RouterKeys(is_sorted=True):
            self._by_expert(node, indexing)
        elif indexing and isinstance(meaning, SortOrder | InverseSortOrder):
            self._crossing(node, indexing, meaning)
        elif is_grouped_product(node):
            self._product(node)
        elif self._rows.keys().isdisjoint(node.operands):
            return False
        elif (source := self._unmasked(node)) is not None:
            self._rows[node.results[0]] = self._rows[source]
        else:
            self._rows.update(zip(node.results, self._by_row(node), strict=True))
        return True

    def _unmasked(self, node: Node) -> Value | None:
        """The rows that the op returns unchanged, if it only applies a mask that is proven to select nothing else."""
        source, bounds = None, self._sorting.bounds
        if node.target is aten.masked_fill.Scalar and bounds.of(node.args[1]) == ALWAYS_FALSE:
            source = node.args[0]
        elif node.target is aten.where.self:
            source = {ALWAYS_TRUE: node.args[1], ALWAYS_FALSE: node.args[2]}.get(bounds.of(node.args[0]))
        result = node.results[0]
        return source if source in self._rows and (source.shape, source.dtype) == (result.shape, result.dtype) else None

    def _inner(self, value: Value) -> Value:
        self._rows[value] = _with_rows(value)
        return self._rows[value]

    def _add(self, node: Node, operands: Sequence[Value], results: list[Value]) -> None:
        args, kwargs = node.bind(operands)
        if node.target in _SHAPED:
            args = (args[0], list(results[0].shape), *args[2:])
        self._pass.side.nodes.append(Node(node.target, args, kwargs, results, node.slots, node.backward))

    def _filled(self, value: Value, shape: Sequence[int]) -> Value:
        assert value.node is not None
        made = value.like(shape)
        self._pass.side.nodes.append(
            Node(value.node.target, (list(shape), value.node.args[1]), value.node.kwargs, [made])
        )
        return made

    def _operand(self, outer: Value, inner: Value, kind: str) -> None:
        require(outer not in self._rows)
        self._pass.operands.append(outer)
        self._pass.side.operands.append((inner, kind))

    def _result(self, outer: Value, inner: Value, kind: str) -> None:
        view, *others = self._users.get(outer, [None])
        is_only_viewed = view is not None and _is_transpose(view) and not others and outer not in self._leaving
        if view is not None and is_only_viewed and kind == EXPERT:  # the gradient may lie as the weight does already
            self._pass.replaced.append(view)
            self._add(view, [inner], [transposed := view.results[0].like()])
            self._result(view.results[0], transposed, kind)
        elif view is not None or outer in self._leaving:
            self._pass.results.append(outer)
            self._pass.side.results.append((inner, kind))

    def _weight(self, value: Value) -> Value:
        """Its transposes are taken inside, so that both passes read one tensor."""
        require(value.shape[:1] == (self._experts,))
        if value not in self._weights:
            inner, view = value.like(), value.node
            if view is not None and _is_transpose(view):
                self._add(view, [self._weight(view.operands[0])], [inner])
            else:
                self._operand(value, inner, EXPERT)
            self._weights[value] = inner
        return self._weights[value]

    def _crossing(self, node: Node, indexing: RowIndexing, meaning: SortOrder | InverseSortOrder) -> None:
        """An op that sorts rows, or puts them back."""
        (table, _, written, adds), (result,) = indexing, node.results
        divisor = meaning.divisor if isinstance(meaning, SortOrder) else 1
        require(table.shape[0] * divisor == self._slots)
        kind = SLOT if divisor == 1 else TOKEN
        if kind == TOKEN:
            require(self.per_token in (1, divisor) and (written is None or adds))
            self.per_token = divisor
        source = table if written is None else written
        if isinstance(meaning, SortOrder) == (written is None):  # it reads by the order, or writes by its inverse
            require(not adds or is_zero(table))
            self._operand(source, self._inner(result), kind)
            return
        require(source in self._rows and self._rows[source].shape[0] == ROWS and source.dtype == result.dtype)
        if adds and not is_zero(table):
            require(table not in self._rows)
            part = result.like()
            self._pass.results.append(part)
            self._pass.side.results.append((self._rows[source], kind))
            self._pass.sums.append((node, table, part))
        else:
            self._result(result, self._rows[source], kind)

    def _by_expert(self, node: Node, indexing: RowIndexing) -> None:
        """An op that looks up each row's bias, or sums the rows of each expert."""
        (table, _, written, adds), (result,) = indexing, node.results
        self._allowed = self._allowed.intersection(Interval(0, self._experts - 1))
        if written is None:
            args: tuple[Any, ...] = self._weight(table), 0, self.sorted
            self._pass.side.nodes.append(Node(aten.index_select.default, args, {}, [self._inner(result)]))
            return
        require(adds and is_zero(table) and table.shape[0] == self._experts and written in self._rows)
        self.zeros.append(self._filled(table, table.shape))
        args, inner = (self.zeros[-1], [self.sorted], self._rows[written], True), result.like()
        self._pass.side.nodes.append(Node(aten.index_put.default, args, {}, [inner]))
        self._result(result, inner, EXPERT)

    def _product(self, node: Node) -> None:
        require(not rule_for(node).fallback)
        self._check_offsets(node.argument("offs"))
        operands = []
        for value in node.operands:
            if value is node.argument("offs"):
                operands.append(self.offsets)
            else:
                require(value.ndim == 3 or value in self._rows)
                operands.append(self._weight(value) if value.ndim == 3 else self._rows[value])
        shapes = [tuple(size == ROWS for size in value.shape) for value in operands if value.ndim == 2]
        sums_rows = len(node.results) == 1 and node.results[0].ndim == 3
        require(shapes == [(False, True), (True, False)] if sums_rows else set(shapes) == {(True, False)})
        require(node.operands[0].ndim == 2)
        results = [value.like() if value.ndim == 3 else self._inner(value) for value in node.results]
        self._add(node, operands, results)
        for outer, inner in zip(node.results, results, strict=True):
            if outer.ndim == 3:
                self._result(outer, inner, EXPERT)

    def _check_offsets(self, offsets: Value) -> None:
        """Offset j must count the keys up to j. Only the first and the last group may take in other keys too."""
        counts = self._sorting.meaning(offsets)
        require(isinstance(counts, KeyCounts) and offsets.ndim == 1)
        assert isinstance(counts, KeyCounts)
        *earlier, grouped = counts.bins
        require(earlier == [Interval(grouped.low, expert) for expert in range(self._experts - 1)])
        require(grouped.contains(Interval(0, self._experts - 1)) and self._grouped in (None, grouped))
        self._grouped, self._allowed = grouped, self._allowed.intersection(counts.allowed)

    def _stray_keys(self) -> StrayKeys | None:
        keys, grouped = self._sorting.bounds.of(self.keys), self._grouped
        if Interval(0, self._experts - 1).contains(keys):
            return None
        assert grouped is not None
        # A key that sorts first and is in no group would move other rows into the wrong groups.
        lowest, highest = max(grouped.low, self._allowed.low), self._allowed.high
        return StrayKeys(
            no_expert_above=int(grouped.high) if min(keys.high, highest) > grouped.high else None,
            invalid_below=int(lowest) if keys.low < lowest else None,
            invalid_above=int(highest) if keys.high > highest else None,
        )

    def _by_row(self, node: Node) -> list[Value]:
        """Add an op that treats each row by itself, and return the mixture's values for its results."""
        require(node.target in _BY_ROW or torch.Tag.pointwise in getattr(node.target, "tags", ()))
        require(node.target.namespace == "aten" and not is_random(node))
        require(node.target not in _SPLITS or len(node.results) > 1)  # one piece may be sized for the traced rows
        rows = {i: self._rows.get(v) or self._from_keys(v) for i, v in enumerate(node.operands) if not is_free(v)}
        wanted = {i: Dim(value.shape.index(ROWS)) for i, value in rows.items()}
        factors = [f for f in rule_for(node).factors if wanted.items() <= dict(enumerate(f.operands)).items()]
        require(rows and len(factors) == 1 and factors[0].size == self._slots and not factors[0].whole)
        operands, results = [], []
        for index, (value, role) in enumerate(zip(node.operands, factors[0].operands, strict=True)):
            shape = [ROWS if role == Dim(dim) else size for dim, size in enumerate(value.shape)]
            operands.append(rows.get(index) or self._filled(value, shape))
        for value, role in zip(node.results, factors[0].results, strict=True):
            require(isinstance(role, Dim) and value.shape[role.dim] == self._slots and value.device == self.keys.device)
            assert isinstance(role, Dim)
            results.append(_with_rows(value, role.dim))
        self._add(node, operands, results)
        return results

    def _from_keys(self, value: Value) -> Value:
        """The mixture's value for sorted rows that follow from the keys alone, such as a mask of those with no expert.

        The ops that make them are copied, and stay in the graph for any other reader.
        """
        if value not in self._key_rows:
            node = value.node
            require(node is not None and value in self._sorting.derived)
            assert node is not None
            indexing = row_indexing(node)
            if is_sort_of_keys(node) and self._sorting.meaning(value) == RouterKeys(is_sorted=True):
                unsorted = node.operands[0]
                require(self._sorting.meaning(unsorted) == RouterKeys(is_sorted=False))
            elif indexing and indexing.written is None and self._sorting.meaning(indexing.indices) == SortOrder(1):
                unsorted = indexing.table
                require(unsorted.shape == value.shape)
            else:
                self._key_rows.update(zip(node.results, self._by_row(node), strict=True))
                return self._key_rows[value]
            self._key_rows[value] = _with_rows(value)
            self._operand(unsorted, self._key_rows[value], SLOT)
        return self._key_rows[value]

    def is_convex(self, nodes: Sequence[Node], position: Mapping[Node, int]) -> bool:
        """Whether each pass can run at once: nothing that it reads is computed from its own results."""
        for part in (part for part in self.passes if part.replaced):
            inside, derived = set(part.replaced), set[Value]()
            for node in nodes[position[part.replaced[0]] : position[part.replaced[-1]] + 1]:
                if node in inside:
                    derived.update(value for value in node.results if value not in self._rows)
                elif not derived.isdisjoint(node.operands):
                    derived.update(node.results)
            if not derived.isdisjoint(part.operands):
                return False
        return True

    def has_plain_weights(self, joint: JointGraph) -> bool:
        """Whether its weights are parameters that nothing else reads, and their gradients are only its own."""
        inside = {node for part in self.passes for node in part.replaced}
        parameters = {item.value: item for item in joint.parameters}
        ends = set()
        for value, (_, kind) in zip(self.passes[1].results, self.passes[1].side.results, strict=True):
            while (
                kind == EXPERT
                and len(readers := self._users.get(value, ())) == 1
                and readers[0].target in _GRADIENT_VIEWS
            ):
                value = readers[0].results[0]
            if kind == EXPERT:
                ends.add(None if value in self._users else value)
        gradients = set()
        for weight in self._weights:
            if not all(node in inside or node.results[0] in self._weights for node in self._users[weight]):
                return False
            while weight.node is not None and weight.node.target in _GRADIENT_VIEWS:
                weight = weight.node.operands[0]
                if weight not in self._weights and len(self._users[weight]) > 1:
                    return False
            if weight not in parameters or weight in self._leaving or parameters[weight].update is not None:
                return False
            gradients.add(parameters[weight].gradient)
        return ends == gradients - {None} and all(kind != EXPERT for _, kind in self.passes[0].side.results)

    def mixture(self, across_own: bool) -> Mixture:
        forward, backward = (part.side for part in self.passes)
        backward = backward._replace(operands=forward.operands + backward.operands)
        number = {value: index for index, value in enumerate([self.sorted, self.offsets, *dict(backward.operands)])}
        parts: list[Any] = [across_own, self.per_token, backward.operands]
        for side in (forward, backward):
            for node in side.nodes:
                keywords = {key: item for key, item in node.kwargs.items() if key != "device"}
                parts.append((str(node.target), node.args, keywords, [number[value] for value in node.operands]))
                number.update((value, len(number)) for value in node.results)
            parts.append([(number[value], kind) for value, kind in side.results])
        if (stray := self._stray_keys()) is not None:
            parts.append(tuple(stray))
        name = f"experts {hashlib.sha256(repr(parts).encode()).hexdigest()[:16]}"
        return Mixture(
            self.sorted, self.offsets, self.zeros, forward, backward, self.per_token, across_own, stray, name
        )

    def calls(self, mixture: Mixture) -> list[Node]:
        """The op for each pass that has one."""
        first, second = self.passes
        origin = next(node.origin for node in first.replaced if is_grouped_product(node))
        kept = [value.like((self._slots, *value.shape[1:])) for value in mixture.split[0]]
        passes = [(first.operands, first.results + kept), ([*first.operands, *second.operands, *kept], second.results)]
        return [
            Node(
                EXPERTS,
                (mixture, self.keys, operands, backward),
                {},
                results,
                tuple(range(len(results))),
                backward,
                origin,
            )
            for backward, (operands, results) in zip((False, True), passes, strict=True)
            if results
        ]
