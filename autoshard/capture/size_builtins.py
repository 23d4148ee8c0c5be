"""Lets `len(tensor)` and `range(0, size, chunk)` work on a symbolic size, which Python's own would turn into a number.

The builtins are not replaced. Where a trace sees one of them fix a size, it starts again with the two names shadowed in
that one module's globals.
"""

from __future__ import annotations

import builtins
import contextlib
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

from autoshard.capture.guards.sources import bytecode_reads
from autoshard.capture.provenance import is_users

_shadowed: set[str] = set()  # the modules that have needed it in any trace


class SizeBuiltins:
    """Shadows `len` and `range` for one trace, so that they keep a size symbolic."""

    def __init__(self) -> None:
        self.must_retry = False  # whether this attempt has found another module that needs them
        self.loops = False  # whether the graph is right only for a certain number of chunks

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        self.must_retry = self.loops = False
        to_number, replacements = (
            torch.SymInt.__index__,
            {"len": _len, "range": _RangeType("range", (), {"make": self._range})},
        )

        def index(size: torch.SymInt) -> int:
            frame = sys._getframe(1)
            name, code = frame.f_globals.get("__name__", ""), frame.f_code
            is_new = name not in _shadowed and getattr(sys.modules.get(name), "__dict__", None) is frame.f_globals
            if is_new and is_users(code.co_filename) and not bytecode_reads(code).variables.isdisjoint(replacements):
                _shadowed.add(name)
                self.must_retry = True
                raise RuntimeError("The trace starts again, with symbolic versions of len and range.")
            return to_number(size)

        with contextlib.ExitStack() as stack:
            stack.enter_context(mock.patch.object(torch.SymInt, "__index__", index))
            for namespace in [vars(sys.modules[name]) for name in _shadowed if name in sys.modules]:
                for name in replacements.keys() - namespace.keys():
                    namespace[name] = replacements[name]
                    stack.callback(namespace.pop, name, None)
            yield

    def _range(self, *args: Any) -> range:
        """With a symbolic end and a step of more than 1, the trace assumes only how many steps there are."""
        if len(args) != 3 or not isinstance(args[1], torch.SymInt) or {type(args[0]), type(args[2])} != {int}:
            return builtins.range(*args)
        start, stop, step = args
        if step <= 1:
            return builtins.range(*args)
        self.loops, end = True, start
        while end < stop:  # each comparison becomes a guard
            end += step
        return builtins.range(start, end, step)


class _RangeType(type):
    """This metaclass lets the stand-in for `range` work in `isinstance` too."""

    make: Any

    def __call__(cls, *args: Any) -> Any:
        return cls.make(*args)

    def __instancecheck__(cls, item: object) -> bool:
        return isinstance(item, builtins.range)


def _len(item: Any) -> Any:
    return item.shape[0] if isinstance(item, torch.Tensor) and item.ndim else builtins.len(item)
