"""Runs one call of a block, and finds out whether it is a pure function that can stand for other calls."""

from __future__ import annotations

import contextvars
import pickle
import random
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from autoshard._torch import inspection
from autoshard.capture.blocks.boundary import ENTER, EXIT, WHOLE, BlockBoundary, Pattern, TensorMeta
from autoshard.capture.blocks.inputs import BlockInputs, has_known_shape
from autoshard.capture.blocks.layer_index import LayerCacheAccess, tensors_in
from autoshard.capture.blocks.match import BlockMatcher, readings_of
from autoshard.capture.blocks.purity import impurity, is_plain_function, is_plain_result
from autoshard.capture.guards.reads import StateReads
from autoshard.capture.provenance import OpWatcher
from autoshard.capture.tree import flatten, renumbered, unflatten


def python_random_state() -> tuple[Any, bytes]:
    return random.getstate(), pickle.dumps(np.random.get_state())


def set_python_random_state(state: tuple[Any, bytes]) -> None:
    random.setstate(state[0])
    np.random.set_state(pickle.loads(state[1]))


class BlockTemplate:
    """A template is a block's call that is traced in line and observed. `flaw` says why it cannot be copied, if so."""

    def __init__(
        self,
        block: int,
        inputs: BlockInputs,
        own: LayerCacheAccess,
        outer: StateReads,
        watcher: OpWatcher,
        device: torch.device,
    ) -> None:
        """The arguments among the `inputs` are the call's positional ones, its keywords, and `own.state`."""
        self.block, self.inputs, self._own, self.flaw = block, inputs, own, ""
        self.boundaries: list[BlockBoundary] = []  # where it begins and ends, if it is marked
        self.regions = 0  # how many functions it checkpoints
        self._outer, self._watcher, self._device = outer, watcher, device
        self._seen: Sequence[Tensor] = inputs.tensors  # as the block got them
        self._context = contextvars.copy_context()  # libraries keep state there that `StateReads` does not reach

    def run(self, call: Callable[..., Any], marked: bool) -> Any:
        """The call's result. If it is `marked`, its ops lie between two boundaries, for copies to repeat."""
        if not marked:
            return self._observe(call, self.inputs.arguments)[0]
        self.boundaries.append(BlockBoundary(self.block, ENTER, self.inputs.forms, self.inputs.forms))
        self._seen = self.boundaries[0].apply(self.inputs.tensors)
        with self.inputs.replaced(self._seen) as arguments:
            _, made = self._observe(call, arguments)
        self._outer.reread(self.inputs.homes)
        if self.flaw:
            raise RuntimeError(f"a block that was pure in one run {self.flaw} in the next")
        self.boundaries.append(BlockBoundary(self.block, EXIT, self._results, self._results))
        return self._deliver(self.inputs, self.boundaries[1].apply(made), self._own)

    def _surroundings(self, arguments: Any) -> list[Any]:
        """What the call must leave as it is, besides the Python objects that it reaches."""
        with inspection.unwatched():
            inputs = BlockInputs(self.inputs.modules[0], arguments, ())
            cached = set(map(id, tensors_in(arguments[2]))) - set(map(id, tensors_in(arguments[:2])))
            tensors: list[Hashable] = [inspection.writes_to(t) for t in self._seen if id(t) not in cached]
        given = inputs.key, list(map(id, (*inputs.tensors, *inputs.others)))
        torchs = inspection.switches(self._device), inspection.modes()
        return [given, tensors, torchs, python_random_state(), self._watcher.pried, self._outer.pried]

    def _observe(self, call: Callable[..., Any], arguments: Any) -> tuple[Any, list[Tensor]]:
        before, regions = self._surroundings(arguments), self._watcher.regions
        with self._outer.inside(self.inputs.modules[0], self.inputs.others) as self._reads:
            result = self._own.run(lambda: call(*arguments[0], **arguments[1]), arguments[2], self._reads)
        self.regions = self._watcher.regions - regions
        if self._surroundings(arguments) != before:
            self.flaw = "changes its inputs or a setting, or looks behind a tensor"
        elif (stored := self._watcher.loops.settled(self._own.outcome())) is None:
            self.flaw = "does more with the cache than fill its own layer"
        elif not is_plain_result(result, self.inputs.containers | self._reads.containers.keys()):
            self.flaw = "returns an object"
        else:
            self.flaw = impurity(self._reads)
        if self.flaw:
            return result, []
        self._readings = readings_of(self._reads)
        with inspection.unwatched():
            return result, self._take_apart((result, stored))

    def _take_apart(self, result: Any) -> list[Tensor]:
        """The tensors that the call made. The structures number the inputs, which it may pass on, and then these."""
        found: list[Tensor] = []
        structure = flatten(result, found)
        tensors = {id(tensor): tensor for tensor in (*self._seen, *found)}
        numbers = {key: number for number, key in enumerate(tensors)}
        self._structure = renumbered(structure, lambda index: numbers[id(found[index])])
        made = list(tensors.values())[len(self._seen) :]
        if not made or not all(map(inspection.is_ordinary, made)):
            self.flaw = "returns no ordinary tensor"
            return made
        self._results, self._relations = list(map(TensorMeta.of, made)), inspection.related_outputs(made)
        storages = set(map(inspection.storage_of, made)) - set(map(inspection.storage_of, self._seen))
        sources = [inspection.sources_of(tensor, self._seen) for tensor in made]
        self._sources = [found[0] for found in sources if found is not None]
        if len(storages) < len(made) or not all(map(has_known_shape, self._results)):
            self.flaw = "returns a view, or a shape that depends on values"
        elif not all(found is not None and all(map(is_plain_function, found[1])) for found in sources):
            self.flaw = "has a backward that may depend on more than its inputs"
        return made

    def _deliver(self, inputs: BlockInputs, made: Sequence[Tensor], own: LayerCacheAccess) -> Any:
        result, stored = unflatten(self._structure, [*inputs.tensors, *made])
        self._own.repeat(own, stored)
        if sum(form.requires_grad for form in self._results) > 1:
            self._watcher.sibling_results |= {id(tensor): tensor for tensor in made}
            inspection.note_relations(made, self._relations)
        return result

    def partners(self, inputs: BlockInputs, own: LayerCacheAccess) -> dict[int, Any] | None:
        """For a call with the same key: its objects by the ids of this one's, if it would do just what this did."""
        context = contextvars.copy_context()
        if len(context) != len(self._context) or any(context.get(key) is not old for key, old in self._context.items()):
            return None
        pairing = BlockMatcher(self._reads, self._readings)
        if not self._own.stands_for(own) or not pairing.matches(self.inputs, inputs, self._seen):
            return None
        return pairing.partners

    def copy(
        self, block: int, inputs: BlockInputs, own: LayerCacheAccess, partners: dict[int, Any]
    ) -> tuple[Any, BlockBoundary]:
        """The result of such a call, made by one op."""
        if inspection.is_recording():  # only the last run's reads become guards
            self._outer.repeat(self._reads, partners)
        boundary = BlockBoundary(block, WHOLE, inputs.forms, self._results, self._route)
        return self._deliver(inputs, boundary.apply(inputs.tensors), own), boundary

    def _route(self, received: Pattern) -> Pattern:
        reached = set().union(*(sources for sources, given in zip(self._sources, received, strict=True) if given))
        return tuple(number in reached for number in range(len(self._seen)))
