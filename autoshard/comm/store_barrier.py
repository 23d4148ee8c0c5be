"""A barrier on the process group's key-value store that also tells whether all ranks brought the same bytes.

The store is the one connection that every job has, whatever its backend, and using it waits for no device. It is polled
and never blocked on, so that Ctrl-C works and a rank that has died is noticed.
"""

from __future__ import annotations

import contextlib
import hashlib
import threading
import time
import uuid
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import psutil
from torch.distributed import Store

from autoshard.errors import AutoshardError, AutoshardWarning, at_users_line, show_names

SAME_ORDER = "Every rank must make the same calls, in the same order."
UNHARMED = "The parameters are unharmed, and autoshard.save works if every rank is alive."
_PATROL_SECONDS = 0.25  # how often a waiting rank looks for dead and for busy ranks
_SILENT_SECONDS = 45.0  # after which a waiting rank says where it waits
_MOST_BUSY_SECONDS = 7200.0  # planning or compiling that takes longer than this is taken to hang


class StoreBarrier:
    """Ranks meet in numbered rounds, at one request to the store each if nobody has to wait.

    A round is one counter, to which every rank adds a share. The share's low bits count the arrivals, and its high bits
    are a hash of what the rank brought. Two counters take turns, so that a fast rank cannot disturb one that a slow
    rank has yet to read. A rank replaces its earlier share, and the count goes up in one use and down in the next, so
    the store does not grow with the number of steps.
    """

    def __init__(self, store: Store, rank: int, size: int, timeout: Callable[[], float]) -> None:
        self.round, self.timeout = 0, timeout
        self.neighbours: dict[int, psutil.Process] = {}  # the other ranks on this host
        # The store answers one request at a time, so frequent polls hold up the ranks that have yet to arrive.
        self.shortest_pause, self.longest_pause = 1e-5 * size, max(0.02, 1e-4 * size)
        self._store, self._rank, self._size = store, rank, size
        self._count_bits = size.bit_length()
        self.hash_bits = 62 - 2 * self._count_bits  # the sum over all ranks must fit the store's int64
        self._shares = [0, 0]

    def meet(self, activity: str, claim: bytes, balance: int = 0, number: int = 0, width: int = 0) -> int | None:
        """Wait for all ranks, and return the sum of their numbers, modulo `2**width`.

        The result is None unless all came with this activity and claim, and their balances add up to 0. The numbers
        take `width` of the hash's bits.
        """
        turn, rising = self.round % 2, self.round % 4 < 2
        digest = int.from_bytes(hashlib.blake2b(activity.encode() + claim, digest_size=8).digest())
        modulus, checked = 1 << self.hash_bits, self.hash_bits - width
        share = (((digest + balance + (number << checked)) % modulus) << self._count_bits) + rising
        key, change = f"round/{turn}", share - self._shares[turn]
        everyone = self._size if rising else 0

        def complete(total: int) -> bool:
            return total % (1 << self._count_bits) == everyone

        total = everyone + 1  # not complete
        try:
            total = self._store.add(key, change)  # inside, since Ctrl-C during the request is raised as it returns
            if not complete(total):
                total = self._wait(key, complete, activity)
        except BaseException:
            # Leave the round, so that the ranks can still meet to save, unless the others may have passed it already.
            total = self._store.add(key, -change) + change
            if complete(total):
                self._store.add(key, change)
            raise
        finally:
            if complete(total):
                self._shares[turn] = share
                self.round += 1
        numbers, difference = divmod(((total >> self._count_bits) - digest * self._size) % modulus, 1 << checked)
        return None if difference else numbers

    def read(self, key: str) -> bytes:
        """Setting a key only if it has a value that it never has reads it in one request, where `get` takes two."""
        return self._store.compare_set(key, "-", "-")

    def _wait(self, key: str, complete: Callable[[int], bool], activity: str) -> int:
        began = patrolled = progressed = time.monotonic()
        beats: int | None = None
        announced, has_warned, failure = False, False, None
        while not complete(total := int(self.read(key))):
            if failure is not None:  # raised only now, since a rank may exit as soon as the round is complete
                raise failure
            now = time.monotonic()
            if now - patrolled > max(_PATROL_SECONDS, 4 * self.longest_pause):
                patrolled, timeout = now, self.timeout()
                earlier, beats = beats, self._store.add("busy", 0)
                if earlier not in (None, beats) and now - began < _MOST_BUSY_SECONDS:
                    progressed = now
                if not announced and now - progressed > timeout / 2:
                    announced = True
                    self._store.append(f"waiting/{self.round}", f"{self._rank} ")  # type: ignore[attr-defined]
                if not has_warned and now - progressed > _SILENT_SECONDS:
                    has_warned = True
                    message = f"Rank {self._rank} is still waiting for the other ranks in {activity}{at_users_line()}."
                    warnings.warn(f"{message} {SAME_ORDER} If they are only slow, all is well.", AutoshardWarning, 2)
                failure = self._death(activity)
                if failure is None and now - progressed > timeout:
                    failure = self._timed_out(activity, timeout)
            time.sleep(min(max((now - began) / 8, self.shortest_pause), self.longest_pause))
        return total

    def _death(self, activity: str) -> AutoshardError | None:
        """A rank's death is seen on its host, and passed on to the other hosts through the store."""
        for rank, process in self.neighbours.items():
            if not _is_alive(process):
                self._store.set("dead", str(rank))
        if not self._store.check(["dead"]):
            return None
        return AutoshardError(
            f"Rank {int(self._store.get('dead'))} of the mesh has exited, while this rank waits for it in {activity}. "
            f"See its own error. If it has none, it may have run out of batches: {SAME_ORDER}"
        )

    def _timed_out(self, activity: str, timeout: float) -> AutoshardError:
        waiting = set(map(int, self._store.get(f"waiting/{self.round}").split()))
        absent = [str(rank) for rank in range(self._size) if rank not in waiting]
        whom = f"rank {show_names(absent)}" if absent else "the other ranks"
        return AutoshardError(
            f"Timed out after {timeout:g} s in {activity}{at_users_line()}, waiting for {whom} of the mesh. "
            f"{SAME_ORDER} If a rank is only slow, raise the timeout of init_process_group. {UNHARMED}"
        )

    @contextlib.contextmanager
    def busy(self) -> Iterator[None]:
        """While any rank is inside, the others' waits do not time out."""
        done = threading.Event()
        interval = min(self.timeout() / 4, 30.0)

        def beat() -> None:
            while not done.wait(interval):
                self._store.add("busy", 1)

        thread = threading.Thread(target=beat, name="autoshard heartbeat", daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()


def unused_name(store: Store, rank: int, size: int, timeout: float) -> str:
    """A prefix for keys that is new to the store, and the same for all ranks, which call this together.

    Under torchrun the store outlives a restart, and no count of restarts is the same on all nodes. So each rank asks
    under a random name, which no earlier job can have answered, and the first rank answers with its own.
    """
    keys: Any = store
    own, began = uuid.uuid4().hex, time.monotonic()

    def pause() -> None:
        waited = time.monotonic() - began
        if waited > timeout:
            whom = "the first rank" if rank else "the other ranks"
            raise AutoshardError(f"Timed out after {timeout:g} s, waiting for {whom} to use the mesh. {SAME_ORDER}")
        time.sleep(min(waited / 8, max(0.05, 1e-4 * size)))

    keys.append("asked", f"{own} ")
    if rank == 0:
        answered = 0
        while store.add(f"{own}/joined", 0) < size - 1:
            if asked := store.get("asked").decode().split()[answered:]:
                keys.multi_set([f"answer/{name}" for name in asked], [own] * len(asked))
                answered += len(asked)
            pause()
        return own
    while not store.check([f"answer/{own}"]):
        pause()
    name = store.get(f"answer/{own}").decode()
    store.add(f"{name}/joined", 1)
    return name


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
