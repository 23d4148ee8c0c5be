"""Merges small collectives of one kind, group and dtype into one, as far as the memory cap allows."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch

from autoshard.graph.builder import GraphBuilder
from autoshard.graph.ir import Node
from autoshard.graph.sizes import Shape
from autoshard.lower.local import GRADIENT, WEIGHT, buffer_bytes
from autoshard.passes.motion import CollectiveDelayer, PendingCollectives, move_earlier, unpack_late, weight_gathers
from autoshard.plan.decisions import BucketPolicy

aten = torch.ops.aten
BucketPolicies = Mapping[tuple[str, tuple[int, ...]], BucketPolicy]


def _is_small(node: Node, links: BucketPolicies) -> bool:
    return 0 < buffer_bytes(node) <= links[node.target[:2]].member_bytes


def _runs(nodes: Sequence[Node], links: BucketPolicies) -> list[list[int]]:
    """The positions of the small weight gathers, in runs that have no other work between them, such as a block's."""
    work_before = np.cumsum([node.note.stream != WEIGHT for node in nodes])
    small = [position for position in weight_gathers(nodes) if _is_small(nodes[position], links)]
    return [list(run) for _, run in itertools.groupby(small, work_before.__getitem__)]


def gather_together(nodes: Sequence[Node], links: BucketPolicies, room: np.ndarray) -> list[Node]:
    """Move small weight gathers up to the first of their bucket. `room` is the free memory during each op.

    A bucket ends only between two runs. Otherwise it would still be alive when the next one arrives.
    """
    targets: dict[int, int] = {}
    first, size, least, seen = -1, 0, 0, 0
    for run in _runs(nodes, links):
        added, limit = sum(buffer_bytes(nodes[p]) for p in run), links[nodes[run[0]].target[:2]].bucket_bytes
        size += added
        least = min(least, room[seen : run[-1] + 1].min())
        # The packed shards, at most half as large as the gathered bucket, exist beside it at first.
        if first < 0 or size > min(limit, least) or 1.5 * size > room[first]:
            first, size, least = run[0], added, room[run[0] : run[-1] + 1].min()
        targets |= dict.fromkeys(run, first)
        seen = run[-1]
    return move_earlier(nodes, targets)


def bucket(nodes: Sequence[Node], links: BucketPolicies, room: np.ndarray, mesh: Shape) -> list[Node]:
    bucketer, ahead = _Bucketer(links, mesh), room.tolist()
    for position, node in enumerate(nodes):
        # Gradients that wait for their bucket take memory, as do their packed copy and the collective's buffer.
        if bucketer.pending:
            waiting = {key: pending.bytes for key, pending in bucketer.pending.items() if pending.stream == GRADIENT}
            if 3 * sum(waiting.values()) > min(ahead[position : position + 8]):
                for key in waiting:
                    bucketer.release(key)
        bucketer.feed(node)
    return unpack_late(bucketer.drain())


class _Bucketer(CollectiveDelayer):
    """Holds small collectives back until their bucket is full or a result is needed."""

    def __init__(self, links: BucketPolicies, mesh: Shape) -> None:
        super().__init__()
        self._links, self._mesh = links, mesh

    def start(self, node: Node) -> None:
        if not _is_small(node, self._links):
            self.out.append(node)
            return
        key, size = (node.target, node.operands[0].dtype, node.note.stream), buffer_bytes(node)
        if key in self.pending and self.pending[key].bytes + size > self._links[node.target[:2]].bucket_bytes:
            self.release(key)
        self.hold(key, node, size)

    def finish(self, pending: PendingCollectives) -> None:
        members, first = pending.collectives, pending.collectives[0]
        if len(members) == 1:
            self.out.append(first)
            return
        kind, ranks = first.target.kind, math.prod(self._mesh[axis] for axis in first.target.axes)
        rows_in = ranks if kind in ("reduce_scatter", "all_to_all") else 1
        rows_out = ranks if kind in ("all_gather", "all_to_all") else 1
        builder = GraphBuilder(first.operands[0].device)
        builder.nodes, builder.backward, builder.origin = self.out, first.backward, first.origin
        builder.note = first.note._replace(members=tuple(members))
        like = first.operands[0].like
        parts = [builder.reshape(v, (rows_in, v.numel // rows_in)) for node in members for v in node.operands]
        (packed,) = builder.add(aten.cat.default, (parts, 1), {}, [like((rows_in, sum(v.shape[1] for v in parts)))])
        widths = [node.results[0].numel // rows_out for node in members]
        (moved,) = builder.add(
            first.target, [builder.reshape(packed, [packed.numel])], {}, [like([rows_out * sum(widths)])]
        )
        table = builder.reshape(moved, (rows_out, sum(widths)))
        pieces = [like((rows_out, width)) for width in widths]
        builder.add(aten.split_with_sizes.default, (table, widths, 1), {}, pieces, tuple(range(len(pieces))))
        for node, piece in zip(members, pieces, strict=True):
            builder.note = node.note
            whole = builder.clone(piece) if rows_out > 1 else piece
            builder.add(aten.reshape.default, (whole, list(node.results[0].shape)), {}, node.results)
