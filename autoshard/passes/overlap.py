"""Starts collectives early and waits for them late, so that compute can run in between."""

from __future__ import annotations

import bisect
from collections.abc import Mapping, Sequence

import numpy as np

from autoshard.graph.ir import Node
from autoshard.lower.local import GRADIENT, LOAD, OFFLOAD, WAIT, WEIGHT, buffer_bytes, is_call, is_comm, is_transfer
from autoshard.passes.bucket import BucketPolicies
from autoshard.passes.motion import CollectiveDelayer, PendingCollectives, move_earlier, weight_gathers

_MARGIN = 1.5  # start a gather this many times its predicted duration ahead
_QUEUE = 3  # the gathers that run ahead hold at most this many times the largest
_BLOCKS = 2  # or, if that is more, the weights of this many blocks


def prefetch(nodes: Sequence[Node], links: BucketPolicies, room: np.ndarray) -> list[Node]:
    """Start each weight gather as late as lets it finish in time, given that gathers run one after another."""
    done = np.cumsum([0, *(float(node.note.flops or 0) for node in nodes)])
    gathers = {p: nodes[p].results[0].nbytes + _source_bytes(nodes[p]) for p in weight_gathers(nodes)}
    calls = [position for position, node in enumerate(nodes) if is_call(node)]
    # A longer queue would gain nothing, and would hold up the other collectives on the link.
    room = np.minimum(room, max(_QUEUE * max(gathers.values(), default=0), _BLOCKS * _largest_block(calls, gathers)))
    targets = {position: position for position in reversed(gathers)}
    # Each first gets ahead by one block. Otherwise later ones could take all the room, and leave it none.
    for by_one_block in (True, False):
        next_start = np.inf
        for position, held in targets.items():
            duration = buffer_bytes(nodes[position]) * links[nodes[position].target[:2]].flops_per_byte
            start = min(done[position] - _MARGIN * duration, next_start - duration)
            target = max(0, min(held, int(np.searchsorted(done, start)) - 1))
            if by_one_block:
                earlier = bisect.bisect_left(calls, position)
                target = max(target, calls[earlier - 1]) if earlier else held
            full = np.flatnonzero(room[target:held] < gathers[position])
            if len(full):
                target += int(full[-1]) + 1
                start = done[target]
            room[target:held] -= gathers[position]
            targets[position], next_start = target, start
    floor = 0
    for position in reversed(targets):  # keep the order, or a gather would queue behind one that is needed later
        targets[position] = floor = max(floor, targets[position])
    return move_earlier(nodes, targets)


def _source_bytes(node: Node) -> int:
    """The device memory that a collective keeps alive beside its result."""
    return 0 if node.is_view or node.target is LOAD else node.operands[0].nbytes


def _largest_block(calls: Sequence[int], gathers: Mapping[int, int]) -> int:
    """The most that is gathered between two calls of blocks."""
    totals = [0] * (len(calls) + 1)
    for position, size in gathers.items():
        totals[bisect.bisect_left(calls, position)] += size
    return max(totals[1:-1], default=0)


def wait_at_once(nodes: Sequence[Node]) -> list[Node]:
    return [part for node in nodes for part in (_start_and_wait(node) if is_comm(node) else [node])]


def wait_late(nodes: Sequence[Node], room: np.ndarray) -> list[Node]:
    """Wait for each collective at its first use. A gradient has none, and waits when the next one starts."""
    sinker = _WaitSinker()
    for node, free in zip(nodes, room.tolist(), strict=False):
        while sinker.bytes > free:
            costly = [key for key, pending in sinker.pending.items() if pending.bytes]
            if not costly:
                break
            sinker.release(costly[0])
        if node.note.flops and node.note.stream != GRADIENT:
            sinker.computed()
        sinker.feed(node)
        if is_call(node):
            sinker.continue_gathers()
    return sinker.drain()


def _start_and_wait(node: Node) -> tuple[Node, Node]:
    start = Node(node.target, node.args, {}, [node.results[0].like()], None, node.backward, node.origin, node.note)
    args: tuple[object, ...] = start.results[0], node.operands[0]
    if is_transfer(node):  # the host reads an offloaded gradient, and only the device reads anything else
        args += (node.target is OFFLOAD and bool(node.note.parameter),)
    return start, Node(WAIT, args, {}, node.results, None, node.backward, node.origin, node.note)


class _WaitSinker(CollectiveDelayer):
    """Starts each collective in its place, and holds back its wait."""

    def __init__(self) -> None:
        super().__init__()
        self.bytes = 0  # that the waits which are held back keep alive
        self._ripe: list[object] = []

    def computed(self) -> None:
        self._ripe = [key for key, pending in self.pending.items() if pending.stream == GRADIENT]

    def continue_gathers(self) -> None:
        """Start the next hop of each weight that takes several, or it would queue behind the next block's weights."""
        for key, pending in list(self.pending.items()):
            if pending.stream == WEIGHT and any(map(is_comm, pending.waiting)):
                self.release(key)

    def start(self, node: Node) -> None:
        start, wait = _start_and_wait(node)
        self.out.append(start)
        size = _source_bytes(node)
        if node.target.via == "all_to_all":
            size += node.results[0].nbytes
        self.hold(wait, wait, size)
        self.bytes += size
        if node.note.stream == GRADIENT:
            ripe, self._ripe = self._ripe, []
            for key in ripe:
                self.release(key)

    def finish(self, pending: PendingCollectives) -> None:
        self.out += pending.collectives
        self.bytes -= pending.bytes
