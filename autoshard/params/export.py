"""The export and the import of named tensors, for every way to save or load a model or an optimizer.

`convert_state` applies one conversion to a state dict. `to_dtensor` exports for `state_dict()` and for checkpoints,
`to_host` exports for files that hold whole tensors, and `from_any` imports either form. A conversion takes a tensor and
the spec of its place in the model, and all ranks must call it together. A plain tensor is always a whole one.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.utils.weak import WeakIdKeyDictionary

from autoshard._torch.overrides import local_shards
from autoshard._torch.tensors import dtensor_like
from autoshard.graph.placements import is_plain
from autoshard.graph.sizes import Shape
from autoshard.params.redistribute import chunk_of, pad, placements_of, trim, whole_of
from autoshard.params.shard_spec import ShardSpec
from autoshard.params.sharded_tensor import ShardedTensor, shard_like, spec_of, with_spec

Conversion = Callable[[Tensor, ShardSpec], Any]
DTENSOR_SPECS = WeakIdKeyDictionary()  # for the parameters under dtensor_params=True, which cannot carry their own


def parameter_spec(parameter: Tensor) -> ShardSpec | None:
    """How it lies, if it is a parallelized model's."""
    return spec_of(parameter) or DTENSOR_SPECS.get(parameter)


def shape_of(value: object) -> Shape | None:
    """The whole shape, or None for an entry that is not a tensor."""
    return tuple((spec_of(value) or value).shape) if isinstance(value, Tensor) else None


@local_shards()
def convert_state(state: dict[str, Any], specs: Mapping[str, ShardSpec], convert: Conversion) -> None:
    """Replace each tensor that has a spec, in `specs` or of its own. Tied keys share one result."""
    made: dict[object, Any] = {}
    for key, value in state.items():
        if isinstance(value, Tensor) and (spec := specs.get(key) or spec_of(value)):
            tie = spec, value.untyped_storage() if spec_of(value) else id(value)  # torch detaches each key's apart
            if tie not in made:
                made[tie] = convert(value, spec)
            state[key] = made[tie]


@local_shards()
def to_whole(value: Tensor, spec: ShardSpec) -> Tensor:
    """The whole tensor, which shares the memory of one that was whole already."""
    if not isinstance(value, ShardedTensor | DTensor):
        return value.detach()
    spec = spec_of(value) or spec
    return spec.gather(to_shard(value, spec), "gathering, as for a state dict, the whole")


def to_host(value: Tensor, spec: ShardSpec, keep: bool = True) -> Tensor:
    """A whole copy in host memory. A rank that does not `keep` it only helps to gather it, and gets an empty tensor."""
    whole = to_whole(value, spec)
    is_new = bool(spec.indices) and whole.untyped_storage().nbytes() == whole.nbytes  # gathered, and without padding
    return whole.to("cpu", copy=not is_new) if keep else whole.new_empty(0, device="cpu")


@local_shards()
def to_dtensor(value: Tensor, spec: ShardSpec) -> Tensor:
    """A DTensor in the original size and element order. It is a view of the shard if torch can describe the layout."""
    if isinstance(value, DTensor):
        return value.detach()
    if _is_plain(spec):
        return _dtensor(shard_like(spec, value)[tuple(map(slice, _chunk_shape(spec)))], spec)
    return _dtensor(to_whole(value, spec)[chunk_of(spec.shape, spec.layout, spec.comm)].clone(), spec)


def empty_dtensor(spec: ShardSpec, dtype: torch.dtype) -> Tensor:
    """One that lies as `to_dtensor` would give it, to read into."""
    return _dtensor(torch.empty(_chunk_shape(spec), dtype=dtype, device=spec.device), spec)


@local_shards()
def to_shard(value: Tensor, spec: ShardSpec) -> Tensor:
    """This rank's plain shard, with its padding. That of a whole tensor is a copy, on the spec's device."""
    if isinstance(value, ShardedTensor):
        return shard_like(spec, value)
    value = value.detach()
    if isinstance(value, DTensor):
        if (value.device_mesh, value.placements) == (spec.comm.mesh, placements_of(spec.layout)) and _is_plain(spec):
            return pad(value.to_local(), spec.local_shape)
        value = whole_of(value, spec.comm)
    return spec.cut(value).to(spec.device, copy=not spec.indices, memory_format=torch.contiguous_format)


def from_shard(shard: Tensor, spec: ShardSpec) -> Tensor:
    """A plain shard as users get it: a DTensor, a `ShardedTensor`, or a plain tensor if it is whole."""
    if spec.is_dtensor:
        return _dtensor(trim(shard, _chunk_shape(spec)), spec)
    return with_spec(shard, spec) if spec.is_sharded else shard


def from_any(value: Tensor, spec: ShardSpec) -> Tensor:
    """A tensor of any type and layout, made to lie as the spec says. Another shape is left for torch to refuse."""
    if shape_of(value) != spec.shape:
        return value
    shard = to_shard(value, spec)
    return from_shard(shard if shard.is_meta else shard.to(spec.device), spec)


def _is_plain(spec: ShardSpec) -> bool:
    return is_plain(tuple(spec.shape), spec.layout, spec.comm.shape)


def _chunk_shape(spec: ShardSpec) -> Shape:
    return tuple(span.stop - span.start for span in chunk_of(spec.shape, spec.layout, spec.comm))


def _dtensor(part: Tensor, spec: ShardSpec) -> Tensor:
    stride = torch.empty(spec.shape, device="meta").stride()
    given = part if part.device.type == spec.comm.device.type else part.to("meta")  # or torch would move it there
    made = DTensor.from_local(given, spec.comm.mesh, placements_of(spec.layout), shape=spec.shape, stride=stride)
    return made if given is part else dtensor_like(made, part)
