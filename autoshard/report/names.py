"""The names of modules and parameters, with those of repeated blocks folded into one."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Hashable, Mapping

from autoshard.plan.record import PlanRecord
from autoshard.report.words import show_numbers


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
    names += [cause.module for item in plan.collectives for cause in item.causes]
    paths = [name.split(".") for name in dict.fromkeys(names)]
    return list(dict.fromkeys(["", *(".".join(path[: end + 1]) for path in paths for end in range(len(path)))]))


def is_within(name: str, module: str) -> bool:
    return not module or name == module or name.startswith(f"{module}.")
