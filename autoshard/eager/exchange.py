"""Lets ranks gather weights and reduce gradients when they need to, though each may run other code.

A rank that needs something says so in a round, which every rank joins with its own next request. All then do the one
thing that the requests select, so their collectives match whatever each of them is computing. A rank that has
finished goes on joining rounds until all have.
"""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from autoshard._torch.autograd import without_autocast
from autoshard._torch.dispatch import unobserved
from autoshard._torch.stand_ins import unredirected
from autoshard.eager import transfers
from autoshard.eager.bundles import Bundles, Form
from autoshard.errors import AutoshardError
from autoshard.options import Options
from autoshard.runtime.weights import Weights


class Need(enum.IntEnum):
    """What a rank asks for. The first that any rank asks for is served, so that one which lags can catch up."""

    FAILED = enum.auto()
    GATHER = enum.auto()
    REDUCE = enum.auto()
    PASS = enum.auto()  # to go on into a collective of the user's, where it could not answer
    DONE = enum.auto()


@contextlib.contextmanager
def plainly() -> Iterator[None]:
    """For our own ops in the middle of the user's."""
    with unobserved(), unredirected(), without_autocast(), torch.no_grad():
        yield


class Exchange:
    """What is gathered changes only in rounds, and so is the same on all ranks."""

    def __init__(self, weights: Weights, bundles: Bundles, options: Options) -> None:
        self._weights, self._bundles, self._options, self._team = weights, bundles, options, weights.team
        self._following: dict[tuple[str, int], int] = {}  # the bundle that came next the last time, to prefetch
        self._gathered: dict[int, transfers.Finish | dict[int, Tensor]] = {}  # by bundle, the oldest first
        self._claimed: set[int] = set()  # those that this rank has asked for
        self._pending: dict[int, Tensor] = {}  # whole gradients, by parameter
        self._reducing: transfers.Finish | None = None
        self.deliver: Callable[[dict[int, Tensor]], None] = lambda gradients: None
        self._forms: Sequence[Form] = ()
        self._phase, self._previous, self._has_failed = "", -1, False

    def begin(self, phase: str, forms: Sequence[Form], room: int, bucket: int = 0) -> None:
        """Gathered weights may take `room` bytes. Backward goes on with those that forward has left."""
        if phase != "backward" or forms is not self._forms:
            self.drop()
        self._phase, self._forms, self._room, self._bucket = phase, forms, room, bucket
        self._previous, self._has_failed, self._pending = -1, False, {}

    def shard(self, index: int) -> Tensor:
        """In the dtype in which it is used."""
        form = self._forms[index]
        with plainly():
            return self._weights.plain_shard(form.slot, form.parameter).to(form.dtype)

    def whole(self, index: int) -> Tensor:
        form, bundle = self._forms[index], self._bundles.of[index]
        if not form.is_sharded:
            return self.shard(index)
        if bundle not in self._claimed:
            self._ask(Need.GATHER, bundle)
            self._claimed.add(bundle)
        return self._wait(bundle)[index]

    def add_gradient(self, index: int, gradient: Tensor) -> None:
        with plainly():
            gradient = gradient.to_dense().to(self._options.reduce_dtype(gradient.dtype))
            self._pending[index] = self._pending[index] + gradient if index in self._pending else gradient
        if sum(tensor.nbytes for tensor in self._pending.values()) > self._bucket:
            self._ask(Need.REDUCE, tuple(sorted(self._pending)))

    def let_pass(self) -> None:
        self._ask(Need.PASS)

    def finish(self) -> None:
        """Returns when all ranks have finished, and no collective is running."""
        if self._pending:
            self._ask(Need.REDUCE, tuple(sorted(self._pending)))
        self._ask(Need.DONE)
        with plainly():
            self._deliver_reduced()
        for bundle in self._gathered:
            self._wait(bundle)

    def fail(self, error: Exception) -> None:
        """Tell the others, unless it is they who have failed."""
        if not self._has_failed:
            with contextlib.suppress(AutoshardError):
                self._ask(Need.FAILED, f"{type(error).__name__}: {error}")

    def drop(self) -> None:
        """Let go of all that has been gathered."""
        for bundle in list(self._gathered):
            self._evict(bundle)
        finish, self._reducing = self._reducing, None
        if finish is not None:
            with plainly():
                finish()

    def _ask(self, need: Need, detail: Any = None) -> None:
        while True:
            try:
                requests = self._team.gather((need, detail), f"the model's {self._phase}")
            except AutoshardError:
                self._has_failed = True
                raise
            first = min(wanted for wanted, _ in requests)
            details = [theirs for wanted, theirs in requests if wanted == first]
            if first == Need.FAILED:
                self._has_failed = True
                rank = requests.index((first, details[0]))
                raise AutoshardError(f"The model's {self._phase} failed on rank {rank} of the mesh, with {details[0]}")
            if first == Need.GATHER:
                bundle = max(details) if self._phase == "backward" else min(details)
                self._gather(bundle)
                if (need, detail) == (first, bundle):
                    return
                continue
            if first == Need.REDUCE:
                self._reduce(sorted(set().union(*details)))
            if need == first:
                return

    def _gather(self, bundle: int) -> None:
        self._following[self._phase, self._previous], self._previous = bundle, bundle
        following = self._following.get((self._phase, bundle), bundle)
        wanted = [bundle, following] if self._size(bundle) + self._size(following) <= self._room else [bundle]
        for new in wanted:
            if new in self._gathered:
                continue
            # Backward meets the latest first. A loop without gradients meets the oldest first, again and again.
            spare = [other for other in self._gathered if other not in wanted]
            while spare and sum(map(self._size, (*self._gathered, new))) > self._room:
                self._evict(spare.pop(0 if self._phase in ("forward", "backward") else -1))
            members = [index for index in self._bundles.members[new] if self._forms[index].is_sharded]
            with plainly():
                self._gathered[new] = transfers.gather(self._weights, {index: self.shard(index) for index in members})

    def _size(self, bundle: int) -> int:
        return sum(self._forms[i].bytes for i in self._bundles.members[bundle] if self._forms[i].is_sharded)

    def _wait(self, bundle: int) -> dict[int, Tensor]:
        found = self._gathered[bundle]
        if callable(found):
            with plainly(), torch.inference_mode(False):
                found = self._gathered[bundle] = found()
        return found

    def _evict(self, bundle: int) -> None:
        self._wait(bundle)
        del self._gathered[bundle]
        self._claimed.discard(bundle)

    def _reduce(self, indices: Sequence[int]) -> None:
        """A rank that has no gradient for one of these, or none yet, sends zeros."""
        with plainly():
            self._deliver_reduced()
            gradients = {}
            for index in indices:
                if index not in self._pending:
                    slot, dtype = self._forms[index].slot, self._options.reduce_dtype(self._forms[index].dtype)
                    self._pending[index] = torch.zeros(slot.shape, dtype=dtype, device=self._team.device)
                gradients[index] = self._pending.pop(index)
            self._reducing = transfers.average(self._weights, gradients)

    def _deliver_reduced(self) -> None:
        finish, self._reducing = self._reducing, None
        if finish is not None:
            self.deliver(finish())
