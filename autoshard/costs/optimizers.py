"""The memory and the work of the optimizers that a plan can be made for."""

from __future__ import annotations

import numbers
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from autoshard.errors import refuse

_NEWTON_SCHULZ_STEPS = 5
_NOT_FOR_MUON = re.compile(r"emb|(^|\.)(wte|wpe|shared|output|classifier)\.weight$|head")
_LEAST_ROUND = 2**24  # elements, so that small matrices share an exchange
_LARGEST_CHUNK, _LEAST_CHUNKS = 2**27, 32
_CHUNKS_IN_FLIGHT = 3  # one arrives, one is stepped and one leaves


class ParameterStep(NamedTuple):
    """A parameter's step is what the optimizer keeps and moves for it, in copies of its shard."""

    dtype: torch.dtype
    state: float
    streamed: float  # what comes from the host for the step
    matrix: tuple[int, ...]  # its whole shape, if Muon orthogonalises it


class OptimizerCost(NamedTuple):
    """An optimizer's cost is the state that it keeps, and the way in which it steps."""

    name: str
    copies: float = 0.0  # of each parameter, in its dtype
    element_bytes: float = 0.0  # of state that is quantised, and so the same in every dtype
    is_fused: bool = False  # whether one kernel updates a parameter, with no scratch copy
    matrices: frozenset[str] | None = frozenset()  # the parameters that Muon takes instead, or None to go by names

    def is_orthogonalised(self, name: str, shape: Sequence[int]) -> bool:
        if self.matrices is None:
            return len(shape) == 2 and not _NOT_FOR_MUON.search(name.lower())
        return name in self.matrices

    def state(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> float:
        """In copies of that parameter."""
        return 1.0 if self.is_orthogonalised(name, shape) else self.copies + self.element_bytes / dtype.itemsize

    def step(
        self, name: str, shape: Sequence[int], dtype: torch.dtype, is_offloaded: bool, offloads_state: bool
    ) -> ParameterStep:
        state, matrix = self.state(name, shape, dtype), tuple(shape) if self.is_orthogonalised(name, shape) else ()
        return ParameterStep(dtype, state, state + 2 if is_offloaded else state * offloads_state, matrix)


_COPIES = {"adamw": 2, "adam": 2, "nadam": 2, "radam": 2, "adamax": 2, "adadelta": 2, "rmsprop": 1, "adagrad": 1}
_COPIES |= {"momentum": 1, "sgd": 0, "adafactor": 0}
_NAMED = {name: OptimizerCost(name, copies) for name, copies in _COPIES.items()} | {
    "adamw-fused": OptimizerCost("adamw-fused", 2, is_fused=True),
    "adamw-8bit": OptimizerCost("adamw-8bit", 0, 2 + 8 / 256, is_fused=True),  # with two scales for each block
    "muon": OptimizerCost("muon", 2, matrices=None),  # AdamW takes the embeddings, the head and the vectors
}


def optimizer_cost(given: Any, names: Mapping[int, str]) -> OptimizerCost:
    """For the `optimizer` option. `names` has the model's parameters by their ids."""
    if isinstance(given, OptimizerCost):
        return given
    built = list(given) if isinstance(given, list | tuple) else [given]
    if built and all(isinstance(item, Optimizer) for item in built):
        return _of_instances([getattr(item, "optimizer", item) for item in built], names)
    if isinstance(given, numbers.Real) and not isinstance(given, bool) and 0 <= float(given) < 1e3:
        return OptimizerCost(f"{float(given):g}", float(given))
    name = str(getattr(given, "__name__", given)).strip().lower()
    name = "adamw-8bit" if re.fullmatch(r"adamw?8bit", name) else name
    if name not in _NAMED:
        wanted = f"one of {sorted(_NAMED)}, an optimizer, or the copies of each parameter that it keeps"
        refuse("optimizer", given, wanted)
    return _NAMED[name]


def _of_instances(optimizers: Sequence[Optimizer], names: Mapping[int, str]) -> OptimizerCost:
    """Parameters that no Muon holds are priced as the dearest of the other optimizers would step them."""
    muons = [item for item in optimizers if isinstance(item, torch.optim.Muon)]
    others = [_of_instance(item) for item in optimizers if item not in muons] or [_NAMED["adamw"]]
    cost = max(others, key=lambda item: 2 * item.copies + item.element_bytes)
    held = [id(parameter) for item in muons for group in item.param_groups for parameter in group["params"]]
    matrices = frozenset(names[key] for key in held if key in names)
    return cost._replace(name="muon", matrices=matrices) if matrices else cost


def _of_instance(optimizer: Optimizer) -> OptimizerCost:
    """One of an unknown kind is taken to keep two copies."""
    name, package = type(optimizer).__name__.lower(), type(optimizer).__module__.partition(".")[0]

    def has(setting: str) -> bool:
        return any(group.get(setting) for group in optimizer.param_groups)

    if "8bit" in name or "fp8" in name or getattr(getattr(optimizer, "args", None), "optim_bits", 32) == 8:
        return _NAMED["adamw-8bit"]
    if package == "bitsandbytes":
        return OptimizerCost("adamw-fused", 0, 8, is_fused=True)  # float32 state, whatever the dtype
    copies = _COPIES.get(name, 2) + has("amsgrad") + has("centered") + (name in ("sgd", "rmsprop") and has("momentum"))
    is_fused = has("fused") or name.startswith("fused")
    known = [cost for cost in (_NAMED.get(name), *_NAMED.values()) if cost and cost[1:] == (copies, 0, is_fused, set())]
    return known[0] if known else OptimizerCost(f"{copies:g}", copies, is_fused=is_fused)


def orthogonalising_flops(shape: Sequence[int]) -> int:
    """Those of Muon's Newton-Schulz iteration on one matrix."""
    short, long = sorted(shape)
    return _NEWTON_SCHULZ_STEPS * (4 * short * short * long + 2 * short**3)


def round_elements(matrices: Sequence[int], ranks: int) -> int:
    """The most elements that one rank orthogonalises between two exchanges, given those of each matrix."""
    return max([min(_LEAST_ROUND, -(-sum(matrices) // ranks) + max(matrices, default=0)), *matrices])


def chunk_bytes(sizes: Iterable[int]) -> int:
    """With offloaded state, an optimizer steps at most so many bytes of shards at a time, or else one shard."""
    return min(_LARGEST_CHUNK, sum(sizes) // _LEAST_CHUNKS)


def window_bytes(chunk: int, offloaded: Sequence[int]) -> int:
    """The most bytes of shards whose offloaded state is on the device at one time."""
    return min(sum(offloaded), max([_CHUNKS_IN_FLIGHT * chunk, *offloaded]))
