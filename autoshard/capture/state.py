"""Finds a model's tensors, and lends the model others for the length of a trace."""

from __future__ import annotations

import contextlib
from collections import OrderedDict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from torch import Tensor, nn

from autoshard.graph.layout import Shard
from autoshard.graph.sizes import Shape

_CONTAINERS = (dict, OrderedDict, list)  # hooks that forward installs are in ordered dicts


@dataclass(eq=False)
class Slot:
    """A slot is one parameter, buffer or plain tensor attribute, with every place in the model that holds it."""

    kind: Literal["parameter", "buffer"]
    shape: Shape  # whole, also once the tensor holds only a shard
    names: list[str] = field(default_factory=list)
    places: list[tuple[dict[str, Any], str]] = field(default_factory=list)
    registered: bool = True  # false for a plain attribute
    rows: Shard | None = None  # for a tensor that forward left with this rank's rows, how those lie in the whole

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def tensor(self) -> Tensor:
        holder, key = self.places[0]
        return holder[key]

    def assign(self, tensor: Tensor) -> None:
        for holder, key in self.places:
            holder[key] = tensor


def needs_gradient(tensor: Tensor) -> bool:
    """A tensor that an earlier call left on a module no longer does once that call's backward pass has run."""
    node = getattr(tensor.grad_fn, "source", tensor.grad_fn)
    return tensor.requires_grad and not getattr(node, "is_spent", False)


def find_slots(model: nn.Module, ignored: Collection[nn.Module] = ()) -> list[Slot]:
    """Parameters come first, in the order of `named_parameters()`."""
    skipped = {inner for module in ignored for inner in module.modules()}
    modules = [pair for pair in model.named_modules(remove_duplicate=False) if pair[1] not in skipped]
    slots: dict[int, Slot] = {}
    for store in ("_parameters", "_buffers", "__dict__"):
        for prefix, module in modules:
            holder = getattr(module, store)
            for key, tensor in holder.items():
                if not isinstance(tensor, Tensor):
                    continue
                if id(tensor) not in slots:
                    kind: Any = "parameter" if store == "_parameters" else "buffer"
                    slots[id(tensor)] = Slot(kind, tuple(tensor.shape), registered=store != "__dict__")
                slots[id(tensor)].names.append(f"{prefix}.{key}" if prefix else key)
                slots[id(tensor)].places.append((holder, key))
    return list(slots.values())


@contextlib.contextmanager
def swapped_tensors(model: nn.Module, slots: Sequence[Slot], tensors: Sequence[Tensor]) -> Iterator[None]:
    """Afterwards every attribute of the modules is as before."""
    saved = [
        (holder, holder.copy())
        for module in model.modules()
        for holder in (vars(module), *(item for item in vars(module).values() if type(item) in _CONTAINERS))
    ]
    try:
        for slot, tensor in zip(slots, tensors, strict=True):
            slot.assign(tensor)
        yield
    finally:
        for holder, before in saved:
            if isinstance(holder, list):
                holder[:] = before
            else:
                holder.clear()
                holder.update(before)
