"""Checks attention's output and gradients against the formula in float64, on each rank's own device."""

from __future__ import annotations

import contextlib
import warnings
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.attention import SDPBackend, sdpa_kernel

import autoshard
from autoshard.doctor.check import CheckResult, Status, compare, half_dtype, show_dtype

_ROWS, _HEADS, _WIDTH = 2, 4, 64
_TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 2e-2}


class AttentionCase(NamedTuple):
    """Describes one way to call attention."""

    name: str
    causal: bool = False
    mask: str = ""  # "bias" is added to the scores and gets a gradient, and the others are those of `_boolean_mask`
    kv_heads: int = _HEADS
    dropout: float = 0.0
    length: int = 200  # several of a kernel's tiles, and not a whole number of them
    half: bool = True


CASES = (
    AttentionCase("plain"),
    AttentionCase("causal", causal=True),
    AttentionCase("causal", causal=True, half=False),
    AttentionCase("masked", mask="padding"),
    AttentionCase("masked", mask="padding", length=77, half=False),
    AttentionCase("padded on the right", mask="right", kv_heads=2),
    AttentionCase("padded on the right", mask="right", half=False),
    AttentionCase("padded on the left", mask="left"),
    AttentionCase("packed documents", mask="documents"),
    AttentionCase("a padded window", mask="window"),
    AttentionCase("masked irregularly", mask="holes"),
    AttentionCase("with a bias", mask="bias"),
    AttentionCase("grouped", causal=True, kv_heads=2),
    AttentionCase("grouped and masked", mask="padding", kv_heads=2),
    AttentionCase("with dropout", dropout=0.25, length=_WIDTH),
    AttentionCase("with dropout", dropout=0.25, length=_WIDTH, half=False),
    AttentionCase("causal with dropout", causal=True, kv_heads=2, dropout=0.25, length=_WIDTH),
    AttentionCase("masked with dropout", mask="padding", dropout=0.25, length=_WIDTH),
    AttentionCase("padded with dropout", mask="right", dropout=0.25, length=_WIDTH),
)


class _Attend(nn.Module):
    """This module calls attention on tensors that have heads after positions, as a projection leaves them."""

    def __init__(self, case: AttentionCase) -> None:
        super().__init__()
        self.case = case

    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
        q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
        case = self.case
        return F.scaled_dot_product_attention(
            q, k, v, mask, case.dropout, case.causal, enable_gqa=case.kv_heads != _HEADS
        )


def check_attention(device: torch.device, kernel: str | None) -> CheckResult:
    """`kernel` names the only `SDPBackend` that is allowed, and None leaves the choice to torch."""
    alone = DeviceMesh.from_group(dist.new_group([dist.get_rank()], use_local_synchronization=True), device.type)
    tried = 0
    with contextlib.nullcontext() if kernel is None else sdpa_kernel(getattr(SDPBackend, kernel)):
        for case in CASES:
            dtype = half_dtype(device) if case.half else torch.float32
            inputs = _inputs(case, dtype)
            if not _torch_offers(case, _copies(inputs, device)):
                continue
            finding = _try(case, inputs, alone, device)
            if finding.status is not Status.OK:
                return CheckResult(finding.status, f"{case.name}, in {show_dtype(dtype)}: {finding.text}")
            tried += 1
    if not tried:
        return CheckResult(Status.SKIPPED, "torch does not offer this kernel here")
    rest = "" if tried == len(CASES) else f"; torch does not offer it for {len(CASES) - tried} more"
    return CheckResult(Status.OK, f"{tried} kinds of call match float64{rest}")


def _inputs(case: AttentionCase, dtype: torch.dtype) -> list[Tensor]:
    torch.manual_seed(0)
    q, k, v = (torch.randn(_ROWS, case.length, heads, _WIDTH) for heads in (_HEADS, case.kv_heads, case.kv_heads))
    if case.dropout:  # the output is then the attention weights themselves, and shows which were dropped
        v = torch.eye(_WIDTH).unsqueeze(1).expand_as(v).contiguous()
    inputs = [tensor.to(dtype) for tensor in (q, k, v)]
    if case.mask == "bias":
        inputs.append(torch.randn(_ROWS, _HEADS, case.length, case.length).to(dtype))
    elif case.mask:
        inputs.append(_boolean_mask(case.mask, case.length))
    return inputs


