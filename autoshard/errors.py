"""The errors and warnings that the package raises."""

import difflib
import sys
import traceback
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn


class AutoshardError(RuntimeError):
    """The base of every error that the package raises."""


class UntraceableError(AutoshardError):
    """No graph can do what forward does. Under join_batches=False, that code runs eagerly instead."""

    def __init__(self, message: str, reason: str = "", module: str = "", source: str = "") -> None:
        """`module` is the innermost one at fault, by its name in the model that was traced."""
        super().__init__(message)
        self.reason, self.module, self.source = reason or message.splitlines()[0], module, source


class OutOfStepError(AutoshardError):
    """The ranks have met in different `activities`, of which this lists one for each rank."""

    def __init__(self, message: str, activities: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.activities = activities


class NotPlannableError(AutoshardError):
    """No plan can be made from a trace. If it has symbolic sizes, a trace with fixed sizes may still have one."""


RUN_EAGERLY = "With join_batches=False, each rank computes on its own inputs and runs that part eagerly."


class AutoshardWarning(UserWarning):
    """Something works, but slower or differently than the user is likely to expect."""


def refuse(name: str, value: object, wanted: str) -> NoReturn:
    raise AutoshardError(f"{name} must be {wanted}, not {value!r}.")


def suggestion(word: object, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(str(word), list(known), 1)
    return f" Did you mean {close[0]!r}?" if close else ""


def show_bytes(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if abs(size) < 1024:
            return f"{size:.0f} B" if unit == "B" else f"{size:.2f} {unit}"
        size /= 1024
    return f"{size:.2f} TiB"


def at_users_line() -> str:
    """Such as " at train.py:12": the innermost caller that is not part of autoshard, of torch or of Python."""
    for frame, line in traceback.walk_stack(sys._getframe()):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package == "__main__" or package not in ("autoshard", "torch", *sys.stdlib_module_names):
            return f" at {frame.f_code.co_filename}:{line}"
    return ""


def show_names(names: Sequence[str], most: int = 8) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def show_skipped_pass(name: object, error: object) -> str:
    return f"The pass {name} failed and is skipped: {error}"


class MemoryBudgetError(AutoshardError):
    """The error for a budget that no plan fits. `smallest` is the least that can be met, and `memory` what fills it."""

    def __init__(self, budget: int, smallest: int, memory: dict[str, int], limits: list[str]) -> None:
        super().__init__(budget, smallest, memory, limits)
        self.budget, self.smallest, self.memory, self._limits = budget, smallest, memory, limits
        self.host_memory = 0  # what the leanest plan offloads
        self.remedies: list[tuple[dict[str, Any] | str, int]] = []  # changes to the options, each with its least peak
        self.leanest: Any = None  # that plan's decisions and holders, until the remedies have been worked out

    def _show_remedies(self) -> str:
        helpful = [(change, peak) for change, peak in self.remedies if peak < self.smallest]
        enough = [(change, peak) for change, peak in helpful if peak <= self.budget]
        shown = [
            f"{change if isinstance(change, str) else ', '.join(f'{k}={v!r}' for k, v in change.items())} "
            f"({show_bytes(peak)})"
            for change, peak in enough or helpful
        ]
        opening = "Each of these changes would fit" if enough else "These changes help, though none is enough alone"
        return f" {opening}, with its predicted memory: {'; '.join(shown)}." if shown else ""

    def __str__(self) -> str:
        kinds = sorted(self.memory.items(), key=lambda pair: -pair[1])
        return (
            f"The memory_budget of {show_bytes(self.budget)} cannot be met"
            + (f" together with {' and '.join(self._limits)}" if self._limits else "")
            + f". The smallest that can is {self.smallest} bytes ({show_bytes(self.smallest)}), filled by "
            + ", ".join(f"{kind} {show_bytes(size)}" for kind, size in kinds if size)
            + (f", with {show_bytes(self.host_memory)} offloaded" if self.host_memory else "")
            + ". Raise the budget, use more ranks, or pass fewer rows."
            + self._show_remedies()
        )
