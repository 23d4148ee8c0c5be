"""Ranks the mesh shapes for a number of devices, at one global batch."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from autoshard.api import make_plan
from autoshard.capture.structure import flatten, unflatten
from autoshard.costs import CostModel, for_planning
from autoshard.errors import AutoshardError, MemoryBudgetError, refuse, show_bytes
from autoshard.graph.sizes import Shape
from autoshard.limits import check_ranks
from autoshard.report.plan import Plan
from autoshard.report.sheet import Report, Sheet, Table
from autoshard.report.strategy import strategy
from autoshard.report.words import clip, show_change, show_shape, show_time


class Candidate(NamedTuple):
    """One mesh shape, with its plan or the reason why it has none."""

    mesh_shape: Shape
    rows: int  # per rank
    batch_axes: tuple[str, ...]
    plan: Plan | None
    refusal: AutoshardError | None  # why there is no plan


@dataclass(frozen=True, repr=False)
class MeshRanking(Report):
    """What `search_meshes` returns. Print it for a table."""

    global_batch: int
    candidates: list[Candidate]  # the fastest first, and those without a plan last

    @property
    def best(self) -> Plan:
        """The fastest plan. If no shape has one, this raises the refusal of the shape that came closest."""
        first = self.candidates[0]
        if first.plan is None:
            raise first.refusal  # type: ignore[misc]
        return first.plan

    def __rich__(self) -> Sheet:
        rows = []
        for shape, count, axes, plan, refusal in self.candidates:
            if plan is not None:
                change = "" if plan is self.best else show_change(plan.step_time, self.best.step_time)
                outcome = [show_time(plan.step_time), change, show_bytes(plan.peak_memory), "; ".join(strategy(plan))]
            elif isinstance(refusal, MemoryBudgetError):
                outcome = ["", "", show_bytes(refusal.smallest), f"does not fit in {show_bytes(refusal.budget)}"]
            else:
                outcome = ["", "", "", str(refusal)]
            rows.append([show_shape(shape), str(count), "+".join(axes), *outcome[:3], clip(outcome[3], 120)])
        header = ["Mesh", "rows per rank", "batch axes", "predicted step", "change", "peak memory", "strategy"]
        return Sheet(f"Mesh shapes at a global batch of {self.global_batch}", [Table(header, "<><>>><", rows)])


def search_meshes(
    model: nn.Module,
    devices: int,
    example_inputs: Sequence[Any] | Tensor | None = None,
    example_kwargs: Mapping[str, Any] | None = None,
    *,
    node_size: int | None = None,
    global_batch: int | None = None,
    **options: Any,
) -> MeshRanking:
    """Plan for a flat mesh, and for each (dp, tp) mesh whose tp axis lies within a node. Print the result.

    The examples are one rank's on the flat mesh, unless `global_batch` gives the rows of all ranks together. Rows
    differ on every rank where that many can be shared out, and otherwise along dp only. `node_size` defaults to the
    cost model's, and the other options are `make_plan`'s.
    """
    for name, count in (("devices", devices), ("node_size", node_size), ("global_batch", global_batch)):
        if not (type(count) is int and count > 0) and (count is not None or name == "devices"):
            refuse(name, count, "a positive integer")
    check_ranks(devices)
    for name in ("batch_axes", "constraints"):
        if options.get(name) is not None:
            raise AutoshardError(f"{name} refers to one mesh, so search_meshes cannot take it. Use make_plan.")
    if global_batch is not None and options.get("input_placements"):
        raise AutoshardError(
            "global_batch resizes dimension 0 of the examples, and cannot follow input_placements. Leave it out, and "
            "pass one rank's examples."
        )
    costs = options.get("cost_model") or for_planning()
    if not isinstance(costs, CostModel):
        refuse("cost_model", costs, 'a CostModel, such as CostModel.preset("h100")')
    costs = options["cost_model"] = copy.deepcopy(costs)
    costs.node_size = node_size or costs.node_size
    tensors: list[Tensor] = []
    structure = flatten((example_inputs, example_kwargs), tensors)
    given = next((len(tensor) for tensor in tensors if tensor.ndim), 0)
    if not given:
        raise AutoshardError("search_meshes needs example_inputs or example_kwargs with rows on dimension 0.")
    total = global_batch or given * devices
    candidates: list[Candidate] = []
    for shape in _shapes(devices, costs.node_size):
        axes, holders = (("dp",), shape[0]) if total % devices else (("dp", "tp")[: len(shape)], devices)
        if not total % holders:
            rows = total // holders
            args, kwargs = unflatten(structure, [_with_rows(tensor, given, rows) for tensor in tensors])
            try:
                plan = make_plan(model, shape, args, kwargs, **options | {"batch_axes": axes})
                candidates.append(Candidate(shape, rows, axes, plan, None))
            except AutoshardError as error:
                if not candidates and not isinstance(error, MemoryBudgetError):
                    raise  # the model or the options are at fault, not the shape
                candidates.append(Candidate(shape, rows, axes, None, error))
    if not candidates:
        raise AutoshardError(
            f"A global batch of {total} cannot be shared out over {devices} devices in nodes of {costs.node_size}. "
            f"Use a multiple of {_shapes(devices, costs.node_size)[-1][0]}."
        )
    return MeshRanking(total, sorted(candidates, key=_rank))


def _shapes(devices: int, node_size: int) -> list[Shape]:
    inside = [size for size in range(2, min(devices, node_size) + 1) if not devices % size]
    aligned = [size for size in inside if devices <= node_size or not node_size % size]
    return [(devices,), *((devices // size, size) for size in aligned)]


def _with_rows(tensor: Tensor, given: int, rows: int) -> Tensor:
    if tensor.shape[:1] != (given,) or rows == given:
        return tensor
    return torch.empty(rows, *tensor.shape[1:], dtype=tensor.dtype, device="meta", requires_grad=tensor.requires_grad)


def _rank(candidate: Candidate) -> tuple[bool, float]:
    if candidate.plan is not None:
        return False, candidate.plan.step_time
    return True, getattr(candidate.refusal, "smallest", float("inf"))
