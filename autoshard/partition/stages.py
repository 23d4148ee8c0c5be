"""Gives every op of a graph to a pipeline stage, and finds what the stages send one another.

Forward is cut between the items of `BlockOrder.order`, so a block is never cut. Any assignment of backward's ops is
right, since a value goes through all stages between its maker and its last reader. This one sends little.
"""

from __future__ import annotations

import bisect
from collections.abc import Iterator, Sequence

import torch

from autoshard.errors import AutoshardError
from autoshard.graph.blocks import BlockPass
from autoshard.graph.ir import Node, Value, is_free
from autoshard.graph.joint import Input, Stage, whole_graph
from autoshard.rules.analysis import GraphAnalysis

aten = torch.ops.aten


def forward_items(analysis: GraphAnalysis) -> list[list[Node]]:
    """The ops of each block and each other op of forward, in an order in which they can run."""
    return [
        [node for node in item.block.nodes if not node.backward] if isinstance(item, BlockPass) else [item]
        for item in analysis.blocks.order
        if not item.backward
    ]


def repeatable(analysis: GraphAnalysis) -> set[Node]:
    """The ops that each stage runs for itself: views of weights, and cheap ops on the inputs, as for masks."""
    joint, found = analysis.joint, set[Node]()
    plain = set(analysis.entries()).difference(item.value for item in joint.inputs if item.kind == "parameter")
    plain.difference_update(item.value for item in joint.inputs if item.update is not None)
    for node in joint.nodes:
        if node in analysis.blocks.of_node:
            continue
        if (
            node.results[0] in analysis.weights
            or is_free(node.results[0])
            or (plain.issuperset(node.operands) and not (analysis.rules[node].heavy or analysis.is_random(node)))
        ):
            found.add(node)
        if node in found and node.results[0] not in analysis.weights:
            plain.update(node.results)
    return found


def stages_of(analysis: GraphAnalysis, starts: Sequence[int]) -> list[Stage]:
    """`starts` has each stage's first position among the `forward_items`."""
    return [whole_graph(analysis.joint)] if len(starts) == 1 else _StageAssignment(analysis, starts).stages()


