"""A model's parameters and buffers on a mesh."""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from autoshard._torch.overrides import whole_tensors
from autoshard._torch.tensors import become, inherit
from autoshard.capture.state import Slot
from autoshard.comm.checksums import Checksums
from autoshard.comm.mesh import MeshContext
from autoshard.errors import AutoshardError
from autoshard.graph.layout import Layout, chunked, local_numel, local_shape, replicated, sharding_axes
from autoshard.graph.placements import is_plain
from autoshard.graph.sizes import Shape
from autoshard.kernels.transfers import pinned
from autoshard.params import aliasing
from autoshard.params import ops as ops
from autoshard.params.export import DTENSOR_SPECS, from_any, from_shard, to_shard, to_whole
from autoshard.params.lone_saves import SaveRecord
from autoshard.params.meta_init import InitFn, materialize
from autoshard.params.module_guards import ModuleGuards
from autoshard.params.optimizer_state import Entry, find_optimizers, find_state, hand_over
from autoshard.params.quantised import packed_slots
from autoshard.params.shard_spec import ShardSpec
from autoshard.params.sharded_tensor import ShardedTensor, make_sharded, spec_of
from autoshard.params.step_count import StepCount
from autoshard.plan.decisions import Offloaded
from autoshard.progress import Progress

_MOST_SEARCHES = 3  # each goes through all objects, and stand-ins may come on every call


