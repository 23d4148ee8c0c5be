"""Compares a parallel model's outputs, gradients and buffers with those of one process."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from autoshard.capture.call import Argument
from autoshard.capture.tree import flatten
from autoshard.comm.mesh import MeshContext
from autoshard.errors import AutoshardError
from autoshard.graph.layout import SUM
from autoshard.params.sharded_tensor import as_whole
from autoshard.report.plan import Plan

Pairs = Sequence[tuple[str, Tensor, Tensor]]
# A gradient that is zero in theory, such as a key bias's, holds rounding noise of the size of the others.
_NOISE = 0.03


def paired(ours: Any, theirs: Any, path: str) -> Iterator[tuple[str, Tensor, Tensor]]:
    """The tensors of two results, side by side and named."""
    if isinstance(ours, Tensor) and isinstance(theirs, Tensor):
        yield path, ours, theirs
    elif isinstance(ours, Mapping) and isinstance(theirs, Mapping):
        for key, item in theirs.items():
            yield from paired(ours.get(key), item, f"{path}[{key!r}]")
    elif isinstance(theirs, tuple | list) and type(ours) is type(theirs) and len(ours) == len(theirs):
        for index, pair in enumerate(zip(ours, theirs, strict=True)):
            yield from paired(*pair, f"{path}[{index}]")
    elif dataclasses.is_dataclass(theirs) and type(ours) is type(theirs):
        for field in dataclasses.fields(theirs):
            yield from paired(getattr(ours, field.name), getattr(theirs, field.name), f"{path}.{field.name}")
    elif ours is not None or "Cache" not in type(theirs).__name__:  # in training, a key-value cache is left out
        found: tuple[list[Tensor], list[Tensor]] = [], []
        flatten(ours, found[0]), flatten(theirs, found[1])
        if type(ours) is not type(theirs) or len(found[0]) != len(found[1]):
            raise AutoshardError(f"The {path} is built differently in one process: {type(ours)} and {type(theirs)}.")
        yield from ((f"{path} (tensor {index})", *pair) for index, pair in enumerate(zip(*found, strict=True)))


def _wide(tensor: Tensor) -> Tensor:
    return tensor.detach().cpu().to(torch.complex128 if tensor.is_complex() else torch.float64)


def _largest(tensor: Tensor) -> float:
    return float(_wide(tensor).abs().nan_to_num(0, 0).max()) if tensor.numel() else 0.0


def _error(ours: Tensor, theirs: Tensor) -> float:
    ours, theirs = _wide(ours), _wide(theirs)
    same = (ours == theirs) | (ours.isnan() & theirs.isnan())
    return float((ours - theirs).abs().masked_fill(same, 0).nan_to_num(math.inf).max()) if ours.numel() else 0.0


class Comparison:
    """Collects the differences that one rank sees. Every rank makes the same calls, whatever it finds."""

    def __init__(self, comm: MeshContext, plan: Plan, tolerance: float) -> None:
        self.comm, self.plan, self.tolerance = comm, plan, tolerance
        self.batch_axes = tuple(map(plan.axis_names.index, plan.batch_axes))
        self.count, self.index = 1, 0  # of the sets of rows, and of this rank's
        for axis in self.batch_axes if plan.join_batches else ():
            self.count, self.index = (
                self.count * comm.shape[axis],
                self.index * comm.shape[axis] + comm.coordinate[axis],
            )
        self._found: dict[str, list[str]] = {"parameters": [], "outputs": [], "buffers": [], "inputs": []}

    def problems(self) -> str:
        """The first difference of each kind."""
        return "".join(
            f"\n  {lines[0]}" + (f" (and {len(lines) - 1} more among the {kind})" if lines[1:] else "")
            for kind, lines in self._found.items()
            if lines
        )

    def join(self, tensor: Tensor, argument: Argument) -> Tensor:
        """An input as one process gets it."""
        if isinstance(tensor, DTensor):
            return tensor.full_tensor()
        parts = dict(reversed(self.comm.gather((self.index, tensor.detach().cpu().clone()))))
        ordered = [parts[index] for index in range(self.count)]
        if argument.rows is not None:
            whole = torch.cat(ordered, argument.rows.dim)
        elif SUM in argument.layout:
            whole = torch.stack(ordered).sum(0, dtype=tensor.dtype)
        else:
            whole = ordered[0]
        return whole.requires_grad_(tensor.requires_grad)

    def compare_values(self, pairs: Pairs, only_first: bool = False) -> None:
        """`only_first` is for differences that an earlier one would explain."""
        quiet = only_first and any(self.comm.gather(any(self._found.values())))
        for name, ours, theirs in () if quiet else pairs:
            rows = self._rows_of(ours, theirs)
            self._compare("outputs", f"the {name}", ours, theirs if rows is None else theirs.take(rows))

    def compare_order(self, pairs: Pairs, alone: Mapping[str, Tensor]) -> None:
        """Where the model gives each rank's inputs some rows of the joined result, ours must be those."""
        for name, ours, theirs in pairs:
            own = alone.get(name)
            if not all(self.comm.gather(own is not None and own.shape == ours.shape != theirs.shape)):
                continue
            assert own is not None
            rows = self._rows_of(own, theirs)
            if rows is not None and all(
                self.comm.gather(_error(own, theirs.take(rows)) <= self.tolerance * _largest(own))
            ):
                self._compare("outputs", f"in the order of its rows, the {name}", ours, own, _largest(theirs))

    def compare_step(self, outputs: Pairs) -> None:
        """Compare the outputs, and run backward on both sides with a loss that differs by rank."""
        generator, flows = torch.Generator().manual_seed(0), []
        for name, ours, theirs in outputs:
            weights = torch.randn(theirs.shape, generator=generator, device="cpu", dtype=torch.float64)
            weights /= math.sqrt(theirs.numel() or 1)
            rows = self._rows_of(ours, theirs)
            self._compare("outputs", f"the {name}", ours, theirs if rows is None else theirs.take(rows))
            if ours.requires_grad and theirs.requires_grad and (rows is not None or ours.shape == theirs.shape):
                weights = weights.to(theirs.device) if theirs.numel() > 1 else torch.ones_like(theirs)
                share = 2 * (self.index + 1) / (self.count + 1)  # its mean over the ranks is 1
                local = weights * share if rows is None else weights.take(rows) * self.count
                flows.append((ours, local.to(ours.dtype), theirs, weights.to(theirs.dtype)))
        # Backward from a loss alone runs a graph of its own, which is the one that training uses.
        losses = [flow for flow in flows if flow[2].numel() == 1]
        for chosen in filter(None, [losses if len(losses) < len(flows) else [], flows]):
            mine, tangents, whole, cotangents = zip(*chosen, strict=True)
            torch.autograd.backward(mine, tangents, retain_graph=True)
            self.comm.run_or_raise_on_all(lambda: torch.autograd.backward(whole, cotangents, retain_graph=True))  # noqa: B023

    def compare_own_step(self, outputs: Pairs) -> None:
        """The same for outputs that are this rank's own, in one backward pass."""
        place = [self.comm.coordinate[axis] for axis in self.batch_axes]
        generator, flows = torch.Generator().manual_seed(hash(tuple(place)) % 2**32), []
        for name, ours, theirs in outputs:
            self._compare("outputs", f"the {name}", ours, theirs)
            if ours.requires_grad and theirs.requires_grad and ours.shape == theirs.shape:
                weights = 1 + torch.randn(theirs.shape, generator=generator, device="cpu")
                weights /= math.sqrt(theirs.numel() or 1)
                flows.append((ours, weights.to(ours), theirs, weights.to(theirs)))
        if all(self.comm.gather(bool(flows))):
            mine, tangents, whole, cotangents = zip(*flows, strict=True)
            torch.autograd.backward(mine, tangents)
            self.comm.run_or_raise_on_all(lambda: torch.autograd.backward(whole, cotangents))

    def compare_own_input(self, name: str, ours: Tensor, theirs: Tensor) -> None:
        if ours.requires_grad:
            self._compare("inputs", f"the gradient of the input {name}", ours.grad, theirs.grad)

    def mean_over_ranks(self, grad: Tensor | None) -> Tensor | None:
        """None if no rank has one."""
        parts = self.comm.gather(None if grad is None else grad.to_dense().cpu())
        present = [part for part in parts if part is not None]
        return (torch.stack(present).sum(0) / len(parts)).to(self.comm.device) if present else None

    def _rows_of(self, ours: Tensor, theirs: Tensor) -> Tensor | None:
        """The flat indices of this rank's rows in an output, or None if the output is not cut into rows."""
        dims = [dim for dim in range(ours.ndim) if ours.ndim == theirs.ndim and ours.shape[dim] != theirs.shape[dim]]
        if len(dims) != 1 or ours.shape[dims[0]] * self.count != theirs.shape[dims[0]]:
            return None
        # The batch may be merged with dimensions before it, as in (time * batch). The values tell with how much.
        dim, size = dims[0], ours.shape[dims[0]]
        indices = torch.arange(theirs.numel(), device=theirs.device).view(theirs.shape)
        candidates = [
            indices.unflatten(dim, (outer, self.count, -1)).select(dim + 1, self.index).flatten(dim, dim + 1)
            for outer in range(1, size + 1)
            if not size % outer
        ]
        errors = self.comm.gather([_error(ours, theirs.take(rows)) for rows in candidates])
        worst = list(map(max, zip(*errors, strict=True)))
        allowed = max(min(worst), self.tolerance * _largest(theirs))
        return next(rows for rows, error in zip(candidates, worst, strict=True) if error <= allowed)

    def compare_state(self, parallel: nn.Module, reference: nn.Module) -> None:
        largest = max((_largest(p.grad.to_dense()) for p in reference.parameters() if p.grad is not None), default=0.0)
        noise = max(_NOISE, math.sqrt(self.tolerance)) * largest
        own = dict(parallel.named_parameters())
        for name, theirs in reference.named_parameters():
            ours = self._whole_gradient(name, own[name].grad)
            self._compare("parameters", f"the gradient of {name}", ours, theirs.grad, noise)
        for name, buffer in reference.named_buffers():
            self._compare("buffers", f"the buffer {name}", parallel.get_buffer(name), buffer, _NOISE)

    def _whole_gradient(self, name: str, grad: Tensor | None) -> Tensor | None:
        if isinstance(grad, DTensor):
            return grad.full_tensor()
        if name not in self.plan.parameters:  # in ignored_modules: not averaged, and None on some
            return self.mean_over_ranks(grad)
        return None if grad is None else as_whole(grad)

    def compare_inputs(self, mine: Sequence[Tensor], joined: Sequence[Tensor], arguments: Sequence[Argument]) -> None:
        for ours, theirs, argument in zip(mine, joined, arguments, strict=True):
            got, want = (ours.grad, theirs.grad) if ours.requires_grad else (ours, theirs)
            if isinstance(got, DTensor):
                got = got.full_tensor()
            elif SUM in argument.layout and not ours.requires_grad:
                continue
            elif (argument.rows or SUM in argument.layout) and want is not None:
                want = want.chunk(self.count, argument.rows.dim)[self.index] if argument.rows else want
                want = want * self.count if ours.requires_grad else want  # each rank's own loss's gradient
            what = "the gradient of" if ours.requires_grad else "after forward,"
            self._compare("inputs", f"{what} the input {argument.name}", got, want)

    def _compare(self, kind: str, what: str, ours: Tensor | None, theirs: Tensor | None, least: float = 0.0) -> None:
        if ours is None or theirs is None or ours.shape != theirs.shape:
            here, there = ("None" if t is None else f"of shape {list(t.shape)}" for t in (ours, theirs))
            if here != there:
                self._found[kind].append(f"{what} is {here}, and in one process {there}")
            return
        theirs = theirs.to_dense()
        error, scale = _error(ours, theirs), _largest(theirs)
        tolerance = self.tolerance if ours.is_floating_point() or ours.is_complex() else 0.0
        if ours.dtype.itemsize == 2 and tolerance:
            tolerance = max(tolerance, 2 * torch.finfo(ours.dtype).eps)  # mixed_precision's output_dtype
        if error > tolerance * max(scale, least):
            self._found[kind].append(f"{what} is off by {error:.2e}, where its largest element is {scale:.2e}")
