"""Passes small Python objects between the ranks of a mesh, through the process group's store."""

from __future__ import annotations

import contextlib
import pickle
import socket
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import psutil
import torch.distributed as dist

from autoshard.errors import AutoshardError
from autoshard.runtime.names import show_names
from autoshard.runtime.rendezvous import SAME_ORDER, UNHARMED, Rendezvous, unused_name

T = TypeVar("T")
_MOST_BYTES = 2**22  # in one request; a TCPStore refuses 8 MiB
_ALL = "all"


class Channel:
    """Every method is called by all ranks together.

    Each names the caller's `activity`. If the ranks name different ones, all raise, and the channel stays usable.
    The exception is an activity that all ranks have among their `offers`: those that wait in `gather` or `compare` for
    something else call its method first, which must begin by meeting under that name, and withdraw the offer.
    """

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: Callable[[], float]) -> None:
        self._store = dist.PrefixStore(unused_name(store, rank, size, timeout()), store)
        self._rank, self._size = rank, size
        self.rendezvous = Rendezvous(self._store, rank, size, timeout)
        self.hosts: list[str] = []  # by rank, once connected
        self.offers: dict[str, weakref.WeakMethod[Callable[[], None]]] = {}
        self._last_use = [0.0]
        if dist.get_rank() == 0:
            weakref.finalize(self, _linger, self._store, self._last_use, 0.2 + 4 * self.rendezvous.longest_pause)

    def connect(self, activity: str) -> None:
        """Learn where the other ranks run."""
        host, own = socket.gethostname(), psutil.Process()
        everyone = self.gather((host, own.pid, own.create_time()), activity)
        self.hosts = [name for name, _, _ in everyone]
        for rank, (name, pid, started) in enumerate(everyone):
            if name == host and rank != self._rank:
                with contextlib.suppress(psutil.Error):  # containers may share a name and not see each other
                    if (process := psutil.Process(pid)).create_time() == started:
                        self.rendezvous.neighbours[rank] = process

    def gather(self, item: T, activity: str) -> list[T]:
        """Every rank's object. If all are equal, which is the case on every step, none is sent."""
        everyone = self.compare(item, None, activity, 0)
        return [item] * self._size if everyone is None else [theirs for theirs, _ in everyone]

    def compare(self, claim: Any, detail: Any, activity: str, balance: int) -> list[tuple[Any, Any]] | None:
        """None if all claims are equal and the balances add up to 0, and else every rank's claim and detail."""
        while True:
            with self._using():
                if self.rendezvous.meet(activity, pickle.dumps(claim), balance):
                    return None
                methods = {name: method for name, offer in self.offers.items() if (method := offer())}
                everyone = self._send_around((activity, set(methods), (claim, detail)))
            activities, offered, items = zip(*everyone, strict=True)
            if len(set(activities)) == 1:
                return list(items)
            wanted = set(activities).intersection(*offered)
            if not wanted:
                raise _out_of_step(activities)
            if min(wanted) != activity:
                methods[min(wanted)]()

    def _meet_after_posting(self, activity: str) -> None:
        """This offers nothing, since further rounds would overwrite what was posted."""
        if not self.rendezvous.meet(activity, b""):
            raise _out_of_step([theirs for theirs, _, _ in self._send_around((activity, set(), None))])

    def to_first(self, item: T, activity: str) -> list[T]:
        """Every rank's object on the first rank, and an empty list on the others."""
        with self._using():
            turn = self._post(f"from/{self._rank}", item)
            self._meet_after_posting(activity)
            return self._read_all(turn) if self._rank == 0 else []

    def from_first(self, item: T, activity: str) -> T:
        """The first rank's object."""
        with self._using():
            turn = self._post(_ALL, item) if self._rank == 0 else self._turn
            self._meet_after_posting(activity)
            return item if self._rank == 0 else self._read(turn, _ALL)

    def scatter(self, items: Sequence[T], activity: str) -> T:
        """This rank's entry of the first rank's list."""
        with self._using():
            turn = self._turn
            for rank, item in enumerate(items if self._rank == 0 else ()):
                self._post(f"to/{rank}", item)
            self._meet_after_posting(activity)
            return self._read(turn, f"to/{self._rank}")  # type: ignore[no-any-return]

    def _send_around(self, item: Any) -> list[Any]:
        """By way of the first rank, so that the store answers one request for each rank and not one for each pair."""

        def meet() -> None:
            if not self.rendezvous.meet("an exchange between the ranks", b""):
                raise AutoshardError(f"The ranks are out of step, since one was interrupted. {SAME_ORDER}")

        turn = self._post(f"from/{self._rank}", item)
        meet()
        turn = self._post(_ALL, self._read_all(turn)) if self._rank == 0 else self._turn
        meet()
        return self._read(turn, _ALL)  # type: ignore[no-any-return]

    @property
    def _turn(self) -> int:
        """A key that is written before one round is read before the next, so two sets of keys are enough."""
        return self.rendezvous.round % 2

    def _post(self, name: str, item: Any) -> int:
        store: Any = self._store
        key, data = f"{self._turn}/{name}", pickle.dumps(item)
        store.set(key, data[:_MOST_BYTES])
        for start in range(_MOST_BYTES, len(data), _MOST_BYTES):
            store.append(key, data[start : start + _MOST_BYTES])
        return self._turn

    def _read(self, turn: int, name: str) -> Any:
        return pickle.loads(self._store.get(f"{turn}/{name}"))

    def _read_all(self, turn: int) -> list[Any]:
        return list(map(pickle.loads, self._store.multi_get([f"{turn}/from/{rank}" for rank in range(self._size)])))

    @contextlib.contextmanager
    def _using(self) -> Iterator[None]:
        try:
            yield
        except (dist.DistNetworkError, dist.DistStoreError) as error:
            raise AutoshardError(
                "The process group's store is gone, so the first rank or its launcher has exited. See its own error."
            ) from error
        self._last_use[0] = time.monotonic()


def _linger(store: dist.Store, last_use: list[float], seconds: float) -> None:
    """Without a launcher the store lives in the first rank, which must not take it down while others still read."""
    time.sleep(max(0.0, last_use[0] + seconds - time.monotonic()))


def _out_of_step(activities: Sequence[str]) -> AutoshardError:
    ranks: dict[str, list[str]] = {}
    for rank, activity in enumerate(activities):
        ranks.setdefault(activity, []).append(str(rank))
    where = ", and ".join(f"rank {show_names(members)} is in {activity}" for activity, members in ranks.items())
    return AutoshardError(f"The ranks are out of step: {where}. {SAME_ORDER} {UNHARMED}")
