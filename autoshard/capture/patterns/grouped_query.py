"""Gives attention the KV heads that a model repeated for it, so that only those are saved and moved.

Libraries repeat them whenever they pass a mask. The op takes grouped queries with any mask, and repeats the heads
itself for the few kernels that need it.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

from autoshard.graph.ir import Node, Value, live_nodes, users_of
from autoshard.graph.joint import JointGraph
from autoshard.kernels.attention import BACKWARD, FORWARD

aten = torch.ops.aten


class _RepeatedHeads(NamedTuple):
    """Records how a model made its keys or values by repeating fewer heads."""

    source: Value  # [batch, heads, 1, positions, width]
    expanded: Value  # with the repeats in dimension 2
    cast: Node | None  # of the repeated heads, as autocast makes

    @property
    def shape(self) -> tuple[int, ...]:
        return self.source.shape[:2] + self.source.shape[3:]


def keep_grouped(joint: JointGraph) -> list[Node]:
    """An attention changes together with its backward ops, or not at all."""
    users, leaving = users_of(joint.nodes), set(joint.results())
    replacements: dict[Node, list[Node]] = {}
    for forward in (node for node in joint.nodes if node.target is FORWARD):
        repeats = [found for name in "kv" if (found := _repeat(forward.argument(name)))]
        if len(repeats) != 2 or repeats[0].shape[1] != repeats[1].shape[1]:
            continue
        backwards = [node for node in users.get(forward.results[1], ()) if node.target is BACKWARD]
        sums = {
            gradient: _summed(gradient, repeat, users, leaving)
            for node in backwards
            for gradient, repeat in zip(node.results[1:3], repeats, strict=True)
            if gradient in users or gradient in leaving
        }
        if None in sums.values() or any(node.args[2:4] != forward.args[1:3] for node in backwards):
            continue
        made = replacements[forward] = []
        k, v = (_converted(repeat.source, repeat.shape, repeat.cast, forward, made) for repeat in repeats)
        made.append(forward.copy([forward.operands[0], k, v, *forward.operands[3:]], forward.results))
        for node in backwards:
            results = list(node.results)
            for slot, like in ((1, k), (2, v)):
                results[slot] = results[slot].like(like.shape)
                if summed := sums.get(node.results[slot]):
                    total, cast = summed
                    made = replacements[total] = []
                    narrow = _converted(results[slot], like.shape, cast, total, made)
                    made.append(_reshape(narrow, total.results[0], total))
            replacements[node] = [node.copy([*node.operands[:2], k, v, *node.operands[4:]], results)]
    nodes = [new for node in joint.nodes for new in replacements.get(node, [node])]
    return live_nodes(nodes, leaving)


def _behind(value: Value, target: object) -> Value | None:
    """The operand from which that op made the value."""
    return value.node.operands[0] if value.node is not None and value.node.target is target else None


def _repeat(heads: Value) -> _RepeatedHeads | None:
    uncast = _behind(heads, aten._to_copy.default)
    copied = _behind(uncast or heads, aten.reshape.default)
    if copied is None or copied.ndim != 5 or copied.device != heads.device:
        return None
    expanded = _behind(copied, aten.clone.default) or copied
    source = _behind(expanded, aten.expand.default)
    batch, groups, copies, length, width = expanded.shape
    if source is None or source.shape != (batch, groups, 1, length, width):
        return None
    if heads.shape != (batch, groups * copies, length, width):
        return None
    return _RepeatedHeads(source, expanded, heads.node if uncast else None)


def _summed(
    gradient: Value, repeat: _RepeatedHeads, users: dict[Value, list[Node]], leaving: set[Value | None]
) -> tuple[Node, Node | None] | None:
    """The op that sums the gradient over the repeats, and any cast before it, if nothing else reads the gradient."""

    def only_reader(value: Value, target: object) -> Node | None:
        readers = users.get(value, [])
        return readers[0] if len(readers) == 1 and readers[0].target is target and value not in leaving else None

    cast = only_reader(gradient, aten._to_copy.default)
    reshape = only_reader(cast.results[0] if cast else gradient, aten.reshape.default)
    if reshape is None or reshape.results[0].shape != repeat.expanded.shape:
        return None
    total = only_reader(reshape.results[0], aten.sum.dim_IntList)
    if total is None or list(total.args[1] or ()) != [2] or total.results[0].dtype != reshape.results[0].dtype:
        return None
    return total, cast


def _reshape(value: Value, result: Value, beside: Node) -> Node:
    return Node(aten.reshape.default, (value, list(result.shape)), {}, [result], None, beside.backward, beside.origin)


def _converted(value: Value, shape: tuple[int, ...], cast: Node | None, beside: Node, made: list[Node]) -> Value:
    """The value in that shape and then cast, by ops that are appended to `made`."""
    if value.shape != shape:
        value = _behind(value, aten.reshape.default) or value
    if value.shape != shape:
        made.append(_reshape(value, value.like(shape), beside))
        value = made[-1].results[0]
    if cast is not None:
        made.append(cast.copy([value], [cast.results[0].like(shape)]))
        value = made[-1].results[0]
    return value
