"""Models that the user's own function builds, named as module:factory or file.py:factory."""

from __future__ import annotations

import functools
import importlib.util
import inspect
import os
import re
import sys
import warnings
from collections.abc import Mapping
from types import ModuleType
from typing import Any, NamedTuple

from torch import Tensor, nn

from autoshard.capture.provenance import at_user_line
from autoshard.errors import AutoshardError, AutoshardWarning


class BuiltModel(NamedTuple):
    """A model on the meta device, with one rank's inputs."""

    model: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def names_one(source: str) -> bool:
    return not os.path.exists(source) and re.fullmatch(r"([\w.]+|.+\.py):[\w.]+", source) is not None


def _import(name: str) -> ModuleType:
    if not name.endswith(".py"):
        sys.path.insert(0, os.getcwd())  # as `python -m` does
        return importlib.import_module(name)
    # By its path, since another module of that name may be imported already or lie earlier on the search path.
    path = os.path.abspath(os.path.expanduser(name))
    sys.path.insert(0, os.path.dirname(path))  # as `python file.py` does
    spec: Any = importlib.util.spec_from_file_location("__factory__", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def call(source: str, batch: int | None, seq: int | None) -> BuiltModel:
    """The factory returns a model, or a model followed by a tuple of arguments, a dict of keywords, or both."""
    module, _, attribute = source.rpartition(":")
    try:
        factory: Any = functools.reduce(getattr, attribute.split("."), _import(module))
        accepted = inspect.signature(factory).parameters
        sizes = {name: size for name, size in (("batch", batch), ("seq", seq)) if size is not None}
        if "batch" in accepted and accepted["batch"].default is inspect.Parameter.empty:
            sizes.setdefault("batch", 1)
        made = factory(**{name: size for name, size in sizes.items() if name in accepted})
    except SystemExit as error:
        raise AutoshardError(
            f'Cannot build {source}: it exits. Put what it does as a script under `if __name__ == "__main__":`.'
        ) from error
    except Exception as error:
        raise AutoshardError(f"Cannot build {source}{at_user_line(error)}: {type(error).__name__}: {error}") from error
    model, *rest = made if isinstance(made, tuple) and made else (made,)
    kwargs = dict(rest.pop()) if rest and isinstance(rest[-1], Mapping) else {}
    args = rest[0] if len(rest) == 1 and not isinstance(rest[0], Tensor) else rest
    if not isinstance(model, nn.Module) or not isinstance(args, tuple | list | None):
        raise AutoshardError(f"{source} must return a model, or (model, args, kwargs), not {type(made).__name__}.")
    if (args or kwargs) and (unused := [name for name in sizes if name not in accepted]):
        warnings.warn(
            f"{source} takes no `{unused[0]}`, so --{unused[0]} has no effect.", AutoshardWarning, stacklevel=2
        )
    return BuiltModel(model, tuple(args or ()), kwargs)
