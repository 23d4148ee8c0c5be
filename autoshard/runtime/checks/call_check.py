"""Checks that the ranks make the same call, and that what a program takes to be shared is."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from autoshard.capture.call import Call, CallReader, show_arguments, show_form
from autoshard.capture.trace import Tracer
from autoshard.comm.object_collectives import ObjectCollectives
from autoshard.comm.store_barrier import SAME_ORDER, UNHARMED
from autoshard.comm.store_channel import Merged
from autoshard.errors import AutoshardError
from autoshard.graph.sizes import Shape
from autoshard.options import Options
from autoshard.params.weights import ModelWeights
from autoshard.runtime.checks.call_summary import CallSummary, Extremes, ShapeSample, stable_hash
from autoshard.runtime.checks.shared_inputs import SharedInput, SharedInputCheck
from autoshard.runtime.dynamic_shapes import Shapes
from autoshard.runtime.program import Program, TensorAttributes
from autoshard.runtime.signature import Request, Signature

_CALL = "a call of the model"
_SAME_INPUTS = (
    "Every rank must call the same model with the same shapes, structure and mode. Give the values that pad lengths "
    "in pad_values, and use drop_last=True so that the last batch is not short. A number that is to be summed over "
    "the ranks needs Partial() in input_placements. With join_batches=False, each rank may pass anything."
)


class AgreedCall(NamedTuple):
    """An agreed call is one that all ranks are known to make alike."""

    signature: Signature
    shapes: Shapes
    call: Call  # as the first rank reads it
    text: str  # for people
    differing: list[set[int]]  # for each tensor, the mesh axes along which it differs
    others: tuple[Shapes, ...] = ()  # the shapes of ranks that compute on their own, if they differ from `shapes`

    @property
    def calls(self) -> tuple[Shapes, ...]:
        return self.shapes, *self.others


class CallChecks:
    """Compares the ranks' calls, on all of them together. `number` tells the model from others on the mesh."""

    def __init__(
        self,
        weights: ModelWeights,
        options: Options,
        shared_inputs: SharedInputCheck,
        attributes: TensorAttributes,
        number: int,
    ) -> None:
        self.reader = CallReader(weights.model, options)
        self._weights, self._comm, self._options, self._number = weights, weights.comm, options, number
        self._shared_inputs, self._attributes = shared_inputs, attributes

    def summarize(self, request: Request, candidates: Sequence[Program], flags: int, traceable: bool) -> CallSummary:
        """Describe this rank's call. This needs no other rank."""
        model, shapes = Extremes.of(self._number), request.shapes
        if self._options.join_batches:  # the sizes that count are those after padding
            programs = sorted((program.digest, ()) for program in candidates)
            return CallSummary(model, tuple(programs), flags, flags, shapes=(shapes, shapes))
        sized = sorted((program.digest, program.sizes_of(shapes) or ()) for program in candidates)
        kind = self._kind(request, candidates) if traceable and self._options.own_ranks > 1 else 0
        return CallSummary(model, tuple(sized), flags, flags, Extremes.of(kind))

    def _kind(self, request: Request, candidates: Sequence[Program]) -> int:
        """A hash that is equal for calls which one trace might serve."""
        if candidates and candidates[0].kind:
            return candidates[0].kind
        signature, small = request.signature, [[min(size, 2) for size in shape] for shape in request.shapes]
        kind = stable_hash(
            (show_arguments(signature.structure, request.given, show_form), signature.show_modes(), small)
        )
        for program in candidates:
            program.kind = kind
        return kind

    def meet(
        self, summary: CallSummary, likely: Program | None, given: Sequence[Tensor], seed: int | None = None
    ) -> Merged[CallSummary]:
        """Merge the ranks' summaries. What the `likely` program takes to be shared is compared in the same request."""
        pairs = self._shared(likely, given)
        if likely is not None and not likely.is_new:
            summary = summary._replace(checked=Extremes.of(likely.shared_hash))
        merged = self._shared_inputs.meet(summary, _CALL, [item for _, item in pairs], [t for t, _ in pairs], seed)
        if merged.value.model.differ:
            self._shared_inputs.forget()
            raise AutoshardError(
                f"The ranks are out of step: some call model {merged.value.model.least} on the mesh, and some model "
                f"{merged.value.model.most} on the mesh. {SAME_ORDER} {UNHARMED}"
            )
        return merged

    def _shared(self, program: Program | None, given: Sequence[Tensor]) -> list[tuple[Tensor, SharedInput]]:
        if program is None or program.is_new:
            return []
        attributes = program.unchecked_attributes(self._attributes)
        return [(given[index], item) for index, item in program.shared_inputs] + attributes

    def verify(self, program: Program, summary: CallSummary, given: Sequence[Tensor]) -> None:
        """Raise if a tensor that the program takes to be shared differs. `summary` is what `meet` has just returned."""
        is_compared = summary.checked == Extremes.of(program.shared_hash)
        if is_compared and summary.shapes is not None and summary.shapes[0] != summary.shapes[1]:
            least, most = summary.shapes
            padded = [item for index, item in program.shared_inputs if least[index] != most[index]]
            is_compared = all(set(item.axes).isdisjoint(self._options.batch_axes) for item in padded)
        pairs = self._shared(program, given)
        if not is_compared:
            self._shared_inputs.forget()
            if program.shared_hash:
                self._shared_inputs.meet(
                    Extremes(), _CALL, [item for _, item in pairs], [tensor for tensor, _ in pairs]
                )
        self._shared_inputs.verify()
        for tensor, _ in pairs[len(program.shared_inputs) :]:
            self._attributes.trust(tensor)

    def distinct_shapes(self, request: Request) -> list[Shapes]:
        """Those of ranks that compute on their own inputs, the largest first."""
        if self._options.own_ranks == 1:
            return [request.shapes]
        return list(self._comm.merge(ShapeSample((request.shapes,)), "comparing the inputs' shapes").value.calls)

    def read(self, request: Request, calls: Sequence[Shapes]) -> AgreedCall:
        """This raises if the ranks' calls differ, and may wait for the device. It reads the first of the `calls`."""
        comm, signature, structure, given = self._comm, request.signature, request.signature.structure, request.given
        if len(calls) > 1:
            given = [
                torch.empty(shape, dtype=tensor.dtype, device="meta", requires_grad=tensor.requires_grad)
                for shape, tensor in zip(calls[0], given, strict=True)
            ]
        text = f"{type(self._weights.model).__name__}({', '.join(show_arguments(structure, given))})"
        text += f", {signature.show_modes()}, model {self._number} on the mesh"
        comm.require_same("what they call the model with", text, _SAME_INPUTS)
        differing = self._shared_inputs.survey(request.given)
        call = comm.run_or_raise_on_all(lambda: self.reader.describe(structure, given, self._along_batch(differing)))
        arguments, batch_warnings = comm.from_first((call.arguments, call.batch_warnings))
        call = dataclasses.replace(call, arguments=arguments, batch_warnings=batch_warnings)
        return AgreedCall(signature, calls[0], call, text, differing, tuple(calls[1:]))

    def check_first(self, program: Program, agreed: AgreedCall, given: Sequence[Tensor]) -> None:
        """A program's first call may wait for the device, so all that it assumes is checked before anything runs."""
        comm, shared_inputs = self._comm, self._shared_inputs
        for index, item in program.shared_inputs:
            shared_inputs.require(item, agreed.differing[index])
        # Other ranks may have kept the tensor that this one has replaced, so all are compared.
        attributes = program.unchecked_attributes(TensorAttributes())
        if any(comm.gather(bool(program.unchecked_attributes(self._attributes)))):
            for (tensor, item), axes in zip(attributes, shared_inputs.survey([t for t, _ in attributes]), strict=True):
                shared_inputs.require(item, axes)
                self._attributes.trust(tensor)
        if not self._options.join_batches:
            return
        with torch.inference_mode(False), torch.no_grad():
            slots = self._attributes.slots(self._weights, self._options)
            tracer = Tracer(self._weights.model, slots, agreed.call, comm.device, self._options)
            rows_differ, copies = self._along_batch(agreed.differing), self._options.data_ranks
            refuse_doubts(
                comm, lambda: [*agreed.call.batch_warnings, *shared_looking(tracer, given, rows_differ, copies)]
            )

    def output_shapes(self, call: Call) -> list[Shape] | None:
        """For a call of fixed sizes, from a run on fake tensors. This needs no other rank."""
        with torch.inference_mode(False):
            slots = self._attributes.slots(self._weights, self._options)
            tracer = Tracer(self._weights.model, slots, call, self._comm.device, self._options)
            return tracer.output_shapes(lambda length, name: length)

    def note_unjoined(self, error: AutoshardError, agreed: AgreedCall) -> None:
        arguments = [agreed.call.arguments[index] for index in self._along_batch(agreed.differing)]
        if names := [item.name for item in arguments if not (item.rows or item.declared or item.distributed)]:
            error.add_note(f"The ranks differ in {', '.join(names)}, which was not joined. See input_placements.")

    def _along_batch(self, differing: Sequence[set[int]]) -> list[int]:
        return [index for index, axes in enumerate(differing) if not axes.isdisjoint(self._options.batch_axes)]


