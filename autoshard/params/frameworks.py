"""Refuses a parallelized model to the frameworks' own classes, which would parallelize it again."""

from __future__ import annotations

import sys
import traceback

from autoshard.errors import AutoshardError

_OURS = {  # by the package of the stock class
    "transformers": "autoshard.integrations.transformers.AutoshardTrainer, or to a Trainer with AutoshardMixin",
    "accelerate": "autoshard.integrations.accelerate.AutoshardAccelerator",
    "lightning": "a Trainer with strategy=autoshard.integrations.lightning.AutoshardStrategy()",
}
_OURS["pytorch_lightning"] = _OURS["lightning"]


def refuse_stock_trainer(*functions: str) -> None:
    """Raise if a framework's function of one of these names is among the callers. The outermost framework is named."""
    callers = [
        (frame.f_globals.get("__name__", "").partition(".")[0], frame.f_code.co_name)
        for frame, _ in traceback.walk_stack(sys._getframe())
    ]
    callers = [(package, name) for package, name in callers if package in _OURS]
    if any(name in functions for _, name in callers):
        package = callers[-1][0]
        raise AutoshardError(
            f"The model is parallelized already, and {package} would wrap it in DDP too, which gives wrong gradients. "
            f"Leave auto_parallelize out, and pass the original model to {_OURS[package]}."
        )
