"""Leads from a line of generated code to the ops that it runs, and from an op to the user's module and line."""

from __future__ import annotations

import contextvars
import functools
import itertools
from collections.abc import Callable, Sequence
from types import FrameType
from typing import NamedTuple

from torch import fx

from autoshard._torch.generated_code import nodes_at
from autoshard.graph.blocks import BlockOrder
from autoshard.graph.ir import Node, Origin
from autoshard.lower.calls import in_copy
from autoshard.lower.local import BlockCall, Graph, is_comm
from autoshard.report.plan import Plan


class RunningCall(NamedTuple):
    """Describes the call whose graphs are running. Submodules may share their graphs, so these cannot hold it."""

    module: str = ""  # the name of a submodule that eager code has called
    plan: Plan | None = None


current_call = contextvars.ContextVar("current_call", default=RunningCall())  # noqa: B039 (it is immutable)


def full_name(module: str) -> str:
    return ".".join(filter(None, (current_call.get().module, module)))


class PieceSource:
    """Holds the source of one compiled piece. Nothing is looked up until something fails or is profiled.

    `write` gives the piece's FX module, and `call` is set if the piece is one pass through a block.
    """

    def __init__(
        self, graph: Graph, call: BlockCall | None, blocks: BlockOrder, write: Callable[[], fx.GraphModule]
    ) -> None:
        self.graph, self.call, self._blocks, self._write = graph, call, blocks, write

    @functools.cached_property
    def _by_name(self) -> dict[str, Node]:
        return {node.name: node.meta["op"] for node in self._write().graph.nodes if "op" in node.meta}

    def ops_at(self, frame: FrameType, line: int) -> list[Node]:
        """Return the ops that a line of the piece's generated code runs, or allocates memory for, in order."""
        names = nodes_at(frame, line)
        return [op for name, op in self._by_name.items() if name in names] if names else []

    def origin(self, op: Node) -> Origin:
        """A shared graph was lowered from one copy of a block, and this gives the origin in the copy that runs."""
        return (
            op.origin
            if self.call is None or op.note.node is None
            else in_copy(op.note.node, self.call, self._blocks).origin
        )

    @functools.cached_property
    def _module(self) -> str:
        nodes = self.call.block.nodes if self.call else self.graph.nodes
        return ".".join(common_start([tuple(node.origin.module.split(".")) for node in nodes]))

    @property
    def module(self) -> str:
        """The innermost module that has all of the piece's ops."""
        return full_name(self._module) or "the model"

    def describe(self, op: Node) -> str:
        """Such as "model.layers.3.mlp at model.py:80 (aten.mm)"."""
        origin = self.origin(op)
        name = op.target.kind if is_comm(op) else getattr(op.target, "overloadpacket", op.target)
        return f"{full_name(origin.module) or 'the model'}{origin.source and f' at {origin.source}'} ({name})"


def common_start(paths: Sequence[tuple[str, ...]]) -> tuple[str, ...]:
    alike = itertools.takewhile(lambda names: len(set(names)) == 1, zip(*paths, strict=False))
    return tuple(names[0] for names in alike)
