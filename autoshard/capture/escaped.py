"""What becomes of a traced tensor that outlives its trace."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NoReturn

from torch import Tensor

from autoshard.errors import AutoshardError


class EscapedTensor(Tensor):
    """An escaped tensor is a fake one that has outlived its trace. It has no values, so every use is refused."""

    def __repr__(self) -> str:  # type: ignore[override]
        return "<a tensor that left forward while autoshard traced it, and has no values>"

    @classmethod
    def __torch_function__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise AutoshardError(
            "This tensor has no values: it left forward while the model was traced, through a hook or an object that "
            "autoshard cannot follow. Return it from forward, or keep it in an attribute, a list or a dict."
        )

    __torch_dispatch__ = __torch_function__  # type: ignore[assignment]


def invalidate_escaped(tensors: Iterable[Tensor]) -> None:
    for tensor in tensors:
        tensor.__class__ = EscapedTensor
