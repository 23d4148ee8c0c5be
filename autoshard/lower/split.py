"""Cuts a program into its forward and backward graphs. The plan says what backward recomputes; the rest is saved."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

import torch

from autoshard.graph.blocks import Block
from autoshard.graph.builder import GraphBuilder
from autoshard.graph.ir import Node, Unit, Value, live_nodes
from autoshard.kernels import ignored
from autoshard.lower.calls import OutlinedGraph, call_nodes, outline
from autoshard.lower.local import WEIGHT, Graph, free_values, is_call, view_bases
from autoshard.lower.lowering import RankProgram
from autoshard.lower.offloading import offloadable, with_loads, with_offloads

_FULL = torch.ops.aten.full.default


@dataclass(frozen=True)
class PartitionedProgram:
    """Holds a program's forward and backward pass, which share only the saved values and the program's inputs."""

    program: RankProgram
    forward: Graph  # returns the user's outputs, then the updates, what it sends on, and `saved`
    saved: list[Value]
    saved_owners: dict[Value, Value]  # for each saved value on the device, the one that owns its memory
    backward: list[Node]  # for a gradient on every output
    gradients: list[Value | None]

    @property
    def saved_bytes(self) -> int:
        """At the sizes that are assumed."""
        return sum(value.nbytes for value in set(self.saved_owners.values()))

    @property
    def offloaded(self) -> list[Value]:
        """What is saved on the host."""
        return [value for value in self.saved if value not in self.saved_owners]

    @property
    def freed(self) -> tuple[dict[Value, Value], dict[Value, Value]]:
        """For each pass, the inputs that it frees, with the values that own their memory."""
        forward, backward = ({value: value for value in values} for values in self.program.received)
        return forward, self.saved_owners | backward


def split(program: RankProgram, recomputed: Iterable[Unit]) -> PartitionedProgram:
    units = set(recomputed)
    forward, backward = _split_calls(program, units)
    ahead = GraphBuilder(program.coordinates[0].device)
    changed = {value for value, update in zip(program.inputs, program.updates, strict=True) if update is not None}
    redoer = _RecomputeInserter(forward, units, changed, ahead)
    redoer.run(backward)
    gradients = [value and redoer.fetch([value])[0] for value in program.gradients]
    given = {*program.given, *program.tangents, *program.received[1]}
    saved = [value for value in free_values(redoer.nodes, filter(None, gradients)) if value not in given]
    saved_owners = {value: redoer.owner.get(value, value) for value in saved}
    # Users may edit an output in place, which must not reach anything else.
    returned = [*program.outputs, *filter(None, program.updates)]
    outputs = unshared(ahead, returned, redoer.owner, given.union(saved_owners.values()))
    outputs += program.sent[0]
    backward = redoer.nodes
    if program.offloaded_bytes:
        kept = {owner for value, owner in saved_owners.items() if owner is not value}.union(
            outputs, filter(None, gradients)
        )
        alone = {value for value, owner in saved_owners.items() if owner is value and value not in kept}
        forward, hosts = with_offloads(forward, offloadable(forward, alone, program.offloaded_bytes))
        backward, saved = with_loads(backward, hosts), [hosts.get(value, value) for value in saved]
        saved_owners = {value: owner for value, owner in saved_owners.items() if value not in hosts}
    outputs += saved
    nodes = live_nodes(forward + ahead.nodes, outputs)
    graph = Graph(free_values(nodes, outputs), nodes, outputs)
    return PartitionedProgram(program, graph, saved, saved_owners, backward, gradients)


def unshared(
    builder: GraphBuilder, values: Sequence[Value], owner: dict[Value, Value], taken: Iterable[Value | None]
) -> list[Value]:
    """The values, with a copy of each that would share memory with another, or with one that is `taken`."""
    results, taken = [], set(taken)
    for value in values:
        base = owner.get(value, value)
        results.append(builder.clone(value) if base in taken or base.numel != value.numel else value)
        taken.add(base)
    return results


class _RecomputeInserter:
    """Copies backward ops, each after the forward ops that are run again for it.

    Inputs that forward has `changed` by then are copied beforehand, by ops that go to `ahead`.
    """

    def __init__(
        self, forward: Sequence[Node], units: Collection[Unit], changed: Collection[Value], ahead: GraphBuilder
    ) -> None:
        self.nodes: list[Node] = []
        self.owner = view_bases(forward)
        self._changed, self._ahead = changed, ahead
        self._stand_in: dict[Value, Value] = {}
        self._order = {node: index for index, node in enumerate(forward)}
        self._redone_by: dict[Value, Node] = {}
        kept: set[Value] = set()
        for node in forward:
            if node.is_view:  # free to make again, but a weight that is kept is saved ready for use
                is_ready_weight = node.note.stream == WEIGHT and node.note.moves is not None
                again = not (is_ready_weight and self.owner[node.results[0]] in kept)
            else:
                again = node.target is _FULL or (node.note.unit in units and node.target is not ignored.FORWARD)
            for value in node.results:
                if again:
                    self._redone_by[value] = node
                else:
                    kept.add(value)

    def fetch(self, values: Sequence[Value]) -> list[Value]:
        """What backward reads in their place."""
        stand_in, missing = self._stand_in, dict[Node, None]()
        stack = list(values)
        while stack:
            value = stack.pop()
            if value in stand_in:
                continue
            if value in self._changed:
                stand_in[value] = self._ahead.clone(value)
            elif (node := self._redone_by.get(value)) and node not in missing:
                missing[node] = None
                stack += node.operands
        for node in sorted(missing, key=self._order.__getitem__):
            again = node.copy([stand_in.get(value, value) for value in node.operands])
            stand_in.update(zip(node.results, again.results, strict=True))
            self.nodes.append(again)
        return [stand_in.get(value, value) for value in values]

    def run(self, backward: Sequence[Node]) -> None:
        for node in backward:
            if self._redone_by.keys().isdisjoint(node.operands) and not self._changed:
                self.nodes.append(node)
                continue
            operands = self.fetch(node.operands)
            self.nodes.append(node if operands == node.operands else node.copy(operands, node.results))


def _split_calls(program: RankProgram, units: Collection[Unit]) -> tuple[list[Node], list[Node]]:
    """Both passes, with each block's forward call returning what its backward call needs."""
    analysis = program.analysis
    inside: dict[Block, list[Unit]] = {}  # with positions in the block for numbers
    for number, layout in units:
        if home := program.blocks.of_value.get(analysis.values[number]):
            inside.setdefault(home[0], []).append((home[1], layout))
    later = {node.target.block: node for node in program.backward if is_call(node)}
    variants: dict[object, tuple[OutlinedGraph, OutlinedGraph]] = {}
    replaced: dict[Node, list[Node]] = {}
    for first in filter(is_call, program.forward):
        body, block, template = first.target
        calls = [first, later[block]] if block in later else [first]
        second = calls[1].target.graph if block in later else Graph([], [], [])
        if (key := (body, block in later, frozenset(inside.get(block, ())))) not in variants:
            own = {(analysis.number[template.values[position]], layout) for position, layout in key[2]}
            variants[key] = _split_body(body, second, own, analysis.joint.device)
        actual: dict[Value, Value] = {}
        for call in calls:
            graph = call.target.graph
            actual.update(zip((*graph.inputs, *graph.outputs), (*call.operands, *call.results), strict=True))
        for call, shared in zip(calls, variants[key], strict=False):
            replaced[call] = call_nodes(shared, block, template, call.backward, actual)
    if not replaced:
        return program.forward, program.backward
    forward, backward = (
        [new for node in nodes for new in replaced.get(node, (node,))] for nodes in (program.forward, program.backward)
    )
    return forward, backward


def _split_body(
    forward: Graph, backward: Graph, units: Collection[Unit], device: torch.device
) -> tuple[OutlinedGraph, OutlinedGraph]:
    redoer = _RecomputeInserter(forward.nodes, units, (), GraphBuilder(device))
    redoer.run(live_nodes(backward.nodes, backward.outputs))
    second = outline(redoer.nodes, backward.outputs)
    return outline(forward.nodes, [*forward.outputs, *second.graph.inputs]), second
