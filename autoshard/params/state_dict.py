"""A model's state dict, out of its shards and into them. An entry that autoshard does not manage is left as it is."""

from __future__ import annotations

import contextlib
import copyreg
import threading
import warnings
import weakref
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from autoshard._torch.overrides import local_shards, whole_tensors
from autoshard.capture.state import Slot
from autoshard.errors import AutoshardError, AutoshardWarning, show_names
from autoshard.graph.layout import replicated
from autoshard.graph.sizes import Shape
from autoshard.params.export import Conversion, convert_state, from_any, parameter_spec, shape_of, to_dtensor
from autoshard.params.quantised import PackedLayer, converted
from autoshard.params.redistribute import is_another_ranks
from autoshard.params.shard_spec import ShardSpec
from autoshard.params.sharded_tensor import as_whole, spec_of
from autoshard.params.weights import ModelWeights

_PATIENCE = 10  # seconds for which the first rank waits for the others
_exported: weakref.WeakKeyDictionary[ModelWeights, int] = weakref.WeakKeyDictionary()  # with the thread that asked


def make_whole(slots: Sequence[Slot]) -> None:
    """Only parameters are sharded. A buffer that was computed from one, such as a mask, is replaced by the whole."""
    for slot in slots:
        holder, key = slot.places[0]
        if slot.kind == "buffer" and spec_of(holder.get(key)):
            slot.assign(as_whole(slot.tensor))


@local_shards()
def entries(weights: ModelWeights, prefix: str = "") -> tuple[dict[str, Any], dict[str, ShardSpec]]:
    """The model's own state dict, with its tensors as they are, and the spec of each key that autoshard manages."""
    with contextlib.suppress(AutoshardError):  # by then the parameters that an FSDP has swapped out are back
        weights.current_parameters()
    make_whole(weights.slots)
    with weights.guards.lift(), whole_tensors():  # a hook may compute on the parameters
        state = weights.model.state_dict(prefix=prefix, keep_vars=True)
    whole = replicated(weights.comm.shape)
    by_id = {
        id(slot.tensor): parameter_spec(slot.tensor) or ShardSpec(slot.name, slot.tensor.shape, whole, weights.comm)
        for slot in weights.slots
        if slot.registered and slot.tensor is not None
    }
    return state, {key: by_id[id(value)] for key, value in state.items() if id(value) in by_id}


def export_state(weights: ModelWeights, convert: Conversion, prefix: str = "") -> dict[str, Any]:
    """All ranks must ask together."""
    if weights.has_shards:
        weights.steps.require_same(weights.comm, "making a state dict")
    state, specs = entries(weights, prefix)
    state.update(
        {key: value.detach() for key, value in state.items() if isinstance(value, Tensor) and key not in specs}
    )
    convert_state(state, specs, convert)
    return state


def sharded_state(weights: ModelWeights, prefix: str) -> dict[str, Any]:
    """DTensors, for which all ranks must ask. Scripts written for DDP ask on the first alone, and get an error."""
    if weights.has_shards and weights.comm.has_others:
        if message := _message_if_alone(weights, "ask for theirs"):
            raise AutoshardError(message)
        _exported[weights] = threading.get_ident()
        copyreg.pickle(DTensor, _reduce_dtensor)
    return export_state(weights, to_dtensor, prefix)


def _message_if_alone(weights: ModelWeights, deed: str) -> str:
    """On the first rank, return an error message if the others do not arrive. A barrier could hang in its place."""
    comm = weights.comm
    if comm.wait_for_all(deed, _PATIENCE * comm.leads) or not comm.leads:
        return ""
    return (
        f"A state dict holds only this rank's shards, and the other ranks did not {deed} within {_PATIENCE} s. "
        "For one file with the whole model, call full_state_dict(rank=0) on all ranks and save that, or use "
        "autoshard.save. If the others are only slow, call torch.distributed.barrier() first."
    )


