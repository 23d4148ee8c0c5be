"""Times, placements and the names of modules, as reports write them. Those of repeated blocks are folded into one."""

from __future__ import annotations

import itertools
import math
import os
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence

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


def pattern(name: str) -> str:
    """The name with a star for each index."""
    return ".".join("*" if part.isdecimal() else part for part in name.split("."))


def fold(kinds: Mapping[str, Hashable], universe: Collection[str]) -> dict[str, list[str]]:
    """Groups the names that differ only in their indices and are of one kind, under a label for each group.

    A label has stars if it stands for every such name in `universe`, and otherwise lists the indices.
    """
    sizes = Counter(map(pattern, universe))
    groups: dict[tuple[str, Hashable], list[str]] = {}
    for name, kind in kinds.items():
        groups.setdefault((pattern(name), kind), []).append(name)
    folded: dict[str, list[str]] = {}
    for (starred, _), names in groups.items():
        whole = len(names) == sizes[starred] > 1
        folded |= {starred: names} if whole else _labelled(names)
    return folded


def _labelled(names: list[str]) -> dict[str, list[str]]:
    columns = [list(dict.fromkeys(parts)) for parts in zip(*(name.split(".") for name in names), strict=True)]
    if math.prod(map(len, columns)) == len(names):
        return {".".join(parts[0] if len(parts) == 1 else _ranges(parts) for parts in columns): names}
    # Not every combination of the indices occurs, so one label would claim too much.
    first = next(position for position, parts in enumerate(columns) if len(parts) > 1)
    folded: dict[str, list[str]] = {}
    for index in columns[first]:
        folded |= _labelled([name for name in names if name.split(".")[first] == index])
    return folded


def _ranges(indices: list[str]) -> str:
    return "{" + show_numbers(map(int, indices)) + "}"


def modules_of(plan: PlanRecord) -> list[str]:
    """Every module that holds a parameter, computes or communicates, and those around them. The model itself is ""."""
    names = [alias.rpartition(".")[0] for name, item in plan.parameters.items() for alias in (name, *item.aliases)]
    names += [span.module for span in plan.spans]
    names += [cause.module for item in (*plan.collectives, *plan.other_collectives) for cause in item.causes]
    paths = [name.split(".") for name in dict.fromkeys(names)]
    return list(dict.fromkeys(["", *(".".join(path[: end + 1]) for path in paths for end in range(len(path)))]))


def is_within(name: str, module: str) -> bool:
    return not module or name == module or name.startswith(f"{module}.")
