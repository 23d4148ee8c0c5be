"""Leads from a line of generated code to the ops that it runs, and from an op to the user's module and line."""

from __future__ import annotations

import contextvars
import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import FrameType

from torch import fx

from autoshard._torch.generated_code import nodes_at
from autoshard.graph.blocks import BlockOrder
from autoshard.graph.ir import Node, Origin
from autoshard.lower.calls import in_copy
from autoshard.lower.local import BlockCall, Graph, is_comm
from autoshard.report.plan import Plan


@dataclass
class RunningCall:
    """Describes the call whose graphs are running. Several submodules may share those graphs, so it is kept apart."""

    module: str  # the name of a submodule that eager code has called, or "" for the whole model
    model_plan: Callable[[], Plan | None]  # the whole model's, which one with eager parts lacks in its first call
    forward_nan: str = ""  # in anomaly mode, where the forward pass has first had a NaN


# A backward pass runs in a copy of its forward pass's context.
current_call: contextvars.ContextVar[RunningCall | None] = contextvars.ContextVar("current_call", default=None)


def full_name(module: str) -> str:
    call = current_call.get()
    return ".".join(filter(None, (call.module if call else "", module)))


class PieceSource:
    """Maps a piece, which is a run of ops that are compiled together, back to the user's code.

    Nothing is looked up until something fails or is profiled. `write` gives the piece's FX module, and `call` is set if
    the piece is one pass through a block.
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
