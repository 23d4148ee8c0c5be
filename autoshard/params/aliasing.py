"""Refuses parameters that another model, DDP or FSDP holds too, where sharding them would pull the two apart."""

from __future__ import annotations

import gc
import sys
import traceback
import weakref
from collections.abc import Collection, Iterable, Sequence
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.weak import WeakIdKeyDictionary

from autoshard.capture.state import Slot
from autoshard.compile.backends import overlapping
from autoshard.errors import AutoshardError
from autoshard.params.sharded_tensor import ShardedParameter

_OURS = {  # by the package of the stock class
    "transformers": "autoshard.integrations.transformers.AutoshardTrainer, or to a Trainer with AutoshardMixin",
    "accelerate": "autoshard.integrations.accelerate.AutoshardAccelerator",
    "lightning": "a Trainer with strategy=autoshard.integrations.lightning.AutoshardStrategy()",
}
_OURS["pytorch_lightning"] = _OURS["lightning"]


class Holder(Protocol):
    """A parallelized model's weights."""

    def wrapped_in(self, wrapper: str, parameters: Collection[Tensor], ranks: Collection[int] | None) -> None: ...


_holders = WeakIdKeyDictionary()  # for each parameter, the models that have it
_shards = WeakIdKeyDictionary()  # the names of the parameters that are no longer whole, also once their model is gone
_hook: list[Any] = []


def _one_model(name: str) -> str:
    return (
        "Put both models into one nn.Module and parallelize that, or keep it whole in both, with Replicate() on every "
        f"axis in constraints[{name!r}]."
    )


def check_unclaimed(slots: Sequence[Slot]) -> None:
    for slot in slots:
        if slot.tensor in _shards:
            raise AutoshardError(
                f"{slot.name} holds only a shard, since another parallelized model has it as {_shards[slot.tensor]}. "
                f"{_one_model(slot.name)}"
            )


def check_alone(holder: Holder, cut: Collection[Slot]) -> None:
    """For parameters that will no longer be plain whole tensors."""
    for slot in cut:
        if any(other is not holder for other in _holders.get(slot.tensor, ())):
            raise AutoshardError(
                f"{slot.name} is a parameter of another parallelized model too, so it cannot be sharded. "
                f"{_one_model(slot.name)}"
            )


def record(holder: Holder, slots: Sequence[Slot], cut: Collection[Slot]) -> None:
    for slot in slots:
        _holders.setdefault(slot.tensor, weakref.WeakSet()).add(holder)
        if slot in cut:
            _shards[slot.tensor] = slot.name
        else:
            _shards.pop(slot.tensor, None)
    if not _hook:
        _hook.append(nn.modules.module.register_module_module_registration_hook(_on_child))


def _tell(parameters: Iterable[Tensor], ranks: Collection[int]) -> None:
    held: dict[Holder, list[Tensor]] = {}
    for parameter in parameters:
        for holder in _holders.get(parameter, ()):
            held.setdefault(holder, []).append(parameter)
    if held and len(ranks) > 1:
        refuse_stock_trainer("prepare_model", "_setup_model", "setup_module")
    for holder, own in held.items():
        holder.wrapped_in("DistributedDataParallel", set(own), ranks)


def _on_child(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """DDP takes its module just before it overwrites every rank's parameters with the first rank's."""
    if child is not None and isinstance(parent, DistributedDataParallel):
        kept = [p for key, p in child.named_parameters() if key not in parent.parameters_to_ignore]
        _tell(kept, dist.get_process_group_ranks(parent.process_group))


def fsdp_around(model: nn.Module) -> str | None:
    """The name of an FSDP that has put its own tensors in place of some of the model's parameters."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp is None:
        return None
    ours = {id(module._parameters) for module in model.modules() if module._parameters}
    for item in gc.get_objects():
        is_fsdp = issubclass(type(item), fsdp.FSDPModule | fsdp.FullyShardedDataParallel)
        if is_fsdp and any(id(module._parameters) in ours for module in item.modules()):
            return "FSDP (fully_shard)" if isinstance(item, fsdp.FSDPModule) else "FSDP (FullyShardedDataParallel)"
    return None


def remove_fsdp_hooks(model: nn.Module) -> None:
    """These would swap its tensors in again for every state dict."""
    for module in model.modules():
        for hooks in (module._state_dict_pre_hooks, module._load_state_dict_pre_hooks):
            for key, hook in list(hooks.items()):
                if getattr(hook, "__module__", "").startswith("torch.distributed.fsdp"):
                    del hooks[key]


def check_separate(slots: Sequence[Slot]) -> list[tuple[Tensor, str]]:
    """Each tensor gets memory of its own, so two that share theirs would no longer change together.

    Returns the buffers that share a parameter's, each with the error for a graph that reads it.
    """
    aliases = []
    kinds = Tensor, nn.Parameter, ShardedParameter
    real = [slot for slot in slots if type(slot.tensor) in kinds and not slot.tensor.is_meta]
    real = [slot for slot in real if slot.tensor.layout == torch.strided and slot.tensor.grad_fn is None]
    real = [slot for slot in real if all(slot.tensor.stride())]  # an expanded one only stands in for values to come
    suspects = [real[index] for index in sorted(overlapping([slot.tensor for slot in real]))]
    for first in suspects:
        for second in suspects if first.kind == "parameter" and first.tensor.requires_grad else ():
            if second is not first and _share_elements(first.tensor, second.tensor):
                message = (
                    f"{first.name} and {second.name} share memory, and would not once they are sharded. To tie them, "
                    "make them one nn.Parameter, and take any transpose or slice in forward. Otherwise clone one."
                )
                if second.kind == "parameter":
                    raise AutoshardError(message)
                aliases.append((second.tensor, message))
    return aliases


def _share_elements(first: Tensor, second: Tensor) -> bool:
    """Two views may interleave without touching, as the columns of one matrix do."""
    storage = first.untyped_storage()
    if second.untyped_storage() is not storage or first.itemsize != second.itemsize:
        start, other = storage.data_ptr(), second.untyped_storage()
        return start < other.data_ptr() + other.nbytes() and other.data_ptr() < start + storage.nbytes()
    taken = torch.zeros(storage.nbytes() // first.itemsize, dtype=torch.bool, device="cpu")
    taken.as_strided(first.shape, first.stride(), first.storage_offset()).fill_(True)
    return bool(taken.as_strided(second.shape, second.stride(), second.storage_offset()).any())


def refuse_stock_trainer(*functions: str) -> None:
    """Raise if a framework's function of one of these names is among the callers. The outermost framework is named."""
    callers = [
        (frame.f_globals.get("__name__", "").partition(".")[0], frame.f_code.co_name)
        for frame, _ in traceback.walk_stack(sys._getframe())
    ]
    callers = [(package, name) for package, name in callers if package in _OURS]
    if any(name in functions for _, name in callers):
        package = callers[-1][0]
        raise AutoshardError(
            f"The model is parallelized already, and {package} would wrap it in DDP too, which gives wrong gradients. "
            f"Leave auto_parallelize out, and pass the original model to {_OURS[package]}."
        )
