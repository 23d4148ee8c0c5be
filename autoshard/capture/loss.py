"""What `loss_only` keeps of a model's result."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from autoshard.capture.structure import flatten, unflatten
from autoshard.errors import AutoshardError


def only_loss(result: Any) -> Any:
    """The result with None in place of every other tensor."""
    if isinstance(result, Tensor):
        return result
    if isinstance(result, Mapping):
        loss = result.get("loss")
    elif isinstance(result, tuple | list) and result and not hasattr(result, "loss"):
        loss = result[0]
    else:
        loss = getattr(result, "loss", None)
    if not isinstance(loss, Tensor):
        raise AutoshardError(
            f"With loss_only=True, forward must return a loss, and its {type(result).__name__} has none. The loss is "
            "the output itself, its `loss` field or key, or the first of a tuple. Pass labels, call the model under "
            "torch.no_grad(), or set loss_only=False."
        )
    found: list[Tensor] = []
    structure = flatten(result, found)
    return unflatten(structure, [tensor if tensor is loss else None for tensor in found])
