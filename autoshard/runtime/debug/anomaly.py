"""Finds the op that made a NaN, under torch's anomaly mode.

The compiled pieces run as always, so results and random numbers do not change. A piece whose results have a NaN is then
replayed op by op. The replay runs on this rank alone, and so has stand-ins for the results of collectives.
"""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from autoshard.errors import AutoshardError, AutoshardWarning
from autoshard.graph.ir import GroupName, Node, Value
from autoshard.graph.sizes import concrete, concrete_shape, map_sizes
from autoshard.kernels import ignored
from autoshard.lower.local import WAIT, WEIGHT, is_comm
from autoshard.runtime.debug.source import PieceSource, current_call

_MADE = "made a NaN"


def is_checking() -> bool:
    return torch.is_anomaly_enabled() and torch.is_anomaly_check_nan_enabled()


def has_nan(tensor: Tensor) -> bool:
    is_inexact = tensor.is_floating_point() or tensor.is_complex()
    return is_inexact and bool((tensor if tensor.itemsize > 1 else tensor.float()).isnan().any())


class NanSource(NamedTuple):
    """Says where a NaN first appeared in one pass."""

    place: str
    is_origin: bool  # False if the op has only passed on a NaN that it read

    def __str__(self) -> str:
        return f"{self.place} {_MADE if self.is_origin else 'read a NaN'}"


def report_forward(found: NanSource) -> None:
    """Warn at once, since there may be no backward pass, or another stage's may fail first."""
    call = current_call.get()
    if call is None or (not found.is_origin and (call.module or call.forward_nan)):  # it has been reported before
        return
    call.forward_nan = str(found)
    warnings.warn(f"Anomaly mode: in forward, {found}.", AutoshardWarning, stacklevel=2)


def gradient_error(found: NanSource | None) -> AutoshardError:
    """Return the error for a backward pass whose results have a NaN."""
    call, lines = current_call.get(), ["Anomaly mode: the backward pass returned nan values."]
    lines += [f"In forward, {call.forward_nan}."] if call and call.forward_nan else []
    lines += [f"In backward, {found}."] if found else []
    if not any(_MADE in line for line in lines):
        lines.append("It came from an input, a parameter, another rank, or a pass that ran outside anomaly mode.")
    return AutoshardError(" ".join(lines))


def find_nan(source: PieceSource, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> NanSource | None:
    """Return where the NaNs among a piece's outputs come from, or None if there are none."""
    # A collective that has not been waited for has yet to fill its result.
    in_flight = {value for node in source.graph.nodes if is_comm(node) for value in node.results}
    pairs = zip(source.graph.outputs, outputs, strict=True)
    with_nan = [value for value, tensor in pairs if value not in in_flight and has_nan(tensor)]
    if not with_nan:
        return None
    causes = _replay(source, inputs)
    if cause := next(filter(None, map(causes.get, with_nan)), None):
        return cause
    # Only a collective or a fused kernel can have made it. The output's own op is the nearest that is known.
    op = next((node for node in source.graph.nodes if with_nan[0] in node.results), None)
    return NanSource(source.describe(op) if op else source.module, False)


def _replay(source: PieceSource, inputs: Sequence[Tensor]) -> dict[Value, NanSource | None]:
    """For each value with a NaN, its source. That of an input is None."""
    graph = source.graph
    tensors = dict(zip(graph.inputs, inputs, strict=True))
    causes: dict[Value, NanSource | None] = {value: None for value, tensor in tensors.items() if has_nan(tensor)}
    last_read = {value: op for op in graph.nodes for value in op.operands}
    for op in graph.nodes:
        read = [causes[value] for value in op.operands if value in causes]
        for value, tensor in zip(op.results, _run_alone(op, [tensors[value] for value in op.operands]), strict=True):
            tensors[value] = tensor
            if "empty" not in str(op.target) and has_nan(tensor):
                only_moves = op.is_view or op.note.stream == WEIGHT  # so the op that computes with it is named instead
                own = None if read and only_moves else NanSource(source.describe(op), not read)
                causes[value] = next(filter(None, read), own)
        for value in set(op.operands):
            if last_read[value] is op:
                del tensors[value]
    return causes


def _run_alone(op: Node, operands: Sequence[Tensor]) -> Sequence[Tensor]:
    """Run an op, or make up its results if it needs other ranks or would call the user's code again."""
    if op.target is WAIT:
        return operands[:1]
    if is_comm(op):
        (value,), flat = op.results, operands[0].flatten()
        copies = -(-concrete(value.numel) // max(flat.numel(), 1))
        return [flat.repeat(copies)[: concrete(value.numel)].view(concrete_shape(value.shape)).to(value.device)]
    if op.target in (ignored.FORWARD, ignored.BACKWARD) or any(isinstance(item, GroupName) for item in op.args):
        fill = torch.nan if any(map(has_nan, operands)) else 1.0
        return [_filled(value, fill) for value in op.results]
    args, kwargs = map_sizes(op.bind(operands), concrete)
    try:
        made = op.target(*args, **kwargs)
    except (RuntimeError, IndexError):  # it cannot take the stand-ins, for example as indices
        return [_filled(value, 1.0) for value in op.results]
    return [made] if op.slots is None else [made[slot] for slot in op.slots]


def _filled(value: Value, fill: float) -> Tensor:
    shape = concrete_shape(value.shape)
    return torch.full(shape, fill if value.dtype.is_floating_point else 0, dtype=value.dtype, device=value.device)
