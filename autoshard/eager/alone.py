"""Runs a call without gradients on one rank alone, as DDP can, where the ranks have whole weights."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from autoshard._torch.overrides import whole_tensors
from autoshard.comm.mesh import MeshContext
from autoshard.eager.obstacles import Obstacles
from autoshard.eager.part_calls import LocalCall
from autoshard.eager.submodule import SubmoduleEngines
from autoshard.errors import UntraceableError
from autoshard.runtime.engine import Engine


class LoneCalls:
    """Compiles the whole model for this rank alone, under join_batches=False. No method needs another rank."""

    def __init__(self, engine: Engine, sharing: MeshContext) -> None:
        self._weights, self._options, self._engines = (
            engine.weights,
            engine.options,
            SubmoduleEngines(engine, sharing, 0),
        )
        self._is_possible = engine.weights.comm.has_others and not sharing.has_others and not engine.weights.dtensors
        self._is_possible &= self._options.pipeline_ranks == 1 and not self._options.ignored_modules
        self._engine: Engine | None = None
        self._obstacles = Obstacles()

    def prepare(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Callable[[], Any] | None:
        """What runs the call, unless it needs the other ranks. Dropout does, to draw as a training call would."""
        weights, model = self._weights, self._weights.model
        if torch.is_grad_enabled() or weights.has_shards or weights.layouts is None or not self._is_possible:
            return None
        self._engine = engine = self._engine or self._engines.local(model, False, self._options.mixed_precision)
        if not self._obstacles.blocks(model):
            try:
                proposal = engine.propose(request := engine.request(args, kwargs))
                if (program := engine.program_for(proposal, proposal.summary)) is not None:
                    if program.is_random and model.training:
                        return None
                    return lambda: engine.run(program, request, part=LocalCall(False))
            except UntraceableError as error:
                self._obstacles.note(model, error)
        return None if model.training else self._eagerly(args, kwargs)

    def _eagerly(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Callable[[], Any]:
        def run() -> Any:
            with self._cast_weights(), whole_tensors():
                return self._weights.model._call_impl(*args, **kwargs)

        return run

    @contextlib.contextmanager
    def _cast_weights(self) -> Iterator[None]:
        dtype, slots = getattr(self._options.mixed_precision, "param_dtype", None), self._weights.parameters
        parameters = [slot.tensor for slot in slots]
        try:
            for slot, parameter in zip(slots, parameters, strict=True):
                slot.assign(parameter.detach().to(dtype if parameter.is_floating_point() else None))
            yield
        finally:
            for slot, parameter in zip(slots, parameters, strict=True):
                slot.assign(parameter)
