"""A strategy says which factor of an op each mesh axis takes, and so how every tensor lies."""

from __future__ import annotations

from typing import NamedTuple

from autoshard.graph.layout import Layout

Pick = tuple[int, int] | None  # (index of a factor, block), or None to repeat the work along the axis


class Strategy(NamedTuple):
    """A strategy is one way to run an op on a mesh: each axis's factor, and the layouts that follow."""

    picks: tuple[Pick, ...]
    operands: tuple[Layout, ...]
    results: tuple[Layout, ...]

    @property
    def split_axes(self) -> list[int]:
        """The axes along which ranks do different parts of the work."""
        return [axis for axis, pick in enumerate(self.picks) if pick is not None and pick[1]]
