"""Passes small Python objects between the ranks of a mesh, through the process group's store."""

from __future__ import annotations

import contextlib
import pickle
import socket
import time
import weakref
import zlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, Generic, NamedTuple, NoReturn, Protocol, Self, TypeVar

import psutil
import torch.distributed as dist

from autoshard.comm.store_barrier import SAME_ORDER, UNHARMED, StoreBarrier, unused_name
from autoshard.errors import AutoshardError, OutOfStepError, at_users_line, show_names

SEED_BITS = 32
_MOST_BYTES = 2**22  # in one request; a TCPStore refuses 8 MiB
_ALL = "all"
_LEAST_HASH_BITS = 20  # that must remain for telling activities apart when a seed travels in the barrier's counter
_LIKENESS_BITS = 6
_MOST_PATIENCE = 64


class Mergeable(Protocol):
    """A small value that the ranks reduce through the store. Equal values must have equal `repr`s."""

    def merged(self, other: Self) -> Self:
        """Combine two ranks' values. Like `max`, this must not depend on the order, nor on repeats."""


T = TypeVar("T")
M = TypeVar("M", bound=Mergeable)


class Merged(NamedTuple, Generic[M]):
    """The result of `StoreChannel.merge`, which is the same on all ranks."""

    value: M
    balanced: bool = True  # whether the ranks' balances add up to 0
    seed: int | None = None  # the first rank's


