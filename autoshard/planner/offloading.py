"""Searches over what lives in host memory. For each choice, the placements and the recomputation are solved anew."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

from autoshard.errors import MemoryBudgetError
from autoshard.graph.sizes import concrete
from autoshard.options import Options
from autoshard.plan.decisions import Offloaded
from autoshard.planner.search import SearchResult
from autoshard.rules.analysis import GraphAnalysis

_MARGIN = 0.02  # of the budget, for what an estimate of the freed memory misses
_STRIDE = 0.1  # of the budget: how much more is offloaded at a time, to see whether the room pays
_ROUNDS = 3
_SMALL = 1 / 64  # of the mean size. Smaller parameters stay on the device, since each takes a transfer of its own
_GOLDEN = (math.sqrt(5) - 1) / 2  # its multiples spread any number of choices evenly over the layers


class OffloadCandidate(NamedTuple):
    """An offload candidate is a parameter with its gradient, or its optimizer state."""

    name: str
    is_state: bool
    bytes: int  # on one rank, if it is sharded over all


def candidates_of(analysis: GraphAnalysis, options: Options) -> list[OffloadCandidate]:
    """All that may be offloaded, as far as the host has room, in the order of the time that it costs for each byte.

    The load of a frozen weight hides behind compute, but comes twice for each microbatch. State travels once a step,
    with nothing to hide it. A trained weight has both costs.
    """
    if options.only_activations or options.dtensor_params:
        return []
    parameters, ranks = analysis.joint.parameters, math.prod(options.whole_mesh)
    size = {item: concrete(item.value.numel) * item.dtype.itemsize // ranks for item in parameters}
    state = [
        OffloadCandidate(
            item.name, True, int(size[item] * options.optimizer.state(item.name, item.value.shape, item.dtype))
        )
        for item in sorted(filter(analysis.trains, parameters), key=size.__getitem__)
    ]
    # The first parameter stays, since scripts and libraries take the model's device from it.
    spread = [parameters[index] for index in sorted(range(1, len(parameters)), key=lambda index: index * _GOLDEN % 1)]
    least = _SMALL * sum(size.values()) / max(len(size), 1)
    movable = [item for item in spread if item.update is None and size[item] > least and options.can_load_weights]
    frozen = [OffloadCandidate(item.name, False, size[item]) for item in movable if not item.requires_grad]
    trained = [OffloadCandidate(item.name, False, 2 * size[item]) for item in movable if analysis.trains(item)]
    ordered = [*frozen, *state, *trained] if options.microbatches == 1 else [*state, *frozen, *trained]
    totals = itertools.accumulate(candidate.bytes for candidate in ordered)
    return [candidate for candidate, total in zip(ordered, totals, strict=True) if total <= options.host_memory_budget]


def offloading(options: Options, candidates: list[OffloadCandidate], amount: float, activations: bool) -> Offloaded:
    """The first candidates that hold so many bytes, and whatever is offloaded already."""
    before = itertools.accumulate((candidate.bytes for candidate in candidates), initial=0)
    taken = [candidate for candidate, total in zip(candidates, before, strict=False) if total < amount]
    parameters = {*options.offloaded.parameters, *(item.name for item in taken if not item.is_state)}
    state = {*options.offloaded.state, *(item.name for item in taken if item.is_state)}
    return Offloaded(tuple(sorted(parameters)), tuple(sorted(state)), activations)


class OffloadSearch:
    """An offload search finds the fastest plan over some amounts of offloading. `search` solves for one."""

    def __init__(self, analysis: GraphAnalysis, options: Options, search: Callable[[Options], SearchResult]) -> None:
        self._analysis, self._options, self._search = analysis, options, search
        self._outcomes: dict[Offloaded, SearchResult | MemoryBudgetError | None] = {}

    def run(self) -> SearchResult:
        options = self._options
        if not options.offload:
            return self._search(options)
        self._candidates = candidates_of(self._analysis, options)
        self._total = sum(candidate.bytes for candidate in self._candidates)
        plain = self._try(0, False)
        if isinstance(plain, SearchResult) and (options.offload is not True or not plain.recomputes):
            return plain
        amount = self._until_it_fits(plain) if isinstance(plain, MemoryBudgetError) else 0
        if not self._found():
            ends = plain, self._try(math.inf, True), self._outcomes.get(self._choice(math.inf, False))
            raise min((end for end in ends if isinstance(end, MemoryBudgetError)), key=lambda error: error.smallest)
        for activations in (True, False):
            self._try(amount, activations)
        for _ in range(_ROUNDS):
            best = self._best()
            amount += _STRIDE * options.memory_budget
            if (
                not best.is_cramped
                or self._try(amount, best.simulation.decisions.offloaded.activations) is not self._best()
            ):
                break
        return self._best()

    def _until_it_fits(self, error: MemoryBudgetError) -> float:
        """Offload as much as the leanest plan lacks, and return that amount."""
        budget, amount = self._options.memory_budget, 0.0
        if error.memory.get("activations", 0) > error.smallest - budget and isinstance(
            self._try(0, True), SearchResult
        ):
            return amount
        for _ in range(_ROUNDS):
            amount += error.smallest - budget + _MARGIN * budget
            if amount >= self._total:
                break
            if not isinstance(outcome := self._try(amount, True) or self._try(amount, False), MemoryBudgetError):
                if outcome is not None:
                    return amount
                break
            error = outcome
        if self._try(math.inf, True) is None:
            self._try(math.inf, False)
        return math.inf

    def _choice(self, amount: float, activations: bool) -> Offloaded:
        options, joint = self._options, self._analysis.joint
        is_possible = options.fold and not options.user_passes and bool(joint.nodes) and joint.nodes[-1].backward
        return offloading(
            options, self._candidates, amount, activations and is_possible and len(self._analysis.blocks.all) > 1
        )

    def _try(self, amount: float, activations: bool) -> SearchResult | MemoryBudgetError | None:
        """None if the plan needs more of the host's memory than it may have."""
        if (choice := self._choice(amount, activations)) not in self._outcomes:
            options = dataclasses.replace(self._options, offloaded=choice)
            try:
                outcome: SearchResult | MemoryBudgetError = self._search(options)
                on_host = outcome.simulation.host_memory  # type: ignore[union-attr]
            except MemoryBudgetError as error:
                outcome, on_host = error, error.host_memory
            fits = on_host <= options.host_memory_budget or choice == self._choice(0, False)
            self._outcomes[choice] = outcome if fits else None
        return self._outcomes[choice]

    def _found(self) -> list[SearchResult]:
        return [outcome for outcome in self._outcomes.values() if isinstance(outcome, SearchResult)]

    def _best(self) -> SearchResult:
        return min(self._found(), key=lambda result: result.simulation.step_time)
