"""Shares out the memory budget in a call with eager parts, and measures what the eager code takes."""

from __future__ import annotations

import contextlib
import math
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autoshard._torch.dispatch import Resident, address
from autoshard.comm.mesh import MeshContext
from autoshard.eager.units import GatherUnits, ParamInfo
from autoshard.errors import MemoryBudgetError
from autoshard.options import Options
from autoshard.params.sharded_tensor import tensors_in
from autoshard.planner.fit.budget import EagerRoom
from autoshard.runtime.checks.call_summary import elements_in
from autoshard.runtime.dynamic_shapes import Shapes

_GROWTH = 1.25  # inputs that are this much larger than any measured ones are measured again


def scale_of(shapes: Shapes) -> int:
    return math.ceil(math.log(max(elements_in(shapes), 1), _GROWTH))


class Measurement(NamedTuple):
    """The bytes that one call with eager parts took. Merged, it has the most of any rank."""

    peak: int  # of eager code's tensors, the programs' outputs, and one block's working memory
    retained: int  # of those, what backward found when it began
    usage: tuple[tuple[int, int], ...]  # what each submodule's programs took, by the module's number

    def merged(self, other: Measurement) -> Measurement:
        usage = dict(self.usage)
        usage |= {module: max(size, usage.get(module, 0)) for module, size in other.usage}
        return Measurement(max(self.peak, other.peak), max(self.retained, other.retained), tuple(sorted(usage.items())))


class ActivationMeter:
    """Counts the live bytes of the tensors that eager code makes on one device, in forward and in backward.

    It is a dispatch mode, and so works on CPUs too and leaves the statistics of CUDA's allocator to the user.
    """

    def __init__(self, device: torch.device) -> None:
        self.live = self.peak = 0
        self._device, self._counted, self._mode = device, set[int](), Resident(self._run)

    def _run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = op(*args, **kwargs)
        if not getattr(op, "is_view", False):
            given = set(map(address, tensors_in(args, kwargs)))
            self.count(tensor for tensor in tensors_in([result], {}) if address(tensor) not in given)
        return result

    def count(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            if address(tensor) and tensor.device.type == self._device.type:
                storage = tensor.untyped_storage()
                if id(storage) not in self._counted:
                    self._counted.add(id(storage))
                    self.live += storage.nbytes()
                    weakref.finalize(storage, self._release, id(storage), storage.nbytes()).atexit = False
        self.peak = max(self.peak, self.live)

    def _release(self, key: int, size: int) -> None:
        self._counted.discard(key)
        self.live -= size

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        self._mode.enter()
        try:
            yield
        finally:
            self._mode.leave()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        was_on = self._mode.leave()
        try:
            yield
        finally:
            if was_on:
                self._mode.enter()

    def follow_backward(self, outputs: Sequence[Tensor], is_eager: Callable[[Any], bool]) -> None:
        """Autograd restores the thread's modes for each node, so each eager node turns this one on for itself."""
        mode, stack, seen = self._mode, [tensor.grad_fn for tensor in outputs], set[Any]([None])

        def enter(*gradients: Any) -> None:
            mode.enter()

        def leave(*gradients: Any) -> None:
            mode.leave()

        while stack:
            if (node := stack.pop()) not in seen:
                seen.add(node)
                assert node is not None
                stack += [following for following, _ in node.next_functions]
                if node.next_functions and is_eager(node):
                    node.register_prehook(enter)
                    node.register_hook(leave)


class _Known(NamedTuple):
    """The memory that the ranks have measured for one kind of call."""

    measurement: Measurement
    scale: int
    units: frozenset[int]  # that went through the exchange


class EagerBudget:
    """The memory of the current call. Its figures are the same on all ranks, since programs are planned from them.

    Until a call has been measured, half of the free memory is left to eager code. A larger call is predicted in
    proportion to its inputs, and measured again.
    """

    def __init__(self, units: GatherUnits, options: Options, comm: MeshContext) -> None:
        self._units, self.options, self._comm = units, options, comm
        self._known: dict[Hashable, _Known] = {}
        self.accumulates = options.accumulation  # also once there has been a call under no_sync
        self.has_unmeasured = False  # whether this rank has run a submodule that the measurement lacks
        self._has_warned = False

    def measured_scale(self, key: Hashable) -> int:
        """Calls up to this scale need no measuring. Ranks report no less, so that their summaries are mostly equal."""
        return self._known[key].scale if key in self._known else 0

    def begin(self, key: Hashable, infos: Sequence[ParamInfo], scale: int, is_due: bool, is_eager: bool) -> bool:
        """Set `room` for a call, and say whether the call is to be measured."""
        known = self._known.get(key) if is_eager else _Known(Measurement(0, 0, ()), scale, frozenset())
        self._scale, self.has_unmeasured = scale, self.has_unmeasured and not is_due
        growth = 1.0 if known is None else _GROWTH ** max(scale - known.scale, 0)
        self.peak = None if known is None else int(growth * known.measurement.peak)
        self.retained = 0 if known is None else int(growth * known.measurement.retained)
        self._usage = dict(known.measurement.usage) if known and is_eager else None
        self._total_usage = sum(self._usage.values()) if self._usage else 0
        activations = None if self.peak is None else int(_GROWTH * self.peak)
        used = known.units if known and is_eager else None
        self.room: EagerRoom = self._units.room(infos, torch.is_grad_enabled(), activations, used, self.accumulates)
        if known is not None and growth == 1:
            self.require(known.measurement.peak, "the code that runs eagerly")
        return is_eager and (known is None or growth > 1 or is_due)

    def share_of(self, module: int, of_weights: float) -> float:
        """A submodule's share of the room for programs. Until its use is known, it is its share of the weights."""
        if self._usage is None:
            return of_weights
        if module not in self._usage:
            self.has_unmeasured = True
            return of_weights
        return self._usage[module] / max(self._total_usage, 1)

    def learn(self, key: Hashable, measurement: Measurement, units: Iterable[int]) -> None:
        known = self._known.get(key)
        if known is not None:
            measurement, units = measurement.merged(known.measurement), known.units.union(units)
        self._known[key] = _Known(measurement, max(self._scale, known.scale if known else 0), frozenset(units))

    def require(self, activations: int, cause: str) -> None:
        """Raise on all ranks if the call needs more than is free. A default budget only draws a warning."""
        room, options = self.room, self.options
        if activations <= room.spare:
            return
        memory = {"parameters, gradients and optimizer state": room.fixed, "activations": activations}
        memory |= {"gathered weights": room.least_weights, "temporaries": room.gradients}
        error = MemoryBudgetError(options.memory_budget, sum(memory.values()), memory, [cause])
        if options.budget_given:
            raise error
        if not self._has_warned:
            self._has_warned = True
            self._comm.run_or_raise_on_all(lambda: self._comm.warn(str(error)))
