"""Checks that the ranks make the same call, and that what a program takes to be shared is."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from autoshard.capture.call import Call, CallReader, show_arguments
from autoshard.capture.trace import Tracer
from autoshard.errors import AutoshardError
from autoshard.options import Options
from autoshard.runtime.agreement import Agreement
from autoshard.runtime.doubts import shared_looking
from autoshard.runtime.notices import Notices
from autoshard.runtime.program import Attributes, Program
from autoshard.runtime.shapes import Shapes
from autoshard.runtime.signature import Signature
from autoshard.runtime.supervisor import Supervisor
from autoshard.runtime.weights import Weights

_CALL = "a call of the model"
_SAME_INPUTS = (
    "Every rank must call the same model with the same shapes, structure and mode. Pad each batch to a common length, "
    "and use drop_last=True so that the last one is not short. A number that is to be summed over the ranks needs "
    "Partial() in input_placements."
)


class AgreedCall(NamedTuple):
    """A call that all ranks are known to make alike."""

    signature: Signature
    shapes: Shapes
    call: Call  # as the first rank reads it
    text: str  # for people
    differing: list[set[int]]  # for each tensor, the mesh axes along which it differs


class CallChecks:
    """All ranks call each method together. `number` tells the model from others on the mesh that look the same."""

    def __init__(
        self,
        weights: Weights,
        options: Options,
        agreement: Agreement,
        supervisor: Supervisor,
        attributes: Attributes,
        notices: Notices,
        number: int,
    ) -> None:
        self.reader = CallReader(weights.model, options)
        self._weights, self._team, self._options, self._number = weights, weights.team, options, number
        self._agreement, self._supervisor, self._attributes, self._notices = agreement, supervisor, attributes, notices

    def agree(self, program: Program | None, shapes: Shapes, given: Sequence[Tensor]) -> bool:
        """Whether all have found the same program for the same sizes. This raises if a shared tensor differs."""
        pairs, attributes = [], []
        if program is not None and not program.is_new:
            attributes = program.unchecked_attributes(self._attributes)
            pairs = [(given[index], item) for index, item in program.shared_inputs] + attributes
        found = (program.digest, program.sizes_of(shapes)) if program else None
        claim = found, self._supervisor.claim()
        claims = self._agreement.meet(claim, _CALL, [item for _, item in pairs], [tensor for tensor, _ in pairs])
        self._supervisor.settle_claims([theirs for _, theirs in claims])
        if any(theirs != found for theirs, _ in claims):
            self._agreement.forget()
            return False
        for tensor, _ in attributes:
            self._attributes.trust(tensor)
        return True

    def read(self, signature: Signature, given: Sequence[Tensor]) -> AgreedCall:
        """This raises if the ranks' calls differ, and may wait for the device."""
        team, structure = self._team, signature.structure
        text = f"{type(self._weights.model).__name__}({', '.join(show_arguments(structure, given))})"
        text += f", {signature.show_modes()}, model {self._number} on the mesh"
        team.require_same("what they call the model with", text, _SAME_INPUTS)
        differing = self._agreement.survey(given)
        call = team.run_or_raise_on_all(lambda: self.reader.describe(structure, given, self._along_batch(differing)))
        arguments, doubts = team.from_first((call.arguments, call.doubts))
        call = dataclasses.replace(call, arguments=arguments, doubts=doubts)
        return AgreedCall(signature, tuple(tuple(tensor.shape) for tensor in given), call, text, differing)

    def check_first(self, program: Program, agreed: AgreedCall, given: Sequence[Tensor]) -> None:
        """A program's first call may wait for the device, so all that it assumes is checked before anything runs."""
        team, agreement = self._team, self._agreement
        for index, item in program.shared_inputs:
            agreement.require(item, agreed.differing[index])
        # Other ranks may have kept the tensor that this one has replaced, so all are compared.
        attributes = program.unchecked_attributes(Attributes())
        if any(team.gather(bool(program.unchecked_attributes(self._attributes)))):
            for (tensor, item), axes in zip(attributes, agreement.survey([t for t, _ in attributes]), strict=True):
                agreement.require(item, axes)
                self._attributes.trust(tensor)
        with torch.inference_mode(False), torch.no_grad():
            slots = self._attributes.slots(self._weights, self._options)
            tracer = Tracer(self._weights.model, slots, agreed.call, team.device, self._options)
            rows_differ, copies = self._along_batch(agreed.differing), self._options.data_ranks
            self._notices.about_inputs(
                lambda: [*agreed.call.doubts, *shared_looking(tracer, given, rows_differ, copies)]
            )

    def note_unjoined(self, error: AutoshardError, agreed: AgreedCall) -> None:
        arguments = [agreed.call.arguments[index] for index in self._along_batch(agreed.differing)]
        if names := [item.name for item in arguments if not (item.rows or item.declared or item.distributed)]:
            error.add_note(f"The ranks differ in {', '.join(names)}, which was not joined. See input_placements.")

    def _along_batch(self, differing: Sequence[set[int]]) -> list[int]:
        return [index for index, axes in enumerate(differing) if not axes.isdisjoint(self._options.batch_axes)]
