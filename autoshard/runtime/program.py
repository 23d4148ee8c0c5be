"""One trace of a model: what it assumes of a call, the steps that run it, and what it leaves behind.

A cache keeps a module's latest programs.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from autoshard._torch.autograd import version_of
from autoshard.capture.call import Argument, Call
from autoshard.capture.guards.sources import StateLocation
from autoshard.capture.state import Slot, find_slots, needs_gradient
from autoshard.capture.trace import TraceResult
from autoshard.capture.tree import TensorLeaf, unflatten
from autoshard.errors import AutoshardError
from autoshard.graph.layout import Shard
from autoshard.graph.sizes import concrete, map_sizes, size_hints
from autoshard.options import Options
from autoshard.params.state_dict import make_whole
from autoshard.params.weights import ModelWeights
from autoshard.runtime.checks.call_summary import stable_hash
from autoshard.runtime.checks.shared_inputs import SharedInput, SharedInputCheck
from autoshard.runtime.dynamic_shapes import ShapeHistory, ShapePattern, Shapes
from autoshard.runtime.execute.autograd_driver import PartCall
from autoshard.runtime.execute.dtensors import unwrap_parameters
from autoshard.runtime.execute.linked_outputs import linked
from autoshard.runtime.execute.schedule_driver import ScheduledStep
from autoshard.runtime.execute.step import Step
from autoshard.runtime.signature import Request, Signature
from autoshard.runtime.size_ranges import MOST_SIZES, SizeRanges

_SET_BY_HAND = (
    "though it was set on the model and so is taken to be the same on all. Pass it to forward as an input, or give "
    "every rank the same value."
)
MOST_PROGRAMS = 32
_MOST_IN_A_ROW = 3


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else version_of(tensor)


class TensorAttributes:
    """Tracks a model's buffers and tensor attributes: which are known to agree between ranks, and which hold rows."""

    def __init__(self) -> None:
        self._trusted: dict[int, tuple[weakref.ref[Tensor], int]] = {}  # by id, with the version
        self._rows: dict[tuple[int, str], tuple[Shard, torch.Size]] = {}

    def trust(self, tensor: Tensor) -> None:
        """Until it changes, it is the same on the ranks that should share it."""
        self._trusted[id(tensor)] = (
            weakref.ref(tensor, functools.partial(self._trusted.pop, id(tensor))),
            _version(tensor),
        )

    def trust_buffers(self, weights: ModelWeights) -> None:
        """For a model that has just been taken over, and so has the first rank's."""
        for slot in weights.slots[len(weights.parameters) :]:
            self.trust(slot.tensor)

    def is_trusted(self, tensor: Tensor) -> bool:
        return self._trusted.get(id(tensor), (None, None))[1] == _version(tensor)

    def note_written(self, place: StateLocation, tensor: Tensor, rows: Shard | None) -> None:
        self.trust(tensor)
        if rows is None:
            self._rows.pop((id(place.holder), place.key), None)
        else:
            self._rows[id(place.holder), place.key] = rows, tensor.shape

    def slots(self, weights: ModelWeights, options: Options) -> list[Slot]:
        """The parameters, and the other tensors that the modules hold now."""
        make_whole(find_slots(weights.model, options.ignored_modules))
        found = find_slots(weights.model, options.ignored_modules)
        now = {(slot.name, id(slot.tensor)) for slot in found if slot.kind == "parameter"}
        if changed := now ^ {(slot.name, id(slot.tensor)) for slot in weights.parameters}:
            raise AutoshardError(
                f"The parameter {min(changed)[0]} was added, removed or replaced after auto_parallelize. Finish "
                "building the model first."
            )
        for slot in found[len(now) :]:
            slot.rows = self._rows_of(slot)
            if slot.rows is not None:
                sizes = enumerate(slot.shape)
                slot.shape = tuple(n * options.data_ranks if dim == slot.rows.dim else n for dim, n in sizes)
        return [*weights.parameters, *found[len(now) :]]

    def _rows_of(self, slot: Slot) -> Shard | None:
        """Whatever takes the place of this rank's rows in their shape, such as a detached copy, is rows too."""
        holder, key = slot.places[0]
        rows, shape = self._rows.get((id(holder), key), (None, None))
        return rows if shape == slot.tensor.shape else None


