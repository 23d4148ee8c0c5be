"""Finds each layer that sorts tokens by expert for grouped products, and makes it one op in each pass.

Between the sort and its undoing, every op must treat each row by itself. The order of the rows then does not matter, so
ranks can sort their own tokens, or send them to the experts. Any other layer stays as it was traced.
"""

from __future__ import annotations

import hashlib
import heapq
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch

from autoshard.capture.matching import Mismatch, require
from autoshard.capture.row_indexing import RowIndexing, row_indexing
from autoshard.capture.sorting import INVERSE, OFFSETS, ORDER, SORTED, Meaning, Sorting, is_sort_of_keys
from autoshard.graph.ir import Node, Value, is_free, live_nodes, users_of
from autoshard.graph.joint import Joint
from autoshard.graph.mixture import EXPERT, SLOT, TOKEN, Mixture, Side, is_grouped_product
from autoshard.graph.sizes import sizes_in
from autoshard.kernels.mixture import EXPERTS
from autoshard.kernels.row_program import ROWS
from autoshard.kernels.seeded import is_random
from autoshard.rules import rule_for
from autoshard.rules.rule import Dim

aten = torch.ops.aten
_SHAPED = (aten.reshape.default, aten.expand.default, aten.slice_backward.default, aten.select_backward.default)
_BY_ROW = {
    *_SHAPED,
    *(aten._to_copy.default, aten.clone.default, aten.permute.default, aten.cat.default, aten.stack.default),
    *(aten.slice.Tensor, aten.select.int, aten.split.Tensor, aten.split_with_sizes.default, aten.unbind.int),
    *(aten.sum.dim_IntList, aten.mean.dim),
}
_GRADIENT_VIEWS = (aten.permute.default, aten._to_copy.default)


def _is_transpose(node: Node) -> bool:
    """Of each expert's matrix."""
    return node.target is aten.permute.default and node.args[1][0] == 0


def _is_zero(value: Value) -> bool:
    return is_free(value) and value.node is not None and value.node.args[1] == 0


class _Pass:
    """What is known so far of one pass. `side` has the mixture's own values, and the rest the graph's."""

    def __init__(self) -> None:
        self.replaced: list[Node] = []
        self.side = Side([], [], [])
        self.operands: list[Value] = []
        self.results: list[Value] = []
        self.sums: list[tuple[Node, Value, Value]] = []  # an op that added rows to a tensor, that, and their total


