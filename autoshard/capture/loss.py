"""The loss in a model's result, for `loss_only` and `forward_backward`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from autoshard.capture.tree import flatten, unflatten
from autoshard.errors import AutoshardError, UntraceableError

_WHERE = "The loss is the output itself, its `loss` field or key, or the first of a tuple."


class ReturnsLogits(UntraceableError):
    """Signals that a submodule returns whole logits, which eager code under `loss_only` may be able to do without."""


def _find(result: Any) -> Any:
    if isinstance(result, Tensor):
        return result
    if isinstance(result, Mapping):
        return result.get("loss")
    if isinstance(result, tuple | list) and result and not hasattr(result, "loss"):
        return result[0]
    return getattr(result, "loss", None)


def only_loss(result: Any) -> Any:
    """The result with None in place of every other tensor."""
    loss = _find(result)
    if not isinstance(loss, Tensor):
        raise AutoshardError(
            f"With loss_only=True, forward must return a loss, and its {type(result).__name__} has none. {_WHERE} "
            "Pass labels, call the model under torch.no_grad(), or set loss_only=False."
        )
    found: list[Tensor] = []
    structure = flatten(result, found)
    return unflatten(structure, [tensor if tensor is loss else None for tensor in found])


def loss_of(result: Any) -> Tensor:
    """The loss that `forward_backward` differentiates."""
    loss = _find(result)
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        found = f"one of shape {list(loss.shape)}" if isinstance(loss, Tensor) else "none"
        raise AutoshardError(
            f"For forward_backward, forward must return a loss of one element, and its {type(result).__name__} has "
            f"{found}. {_WHERE} Pass labels, or wrap the model in a module that computes the loss."
        )
    if not loss.requires_grad:
        raise AutoshardError("The loss needs no gradient, so forward_backward has nothing to do. Unfreeze a parameter.")
    return loss
