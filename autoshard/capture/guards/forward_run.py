"""One run of the model's Python on fake tensors: what it read, what it changed, and the tensors that came out."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from autoshard._torch.tracing import is_fake
from autoshard.capture import tree
from autoshard.capture.call import Call
from autoshard.capture.guards.guard_set import GuardSet
from autoshard.capture.guards.outside import OutsideReads
from autoshard.capture.guards.reads import StateReads
from autoshard.capture.guards.side_effects import MutationFinder, SideEffects, flatten_written
from autoshard.capture.guards.sources import CONTAINERS, AccessRoot, ComputedValue, StateLocation
from autoshard.capture.provenance import OpWatcher
from autoshard.capture.state import Slot, swapped_tensors
from autoshard.capture.tree import Structure, flatten, holds_sizes, paths, renumbered, unflatten
from autoshard.errors import AutoshardError


class ForwardRun:
    """Runs forward once on fake tensors, which are `state` for the slots and `given` for the call's arguments."""

    def __init__(
        self, model: nn.Module, slots: Sequence[Slot], state: Sequence[Tensor], call: Call, given: Sequence[Tensor]
    ) -> None:
        self._model, self._slots, self._state, self._given = model, slots, state, given
        pairs = list(zip(slots, state, strict=True))
        self._parameters = {id(fake): slot.tensor for slot, fake in pairs if slot.kind == "parameter"}
        self.reads = StateReads(model, {id(fake): slot.tensor for slot, fake in pairs})
        self._args, self._kwargs = unflatten(call.structure, given)
        self._passed = self._arguments()
        self._held = [leaf.value for _, leaf in paths(call.structure, "") if isinstance(leaf, tree.OpaqueLeaf)]
        self.structure: Structure = tree.NONE  # of the result
        self.returned = 0  # how many of the outputs are in the result. Those that forward leaves somewhere follow
        self.names: list[str] = []  # of the outputs
        self.effects, self.outside = SideEffects(), OutsideReads()

    def _arguments(self) -> dict[int | str, tuple[Structure, list[Tensor]]]:
        """Each argument's structure and tensors, as they are now."""
        found: dict[int | str, tuple[Structure, list[Tensor]]] = {}
        for key, argument in (*enumerate(self._args), *sorted(self._kwargs.items())):
            tensors: list[Tensor] = []
            found[key] = flatten(argument, tensors), tensors
        return found

    def forward(self, watcher: OpWatcher) -> Any:
        """The model is left as it was."""
        with swapped_tensors(self._model, self._slots, self._state):
            try:
                tensor_class = type(self._state[0]) if self._state else Tensor
                reading = self.reads.recording(tensor_class, self._held)
                with reading, self.outside.watching(), watcher.loops.watching(), watcher:
                    return self._model(*self._args, **self._kwargs)
            finally:
                self._changes = MutationFinder(self.reads, self._parameters)

    @property
    def stray(self) -> list[str]:
        """What forward changed, and the compiled step will not."""
        return self._changes.stray

    def shared_containers(self) -> set[int]:
        """The ids of the containers that the caller can reach afterwards, among the arguments and the side effects."""
        found: set[int] = set()
        stack = [*self._args, *self._kwargs.values(), *(write.value for write in self._changes.writes)]
        while stack:
            if isinstance(item := stack.pop(), (*CONTAINERS, tuple)) and id(item) not in found:
                found.add(id(item))
                stack += item.values() if isinstance(item, dict) else item
        return found

    def collect(self, result: Any) -> list[Tensor]:
        """The tensors that leave the graph. This also sets the structures that put them back."""
        outputs: list[Tensor] = []
        self.structure = flatten(result, outputs)
        self.returned, self.names = len(outputs), _names(self.structure, "output")
        left: list[Tensor] = []
        labels: list[str] = []
        writes, arguments = [], {}
        for write in self._changes.writes:
            writes.append(write._replace(value=flatten_written(write.value, left)))
            labels += _names(writes[-1].value, f"output left in {write.label}")
        for key, (structure, tensors) in self._arguments().items():
            before, earlier = self._passed[key]
            if structure != before or list(map(id, tensors)) != list(map(id, earlier)):
                arguments[key] = renumbered(structure, len(left).__add__)
                left += tensors
                labels += _names(structure, f"output left in the argument {key}")
        if any(map(holds_sizes, (self.structure, *arguments.values(), *(write.value for write in writes)))):
            raise AutoshardError("forward returns or keeps a Python number that changes. Keep it in a tensor.")
        numbers = self._number(left, labels, outputs)
        self.effects.writes = [write._replace(value=renumbered(write.value, numbers.__getitem__)) for write in writes]
        self.effects.arguments = {key: renumbered(part, numbers.__getitem__) for key, part in arguments.items()}
        return outputs

    def _number(self, left: Sequence[Tensor], labels: Sequence[str], outputs: list[Tensor]) -> list[int]:
        """Where each tensor that was left will be found. Those that the graph has to make are added to `outputs`."""
        given = {id(tensor): index for index, tensor in enumerate(self._given)}
        made = {id(tensor): index for index, tensor in enumerate(outputs)}
        kept: dict[int, int] = {}
        for tensor, label in zip(left, labels, strict=True):
            if id(tensor) in self._parameters or not is_fake(tensor):
                kept[id(tensor)] = len(self.effects.kept)
                self.effects.kept.append(self._parameters.get(id(tensor), tensor))
            elif id(tensor) not in made and id(tensor) not in given:
                made[id(tensor)] = len(outputs)
                outputs.append(tensor)
                self.names.append(label)
        numbers = {key: len(outputs) + len(self.effects.kept) + index for key, index in given.items()}
        numbers |= {key: len(outputs) + index for key, index in kept.items()} | made
        return [numbers[id(tensor)] for tensor in left]

    def _only_appends(self, location: StateLocation) -> bool:
        name = location.label if location.key == "cell_contents" else location.key
        return name in self.reads.appended and name not in self.reads.used

    def settings(self, fed: Sequence[int], watcher: OpWatcher) -> GuardSet:
        """Guards on all that was read. `fed` numbers the slots, other than parameters, that the graph uses."""
        unsteady = self._changes.unsteady
        locations = {
            key: location for key, (location, value) in self.reads.locations.items() if id(value) not in unsteady
        }
        inputs: dict[tuple[int, str], StateLocation] = {}
        for slot in self._slots:
            inputs |= {
                (id(holder), key): StateLocation(holder, key, slot.name, AccessRoot.MODEL)
                for holder, key in slot.places
            }
        for index in fed:
            holder, key = self._slots[index].places[0]
            locations[id(holder), key] = inputs[id(holder), key]
        pinned: dict[int, Any] = watcher.real | {id(tensor): tensor for tensor in self.effects.kept}
        for write in self.effects.writes:
            if write.via is None:
                pinned[id(write.container)] = write.container
            elif write.appends and self._only_appends(write.via):
                # What it holds is of no concern, so a history that grows needs no new programs.
                locations[id(write.via.holder), write.via.key] = write.via._replace(
                    holder=_kind_at(write.via), key="value"
                )
        return GuardSet([*locations.values(), *self.outside.locations()], inputs, pinned, watcher.looked_into.values())


def _kind_at(location: StateLocation) -> ComputedValue:
    return ComputedValue(lambda: type(location.get()))


def _names(structure: Structure, name: str) -> list[str]:
    return [path for path, leaf in paths(structure, name) if isinstance(leaf, tree.TensorLeaf)]
