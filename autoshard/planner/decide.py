"""Translates between the ILP and plans: a solution into decisions, and the memory at its peak into a constraint."""

from __future__ import annotations

from collections.abc import Sequence

from autoshard.graph.ir import Node, Value
from autoshard.graph.joint import Input
from autoshard.graph.layout import local_numel
from autoshard.graph.sizes import concrete, hinted_sizes
from autoshard.plan.decisions import Decisions
from autoshard.planner.fit.stage import StageFitter
from autoshard.solve.formulation import MemoryCut
from autoshard.solve.space import LayoutByChoice, SearchSpace


def decide(space: SearchSpace, choices: Sequence[int], blocks: bool, offloaded_bytes: int = 0) -> Decisions:
    """What is recomputed, and what the passes may spend, is left for `fit`."""
    analysis, options = space.analysis, space.options
    joint = analysis.joint
    position = {node: index for index, node in enumerate(joint.nodes)}
    picks = []
    for node in joint.nodes:
        table = space.strategies_of.get(node)
        picks.append(() if table is None else table.strategies[choices[table.variable]].picks)
    shared = []
    for value, layouts in space.shared_layouts.items():
        if value.node is None:
            shared.append((-1, analysis.number[value], layouts.at(choices)))
        else:
            shared.append((position[value.node], value.node.results.index(value), layouts.at(choices)))
    return Decisions(
        fingerprint=analysis.fingerprint,
        picks=picks,
        storage=[space.stored[item].storage.at(choices) for item in joint.parameters],
        used_as=[space.stored[item].use.at(choices) for item in joint.parameters],
        shared_layouts=shared,
        passes=options.passes,
        gloo=options.gloo,
        device_type=options.cost_model.device_type,
        sizes=hinted_sizes(),
        fused=options.fused,
        blocks=blocks,
        accumulates=options.frees_gradients,
        microbatches=options.microbatches or 1,
        offloaded=options.offloaded,
        offloaded_bytes=offloaded_bytes,
    )


def peak_as_cut(space: SearchSpace, choices: Sequence[int], fitter: StageFitter) -> MemoryCut:
    """The peak of the leanest choice, in terms of the ILP's variables, so that the ILP can get under it."""
    usage, footprint = fitter.leanest.usage, fitter.footprint
    known = {item.name: item for item in space.analysis.joint.parameters}
    held = sum(size for kind, size in footprint.fixed.items() if kind != "buffers and inputs")
    stages = space.options.pipeline_ranks
    terms, constant = [], usage.peak - held
    if usage.optimizer == usage.peak:
        trained = sum(value.nbytes for value in footprint.trained)
        copies: float = 0 if footprint.fixed["gradients"] else 1
        copies += 0 if footprint.is_streamed else footprint.optimizer_scratch / max(trained, 1)
        for name, item in known.items():
            if space.analysis.trains(item) and name not in space.options.offloaded.parameters:
                terms.append((space.stored[item].storage, item.value.shape, copies * item.dtype.itemsize / stages))
        return MemoryCut(tuple(terms), constant - copies * trained)
    for value, maker, _ in usage.at_peak()[0]:
        for layouts, whole in _possible_origins(maker, space, known) if maker else ():
            if local_numel(whole.shape, layouts.at(choices), space.mesh) == concrete(value.numel):
                terms.append((layouts, whole.shape, value.dtype.itemsize))
                constant -= value.nbytes
                break
    return MemoryCut(tuple(terms), constant)


def _possible_origins(maker: Node, space: SearchSpace, known: dict[str, Input]) -> list[tuple[LayoutByChoice, Value]]:
    """The captured values of which a local op's result may be a shard, each with its layouts, the likeliest first."""
    whole, moved, found = maker.note.node, maker.note.moves, []
    if moved is not None:
        if maker.note.last:
            found.append((space.stored[known[maker.note.parameter]].storage, moved))
        found += [(table[moved], moved) for table in (space.shared_layouts, space.layouts_of) if moved in table]
    if whole is not None and (strategies := space.strategies_of.get(whole)):
        pairs = zip((*strategies.results, *strategies.operands), (*whole.results, *whole.operands), strict=True)
        found += [(layouts, value) for layouts, value in pairs if moved in (None, value)]
    return found
