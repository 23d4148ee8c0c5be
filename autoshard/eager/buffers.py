"""Gives all ranks the first rank's buffers before a forward pass, when DDP would."""

from __future__ import annotations

from collections.abc import Collection

import torch
from torch import Tensor, nn

from autoshard._torch.autograd import version_of
from autoshard.comm.mesh import MeshContext
from autoshard.runtime.checks.call_summary import stable_hash

_Places = tuple[tuple[int, str], ...]  # that hold one buffer: the number of a module, and a name
_Form = tuple[_Places, tuple[int, ...], torch.dtype]


class BufferBroadcast:
    """The broadcast of the first rank's buffers, due at the first call and after training calls outside `no_sync`."""

    def __init__(self, model: nn.Module, ignored: Collection[nn.Module], comm: MeshContext) -> None:
        skipped = {inner for module in ignored for inner in module.modules()}
        self._holders = [module._buffers for module in model.modules() if module not in skipped and module._buffers]
        self._has_state = any(
            m._buffers.keys() - m._non_persistent_buffers_set for m in model.modules() if m not in skipped
        )
        self._comm, self._is_due = comm, True
        self._state: list[tuple[int, int]] | None = None  # of the buffers when they were last known to be alike
        self._hashed: tuple[list[_Form] | None, int] = None, 0

    def _buffers(self) -> dict[_Places, Tensor]:
        places: dict[Tensor, list[tuple[int, str]]] = {}
        for number, holder in enumerate(self._holders):
            for name, tensor in holder.items():
                if tensor is not None and tensor.layout == torch.strided:
                    places.setdefault(tensor, []).append((number, name))
        return {tuple(sorted(found)): tensor for tensor, found in places.items()}

    def _present_state(self) -> list[tuple[int, int]]:
        return [(id(t), 0 if t.is_inference() else version_of(t)) for t in self._buffers().values()]

    def is_wanted(self) -> bool:
        """Whether it is due, and this rank's buffers may have changed."""
        return self._is_due and bool(self._holders) and self._state != self._present_state()

    def may_be_wanted(self) -> bool:
        """Whether any rank may want it. Buffers that are not persistent, such as rotary tables, seldom change."""
        return self._is_due and (self._has_state or (self._state is not None and self.is_wanted()))

    def forms_hash(self) -> int:
        """A hash of the buffers' places and shapes, if they are due. Ranks exchange those only if it differs."""
        if not (self._is_due and self._holders):
            return 0
        if (infos := _infos(self._buffers())) != self._hashed[0]:
            self._hashed = infos, stable_hash(infos)
        return self._hashed[1]

    def after_call(self, syncs: bool, ran_eagerly: bool) -> None:
        """Some eager kernels, such as BatchNorm's, write without a trace."""
        self._is_due = syncs
        if ran_eagerly:
            self._state = None

    @torch.no_grad()
    def run(self, forms_differ: bool) -> None:
        """All ranks call this together. A buffer that some have resized, or tied to another, stays each rank's own."""
        buffers = self._buffers()
        common = set(_infos(buffers))
        if forms_differ:
            common = common.intersection(*self._comm.gather(_infos(buffers), "a call of the model"))
        alike = [buffers[places] for places in sorted(info[0] for info in common)]
        for dtype in dict.fromkeys(tensor.dtype for tensor in alike):
            members = [tensor for tensor in alike if tensor.dtype == dtype]
            flat = torch.cat([tensor.reshape(-1).to(self._comm.device) for tensor in members])
            self._comm.groups.broadcast(flat)
            for tensor, part in zip(members, flat.split([t.numel() for t in members]), strict=True):
                with torch.inference_mode(tensor.is_inference()):
                    tensor.data.copy_(part.view(tensor.shape))  # a pending backward pass may have saved it
        self._state = self._present_state()


def _infos(buffers: dict[_Places, Tensor]) -> list[_Form]:
    return [(places, tuple(tensor.shape), tensor.dtype) for places, tensor in buffers.items() if tensor.numel()]
