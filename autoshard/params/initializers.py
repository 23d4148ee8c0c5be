"""Which functions initialise a model that was built on meta, and in what order."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import nn


def with_owners(model: nn.Module) -> Iterator[tuple[nn.Module, Any]]:
    """Each module after its children, as constructors finish, with the nearest Hugging Face model around it."""
    seen: set[nn.Module] = set()

    def visit(module: nn.Module, owner: Any) -> Iterator[tuple[nn.Module, Any]]:
        seen.add(module)
        if any(kind.__name__ == "PreTrainedModel" for kind in type(module).__mro__):
            owner = module
        for child in module.children():
            if child not in seen:
                yield from visit(child, owner)
        yield module, owner

    return visit(model, None)


def initialize(module: Any, owner: Any) -> None:
    """What building the module on a real device does, as far as the module can repeat it."""
    for name in ("reset_parameters", "_reset_parameters"):
        if hasattr(type(module), name):
            getattr(module, name)()
            break
    if owner is not None:
        # Its public caller skips modules that are flagged as initialised, which those built on meta may be.
        owner._init_weights(module)
    if hasattr(type(module), "reset_lora_parameters"):
        for adapter in module.r:
            module.reset_lora_parameters(adapter, True)
