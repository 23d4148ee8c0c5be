"""What a pass over eager code needs of the other ranks: whole weights, averaged gradients, and joint programs."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from autoshard.eager.coordinator import Ask, Coordinator, Need
from autoshard.eager.gradients import GradientReducer
from autoshard.eager.memory import Measurement
from autoshard.eager.units import GatherUnits, ParamInfo
from autoshard.eager.weight_cache import WeightCache
from autoshard.params.weights import ModelWeights
from autoshard.planner.fit.budget import EagerRoom


class PassSummary(NamedTuple):
    """A summary that each rank gives at the end of a pass, or the merged summaries of all ranks."""

    is_final: bool = True  # false on a rank that only needs its gradients so far, and will go on
    unused: tuple[int, ...] = ()  # the parameters that were reduced, but had no gradient
    has_news: bool = False  # whether it has met code that cannot be traced, and has yet to report it
    measured: Measurement | None = None

    def merged(self, other: PassSummary) -> PassSummary:
        both = self.measured and other.measured and self.measured.merged(other.measured)
        return PassSummary(
            self.is_final and other.is_final,
            tuple(sorted({*self.unused} & {*other.unused})),
            self.has_news or other.has_news,
            both or self.measured or other.measured,
        )


class Exchange:
    """Turns one model's needs into requests to its coordinator, and serves those of all ranks."""

    def __init__(self, weights: ModelWeights, units: GatherUnits) -> None:
        self._units, serve = units, weakref.WeakMethod(self._serve)
        self.coordinator = Coordinator(weights.comm, lambda *args: serve()(*args))  # type: ignore[misc]
        self.cache = WeightCache(weights, units)
        self.reducer: GradientReducer | None = None  # during backward
        self.served: set[int] = set()  # the units that any rank has needed in this pass
        self.before_backward: Callable[[Ask, bool], None] = lambda ask, is_own: None  # of a submodule's program
        self._direction, self._limits, self._loops, self._asked = 1, (0, 0), False, set[int]()

    def begin_forward(self, activity: str, key: Hashable, infos: Sequence[ParamInfo], room: int) -> None:
        """For ranks that have just met."""
        self._begin(activity, key, is_open=True)
        self.cache.begin(key, infos, room, evicts_oldest=True)

    def begin_backward(
        self, activity: str, key: Hashable, infos: Sequence[ParamInfo], room: EagerRoom, reducer: GradientReducer
    ) -> None:
        """It goes on with the weights that forward has left."""
        self._begin(activity, key, is_open=False)
        self.cache.begin(key, infos, room.weights, evicts_oldest=True)
        # The first bucket may be fuller, since it can then wait for a meeting that takes place anyway.
        self.reducer, self._direction, self._limits = reducer, -1, (room.gradients // 2 + room.bucket, room.bucket)

    def begin_method(self, activity: str, key: Hashable, infos: Sequence[ParamInfo], room: int) -> None:
        """For a loop without gradients, such as `generate`. It meets the oldest weights first, again and again."""
        self._begin(activity, key, is_open=False)
        self.cache.begin(activity, infos, room, evicts_oldest=False)
        self._loops = True

    def _begin(self, activity: str, key: Hashable, is_open: bool) -> None:
        self.coordinator.begin(activity, key, is_open)
        self.reducer, self._direction, self._loops, self._asked, self.served = None, 1, False, set(), set()

    def whole(self, index: int) -> Tensor:
        cache, unit = self.cache, self._units.of[index]
        if not cache.infos[index].is_sharded:
            return cache.shard(index)
        if unit not in cache.claimed:
            # A loop's length changes from call to call, so only its first round is worth repeating.
            is_recorded = not (self._loops and unit in self._asked)
            self.coordinator.ask(Ask(Need.GATHER, unit, self._direction * unit), is_recorded)
            cache.claimed.add(unit)
            self._asked.add(unit)
        return cache.wait(unit)[index]

    def reduce(self, indices: tuple[int, ...], gradients: Mapping[int, Tensor]) -> None:
        """`indices` are the trained parameters of one unit, and `gradients` those that this rank has for them."""
        assert self.reducer is not None
        self.reducer.offer(gradients)
        self.coordinator.ask(Ask(Need.REDUCE, indices, -indices[0]))

    def before_users_collective(self) -> None:
        self.coordinator.ask(Ask(Need.COLLECTIVE))

    def finish(self, summary: PassSummary) -> PassSummary:
        """Returns when all ranks have finished, and no collective is running."""

        def request() -> Ask:
            return Ask(Need.DONE, payload=summary._replace(unused=self.reducer.missing) if self.reducer else summary)

        while True:
            merged: PassSummary = self.coordinator.ask(request).payload
            if self.reducer is not None:
                self.reducer.finish(merged.unused)
            self.cache.wait_for_all()
            if merged.is_final or not summary.is_final:
                return merged

    def _serve(self, ask: Ask, is_own: bool) -> None:
        coordinator, reducer = self.coordinator, self.reducer
        if ask.need == Need.GATHER:
            coordinator.open()
            self.served.add(ask.subject)
            self.cache.gather(ask.subject)
        elif ask.need == Need.REDUCE and reducer is not None:
            self.served.add(self._units.of[ask.subject[0]])
            reducer.enqueue(ask.subject)
        if reducer is not None and reducer.is_full(self._limits[coordinator.is_open]):
            coordinator.open()
            reducer.launch()
        if ask.need == Need.BACKWARD:
            self.before_backward(ask, is_own)

    def ask_to_run(self, need: Need, module: int, order: int, summary: Any) -> Ask:
        """For the forward or backward graph of a submodule's program."""
        return self.coordinator.ask(Ask(need, module, order, summary))
