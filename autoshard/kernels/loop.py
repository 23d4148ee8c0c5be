"""The op that runs a loop. It takes the loop as text, beside its tensors and those of its sizes that change."""

from __future__ import annotations

import functools
import json
import operator
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from autoshard.graph.ir import Node, Value
from autoshard.graph.loop import Affine, Loop, Window, WindowAccess, WindowPart
from autoshard.graph.sizes import Size, concrete, map_sizes, size_hints, size_of, sizes_in, symbol
from autoshard.kernels.seeded import describe, parse, with_sizes

_library = torch.library.Library("autoshard", "FRAGMENT")
_library.define("loop(str text, Tensor[] tensors, SymInt[] sizes) -> Tensor[]")
LOOP = torch.ops.autoshard.loop.default

# From an iteration's counter and the tensors that it reads, to those that it writes.
Iteration = Callable[[int, list[Tensor]], Sequence[Tensor]]


def encode(loop: Loop) -> tuple[str, list[Size]]:
    """The op's `text` and `sizes`. The text names no device, so it is the same on all ranks."""
    counter, slots = symbol(loop.symbol), dict[Size, int]()

    def size(item: Any) -> Any:
        """A size that changes is a polynomial in the counter, times at most one of the op's `sizes`."""
        if type(item) is not Size:
            return item
        counted = [term for term in item.terms if counter in getattr(term, "free_symbols", ())]
        rest = tuple(term for term in item.terms if term not in counted)
        polynomial = sympy.Poly(sympy.Mul(item.coefficient, *counted), counter, domain="ZZ")
        slot = slots.setdefault(Size(1, rest), len(slots)) if rest else None
        return [slot, [int(coefficient) for coefficient in polynomial.all_coeffs()]]

    made = [value for node in loop.nodes for value in node.results]
    values = [*loop.operands, *loop.results, *(access.value for access in loop.reads), *made]
    number = {value: index for index, value in enumerate(values)}

    def accesses(items: Sequence[WindowAccess]) -> list[Any]:
        return [[number[item.array], item.window, number[item.value], item.adds] for item in items]

    def op(node: Node) -> list[Any]:
        kwargs = {key: None if key == "device" else item for key, item in node.kwargs.items()}
        call, sizes = describe(Node(node.target, node.args, kwargs, [])), sizes_in([node.args, kwargs])
        tensors = [[number[value] for value in some] for some in (node.operands, node.results)]
        return [call, list(map(size, sizes)), *tensors, node.slots]

    fields = {
        "counters": [loop.counters.start, loop.counters.stop, loop.counters.step],
        "values": [[list(map(size, value.shape)), str(value.dtype).removeprefix("torch.")] for value in values],
        "operands": len(loop.operands),
        "initial": [number[loop.initial[value]] if value in loop.initial else None for value in loop.results],
        "reads": accesses(loop.reads),
        "ops": list(map(op, loop.nodes)),
        "writes": accesses(loop.writes),
    }
    return json.dumps(fields, separators=(",", ":")), list(slots)


_fields = functools.lru_cache(maxsize=256)(json.loads)


def decode(text: str, sizes: Sequence[Any], device: torch.device, counter: int) -> Loop:
    """The inverse of `encode`. The loop's counter becomes the size symbol with that number."""
    fields = _fields(text)

    def size(item: Any) -> Any:
        if type(item) is int:
            return item
        slot, coefficients = item
        counted = size_of(sympy.Poly(coefficients, symbol(counter)).as_expr()) if coefficients[1:] else coefficients[0]
        return counted if slot is None else sizes[slot] if counted == 1 else counted * sizes[slot]

    values = [Value(tuple(map(size, shape)), getattr(torch, dtype), device) for shape, dtype in fields["values"]]

    def access(array: int, window: list[Any], value: int, adds: bool) -> WindowAccess:
        parts = [WindowPart(dim, Affine(*start), length and Affine(*length)) for dim, start, length in window]
        return WindowAccess(values[array], tuple(parts), values[value], adds)

    nodes = []
    for call, own_sizes, operands, results, slots in fields["ops"]:
        parsed = parse(call)
        args, kwargs = with_sizes(parsed.bind(values[number] for number in operands), list(map(size, own_sizes)))
        kwargs |= {"device": device} if "device" in kwargs else {}
        nodes.append(Node(parsed.target, args, kwargs, [values[number] for number in results], slots and tuple(slots)))
    operands, results = values[: fields["operands"]], values[fields["operands"] :][: len(fields["initial"])]
    initial = {value: values[at] for value, at in zip(results, fields["initial"], strict=True) if at is not None}
    reads, writes = ([access(*item) for item in fields[name]] for name in ("reads", "writes"))
    return Loop(range(*fields["counters"]), counter, operands, results, initial, reads, nodes, writes)


