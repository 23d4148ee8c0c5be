"""Follows shards through the user's own ops, and objects when a reduction or an index over one flows back.

It may flow back into a parameter, a gradient or the loss. A norm that is only logged is harmless.
"""

from __future__ import annotations

import contextlib
import os
import threading
import weakref
from collections.abc import Iterator
from typing import Any, NoReturn, Protocol

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from autoshard._torch import ops
from autoshard._torch.autograd import in_derivative
from autoshard._torch.dispatch import Resident
from autoshard._torch.stand_ins import with_gradients
from autoshard.errors import AutoshardError
from autoshard.runtime.marks import Kind, Mark, Marked, after, as_viewed, cuts_into_chunks, picks_rows
from autoshard.runtime.regions import Regions

_COMBINING = ("allreduce", "all_reduce", "broadcast", "reduce", "scatter", "recv")
_OVERWRITING = ("zero", "fill", "copy")


class Watcher(Protocol):
    """A model whose shards are being followed."""

    def owner_of(self, tensor: Tensor) -> tuple[str, bool] | None:
        """The parameter that lies there, or whose gradient does, and whether it is the gradient."""

    def refuse(self, mark: Mark, into: str) -> NoReturn: ...

    def doubt(self, mark: Mark, action: str) -> None: ...


class Flow:
    """One for the process. Its dispatch mode is on while some model has a watcher, and we are not running ourselves."""

    def __init__(self) -> None:
        self.watchers: weakref.WeakSet[Any] = weakref.WeakSet()
        self.writes = 0  # into parts, so far
        self.started: list[Any] | None = None  # the user's collectives, during a step that may be taken back
        self.has_branched = False  # on a shard's values, so that the ranks may be in different code
        self.has_lazy_gradients = False  # whether any model has made some
        self._marks = Regions[Mark]()
        # Views that an index beyond the shard has left whole or empty, so that their size does not give them away.
        self._picked = WeakIdKeyDictionary()
        self._mode = Resident(self._run)
        self._aside: set[int] = set()  # threads
        os.register_at_fork(after_in_child=self._stop)  # a DataLoader's workers train nothing

    def _stop(self) -> None:
        self.watchers.clear()
        self._mode.leave()

    def refresh(self) -> None:
        """Turn the mode on or off for this thread."""
        if threading.get_ident() in self._aside:
            return
        if self.watchers:
            self._mode.enter()
        elif not torch.is_inference_mode_enabled():  # whose end would have torch look for the mode that has gone
            self._mode.leave()
            self._marks.clear()

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """For our own work, which knows what a shard is."""
        thread = threading.get_ident()
        if thread in self._aside:
            yield
            return
        was_on = self._mode.leave()
        self._aside.add(thread)
        try:
            yield
        finally:
            self._aside.remove(thread)
            if was_on:
                self._mode.enter()
            if was_on or self.watchers:
                self.refresh()

    def mark(self, tensor: Tensor, mark: Mark | None) -> None:
        self._marks.set(tensor, mark)

    def mark_of(self, tensor: Tensor) -> Mark | None:
        if self._picked and tensor in self._picked:
            return self._picked[tensor][0]
        marks, is_inside = self._marks.get(tensor)
        if not marks:
            return None
        return marks[0] if is_inside else max(marks, key=lambda mark: mark.kind)._replace(numel=0)

    def _marked(self, items: Any) -> Marked:
        found = [(tensor, self.mark_of(tensor)) for tensor in ops.tensors_in(items)]
        return [(tensor, as_viewed(tensor, mark)) for tensor, mark in found if mark is not None]

    def _run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        is_plain_op = ops.has_schema(op)
        if self.has_lazy_gradients:
            args, kwargs = with_gradients((args, kwargs))
        marked = self._marked((args, *kwargs.values())) if self.watchers and is_plain_op else ()
        if not marked or in_derivative():
            result = op(*args, **kwargs)
            if self.started is not None and is_plain_op and op.namespace == "c10d":
                self.started.append(ops.work_of(result))
            return result
        info = ops.about(op)
        arguments = dict(zip(info.names, args, strict=False)) | kwargs
        if op.is_view:
            result = self._call(op, args, kwargs, marked)
            self._view(info, arguments, marked[0][1], result)
            return result
        if info.name == "_amp_foreach_non_finite_check_and_unscale":
            self.mark(arguments["found_inf"], marked[0][1]._replace(kind=Kind.OVERFLOW))
            return op(*args, **kwargs)
        marks = [self._lane(op, info, lane) for lane in ops.lanes(info, arguments)]
        result = self._call(op, args, kwargs, marked)
        if not info.written:
            for made, mark in zip(result if info.lists else [result], marks, strict=False):
                for tensor in ops.tensors_in([made]):
                    self.mark(tensor, mark._replace(numel=tensor.numel()) if mark and mark.numel else mark)
        return result

    def _call(self, op: Any, args: Any, kwargs: dict[str, Any], marked: Marked) -> Any:
        try:
            return op(*args, **kwargs)
        except (AutoshardError, torch.OutOfMemoryError, NotImplementedError, torch.distributed.DistError):
            raise
        except (RuntimeError, IndexError) as error:
            source = marked[0][1].source
            raise AutoshardError(
                f"{op.overloadpacket.__name__} failed on a tensor that comes from {source.name}, of which this rank "
                f"holds only a shard of shape {source.shape}: {error}\nUse the parameter only inside forward, or keep "
                f"it whole with constraints={{{source.name!r}: (Replicate(), ...)}}."
            ) from error

    def _view(self, info: ops.About, arguments: dict[str, Any], mark: Mark, result: Any) -> None:
        tensor = arguments[info.names[0]]
        if tensor in self._picked:
            self._picked.update(dict.fromkeys(ops.tensors_in([result]), self._picked[tensor]))
        elif picks_rows(info, arguments, mark) and result.numel() in (0, tensor.numel()):
            self._picked[result] = mark._replace(kind=Kind.MIXED, cause="indexing"), weakref.ref(tensor)
        elif cuts_into_chunks(info, tensor, mark):
            self.mark(tensor, mark._replace(numel=0))

    def _lane(self, op: Any, info: ops.About, arguments: dict[str, Any]) -> Mark | None:
        """Mark what one call writes, or object to it, and return the mark of its results."""
        targets = list(ops.tensors_in([arguments.get(name) for name in info.written]))
        marked = self._marked(arguments.values())
        if info.name in _OVERWRITING and targets:
            marked = [pair for pair in marked if pair[0] is not targets[0] or pair[1].cause == "indexing"]
        if not marked:
            for target in targets:
                if (old := self.mark_of(target)) is not None:
                    self.mark(target, Mark(Kind.PART, old.source, old.numel) if old.numel else None)
            return None
        mark = self._result(op, info, arguments, marked)
        for target in targets:
            if not info.lists or target.shape == targets[0].shape:  # a fused optimizer also writes its count of steps
                self._write(target, mark)
        return mark

    def _result(self, op: Any, info: ops.About, arguments: dict[str, Any], marked: Marked) -> Mark | None:
        worst = max((mark for _, mark in marked), key=lambda mark: mark.kind)
        if ops.is_collective(op):
            if not (ops.ranks_of(arguments) & worst.source.others):
                return worst
            if worst.kind is Kind.PART and any(word in info.name for word in _COMBINING):
                return worst._replace(kind=Kind.MIXED, cause=f"{info.name} across ranks")
            return None  # the user has put the parts together
        if info.name == "_local_scalar_dense" and worst.kind is not Kind.PART:
            self.has_branched |= arguments["self"].dtype == torch.bool
            self._tell(worst, "reads")
        if info.name == "ones_like" and arguments["self"].requires_grad and worst.kind > Kind.PART:  # backward's seed
            if worst.kind is not Kind.SUM:
                self._first().refuse(worst, "the loss")
            return None
        if info.name.startswith("new_") or (info.name.endswith("_like") and worst.kind is not Kind.PART):
            return None
        if op.namespace != "aten" and worst.kind is Kind.PART:
            self._tell(worst._replace(cause=str(op)), "hides")
            return worst
        if any(mark.kind is Kind.OVERFLOW for _, mark in marked) and worst.kind is Kind.PART:
            self._tell(worst._replace(kind=Kind.OVERFLOW), "reads")
        return after(info, arguments, marked)

    def _first(self) -> Watcher:
        return next(iter(self.watchers))

    def _tell(self, mark: Mark, action: str) -> None:
        for watcher in list(self.watchers):
            watcher.doubt(mark, action)

    def _write(self, target: Tensor, mark: Mark | None) -> None:
        self.writes += 1
        if target in self._picked and (base := self._picked[target][1]()) is not None:
            target = base
        for watcher in list(self.watchers) if mark and mark.kind > Kind.PART else ():
            owner = watcher.owner_of(target)
            # What one rank may do to a gradient alone is left for the step, where all can object together.
            if mark and owner and not (owner[1] and (mark.cause == "indexing" or self.has_branched)):
                watcher.refuse(mark, f"the gradient of {owner[0]}" if owner[1] else owner[0])
        if mark is not None and mark.kind is Kind.PART and (old := self.mark_of(target)) is not None:
            mark = mark._replace(numel=old.numel)
        self.mark(target, mark)


FLOW = Flow()