class _Layer:
    """Follows the sorted rows of one sort through both passes. Nothing changes unless the constructor returns."""

    def __init__(
        self, sorting: Sorting, users: Mapping[Value, Sequence[Node]], position: Mapping[Node, int], joint: Joint
    ) -> None:
        self._sorting, self.keys, self._slots = sorting, sorting.keys, sorting.keys.shape[0]
        readers = {node for value in sorting.derived for node in users.get(value, ())}
        readers = {node for node in readers if node.results[0] not in sorting.derived}
        counts = {node.argument("offs").shape[0] for node in readers if is_grouped_product(node)}
        require(len(counts) == 1 and self.keys.device == joint.device)
        self._experts, self.per_token = counts.pop(), 1
        self.sorted = Value((ROWS,), torch.int64, joint.device)
        self.offsets = Value((self._experts,), torch.int32, joint.device)
        self.passes = _Pass(), _Pass()
        self.zeros: list[Value] = []  # of the mixture, with an entry for each expert
        self._rows: dict[Value, Value] = {}  # the graph's sorted rows, and the mixture's value for each
        self._weights: dict[Value, Value] = {}
        self._users, self._leaving = users, set(joint.results())
        queue = sorted((position[node], node) for node in readers)
        while queue:
            _, node = heapq.heappop(queue)
            self._pass = self.passes[node.backward]
            if self._take(node):
                self._pass.replaced.append(node)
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

    def _meaning(self, value: Value) -> Meaning | None:
        return self._sorting.meaning(value, self._experts)

    def _take(self, node: Node) -> bool:
        """False for an op that only reads the keys, as a balancing loss does."""
        indexing = row_indexing(node)
        meaning = self._meaning(indexing.indices) if indexing else None
        if indexing and meaning and meaning.kind != OFFSETS:
            if meaning.kind == SORTED:
                self._by_expert(node, indexing)
            else:
                self._crossing(node, indexing, meaning)
        elif is_grouped_product(node):
            self._product(node)
        elif self._rows.keys().isdisjoint(node.operands):
            return False
        else:
            self._by_row(node)
        return True

    def _inner(self, value: Value, dim: int = 0) -> Value:
        self._rows[value] = value.like([ROWS if index == dim else size for index, size in enumerate(value.shape)])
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

    def _crossing(self, node: Node, indexing: RowIndexing, meaning: Meaning) -> None:
        """An op that sorts rows, or puts them back."""
        (table, _, written, adds), (result,) = indexing, node.results
        require(table.shape[0] * meaning.divisor == self._slots)
        kind = SLOT if meaning.divisor == 1 else TOKEN
        if kind == TOKEN:
            require(self.per_token in (1, meaning.divisor) and (written is None or adds))
            self.per_token = meaning.divisor
        source = table if written is None else written
        if (meaning.kind, written is None) in ((ORDER, True), (INVERSE, False)):
            require(not adds or _is_zero(table))
            self._operand(source, self._inner(result), kind)
            return
        require(source in self._rows and self._rows[source].shape[0] == ROWS and source.dtype == result.dtype)
        if adds and not _is_zero(table):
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
        if written is None:
            args: tuple[Any, ...] = self._weight(table), 0, self.sorted
            self._pass.side.nodes.append(Node(aten.index_select.default, args, {}, [self._inner(result)]))
            return
        require(adds and _is_zero(table) and table.shape[0] == self._experts and written in self._rows)
        self.zeros.append(self._filled(table, table.shape))
        args, inner = (self.zeros[-1], [self.sorted], self._rows[written], True), result.like()
        self._pass.side.nodes.append(Node(aten.index_put.default, args, {}, [inner]))
        self._result(result, inner, EXPERT)

    def _product(self, node: Node) -> None:
        require(self._meaning(node.argument("offs")) == Meaning(OFFSETS) and not rule_for(node).fallback)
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

    def _by_row(self, node: Node) -> None:
        require(node.target in _BY_ROW or torch.Tag.pointwise in getattr(node.target, "tags", ()))
        require(node.target.namespace == "aten" and not is_random(node))
        require(all(value in self._rows or is_free(value) for value in node.operands))
        wanted = {i: Dim(self._rows[v].shape.index(ROWS)) for i, v in enumerate(node.operands) if v in self._rows}
        factors = [f for f in rule_for(node).factors if wanted.items() <= dict(enumerate(f.operands)).items()]
        require(len(factors) == 1 and factors[0].size == self._slots and not factors[0].whole)
        operands, results = [], []
        for value, role in zip(node.operands, factors[0].operands, strict=True):
            shape = [ROWS if role == Dim(dim) else size for dim, size in enumerate(value.shape)]
            operands.append(self._rows.get(value) or self._filled(value, shape))
        for value, role in zip(node.results, factors[0].results, strict=True):
            require(isinstance(role, Dim) and value.shape[role.dim] == self._slots and value.device == self.keys.device)
            assert isinstance(role, Dim)
            results.append(self._inner(value, role.dim))
        self._add(node, operands, results)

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

    def has_plain_weights(self, joint: Joint) -> bool:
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
        name = f"experts {hashlib.sha256(repr(parts).encode()).hexdigest()[:16]}"
        return Mixture(self.sorted, self.offsets, self.zeros, forward, backward, self.per_token, across_own, name)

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


def fuse_experts(joint: Joint, across_own: bool) -> None:
    """`across_own` says that some ranks compute on their own inputs, and could still share out the experts."""
    sorts = list(filter(is_sort_of_keys, joint.nodes))
    if not sorts:
        return
    users, position = users_of(joint.nodes), {node: index for index, node in enumerate(joint.nodes)}
    known: dict[Hashable, Meaning | None] = {}
    layers, taken = [], set[Node]()
    for sort in sorts:
        try:
            layer = _Layer(Sorting(sort, users, known), users, position, joint)
        except Mismatch:
            continue
        replaced = [node for part in layer.passes for node in part.replaced]
        if layer.is_convex(joint.nodes, position) and taken.isdisjoint(replaced):
            layers.append(layer)
            taken.update(replaced)
    across_own = across_own and all(layer.has_plain_weights(joint) for layer in layers)
    mixtures: dict[str, Mixture] = {}
    instead: dict[Node, list[Node]] = {node: [] for node in taken}
    for layer in layers:
        mixture = layer.mixture(across_own)
        calls = layer.calls(mixtures.setdefault(mixture.name, mixture))
        for part, call in zip(layer.passes, calls, strict=False):
            instead[part.replaced[-1]] = [call]
            for old, *terms in part.sums:
                total = Node(aten.add.Tensor, tuple(terms), {}, old.results, None, old.backward, old.origin)
                instead[part.replaced[-1]].append(total)
        joint.twins.update((call, calls[0]) for call in calls[1:])
    nodes = [new for node in joint.nodes for new in instead.get(node, [node])]
    joint.nodes = live_nodes(_operands_first(nodes), joint.results())


def _operands_first(nodes: Sequence[Node]) -> list[Node]:
    """The same order, but that an op waits until its operands have been made."""
    unmade = {value for node in nodes for value in node.results}
    ordered: list[Node] = []
    waiting: list[Node] = []
    for node in nodes:
        waiting.append(node)
        while ready := next((other for other in waiting if unmade.isdisjoint(other.operands)), None):
            waiting.remove(ready)
            ordered.append(ready)
            unmade.difference_update(ready.results)
    assert not waiting
    return ordered
