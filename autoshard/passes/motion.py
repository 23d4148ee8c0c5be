"""The two ways in which passes move ops: earlier with all that they need, and later with all that needs them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from autoshard.graph.ir import Node, Value
from autoshard.lower.local import WEIGHT, is_comm


def weight_gathers(nodes: Sequence[Node]) -> list[int]:
    """The positions of the collectives that need nothing but parameters, and so could start at any time."""
    late: set[Value] = set()
    found = []
    for position, node in enumerate(nodes):
        if node.note.stream != WEIGHT or not late.isdisjoint(node.operands):
            late.update(node.results)
        elif is_comm(node):
            found.append(position)
    return found


def move_earlier(nodes: Sequence[Node], targets: Mapping[int, int]) -> list[Node]:
    """Move the op at each given position, and the ops that it depends on, in front of the op at its target."""
    needed: dict[Value, float] = {}
    keys = [0.0] * len(nodes)
    for position in reversed(range(len(nodes))):
        node = nodes[position]
        key = targets[position] - 0.5 if position in targets else position
        for value in node.results:
            if value in needed:
                key = min(key, needed[value])
        keys[position] = key
        if key < position:
            for value in node.operands:
                needed[value] = min(key, needed.get(value, key))
    return [nodes[position] for position in sorted(range(len(nodes)), key=keys.__getitem__)]


def unpack_late(nodes: Sequence[Node]) -> list[Node]:
    """Move each local op on a weight down to its first use, so that a bucket is copied out one weight at a time."""
    out: list[Node] = []
    idle: dict[Value, Node] = {}

    def place(node: Node) -> None:
        for value in node.results:
            idle.pop(value, None)
        for value in node.operands:
            if value in idle:
                place(idle[value])
        out.append(node)

    for node in nodes:
        if node.note.stream == WEIGHT and not is_comm(node):
            idle.update(dict.fromkeys(node.results, node))
        else:
            place(node)
    while idle:
        place(next(iter(idle.values())))
    return out


@dataclass(eq=False)
class PendingCollectives:
    """Holds collectives whose results are not there yet, and the ops that are put off until they are."""

    collectives: list[Node] = field(default_factory=list)
    waiting: list[Node] = field(default_factory=list)
    bytes: int = 0

    @property
    def stream(self) -> str:
        return self.collectives[0].note.stream


class CollectiveDelayer:
    """Copies a list of ops, putting off those that can wait for a held collective. Subclasses say what is held."""

    def __init__(self) -> None:
        self.out: list[Node] = []
        self.pending: dict[object, PendingCollectives] = {}
        self._blocked: dict[Value, object] = {}

    def start(self, node: Node) -> None:
        """Deal with a collective whose operand is ready."""
        raise NotImplementedError

    def finish(self, pending: PendingCollectives) -> None:
        """Append what makes the held results available."""
        raise NotImplementedError

    def hold(self, key: object, node: Node, size: int) -> None:
        pending = self.pending.setdefault(key, PendingCollectives())
        pending.collectives.append(node)
        pending.bytes += size
        self._blocked[node.results[0]] = key

    def feed(self, node: Node) -> None:
        while not self._blocked.keys().isdisjoint(node.operands):
            keys = [self._blocked[value] for value in node.operands if value in self._blocked]
            pending = self.pending[keys[0]]
            stream = pending.stream
            if node.is_view or (node.note.stream == stream and (stream or (node.note.moves and not is_comm(node)))):
                pending.waiting.append(node)
                self._blocked.update(dict.fromkeys(node.results, keys[0]))
                return
            self.release(keys[0])
        if is_comm(node):
            self.start(node)
        else:
            self.out.append(node)

    def release(self, key: object) -> None:
        if (pending := self.pending.pop(key, None)) is None:
            return
        self.finish(pending)
        for node in pending.collectives:
            del self._blocked[node.results[0]]
        if not pending.waiting:
            return
        # Until its turn comes, a waiting op's results must still look unready to the ops that a nested release feeds.
        turn = object()
        self.pending[turn] = queue = PendingCollectives(pending.collectives, pending.waiting)
        self._blocked.update((value, turn) for node in pending.waiting for value in node.results)
        while queue.waiting:
            node = queue.waiting.pop(0)
            for value in node.results:
                del self._blocked[value]
            self.feed(node)
        del self.pending[turn]

    def drain(self) -> list[Node]:
        while self.pending:
            self.release(next(iter(self.pending)))
        return self.out
