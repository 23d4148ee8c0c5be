"""Reads a solution of the ILP as decisions."""

from __future__ import annotations

from collections.abc import Sequence

from autoshard.graph.sizes import hinted_sizes
from autoshard.plan.decisions import Decisions
from autoshard.solve.space import SearchSpace


def decide(space: SearchSpace, choices: Sequence[int], blocks: bool) -> Decisions:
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
    )
