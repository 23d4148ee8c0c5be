"""Refuses a model that communicates by itself."""

from __future__ import annotations

import os
import traceback
from typing import Any

import torch.distributed as dist

from autoshard.errors import RUN_EAGERLY, UntraceableError

_NAMESPACES = ("c10d", "_c10d_functional", "_c10d_functional_autograd", "c10d_functional")
_FILE = os.path.join("torch", "distributed", "distributed_c10d.py")


def collective_name(target: Any) -> str | None:
    """For an op, or a function of torch.distributed that takes tensors."""
    if getattr(target, "__module__", None) == dist.all_reduce.__module__:
        return str(target.__name__)
    namespace, _, name = str(target).partition(".")
    return name.partition(".")[0] if namespace in _NAMESPACES else None


def collective_behind(error: BaseException) -> str | None:
    """The function of torch.distributed in which a trace failed, such as one that sends Python objects."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename.endswith(_FILE)]
    return frames[0].name if frames else None


def refusal(name: str, where: str, module: str = "", source: str = "") -> UntraceableError:
    message = (
        f"The model calls {name} {where}. forward already sees the rows of all ranks joined, so the result would count "
        f"them twice. Remove the call, as for one process, and use BatchNorm in place of SyncBatchNorm. {RUN_EAGERLY}"
    )
    return UntraceableError(message, f"it calls {name}", module, source)
