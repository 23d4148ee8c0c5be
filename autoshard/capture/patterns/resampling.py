"""Pooling and resampling functions that torch traces for one size only, in terms of others that it traces for all."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

aten = torch.ops.aten


def _changes(sizes: Sequence[Any]) -> bool:
    return any(isinstance(size, torch.SymInt) for size in sizes)


def _with_height(setting: Any, height: int) -> list[Any]:
    return [height, *setting] if isinstance(setting, Sequence) else [height, setting]


def _max_pool1d(
    x: Tensor, kernel_size: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1, ceil_mode: bool = False
) -> Tensor:
    window = [
        _with_height(*pair) for pair in ((kernel_size, 1), (stride or kernel_size, 1), (padding, 0), (dilation, 1))
    ]
    return aten.max_pool2d.default(x.unsqueeze(-2), *window, ceil_mode).squeeze(-2)


def _bicubic_antialiased(x: Tensor, output_size: Any, align_corners: bool, scale_factors: Any) -> Tensor:
    if output_size is None:
        output_size = [torch.sym_int(size * factor) for size, factor in zip(x.shape[2:], scale_factors, strict=True)]
    return aten._upsample_bicubic2d_aa.default(x, output_size, align_corners, *(scale_factors or ()))


def _adaptive_avg_pool1d(input: Tensor, output_size: Any) -> Tensor:
    if not _changes(size := _with_height(output_size, 1)):
        return F.adaptive_avg_pool1d(input, output_size)
    return F.adaptive_avg_pool2d(input.unsqueeze(-2), size).squeeze(-2)  # type: ignore[arg-type]


def _interpolate(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """The mode "area" of one dimension is adaptive pooling. `interpolate` passes all but its input by keyword."""
    if input.ndim != 3 or kwargs.get("mode") != "area" or not _changes(input.shape):
        return F.interpolate(input, *args, **kwargs)
    kwargs |= {key: _with_height(kwargs[key], 1) for key in ("size", "scale_factor") if kwargs.get(key) is not None}
    return F.interpolate(input.unsqueeze(2), *args, **kwargs).squeeze(2)


def _affine_grid(theta: Tensor, size: Sequence[Any], align_corners: bool | None = None) -> Tensor:
    sides = size[2:]
    if not _changes(sides) or tuple(theta.shape[1:]) != (len(sides), len(sides) + 1):
        return F.affine_grid(theta, size, align_corners)  # type: ignore[arg-type]
    axes = []
    for side in sides:
        doubled = 2 * torch.arange(side, device=theta.device, dtype=torch.promote_types(theta.dtype, torch.float32))
        axes.append(((doubled - (side - 1)) / (torch.sym_max(side - 1, 1) if align_corners else side)).to(theta.dtype))
    coordinates = [axis.view(-1, *[1] * after).expand(*sides) for after, axis in enumerate(reversed(axes))]
    points = torch.stack([*coordinates, torch.ones_like(coordinates[0])], -1)
    return (points.flatten(0, -2) @ theta.mT).unflatten(1, sides)


RESAMPLING_OPS: dict[Any, Any] = {
    aten.max_pool1d.default: _max_pool1d,
    aten._upsample_bicubic2d_aa.vec: _bicubic_antialiased,
}
# These turn a size into a number before any op is called.
RESAMPLING_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    F.adaptive_avg_pool1d: _adaptive_avg_pool1d,
    F.interpolate: _interpolate,
    F.affine_grid: _affine_grid,
}
