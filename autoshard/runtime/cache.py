"""The programs that a model has, and the shapes that it has been called with."""

from __future__ import annotations

from autoshard.runtime.program import Program
from autoshard.runtime.shapes import ShapeHistory, Shapes
from autoshard.runtime.signature import Signature

MOST_PROGRAMS = 32


class ProgramCache:
    """Keeps the most recently used. It needs no other rank."""

    def __init__(self) -> None:
        self.programs: list[Program] = []  # the most recently used first
        self.changed = ""  # the latest Python value whose change ruled a program out
        self._histories: list[tuple[Signature, ShapeHistory]] = []

    def find(self, signature: Signature, shapes: Shapes) -> Program | None:
        """Of the programs that are right for the call, one with the fewest symbols, which is the fastest."""
        found = [p for p in self.programs if p.signature == signature and p.sizes_of(shapes) is not None]
        found.sort(key=_symbols)
        for program in found:
            if program.settings.unchanged():
                self.programs.remove(program)
                self.programs.insert(0, program)
                return program
            if program is self.programs[0]:
                self.changed = program.settings.changed
        return None

    def add(self, program: Program) -> None:
        self.programs = [program, *self.programs[: MOST_PROGRAMS - 1]]

    def history(self, signature: Signature) -> ShapeHistory:
        history = next((known for other, known in self._histories if other == signature), None) or ShapeHistory()
        others = [pair for pair in self._histories if pair[1] is not history]
        self._histories = [(signature, history), *others[: MOST_PROGRAMS - 1]]
        return history


def _symbols(program: Program) -> int:
    return len(program.pattern.symbols)
