"""Asks torch which attention kernel it would run, under the `sdpa_kernel` settings that the call was traced with."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from autoshard._torch.attention import AttentionCall
from autoshard.errors import AutoshardWarning

_BACKENDS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "math": SDPBackend.MATH,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
}
_NAMES = {backend.value: name for name, backend in _BACKENDS.items()}
_ENABLED = {
    "flash": torch.backends.cuda.flash_sdp_enabled,
    "efficient": torch.backends.cuda.mem_efficient_sdp_enabled,
    "math": torch.backends.cuda.math_sdp_enabled,
    "cudnn": torch.backends.cuda.cudnn_sdp_enabled,
}
_FIRST_ORDER = [backend.value for backend in _BACKENDS.values()]  # torch's, until it has looked at the GPU


class Choice(NamedTuple):
    """The attention kernel that torch picks for a call, and the form of its operands."""

    kernel: str  # "math", or a key of `FUSED`
    grouped: bool  # whether it takes the KV heads as they are, or needs one for each query head


_choices: dict[Any, Choice] = {}


def allowed_kernels(device: torch.device | None = None) -> str:
    """Torch's present settings, as `AttentionCall.kernels` has them. With a device, they are those that hold on it."""
    if device is not None and device.type == "cuda":
        _settle_order(device)
    names = [_NAMES[number] for number in torch._C._get_sdp_priority_order() if number in _NAMES]
    return " ".join(name for name in names if _ENABLED[name]()) or "none"


@functools.cache
def _settle_order(device: torch.device) -> None:
    """Torch's first choice on a GPU overwrites the order of priority, so the order means nothing before that."""
    before = torch._C._get_sdp_priority_order()
    tensor = torch.empty(1, 1, 8, 8, dtype=torch.float16, device=device)
    with sdpa_kernel(SDPBackend.MATH):
        torch._fused_sdp_choice(tensor, tensor, tensor)
    if before[: len(_FIRST_ORDER)] != _FIRST_ORDER:
        torch._C._set_sdp_priority_order(before)


def choose(c: AttentionCall) -> Choice:
    """The answer depends on no strides and no later settings, so forward and backward get the same one."""
    names = (c.kernels or allowed_kernels(c.q.device)).split()
    if not (c.q.numel() and c.k.numel() and c.v.numel()) or c.dropout_p >= 1:
        return Choice("math", False)
    if c.q.device.type == "cpu":
        alike = c.q.shape[3] == c.v.shape[3] and c.k.shape[1] == c.v.shape[1]
        wanted = "flash" in names or "math" not in names
        if alike and wanted and not c.dropout_p and c.mask_kind != "learned":
            return Choice("cpu", True)
    if c.q.device.type != "cuda":
        return Choice("math", False)
    shapes = [None if tensor is None else tensor.shape for tensor in c[:4]]
    key = *shapes, c.q.dtype, c.q.device, *c[4:], *names, torch.are_deterministic_algorithms_enabled()
    if key not in _choices:
        _settle_order(c.q.device)
        _choices[key] = _choose_on_gpu(c, [name for name in names if name in _BACKENDS])
    return _choices[key]


def takes_sequences(c: AttentionCall) -> bool:
    """Whether the variable-length kernel, which is flash attention's, is allowed and can take the call's tensors.

    ROCm's build of it is left out, since it has not been checked to lay out its results alike.
    """
    if not c.q.is_cuda or torch.version.hip or "flash" not in c.kernels.split():
        return False
    return choose(c._replace(kernels="flash math")) == Choice("flash", True)


def _choose_on_gpu(c: AttentionCall, names: Sequence[str]) -> Choice:
    choice = _first_able(c, names)
    if choice.kernel == "math" and "math" not in names:
        # Torch would refuse. But a library that reads its mask in eager mode may never have made this call.
        choice = _first_able(c, ["flash", "efficient", "cudnn"])
        warnings.warn(
            f"No attention kernel that sdpa_kernel allows ({', '.join(names)}) can take queries of {c.q.dtype}"
            f"{list(c.q.shape)} {'without' if c.mask is None else 'with'} a mask, so the {choice.kernel} kernel runs.",
            AutoshardWarning,
            stacklevel=2,
        )
    return choice


def _first_able(c: AttentionCall, names: Sequence[str]) -> Choice:
    """Repeating the KV heads for a fused kernel costs less than the math kernel's matrix of scores."""
    with _only(names):
        if (name := _ask(c)) != "math":
            return Choice(name, True)
        k, v = (tensor[:, :1].expand(-1, c.q.shape[1], -1, -1) for tensor in (c.k, c.v))
        return Choice(_ask(c._replace(k=k, v=v)), False)


@contextlib.contextmanager
def _only(names: Sequence[str]) -> Iterator[None]:
    """With the math kernel behind them, so that there is always an answer."""
    order = torch._C._get_sdp_priority_order()
    try:
        with sdpa_kernel([_BACKENDS[name] for name in dict.fromkeys([*names, "math"])], set_priority=True):
            yield
    finally:
        torch._C._set_sdp_priority_order(order)  # sdpa_kernel restores the order of the enabled kernels only


def _ask(c: AttentionCall) -> str:
    with torch.inference_mode(False), torch.enable_grad():

        def stand_in(shape: Sequence[int], requires_grad: bool) -> torch.Tensor:
            row = torch.empty(shape[3], dtype=c.q.dtype, device=c.q.device)
            return row.as_strided(shape, (0, 0, 0, 1)).requires_grad_(requires_grad)

        q, k, v = (stand_in(tensor.shape, c.training) for tensor in (c.q, c.k, c.v))
        mask = None if c.mask is None else stand_in((*c.mask.shape[:3], c.k.shape[2]), c.mask_kind == "learned")
        grouped = not q.shape[1] == k.shape[1] == v.shape[1]
        return _NAMES[torch._fused_sdp_choice(q, k, v, mask, c.dropout_p, c.is_causal, enable_gqa=grouped)]
