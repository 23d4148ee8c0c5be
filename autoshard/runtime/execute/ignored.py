"""Runs the ignored modules for one call of the model, and keeps their autograd graphs until its backward."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from autoshard._torch.autograd import dispatch_state, keeps_graph, without_autocast
from autoshard._torch.overrides import whole_tensors
from autoshard.capture.ignored import IgnoredCall
from autoshard.capture.tree import flatten, unflatten
from autoshard.kernels.ignored import runners


class IgnoredModuleCall:
    """Runs the ignored modules eagerly, when the graphs of one call ask for them."""

    def __init__(self, calls: Sequence[IgnoredCall], copies: int, device: torch.device) -> None:
        """`copies` counts the ranks with different rows. A module gets its rank's gradient, not the mean's share."""
        self._calls, self._copies = calls, copies
        self._as_called, self._training = dispatch_state(), torch.is_grad_enabled()
        self._graphs: dict[int, tuple[list[Tensor], list[Tensor]]] = {}
        runners[id(self)] = self
        anchor = torch.zeros((), dtype=torch.float32, device=device, requires_grad=self._training)
        self.inputs = [torch.tensor(id(self), device="cpu"), anchor]

    def forward(self, site: int, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        call, results = self._calls[site], list[Tensor]()
        with self._as_called(), whole_tensors(), torch.set_grad_enabled(self._training):
            # Copies, because the graph may reuse its buffers while the module's own backward still needs them.
            leaves = [t.detach().requires_grad_(flag) for t, flag in zip(tensors, call.differentiated, strict=True)]
            args, kwargs = unflatten(call.arguments, [leaf.clone() for leaf in leaves])
            flatten(call.module(*args, **kwargs), results)
        outputs = [result for result, floating in zip(results, call.floating, strict=True) if floating]
        self._graphs[site] = [leaf for leaf in leaves if leaf.requires_grad], outputs
        return results

    def backward(self, site: int, grads: Sequence[Tensor]) -> Sequence[Tensor | None]:
        scale, keep = self._copies if self._calls[site].by_rows else 1, keeps_graph()
        leaves, outputs = self._graphs[site] if keep else self._graphs.pop(site)
        pairs = [
            (out, grad.to(out.device) * scale) for out, grad in zip(outputs, grads, strict=True) if out.requires_grad
        ]
        for leaf in leaves:
            leaf.grad = None
        if pairs:
            with self._as_called(), whole_tensors(), without_autocast():
                torch.autograd.backward([out for out, _ in pairs], [grad for _, grad in pairs], retain_graph=keep)
        return [None if leaf.grad is None else leaf.grad / scale for leaf in leaves]
