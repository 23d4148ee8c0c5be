"""Summarises a boolean attention mask as the range of keys that each query sees, and brings that to the host.

The mask is a program of pointwise ops on `sources`. A source has the mask's four dimensions, usually with a size of 1
for the queries or for the keys. One with a fifth dimension is a table that the program looks up by key.
"""

from __future__ import annotations

import collections
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from autoshard.kernels import row_program

_library = torch.library.Library("autoshard", "FRAGMENT")
# For each query: the first key that it sees, the one after the last, and 1 if it sees all between them.
_library.define("mask_spans(Tensor[] sources, str program, SymInt queries, SymInt keys) -> Tensor")
# Copies the spans of several masks to the host, with one wait for the device.
_library.define("read_spans(Tensor[] spans) -> Tensor[]")
# The same for a mask that depends on no input, which is read only the first time. Its values follow from its `name`,
# the `sizes` and this rank's coordinates on `axes`, which `seed` holds.
_library.define("read_constant_spans(Tensor spans, Tensor seed, int[] axes, str name, SymInt[] sizes) -> Tensor")
SPANS = torch.ops.autoshard.mask_spans.default
READ, READ_CONSTANT = torch.ops.autoshard.read_spans.default, torch.ops.autoshard.read_constant_spans.default
BYTES_PER_ENTRY = 10  # while a tile of a mask is built: some booleans, and the numbers made from them

_ALL, _MOST_CONSTANTS = slice(None), 64
_constants: collections.OrderedDict[Hashable, Tensor] = collections.OrderedDict()


def tile_shape(device_type: str) -> tuple[int, int]:
    """The most queries and keys for which a mask is built at once."""
    return (256, 1024) if device_type == "cpu" else (2048, 4096)


def is_dense(shape: Sequence[int]) -> bool:
    """Whether a source of this shape has an entry for each pair of a query and a key."""
    return shape[2] != 1 and shape[3] != 1


def visible(sources: Sequence[Tensor], program: str, *index: slice) -> Tensor:
    """Builds that part of the mask. The result may have a size of 1 on any dimension."""
    cut = [t[tuple(part if size > 1 else _ALL for part, size in zip(index, t.shape, strict=False))] for t in sources]
    ((_, mask),) = row_program.eager_program(program, sources[0].device).run(cut, 0, sources[0].device)
    return mask


def _empty_spans(sources: Sequence[Tensor], program: str, queries: int, keys: int) -> Tensor:
    rows, heads = torch.broadcast_shapes(*(tensor.shape[:2] for tensor in sources))
    return sources[0].new_empty((rows, heads, queries, 3), dtype=torch.int32)


def _spans(sources: Sequence[Tensor], program: str, queries: int, keys: int) -> Tensor:
    spans, (height, width) = _empty_spans(sources, program, queries, keys).zero_(), tile_shape(sources[0].device.type)
    spans[..., 0].fill_(keys)
    for top in range(0, queries, height):
        first, end, count = spans[:, :, top : top + height].unbind(-1)
        for left in range(0, keys, width):
            seen = visible(sources, program, _ALL, _ALL, slice(top, top + height), slice(left, left + width))
            # Numbering the tile's keys from either end turns both searches into a maximum over 16-bit integers.
            numbers = torch.arange(1, min(width, keys - left) + 1, dtype=torch.int16, device=spans.device)
            last, from_end = ((seen * order).amax(-1).int() for order in (numbers, numbers.flip(0)))
            first.copy_(first.minimum(torch.where(last > 0, left + len(numbers) - from_end, keys)))
            end.copy_(torch.where(last > 0, left + last, end))
            count.add_(seen.expand(*seen.shape[:3], len(numbers)).sum(-1, dtype=torch.int16))
        count.eq_(end - first)
    return spans


def _read(spans: Sequence[Tensor]) -> list[Tensor]:
    parts = torch.cat([tensor.flatten() for tensor in spans]).cpu().split([tensor.numel() for tensor in spans])
    return [part.view(like.shape).clone() for part, like in zip(parts, spans, strict=True)]


def _read_constant(spans: Tensor, seed: Tensor, axes: Sequence[int], name: str, sizes: Sequence[int]) -> Tensor:
    _, *coordinates = seed.tolist()
    key = name, *sizes, *(coordinates[axis] for axis in axes)
    _constants[key] = _constants.pop(key) if key in _constants else _read([spans])[0]
    if len(_constants) > _MOST_CONSTANTS:
        _constants.popitem(last=False)
    return _constants[key].clone()


def _on_host(spans: Tensor) -> Tensor:
    return spans.new_empty(spans.shape, device="cpu")


_library.impl("mask_spans", _spans, "CompositeExplicitAutograd")
_library.impl("read_spans", _read, "CompositeExplicitAutograd")
_library.impl("read_constant_spans", _read_constant, "CompositeExplicitAutograd")
torch.library.register_fake("autoshard::mask_spans", _empty_spans, lib=_library)
torch.library.register_fake("autoshard::read_spans", lambda spans: list(map(_on_host, spans)), lib=_library)
torch.library.register_fake("autoshard::read_constant_spans", lambda spans, *_: _on_host(spans), lib=_library)