def _reduce_dtensor(tensor: DTensor) -> Any:
    """Pickles a DTensor as torch does. A model's shards, or copies of them, make a whole only if all ranks save.

    An error here would leave the others in the barrier that follows such a save. All ranks get it at their next call.
    """
    is_shard = not all(placement.is_replicate() for placement in tensor.placements)
    for weights, thread in list(_exported.items()) if is_shard else ():
        if thread == threading.get_ident() and not weights.saves.has_pickled and _is_shard_of(weights, tensor):
            weights.saves.has_pickled = True
            if message := _message_if_alone(weights, "save theirs"):
                weights.saves.fail_at_exit(message)
                warnings.warn(message, AutoshardWarning, stacklevel=2)
    return tensor.__reduce_ex__(2)


def _is_shard_of(weights: ModelWeights, tensor: DTensor) -> bool:
    return tensor.device_mesh == weights.comm.mesh and any(tensor.shape == slot.shape for slot in weights.sharded())


def check_fit(
    source: str, wanted: Mapping[str, Shape | None], given: Mapping[str, Shape | None], strict: bool
) -> tuple[list[str], list[str]]:
    """The missing and the unexpected keys."""
    missing, unexpected = [key for key in wanted if key not in given], [key for key in given if key not in wanted]
    faults = [
        f"size mismatch for {key}, which is {given[key]} there and {shape} in the model"
        for key, shape in wanted.items()
        if shape is not None and given.get(key, shape) != shape
    ][:3]
    if strict:
        faults += [
            f"{kind} key(s) {show_names(keys)}"
            for kind, keys in (("Missing", missing), ("Unexpected", unexpected))
            if keys
        ]
    if faults:
        raise AutoshardError(f"{source} does not fit the model: {'; '.join(faults)}. Nothing was loaded.")
    return missing, unexpected


def _check_own(given: Mapping[str, Any]) -> None:
    if foreign := [key for key, value in given.items() if is_another_ranks(value)]:
        raise AutoshardError(
            f"The state dict holds another rank's shards of {show_names(foreign)}: state_dict() gives each rank only "
            "its own. Save full_state_dict(), or use autoshard.save. Nothing was loaded."
        )


def fit_state(weights: ModelWeights, given: dict[str, Any], prefix: str) -> None:
    """Make the given tensors lie as the model's do, for torch to copy them in. All ranks must call this together."""
    specs = entries(weights, prefix)[1]
    weights.comm.run_or_raise_on_all(lambda: _check_own({key: given.get(key) for key in specs}))
    convert_state(given, specs, from_any)


@local_shards()
@torch.no_grad()
def load_state(weights: ModelWeights, given: Mapping[str, Any], strict: bool) -> tuple[list[str], list[str]]:
    """Whole tensors and DTensors alike. All ranks must call this together."""
    weights.comm.barrier("load_state_dict")
    state, specs = entries(weights)
    given = weights.comm.run_or_raise_on_all(lambda: converted(weights.model, given, PackedLayer.from_library))

    def check() -> tuple[list[str], list[str]]:
        if not isinstance(given, Mapping):
            raise AutoshardError(f"A state dict must be a mapping, not a {type(given).__name__}.")
        if blank := [key for key in specs if getattr(given.get(key), "is_meta", False)]:
            raise AutoshardError(f"The state dict has no values for {show_names(blank)}: they are on meta.")
        wanted = {key: shape_of(value) for key, value in state.items()}
        return check_fit("The state dict", wanted, {key: shape_of(value) for key, value in given.items()}, strict)

    unmatched = weights.comm.run_or_raise_on_all(check)
    try:
        weights.comm.run_or_raise_on_all(lambda: _check_own(given))
    except AutoshardError:
        weights.saves.clear()  # this error reports a save that one rank made alone
        raise
    weights.note_loaded(given.keys())
    for spec, key in {spec: key for key, spec in specs.items() if key in given}.items():  # one for each tied weight
        state[key].copy_(from_any(given[key], spec))
    if rest := OrderedDict((key, given[key]) for key in state if key in given and key not in specs):
        rest._metadata = getattr(given, "_metadata", None)  # type: ignore[attr-defined]  # the modules' versions
        with weights.guards.lift(), whole_tensors():
            weights.model.load_state_dict(rest, strict=False)
    return unmatched
