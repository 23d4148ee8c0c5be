"""Private parts of torch's optimizers: Muon's arithmetic, and the place to which loaded state goes."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer, _muon

orthogonalise = _muon._zeropower_via_newtonschulz
muon_rate = _muon._adjust_lr


@functools.cache
def keep_loaded_state_on_host(is_on_host: Callable[[Tensor, Tensor], bool]) -> None:
    """`load_state_dict` moves all state to its parameter's device. From now on it leaves out what this picks."""
    original = Optimizer._process_value_according_to_param_policy

    def process(parameter: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if is_on_host(parameter, value):
            parameter = torch.empty(0, dtype=parameter.dtype, device="cpu")
        return original(parameter, value, *args, **kwargs)

    Optimizer._process_value_according_to_param_policy = staticmethod(process)  # type: ignore[assignment]
