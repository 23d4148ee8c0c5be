"""Chooses the parameters that stay gathered between microbatches, and those whose gradients are reduced only once."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from autoshard.graph.ir import Node
from autoshard.lower.backward import backward_for
from autoshard.lower.hoisting import hoist
from autoshard.lower.local import buffer_bytes, is_comm
from autoshard.lower.lowering import RankProgram
from autoshard.lower.split import PartitionedProgram, split
from autoshard.options import Options
from autoshard.plan.decisions import Decisions
from autoshard.planner.simulate.rank import single_stage_footprint

_IN_FLIGHT = 2  # of the largest tensors, for the collectives that remain


class HoistCandidate(NamedTuple):
    """A hoist candidate is one parameter's gather or reduction, which could run once a step and not per microbatch."""

    stage: int  # among the rank's
    parameter: int
    reduces: bool  # or else gathers
    bytes: int  # that it takes throughout the step
    traffic: int  # that it saves in each microbatch: the bytes of its collectives


class HoistedParams(NamedTuple):
    """Hoisted parameters are those of one stage that are gathered, or whose gradients are reduced, once a step."""

    gathered: tuple[int, ...] = ()
    reduced: tuple[int, ...] = ()


def hoist_candidates(programs: Sequence[RankProgram], options: Options) -> list[HoistCandidate]:
    """List the candidates by the traffic saved for each byte held. Equal ones are spread evenly over the layers."""
    candidates = []
    for stage, program in enumerate(programs):
        joint = program.analysis.joint
        number = {item.name: index for index, item in enumerate(joint.parameters)}
        constant = [number[item.name] for item in joint.parameters if item.update is None]
        hoisted = hoist(program, [] if options.reshard_after_forward else constant, number.values())
        epilogue = backward_for(split(hoisted, ()), [o.expected for o in joint.outputs], options.mesh).epilogue
        sizes, traffic = Counter[tuple[int, bool]](), Counter[tuple[int, bool]]()
        for value in hoisted.prologue.outputs:
            assert value.node is not None
            sizes[number[value.node.note.parameter], False] += value.nbytes
        for value, index in zip(epilogue.sums, epilogue.owners, strict=True):
            sizes[index, True] += value.nbytes
        for index in () if options.accumulation else epilogue.targets:  # whose shards' gradients wait until the end
            sizes[index, True] -= program.inputs[index].nbytes
        for reduces, graph in enumerate((hoisted.prologue, epilogue.graph)):
            for node in filter(is_comm, graph.nodes):  # a weight is gathered in both passes
                traffic[number[node.note.parameter], bool(reduces)] += _traffic(node) * (2 - reduces)
        candidates += [HoistCandidate(stage, *key, size, traffic[key]) for key, size in sizes.items()]

    def rank(candidate: HoistCandidate) -> tuple[object, ...]:
        gain = round(candidate.traffic / candidate.bytes, 1) if candidate.bytes > 0 else float("inf")
        return -gain, candidate.bytes, candidate.stage, candidate.parameter

    return sorted(candidates, key=rank)


def _traffic(node: Node) -> int:
    return buffer_bytes(node) * (2 if node.target.kind == "all_reduce" else 1)


def take(candidates: Sequence[HoistCandidate], room: float, stages: int) -> tuple[HoistedParams, ...]:
    """Take as many candidates as fit in `room` bytes, for each stage. Those that need no memory are always taken."""
    taken: list[HoistCandidate] = []
    for candidate in candidates:
        if candidate.bytes <= max(room, 0):
            taken.append(candidate)
            room -= max(candidate.bytes, 0)
    return tuple(
        HoistedParams(
            *(tuple(sorted(o.parameter for o in taken if (o.stage, o.reduces) == (stage, kind))) for kind in (0, 1))
        )
        for stage in range(stages)
    )


def hoist_within(
    candidates: Sequence[HoistCandidate], room: float, stages: int, excess: Callable[[tuple[HoistedParams, ...]], int]
) -> tuple[HoistedParams, ...]:
    """Take what fits in `room` bytes, and then less until `excess`, the bytes over the budget with it, is gone.

    A tensor that is given up may not have added to the peak, so each round gives up twice as much for each byte over.
    """
    room, factor, free = (
        min(room, sum(max(candidate.bytes, 0) for candidate in candidates)),
        1,
        take(candidates, 0, stages),
    )
    while (held := take(candidates, room, stages)) != free and (over := excess(held)) > 0:
        room, factor = room - factor * over, 2 * factor
    return held


def hoist_for_no_sync(
    parts: PartitionedProgram, decisions: Decisions, options: Options, target: int
) -> Decisions | None:
    """Return a plain call's decisions for use under `no_sync`, or None if nothing that is worth hoisting fits.

    A gradient that is only all-reduced waits in `.grad` anyway, and a DTensor's cannot wait anywhere else. Writes
    to pinned memory cannot be watched, so an offloaded weight never stays.
    """
    program, expected = parts.program, [output.expected for output in parts.program.analysis.joint.outputs]
    candidates = [
        candidate
        for candidate in hoist_candidates([program], options)
        if candidate.traffic
        and (candidate.reduces or program.names[candidate.parameter] not in decisions.offloaded.parameters)
        and not (
            candidate.reduces
            and (options.dtensor_params or candidate.bytes <= program.inputs[candidate.parameter].nbytes)
        )
    ]

    @functools.cache
    def counted(held: HoistedParams) -> tuple[int, int]:
        """The peak with room for the passes, and the part of it that is outside the graphs."""
        split_up = split(hoist(program, *held), decisions.recomputed)
        backward = backward_for(split_up, expected, options.mesh)
        footprint = single_stage_footprint(split_up.program, backward, decisions, options)
        peak = footprint.usage(split_up, backward).peak
        return peak + _IN_FLIGHT * max(candidate.bytes for candidate in candidates), footprint.beside_graphs

    (held,) = hoist_within(candidates, math.inf, 1, lambda held: counted(*held)[0] - target)
    if not any(held):
        return None
    return dataclasses.replace(
        decisions,
        gathered_once=list(held.gathered),
        reduced_once=list(held.reduced),
        memory_cap=target,
        fixed_bytes=counted(held)[1],
        accumulates=options.frees_gradients,
    )
