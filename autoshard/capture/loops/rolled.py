"""The op that stands for a rolled loop in torch's trace, in each pass. It does not outlive the graph's conversion."""

from __future__ import annotations

import contextvars
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from autoshard._torch.deferring import outside_trace
from autoshard._torch.inspection import is_recording, sources_of
from autoshard.capture.blocks.boundary import TensorMeta
from autoshard.capture.loops.rolling import LoopIterations
from autoshard.capture.loops.sites import CallSite
from autoshard.graph.loop import Affine

_library = torch.library.Library("autoshard", "FRAGMENT")
# Forward takes the arrays' sources, and gives the written arrays and a token. Backward takes that and their gradients.
_library.define("rolled_loop(Tensor[] tensors, int loop, bool backward) -> Tensor[]")
ROLLED = torch.ops.autoshard.rolled_loop.default

_forms: contextvars.ContextVar[Sequence[TensorMeta]] = contextvars.ContextVar("forms")  # of the op being called
torch.library.register_fake(ROLLED, lambda *args: [form.empty() for form in _forms.get()], lib=_library)


class RolledLoop:
    """Represents `LoopIterations` in the trace, and notes which gradients reach them. Arrays go by their numbers."""

    def __init__(self, number: int, stretch: LoopIterations) -> None:
        self.number, self.stretch = number, stretch
        self.sourced = [index for index, array in enumerate(stretch.arrays) if array.source is not None]
        self.written = [index for index, array in enumerate(stretch.arrays) if array.is_written]
        self.received: list[int] = []  # the written arrays that get a gradient from outside
        self.active: set[int] = set()  # all arrays that have a gradient
        self.sent: list[int] = []  # those whose sources get it
        self._reaches = self._dependencies()

    def _dependencies(self) -> dict[int, set[int]]:
        """For each array that is written, those to which one iteration passes its gradient."""
        stretch, counter = self.stretch, self.stretch.counters[0]
        reaches: dict[int, set[int]] = {array: set() for array in self.written}
        with outside_trace():
            windows = [form.empty().requires_grad_(form.requires_grad) for form in stretch.window_forms(counter)]
            made = stretch.run_body(windows, lambda number: number.at(counter) if type(number) is Affine else number)
        for (array, _, _), tensor in zip(stretch.writes, made, strict=True):
            found = sources_of(tensor, windows) if tensor.grad_fn else None
            reads = found[0] if found else [index for index, window in enumerate(windows) if window is tensor]
            reaches[array].update(stretch.reads[index][0] for index in reads)
        return reaches

    def apply(self, sources: Sequence[Tensor]) -> Sequence[Tensor]:
        """The written arrays."""
        return _LoopPasses.apply(self, *sources)

    def emit(self, tensors: Sequence[Tensor], forms: Sequence[TensorMeta], backward: bool) -> list[Tensor]:
        token = _forms.set(forms)
        try:
            return ROLLED(list(tensors), self.number, backward)
        finally:
            _forms.reset(token)

    def route(self, received: list[int]) -> None:
        """Works out which gradients there are, so that what gets none in eager mode gets none here."""
        if self.received or torch.is_grad_enabled() or not is_recording():
            raise LoopError("forward takes a gradient through a loop", self.stretch.sites)
        self.received, waiting = received, list(received)
        while waiting:
            if (array := waiting.pop()) not in self.active:
                self.active.add(array)
                waiting += self._reaches.get(array, ())
        self.sent = [array for array in self.sourced if array in self.active]


class LoopError(Exception):
    """Signals that tracing has to start again, without putting off the calls from `sites`."""

    def __init__(self, message: str, sites: Iterable[CallSite]) -> None:
        super().__init__(message)
        self.sites = set(sites)


class _LoopPasses(torch.autograd.Function):
    """Emits the op of a rolled loop in forward, and the op of its gradient in backward."""

    @staticmethod
    def forward(ctx: Any, loop: RolledLoop, *sources: Tensor) -> tuple[Tensor, ...]:
        forms = [loop.stretch.arrays[array].form for array in loop.written]
        *results, token = loop.emit(sources, [*forms, forms[0]._replace(shape=(0,), strides=None)], backward=False)
        ctx.loop = loop
        ctx.save_for_backward(token)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(t for t, form in zip(results, forms, strict=True) if not form.requires_grad))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        loop = ctx.loop
        loop.route([array for array, grad in zip(loop.written, grads, strict=True) if grad is not None])
        made = []
        if loop.sent:
            forms = [loop.stretch.arrays[array].form._replace(strides=None) for array in loop.sent]
            made = loop.emit([*ctx.saved_tensors, *(grad for grad in grads if grad is not None)], forms, backward=True)
        return None, *map(dict(zip(loop.sent, made, strict=True)).get, loop.sourced)
