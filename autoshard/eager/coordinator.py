"""Keeps the ranks' collectives in one order while each runs eager code that may take other branches.

A rank that needs a collective makes a request. The ranks settle on one request at a time, and all of them serve it,
until each has had its own. There are three ways to settle on one, and the cheapest that applies is used:

- Replay: it is the next one that earlier passes recorded. This needs no communication.
- A vote: one small all-reduce confirms that all ranks have come to the submodule at which they met the last time.
- Negotiation: the ranks merge their requests through the store, and the most urgent wins.

A pass always ends in a negotiation, so a rank whose needs the recording lacks is served there at the latest.
"""

from __future__ import annotations

import collections
import contextlib
import enum
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

from autoshard._torch.overrides import local_shards
from autoshard.comm.mesh import MeshContext
from autoshard.eager.replay import Entry, Orders, Positions, ReplaySegment, ReplaySegments
from autoshard.errors import AutoshardError, UntraceableError
from autoshard.runtime.checks.call_summary import CallSummary, Flag, stable_hash

_MOST_SYMBOLS = 6  # whose sizes fit in a vote
_VOTED_FLAGS = (Flag.STALE_WEIGHTS, Flag.RECOMPUTE)


class Need(enum.IntEnum):
    """The kinds of request that a rank makes. Earlier members are served first, so that a slow rank catches up."""

    FAILED = enum.auto()  # to tell the others of its error
    GATHER = enum.auto()
    REDUCE = enum.auto()
    FORWARD = enum.auto()  # to run a submodule's program together
    BACKWARD = enum.auto()
    COLLECTIVE = enum.auto()  # to go on into a collective of the user's, where it could not serve the others
    DONE = enum.auto()


_REPLAYED, _VOTED = (Need.GATHER, Need.REDUCE), (Need.FORWARD, Need.BACKWARD, Need.COLLECTIVE)


class Ask(NamedTuple):
    """A request of one rank for a collective, or the request that the ranks have settled on."""

    need: Need
    subject: Any = 0  # the parameters or the module that it is for
    order: int = 0  # among requests with the same need, the lowest is served first
    payload: Any = None  # merged among the ranks that make this same request
    is_unanimous: bool = True

    @property
    def key(self) -> tuple[int, int, Any]:
        return self.need, self.order, self.subject

    def merged(self, other: Ask) -> Ask:
        if self.key != other.key:
            return (self if self.key < other.key else other)._replace(is_unanimous=False)
        payload = None if self.payload is None else self.payload.merged(other.payload)
        return self._replace(payload=payload, is_unanimous=self.is_unanimous and other.is_unanimous)


