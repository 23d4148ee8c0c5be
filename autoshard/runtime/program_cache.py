"""The programs that a model has, and the shapes that it has been called with."""

from __future__ import annotations

from autoshard.runtime.dynamic_shapes import ShapeHistory, Shapes
from autoshard.runtime.program import Program
from autoshard.runtime.signature import Signature

MOST_PROGRAMS = 32
_MOST_IN_A_ROW = 3


class ProgramCache:
    """Keeps a module's most recently used programs. It needs no other rank."""

    def __init__(self, relatives: list[ProgramCache] | None = None) -> None:
        """It joins `relatives`, the caches of other modules whose steps may serve its programs too."""
        self._relatives = relatives
        if relatives is not None:
            relatives.append(self)
        self.programs: list[Program] = []  # the most recently used first
        self.changed = ""  # the latest Python value whose change ruled a program out
        self._has_changed, self._streak, self._uses = False, 0, 0  # the uses are those since the latest trace
        self._histories: list[tuple[Signature, ShapeHistory]] = []

    def with_relatives(self) -> list[Program]:
        return [program for cache in self._relatives or [self] for program in cache.programs]

    def candidates(self, signature: Signature, shapes: Shapes | None) -> list[Program]:
        """The programs that are right for such a call, or for some sizes of it. The fastest come first."""
        found = []
        for program in self.programs:
            if program.signature == signature and (shapes is None or program.sizes_of(shapes) is not None):
                if program.guards.unchanged():
                    found.append(program)
                elif program is self.programs[0]:
                    self.changed, self._has_changed = program.guards.changed, True
        return sorted(found, key=_symbols)

    @property
    def keeps_changing(self) -> bool:
        """Whether each of the last few calls has needed a trace, because a Python value had changed."""
        return self._streak >= _MOST_IN_A_ROW

    def use(self, program: Program) -> None:
        self._uses += 1
        if self._uses > 1:
            self._streak = 0
        if self.programs[0] is not program:
            self.programs.remove(program)
            self.programs.insert(0, program)

    def add(self, program: Program) -> None:
        self._streak, self._uses, self._has_changed = self._streak + 1 if self._has_changed else 0, 0, False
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
