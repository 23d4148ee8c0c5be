"""Decides a branch on a uniform draw that can go only one way, such as layerdrop with a probability of 0."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from autoshard._torch.tracing import assume_within

_DRAWS = (torch.rand, torch.rand_like)
_BELOW = {"lt", "le", "less", "less_equal", "__lt__", "__le__"}
_ABOVE = {"gt", "ge", "greater", "greater_equal", "__gt__", "__ge__"}
_READS = (Tensor.__bool__, Tensor.item, Tensor.is_nonzero, torch.is_nonzero)


class LayerDropMode:
    """Follows single uniform draws, and their comparisons with numbers. A draw is taken to be neither 0 nor 1.

    Any other use of such a tensor may change it, or give it an alias that can, so nothing is known of it afterwards.
    """

    def __init__(self) -> None:
        self._known: dict[int, tuple[Tensor, bool | None]] = {}  # by id: a comparison's outcome, or None for a draw

    def call(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """The result of the call."""
        known = self._known.get(id(args[0])) if args and not kwargs else None
        if known is not None and known[1] is not None and func in _READS:
            return known[1]
        result = func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        if known is not None and known[1] is None and name in _BELOW | _ABOVE:
            if isinstance(limit := args[1], int | float) and (limit <= 0 or limit >= 1):
                self._known[id(result)] = result, bool(limit >= 1) == (name in _BELOW)
        elif known is not None and func is Tensor.item:
            assume_within(result, 0, 1)
        else:
            self.forget([*args, *kwargs.values()])
        if func in _DRAWS and result.numel() == 1 and kwargs.get("out") is None:
            self._known[id(result)] = result, None
        return result

    def forget(self, items: Iterable[Any]) -> None:
        for item in items if self._known else ():
            if isinstance(item, list | tuple):
                self.forget(item)
            else:
                self._known.pop(id(item), None)