class Coordinator:
    """Settles one model's requests. `serve` does this rank's part in a request, whichever rank has made it."""

    def __init__(self, comm: MeshContext, serve: Callable[[Ask, bool], None]) -> None:
        """`serve` is also told whether the request is this rank's own."""
        self._comm, self._serve, self._segments = comm, serve, ReplaySegments()
        self.path: int | None = None  # a hash of the pass so far, or None if it is not recorded
        self.is_open = True  # whether the ranks are known to be in the same pass
        self._granted, self._denied = collections.Counter[int](), collections.Counter[int]()  # by module
        self._activity, self._has_failed, self._has_used_store = "", False, False
        self._segment: ReplaySegment | None = None

    def begin(self, activity: str, key: Hashable, is_open: bool) -> None:
        """Passes with the same key repeat each other's collectives. With None, each is negotiated."""
        self._activity, self.is_open, self._has_failed, self._has_used_store = activity, is_open, False, False
        self.path, self._segment = None if key is None else stable_hash(key), None

    def branch(self, tag: Hashable) -> None:
        """Note a decision that all ranks have just taken together, on which the collectives that follow depend."""
        self.path, self._segment = None if self.path is None else stable_hash((self.path, tag)), None

    def open(self) -> None:
        """A barrier before the pass's first collective, so that ranks that are out of step get an error."""
        if not self.is_open:
            self._checked(lambda: self._comm.barrier(self._activity))
            self.is_open = self._has_used_store = True

    def is_contested(self, module: int) -> bool:
        """Whether only some ranks have called it too often for a program of all ranks to pay."""
        return self._denied[module] >= max(2, self._granted[module] // 8)

    @local_shards()
    def ask(self, request: Ask | Callable[[], Ask], is_recorded: bool = True) -> Ask:
        """Serve the ranks' requests until it is the turn of this one, and return it as the ranks have merged it.

        A request whose payload depends on what has been served meanwhile is given as a function.
        """
        while True:
            own, segment = request() if callable(request) else request, self._current()
            agreed = self._settle(own, segment)
            is_own = agreed.key == own.key
            if agreed.need == Need.FAILED:
                self._has_failed = True
                rank, error = agreed.subject
                raise AutoshardError(f"Rank {rank} of the mesh failed in {self._activity}, with {error}")
            if agreed.need not in _REPLAYED:
                self._end(segment, agreed)
            elif is_own and is_recorded:
                self._asked.append((int(own.need), own.subject))
            self._serve(agreed, is_own)
            if is_own:
                return agreed

    def fail(self, error: BaseException) -> None:
        """Tell the others, unless it is they who have failed. On the way, this rank serves what they replay."""
        if not self._has_failed:
            with contextlib.suppress(AutoshardError):
                self.ask(Ask(Need.FAILED, (self._comm.rank, f"{type(error).__name__}: {error}")))

    @contextlib.contextmanager
    def outside_the_recording(self) -> Iterator[None]:
        """For a program of all ranks. After an error in one, replayed collectives might meet those of the program."""
        try:
            yield
        except UntraceableError:
            self.branch("untraceable")
            raise
        except Exception:
            self.path, self._segment = None, None
            raise

    def _current(self) -> ReplaySegment:
        if self._segment is None:
            self._segment = ReplaySegment() if self.path is None else self._segments.at(self.path)
            self._position, self._has_departed, self._may_vote = 0, False, self._segment.ends_in_vote
            self._asked: list[Entry] = []
        return self._segment

    def _settle(self, own: Ask, segment: ReplaySegment) -> Ask:
        if self._position < len(segment.entries):
            need, subject = segment.entries[self._position]
            is_own = (need, subject) == (own.need, own.subject)
            segment.needed |= is_own << self._position
            self._position += 1
            return own if is_own else Ask(Need(need), subject)
        # A vote waits for a GPU, so the first meeting of a pass is at the store.
        may_vote, self._may_vote = self._may_vote and self._has_used_store, False
        if may_vote and (agreed := self._vote(own)) is not None:
            return agreed
        agreed = self._checked(lambda: self._comm.merge(own, self._activity + _STAGES[self._has_used_store]).value)
        self.is_open = self._has_used_store = True
        self._has_departed |= agreed.need in _REPLAYED
        return agreed  # type: ignore[no-any-return]

    def _checked(self, meeting: Callable[[], Any]) -> Any:
        try:
            return meeting()
        except AutoshardError:  # which all ranks get, so there is nothing to tell them
            self._has_failed = True
            raise

    def _vote(self, own: Ask) -> Ask | None:
        """The request, if all ranks make it. A program's sizes and flags may differ, and their maxima are taken."""
        summary = own.payload if isinstance(own.payload, CallSummary) else None
        identity, numbers = stable_hash((own.key, own.payload)) if own.need in _VOTED else 0, []
        if summary is not None:
            digest, sizes = max(summary.programs, key=lambda program: len(program[1]), default=("", ()))
            identity = stable_hash((own.key, digest)) if digest and len(sizes) <= _MOST_SYMBOLS else 0
            numbers = [*map(summary.any_has, _VOTED_FLAGS), *sizes[:_MOST_SYMBOLS]]
        padding = [0] * (len(_VOTED_FLAGS) + _MOST_SYMBOLS - len(numbers))
        most, least, *numbers = self._comm.groups.maxima([identity, -identity, *numbers, *padding])
        if most != -least or not most:
            return None
        if summary is None:
            return own
        flags = sum(flag.value * number for flag, number in zip(_VOTED_FLAGS, numbers, strict=False))
        largest = tuple(numbers[len(_VOTED_FLAGS) :][: len(sizes)])
        return own._replace(payload=summary._replace(programs=((digest, largest),), on_any=flags, on_all=0))

    def _end(self, segment: ReplaySegment, agreed: Ask) -> None:
        """All ranks are here together, so this is where a segment's entries can change."""
        if agreed.need == Need.FORWARD:
            (self._granted if agreed.is_unanimous else self._denied)[agreed.subject] += 1
        if self.path is not None:
            segment.passes += 1
            segment.ends_in_vote = agreed.need in _VOTED and agreed.is_unanimous
            if self._has_departed:
                segment.learn(self._comm.merge(Orders((tuple(self._asked),)), "recording the collectives' order").value)
            elif segment.is_due_for_pruning:
                segment.prune(self._comm.merge(Positions(segment.needed), "pruning the collectives' order").value)
        self.branch((int(agreed.need), agreed.subject, agreed.is_unanimous))


# The channel learns for each activity whether the ranks' values tend to differ, as sizes do in a pass's first meeting.
_STAGES = ("", ", after its start")
