"""The ranks of one mesh, where they share a host: their wires, and a process group over them for each set of axes."""

from __future__ import annotations

import os
import struct
from collections.abc import Sequence
from typing import Any

from autoshard._torch.distributed import name_for, once_per_world
from autoshard._torch.python_group import PythonGroup
from autoshard.errors import AutoshardError
from autoshard.transport.collectives import FOLDS, Collectives
from autoshard.transport.wires import Gather, Wires

_SWITCH = "AUTOSHARD_CPU_TRANSPORT"


class Host:
    def __init__(self, name: str, ranks: Sequence[int], rank: int) -> None:
        self._name, self._ranks = name, list(ranks)
        self._wires = Wires(self._ranks.index(rank), len(ranks))
        self._groups: dict[str, PythonGroup] = {}

    @staticmethod
    def join(name: str, ranks: Sequence[int], rank: int, gather: Gather, timeout: float) -> Host | None:
        """None on every rank if any is elsewhere, or asks for gloo. Ranks are numbered as in the world.

        Meshes of different names get wires of their own, so that they can be used from different threads.
        """
        asked = set(gather(os.getenv(_SWITCH) or "sockets"))
        if unknown := sorted(asked - {"sockets", "gloo"}):
            raise AutoshardError(f'{_SWITCH} must be "sockets" or "gloo", not {unknown[0]!r}.')
        if "gloo" in asked:
            return None
        host = once_per_world(f"{name} host", lambda: Host(name, ranks, rank))
        host._wires.timeout = timeout
        return host if host._wires.connect(gather) else None

    def group_name(self, members: Sequence[int], gloo: Any) -> str:
        """`gloo` is a group of the same members."""
        name = name_for("sockets", [self._name, *members])
        if name not in self._groups:
            collectives = Collectives(self._wires, list(map(self._ranks.index, members)))
            self._groups[name] = PythonGroup(name, gloo, collectives, FOLDS)
        return name

    def largest(self, numbers: Sequence[int]) -> list[int]:
        """Each number's maximum over all ranks."""
        form, wires = f"{len(numbers)}q", self._wires
        mine = memoryview(struct.pack(form, *numbers))
        theirs = {peer: memoryview(bytearray(len(mine))) for peer in range(wires.size) if peer != wires.rank}
        wires.exchange("a call's check", len(mine), dict.fromkeys(theirs, mine), theirs)
        return list(map(max, numbers, *[data.cast("q") for data in theirs.values()]))
