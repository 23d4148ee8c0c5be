"""The module that `auto_parallelize` returns."""

from __future__ import annotations

import contextlib
import functools
import inspect
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, fx, nn

from autoshard._torch.overrides import local_shards
from autoshard.capture.loss import loss_of
from autoshard.eager.exchange import Exchange
from autoshard.eager.methods import MethodCall
from autoshard.eager.runner import PerRankRunner
from autoshard.eager.units import GatherUnits
from autoshard.eager.unsharded import unsharded
from autoshard.errors import AutoshardError, refuse
from autoshard.params.export import to_host
from autoshard.params.module_guards import refuse_copy
from autoshard.params.optimizer_step import listen
from autoshard.params.quantised import PackedLayer, converted
from autoshard.params.state_dict import export_state, fit_state, load_state, sharded_state
from autoshard.report.plan import Plan
from autoshard.runtime.assembly import EngineSetup, copy_engine
from autoshard.runtime.clip_grad import clip_grad_norm
from autoshard.runtime.engine import Engine

_NOT_PLANNED = "There is no plan before the first call. Call the model, or pass example inputs to auto_parallelize."
_ON_ALL_RANKS = ("generate",)  # methods in which one rank may fail or stop before it has read any weight


class Unmatched(NamedTuple):
    """Lists the keys that `load_state_dict` could not pair up."""

    missing_keys: list[str]
    unexpected_keys: list[str]