def refuse_doubts(comm: ObjectCollectives, find: Callable[[], Sequence[str]]) -> None:
    """A wrong guess at the batch gives wrong results, so a doubt of it is an error, on all ranks."""

    def refuse() -> None:
        for doubt in find():
            raise AutoshardError(doubt)

    comm.run_or_raise_on_all(refuse, slow=True)


def shared_looking(tracer: Tracer, given: Sequence[Tensor], differing: Collection[int], copies: int) -> list[str]:
    """`differing` numbers the inputs that differ along the batch axes. This may wait for the device."""
    arguments = tracer.call.arguments
    others = [arguments[index].name for index in sorted(differing) if arguments[index].rows]
    batch_warnings = []
    for index, item in enumerate(arguments) if others else ():
        if index in differing or not item.guessed or _repeats_one_row(given[index]):
            continue
        alone = tracer.output_shapes(lambda length, name: length // copies if name == item.name else length)  # noqa: B023
        if alone is not None:
            batch_warnings.append(
                f"The input {item.name} is the same on all ranks, while {others[0]} is not. It has the batch's size on "
                f"dimension 0, so the model gets {copies} copies of it, joined. If the ranks share it, pass "
                f"input_placements={{{item.name!r}: Replicate()}}. If it is rows, declare Shard(0)."
            )
    return batch_warnings


def _repeats_one_row(tensor: Tensor) -> bool:
    """As a mask without padding does, or positions. These are the same on all ranks and still belong to the rows."""
    return not tensor.is_floating_point() and bool((tensor == tensor[:1]).all())
