"""What a check is given and what it finds, and how it compares values."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor


class Status(enum.IntEnum):
    """Grades the outcome of a check. Its members go from best to worst."""

    SKIPPED = 0
    OK = 1
    SLOW = 2
    WRONG = 3  # it ran, and gave other values than it should
    FAILED = 4  # it raised, crashed or hung, so the ranks cannot be used again


class CheckResult(NamedTuple):
    """Says how a check ended, with a line for the user."""

    status: Status
    text: str


class HealthCheck(NamedTuple):
    """A check is a function that all ranks call with their device, once they have a process group. It must pickle."""

    name: str
    run: Callable[[torch.device], CheckResult]


def half_dtype(device: torch.device) -> torch.dtype:
    """The 16-bit dtype that one would train in on this device."""
    if device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False):
        return torch.float16
    return torch.bfloat16


def show_dtype(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def compare(pairs: Mapping[str, tuple[Tensor | None, Tensor]], tolerance: float) -> CheckResult:
    """Each pair is a result and its reference. The error is the norm of their difference over the reference's."""
    worst = 0.0
    for name, (result, reference) in pairs.items():
        if result is None or result.shape != reference.shape:
            return CheckResult(Status.WRONG, f"{name} is missing or has the wrong shape")
        got, wanted = (tensor.detach().cpu().double() for tensor in (result, reference))
        if not got.isfinite().all():
            return CheckResult(Status.WRONG, f"{name} holds NaN or infinity")
        if not got.any():
            return CheckResult(Status.WRONG, f"{name} is all zeros")
        error = float((got - wanted).norm() / wanted.norm())
        if math.isnan(error) or error > tolerance:
            return CheckResult(Status.WRONG, f"{name} is off by {error:.1e}, and {tolerance:.0e} is allowed")
        worst = max(worst, error)
    return CheckResult(Status.OK, f"largest error {worst:.0e}")
