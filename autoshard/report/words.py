"""Times, names and placements as reports write them."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable, Sequence

from autoshard._torch.tensors import is_strided
from autoshard.graph.layout import Layout, Shard
from autoshard.graph.placements import to_torch
from autoshard.graph.sizes import Shape
from autoshard.plan.record import ParameterPlan, PlanRecord

_ROUNDING = 1e-12  # seconds that a difference of equal sums may be left with


def show_time(seconds: float) -> str:
    for unit, size in (("s", 1.0), ("ms", 1e-3), ("us", 1e-6)):
        if abs(seconds) >= size or (unit == "us" and abs(seconds) > _ROUNDING):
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


def show_numbers(numbers: Iterable[int]) -> str:
    """Such as "0-2,5"."""
    runs = [[n for _, n in run] for _, run in itertools.groupby(enumerate(sorted(numbers)), lambda p: p[1] - p[0])]
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def show_rank(plan: PlanRecord) -> str:
    """The place along the pipeline's axis that the plan's spans and collectives describe, such as "pp=0"."""
    return f"{plan.pipeline_axis}={plan.shown_rank}"


def show_placements(plan: PlanRecord, item: ParameterPlan, layout: Layout | None = None) -> list[str]:
    """As stored, or in that layout. The pipeline's axis has the places that hold the parameter."""
    if layout is None:
        layout = item.layout
    words = []
    for axis, ours, torchs in zip(plan.axis_names, layout, to_torch(item.shape, layout, plan.mesh_shape), strict=True):
        if axis == plan.pipeline_axis:
            words.append(f"on {show_numbers(item.holders or [0])}")
        elif isinstance(ours, Shard):
            words.append(f"Shard({ours.dim}){' strided' if is_strided(torchs) else ''}")
        else:
            words.append("Replicate")
    return words


def show_layout(plan: PlanRecord, item: ParameterPlan, layout: Layout | None = None) -> str:
    return f"({', '.join(show_placements(plan, item, layout))})"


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
