"""`autoshard run`: runs an unchanged script with the adapters in place of the frameworks' own classes.

Nothing of torch or of a framework is imported before the script imports it, since a script may set variables first.
"""

from __future__ import annotations

import argparse
import functools
import importlib
import os
import runpy
import sys
import warnings
from types import ModuleType
from typing import Any

import wrapt

from autoshard.errors import AutoshardError, AutoshardWarning
from autoshard.integrations import command_line

_LIGHTNING_PACKAGES = ("lightning.pytorch", "pytorch_lightning")


def run_script(given: argparse.Namespace) -> int:
    """The script's errors and its exit status pass through as under `python`."""
    options = {
        "memory_budget": given.memory,
        "param_fraction": given.param_fraction,
        "backend": given.backend,
        "offload": given.offload,
        "host_memory_budget": given.host_memory,
    }
    command_line.OPTIONS.update({name: value for name, value in options.items() if value is not None})
    hook = wrapt.register_post_import_hook
    hook(lambda module: _adapt(module.Trainer, "transformers", "AutoshardMixin"), "transformers.trainer")
    hook(lambda module: _adapt(module.Accelerator, "accelerate", "AutoshardAccelerator"), "accelerate.accelerator")
    for package in _LIGHTNING_PACKAGES:
        hook(_adapt_lightning, package)
    sys.argv = given.script
    sys.path[0] = os.path.dirname(os.path.realpath(sys.argv[0]))
    runpy.run_path(sys.argv[0], run_name="__main__")
    if not command_line.has_parallelized:
        warnings.warn(
            f"{sys.argv[0]} gave no model to a Trainer or an Accelerator, so autoshard did nothing. In a loop of your "
            "own, call autoshard.auto_parallelize.",
            AutoshardWarning,
            stacklevel=1,
        )
    return 0


def _adapt(base: Any, module: str, name: str) -> None:
    """Make each new instance of `base`, or of any subclass, an instance of the adapter too."""

    @functools.cache
    def adapted(kind: type) -> type:
        adapter = getattr(importlib.import_module(f"autoshard.integrations.{module}"), name)
        if issubclass(kind, adapter):
            return kind
        if issubclass(adapter, kind):
            return adapter  # type: ignore[no-any-return]
        # A mixin wraps the script's class. Any other adapter takes the place of that class's base.
        bases = (kind, adapter) if issubclass(adapter, base) else (adapter, kind)
        return type(kind)(kind.__name__, bases, {"__module__": kind.__module__})

    base.__new__ = staticmethod(functools.wraps(base.__init__)(lambda kind, *_, **__: object.__new__(adapted(kind))))


def _adapt_lightning(package: ModuleType) -> None:
    original = package.Trainer.__init__

    @functools.wraps(original)
    def initialise(trainer: Any, *args: Any, strategy: Any = None, **kwargs: Any) -> None:
        from autoshard.integrations.lightning_strategy import strategy_in_place_of

        original(trainer, *args, strategy=strategy_in_place_of(strategy, package), **kwargs)
        if trainer.world_size > 1 and not trainer.strategy.cluster_environment.creates_processes_externally:
            raise AutoshardError(
                "Lightning would start the other ranks without autoshard. Launch with "
                f"`torchrun --nproc-per-node {trainer.num_devices} -m autoshard run`."
            )

    package.Trainer.__init__ = initialise