def _boolean_mask(name: str, length: int) -> Tensor:
    """Each of these takes its own way through the kernels. The second row is the shorter one."""
    keys = torch.arange(length)
    apart, lengths = keys[:, None] - keys, torch.tensor([length, length // 3]).view(_ROWS, 1, 1, 1)
    documents = keys // (lengths // 2 + 1)
    masks = {
        "padding": keys < lengths,
        "right": (apart >= 0) & (keys < lengths),
        "left": (apart >= 0) & (keys >= length - lengths),
        "documents": (apart >= 0) & (documents == documents.mT),
        "window": (apart >= 0) & (apart < length // 4) & (keys < lengths),
        "holes": (apart > 0) & (apart % 3 != 0),
    }
    return masks[name].expand(_ROWS, 1, length, length).contiguous()


def _copies(inputs: list[Tensor], device: torch.device) -> list[Tensor]:
    return [tensor.to(device, copy=True).requires_grad_(tensor.is_floating_point()) for tensor in inputs]


def _torch_offers(case: AttentionCase, inputs: list[Tensor]) -> bool:
    try:
        with warnings.catch_warnings(action="ignore"):  # one for each kernel that it cannot use
            _Attend(case)(*inputs)
    except RuntimeError as error:
        if "No available kernel" in str(error) or "No viable backend" in str(error):
            return False
        raise RuntimeError(f"torch's own attention fails here, without autoshard: {error}") from error
    return True


def _weights(case: AttentionCase, q: Tensor, k: Tensor, mask: Tensor | None = None) -> Tensor:
    scores = torch.einsum("bqhw,bkhw->bhqk", q, k.repeat_interleave(_HEADS // case.kv_heads, 2)) / _WIDTH**0.5
    if case.causal:
        mask = torch.ones(case.length, case.length, dtype=torch.bool).tril()
    if mask is None or mask.is_floating_point():
        return (scores if mask is None else scores + mask).softmax(-1)
    return scores.masked_fill(~mask, -1e30).softmax(-1) * mask  # a query that sees no key gives zero


def _try(case: AttentionCase, inputs: list[Tensor], mesh: DeviceMesh, device: torch.device) -> CheckResult:
    ours = _copies(inputs, device)
    model = autoshard.auto_parallelize(_Attend(case), mesh, ours, backend="eager")
    out = model(*ours)
    grad = torch.randn(out.shape).to(out.dtype)
    out.backward(grad.to(device))

    exact = [tensor.double().requires_grad_() if tensor.is_floating_point() else tensor for tensor in inputs]
    q, k, v, *mask = exact
    weights = _weights(case, q, k, *mask)
    allowed, kept = weights > 0, out.detach().cpu() != 0
    if case.dropout:  # the reference drops what forward dropped, so the gradients match only if backward did too
        weights = weights * kept / (1 - case.dropout)
    wanted = torch.einsum("bhqk,bkhw->bhqw", weights, v.repeat_interleave(_HEADS // case.kv_heads, 2))
    wanted.backward(grad.double())

    pairs = {"the output": (out, wanted)}
    for name, mine, theirs in zip(("q", "k", "v", "the bias"), ours, exact, strict=False):
        if theirs.grad is not None:
            pairs[f"the gradient of {name}"] = mine.grad, theirs.grad
    finding = compare(pairs, _TOLERANCES[out.dtype])
    if case.dropout and finding.status is Status.OK:
        rate = 1 - float(kept[allowed].double().mean())
        if abs(rate - case.dropout) > 0.03:
            return CheckResult(Status.WRONG, f"{rate:.0%} of the weights are dropped, in place of {case.dropout:.0%}")
        if torch.equal(kept, model(*ours).detach().cpu() != 0):
            return CheckResult(Status.WRONG, "two calls drop the same weights")
    return finding