def _eager_iteration(loop: Loop) -> Iteration:
    """The body as generated Python, which frees each tensor after its last use."""
    graph = fx.Graph()
    made = {access.value: graph.placeholder(f"read_{index}") for index, access in enumerate(loop.reads)}
    changing = dict.fromkeys(sizes_in([(node.args, node.kwargs) for node in loop.nodes]))
    numbers = {size: graph.placeholder(f"size_{index}") for index, size in enumerate(changing)}
    for node in loop.nodes:
        args, kwargs = map_sizes(node.bind(made[value] for value in node.operands), numbers.__getitem__)
        result = graph.call_function(node.target, args, kwargs)
        for slot, value in zip(node.slots or [None], node.results, strict=True):
            made[value] = result if slot is None else graph.call_function(operator.getitem, (result, slot))
    graph.output([made[access.value] for access in loop.writes])
    forward, by_counter = fx.GraphModule(torch.nn.Module(), graph).forward, {}
    for counter in loop.counters if numbers else ():
        with size_hints((counter,)):
            by_counter[counter] = list(map(concrete, numbers))
    return lambda counter, tensors: forward(*tensors, *by_counter.get(counter, ()))


def _view(tensor: Tensor, window: Window, counter: int) -> Tensor:
    for dim, start, length in reversed(window):
        at = start.at(counter)
        tensor = tensor.select(dim, at) if length is None else tensor.narrow(dim, at, length.at(counter))
    return tensor


class LoopRunner:
    """Runs a loop whose sizes depend on nothing but its counter.

    A result that each iteration replaces whole is just handed on. The others are written in place.
    """

    def __init__(self, loop: Loop, iteration: Iteration) -> None:
        self._loop, self._iteration = loop, iteration
        self._in_place = {access.array for access in loop.writes if access.window or access.adds}
        views = {access.value for access in loop.reads if access.array in self._in_place}
        for node in loop.nodes:
            if node.is_view and node.operands[0] in views:
                views.update(node.results)
        # What is written may be a view of memory that another write changes first.
        self._copied = [index for index, access in enumerate(loop.writes) if access.value in views]

    def __call__(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        loop, in_place = self._loop, self._in_place
        arrays = dict(zip(loop.operands, tensors, strict=True))
        for value in loop.results:
            if value not in loop.initial:
                arrays[value] = torch.zeros(value.shape, dtype=value.dtype, device=value.device)
            else:
                arrays[value] = (
                    _own_copy(arrays[loop.initial[value]]) if value in in_place else arrays[loop.initial[value]]
                )
        for counter in loop.counters:
            self._step(counter, arrays)
        return [arrays[value] if value in in_place else _own_copy(arrays[value]) for value in loop.results]

    def _step(self, counter: int, arrays: dict[Value, Tensor]) -> None:
        reads = [_view(arrays[array], window, counter) for array, window, _, _ in self._loop.reads]
        made = list(self._iteration(counter, reads))
        for index in self._copied:
            made[index] = made[index].clone()
        for (array, window, _, adds), tensor in zip(self._loop.writes, made, strict=True):
            if array not in self._in_place:
                arrays[array] = tensor
            elif adds:
                _view(arrays[array], window, counter).add_(tensor)
            else:
                _view(arrays[array], window, counter).copy_(tensor)


def _own_copy(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


@functools.lru_cache(maxsize=256)
def _runner(text: str, sizes: tuple[int, ...], device: torch.device) -> LoopRunner:
    loop = decode(text, sizes, device, 0)
    return LoopRunner(loop, _eager_iteration(loop))


def _loop(text: str, tensors: Sequence[Tensor], sizes: Sequence[int]) -> list[Tensor]:
    return _runner(text, tuple(sizes), tensors[0].device)(tensors)


def fake_results(text: str, tensors: Sequence[Tensor], sizes: Sequence[Any]) -> list[Tensor]:
    fields, results = _fields(text), []
    for shape, dtype in fields["values"][fields["operands"] :][: len(fields["initial"])]:
        lengths = [item if type(item) is int else item[1][0] * sizes[item[0]] for item in shape]
        results.append(tensors[0].new_empty(lengths, dtype=getattr(torch, dtype)))
    return results


_library.impl("loop", _loop, "CompositeExplicitAutograd")
torch.library.register_fake("autoshard::loop", fake_results, lib=_library)
