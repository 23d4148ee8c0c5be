"""Notices what forward takes from outside Python's objects: entropy, environment variables and torch's seed."""

from __future__ import annotations

import contextlib
import os
import random
import sys
import threading
import traceback
import types
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import nn

from autoshard._torch.inspection import generator_position
from autoshard.capture.guards.sources import AccessRoot, ComputedValue, StateLocation
from autoshard.capture.provenance import is_users

_GO_BETWEENS = {"numpy", *sys.stdlib_module_names}


class OutsideReads:
    """Watches one run of forward."""

    def __init__(self) -> None:
        self.has_drawn = False  # whether it has made a generator without a seed, or asked the system for random bytes
        self.has_seeded = False  # whether it has tried to set the state of torch's generator
        self._variables: set[str] = set()
        self._thread = threading.get_ident()

    def locations(self) -> list[StateLocation]:
        """The environment variables that it has read."""
        return [
            StateLocation(ComputedValue(lambda name=name: os.environ.get(name)), "value", name, AccessRoot.OUTSIDE)  # type: ignore[misc]
            for name in sorted(self._variables)
        ]

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        def draw(*args: Any) -> None:
            self.has_drawn = True

        def seed(generator: random.Random, a: Any = None, version: int = 2) -> None:
            self.has_drawn |= a is None

        def set_state(*args: Any) -> None:
            self.has_seeded = True

        real = torch.default_generator
        generator = types.SimpleNamespace(get_state=real.get_state, initial_seed=real.initial_seed)
        vars(generator).update(dict.fromkeys(("seed", "manual_seed", "set_state"), set_state))
        with (
            self._spying(os, "urandom", draw),
            self._spying(random, "_urandom", draw),  # from which NumPy seeds its new generators too
            self._spying(random.Random, "seed", seed),
            self._spying(type(os.environ), "__getitem__", lambda environment, name: self._variables.add(name)),
            mock.patch.object(torch.random, "default_generator", generator),
        ):
            state = real.clone_state()
            try:
                yield
            finally:
                if generator_position(real) != generator_position(state):  # by way of torch.default_generator
                    self.has_seeded = True
                    real.set_state(state.get_state())

    def _spying(self, owner: Any, name: str, tell: Callable[..., None]) -> contextlib.AbstractContextManager[Any]:
        original = getattr(owner, name)

        def spy(*args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() == self._thread and _is_called_by_the_model():
                tell(*args, **kwargs)
            return original(*args, **kwargs)

        return mock.patch.object(owner, name, spy)


def _is_called_by_the_model() -> bool:
    """False for torch's own calls, and for those of a module that is being imported."""
    callers = []
    for frame, _ in traceback.walk_stack(sys._getframe(2)):
        if frame.f_code is nn.Module._call_impl.__code__:
            break
        if frame.f_code.co_name == "<module>":
            return False
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _GO_BETWEENS:
            callers.append(frame.f_code.co_filename)
    return bool(callers) and (is_users(callers[0]) or callers[0].startswith("<"))
