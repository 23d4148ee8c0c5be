"""Plain tensors that differ between ranks, such as those of ignored modules.

The first rank's copy is stored under the usual key, and any other that differs from it under `rank.<rank>.<key>`.
"""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Mapping

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from autoshard.comm.object_collectives import ObjectCollectives

_PREFIX = "rank."


def _digest(tensor: Tensor) -> tuple[object, ...]:
    data = tensor.detach().cpu().resolve_conj().contiguous().view(-1)
    content = hashlib.sha256(data.view(torch.uint8).numpy().data).digest() if data.numel() else b""
    return tuple(tensor.shape), tensor.dtype, content


def alike(first: Tensor, second: Tensor) -> bool:
    """Whether this rank's parts hold the same values, NaNs included."""
    first, second = (tensor.to_local() if isinstance(tensor, DTensor) else tensor for tensor in (first, second))
    return torch.equal(first, second) or _digest(first) == _digest(second)


def set_apart(comm: ObjectCollectives, tensors: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], list[str]]:
    """The tensors under the keys to store them by, and the first rank's keys that this rank lacks.

    All ranks must ask together.
    """
    plain = [key for key, tensor in tensors.items() if comm.size > 1 and not isinstance(tensor, DTensor)]
    ours = comm.run_or_raise_on_all(lambda: {key: _digest(tensors[key]) for key in plain})
    first = comm.from_first(ours)
    own = {key: f"{_PREFIX}{comm.rank}.{key}" for key in ours if ours[key] != first.get(key)}
    return {own.get(key, key): tensor for key, tensor in tensors.items()}, [key for key in first if key not in ours]


def as_seen_by(rank: int, stored: Collection[str], absent: Collection[str]) -> dict[str, str]:
    """Each key that this rank saved, and the one that it is stored by."""
    prefix, lacked = f"{_PREFIX}{rank}.", set(absent)
    shared = {key: key for key in stored if not key.startswith(_PREFIX) and key not in lacked}
    return shared | {key.removeprefix(prefix): key for key in stored if key.startswith(prefix)}


def differing(stored: Collection[str]) -> list[str]:
    """The keys that have more than one copy."""
    return list(dict.fromkeys(key.split(".", 2)[2] for key in stored if key.startswith(_PREFIX)))
