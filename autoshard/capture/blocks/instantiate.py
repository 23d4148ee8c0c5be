"""Cuts a traced block's forward and backward ops out of torch's graph, so that its copies can repeat them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from torch import fx

from autoshard._torch.symbols import SYMBOLIC
from autoshard._torch.tracing import is_backward
from autoshard.capture.blocks.boundary import BOUNDARY, ENTER, EXIT, WHOLE, BlockBoundary
from autoshard.graph.ir import Origin, ProfilerSpan

_NUMBERS = (*SYMBOLIC, int, float)


class BlockCopy(NamedTuple):
    """A copy is a call of a block that was not traced, because it repeats the call numbered `template`."""

    template: int
    boundary: BlockBoundary
    template_enter: BlockBoundary
    template_exit: BlockBoundary
    modules: Mapping[str | None, str | None]  # its own names, by the template's
    sources: Mapping[str, str]  # the line that called it, by the one that called the template
    checkpoints: int  # by how much their numbers exceed the template's
    spans: tuple[ProfilerSpan, ...]  # the profiler spans that are open when it begins
    template_spans: int  # how many are open when the template begins

    def origin(self, theirs: Origin) -> Origin:
        """That of its own op, for one of the template's."""
        module, source = (
            self.modules.get(theirs.module) or theirs.module,
            self.sources.get(theirs.source, theirs.source),
        )
        checkpoint = theirs.checkpoint and theirs.checkpoint + self.checkpoints
        return Origin(module, source, checkpoint, self.boundary.block, self.spans + theirs.spans[self.template_spans :])


class TemplateSubgraph(NamedTuple):
    """Holds the FX nodes between a traced block's two boundaries in one pass, which each copy repeats."""

    first: fx.Node
    nodes: list[fx.Node]
    last: fx.Node
    numbers: list[fx.Node]  # the sizes that they read from elsewhere


def template_subgraphs(graph: fx.Graph, copies: Mapping[int, BlockCopy]) -> dict[fx.Node, TemplateSubgraph]:
    """What each copy's ops stand for. Raises if that would not be what tracing the copy gives."""
    boundaries = {tuple(node.args[1:]): node for node in graph.find_nodes(op="call_function", target=BOUNDARY)}
    if any(backward != is_backward(node) for (_, _, backward), node in boundaries.items()):
        raise RuntimeError("forward takes a gradient through a block")
    cut: dict[int, list[TemplateSubgraph]] = {}
    for template in dict.fromkeys(block for block, side, _ in boundaries if side != WHOLE):
        cut[template] = [_between(boundaries[template, ENTER, False], boundaries[template, EXIT, False])]
        if (template, EXIT, True) in boundaries:
            cut[template].append(_between(boundaries[template, EXIT, True], boundaries[template, ENTER, True]))
        _check_closed(cut[template])
    subgraphs = {}
    for block, copy in copies.items():
        if (copy.boundary.received, copy.boundary.sent) != (copy.template_exit.received, copy.template_enter.received):
            raise RuntimeError("the copies of a block get different gradients")
        for backward in (False, True) if copy.boundary.received else (False,):
            subgraphs[boundaries[block, WHOLE, backward]] = cut[copy.template][backward]
    return subgraphs


def _is_number(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), _NUMBERS)


def _between(first: fx.Node, last: fx.Node) -> TemplateSubgraph:
    nodes, node = [], first.next
    while node is not last:
        if node.target is BOUNDARY or node.op == "output":
            raise RuntimeError("the ops of two blocks are mixed")
        nodes.append(node)
        node = node.next
    numbers = {source: None for node in nodes for source in node.all_input_nodes if _is_number(source)}
    return TemplateSubgraph(first, nodes, last, list(numbers))


def _check_closed(subgraphs: list[TemplateSubgraph]) -> None:
    """Tensors may get into a block and out of it only through its boundaries."""
    makers = {node for subgraph in subgraphs for node in (subgraph.first, *subgraph.nodes)}
    readers = {node for subgraph in subgraphs for node in (*subgraph.nodes, subgraph.last)}
    for node in readers:
        if not _is_number(node) and not all(source in makers or _is_number(source) for source in node.all_input_nodes):
            raise RuntimeError("a block reads a tensor that it was not given")
    for node in makers:
        if not _is_number(node) and not all(user in readers or _is_number(user) for user in node.users):
            raise RuntimeError("a tensor leaves a block without being returned")
