"""Times, names and placements as reports write them."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence

from autoshard._torch.placements import is_strided
from autoshard.graph.layout import Layout, Shard
from autoshard.graph.placements import to_torch
from autoshard.graph.sizes import Shape
from autoshard.plan.record import PlanRecord


def show_time(seconds: float) -> str:
    for unit, size in (("s", 1.0), ("ms", 1e-3), ("us", 1e-6)):
        if abs(seconds) >= size or (unit == "us" and seconds):
            amount = seconds / size
            return f"{amount:.{2 if abs(amount) < 10 else 1}f} {unit}"
    return "0"


def show_change(new: float, old: float) -> str:
    return f"{round(new / old - 1, 3) + 0.0:+.1%}" if old else ""


def show_shape(shape: Shape) -> str:
    return "x".join(map(str, shape)) or "scalar"


def show_mesh(plan: PlanRecord) -> str:
    return " x ".join(f"{name}={size}" for name, size in zip(plan.axis_names, plan.mesh_shape, strict=True))


def show_source(source: str) -> str:
    """The file without all but its last folder, and the line."""
    return os.sep.join(source.split(os.sep)[-2:])


def show_placements(shape: Shape, layout: Layout, mesh: Shape) -> list[str]:
    return [
        f"Shard({ours.dim}){' strided' if is_strided(torchs) else ''}" if isinstance(ours, Shard) else "Replicate"
        for ours, torchs in zip(layout, to_torch(shape, layout, mesh), strict=True)
    ]


def show_layout(shape: Shape, layout: Layout, mesh: Shape) -> str:
    return f"({', '.join(show_placements(shape, layout, mesh))})"


def show_share(part: float, whole: float) -> str:
    share = part / whole if whole else 0.0
    return "under 1%" if 0 < share < 0.01 else f"{share:.0%}"


def plural(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def some(items: Iterable[str], most: int) -> str:
    """A list that names at most that many, and counts the rest."""
    distinct: Sequence[str] = list(dict.fromkeys(items))
    return ", ".join(distinct[:most]) + (f" and {len(distinct) - most} more" if len(distinct) > most else "")


def clip(text: str, width: int) -> str:
    """Shortened in the middle, since both ends of a name matter."""
    return text if len(text) <= width else f"{text[: width // 3]}...{text[width // 3 + 3 - width :]}"


def printable(text: str) -> str:
    """With line breaks and terminal escape codes spelt out."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
