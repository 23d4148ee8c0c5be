"""Checks the kernels for experts and for long sequences, beside one process that runs on the CPU in float64."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.tensor import Shard

import autoshard
from autoshard._torch.inductor import missing_compiler
from autoshard.doctor.check import CheckResult, Status, compare, half_dtype, show_dtype
from autoshard.doctor.training import TOLERANCES, split_all

_WIDTH, _VOCABULARY, _TOP = 64, 256, 2


class _LongSequenceModel(nn.Module):
    """This model has one head, so ranks must split the positions. It attends causally, then within documents."""

    def __init__(self) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(_VOCABULARY, _WIDTH), nn.Linear(_WIDTH, _VOCABULARY)
        self.layers = nn.ModuleList(nn.Linear(_WIDTH, 3 * _WIDTH, bias=False) for _ in range(2))

    def forward(self, tokens: Tensor) -> Tensor:
        x, documents = self.embed(tokens).unsqueeze(1), (tokens == 0).cumsum(1)
        together = (documents.unsqueeze(1) == documents.unsqueeze(2)).tril().unsqueeze(1)
        for layer, mask in zip(self.layers, (None, together), strict=True):
            q, k, v = layer(x).chunk(3, -1)
            x = x + F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None)
        return F.cross_entropy(self.head(x).flatten(0, 2), tokens.flatten())


class _ExpertsModel(nn.Module):
    """This model routes tokens by their ids, so that rounding cannot change the routing. Most go to expert 0."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(_VOCABULARY, _WIDTH)
        self.experts = nn.ParameterList(torch.randn(count, _WIDTH, _WIDTH) / 8 for _ in range(2))

    def forward(self, tokens: Tensor) -> Tensor:
        x, count = self.embed(tokens).flatten(0, 1), len(self.experts[0])
        keys, order = torch.stack([tokens % count, tokens * 0], -1).flatten().sort()
        every = torch.arange(count, device=x.device)
        rows, offsets = x[order // _TOP], torch.searchsorted(keys, every, right=True, out_int32=True)
        for weight in self.experts:
            if x.dtype == torch.float64:
                rows = torch.einsum("ri,rio->ro", rows, weight[keys]).tanh()
            else:
                rows = F.grouped_mm(rows, weight, offs=offsets).tanh()
        return x.index_add(0, order // _TOP, rows).float().square().mean()


def check_long(device: torch.device) -> CheckResult:
    ranks = dist.get_world_size()
    dtype = half_dtype(device) if device.type == "cuda" else torch.float32
    shape = 1, 64 * ranks * max(2, 10 // ranks)
    return _check(_LongSequenceModel, shape, device, dtype, "context parallel", batch_axes=(), loss_only=True)


def check_experts(device: torch.device) -> CheckResult:
    ranks = dist.get_world_size()
    if half_dtype(device) != torch.bfloat16:
        return CheckResult(Status.SKIPPED, "torch's grouped product needs bfloat16")
    constraints = {"experts.*": (Shard(0),)}
    build = functools.partial(_ExpertsModel, 8 * ranks)
    return _check(build, (ranks, 16), device, torch.bfloat16, "expert parallel", constraints=constraints)


def _check(
    build: Callable[[], nn.Module],
    shape: tuple[int, int],
    device: torch.device,
    dtype: torch.dtype,
    strategy: str,
    **options: Any,
) -> CheckResult:
    """`shape` is that of all ranks' tokens."""
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        reference, tokens = build(), torch.randint(_VOCABULARY, shape)
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    model = autoshard.auto_parallelize(
        copy.deepcopy(reference),
        mesh,
        backend="inductor" if device.type == "cuda" and not missing_compiler(device) else "eager",
        cost_model=split_all(device),
        mixed_precision=None if dtype == torch.float32 else MixedPrecisionPolicy(dtype, torch.float32),
        **options,
    )
    loss, wanted = model(tokens[dist.get_rank() % len(tokens)].unsqueeze(0)), reference.double()(tokens)
    if mesh.size() > 1 and strategy not in str(model.plan):
        return CheckResult(Status.FAILED, f"the plan that was asked for ({strategy}) is not the one that was made")
    loss.backward()
    wanted.backward()
    pairs: dict[str, Any] = {"the loss": (loss, wanted)}
    with model.unsharded():
        for (name, ours), theirs in zip(model.named_parameters(), reference.parameters(), strict=True):
            pairs[f"the gradient of {name}"] = ours.grad, theirs.grad
        finding = compare(pairs, TOLERANCES[dtype])
    return CheckResult(
        finding.status, f"{strategy if mesh.size() > 1 else 'one rank'}, in {show_dtype(dtype)}: {finding.text}"
    )
