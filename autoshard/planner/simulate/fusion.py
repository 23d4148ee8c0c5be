"""Counts the memory traffic of pointwise ops and reductions once a compiler has fused them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence

from autoshard.graph.ir import Node, Value
from autoshard.lower.local import WAIT, is_call, is_comm, view_bases


def fused_traffic(
    nodes: Sequence[Node], outputs: Iterable[Value], is_fusible: Callable[[Node], bool]
) -> dict[Node, int]:
    """The bytes that each fusible op reads and writes, if each run of them between other ops is one kernel.

    A run reads each of its inputs once, and writes what is needed after it. A reduction needs a loop of its own, and so
    reads its operand in any case. A compiler may also fuse across the other ops, which this leaves out.
    """
    owner = view_bases(nodes)
    computing = [node for node in nodes if not node.is_view or is_comm(node) or node.target is WAIT]
    last_read = {owner.get(v, v): position for position, node in enumerate(computing) for v in node.operands}
    last_read |= {owner.get(value, value): len(computing) for value in outputs}

    def fuses(position: int) -> bool:
        node = computing[position]
        return not (node.is_view or is_comm(node) or is_call(node) or node.note.stream) and is_fusible(node)

    traffic = {}
    for is_run, group in itertools.groupby(range(len(computing)), fuses):
        run, loaded = list(group), set[Value]()
        for node in map(computing.__getitem__, run if is_run else ()):
            size, largest = 0, max(value.nbytes // value.dtype.itemsize for value in node.results)
            for value in node.operands:
                base = owner.get(value, value)
                if base not in loaded or value.nbytes // value.dtype.itemsize > largest:
                    size += min(value.nbytes, base.nbytes)
                loaded.add(base)
            loaded.update(node.results)
            traffic[node] = size + sum(value.nbytes for value in node.results if last_read.get(value, 0) > run[-1])
    return traffic
