"""Takes over `flex_attention` once it has checked its arguments, where it would start a compiler of its own."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

from torch import Tensor
from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex
from torch.nn.attention import flex_attention as flex

_ONE_BLOCK = 2**30  # the size of the block that torch makes when there is no mask


class FlexCall(NamedTuple):
    """The arguments of `flex_attention`. The two functions are None where they change nothing."""

    q: Tensor
    k: Tensor
    v: Tensor
    scale: float
    score_mod: Callable[..., Tensor] | None
    mask_mod: Callable[..., Tensor] | None
    block_size: tuple[int, int]
    partial_blocks: tuple[Tensor, Tensor] | None  # their number in each row, and their columns
    full_blocks: tuple[Tensor, Tensor] | None


def over_all_indices(function: Callable[..., Tensor], prefix: tuple[int, ...] = ()) -> Callable[..., Tensor]:
    """Makes a `mask_mod`, or with a `prefix` of (0,) a `score_mod`, take a vector for each of the four indices."""

    def call(*args: Tensor) -> Tensor:
        with TransformGetItemToIndex():
            return flex._vmap_for_bhqkv(function, prefix=prefix)(*args)  # type: ignore[no-any-return]

    return call


@contextlib.contextmanager
def flex_replaced(attend: Callable[[FlexCall], tuple[Tensor, Tensor, Tensor]]) -> Iterator[None]:
    """`attend` gives the output, and the log-sum-exp and the maximum of each query's scores."""

    def op(
        q: Tensor, k: Tensor, v: Tensor, score_mod: Any, mask: Any, scale: float, options: Any
    ) -> tuple[Tensor, ...]:
        block_size, mask_mod = mask[-3:-1], mask[-1]
        call = FlexCall(
            q, k, v, scale,
            None if score_mod is flex._identity else score_mod,
            None if mask_mod is flex.noop_mask else mask_mod,
            block_size,
            None if block_size == (_ONE_BLOCK, _ONE_BLOCK) else mask[2:4],
            None if mask[4] is None else mask[4:6],
        )  # fmt: skip
        out, lse, most = attend(call)
        return out, lse / math.log(2), most / math.log(2)

    with (
        mock.patch.object(flex, "flex_attention_hop", op),
        mock.patch.object(flex, "_FLEX_ATTENTION_DISABLE_COMPILE_DEBUG", True, create=True),
        mock.patch.object(flex, "_validate_device", lambda *tensors: None),  # a plan may be for another device
    ):
        yield
