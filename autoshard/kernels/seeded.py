"""Runs a random op as a pure function of the step's seed, the op's place in the graph and the shard's in the mesh.

Replicas so draw the same numbers and shards different ones, and recomputing the op gives its first result again.
"""

from __future__ import annotations

import functools
import hashlib
import json
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from autoshard.graph.ir import Node, Value
from autoshard.graph.sizes import Size, map_sizes
from autoshard.kernels import attention

_library = torch.library.Library("autoshard", "FRAGMENT")
# `seed` is on the CPU: the step's seed, then this rank's coordinates, of which those on `axes` count.
_library.define("seeded(Tensor seed, int site, int[] axes, str call, Tensor[] tensors, SymInt[] sizes) -> Tensor[]")
# The seed under which each site draws what the site `offset` further on would. A block's copies so share one graph.
_library.define("shifted_seed(Tensor seed, int offset) -> Tensor")
# The seeds of several sites, for kernels that draw numbers themselves.
_library.define("seeds(Tensor seed, int[] sites, int[] axes, Device device) -> Tensor")


SEEDED, SHIFTED_SEED = torch.ops.autoshard.seeded.default, torch.ops.autoshard.shifted_seed.default


def is_random(node: Node) -> bool:
    if node.target is attention.FORWARD:
        return bool(node.argument("dropout_p"))
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def describe(node: Node) -> str:
    """The `call` argument for this node. Its tensors, and its sizes that change, are passed beside it."""

    def encode(item: Any) -> dict[str, str]:
        if isinstance(item, Value):
            return {"is": "tensor"}
        if isinstance(item, Size):
            return {"is": "size"}
        return {"is": "device" if isinstance(item, torch.device) else "name", "text": str(item)}

    return json.dumps([str(node.target), node.args, node.kwargs], default=encode)


@functools.lru_cache(maxsize=4096)
def parse(call: str) -> Node:
    """The inverse of `describe`, but for the tensors' metadata."""

    def decode(item: dict[str, Any]) -> Any:
        if item.get("is") == "tensor":
            return Value((), torch.float32, torch.device("meta"))
        if item.get("is") == "size":
            return Size(1, ())
        if item.get("is") == "device":
            return torch.device(item["text"])
        return getattr(torch, item["text"].removeprefix("torch.")) if item.get("is") == "name" else item

    name, args, kwargs = json.loads(call, object_hook=decode)
    return Node(functools.reduce(getattr, name.split("."), torch.ops), tuple(args), kwargs, [])


def with_sizes(arguments: Any, sizes: Sequence[Any]) -> Any:
    """The arguments of a parsed call, with the sizes that were passed beside it."""
    supply = iter(sizes)
    return map_sizes(arguments, lambda _: next(supply)) if sizes else arguments


def _call(
    seed: Tensor, site: int, axes: Sequence[int], call: str, tensors: Sequence[Tensor], sizes: Sequence[int]
) -> list[Tensor]:
    node = parse(call)
    if node.target.namespace != "autoshard" or "attention" not in str(node.target):  # which draws by position
        tensors = [tensor.contiguous() for tensor in tensors]  # the draws must not depend on strides
    args, kwargs = with_sizes(node.bind(tensors), sizes)
    result = node.target(*args, **kwargs)
    return [result] if isinstance(result, Tensor) else [tensor for tensor in result if tensor is not None]


def _site_seed(seed: Tensor, site: int, axes: Sequence[int]) -> int:
    step, *coordinates = seed.tolist()
    digest = hashlib.blake2b(repr((step + site, [coordinates[axis] for axis in axes])).encode(), digest_size=7).digest()
    return int.from_bytes(digest)


def _seeded(
    seed: Tensor, site: int, axes: Sequence[int], call: str, tensors: Sequence[Tensor], sizes: Sequence[int]
) -> list[Tensor]:
    device = parse(call).kwargs.get("device") or (tensors[0] if tensors else seed).device
    generator = torch.default_generator
    if device.type == "cuda":
        generator = torch.cuda.default_generators[torch.cuda.current_device() if device.index is None else device.index]
    state = generator.get_state()
    generator.manual_seed(_site_seed(seed, site, axes))
    try:
        return _call(seed, site, axes, call, tensors, sizes)
    finally:
        generator.set_state(state)


def _seeds(seed: Tensor, sites: Sequence[int], axes: Sequence[int], device: torch.device) -> Tensor:
    seeds = torch.tensor([_site_seed(seed, site, axes) for site in sites], device="cpu")
    if device.type == "cuda":
        return seeds.pin_memory().to(device, non_blocking=True)  # any other copy would wait for the device
    return seeds.to(device)


def _fake_seeds(seed: Tensor, sites: Sequence[int], axes: Sequence[int], device: torch.device) -> Tensor:
    return seed.new_empty(len(sites), device=device)


def _shifted_seed(seed: Tensor, offset: int) -> Tensor:
    step, *coordinates = seed.tolist()
    return seed.new_tensor([step + offset, *coordinates])


_library.impl("shifted_seed", _shifted_seed, "CompositeExplicitAutograd")
torch.library.register_fake("autoshard::shifted_seed", lambda seed, offset: torch.empty_like(seed), lib=_library)
_library.impl("seeds", _seeds, "CompositeExplicitAutograd")
torch.library.register_fake("autoshard::seeds", _fake_seeds, lib=_library)
_library.impl("seeded", _seeded, "CompositeExplicitAutograd")
torch.library.register_fake("autoshard::seeded", _call, lib=_library)
