"""Keeps ranks in step: they compare what they are doing, share small objects, and fail together."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

from autoshard.comm.store_channel import M, Merged, StoreChannel
from autoshard.errors import AutoshardError, AutoshardWarning

T = TypeVar("T")
_PREPARING = "planning, saving or loading"


class ObjectCollectives:
    """Runs collectives on small Python objects, for this rank among `size`. All ranks call each method together.

    Without a channel there is no other process: either this is the only rank, or the process group is a fake one. The
    other ranks are then taken to do as this one does.
    """

    def __init__(self, rank: int = 0, size: int = 1, channel: StoreChannel | None = None) -> None:
        self.rank, self.size, self._channel = rank, size, channel
        self.leads = rank == 0 or channel is None  # whether this rank does what one rank does for all
        self.has_others = channel is not None

    def barrier(self, activity: str) -> None:
        """Raise on all ranks unless all have come to this activity, before a collective could hang."""
        self.gather(None, activity)

    def meet_within(self, seconds: float, activity: str) -> bool:
        """Whether all ranks come to this barrier in that time."""
        if self._channel is None:
            return True
        barrier = self._channel.store_barrier
        usual, barrier.timeout = barrier.timeout, lambda: seconds
        try:
            self.barrier(activity)
        except AutoshardError:
            return False
        finally:
            barrier.timeout = usual
        return True

    def gather(self, item: T, activity: str = _PREPARING) -> list[T]:
        """Every rank's object."""
        return self._channel.gather(item, activity) if self._channel else [item] * self.size

    def merge(self, value: M, activity: str, balance: int = 0, seed: int | None = None) -> Merged[M]:
        """Reduce the ranks' values by their `merged` method. Steps use this, since `gather` grows with the ranks."""
        return self._channel.merge(value, activity, balance, seed) if self._channel else Merged(value, True, seed)

    def set_landmark(self, landmark: Hashable) -> None:
        """Name the barrier that all ranks have just passed, for `meet_unless_predicted`."""
        if self._channel:
            self._channel.landmark = landmark

    def meet_unless_predicted(self, activity: str, decline: Callable[[], None]) -> None:
        """See `StoreChannel.meet_unless_predicted`."""
        if self._channel:
            self._channel.meet_unless_predicted(activity, decline)

    def to_first(self, item: T) -> list[T]:
        """Every rank's object on the first rank, and an empty list on the others."""
        return self._channel.to_first(item, "sending to the first rank") if self._channel else [item] * self.size

    def wait_for_all(self, activity: str, seconds: float) -> bool:
        """Return whether all ranks reach the activity in time. One rank may ask alone."""
        return self._channel is None or self._channel.wait_for_all(activity, seconds)

    def from_first(self, item: T) -> T:
        """The first rank's object."""
        return self._channel.from_first(item, "hearing from the first rank") if self._channel else item

    def scatter(self, items: Sequence[T]) -> T:
        """This rank's entry of the first rank's list."""
        return self._channel.scatter(items, "sharing out work") if self._channel else items[self.rank]

    def busy(self) -> contextlib.AbstractContextManager[None]:
        """While any rank is inside, the others' waits do not time out. This needs no other rank."""
        return self._channel.store_barrier.busy() if self._channel else contextlib.nullcontext()

    def run_or_raise_on_all(self, work: Callable[[], T], *, slow: bool = False) -> T:
        """Do local work on every rank. If it fails on any, raise an AutoshardError on all.

        `slow` is for planning and compiling, which the other ranks wait for beyond the process group's timeout.
        """
        failure = error = None
        try:
            with self.busy() if slow else contextlib.nullcontext():
                result = work()
        except Exception as caught:
            error = caught
            failure = (
                caught if isinstance(caught, AutoshardError) else AutoshardError(f"{type(caught).__name__}: {caught}")
            )
        failures = self.gather(failure)
        for rank, first in enumerate(failures):
            if first is not None:
                first = failure if rank == self.rank and failure else first
                if None in failures:
                    first.add_note(f"This happened on rank {rank} of the mesh.")
                raise first from (first.__cause__ if first is error else error)
        return result

    def on_first(self, work: Callable[[], T], *, slow: bool = False) -> T:
        """Do the work on the first rank. Every rank gets its result, or its error."""
        result = self.run_or_raise_on_all(lambda: work() if self.leads else None, slow=slow)
        return self.from_first(result)  # type: ignore[return-value]

    def require_same(self, what: str, text: str, remedy: str) -> None:
        holders: dict[str, list[int]] = {}
        for rank, other in enumerate(self.gather(text, f"comparing {what}")):
            holders.setdefault(other, []).append(rank)
        if len(holders) > 1:
            lines = [
                f"\n  rank {', '.join(map(str, ranks[:8]))}: {other}" for other, ranks in list(holders.items())[:4]
            ]
            raise AutoshardError(f"The ranks differ in {what}:{''.join(lines)}\n{remedy}")

    def warn(self, message: str, any_rank: bool = False) -> None:
        """Once for the whole mesh, unless only this rank may have seen the cause."""
        if self.leads or any_rank:
            warnings.warn(message, AutoshardWarning, stacklevel=2)
