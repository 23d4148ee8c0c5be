"""A process group whose functional collectives run in Python, so that graphs hold the same ops on every transport."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from autoshard.errors import AutoshardError

_Base: Any = c10d.ProcessGroup
_Work: Any = c10d.Work


class _Finished(_Work):
    def wait(self, timeout: Any = None) -> bool:
        return True


class PythonGroup(_Base):
    """A collective is over when its call returns. What `collectives` lacks goes to `gloo`, which has the same ranks."""

    def __init__(self, name: str, gloo: Any, collectives: Any, folds: Mapping[str, Any]) -> None:
        super().__init__(gloo.rank(), gloo.size())
        self._gloo = weakref.proxy(gloo)  # it may be the world's, whose end is to free this group
        self._collectives, self._finished = collectives, _Finished()
        self._folds = {getattr(c10d.ReduceOp, key.upper()): fold for key, fold in folds.items()}
        cpu, kind = torch.device("cpu"), c10d.ProcessGroup.BackendType.GLOO
        self._set_default_backend(kind)
        self._register_backend(cpu, kind, gloo._get_backend(cpu))
        c10d._register_process_group(name, self)  # type: ignore[arg-type]

    def allreduce(self, tensors: Sequence[Tensor], options: Any) -> Any:
        if (fold := self._folds.get(options.reduceOp.op)) is None or not all(map(Tensor.is_contiguous, tensors)):
            return self._gloo.allreduce(tensors, options)
        for tensor in tensors:
            self._collectives.all_reduce(tensor, fold)
        return self._finished

    def allgather_into_tensor_coalesced(self, results: Sequence[Tensor], sources: Sequence[Tensor], _: Any) -> Any:
        for result, source in zip(results, sources, strict=True):
            self._collectives.all_gather(result, source.contiguous())
        return self._finished

    def reduce_scatter_tensor_coalesced(
        self, results: Sequence[Tensor], sources: Sequence[Tensor], options: Any
    ) -> Any:
        if (fold := self._folds.get(options.reduceOp.op)) is None:
            return self._gloo.reduce_scatter_tensor_coalesced(results, sources, options)
        for result, source in zip(results, sources, strict=True):
            self._collectives.reduce_scatter(result, source.contiguous(), fold)
        return self._finished

    def alltoall_base(self, result: Tensor, source: Tensor, taken: list[int], given: list[int], options: Any) -> Any:
        if len({*taken, *given}) > 1:
            raise AutoshardError("An all-to-all of unequal parts needs gloo. Set AUTOSHARD_CPU_TRANSPORT=gloo.")
        self._collectives.all_to_all(result, source.contiguous())
        return self._finished