def _remedy(argument: Argument, call: Call) -> str:
    if argument.distributed:
        return "though it is a DTensor that says it is replicated. Give it its true placements."
    if argument.declared:
        return "though input_placements gives it as Replicate(). Pass the same value on all, or declare how it lies."
    options = [f"input_placements={{{argument.name!r}: Partial()}} if it is a count or a sum over the rows"]
    if argument.shape:
        options.append(f"input_placements={{{argument.name!r}: Shard(0)}} if it is rows that refer to no other input")
    return (
        f"and is taken to be the same on all, since it lacks the batch's size on dimension 0. The ranks' rows are "
        f"joined for {call.show_joined()}. Pass join_batches=False, so that each rank computes on its own inputs. That "
        f"is the one right way for indices into this rank's rows, such as a graph's edges. Or pass "
        f"{', or '.join(options)}, or pass the same value on all ranks."
    )


class Program:
    """A program is one trace for one signature. It passes a call's tensors into its steps, and the results out."""

    # Those of the latest call.
    sizes: tuple[int, ...]
    step: Step | ScheduledStep

    def __init__(
        self,
        signature: Signature,
        pattern: ShapePattern,
        call: Call,
        slots: Sequence[Slot],
        captured: TraceResult,
        ranges: SizeRanges,
        digest: str,
        constants: Sequence[Tensor],
        shared_inputs: SharedInputCheck,
    ) -> None:
        """`digest` is the same on all ranks, and different for every program."""
        self.signature, self.pattern, self.call, self.slots = signature, pattern, call, slots
        self.ranges, self.digest, self.holds = ranges, digest, captured.holds
        self._sizes: dict[Shapes, tuple[int, ...] | None] = {}
        self.guards, self._effects, self._fed = captured.settings, captured.effects, captured.fed
        self.outputs, self.memory_orders = captured.joint.outputs, captured.memory_orders
        self._relations, self._probed = captured.relations, captured.probed
        self._names = [output.name for output in captured.joint.outputs]
        self.has_padded = False  # whether it has served ranks whose lengths differ
        self.is_new = True  # until it has had real inputs
        joint = captured.joint
        self._constants, self._structure = constants, joint.structure
        self.shared_inputs = [
            (index, SharedInput(f"The input {item.name}", axes, _remedy(item, call)))
            for index, item in enumerate(call.arguments)
            if index in captured.read and (axes := shared_inputs.shared_axes(item.layout))
        ]
        self._shared_slots = [
            (slots[index], SharedInput(f"The tensor {slots[index].name}", axes, _SET_BY_HAND))
            for index in captured.fed
            if (axes := shared_inputs.shared_axes(joint.inputs[index].layout))
        ]
        shared = [item[:2] for _, item in (*self.shared_inputs, *self._shared_slots)]
        self.shared_hash = stable_hash(shared) if shared else 0
        self.is_random = bool(ranges.planner.analysis.draws)
        self.was_split = False  # whether it has been right for some ranks' sizes in a call, and no program for all
        self.kind = 0  # that of its calls in a `CallSummary`, once that is known
        self.shared_buffers = [slot for slot, _ in self._shared_slots if slot.rows is None]
        rows = [output.rows for output in joint.outputs] + [None] * len(self._effects.kept)
        rows += [item.rows for item in call.arguments]
        self._written = [
            (write.target, rows[write.value.position])
            for write in self._effects.writes
            if isinstance(write.target, StateLocation) and isinstance(write.value, TensorLeaf)
        ]

        self.left_names = {place.label for place, _ in self._written}
        self.fills_arguments, self.has_effects = bool(self._effects.arguments), bool(self._effects)

    def sizes_of(self, shapes: Shapes) -> tuple[int, ...] | None:
        """The symbols' values in a call with such tensors, or None if the trace is not right for those."""
        if not self.pattern.symbols:
            return () if shapes == self.pattern.example else None
        if shapes not in self._sizes:
            if len(self._sizes) == MOST_SIZES:
                self._sizes.clear()
            sizes = self.pattern.match(shapes)
            with size_hints(sizes or ()):
                self._sizes[shapes] = sizes if sizes and self.holds() else None
        return self._sizes[shapes]

    def largest_sizes(self, calls: Sequence[Shapes]) -> tuple[int, ...] | None:
        """Each symbol's largest value in several ranks' calls, or None unless the trace is right for all."""
        found = [sizes for shapes in calls if (sizes := self.sizes_of(shapes)) is not None]
        return tuple(map(max, zip(*found, strict=True))) if len(found) == len(calls) else None

    def unchecked_attributes(self, attributes: TensorAttributes) -> list[tuple[Tensor, SharedInput]]:
        """The tensors that the user has put on the model, or changed, since the last call."""
        return [(slot.tensor, item) for slot, item in self._shared_slots if not attributes.is_trusted(slot.tensor)]

    def run(
        self,
        weights: ModelWeights,
        attributes: TensorAttributes,
        request: Request,
        seed: int,
        finish: Callable[[Sequence[Tensor]], Sequence[Tensor]] | None,
        part: PartCall | None,
    ) -> Any:
        """Call this where the call's sizes are assumed. `finish` may change the outputs before they are returned."""
        step, comm, parameters, given = self.step, weights.comm, weights.current_parameters(), request.given
        for tensor in given if self._probed else ():
            if type(tensor) is Tensor and (names := self._probed.intersection(vars(tensor))):
                raise AutoshardError(
                    f"forward looks for the attribute {min(names)} of an input tensor, which a trace does not have. "
                    "Pass it to forward as an argument of its own."
                )
        tensors: list[Any] = [*parameters, *[None] * (len(self.slots) - len(parameters)), *given, *self._constants]
        originals = {index: self.slots[index].tensor for index in self._fed} | dict(enumerate(given, len(self.slots)))
        for index, tensor in originals.items():
            if tensor.requires_grad and not needs_gradient(tensor) and index < len(self.slots):
                tensor = tensor.detach()
            tensors[index] = (tensor.to_local() if type(tensor) is DTensor else tensor).to(comm.device).contiguous()
        if weights.dtensors:
            unwrap_parameters(tensors, weights.shard_shapes)
        if step.reads_seed:
            tensors.append(torch.tensor([seed, *comm.coordinate], device="cpu"))
        updated = [(originals[index], tensors[index]) for index in step.updated if index in originals]
        guards = self.guards.of_backward
        outputs = step(tensors, part, guards) if isinstance(step, Step) else step(tensors)
        outputs = finish(outputs) if finish else outputs
        outputs = linked(outputs, self._relations, self._names) if self._relations else outputs
        for original, local in updated:
            if local is not original and type(original) is not DTensor:
                original.copy_(local)
            attributes.trust(original)
        if self._effects:
            self._effects.apply(outputs, request.args, request.kwargs, given)
            for place, rows in self._written:
                attributes.note_written(place, place.get(), map_sizes(rows, concrete))
        return unflatten(self._structure, outputs)


