"""Keeps ignored modules out of the trace: each call of one becomes a single opaque op."""

from __future__ import annotations

import contextlib
import functools
import json
import threading
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from autoshard._torch import tracing
from autoshard._torch.symbols import is_changing
from autoshard.capture.batch import batched_inputs, propagate_batch_through
from autoshard.capture.state import find_slots, swapped_tensors
from autoshard.capture.tree import Structure, flatten, holds_sizes, unflatten
from autoshard.errors import AutoshardError
from autoshard.graph.ir import Value
from autoshard.graph.joint import JointGraph
from autoshard.graph.sizes import Shape
from autoshard.kernels.ignored import BACKWARD, FORWARD, describe
from autoshard.rules import rule_for


@dataclass
class IgnoredCall:
    """Describes one call of an ignored module in the traced forward."""

    name: str
    module: nn.Module
    arguments: Structure
    dtypes: list[torch.dtype]
    differentiated: list[bool]  # per tensor argument
    floating: list[bool] = field(default_factory=list)  # per tensor result
    by_rows: bool = False


def check_ignored(model: nn.Module, modules: Any) -> tuple[nn.Module, ...]:
    if modules is None:
        return ()
    inside = set(model.modules()) - {model}
    modules = tuple(modules) if isinstance(modules, Iterator | Collection) and not isinstance(modules, str) else None
    if modules is None or not all(isinstance(module, nn.Module) and module in inside for module in modules):
        raise AutoshardError("ignored_modules must be a list of submodules of the model, such as [model.embedding].")
    theirs = {id(tensor) for module in modules for tensor in (*module.parameters(), *module.buffers())}
    for slot in find_slots(model, modules):
        if id(slot.tensor) in theirs:
            raise AutoshardError(
                f"{slot.name} is tied to a tensor in ignored_modules. Ignore both modules, or neither."
            )
    return modules


class _IgnoredModuleFunction(torch.autograd.Function):
    """Emits the opaque op that calls an ignored module, and the one that runs its backward."""

    @staticmethod
    def forward(
        ctx: Any, site: int, call: IgnoredCall, results: str, handle: Tensor, anchor: Tensor, *tensors: Tensor
    ) -> Any:
        ctx.save_for_backward(handle, anchor)
        ctx.site, ctx.call = site, call
        ctx.results = describe([anchor, *(t for t, wanted in zip(tensors, call.differentiated, strict=True) if wanted)])
        return tuple(FORWARD(handle, anchor, site, list(tensors), "", results))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        tracing.first_order_only("an ignored module")
        floating = [grad for grad, wanted in zip(grads, ctx.call.floating, strict=True) if wanted]
        found = iter(BACKWARD(*ctx.saved_tensors, ctx.site, floating, "", ctx.results))
        return (
            None,
            None,
            None,
            None,
            next(found),
            *(next(found) if wanted else None for wanted in ctx.call.differentiated),
        )


