"""Tells the ILP what a trial that went over the budget held at its peak."""

from __future__ import annotations

from autoshard.graph.layout import local_numel
from autoshard.planner.trial import Trial
from autoshard.solve.formulation import MemoryCut


def peak_as_cut(trial: Trial) -> MemoryCut:
    """The peak of the leanest choice, in terms of the ILP's variables, so that the ILP can get under it."""
    space, usage, footprint = trial.space, trial.leanest[1], trial.footprint
    known = {item.name: item for item in trial.analysis.joint.parameters}
    held = sum(size for kind, size in footprint.fixed.items() if kind != "buffers and inputs")
    terms, constant = [], usage.peak - held
    if usage.optimizer == usage.peak:
        copies = 1 - trial.options.accumulation + footprint.optimizer_scratch / sum(v.nbytes for v in footprint.trained)
        for item in filter(trial.analysis.trains, known.values()):
            terms.append((space.stored[item].storage, item.value.shape, copies * item.dtype.itemsize))
        return MemoryCut(tuple(terms), constant - copies * sum(value.nbytes for value in footprint.trained))
    for value, node, _ in usage.alive_at_peak():
        whole, moved = (node.note.node, node.note.moves) if node else (None, None)
        layouts_of = []
        if node and node.note.last:
            layouts_of += [(space.stored[known[node.note.parameter]].storage, moved)]
        layouts_of += [
            (track, moved) for track in (space.shared_layouts.get(moved), space.layouts_of.get(moved)) if track
        ]  # type: ignore[arg-type]
        if table := space.strategies_of.get(whole):  # type: ignore[arg-type]
            pairs = zip((*table.results, *table.operands), (*whole.results, *whole.operands), strict=True)  # type: ignore[union-attr]
            layouts_of += [pair for pair in pairs if moved in (None, pair[1])]
        for track, like in layouts_of:
            if local_numel(like.shape, track.at(trial.choices), space.mesh) == value.numel:  # type: ignore[union-attr]
                terms.append((track, like.shape, value.dtype.itemsize))  # type: ignore[union-attr]
                constant -= value.nbytes
                break
    return MemoryCut(tuple(terms), constant)
