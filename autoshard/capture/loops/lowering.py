"""Traces the body of each rolled loop once, with its gradient, and makes a loop op for each pass.

Backward is a loop too, which runs from the last iteration to the first. Forward keeps for it the results of
matrix products, and the reads that later iterations overwrite. Whatever else it needs it computes again from those.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from autoshard._torch import tracing
from autoshard._torch.inspection import spelling
from autoshard.capture.batch import batched_inputs, propagate_batch_through
from autoshard.capture.convert import GraphConverter
from autoshard.capture.loops.arguments import map_leaves
from autoshard.capture.loops.rolled import LoopError, RolledLoop
from autoshard.capture.loops.sites import CallSite
from autoshard.capture.symbolic import SizeSymbols
from autoshard.graph.builder import GraphBuilder
from autoshard.graph.ir import Node, Value, call_signature, is_zero, live_nodes
from autoshard.graph.joint import JointGraph
from autoshard.graph.layout import Shard
from autoshard.graph.loop import FIRST_COUNT, Affine, Loop, Window, WindowAccess, WindowPart, are_disjoint
from autoshard.graph.sizes import all_hold, hinted_sizes, size_hints, sizes_in, symbols_of
from autoshard.kernels.loop import LOOP, encode
from autoshard.rules import decompositions, rule_for
from autoshard.rules.rule import Dim, Rule

aten = torch.ops.aten


def lower_loops(loops: Sequence[RolledLoop], symbols: SizeSymbols) -> list[LoweredLoop]:
    """All bodies are traced before any is converted, since a trace may settle how a size is spelt."""
    traced, lowered = [], []
    try:
        for loop in loops:
            traced.append(_trace_body(loop, symbols))
            if not all_hold(symbols.guards()):
                raise RuntimeError("the iterations would not all be traced alike")
        for loop, body in zip(loops, traced, strict=True):
            counters = loop.stretch.counters
            symbol = len(hinted_sizes())
            with size_hints((*hinted_sizes(), counters[len(counters) // 2])):
                lowered.append(LoweredLoop(loop, body, symbols, symbol))
    except Exception as error:  # the calls can still be traced one by one
        raise LoopError(f"the body of a loop cannot be traced: {error}", loop.stretch.sites) from error
    return lowered


def check_batch_passes(joint: JointGraph, loops: Sequence[LoweredLoop], data_ranks: int) -> None:
    """Refuses a loop in which the rows of the batch interact. Unrolled, it can have collectives between its ops."""
    carried = batched_inputs(joint) if loops else {}
    rules: dict[Any, Rule] = {}
    for node in joint.nodes if carried else ():
        if carried.keys().isdisjoint(node.operands) or (node.backward and node.target is not LOOP):
            continue
        if (key := call_signature(node.target, node.args, node.kwargs)) not in rules:
            rules[key] = rule_for(node)
        for operand in node.operands if node.target is LOOP else ():
            for rows in carried.get(operand, ()):
                if operand.shape[rows.dim] != 1 and not _splits(node, rules[key], operand, rows, data_ranks):
                    raise LoopError("rows interact in a loop", [s for loop in loops for s in loop.sites_of(node)])
        propagate_batch_through(node, rules[key], data_ranks, carried)


def _splits(node: Node, rule: Rule, operand: Value, rows: Shard, ranks: int) -> bool:
    roles = [(factor.size, factor.operands[node.operands.index(operand)]) for factor in rule.factors]
    return any(
        isinstance(role, Dim)
        and role.dim == rows.dim
        and not rows.block % role.scale
        and not size % (rows.block // role.scale * ranks)
        for size, role in roles
    )


def _trace_body(loop: RolledLoop, symbols: SizeSymbols) -> tracing.Traced:
    """Symbolic integers enter the trace as the sizes of empty tensors."""
    stretch = loop.stretch
    counter = symbols.counter(stretch.counters) if stretch.counts else stretch.counters[0]
    numbers = {"counter": counter}

    def note(leaf: Any) -> None:
        if type(leaf) is torch.SymInt:
            numbers[spelling(leaf)] = leaf  # type: ignore[index]

    map_leaves([step.arguments for step in stretch.steps], note)

    def body(*flat: Tensor) -> tuple[Tensor, ...]:
        given = {key: tensor.shape[1] for key, tensor in zip(numbers, flat[len(stretch.reads) :], strict=False)}

        def number(leaf: Any) -> Any:
            return leaf.at(given["counter"]) if type(leaf) is Affine else given[spelling(leaf)]  # type: ignore[index]

        made = zip(stretch.writes, stretch.run_body(flat[: len(stretch.reads)], number), strict=True)
        return tuple((tensor if array in loop.active else tensor.detach()).clone() for (array, _, _), tensor in made)

    with symbols.mode:
        forms = zip(stretch.reads, stretch.window_forms(counter), strict=True)
        fakes = [form.empty().requires_grad_(array in loop.active) for (array, _), form in forms]
        fakes += [*(torch.empty(0, number, device="cpu") for number in numbers.values()), *symbols.carrier()]
    with torch.enable_grad():
        return tracing.trace_joint(body, fakes, decompositions(), lambda graph: None)


def _passed_through(node: Node) -> Value | None:
    """The operand that an op only copies. The kernel makes the copies that it needs."""
    result = node.results[0]
    candidates = []
    if node.target is aten.clone.default and not node.kwargs:
        candidates = node.operands
    elif node.target is aten.copy.default:
        candidates = node.operands[1:]
    elif node.target is aten.add.Tensor and not node.kwargs and len(node.operands) == len(node.args) == 2:
        candidates = [value for value, other in (node.operands, node.operands[::-1]) if is_zero(other)]
    return next(
        (v for v in candidates if (v.shape, v.dtype, v.device) == (result.shape, result.dtype, result.device)), None
    )


class _LoopDraft:
    """Builds one loop op. Each of its operands goes by a key, which says where the caller finds it."""

    def __init__(self, counters: range, symbol: int) -> None:
        self.loop = Loop(counters, symbol, [], [], {}, [], [], [])
        self.operands: dict[Any, Value] = {}
        self.results: dict[Any, Value] = {}
        self.text = ""

    def operand(self, key: Any, like: Value) -> Value:
        return self.operands.setdefault(key, like.like())

    def needs(self, nodes: Sequence[Node]) -> set[Value]:
        """Takes the ops that its writes depend on, and returns all values that it reads."""
        written = [access.value for access in self.loop.writes]
        self.loop.nodes = live_nodes(nodes, written)
        return {value for node in self.loop.nodes for value in node.operands}.union(written)

    def finish(self) -> None:
        loop = self.loop
        loop.operands, loop.results = list(self.operands.values()), list(self.results.values())
        values = [*loop.operands, *loop.results, *(value for node in loop.nodes for value in node.results)]
        if not loop.operands or len({value.device for value in values}) > 1:
            raise RuntimeError("it reads nothing, or spans devices")
        for node in loop.nodes:
            if (rule := rule_for(node)).fallback or rule.cost or node.target.namespace != "aten":
                raise RuntimeError(f"it calls {node.target}")
        self.text, self.sizes = encode(loop)

    def emit(self, known: dict[Any, Value], add: Callable[..., list[Value]]) -> dict[Any, Value]:
        args = self.text, [known[key] for key in self.operands], self.sizes
        results = add(
            LOOP, args, {}, [value.like() for value in self.results.values()], tuple(range(len(self.results)))
        )
        return dict(zip(self.results, results, strict=True))


class LoweredLoop:
    """Holds the two passes of a rolled loop, which can be added to a graph once for each copy of its block."""

    def __init__(self, rolled: RolledLoop, traced: tracing.Traced, symbols: SizeSymbols, symbol: int) -> None:
        self._rolled, self._stretch = rolled, rolled.stretch
        graph = GraphConverter(traced.module, [], symbols, {})
        self.constants, self._nodes, same = graph.constants, list[Node](), dict[Value, Value]()
        for node in graph.nodes:
            node = node.copy([same.get(value, value) for value in node.operands], node.results)
            if (source := _passed_through(node)) is not None:
                same[node.results[0]] = source
            else:
                self._nodes.append(node)

        def values(nodes: dict[int, Any]) -> dict[int, Value]:
            return {key: same.get(graph.value(node), graph.value(node)) for key, node in nodes.items()}

        self._windows = [graph.value(node) for node in traced.inputs[: len(self._stretch.reads)]]
        forms = [array.form for array in self._stretch.arrays]
        self._arrays = [Value(tuple(map(symbols.from_torch, form.shape)), form.dtype, form.device) for form in forms]
        self._forward = _LoopDraft(self._stretch.counters, symbol)
        self._backward = _LoopDraft(self._stretch.counters[::-1], symbol)
        self._write_forward(values(traced.outputs))
        if rolled.sent:
            self._make_backward(values(traced.tangents), values(traced.gradients))
        self._read_forward()

    def _write_forward(self, outputs: dict[int, Value]) -> None:
        draft = self._forward
        for array in self._rolled.written:
            result = draft.results["result", array] = self._arrays[array].like()
            if array in self._rolled.sourced:
                draft.loop.initial[result] = draft.operand(("source", array), result)
        for index, (array, window, _) in enumerate(self._stretch.writes):
            draft.loop.writes.append(WindowAccess(draft.results["result", array], window, outputs[index]))

    def _read_forward(self) -> None:
        draft = self._forward
        needed = draft.needs(self._nodes)
        for (array, window), value in zip(self._stretch.reads, self._windows, strict=True):
            if value in needed:
                whole = draft.results.get(("result", array)) or draft.operand(("source", array), self._arrays[array])
                draft.loop.reads.append(WindowAccess(whole, window, value))
        self._finish(draft, needed)

    def _finish(self, draft: _LoopDraft, needed: set[Value]) -> None:
        draft.loop.reads += [WindowAccess(draft.operand(v, v), (), v) for v in self.constants if v in needed]
        draft.finish()

    def _make_backward(self, tangents: dict[int, Value], gradients: dict[int, Value]) -> None:
        rolled, stretch, draft = self._rolled, self._stretch, self._backward
        for array in rolled.sent:
            result = draft.results[array] = self._arrays[array].like()
            if array in rolled.received:
                draft.loop.initial[result] = draft.operand(("gradient", array), result)
        overwritten, zeros = {write[:2] for write in stretch.writes}, GraphBuilder(self._arrays[0].device)
        for index, (array, window) in enumerate(stretch.reads):
            if array in rolled.sent and (array, window) in overwritten:  # its gradient so far is used up
                gradient = gradients.get(index) or zeros.full(self._windows[index], 0)
                draft.loop.writes.append(WindowAccess(draft.results[array], window, gradient))
            elif index in gradients:
                draft.loop.writes.append(WindowAccess(draft.results[array], window, gradients[index], adds=True))
        forward = live_nodes(self._nodes, [access.value for access in self._forward.loop.writes])
        kept = [node for node in forward if rule_for(node).heavy and not self._depends_on_counter(node)]
        needed = draft.needs([*zeros.nodes, *(node for node in self._nodes if node not in kept)])
        draft.loop.reads += [self._keep(value, ()) for node in kept for value in node.results if value in needed]
        for index, (array, window, _) in enumerate(stretch.writes):
            if tangents.get(index) in needed:
                whole = draft.results.get(array) or draft.operand(("gradient", array), self._arrays[array])
                draft.loop.reads.append(WindowAccess(whole, window, tangents[index]))
        draft.loop.reads += [self._read_again(index) for index, value in enumerate(self._windows) if value in needed]
        self._finish(draft, needed)

    def _read_again(self, index: int) -> WindowAccess:
        """How backward gets what an iteration of forward read."""
        (array, window), value, counters = self._stretch.reads[index], self._windows[index], self._stretch.counters
        from_then_on = [(counters[0], counters[0]), (counters[0], counters[-1]), (counters[-1], counters[-1])]
        writes = [other for target, other, _ in self._stretch.writes if target == array]
        if all(are_disjoint(window, other, from_then_on) for other in writes):
            key = "result" if writes else "source", array
            return WindowAccess(self._backward.operand(key, self._arrays[array]), window, value)
        return self._keep(value, window)

    def _depends_on_counter(self, node: Node) -> bool:
        return self._forward.loop.symbol in symbols_of(sizes_in([value.shape for value in node.results]))

    def _keep(self, value: Value, window: Window) -> WindowAccess:
        """Has forward store the value of each iteration for backward. If it is a read, `window` gives its lengths."""
        shape, place = _history(value, window, self._stretch.counters)
        history = self._forward.results["history", value] = value.like(shape)
        self._forward.loop.writes.append(WindowAccess(history, place, value))
        return WindowAccess(self._backward.operand(("history", value), history), place, value)

    def sites_of(self, node: Node) -> set[CallSite]:
        """Those of its calls, if the op is one of its passes."""
        return self._stretch.sites if node.args[0] in (self._forward.text, self._backward.text) else set()

    def spell_out(self, tensors: Sequence[Any], backward: bool, add: Callable[..., list[Value]]) -> list[Any]:
        """The results of a ROLLED op. Its token becomes the forward pass's values, by their keys."""
        rolled = self._rolled
        if backward:
            gradients = {("gradient", array): value for array, value in zip(rolled.received, tensors[1:], strict=True)}
            return list(self._backward.emit(tensors[0] | gradients, add).values())
        known: dict[Any, Value] = {value: value for value in self.constants}
        known |= {("source", array): value for array, value in zip(rolled.sourced, tensors, strict=True)}
        known |= self._forward.emit(known, add)
        return [*(known["result", array] for array in rolled.written), known]


def _history(value: Value, window: Window, counters: range) -> tuple[list[int], Window]:
    """The shape of a tensor with room for the value of each iteration, and the window in which that lies."""
    shape, place, dropped = [len(counters), *value.shape], [WindowPart(0, Affine(1, -FIRST_COUNT))], 0
    for dim, _, length in window:
        if length is None:
            dropped += 1
        elif length.slope:
            shape[1 + dim - dropped] = max(length.at(counters[0]), length.at(counters[-1]))
            place.append(WindowPart(1 + dim - dropped, Affine(0, 0), length))
    return shape, tuple(place)