class IgnoredModules:
    """Hides the ignored modules from one trace, and records their calls."""

    def __init__(
        self, model: nn.Module, modules: Sequence[nn.Module], device: torch.device, dtype: torch.dtype | None
    ) -> None:
        """`dtype` is what the rest of the model computes in, under mixed precision."""
        inner = {module for outer in modules for module in outer.modules()}
        self.names = {module: name for name, module in model.named_modules() if module in inner}
        self.calls: list[IgnoredCall] = []
        self.links = 2 if self.names else 0  # how many inputs it adds
        self._device, self._dtype = device, dtype

    def inputs(self) -> list[Tensor]:
        """The handle and the anchor."""
        anchor = torch.zeros((), dtype=torch.float32, device=self._device, requires_grad=torch.is_grad_enabled())
        return [torch.zeros((), dtype=torch.int64, device="cpu"), anchor] if self.names else []

    @contextlib.contextmanager
    def hidden(self, inputs: Sequence[Tensor]) -> Iterator[None]:
        self.calls = []
        replacement = functools.partial(self._call, threading.current_thread(), inputs)
        with tracing.replaced_calls(self.names, replacement):
            yield

    def _call(
        self, tracer: threading.Thread, inputs: Sequence[Tensor], module: nn.Module, /, *args: Any, **kwargs: Any
    ) -> Any:
        if threading.current_thread() is not tracer:
            return module.forward(*args, **kwargs)
        tensors: list[Tensor] = []
        structure = flatten((args, kwargs), tensors)
        if holds_sizes(structure) or any(is_changing(size) for tensor in tensors for size in tensor.shape):
            raise AutoshardError(f"The ignored module {self.names[module]} gets a size that changes between calls.")
        own = next((p.dtype for p in module.parameters() if p.is_floating_point()), None) if self._dtype else None
        tensors = [tensor.to(own) if own and tensor.is_floating_point() else tensor for tensor in tensors]
        call = IgnoredCall(
            self.names[module], module, structure, [t.dtype for t in tensors], [t.requires_grad for t in tensors]
        )
        self.calls.append(call)
        returned, shapes = self._probe(call, [tuple(tensor.shape) for tensor in tensors])
        call.floating = [value.dtype.is_floating_point for value in shapes]
        results = _IgnoredModuleFunction.apply(len(self.calls) - 1, call, describe(shapes), *inputs, *tensors)
        return unflatten(returned, [t.to(self._dtype) if self._dtype and t.is_floating_point() else t for t in results])

    def _probe(self, call: IgnoredCall, shapes: Sequence[Shape]) -> tuple[Structure, list[Value]]:
        """What the module returns for inputs of these shapes. A fresh thread has none of the trace's modes."""
        kind = self._device.type
        autocast = torch.autocast(kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))

        def run() -> tuple[Structure, list[Value]]:
            slots, results = find_slots(call.module), list[Tensor]()
            homes = [(s.shape, s.tensor.dtype, self._device if s.tensor.is_meta else s.tensor.device) for s in slots]
            homes += [(shape, dtype, self._device) for shape, dtype in zip(shapes, call.dtypes, strict=True)]
            with tracing.fake_mode(), torch.no_grad(), autocast:
                fakes = [torch.empty(shape, dtype=dtype, device=device) for shape, dtype, device in homes]
                args, kwargs = unflatten(call.arguments, fakes[len(slots) :])
                with swapped_tensors(call.module, slots, fakes[: len(slots)]):
                    structure = flatten(call.module.forward(*args, **kwargs), results)
            return structure, [Value(tuple(map(int, t.shape)), t.dtype, self._device) for t in results]

        with ThreadPoolExecutor(1) as pool:
            return pool.submit(run).result()

    def place_rows(self, joint: JointGraph, copies: int) -> None:
        """Write into each op where the batch is in its operands and results."""
        joint.ignored, carried = list(self.calls), batched_inputs(joint)
        places: dict[int, tuple[list[Any], list[Any]]] = {}
        for node in joint.nodes if self.names and copies > 1 else ():
            if node.target in (FORWARD, BACKWARD):
                site, tensors = node.args[2:4]
                call = self.calls[site]
                if node.target is FORWARD:
                    ins = [min(carried[value]) if carried.get(value) else None for value in tensors]
                    call.by_rows = any(ins)
                    sides = places[site] = ins, self._result_rows(call, tensors, ins, node.results, copies)
                else:
                    ins, outs = places[site]
                    grads = [place for place, wanted in zip(ins, call.differentiated, strict=True) if wanted]
                    sides = [place for place, wanted in zip(outs, call.floating, strict=True) if wanted], [None, *grads]
                    if call.by_rows and not all(grads):
                        raise AutoshardError(
                            f"The ignored module {call.name} gets both rows of the batch and a shared tensor that "
                            "needs a gradient. Expand that tensor along the batch, or stop ignoring the module."
                        )
                node.args = (*node.args[:4], json.dumps([copies, *sides]) if call.by_rows else "", node.args[5])
            if not node.backward:
                propagate_batch_through(node, rule_for(node), copies, carried)

    def _result_rows(
        self,
        call: IgnoredCall,
        tensors: Sequence[Value],
        places: Sequence[Any],
        results: Sequence[Value],
        copies: int,
    ) -> list[Any]:
        if not call.by_rows:
            return [None] * len(results)
        shapes = [
            tuple(size // copies if place and dim == place.dim else size for dim, size in enumerate(value.shape))
            for value, place in zip(tensors, places, strict=True)
        ]
        found = []
        for whole, local in zip(results, self._probe(call, shapes)[1], strict=True):
            dims = [dim for dim, size in enumerate(local.shape) if size != whole.shape[dim]]
            if len(dims) != 1 or local.numel * copies != whole.numel:
                raise AutoshardError(
                    f"The ignored module {call.name} sees only this rank's rows, so each of its outputs must have the "
                    f"batch on one dimension, but one is {local}. Reduce over rows outside the module."
                )
            found.append((dims[0], whole.shape[dims[0]] // copies))
        return found