class StoreChannel:
    """Object collectives over the store. Every method is called by all ranks together.

    Each names the caller's `activity`. If the ranks name different ones, all raise, and the channel stays usable.

    A method begins with one barrier, which also shows whether all ranks brought the same. Only if not, a second one
    exchanges the values. If that fails too, the ranks are out of step, and tell each other where they are.
    """

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: Callable[[], float]) -> None:
        self._store = dist.PrefixStore(unused_name(store, rank, size, timeout()), store)
        self._rank, self._size = rank, size
        self.store_barrier = StoreBarrier(self._store, rank, size, timeout)
        self.hosts: list[str] = []  # by rank, once connected
        self.landmark: Hashable = None  # see `meet_unless_predicted`
        self._expected: dict[Hashable, tuple[str, Callable[[], None]]] = {}
        # By activity: how many more merges fold their values in at once, and how many will after the next difference.
        self._posting: dict[str, tuple[int, int]] = {}
        self._arrived: dict[str, str] = {}  # by activity, the key under which this rank has last counted itself
        self._records = [b"", b""]  # as they were last read
        self._last_use = [0.0]
        if dist.get_rank() == 0:
            weakref.finalize(self, _linger, self._store, self._last_use, 0.2 + 4 * self.store_barrier.longest_pause)

    def connect(self, activity: str) -> None:
        """Learn where the other ranks run."""
        host, own = socket.gethostname(), psutil.Process()
        everyone = self.gather((host, own.pid, own.create_time()), activity)
        self.hosts = [name for name, _, _ in everyone]
        for rank, (name, pid, started) in enumerate(everyone):
            if name == host and rank != self._rank:
                with contextlib.suppress(psutil.Error):  # containers may share a name and not see each other
                    if (process := psutil.Process(pid)).create_time() == started:
                        self.store_barrier.neighbours[rank] = process

    def gather(self, item: T, activity: str) -> list[T]:
        """Return every rank's object. If all are equal, none is sent. Otherwise each rank reads all of them."""
        with self._using() as skipped:
            if self._meet(activity, skipped, "gather", pickle.dumps(item)) is not None:
                return [item] * self._size
            turn = self._post(f"from/{self._rank}", item)
            if self._meet(activity, skipped, "gather again") is None:
                self._raise_out_of_step(activity, skipped)
            return self._share_posted(turn)

    def merge(self, value: M, activity: str, balance: int = 0, seed: int | None = None) -> Merged[M]:
        """Reduce the ranks' values. What a rank writes and reads does not grow with the number of ranks.

        Equal values cost one write, the barrier's. Values that differ are folded into one record in the store, which
        takes a second barrier. So where an activity's values have differed lately, they are folded in before the first.
        """
        with self._using() as skipped:
            return self._merge(value, activity, skipped, balance, seed) or self._raise_out_of_step(activity, skipped)

    def forget_differences(self) -> None:
        """Expect equal values again, as for a new model, about which earlier calls say nothing."""
        self._posting = {}

    def _merge(self, value: M, activity: str, skipped: str, balance: int, seed: int | None) -> Merged[M] | None:
        remaining, patience = self._posting.get(activity, (0, 1))
        width, own_seed = 0 if seed is None else SEED_BITS, None if self._rank else seed
        if remaining or self.store_barrier.hash_bits - width < _LEAST_HASH_BITS:
            turn = self._fold_in(activity, value, own_seed)
            likeness = self._meet(activity, skipped, "merge posted", b"", balance, _hash(value), _LIKENESS_BITS)
            if likeness is not None:
                merged: Merged[M] = self._read_record(turn)
                were_equal = likeness == self._size * _hash(merged.value) % 2**_LIKENESS_BITS
                self._posting[activity] = max(remaining - 1, 0) if were_equal else patience, patience
                return merged
        else:
            claim = repr((value, width)).encode()
            if (first := self._meet(activity, skipped, "merge", claim, balance, own_seed or 0, width)) is not None:
                return Merged(value, True, None if seed is None else first)
        turn, width = self._fold_in(activity, value, own_seed), self.store_barrier.hash_bits // 2
        if (imbalance := self._meet(activity, skipped, "merge again", b"", 0, balance, width)) is None:
            return None
        patience = min(2 * patience, _MOST_PATIENCE)
        self._posting[activity] = patience, patience
        return self._read_record(turn)._replace(balanced=not imbalance)

    def _fold_in(self, activity: str, value: M, seed: int | None) -> int:
        """Merge a value into the coming round's record by compare-and-set. A value that adds nothing is not written."""
        store: Any = self._store
        turn, tag = self._turn, (self.store_barrier.round, activity, type(value))
        current = self._records[turn]
        while True:
            record: Any = pickle.loads(current) if current else (None,)
            wanted = tag, value, seed
            if record[0] == tag:
                wanted = tag, record[1].merged(value), record[2] if seed is None else seed
            if wanted == record:
                return turn
            data = pickle.dumps(wanted)
            if (current := store.compare_set(f"{turn}/merged", current, data)) == data:
                return turn

    def _read_record(self, turn: int) -> Merged[Any]:
        self._records[turn] = self.store_barrier.read(f"{turn}/merged")
        _, value, seed = pickle.loads(self._records[turn])
        return Merged(value, True, seed)

    def meet_unless_predicted(self, activity: str, decline: Callable[[], None]) -> None:
        """A barrier before an activity that is one small collective, which is left out where it can be predicted.

        It is predicted if it came next after the same `landmark` the last time. A landmark is a point that all ranks
        have passed. A rank that does something else next calls `decline`, which must join the collective and say in it
        that this rank is absent. So the collective completes, and the next barrier shows the ranks to be out of step.
        """
        landmark = self.landmark
        if self._expected.get(landmark, ("",))[0] == activity:
            self.landmark = None
            return
        self.gather(None, activity)
        if landmark is not None:
            self._expected[landmark] = activity, decline

    def wait_for_all(self, activity: str, seconds: float) -> bool:
        """Return whether all ranks reach the activity in time. Unlike a barrier, it leaves the ranks in step if not."""
        key, deadline = f"arrived/{self.store_barrier.round}/{activity}", time.monotonic() + seconds
        count = self._store.add(key, int(self._arrived.get(activity) != key))
        self._arrived[activity] = key
        while count < self._size and time.monotonic() < deadline:
            time.sleep(self.store_barrier.longest_pause)
            count = self._store.add(key, 0)
        return count >= self._size

    def _meet(self, activity: str, skipped: str, method: str, claim: bytes = b"", *numbers: int) -> int | None:
        return self.store_barrier.meet(activity, f"{skipped} {method} ".encode() + claim, *numbers)

    def _meet_after_posting(self, activity: str, skipped: str) -> None:
        if self._meet(activity, skipped, "post") is None:
            self._meet(activity, skipped, "post again")  # as the other methods do, which these ranks may be in
            self._raise_out_of_step(activity, skipped)

    def _raise_out_of_step(self, activity: str, skipped: str) -> NoReturn:
        """For ranks in different activities, which tell each other where they are."""
        self._expected = {}  # which only some may have given up
        own = f"{activity}{f' without {skipped}' * bool(skipped)}{at_users_line()}"
        turn = self._post(f"from/{self._rank}", (activity, own))
        self._meet_to_exchange()
        activities, places = zip(*self._share_posted(turn), strict=True)
        ranks: dict[str, list[str]] = {}
        for rank, place in enumerate(places):
            ranks.setdefault(place, []).append(str(rank))
        where = ", and ".join(f"rank {show_names(members)} is in {place}" for place, members in ranks.items())
        raise OutOfStepError(f"The ranks are out of step: {where}. {SAME_ORDER} {UNHARMED}", activities)

    def to_first(self, item: T, activity: str) -> list[T]:
        """Every rank's object on the first rank, and an empty list on the others."""
        with self._using() as skipped:
            turn = self._post(f"from/{self._rank}", item)
            self._meet_after_posting(activity, skipped)
            return self._read_all(turn) if self._rank == 0 else []

    def from_first(self, item: T, activity: str) -> T:
        """The first rank's object."""
        with self._using() as skipped:
            turn = self._post(_ALL, item) if self._rank == 0 else self._turn
            self._meet_after_posting(activity, skipped)
            return item if self._rank == 0 else self._read(turn, _ALL)

    def scatter(self, items: Sequence[T], activity: str) -> T:
        """This rank's entry of the first rank's list."""
        with self._using() as skipped:
            turn = self._turn
            for rank, item in enumerate(items if self._rank == 0 else ()):
                self._post(f"to/{rank}", item)
            self._meet_after_posting(activity, skipped)
            return self._read(turn, f"to/{self._rank}")  # type: ignore[no-any-return]

    def _share_posted(self, turn: int) -> list[Any]:
        """By way of the first rank, so that the store answers one request for each rank and not one for each pair."""
        turn = self._post(_ALL, self._read_all(turn)) if self._rank == 0 else self._turn
        self._meet_to_exchange()
        return self._read(turn, _ALL)  # type: ignore[no-any-return]

    def _meet_to_exchange(self) -> None:
        if self.store_barrier.meet("an exchange between the ranks", b"") is None:
            raise AutoshardError(f"The ranks are out of step, since one was interrupted. {SAME_ORDER}")

    @property
    def _turn(self) -> int:
        """A key that is written before one round is read before the next, so two sets of keys are enough."""
        return self.store_barrier.round % 2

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
    def _using(self) -> Iterator[str]:
        """Yields the activity that was expected next, if this rank has not done it."""
        landmark, self.landmark = self.landmark, None
        skipped, decline = self._expected.pop(landmark, ("", None))
        if decline is not None:
            decline()
        try:
            yield skipped
        except (dist.DistNetworkError, dist.DistStoreError) as error:
            raise AutoshardError(
                "The process group's store is gone, so the first rank or its launcher has exited. See its own error."
            ) from error
        self._last_use[0] = time.monotonic()


def _hash(value: object) -> int:
    return zlib.crc32(repr(value).encode())


def _linger(store: dist.Store, last_use: list[float], seconds: float) -> None:
    """Without a launcher the store lives in the first rank, which must not take it down while others still read."""
    time.sleep(max(0.0, last_use[0] + seconds - time.monotonic()))
