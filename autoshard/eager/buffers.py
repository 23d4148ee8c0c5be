"""Gives all ranks the first rank's buffers before a forward pass, when DDP would."""

from __future__ import annotations

from collections.abc import Collection

import torch
from torch import Tensor, nn

from autoshard._torch.autograd import version_of
from autoshard.runtime.team import Team


class BufferBroadcast:
    """It is due on the first call, and after each call with gradients outside `no_sync`."""

    def __init__(self, model: nn.Module, ignored: Collection[nn.Module], team: Team) -> None:
        skipped = {inner for module in ignored for inner in module.modules()}
        self._holders = [module._buffers for module in model.modules() if module not in skipped and module._buffers]
        self._team, self._is_due = team, True
        self._state: list[tuple[int, int]] | None = None  # of the buffers when they were last known to be alike

    def _buffers(self) -> list[Tensor]:
        found = [tensor for holder in self._holders for tensor in holder.values() if tensor is not None]
        return list({id(tensor): tensor for tensor in found if tensor.layout == torch.strided}.values())

    def _present_state(self) -> list[tuple[int, int]]:
        return [(id(tensor), 0 if tensor.is_inference() else version_of(tensor)) for tensor in self._buffers()]

    def is_wanted(self) -> bool:
        """Whether it is due, and this rank's buffers may have changed."""
        return self._is_due and bool(self._holders) and self._state != self._present_state()

    def after_call(self, syncs: bool, ran_eagerly: bool) -> None:
        """Some eager kernels, such as BatchNorm's, write without a trace."""
        self._is_due = syncs
        if ran_eagerly:
            self._state = None

    @torch.no_grad()
    def run(self) -> None:
        """All ranks call this together. A buffer that has grown on some, as a cache may, stays each rank's own."""
        buffers = self._buffers()
        everyone = self._team.gather([(tuple(t.shape), t.dtype) for t in buffers], "a call of the model")
        alike = [t for t, *forms in zip(buffers, *everyone, strict=False) if len(set(forms)) == 1 and t.numel()]
        for dtype in dict.fromkeys(tensor.dtype for tensor in alike):
            members = [tensor for tensor in alike if tensor.dtype == dtype]
            flat = torch.cat([tensor.reshape(-1).to(self._team.device) for tensor in members])
            self._team.groups.broadcast(flat)
            for tensor, part in zip(members, flat.split([t.numel() for t in members]), strict=True):
                with torch.inference_mode(tensor.is_inference()):
                    tensor.data.copy_(part.view(tensor.shape))  # a pending backward pass may have saved it
        self._state = self._present_state()
