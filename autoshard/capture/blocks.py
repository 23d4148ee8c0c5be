"""Numbers the calls of a model's repeated modules as it is traced."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from autoshard._torch import tracing
from autoshard.capture.levels import Levels
from autoshard.capture.origins import OpWatcher


class BlockCalls:
    """AOTAutograd runs forward twice, so its first run shows which single modules are called repeatedly."""

    def __init__(self, levels: Levels, watcher: OpWatcher) -> None:
        self._levels, self._watcher = levels, watcher
        self._counts = collections.Counter[nn.Module]()

    @contextlib.contextmanager
    def numbered(self) -> Iterator[None]:
        """Around one run of forward."""
        self._blocks = {*self._levels.repeated, *(module for module, count in self._counts.items() if count > 1)}
        self._counts.clear()
        with tracing.wrapped_calls([*self._levels.repeated, *self._levels.single], self._call):
            yield

    def _call(self, module: nn.Module, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._counts[module] += 1
        if module not in self._blocks:
            return call(*args, **kwargs)
        with self._watcher.block():
            return call(*args, **kwargs)
