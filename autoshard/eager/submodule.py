"""The engines of submodules that are compiled among eager code.

A collective engine plans a submodule as it would a whole model: on the real shards, with its own gathers, reductions
and expert parallelism. All ranks must run its programs together. A local engine compiles a submodule for whole weights,
which the exchange gathers piece by piece. It needs no rank that has other inputs.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import Replicate

from autoshard._torch.stand_ins import fetch_all
from autoshard.capture.state import Slot, find_slots
from autoshard.comm.mesh import MeshContext
from autoshard.errors import MemoryBudgetError
from autoshard.graph.layout import Layout
from autoshard.params.weights import ModelWeights
from autoshard.plan.decisions import Offloaded
from autoshard.planner.option_checker import OptionChecker
from autoshard.planner.planner import Planner
from autoshard.progress import Progress
from autoshard.report.plan import Plan
from autoshard.runtime.engine import Engine
from autoshard.runtime.execute.grad_accumulator import GradAccumulator
from autoshard.runtime.program import ProgramCache
from autoshard.runtime.relayout import LayoutChooser

_NO_LIMIT = 2**60


class _SubmoduleWeights(ModelWeights):
    """Tensors that belong to the whole model's `ModelWeights`, under the names that they have in a submodule."""

    def _check_sharing(self) -> list[tuple[Tensor, str]]:
        return []

    @property
    def is_taken_over(self) -> bool:
        return True


class _Shards(_SubmoduleWeights):
    """A submodule's real parameters, which stay available while lazy weights are in their places."""

    def __init__(
        self, module: nn.Module, slots: list[Slot], whole: ModelWeights, current: Callable[[], list[Tensor]]
    ) -> None:
        """`current` gives all of the model's parameters."""
        super().__init__(module, slots, whole.comm, None, whole.dtensors)
        position = {id(slot.tensor): index for index, slot in enumerate(whole.parameters)}
        self.positions = [position[id(slot.tensor)] for slot in self.parameters]
        self._whole, self._all_parameters = whole, current
        self.outer = {slot.name: whole.parameters[i] for slot, i in zip(self.parameters, self.positions, strict=True)}
        for slot in self.parameters:
            slot.shape = self.outer[slot.name].shape
        self.follow()

    def follow(self) -> None:
        """Take the layouts that the parameters have now."""
        self.placed = self.layouts = {name: self._whole.layout(slot) for name, slot in self.outer.items()}
        self.shard_shapes = [self._whole.shard_shapes[index] for index in self.positions]
        self._followed, outer = self._whole.placed, self._whole.offloaded
        inner = [tuple(sorted(name for name, slot in self.outer.items() if slot.name in names)) for names in outer[:2]]  # type: ignore[operator]
        self.offloaded = Offloaded(*inner)  # type: ignore[arg-type]

    def fraction(self, overall: float | None) -> float | None:
        """The share of its parameters that a rank may store, if it may store that share of the whole model's."""
        if overall is None:
            return None
        whole, own = self._whole, set(self.positions)
        sizes = [math.prod(slot.shape) * slot.tensor.itemsize for slot in whole.parameters]
        stored = [
            math.prod(shape) * s.tensor.itemsize for shape, s in zip(whole.shard_shapes, whole.parameters, strict=True)
        ]
        inside = sum(stored[index] for index in own)
        return max(overall * sum(sizes) - (sum(stored) - inside), inside) / max(sum(sizes[index] for index in own), 1)

    @property
    def is_current(self) -> bool:
        return self._followed is self._whole.placed

    def current_parameters(self) -> list[Tensor]:
        return list(map(self._all_parameters().__getitem__, self.positions))


class _Borrowed(_SubmoduleWeights):
    """The lazy weights that are in a submodule's places during a call."""

    def current_parameters(self) -> list[Tensor]:
        return [slot.tensor for slot in self.parameters]


class PartLayouts:
    """Solves a submodule's plans within its share of the memory, around the layouts that the parameters have.

    A plan that cannot keep to that share takes the least that it can. Its caller decides whether that is too much.
    """

    def __init__(self) -> None:
        self.budget = _NO_LIMIT

    def have_moved(self) -> bool:
        return False

    def is_solved(self, plan: Plan) -> bool:
        return False  # which keeps it from warning of a budget that the user did not give

    def apply(self, plan: Plan) -> bool:
        return False

    def solve(self, planner: Planner, progress: Progress) -> Plan:
        try:
            return self.solve_in_place(planner, progress)
        except MemoryBudgetError as error:
            return self._solve(planner, progress, error.smallest)

    def solve_in_place(self, planner: Planner, progress: Progress) -> Plan:
        return self._solve(planner, progress, self.budget)

    def _solve(self, planner: Planner, progress: Progress, budget: int) -> Plan:
        planner.options = dataclasses.replace(planner.options, memory_budget=budget)
        return planner.solve(progress)