class _StageAssignment:
    """Assigns each op that is not repeatable to a pipeline stage."""

    def __init__(self, analysis: GraphAnalysis, starts: Sequence[int]) -> None:
        self._analysis, self._last, joint = analysis, len(starts) - 1, analysis.joint
        self._repeatable = repeatable(analysis)
        self._stage = {
            node: bisect.bisect_right(starts, position) - 1
            for position, nodes in enumerate(forward_items(analysis))
            for node in nodes
            if node not in self._repeatable
        }
        self._reach: dict[Value, int] = {}  # the last stage in which forward reads a value
        self._readers: dict[str, set[int]] = {}  # the stages in which forward reads each parameter
        for node, stage in self._stage.items():
            for value in node.operands:
                self._reach[value] = max(stage, self._reach.get(value, 0))
                if value in analysis.weights:
                    self._readers.setdefault(analysis.weights[value], set()).add(stage)
        self._adding: set[Node] = set()  # the ops that add up the terms of tied weights' gradients
        self._terms = {item: list(self._leaves(item)) for item in joint.inputs if item.gradient is not None}
        backward = [n for n in joint.nodes if n.backward and n not in self._repeatable and n not in self._adding]
        self._place_backward(backward)

    def _leaves(self, item: Input) -> Iterator[Value]:
        """A tied weight's terms stay in their stages, and are added up once a step."""
        assert item.gradient is not None
        stack, analysis = [item.gradient], self._analysis
        while stack:
            value = stack.pop()
            node, readers = value.node, len(analysis.users.get(value, ())) + (value is item.gradient)
            if (
                len(self._readers.get(item.name, ())) > 1 and item.kind == "parameter" and readers == 1
                and node is not None and node.target is aten.add.Tensor and node.backward and not node.kwargs
                and node not in analysis.blocks.of_node and len(node.args) == 2
                and [(v.shape, v.dtype) for v in node.operands] == [(value.shape, value.dtype)] * 2
            ):  # fmt: skip
                self._adding.add(node)
                stack += node.operands
            else:
                yield value

    def _block_stage(self, node: Node) -> int | None:
        home = self._analysis.blocks.of_node.get(node)
        return None if home is None else self._stage[home[0].nodes[0]]

    def _floors(self, backward: Sequence[Node]) -> dict[Node, int]:
        """The earliest stage that each op can have, since what forward makes only travels on."""
        floor: dict[Node, int] = {}
        for node in reversed(backward):
            stages = [floor[user] for user in self._users(node) if user in floor]
            for value in node.operands:
                if value in self._analysis.weights:
                    stages.append(min(self._readers.get(self._analysis.weights[value], (0,))))
                elif value.node is not None and not value.node.backward:
                    stages.append(self._stage.get(value.node, 0))
            floor[node] = max([*stages, self._block_stage(node) or 0])
        return floor

    def _users(self, node: Node) -> list[Node]:
        return [user for value in node.results for user in self._analysis.users.get(value, ())]

    def _place_backward(self, backward: Sequence[Node]) -> None:
        """As early as its operands are there. What serves one parameter alone then goes to that parameter's stage."""
        floor, stage, weights = self._floors(backward), self._stage, self._analysis.weights
        for node in backward:
            made = [value for value in node.operands if value.node in stage]
            highest = min(
                (
                    stage[v.node] if v.node.backward else max(stage[v.node], self._reach.get(v, 0))
                    for v in made
                    if v.node
                ),
                default=self._last,
            )
            for name in (weights[value] for value in node.operands if value in weights):
                highest = self._reading(name, highest)
            own = self._block_stage(node)
            if own is not None and floor[node] > own:
                raise AutoshardError(f"The backward pass of {node.origin.module} needs a later stage's values.")
            stage[node] = max(floor[node], highest) if own is None else own
        home = {
            term.node: self._reading(item.name, stage[term.node])
            for item, terms in self._terms.items()
            for term in terms
            if item.kind == "parameter" and term.node in floor and term.node is not None
        }
        for node in reversed(backward):
            users = [user for user in self._users(node) if user not in self._adding]
            if self._block_stage(node) is None and (node in home or users) and all(user in home for user in users):
                wanted = max([stage[user] for user in users] + [home.get(node, 0)])
                home[node] = stage[node] = min(stage[node], max(floor[node], wanted))

    def _reading(self, parameter: str, stage: int) -> int:
        """The last stage up to that one in which forward reads the parameter."""
        return max((reader for reader in self._readers.get(parameter, ()) if reader <= stage), default=stage)

    def _home(self, value: Value, parameter: str = "") -> int:
        """Where a result of the graph is made."""
        if value.node in self._stage and value.node is not None:
            return self._stage[value.node]
        return self._reading(parameter or self._analysis.weights.get(value, ""), self._last)

    def stages(self) -> list[Stage]:
        analysis, joint = self._analysis, self._analysis.joint
        stages = [Stage() for _ in range(self._last + 1)]
        needs: list[list[Value]] = [[] for _ in stages]
        for node, number in self._stage.items():
            stages[number].nodes.add(node)
            needs[number] += node.operands
        for position, output in enumerate(joint.outputs):
            stages[number := self._home(output.value)].outputs.add(position)
            needs[number].append(output.value)
        for item in joint.inputs:
            if item.update is not None:
                stages[number := self._home(item.update, item.name)].updates.add(item)
                needs[number].append(item.update)
            for term in self._terms.get(item, ()):
                stages[number := self._home(term, item.name)].gradients.setdefault(item, []).append(term)
                needs[number] += [term, item.value]
        inputs, spans = {item.value: item for item in joint.inputs}, dict[Value, list[int]]()
        for number, (stage, stack) in enumerate(zip(stages, needs, strict=True)):
            while stack:
                value = stack.pop()
                if value in inputs:
                    stage.reads.add(inputs[value])
                elif value.node in self._repeatable and value.node is not None and value.node not in stage.nodes:
                    stage.nodes.add(value.node)
                    stack += value.node.operands
                elif value.node is not None and self._stage.get(value.node, number) != number:
                    spans.setdefault(value, [self._stage[value.node]]).append(number)
        for value in sorted(spans, key=analysis.number.__getitem__):
            assert value.node is not None
            backward = value.node.backward
            assert spans[value][0] == (max if backward else min)(spans[value]), f"{value.node} is read too early"
            for number in range(min(spans[value]), max(spans[value])):
                sender, receiver = (number + 1, number) if backward else (number, number + 1)
                stages[sender].sends[backward].append(value)
                stages[receiver].receives[backward].append(value)
        return stages
