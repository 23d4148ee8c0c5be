"""What can be said of a captured graph before any choice is made."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
from collections.abc import Iterable
from typing import Any

import torch

from autoshard.graph.blocks import BlockOrder, find_blocks
from autoshard.graph.ir import Node, Value, call_signature, is_free, users_of
from autoshard.graph.joint import Input, JointGraph
from autoshard.graph.layout import PENDING
from autoshard.graph.sizes import hinted_sizes
from autoshard.kernels import attention, tiled_attention
from autoshard.kernels.mixture import EXPERTS
from autoshard.kernels.seeded import is_random
from autoshard.rules import rule_for
from autoshard.rules.flops import flops_of
from autoshard.rules.rule import Rule

aten = torch.ops.aten
_HINTED = (attention.FORWARD, attention.BACKWARD, tiled_attention.FORWARD, tiled_attention.BACKWARD)


class GraphAnalysis:
    """Finds each op's rule in a joint graph, and which values are weights, gradients or repeats of one another."""

    def __init__(self, joint: JointGraph) -> None:
        self.joint = joint
        self.users = users_of(joint.nodes)
        self.signature: dict[Node, int] = {}
        self.rules: dict[Node, Rule] = {}
        self._flops: dict[tuple[int, ...], dict[Node, int]] = {}
        known: dict[Any, tuple[int, Rule]] = {}
        digest = hashlib.sha256()
        self.number = number = {value: index for index, value in enumerate(self.entries())}
        for node in joint.nodes:
            key = call_signature(node.target, node.args, node.kwargs)
            if key not in known:
                rule = rule_for(node)
                if rule.factors and self.is_elsewhere(node):
                    rule = _without_pending_operands(rule)
                    digest.update(b"elsewhere")  # it is lowered to other ops than on the mesh's device
                known[key] = len(known), rule
                keywords = {} if node.target in _HINTED else node.kwargs  # only hints
                arguments = [item for item in (*node.args, *keywords.values()) if not isinstance(item, torch.device)]
                # Stored plans that could not split causal positions are still valid, so they keep their fingerprint.
                factors = tuple(dataclasses.replace(f, whole=True) if f.causal else f for f in rule.factors)
                digest.update(repr((str(node.target), arguments, node.results, factors)).encode())
            self.signature[node], self.rules[node] = known[key]
            digest.update(repr((known[key][0], node.backward, [number[v] for v in node.operands])).encode())
            number.update((value, len(number)) for value in node.results)
        digest.update(repr([number.get(value) for value in joint.results()]).encode())  # type: ignore[arg-type]
        self.values = list(number)
        self.fingerprint = digest.hexdigest()[:16]
        # Random ops are numbered alike with and without a backward pass.
        self.draws = {node: number for number, node in enumerate(filter(self.is_random, joint.nodes))}
        self.pinned: dict[Node, Any] = {}  # the picks of random ops that must be split as in another program
        self.weights = self._weights()
        self.gradient_only = self._gradient_only()
        self.unused_output_grads = self._unused_output_grads()

    @property
    def flops(self) -> dict[Node, int]:
        """Of each whole op, at the sizes that are assumed."""
        if hinted_sizes() not in self._flops:
            examples = {signature: node for node, signature in self.signature.items()}
            counts = {signature: flops_of(node, self.rules[node]) for signature, node in examples.items()}
            self._flops[hinted_sizes()] = {node: counts[signature] for node, signature in self.signature.items()}
        return self._flops[hinted_sizes()]

    @functools.cached_property
    def blocks(self) -> BlockOrder:
        """Weights are prepared, and gradients finished, outside the blocks, where passes can move their collectives."""
        nodes, tail = self.joint.nodes, self.gradient_only.keys()
        outside = {
            node
            for node in nodes
            if node.results[0] in self.weights or is_free(node.results[0]) or not tail.isdisjoint(node.operands)
        }
        heavy = {node for node in nodes if self.rules[node].heavy}
        return find_blocks(self.joint, self.users, self.signature, self.draws, heavy, outside)

    @functools.cached_property
    def expert_weights(self) -> set[str]:
        """The names of the parameters that layers of experts read."""
        read = [value for node in self.joint.nodes if node.target is EXPERTS for value in node.operands]
        return {self.weights[value] for value in read if value in self.weights}

    def entries(self) -> list[Value]:
        """The values that no op makes."""
        tangents = [output.tangent for output in self.joint.outputs if output.tangent is not None]
        return [item.value for item in self.joint.inputs] + tangents

    def trains(self, item: Input) -> bool:
        """Whether an optimizer holds state for it. A graph without backward cannot tell, and goes by requires_grad."""
        inference = not self.joint.nodes or not self.joint.nodes[-1].backward
        return item.kind == "parameter" and item.requires_grad and (inference or item.gradient is not None)

    def is_elsewhere(self, node: Node) -> bool:
        """Whether the op reads or writes on another device than the mesh's. A scalar can be read from anywhere."""
        values = (*node.results, *(value for value in node.operands if value.ndim))
        return any(value.device != self.joint.device for value in values)

    def is_random(self, node: Node) -> bool:
        return self.rules[node].random or is_random(node)

    def base(self, value: Value) -> Value:
        """The value that owns the memory."""
        while value.node is not None and self.rules[value.node].kind == "view":
            value = value.node.operands[0]
        return value

    def downstream(self, starts: Iterable[Value]) -> set[Value]:
        reached = set(starts)
        for node in self.joint.nodes:
            if not reached.isdisjoint(node.operands):
                reached.update(node.results)
        return reached

    def _weights(self) -> dict[Value, str]:
        """Parameters, and views and casts of them, by name. Gathering these can start at any time."""
        weights = {item.value: item.name for item in self.joint.parameters}
        for node in self.joint.nodes:
            plain = self.rules[node].kind == "view" or node.target is aten._to_copy.default
            if plain and node.operands[0] in weights:
                weights.update(dict.fromkeys(node.results, weights[node.operands[0]]))
        return weights

    def _gradient_only(self) -> dict[Value, str]:
        """Values that only go on to be a parameter's gradient, by its name. Nothing else waits for their reduction."""
        tail = {item.gradient: item.name for item in self.joint.parameters if item.gradient is not None}
        for value in [value for value in tail if value in self.users]:
            del tail[value]
        for node in reversed(self.joint.nodes):
            for value in node.results if node.backward else ():
                readers = [(user, result) for user in self.users.get(value, ()) for result in user.results]
                if readers and all(
                    result in tail and result.numel >= value.numel and self.rules[user].kind in ("view", "pointwise")
                    and (result.numel == value.numel or len(user.operands) == 1)
                    for user, result in readers
                ):  # fmt: skip
                    tail[value] = tail[readers[0][1]]
        return tail

    def _unused_output_grads(self) -> set[Value]:
        """Values that exist only if a gradient comes back for an output that is not expected to get one."""
        tangents = {output.tangent: output.expected for output in self.joint.outputs if output.tangent is not None}
        if all(tangents.values()):
            return set()
        return self.downstream(tangents) - self.downstream(value for value, expected in tangents.items() if expected)


def _without_pending_operands(rule: Rule) -> Rule:
    """Sums are best reduced before they leave the mesh's device, since they would have to return for it."""
    factors = [
        dataclasses.replace(factor, whole=True) if any(role in PENDING for role in factor.operands) else factor
        for factor in rule.factors
    ]
    return dataclasses.replace(rule, factors=tuple(factors))