class ModelWeights:
    """A model's parameters and buffers, which this gives their layouts on a mesh."""

    def __init__(
        self,
        model: nn.Module,
        slots: list[Slot],
        comm: MeshContext,
        init_fn: InitFn | None = None,
        dtensors: bool = False,
    ) -> None:
        self.model, self.comm, self.dtensors = model, comm, dtensors
        self.slots = slots
        self.parameters = [slot for slot in self.slots if slot.kind == "parameter"]
        self.layouts: Mapping[str, Layout] | None = None  # by each parameter's first name, once there is a plan
        self.shard_shapes: list[Shape] = []
        self.specs: dict[Slot, ShardSpec] = {}  # of the parameters, once the model has been taken over
        self.replacements: dict[Tensor, Tensor] = {}  # a plain parameter cannot turn into a DTensor, so one replaces it
        self.guards = ModuleGuards(comm.size == 1, dtensors)
        self.as_cut: Checksums | None = None  # of the parameters, from when they were sharded until they are compared
        self.has_shards = False
        self.offloaded = Offloaded()
        self.unloaded: set[str] = set()  # the quantised weights that were on meta, and have no values yet
        self.steps = StepCount()
        self.saves = SaveRecord()
        self.finish_gradients: Callable[[], None] = lambda: None  # runs the reductions that no_sync has put off
        self.is_unsharded = False  # inside `unsharded()`, and while a framework saves
        self._init_fn = init_fn
        self._holders = [slot.places[0][0] for slot in self.parameters]
        self._keys = [slot.places[0][1] for slot in self.parameters]
        self._known = [slot.tensor for slot in self.parameters]
        self._searches = 0  # for an FSDP
        self._wrappers: list[tuple[str, list[Slot], Collection[int] | None]] = []
        self.aliases = self._check_sharing()
        self.placed: Mapping[str, Layout] | None = None  # the present layouts, once the model has been taken over

    def _check_sharing(self) -> list[tuple[Tensor, str]]:
        aliasing.check_unclaimed(self.parameters)
        return aliasing.check_separate(self.slots)

    def layout(self, slot: Slot) -> Layout:
        return (self.placed or {}).get(slot.name) or replicated(self.comm.shape)

    @property
    def is_taken_over(self) -> bool:
        return self.placed is not None

    def note_loaded(self, names: Collection[str] | None = None) -> None:
        """For those parameters, or for all."""
        self.as_cut, self.steps = None, StepCount([slot.tensor for slot in self.sharded()])
        self.unloaded = set() if names is None else self.unloaded.difference(names)

    def sharded(self) -> list[Slot]:
        return [slot for slot in self.parameters if sharding_axes(self.layout(slot))]

    def _spec(self, slot: Slot, layout: Layout) -> ShardSpec:
        spec = ShardSpec(slot.name, slot.shape, layout, self.comm, self.dtensors and slot.kind == "parameter")
        spec.finish_gradient = functools.partial(_finish_gradients, weakref.ref(self))
        spec.is_offloaded, spec.offloads_state = (slot.name in names for names in self.offloaded[:2])  # type: ignore[operator]
        return spec

    def current_parameters(self) -> list[Tensor]:
        """Others may stand in for them, as under torch.func.functional_call."""
        found: list[Any] = list(map(dict.get, self._holders, self._keys))
        if all(map(operator.is_, found, self._known)):
            return found
        self._searches += 1
        if self._searches <= _MOST_SEARCHES and (wrapper := aliasing.fsdp_around(self.model)):
            try:
                self.wrapped_in(wrapper, {tensor for tensor in found if tensor is not None}, None)
                if self.layouts is None:
                    self._refuse_wrapper(wrapper, self.parameters[0])
            except AutoshardError:
                self._searches = 0
                for slot, tensor in zip(self.parameters, self._known, strict=True):
                    slot.assign(tensor)
                aliasing.remove_fsdp_hooks(self.model)
                raise
        for slot, tensor in zip(self.parameters, found, strict=True):
            if not isinstance(tensor, Tensor):
                raise AutoshardError(f"The parameter {slot.name} was removed after auto_parallelize. Put it back.")
            ours, theirs = (s.key if s and s.is_sharded else None for s in (self.specs.get(slot), spec_of(tensor)))
            if ours != theirs and not self.dtensors:
                raise AutoshardError(
                    f"The tensor that stands in for {slot.name} is not sharded as that parameter is. Compute it "
                    "elementwise from the parameter, or pass torch.empty_like(parameter).copy_(tensor)."
                )
        return found

    def wrapped_in(self, wrapper: str, parameters: Collection[Tensor], ranks: Collection[int] | None) -> None:
        """It will take the parameters to be the same on those global ranks, or on any."""
        slots = [slot for slot in self.parameters if slot.places[0][0].get(slot.places[0][1]) in parameters]
        entry = wrapper, slots, ranks
        self._check_wrapper(*entry, self.layout)
        self._wrappers.append(entry)

    def _check_wrapper(
        self, wrapper: str, slots: list[Slot], ranks: Collection[int] | None, layout: Callable[[Slot], Layout]
    ) -> None:
        for slot in slots:
            apart = self.comm.groups.ranks_apart(sharding_axes(layout(slot)))
            if apart and (ranks is None or not apart.isdisjoint(ranks)):
                self._refuse_wrapper(wrapper, slot)

    def _refuse_wrapper(self, wrapper: str, slot: Slot) -> NoReturn:
        raise AutoshardError(
            f"{wrapper} takes {slot.name} to be the same on all ranks, but autoshard gives each rank another shard of "
            "it. Use the module that auto_parallelize returned with no wrapper around it: it averages the gradients "
            "itself. No weight has changed."
        )

    def place_provisionally(self, spreads_all: bool, room: float) -> None:
        """Take the model over before there is a plan. Parameters on meta are spread out, and real ones may be.

        Weights beyond `room` bytes wait on the host, and so does state that an optimizer loads if it may not fit.
        """
        mesh, on_meta = self.comm.shape, set().union(*self._on_meta())
        wide = [slot for slot in self.parameters if spreads_all or slot in on_meta]
        layouts = {s.name: replicated(mesh) for s in self.parameters} | {s.name: spread(s.shape, mesh) for s in wide}
        sizes = {s: local_numel(s.shape, layouts[s.name], mesh) * s.tensor.itemsize for s in self.parameters}
        totals = dict(zip(sizes, itertools.accumulate(sizes.values()), strict=True))
        trained = [slot for slot in sizes if slot.tensor.requires_grad]
        is_tight = sum(sizes.values()) + 2 * sum(map(sizes.__getitem__, trained)) > room
        state = tuple(slot.name for slot in trained if is_tight)
        self._place(layouts, Offloaded(tuple(slot.name for slot in self.parameters[1:] if totals[slot] > room), state))

    def shard(self, layouts: Mapping[str, Layout], offloaded: Offloaded) -> None:
        self._place(layouts, offloaded)
        self.layouts = layouts

    def moved_by(self, layouts: Mapping[str, Layout], offloaded: Offloaded) -> list[Slot]:
        """The parameters that would get new memory."""
        switched = set(offloaded.parameters).symmetric_difference(self.offloaded.parameters)
        return [slot for slot in self.parameters if layouts[slot.name] != self.layout(slot) or slot.name in switched]

    def _on_meta(self) -> list[set[Slot]]:
        """By rank."""
        here = [index for index, slot in enumerate(self.slots) if slot.tensor.is_meta]
        return [{self.slots[index] for index in indices} for indices in self.comm.gather(here)]

    @torch.no_grad()
    def _place(self, layouts: Mapping[str, Layout], offloaded: Offloaded) -> None:
        """Parameters keep their identity, so that an optimizer built earlier still holds them."""
        comm, first = self.comm, self.placed is None

        def layout(slot: Slot) -> Layout:
            return layouts[slot.name] if slot.kind == "parameter" else replicated(comm.shape)

        partial = [slot for slot in self.parameters if self.dtensors or sharding_axes(layout(slot))]
        comm.run_or_raise_on_all(lambda: aliasing.check_alone(self, partial))
        for wrapper in self._wrappers:
            self._check_wrapper(*wrapper, layout)
        optimizers = find_optimizers(self.parameters)
        state = comm.run_or_raise_on_all(lambda: find_state(optimizers, self.parameters))
        if not first:
            keys = sorted({(entry.key, slot.name) for slot, entries in state.items() for entry in entries})
            comm.require_same("their optimizers' state", f"{len(keys)} tensors", "Build the same optimizers on all.")
        moved, self.offloaded = set(self.moved_by(layouts, offloaded)), offloaded.lasting
        blank, specs = self._on_meta()[0], {slot: self._spec(slot, layout(slot)) for slot in self.slots}
        made = self._materialize(blank, specs) if blank else {}
        for slot in self.slots:
            if slot.kind == "parameter" and (first or slot in moved):
                shard = made.pop(slot) if slot in made else to_shard(self._agreed(slot), specs[slot])
                self._move(slot, shard, specs[slot], state[slot])
            elif first:
                self._set_buffer(slot, made.pop(slot) if slot in made else self._agreed(slot))
            elif slot in self.specs and specs[slot].offloads_state != self.specs[slot].offloads_state:
                for values, key, _ in state[slot]:
                    values[key] = from_any(values[key], specs[slot].of_state)
        for optimizer in optimizers:
            hand_over(optimizer, self.replacements)
        self._settle(layouts)

    def _materialize(self, blank: set[Slot], specs: Mapping[Slot, ShardSpec]) -> dict[Slot, Tensor]:
        """A quantised weight can only be loaded. Until then its bytes stand for NaN."""
        packed = blank.intersection(packed_slots(self.model, self.parameters))
        others = {slot: spec for slot, spec in specs.items() if slot not in packed}
        with whole_tensors(), Progress(self.comm.leads, "initialising the weights"):
            made = materialize(self.model, others, blank - packed, self.comm, self._init_fn) if blank - packed else {}
        self.unloaded = {slot.name for slot in packed}
        return made | {
            s: torch.full(specs[s].local_shape, 255, dtype=torch.uint8, device=specs[s].device) for s in packed
        }

    def take_after(self, original: ModelWeights) -> None:
        """For a copy of that model, whose parameters lie as its do already."""
        self.layouts, self.offloaded, self.unloaded = original.layouts, original.offloaded, set(original.unloaded)
        for slot in self.parameters:
            if slot.name in self.offloaded.parameters:
                slot.tensor.data = pinned(slot.tensor.data, self.comm.device)
        self._settle(original.placed or {})

    def _settle(self, layouts: Mapping[str, Layout]) -> None:
        comm, self.placed = self.comm, layouts
        partial = {slot for slot in self.parameters if self.dtensors or sharding_axes(self.layout(slot))}
        self.shard_shapes = [local_shape(slot.shape, self.layout(slot), comm.shape) for slot in self.parameters]
        self.specs = {slot: self._spec(slot, self.layout(slot)) for slot in self.parameters}
        for slot, spec in self.specs.items():
            if self.dtensors:
                DTENSOR_SPECS[slot.tensor] = spec
            else:
                make_sharded(slot.tensor, spec)
        self.guards.install(self.model, self.slots, partial)
        self._known, self.has_shards = [slot.tensor for slot in self.parameters], bool(self.sharded())
        self.steps.watch([slot.tensor for slot in self.sharded()])
        aliasing.record(self, self.parameters, partial)
        self.as_cut = Checksums(self._known) if comm.has_others and self.has_shards and not self.dtensors else None

    def _agreed(self, slot: Slot) -> Tensor:
        """The whole tensor. When the model is taken over, that is the first rank's."""
        if self.placed is not None:
            return to_whole(slot.tensor, self.specs[slot])
        return self.broadcast(slot.tensor.detach(), slot.shape, slot.tensor.dtype)

    def broadcast(self, tensor: Tensor | None, shape: Shape, dtype: torch.dtype) -> Tensor:
        """A copy of the first rank's tensor, on the mesh's device, since the ranks' own devices may differ in kind."""
        whole = torch.empty(shape, dtype=dtype, device=self.comm.device)
        if self.comm.leads and tensor is not None:
            whole.copy_(tensor.to_dense())
        self.comm.groups.broadcast(whole)
        return whole

    def _set_buffer(self, slot: Slot, whole: Tensor) -> None:
        tensor = slot.tensor
        if tensor.grad_fn is not None:
            slot.assign(whole)
        elif tensor.device != whole.device or not tensor.is_contiguous():
            become(tensor, whole)
        elif not torch.equal(tensor, whole):
            tensor.copy_(whole)

    def _move(self, slot: Slot, shard: Tensor, spec: ShardSpec, state: list[Entry]) -> None:
        def moved(tensor: Tensor, to: ShardSpec = spec) -> Tensor:
            return from_any(to_whole(tensor, self.specs.get(slot, spec)), to)

        parameter = slot.tensor
        with whole_tensors():  # under which a gradient has its spec
            grad = None if parameter.grad is None or parameter.grad.is_meta else moved(parameter.grad)
        parameter.grad = None
        shard = pinned(shard, self.comm.device) if spec.is_offloaded else shard
        content = from_shard(shard, spec) if self.dtensors else shard
        if self.dtensors and not isinstance(parameter, DTensor):
            self.replacements[parameter] = replacement = nn.Parameter(content, parameter.requires_grad)
            inherit(replacement, parameter)
            aliasing.record(self, [slot], [slot])  # another model may still hold the one that is emptied
            slot.assign(replacement)
            parameter.data = parameter.new_empty(0)
        else:
            become(parameter, content)
        slot.tensor.grad = grad
        for values, key, start in state:
            values[key] = (
                moved(values[key], spec.of_state)
                if start is None
                else from_shard(torch.full_like(shard, start, device=spec.of_state.device), spec)
            )

    @contextlib.contextmanager
    def holding_whole(self) -> Iterator[None]:
        """While the modules have whole tensors in place of the shards, any rank alone may run them."""
        self.is_unsharded = True
        try:
            with self.guards.lift():
                yield
        finally:
            self.is_unsharded = False

    def plain_shard(self, slot: Slot, tensor: Tensor | None = None) -> Tensor:
        """That of a parameter, or of a tensor that stands in for it, with its padding and without a gradient."""
        tensor = slot.tensor if tensor is None else tensor
        return to_shard(tensor, self.specs[slot]) if isinstance(tensor, ShardedTensor | DTensor) else tensor.detach()


def _finish_gradients(weights: weakref.ref[ModelWeights]) -> None:
    """A parameter's spec must not keep its model alive."""
    if (alive := weights()) is not None:
        alive.finish_gradients()


def spread(shape: Shape, mesh: Shape) -> Layout:
    """A plain layout that leaves each rank about its share."""
    dims = sorted(range(len(shape)), key=lambda dim: -shape[dim])
    longest = mesh.index(max(mesh))
    choices = [chunked(shape, [dim] * len(mesh), mesh) for dim in dims]
    choices += [chunked(shape, [dim if axis == longest else None for axis in range(len(mesh))], mesh) for dim in dims]
    return next((layout for layout in choices if is_plain(shape, layout, mesh)), replicated(mesh))
