"""Tells from where in the model's code a call is made. A place that comes up again is in a loop."""

from __future__ import annotations

import dis
import os
import sys
from types import CodeType, FrameType

from torch import fx

# The frames of these differ between the two runs of forward.
_TRACERS = tuple(os.path.dirname(package.__file__ or "") + os.sep for package in (sys.modules["autoshard"], fx))

# The id of the code and the offset in it for each frame on the stack, the outermost first.
CallSite = tuple[int, ...]


class CallSites:
    """Identifies a call by where it starts in the code, since a frame's offset shifts once Python optimises that."""

    def __init__(self) -> None:
        self._offsets: dict[int, list[int]] = {}  # by the code's id; empty for a tracer's
        self._alive: list[CodeType] = []

    def current(self, root: FrameType) -> CallSite:
        """That of the call being made, from below `root`."""
        frame: FrameType | None = sys._getframe(1)
        site: list[int] = []
        while frame is not None and frame is not root:
            if (offsets := self._offsets.get(code := id(frame.f_code))) is None:
                offsets = self._offsets[code] = self._first_offsets(frame.f_code)
            if offsets:
                site += offsets[frame.f_lasti // 2], code
            frame = frame.f_back
        return tuple(reversed(site))

    def _first_offsets(self, code: CodeType) -> list[int]:
        self._alive.append(code)
        offsets: list[int] = []
        opcodes = b"" if code.co_filename.startswith(_TRACERS) else code.co_code[::2]
        for offset, opcode in enumerate(opcodes):
            name = dis.opname[opcode]
            continues = name == "CACHE" or (name == "CALL" and dis.opname[opcodes[offsets[-1]]] == "PRECALL")
            offsets.append(offsets[-1] if continues else offset)
        return offsets
