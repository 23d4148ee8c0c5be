"""Decides which outputs come back as this rank's rows, and which of their rows those are."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence

import torch

from autoshard.capture.batch import Carried, batched_inputs, block_on, concatenated_blocks, propagate_batch, rows_layout
from autoshard.errors import NotPlannableError
from autoshard.graph.ir import Node, Value, live_nodes
from autoshard.graph.joint import JointGraph, Output
from autoshard.graph.layout import Shard
from autoshard.graph.sizes import Shape, Size
from autoshard.kernels.seeded import is_random
from autoshard.options import Options
from autoshard.rules.rule import Rule

aten = torch.ops.aten


def place_outputs(
    joint: JointGraph, rules: Mapping[Node, Rule], options: Options, doubled_shapes: Callable[[], Sequence[Shape]]
) -> tuple[list[Output], list[str]]:
    """The outputs with their layouts, and what the user should be warned of.

    Where the rules leave a dimension in doubt, as after an op without a rule or for `torch.zeros(x.shape[0])`, the
    model is run on twice the batch to see whether the dimension doubles.
    """
    if options.data_ranks == 1 or not batched_inputs(joint):
        return joint.outputs, []
    finder = _BatchDimFinder(joint, rules, options.data_ranks, doubled_shapes)
    placed, whole = [], []
    for index, output in enumerate(joint.outputs):
        if (rows := finder.rows_of(index, output)) is not None:
            output = dataclasses.replace(output, rows=rows, layout=rows_layout(rows, options.mesh, options.batch_axes))
        elif finder.grows(index, output):
            whole.append(output.name)
        placed.append(output)
    if not whole:
        return placed, []
    return placed, [
        f"The size of {whole[0]} depends on the batch, but its rows do not divide into the ranks' own, so every rank "
        "gets all of it, as computed from the joined batch. If you meant this rank's part, cut or join the rows "
        "outside forward."
    ]


def _is_less(size: int, other: int) -> bool:
    """Whatever the symbols' values, so that an output lies alike at all of them."""
    if Size in (type(size), type(other)):
        return size != other and not other % size
    return size < other


class _BatchDimFinder:
    """Finds the batch in the outputs of one graph."""

    def __init__(
        self, joint: JointGraph, rules: Mapping[Node, Rule], copies: int, doubled_shapes: Callable[[], Sequence[Shape]]
    ) -> None:
        self._joint, self._rules, self._copies = joint, rules, copies
        self._doubled_shapes = functools.cache(doubled_shapes)
        self._forward = [node for node in joint.nodes if not node.backward]
        self._sure = propagate_batch(self._forward, rules, copies, batched_inputs(joint), sure=True)
        self._lengths = {item.value.shape[item.rows.dim] for item in joint.inputs if item.rows is not None}

    def _doubled(self, index: int, output: Output) -> Shape | None:
        """None if the model works for one batch size only, or then returns other tensors."""
        shapes = self._doubled_shapes()
        comparable = len(shapes) == len(self._joint.outputs) and len(shapes[index]) == output.value.ndim
        return shapes[index] if comparable else None

    def grows(self, index: int, output: Output) -> bool:
        return bool(output.value.ndim) and self._doubled(index, output) not in (None, output.value.shape)

    def rows_of(self, index: int, output: Output) -> Shard | None:
        value = output.value
        found = bool(self._sure.get(value))
        for dim, size in enumerate(value.shape):
            if block := block_on(dim, self._sure.get(value, ())):
                return Shard(dim, block)
            if not size or size % self._copies or (found and all(size % length for length in self._lengths)):
                continue
            doubled = self._doubled(index, output)
            if doubled is None:
                block = block_on(dim, self._likely.get(value, ()))
            elif doubled[dim] != size:
                block = self._block_of(output, dim, proportional=doubled[dim] == 2 * size)
            if block:
                return Shard(dim, block)
        return None

    @functools.cached_property
    def _likely(self) -> Carried:
        return propagate_batch(self._forward, self._rules, self._copies, batched_inputs(self._joint), sure=False)

    @functools.cached_property
    def _with_made(self) -> Carried:
        """This also follows tensors that forward makes with one entry for each row, such as labels."""
        carried = batched_inputs(self._joint)
        made = [item.value for item in self._joint.inputs if item.kind == "constant"]
        made += [node.results[0] for node in self._forward if not node.operands]
        for value in made:
            dims = [dim for dim, size in enumerate(value.shape) if size in self._lengths]
            carried[value] = {Shard(dim, value.shape[dim] // self._copies) for dim in dims}
        return propagate_batch(self._forward, self._rules, self._copies, carried, sure=False)

    def _block_of(self, output: Output, dim: int, proportional: bool) -> int | None:
        """For a dimension that grows with the batch, though no rule brought the batch there."""
        value, size = output.value, output.value.shape[dim]
        if not proportional or all(_is_less(size, length) for length in self._lengths):
            return None
        if block := block_on(dim, self._likely.get(value, ())) or block_on(dim, self._with_made.get(value, ())):
            return block
        in_order = size // self._copies
        if size in self._lengths and not any(_is_less(length, size) for length in self._lengths):
            return in_order
        nodes = live_nodes(self._forward, [value])
        sources = {operand for node in nodes for operand in node.operands}
        blocks = self._blocks(sources, size) or self._blocks(set(self._sure), size)
        if len(blocks) == 1:
            return blocks.pop()
        if not blocks and not any(map(self._interleaves, nodes)) and not sources.isdisjoint(self._sure):
            return in_order
        if nodes and all(map(self._is_uniform, nodes)):
            return in_order
        where = f", made at {value.node.origin.source}," if value.node and value.node.origin.source else ""
        raise NotPlannableError(
            f"The {output.name}{where} has {in_order} rows for each rank on dimension {dim}, and nothing shows which "
            "are whose. Return its pieces separately and join them outside forward, or use it only inside forward."
        )

    def _blocks(self, values: set[Value], size: int) -> set[int]:
        """How the batch lies in other tensors' dimensions of that size. Labels lie as the logits that they go with."""
        return {d.block for value in values for d in self._sure.get(value, ()) if value.shape[d.dim] == size}

    def _interleaves(self, node: Node) -> bool:
        """Whether the op puts a rank's rows in more than one stretch of a dimension."""
        if node.target is aten.cat.default and concatenated_blocks(node, self._likely)[1] - {None}:
            return True
        digits = [(value, digit) for value in node.results for digit in self._likely.get(value, ())]
        return any(digit.block * self._copies != value.shape[digit.dim] for value, digit in digits)

    def _is_uniform(self, node: Node) -> bool:
        """Whether the op treats all positions alike, so that any rows will do."""
        if not node.operands:
            return node.target is aten.full.default or is_random(node)
        made_here = all(operand.node is not None or not operand.ndim for operand in node.operands)
        return made_here and (torch.Tag.pointwise in node.target.tags or node.target is aten._to_copy.default)