class ProgramCache:
    """Keeps a module's most recently used programs. It needs no other rank."""

    def __init__(self, relatives: list[ProgramCache] | None = None) -> None:
        """It joins `relatives`, the caches of other modules whose steps may serve its programs too."""
        self._relatives = relatives
        if relatives is not None:
            relatives.append(self)
        self.programs: list[Program] = []  # the most recently used first
        self.changed = ""  # the latest Python value whose change ruled a program out
        self._has_changed, self._streak, self._uses = False, 0, 0  # the uses are those since the latest trace
        self._histories: list[tuple[Signature, ShapeHistory]] = []

    def with_relatives(self) -> list[Program]:
        return [program for cache in self._relatives or [self] for program in cache.programs]

    def candidates(self, signature: Signature, shapes: Shapes | None) -> list[Program]:
        """The programs that are right for such a call, or for some sizes of it. The fastest come first."""
        found = []
        for program in self.programs:
            if program.signature == signature and (shapes is None or program.sizes_of(shapes) is not None):
                if program.guards.unchanged():
                    found.append(program)
                elif program is self.programs[0]:
                    self.changed, self._has_changed = program.guards.changed, True
        return sorted(found, key=_symbols)

    @property
    def keeps_changing(self) -> bool:
        """Whether each of the last few calls has needed a trace, because a Python value had changed."""
        return self._streak >= _MOST_IN_A_ROW

    def use(self, program: Program) -> None:
        self._uses += 1
        if self._uses > 1:
            self._streak = 0
        if self.programs[0] is not program:
            self.programs.remove(program)
            self.programs.insert(0, program)

    def add(self, program: Program) -> None:
        self._streak, self._uses, self._has_changed = self._streak + 1 if self._has_changed else 0, 0, False
        self.programs = [program, *self.programs[: MOST_PROGRAMS - 1]]

    def history(self, signature: Signature) -> ShapeHistory:
        found = [known for other, known in self._histories if other == signature]
        history = found[0] if found else ShapeHistory(signature.whole_step)
        others = [pair for pair in self._histories if pair[1] is not history]
        self._histories = [(signature, history), *others[: MOST_PROGRAMS - 1]]
        return history


def _symbols(program: Program) -> int:
    return len(program.pattern.symbols)
