"""Watching every op that a piece of the user's code runs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

unobserved = _disable_current_modes  # a context in which no dispatch mode sees the ops
_aten = torch.ops.aten
_UNFILLED = (_aten.empty, _aten.empty_like, _aten.empty_strided, _aten.new_empty, _aten.new_empty_strided)


def address(tensor: Tensor) -> int:
    """The same for all views of one storage, and 0 for a tensor that has no memory of its own."""
    plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and not tensor.is_meta
    return tensor.untyped_storage().data_ptr() if plain else 0


class Watch(TorchDispatchMode):
    """A dispatch mode that tells `before` of each op's operands, and `unfilled` of each uninitialised tensor."""

    def __init__(self, before: Callable[[list[int]], None], unfilled: Callable[[Tensor], None] | None = None) -> None:
        super().__init__()
        self._before, self._unfilled = before, unfilled

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._before([address(item) for item in tree_leaves((args, kwargs)) if isinstance(item, Tensor)])
        result = func(*args, **(kwargs or {}))
        if self._unfilled is not None and func.overloadpacket in _UNFILLED and address(result):
            self._unfilled(result)
        return result


class Resident(TorchDispatchMode):
    """A mode that comes and goes beneath all others, so that the user's `with` blocks nest around it in any way."""

    supports_higher_order_operators = True

    def __init__(self, run: Callable[[Any, Any, dict[str, Any]], Any]) -> None:
        super().__init__()
        self._run = run

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Under any other mode, torch.compile gives up on a function for good."""
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._run(func, args, kwargs or {})

    def _restack(self, wanted: bool) -> bool:
        modes = [torch._C._pop_torch_dispatch_stack(None) for _ in range(torch._C._len_torch_dispatch_stack())]
        others = [mode for mode in reversed(modes) if mode is not self]
        for mode in (self, *others) if wanted else others:
            torch._C._push_on_torch_dispatch_stack(mode)
        return len(others) < len(modes)

    def enter(self) -> None:
        self._restack(True)

    def leave(self) -> bool:
        """Whether it was on."""
        return bool(torch._C._len_torch_dispatch_stack()) and self._restack(False)
