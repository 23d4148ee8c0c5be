"""The programs that a model has, and the shapes that it has been called with."""

from __future__ import annotations

from collections.abc import Sequence

from autoshard.runtime.program import Program
from autoshard.runtime.shapes import ShapeHistory, Shapes
from autoshard.runtime.signature import Signature

MOST_PROGRAMS = 32


class ProgramCache:
    """Keeps the most recently used. It needs no other rank."""

    def __init__(self, relatives: list[ProgramCache] | None = None) -> None:
        """It joins `relatives`, the caches of other modules whose steps may serve its programs too."""
        self._relatives = relatives
        if relatives is not None:
            relatives.append(self)
        self.programs: list[Program] = []  # the most recently used first
        self.changed = ""  # the latest Python value whose change ruled a program out
        self._histories: list[tuple[Signature, ShapeHistory]] = []

    def with_relatives(self) -> list[Program]:
        return [program for cache in self._relatives or [self] for program in cache.programs]

    def find(self, signature: Signature, calls: Sequence[Shapes]) -> Program | None:
        """Of the programs that are right for all the calls, one with the fewest symbols, which is the fastest."""
        found = [p for p in self.programs if p.signature == signature and p.largest_sizes(calls) is not None]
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
        history = next((known for other, known in self._histories if other == signature), None) or ShapeHistory(
            signature.whole_step
        )
        others = [pair for pair in self._histories if pair[1] is not history]
        self._histories = [(signature, history), *others[: MOST_PROGRAMS - 1]]
        return history


def _symbols(program: Program) -> int:
    return len(program.pattern.symbols)
