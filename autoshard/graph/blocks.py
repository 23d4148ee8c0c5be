"""Finds the parts of a captured graph that are exact copies of one another, such as a transformer's layers.

The trace only suggests them, by the module call or the checkpoint that an op belongs to. Two parts count as copies if
they have the same ops, wired in the same way. Each is then lowered to one call of a graph that they share.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from autoshard.graph.ir import Node, Value, is_free
from autoshard.graph.joint import JointGraph

_LEAST_HEAVY_OPS = 2  # in forward; anything smaller would lose more by a call than it saves in compiling


@dataclass(eq=False)
class Block:
    """A block is one copy of a repeated subgraph. Its ops and values have the same positions in all of its kind."""

    kind: int
    nodes: list[Node]  # forward ops, then backward ops
    values: list[Value]  # their results
    exported: set[int]  # positions of the values that are read outside some copy


class BlockPass(NamedTuple):
    """Stands for all of a block's forward ops, or all of its backward ops."""

    block: Block
    backward: bool


class BlockOrder:
    """Holds a graph's blocks, and an order of its ops in which each pass of a block is one item."""

    def __init__(self, order: Sequence[Node | BlockPass]) -> None:
        self.order = order
        self.all = [item.block for item in order if isinstance(item, BlockPass) and not item.backward]
        self.of_node = {node: (block, index) for block in self.all for index, node in enumerate(block.nodes)}
        self.of_value = {value: (block, index) for block in self.all for index, value in enumerate(block.values)}


def find_blocks(
    joint: JointGraph,
    users: Mapping[Value, Sequence[Node]],
    signature: Mapping[Node, int],
    draws: Mapping[Node, int],
    heavy: Collection[Node],
    outside: Collection[Node],
) -> BlockOrder:
    """`draws` numbers the random ops. The ops in `outside` stay out of all blocks."""
    position = {node: index for index, node in enumerate(joint.nodes)}
    leaving = set(joint.results())
    shapes: dict[Hashable, list[list[Node]]] = {}
    taken = [-1, -1]  # up to where each pass is covered by earlier parts, as seen from the start of forward
    for nodes in _suggested(joint, outside):
        forward = [node for node in nodes if not node.backward]
        passes = [part for part in (forward, nodes[len(forward) :]) if part]
        if sum(node in heavy for node in forward) < _LEAST_HEAVY_OPS or position[forward[0]] <= taken[0]:
            continue
        if len(passes) > 1 and len(joint.nodes) - position[nodes[-1]] <= taken[1]:
            continue
        shape = _shape(nodes, joint.twins, signature, draws)
        if shape is None or not all(_is_convex(part, joint.nodes, position) for part in passes):
            continue
        taken[0] = position[forward[-1]]
        if len(passes) > 1:
            taken[1] = len(joint.nodes) - position[passes[1][0]]
        shapes.setdefault(shape, []).append(nodes)
    blocks = []
    for kind, copies in enumerate(copies for copies in shapes.values() if len(copies) > 1):
        exported: set[int] = set()
        for nodes in copies:
            inside, values = set(nodes), [value for node in nodes for value in node.results]
            for index, value in enumerate(values):
                if value in leaving or not inside.issuperset(users.get(value, ())):
                    exported.add(index)
            blocks.append(Block(kind, nodes, values, exported))
    return BlockOrder(_order(joint.nodes, blocks))


def _suggested(joint: JointGraph, outside: Collection[Node]) -> list[list[Node]]:
    """The ops of each call of a repeated module. A checkpoint around more than that is one part, to be redone whole."""
    learned = {item.value for item in joint.parameters}
    calls_in: dict[int, set[int]] = {}
    for node in joint.nodes:
        if node.backward or not learned.isdisjoint(node.operands):
            learned.update(node.results)
            if not node.backward and node.origin.checkpoint:
                calls_in.setdefault(node.origin.checkpoint, set()).add(node.origin.block)
    wide = {checkpoint for checkpoint, calls in calls_in.items() if len(calls) > 1 or 0 in calls}
    parts: dict[tuple[str, int], list[Node]] = {}
    for node in joint.nodes:
        origin = node.origin
        if node in outside:
            continue
        if origin.checkpoint in wide and (origin.block or node.results[0] in learned):
            parts.setdefault(("checkpoint", origin.checkpoint), []).append(node)
        elif origin.block:
            parts.setdefault(("module", origin.block), []).append(node)
    return list(parts.values())


def _shape(
    nodes: Sequence[Node], twins: Mapping[Node, Node], signature: Mapping[Node, int], draws: Mapping[Node, int]
) -> Hashable | None:
    """Equal for parts that are copies. None if one of its random ops has its twin elsewhere."""
    slots: dict[Value, Hashable] = {}
    index = {node: number for number, node in enumerate(nodes)}
    checkpoints = {0: 0}
    first_draw = next((draws[node] for node in nodes if node in draws), 0)
    shape = []
    for node in nodes:
        for value in node.operands:
            if value not in slots:
                # A filled tensor is made again inside, so its value has to be the same.
                made_by = signature[value.node] if is_free(value) else None  # type: ignore[index]
                slots[value] = len(slots), made_by
        if node in twins and twins[node] not in index:
            return None
        shape.append(
            (
                signature[node],
                node.backward,
                tuple([slots[value] for value in node.operands]),
                0 if node.backward else checkpoints.setdefault(node.origin.checkpoint, len(checkpoints)),
                draws[node] - first_draw if node in draws else None,
                index[twins[node]] if node in twins else None,
            )
        )
        for value in node.results:
            slots[value] = len(slots)
    return tuple(shape)


def _is_convex(part: Sequence[Node], nodes: Sequence[Node], position: Mapping[Node, int]) -> bool:
    """Whether it can run without a break: nothing that it reads is computed outside from its own results."""
    inside, made = set(part), set[Value]()
    derived: set[Value] = set()
    for node in nodes[position[part[0]] : position[part[-1]] + 1]:
        if node in inside:
            if not derived.isdisjoint(node.operands):
                return False
            made.update(node.results)
        elif not (made.isdisjoint(node.operands) and derived.isdisjoint(node.operands)):
            derived.update(node.results)
    return True


def _order(nodes: Sequence[Node], blocks: Sequence[Block]) -> list[Node | BlockPass]:
    """An op that lies among a block's goes before it, unless it needs the block's results."""
    home = {node: BlockPass(block, node.backward) for block in blocks for node in block.nodes}
    left = Counter(home.values())
    order: list[Node | BlockPass] = []
    later: list[Node] = []
    unready: set[Value] = set()
    for node in nodes:
        if node in home:
            unready.update(node.results)
            left[home[node]] -= 1
            if not left[home[node]]:
                order += [home[node], *later]
                later, unready = [], set()
        elif unready.isdisjoint(node.operands):
            order.append(node)
        else:
            later.append(node)
            unready.update(node.results)
    return order
