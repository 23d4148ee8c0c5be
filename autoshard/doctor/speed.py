"""Times a sharded Llama's training step beside FSDP2 with each block compiled."""

from __future__ import annotations

import statistics
import time
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import autoshard
from autoshard._torch.inductor import missing_compiler
from autoshard.doctor.check import CheckResult, Status, compare, half_dtype
from autoshard.doctor.llama import Llama, LlamaSizes, build
from autoshard.report.words import show_time

_LEAST_SPEED = 0.8  # as a share of the peer's; so short a measurement cannot tell smaller differences from noise
_ROUNDS, _STEPS_IN_ROUND = 7, 2
_CPU = LlamaSizes(layers=2, width=256, hidden=768, kv_heads=2, head_width=64, vocabulary=2048, rows=4, length=128)
_SMALL_GPU = LlamaSizes(
    layers=4, width=1024, hidden=2816, kv_heads=4, head_width=128, vocabulary=8192, rows=2, length=1024
)
_LARGE_GPU = LlamaSizes(
    layers=4, width=2048, hidden=5632, kv_heads=8, head_width=128, vocabulary=8192, rows=4, length=2048
)


class _Trainer:
    """Holds a model with its optimizer and its batch, and times its steps."""

    def __init__(self, model: nn.Module, batch: Tensor) -> None:
        self._model, self._batch = model, batch
        self._optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=batch.is_cuda or None)

    def step(self) -> Tensor:
        loss = self._model(self._batch)
        loss.backward()
        self._optimizer.step()
        self._optimizer.zero_grad()
        return loss.detach()

    def seconds(self) -> float:
        """For one step, among several that run without a pause."""
        self.step().item()  # the ranks are now level, and this model's memory is at hand
        began = time.perf_counter()
        for _ in range(_STEPS_IN_ROUND):
            self.step()
        if self._batch.is_cuda:
            torch.cuda.synchronize()
        return (time.perf_counter() - began) / _STEPS_IN_ROUND


def check_speed(device: torch.device) -> CheckResult:
    if missing := missing_compiler(device):
        return CheckResult(Status.SLOW, f"Inductor needs {missing}, so graphs would run eagerly")
    ranks, sizes = dist.get_world_size(), _sizes(device)
    mesh = init_device_mesh(device.type, (ranks,))
    batch = sizes.tokens(dist.get_rank()).to(device)
    policy = MixedPrecisionPolicy(half_dtype(device), torch.float32) if device.type == "cuda" else None
    model = autoshard.auto_parallelize(
        build(sizes), mesh, (batch,), mixed_precision=policy, param_fraction=min(1.0, 1.1 / ranks + 0.002)
    )
    ours, peer = _Trainer(model, batch), _Trainer(_fsdp(build(sizes).to(device), mesh, policy), batch)
    ours.step()
    try:
        peer.step()
    except Exception as error:
        raise RuntimeError(f"FSDP2 fails here, without autoshard: {error}") from error
    rounds = [(ours.seconds(), peer.seconds()) for _ in range(_ROUNDS)]  # in turns, so that both meet the same noise

    loss, peers_loss = ours.step(), peer.step()
    dist.all_reduce(peers_loss)
    finding = compare({"the loss, beside FSDP2's,": (loss, peers_loss / ranks)}, 2e-2)
    if finding.status is not Status.OK:
        return finding
    medians = torch.tensor([statistics.median(times) for times in zip(*rounds, strict=True)], device=device)
    dist.all_reduce(medians, dist.ReduceOp.MAX)
    return compare_speed(*medians.tolist())


def compare_speed(seconds: float, peers_seconds: float) -> CheckResult:
    speed = peers_seconds / seconds
    text = f"{speed:.2f}x compiled FSDP2: {show_time(seconds)} a step against {show_time(peers_seconds)}"
    return CheckResult(Status.OK if speed >= _LEAST_SPEED else Status.SLOW, text)


def _sizes(device: torch.device) -> LlamaSizes:
    if device.type == "cpu":
        return _CPU
    if dist.get_backend() != "nccl":
        return _SMALL_GPU
    free = torch.tensor(torch.cuda.mem_get_info(device)[0], device=device)
    dist.all_reduce(free, dist.ReduceOp.MIN)
    return _LARGE_GPU if free.item() > 20 * 2**30 else _SMALL_GPU


def _fsdp(model: Llama, mesh: DeviceMesh, policy: MixedPrecisionPolicy | None) -> nn.Module:
    options: dict[str, Any] = {"mesh": mesh, "mp_policy": policy or MixedPrecisionPolicy()}
    for block in model.blocks:
        block.compile()
        fully_shard(block, reshard_after_forward=False, **options)  # memory is not short, so it need not gather twice
    vars(model)["loss"] = torch.compile(model.loss)
    fully_shard(model, **options)
    return model
