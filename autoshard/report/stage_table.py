"""The table of a pipeline's stages, folded by rank where it has to be short."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from autoshard.errors import show_bytes
from autoshard.plan.record import PlanRecord, StagePlan
from autoshard.report.sheet import Section, Table
from autoshard.report.words import clip, show_numbers, show_time

_NAME_WIDTH = 32
_MOST_RUNS = 2  # of consecutive stages, that a row names
_BLOCKS = 3  # the column
_Rank = list[StagePlan]


def stage_table(plan: PlanRecord, most: int | None = None, ranks: Collection[int] | None = None) -> Section:
    """In at most that many rows: one for each stage, or else for each rank or run of alike ranks."""
    stages = {number: stage for number, stage in enumerate(plan.stages) if ranks is None or stage.rank in ranks}
    if not stages:
        return []
    columns = ["modules", "blocks", "forward", "backward", "weights", "rank's peak"]
    if most is None or len(stages) <= most:
        rows = [_row({number: stage}, [[stage]]) for number, stage in stages.items()]
        footer = "Times are predicted for one microbatch"
    else:
        by_rank: dict[int, _Rank] = {}
        for stage in stages.values():
            by_rank.setdefault(stage.rank, []).append(stage)
        rows = [_row(stages, group) for group in _alike(list(by_rank.values()), most)]
        footer = "Times are predicted for one microbatch, and a row has one rank's sums; plan.stages has each stage"
    header, align = ["Stages", plan.pipeline_axis, *columns], "<<<>>>>>"
    if not any(stage.blocks for stage in plan.stages):  # no blocks are compiled as such
        header, *rows = [[*row[:_BLOCKS], *row[_BLOCKS + 1 :]] for row in (header, *rows)]
        align = align[:-1]
    return Table(header, align, rows, footer)


def show_modules(first: str, last: str) -> str:
    """Such as "embed to layers.3" or "layers.{4-7}"."""
    if first == last:
        return clip(first, _NAME_WIDTH) or "no weights"
    (outer, _, low), (other, _, high) = first.rpartition("."), last.rpartition(".")
    if outer and outer == other and low.isdecimal() and high.isdecimal():
        return f"{clip(outer, _NAME_WIDTH)}.{{{low}-{high}}}"
    return f"{clip(first, _NAME_WIDTH) or 'the start'} to {clip(last, _NAME_WIDTH) or 'the end'}"


def _row(stages: dict[int, StagePlan], group: Sequence[_Rank]) -> list[str]:
    """For the stages in this group, which has a list of them for each of its ranks."""
    places = [rank[0].rank for rank in group]
    runs: list[list[int]] = []
    for number in (number for number, stage in stages.items() if stage.rank in places):
        if runs and runs[-1][-1] == number - 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    numbers = [show_numbers(run) for run in runs]
    modules = [show_modules(stages[run[0]].first, stages[run[-1]].last) for run in runs]
    if len(runs) > _MOST_RUNS:
        numbers, modules = [*numbers[:2], "...", numbers[-1]], [modules[0], "...", modules[-1]]
    if len(runs) == _MOST_RUNS + 1:
        numbers.remove("...")
    return [",".join(numbers), show_numbers(places), ", ".join(modules), *_cells(group)]


def _cells(group: Sequence[_Rank]) -> list[str]:
    """Each rank's sums over these stages, as a range where the ranks differ."""
    return [
        _range((sum(stage.blocks for stage in rank) for rank in group), str),
        _range((sum(stage.compute[0] for stage in rank) for rank in group), show_time),
        _range((sum(sum(stage.compute[1:]) for stage in rank) for rank in group), show_time),
        _range((sum(stage.parameter_bytes for stage in rank) for rank in group), show_bytes),
        _range((rank[0].peak_memory for rank in group), show_bytes),
    ]


def _range(values: Iterable[float], show: Callable[[Any], str]) -> str:
    ordered = sorted(values)
    low, high = show(ordered[0]), show(ordered[-1])
    if low == high:
        return low
    if low.partition(" ")[2] == high.partition(" ")[2]:  # one unit serves both
        low = low.partition(" ")[0]
    return f"{low}-{high}"


def _alike(ranks: Sequence[_Rank], most: int) -> list[list[_Rank]]:
    """Neighbours that read the same share a row. So do those that differ least, until the rows are few enough."""
    groups: list[list[_Rank]] = []
    for rank in ranks:
        if groups and _cells(groups[-1]) == _cells([rank]):
            groups[-1].append(rank)
        else:
            groups.append([rank])
    while len(groups) > max(most, 1):
        at = min(range(len(groups) - 1), key=lambda at: _spread(groups[at] + groups[at + 1]))
        groups[at : at + 2] = [groups[at] + groups[at + 1]]
    return groups


def _spread(group: Sequence[_Rank]) -> float:
    """How much the ranks differ in time and in memory, as shares of the most."""
    times = [sum(sum(stage.compute) for stage in rank) for rank in group]
    peaks = [float(rank[0].peak_memory) for rank in group]
    return sum((max(values) - min(values)) / (max(values) or 1) for values in (times, peaks))