class ShardLayouts(PartLayouts):
    """The layout policy of a collective engine. Its first training plan may lay out the `free` parameters anew."""

    def __init__(
        self, weights: _Shards, model: LayoutChooser, constraints: Mapping[str, Layout], fraction: float | None
    ) -> None:
        super().__init__()
        self._weights, self._model, self._constraints = weights, model, constraints
        self._fraction = fraction
        self.free: set[str] = set()  # by their names in the whole model

    def have_moved(self) -> bool:
        before = self._weights.layouts, self._weights.offloaded
        if not self._weights.is_current:
            self._weights.follow()
        return (self._weights.layouts, self._weights.offloaded) != before

    def _solve(self, planner: Planner, progress: Progress, budget: int) -> Plan:
        weights, options = self._weights, dataclasses.replace(planner.options, memory_budget=budget)
        pinned = {name: weights.layout(slot) for name, slot in zip(weights.outer, weights.parameters, strict=True)}
        fraction = weights.fraction(self._fraction)
        options = dataclasses.replace(options, constraints={}, param_fraction=fraction, offloaded=weights.offloaded)
        if not self.free:
            planner.options = options
            return planner.solve(progress, pinned)
        pinned = {name: layout for name, layout in pinned.items() if weights.outer[name].name not in self.free}
        planner.options = dataclasses.replace(options, constraints={**self._constraints, **pinned})
        return planner.solve(progress)

    def apply(self, plan: Plan) -> bool:
        weights, self.free = self._weights, set()
        if plan.layouts == weights.layouts:
            return False
        self._model.move_some({weights.outer[name].name: layout for name, layout in plan.layouts.items()})
        weights.follow()
        return True


class SubmoduleEngines:
    """Makes the engines of one model's submodules. Those that trace to the same graph share their plans and code."""

    def __init__(self, engine: Engine, sharing: MeshContext, head_width: int) -> None:
        """`sharing` has the ranks that get the same inputs as this one."""
        self._engine, self._sharing, self._head_width = engine, sharing, head_width
        self._local_tools = dataclasses.replace(engine.tools, comm=sharing, fetch=fetch_all)
        self._local_caches: list[ProgramCache] = []
        self._collective_caches: dict[tuple[Layout, ...], list[ProgramCache]] = {}

    def collective(self, module: nn.Module, is_block: bool, current: Callable[[], list[Tensor]]) -> Engine:
        """The real parameters must be in their places. Blocks share their steps, so no_sync holds nothing."""
        outer, policy = self._engine, self._engine.options.mixed_precision
        ignored = tuple(inner for inner in module.modules() if inner in outer.options.ignored_modules)
        slots = find_slots(module, ignored)
        weights = _Shards(module, slots, outer.weights, current)
        given = outer.options.constraints
        constraints = {name: given[slot.name] for name, slot in weights.outer.items() if slot.name in given}
        changes = {
            "constraints": None,
            "ignored_modules": ignored,
            "microbatches": 1,
            "mixed_precision": policy and dataclasses.replace(policy, output_dtype=None, cast_forward_inputs=False),
        }
        check = outer.check_options.for_submodule(
            slots, changes, is_part=True, only_activations=True, head_width=self._head_width
        )
        assert isinstance(outer.layouts, LayoutChooser) and weights.layouts is not None
        layouts = ShardLayouts(weights, outer.layouts, constraints, outer.options.param_fraction)
        relatives = self._collective_caches.setdefault(tuple(weights.layouts.values()), []) if is_block else None
        owner = None if is_block else tuple(weights.positions)
        outer.accumulator.positions[owner] = weights.positions
        return Engine(weights, check, outer.tools, layouts, outer.accumulator, False, owner, relatives)

    def local(self, module: nn.Module, is_block: bool, mixed_precision: Any = None) -> Engine:
        """Whole weights must be in their places. Lazy ones are cast already, and need no `mixed_precision`."""
        comm, outer, slots = self._sharing, self._engine.options, find_slots(module)
        given = {
            "join_batches": False,
            "batch_axes": (),
            "constraints": {"*": (Replicate(),) * len(comm.shape)},
            "memory_budget": _NO_LIMIT,
            "optimizer": "sgd",
            "offload": False,
            "mixed_precision": mixed_precision,
            "accumulation": not is_block,  # so that each block's gradients are handed over as they are finished
            "loss_only": outer.loss_only,
            "cost_model": outer.cost_model,
            "passes": (*outer.passes, *outer.user_passes),
            "time_limit": outer.time_limit,
            "fold": outer.fold,
            "cache": outer.cache.path if outer.cache else False,
        }
        fields: dict[str, Any] = {
            "gloo": outer.gloo,
            "is_part": module is not self._engine.weights.model,
            "head_width": self._head_width,
        }
        backend = "eager" if is_block or not outer.budget_given else self._engine.tools.backend
        check = OptionChecker(given, comm.shape, comm.axis_names, slots, backend, **fields)
        accumulator, relatives = GradAccumulator(comm, False, 0), self._local_caches if is_block else None
        weights = _Borrowed(module, slots, comm)
        return Engine(weights, check, self._local_tools, PartLayouts(), accumulator, False, None, relatives)


def set_budget(engine: Engine, budget: int) -> None:
    """All ranks that share the engine call this together."""
    assert isinstance(engine.layouts, PartLayouts)
    if engine.layouts.budget != budget:
        engine.layouts.budget = budget
        for program in engine.cache.programs:
            if program.signature.grad == torch.is_grad_enabled():
                program.ranges.set_budget(budget)


def as_in_eager_mode(orders: Sequence[tuple[int, ...]], outputs: Sequence[Tensor]) -> list[Tensor]:
    """The code around the module may take views that count on how an output lies in memory."""
    tensors = []
    for order, tensor in zip(orders, outputs, strict=True):
        if not order:
            tensor = tensor.contiguous()
        elif not tensor.permute(order).is_contiguous():
            tensor = tensor.permute(order).contiguous().permute([order.index(dim) for dim in range(len(order))])
        tensors.append(tensor)
    return tensors
