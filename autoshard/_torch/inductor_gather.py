"""An out-of-place all-gather, which Inductor compiles in place of `all_gather_into_tensor_out`.

Inductor treats the `out` variant as an in-place collective. Its wait then does not count as a read of the operand, and
another kernel may get the operand's memory while the all-gather still reads it. Torch's own out-of-place all-gather is
unsafe on gloo (see `Groups.gathers_into_buffer`).
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from autoshard._torch.distributed import functional


def _new_result(part: Tensor, ranks: int, group: str) -> Tensor:
    return part.new_empty([ranks * part.shape[0], *part.shape[1:]])


def _start(part: Tensor, ranks: int, group: str) -> Tensor:
    return functional.all_gather_into_tensor_out.default(part, ranks, group, out=_new_result(part, ranks, group))


_library = torch.library.Library("autoshard", "FRAGMENT")
_library.define("all_gather(Tensor part, int ranks, str group) -> Tensor")
_library.impl("all_gather", _start, "CompositeExplicitAutograd")
torch.library.register_fake("autoshard::all_gather", _new_result, lib=_library)
ALL_GATHER = torch.ops.autoshard.all_gather.default


@functools.cache
def register_all_gather() -> dict[Any, Callable[..., Tensor]]:
    """Register the op as a collective with Inductor, and return the decomposition that puts it into a graph."""
    from torch._inductor import ir, lowering

    @lowering.register_lowering(ALL_GATHER)
    def lower(part: Any, ranks: int, group: str) -> Any:
        part = ir.ExternKernel.require_contiguous(part)
        started: Any = ir._CollectiveKernel.create_out_of_place(ALL_GATHER, part, ranks, group)
        return ir.TensorBox.create(started)

    def decompose(part: Tensor, ranks: int, group: str, *, out: Tensor) -> Tensor:
        return ALL_GATHER(part, ranks, group)  # our graphs read `out` only through the op's result

    return {functional.all_gather_into_tensor_out.default: decompose}
