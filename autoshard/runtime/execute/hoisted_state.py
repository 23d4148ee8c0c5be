"""What a step keeps from one call to the next under `no_sync`: gathered weights, and gradients not yet reduced."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from autoshard._torch.storage import WriteWatch
from autoshard.comm.p2p import blank
from autoshard.graph.ir import Value
from autoshard.lower.hoisting import Epilogue
from autoshard.runtime.execute.compiled_graph import CompiledGraph
from autoshard.runtime.execute.dtensors import stored_in
from autoshard.runtime.execute.microbatches import add_to


class GatheredWeights:
    """The results of a step's prologue. The ranks drop them together once any has written to one of the shards."""

    def __init__(self, prologue: CompiledGraph, indices: Sequence[int]) -> None:
        """`indices` are the positions of those weights among the parameters."""
        self.prologue, self._indices = prologue, indices
        self._watch: WriteWatch | None = None
        self._weights: Sequence[Tensor] = ()

    def get(self, given: Mapping[Value, Tensor], parameters: Sequence[Tensor]) -> Sequence[Tensor]:
        """All ranks must ask together."""
        if self._watch is None:
            self._weights = self.prologue([given[value] for value in self.prologue.graph.inputs])
            self._watch = WriteWatch([stored_in(parameters[index]) for index in self._indices])
        return self._weights

    def is_stale(self, parameters: Sequence[Tensor]) -> bool:
        return self._watch is not None and self._watch.has_changed([stored_in(parameters[i]) for i in self._indices])

    def drop(self) -> None:
        if self._watch is not None:
            self._watch.end()
        self._watch, self._weights = None, ()


class UnreducedGradients:
    """The sums that one epilogue graph reads. `parameters` has their owners by position."""

    def __init__(
        self, epilogue: Epilogue, graph: CompiledGraph, given: Mapping[Value, Tensor], parameters: Mapping[int, Tensor]
    ) -> None:
        self.epilogue, self._graph, self._given = epilogue, graph, given
        self.parameters = [parameters[index] for index in epilogue.targets]
        self._sums: dict[Any, Tensor] = {}

    def add(self, position: int, term: Tensor) -> None:
        add_to(self._sums, self.epilogue.sums[position], term, self.epilogue.sums[position].dtype)

    def reduce(self) -> Sequence[Tensor]:
        sums = {value: self._sums.pop(value, None) for value in self.epilogue.sums}
        filled = {value: blank(value).zero_() if total is None else total for value, total in sums.items()}
        del sums
        return self._graph([filled.pop(v) if v in filled else self._given[v] for v in self._graph.graph.inputs])
