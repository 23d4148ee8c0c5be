"""Tracks whether a rank has saved its shards alone, until an error has told the user."""

from __future__ import annotations

from autoshard import unreported


class SaveRecord:
    """A save record says whether this rank has pickled one model's shards since that model's last call."""

    def __init__(self) -> None:
        self.has_pickled = False

    def fail_at_exit(self, message: str) -> None:
        """Make the process fail when it ends, unless `clear` is called first."""
        unreported.add(self, message)

    def clear(self) -> None:
        self.has_pickled = False
        unreported.discard(self)
