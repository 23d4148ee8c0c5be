"""What a stage holds while it accumulates gradients: gathered weights, and sums that are not reduced yet."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from autoshard._torch.storage import WriteWatch
from autoshard.comm.p2p import blank
from autoshard.graph.ir import Value
from autoshard.runtime.execute.compiled_stage import BackwardVariant, CompiledStage
from autoshard.runtime.execute.dtensors import stored_in


class HoistedState:
    """Holds the weights that a stage's prologue has gathered, and the gradient sums that its epilogue will reduce.

    `forward_backward` has one for the microbatches of a call. Under `no_sync`, the model's `GradAccumulator` keeps one
    from call to call. The stage's ranks gather and reduce together.
    """

    def __init__(self, stage: CompiledStage, variant: BackwardVariant | None = None) -> None:
        self.weights: Sequence[Tensor] = ()
        self.variant = variant  # the backward graph whose terms are being added up, until they are reduced
        self.parameters: Sequence[Tensor] = ()  # under no_sync, those that get the epilogue's gradients
        self._stage = stage
        self._coordinates: dict[Value, Tensor] = {}
        self._sums: dict[Value, Tensor] = {}
        self._watch: WriteWatch | None = None

    def gather(self, tensors: Sequence[Tensor]) -> None:
        """Run the prologue, given a call's tensors up to the coordinates."""
        stage, position = self._stage, self._stage.position
        self._coordinates = {value: tensors[position[value]] for value in stage.program.coordinates}
        self.weights = stage.prologue([tensors[position[value]] for value in stage.prologue.graph.inputs])

    def gather_once(self, tensors: Sequence[Tensor]) -> None:
        """Gather unless an earlier call has. The user's code runs between calls, so the shards are watched."""
        if self._watch is None:
            self.gather(tensors)
            self._watch = WriteWatch(self._shards(tensors))

    def _shards(self, parameters: Sequence[Tensor]) -> list[Tensor]:
        return [stored_in(parameters[index]) for index in self._stage.decisions.gathered_once]

    def is_stale(self, parameters: Sequence[Tensor]) -> bool:
        return self._watch is not None and self._watch.has_changed(self._shards(parameters))

    def drop(self) -> None:
        """Free the weights. The sums stay."""
        if self._watch is not None:
            self._watch.end()
        self._watch, self.weights = None, ()

    def add(self, value: Value, term: Tensor) -> None:
        """Add a term to one of the epilogue's sums. The first term becomes the sum."""
        if value in self._sums:
            self._sums[value].add_(term)
        else:
            self._sums[value] = term.to(value.dtype)

    def reduce(self) -> Sequence[Tensor]:
        """Run the epilogue, which frees each sum once it has read it. A sum that got no term is zero."""
        assert self.variant is not None
        epilogue, given = self.variant.epilogue, self._coordinates | self._sums
        self.variant, self._sums = None, {}
        return epilogue([given.pop(v) if v in given else blank(v).zero_() for v in epilogue.graph.inputs])