class ParallelModule(nn.Module):
    """Shares the model's parameters, buffers and submodules, so that every name stays as it was."""

    _engine: Engine
    _model: nn.Module
    _runner: PerRankRunner | None  # under join_batches=False
    _setup: EngineSetup
    _units: GatherUnits
    _exchange: Exchange
    __reduce_ex__ = refuse_copy

    def __init__(self, engine: Engine, setup: EngineSetup) -> None:
        super().__init__()
        model, options = engine.weights.model, engine.options
        shared = ("_parameters", "_buffers", "_non_persistent_buffers_set", "_modules")
        vars(self).update({name: vars(model)[name] for name in shared}, _engine=engine, _model=model, _setup=setup)
        del vars(self)["training"]
        units = GatherUnits(engine.weights, options)
        exchange = Exchange(engine.weights, units)
        runner = None if options.join_batches else PerRankRunner(engine, units, exchange, self._run_call)
        vars(self).update(_units=units, _exchange=exchange, _runner=runner)
        # The original modules can be called in its place under join_batches=False, so they keep it alive.
        engine.weights.guards.owner = weakref.ref(self) if runner is None else lambda: self
        listen(engine.step_check)

    def __deepcopy__(self, memo: dict[int, Any]) -> ParallelModule:
        """A twin with the same layouts, now and later. All ranks must ask together."""
        with local_shards():
            twin = ParallelModule(copy_engine(self._engine, self._setup, memo), self._setup)
        if twin._runner is not None:
            twin._runner.take_over(None)
        return twin

    def __getattr__(self, name: str) -> Any:
        if "_model" not in vars(self):
            raise AttributeError(name)
        if name == "module" and self._runner is not None and not hasattr(self._model, name):
            return self._model  # as under DDP
        found = getattr(self._model, name)
        if not (inspect.ismethod(found) and isinstance(found.__self__, nn.Module)):
            return found

        @functools.wraps(found)
        def method(*args: Any, **kwargs: Any) -> Any:
            with self._reading(name):
                return found(*args, **kwargs)

        return method

    def __setattr__(self, name: str, value: Any) -> None:
        if "_model" in vars(self) and name not in vars(self) and not hasattr(type(self), name):
            setattr(self._model, name, value)
        else:
            super().__setattr__(name, value)

    def _reading(self, method: str) -> contextlib.AbstractContextManager[None]:
        """For a method of the model, which may read the parameters outside forward."""
        weights = self._engine.weights
        if weights.guards.lifted or weights.guards.gathering:  # they are whole already, or gathered when they are read
            return contextlib.nullcontext() if self._runner is None else self._runner.parts.unrouted(is_users_code=True)
        return MethodCall(f"{method}()", weights, self._units, self._exchange).running(method in _ON_ALL_RANKS)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # the step is compiled already
            return torch.compiler.disable(self._call)(args, kwargs)
        return self._call(args, kwargs)

    def _call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if self._runner is not None or self._engine.weights.is_unsharded:
            return self._model(*args, **kwargs)  # under join_batches=False, its hooks run, and then `_run_call`
        return self._run_call(args, kwargs)

    def _run_call(self, args: Sequence[Any], kwargs: Mapping[str, Any], whole_step: bool = False) -> Any:
        """Agree on sizes, pad, find a program and run it. Only batches that are not joined may be left without one."""
        engine, runner = self._engine, self._runner
        with local_shards() if runner is None else runner.parts.unrouted():
            own = engine.request(args, kwargs, whole_step)
            proposal, summary = (runner or engine).agree(own)
            if (program := (runner or engine).program_for(proposal, summary)) is not None:
                cut = None if proposal.request is own else engine.padder.cutter(program, own, summary)
                return engine.run(program, proposal.request, cut)
        assert runner is not None
        return runner.fall_back(own, summary)

    def forward_backward(self, *args: Any, **kwargs: Any) -> Tensor:
        """Run forward and backward over all microbatches and stages, and return the detached loss on every rank.

        It adds to the gradients what `model(...)` and `backward()` on the whole call would.
        """
        if not torch.is_grad_enabled():
            raise AutoshardError("forward_backward needs gradients. To evaluate, call the model under torch.no_grad().")
        if not self._engine.options.cuts_steps or self._engine.weights.is_unsharded:
            loss = loss_of(self(*args, **kwargs))
            loss.backward()
            return loss.detach()
        if self._forward_hooks or self._forward_pre_hooks:
            raise AutoshardError(
                "With microbatches or a pipeline, forward hooks on the parallelized model would never run. Register "
                "them on the original model."
            )
        if self._runner is not None:
            return self._runner.forward_backward(args, kwargs)
        return self._run_call(args, kwargs, whole_step=True)  # type: ignore[no-any-return]

    def unsharded(self) -> contextlib.AbstractContextManager[None]:
        """Inside, parameters and gradients are whole, and the original modules run eagerly, on any rank alone.

        All ranks must enter. On leaving, the first rank's edits go back into the shards.
        """
        return unsharded(self._engine)

    def train(self, mode: bool = True) -> Self:
        self._model.train(mode)
        return self

    def apply(self, fn: Callable[[nn.Module], None]) -> Self:
        self._model.apply(fn)
        return self

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._model._apply(fn, recurse)
        return self

    @property
    def plan(self) -> Plan:
        """The plan of the first training program, or of the first program while there has been no training."""
        plans = [plan for plan in (self._engine.plan, self._runner.plan if self._runner else None) if plan is not None]
        if not plans:
            raise AutoshardError(_NOT_PLANNED)
        return max(plans, key=lambda plan: (plan.training, bool(plan.eager)))

    @local_shards()
    def graphs(self) -> tuple[fx.GraphModule, fx.GraphModule]:
        """This rank's forward and backward graphs for the latest call. All ranks must ask together.

        With eager parts, they are those of the largest submodule that the ranks ran together. Under a zero-bubble
        schedule, backward's has the input gradients alone.
        """
        program = (self._runner and self._runner.parts.latest) or self._engine.latest
        if program:
            return program.step.stage.modules()
        if self._runner is not None and self._runner.plan is not None:
            raise AutoshardError("The model ran module by module, so it has no one graph. See plan.eager for why.")
        raise AutoshardError(_NOT_PLANNED)

    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        """Put off the reductions of gradients until the next backward pass outside this context.

        As far as the memory budget allows, weights also stay gathered until then.
        """
        return self._engine.accumulator.no_sync()

    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0, error_if_nonfinite: bool = False) -> Tensor:
        """Clip by the norm of the whole gradient, and return that norm. All ranks must call this together."""
        if self._engine.weights.is_unsharded:
            return nn.utils.clip_grad_norm_(self.parameters(), max_norm, norm_type, error_if_nonfinite)
        return clip_grad_norm([self._engine], None, max_norm, norm_type, error_if_nonfinite)

    def state_dict(self, *, destination: Any = None, prefix: str = "", keep_vars: bool = False) -> Any:  # type: ignore[override]
        """DTensors in the original shapes and element order. All ranks must ask together."""
        if self._engine.weights.is_unsharded:
            return self._model.state_dict(destination=destination, prefix=prefix, keep_vars=keep_vars)
        state = sharded_state(self._engine.weights, prefix)
        if destination is None:
            return state
        destination.update(state)
        getattr(destination, "_metadata", {}).update(getattr(state, "_metadata", {}))
        return destination

    def full_state_dict(self, rank: int | None = None) -> dict[str, Tensor]:
        """Whole CPU tensors under the original keys. All ranks must ask together.

        With `rank`, counted in row-major mesh order, only that rank keeps them, and the others get an empty dict.
        """
        weights = self._engine.weights
        if rank is not None and not (type(rank) is int and 0 <= rank < weights.comm.size):
            refuse("rank", rank, f"None or a rank of the mesh, from 0 to {weights.comm.size - 1}")
        keep = rank in (None, weights.comm.rank)
        state = export_state(weights, functools.partial(to_host, keep=keep))
        return converted(self._model, state, PackedLayer.to_library) if keep else {}

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Unmatched:
        """Load whole tensors or DTensors into the shards, which keep their identity even with `assign`.

        All ranks must call this together. Nothing changes unless everything fits.
        """
        if self._engine.weights.is_unsharded:
            return Unmatched(*self._model.load_state_dict(state_dict, strict))
        return Unmatched(*load_state(self._engine.weights, state_dict, strict))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:  # type: ignore[override]
        """When a module around this one loads, torch copies whatever this leaves in the dict into the shards."""
        fit_state(self._engine.weights, state_dict, prefix)
        self._model._load_from_state_dict(state_dict, prefix, *args)
