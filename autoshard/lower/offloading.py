"""Moves some of what blocks save for backward to host memory, and loads it again before backward reads it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence

from autoshard.graph.ir import Node, Provenance, Value
from autoshard.lower.local import GRADIENT, LOAD, OFFLOAD, WEIGHT, is_call, view_bases

_SMALLEST = 1 / 4  # of a block's largest input. Smaller tensors are not worth a copy of their own


def offloadable(forward: Sequence[Node], saved: Collection[Value], room: int) -> dict[Node, list[Value]]:
    """For each call of a block, the saved tensors to offload: its input, and others up to `room` bytes in all.

    The last block keeps its own, since backward needs them at once. So do tensors that several blocks read.
    """
    owner, calls = view_bases(forward), list(filter(is_call, forward))
    inputs = {call: list(dict.fromkeys(owner.get(value, value) for value in call.operands)) for call in calls}
    readers = Counter(value for values in inputs.values() for value in values)
    made = {value for node in forward if node.note.stream != WEIGHT for value in node.results}
    chosen = {}
    for call in calls[:-1]:
        entering = [value for value in inputs[call] if value in made and readers[value] == 1]
        least = _SMALLEST * max((value.nbytes for value in entering), default=0)
        inner = [value for value in call.results if not readers[value]]
        taken: list[Value] = []
        for value in (*_largest_first(entering), *_largest_first(inner)):
            fits = not taken or sum(other.nbytes for other in taken) + value.nbytes <= room
            if fits and value in saved and value.nbytes > least and value.device == call.results[0].device:
                taken.append(value)
        chosen[call] = taken
    return chosen


def _largest_first(values: Sequence[Value]) -> list[Value]:
    return sorted(values, key=lambda value: -value.nbytes)


def with_offloads(forward: Sequence[Node], chosen: dict[Node, list[Value]]) -> tuple[list[Node], dict[Value, Value]]:
    """The ops, with a copy of each chosen tensor beside its block, and the copy on the host for each.

    Nothing in forward needs such a copy, so the passes treat it as they do a gradient's reduction.
    """
    nodes, hosts = list[Node](), dict[Value, Value]()
    for node in forward:
        after = [node]
        for value in chosen.get(node, ()):
            hosts[value] = value.like()
            copy = Node(OFFLOAD, (value,), {}, [hosts[value]], None, False, node.origin, Provenance(stream=GRADIENT))
            (after if value in node.results else nodes).append(copy)
        nodes += after
    return nodes, hosts


def with_loads(backward: Sequence[Node], hosts: dict[Value, Value]) -> list[Node]:
    """The ops, with a load before each tensor's first reader. The passes prefetch it as they do a weight."""
    nodes, loaded = [], dict[Value, Value]()
    for node in backward:
        for value in node.operands:
            if value in hosts and value not in loaded:
                loaded[value] = value.like()
                note = Provenance(stream=WEIGHT)
                nodes.append(Node(LOAD, (hosts[value],), {}, [loaded[value]], None, True, node.origin, note))
        operands = [loaded.get(value, value) for value in node.operands]
        nodes.append(node if operands == node.operands else node.copy(operands, node.results))
    return nodes
