"""Lightning's strategy, for either of the two packages that it comes in: `lightning` and `pytorch_lightning`."""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.optim import Optimizer

from autoshard.files import replacing
from autoshard.integrations import common, whole_state
from autoshard.module import ParallelModule

if TYPE_CHECKING:
    import lightning.pytorch as pl
    from lightning.pytorch.strategies import DDPStrategy as _DDPStrategy
else:
    _DDPStrategy = object

_TESTED = "2.6.6"
_RELIED_ON = (
    *("block_backward_sync", "lightning_module_state_dict", "optimizer_state", "load_model_state_dict"),
    *("load_optimizer_state_dict", "restore_checkpoint_after_setup", "setup_optimizers", "setup_precision_plugin"),
)


class StrategyMixin(_DDPStrategy):
    """A mixin that makes a package's DDPStrategy parallelize the module in place of DDP."""

    strategy_name = "autoshard"
    _package = "lightning.pytorch"

    def __init__(self, **options: Any) -> None:
        ddp = importlib.import_module(f"{self._package}.strategies").DDPStrategy
        plugins = importlib.import_module(f"{self._package}.plugins")
        common.require_members(ddp, _RELIED_ON, "lightning", _TESTED)
        common.require_members(plugins.Precision, ("clip_grad_by_norm",), "lightning", _TESTED)
        self._usual_io = plugins.TorchCheckpointIO
        theirs = [name for name in inspect.signature(ddp).parameters if name in options]
        super().__init__(**{name: options.pop(name) for name in theirs})
        self._options = common.check_options(options)
        self._parallel: ParallelModule | None = None

    @property
    def parallel_model(self) -> ParallelModule:
        """What `auto_parallelize` returned, for its `plan`, for `unsharded()` and for `load_pretrained`."""
        if self._parallel is None:
            raise AttributeError("There is no parallel_model before on_fit_start, or the start of evaluation.")
        return self._parallel

    @property
    def restore_checkpoint_after_setup(self) -> bool:
        return True  # a model on meta has nowhere to load to before

    def setup(self, trainer: pl.Trainer) -> None:
        module, plugin, is_fitting = self.lightning_module, self.precision_plugin, trainer.state.fn == "fit"
        assert self.accelerator is not None and module is not None
        self.accelerator.setup(trainer)
        network = _network(module)
        if common.parallel_of(network) is None:
            if self._layer_sync:
                self._layer_sync.apply(module)
                network = _network(module)
            plugin.convert_module(module)
            for child in module.children():
                if next(child.parameters(), None) is None:  # such as metrics, which move more than their buffers
                    child.to(self.root_device)
        accumulates = trainer.accumulate_grad_batches > 1
        self._parallel = common.parallelize(network, self.root_device, self._options, accumulates)
        module.to(self.root_device)
        plugin.clip_grad_by_norm = self._clip
        if is_fitting:
            self.setup_optimizers(trainer)
            common.tell_of_optimizers(self._parallel, self.optimizers, self._options)
        self.setup_precision_plugin()

    def _clip(self, optimizer: Optimizer, clip_val: float) -> None:
        common.clip([self.parallel_model], self.precision_plugin.main_params(optimizer), clip_val)

    def _step(self, name: str, *args: Any, **kwargs: Any) -> Any:
        """Where the LightningModule itself is the model, its step takes the place of forward."""
        step, parallel = getattr(super(), name), self.parallel_model
        if parallel._model is not self.lightning_module or parallel._runner is None:
            return step(*args, **kwargs)
        if name == "training_step" and not parallel._model.automatic_optimization:
            return step(*args, **kwargs)  # it runs backward itself, so each call of a child is a pass of its own
        return parallel._runner.run(parallel._model, step, args, kwargs)

    training_step = functools.partialmethod(_step, "training_step")  # type: ignore[assignment]
    validation_step = functools.partialmethod(_step, "validation_step")  # type: ignore[assignment]
    test_step = functools.partialmethod(_step, "test_step")  # type: ignore[assignment]
    predict_step = functools.partialmethod(_step, "predict_step")  # type: ignore[assignment]

    @contextlib.contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        with self.parallel_model.no_sync():
            yield

    def barrier(self, *args: Any, **kwargs: Any) -> None:
        """If a rank reads sharded weights alone meanwhile, all ranks raise. Lightning's own barrier would hang."""
        if self._parallel is not None and torch.distributed.is_initialized():
            self._parallel._engine.weights.comm.barrier("the strategy's barrier()")
        super().barrier(*args, **kwargs)

    def lightning_module_state_dict(self) -> dict[str, Any]:
        with whole_state.saving_models([self.parallel_model], self.is_global_zero):
            return super().lightning_module_state_dict()

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        with whole_state.saving_optimizer(getattr(optimizer, "optimizer", optimizer), self.is_global_zero):
            return super().optimizer_state(optimizer)

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        """Lightning's own would first build the whole file in memory."""
        if type(self.checkpoint_io) is not self._usual_io or storage_options is not None or "://" in str(filepath):
            super().save_checkpoint(checkpoint, filepath, storage_options)
        elif self.is_global_zero:
            Path(filepath).expanduser().parent.mkdir(parents=True, exist_ok=True)
            with replacing(filepath, "checkpoint") as file:
                torch.save(checkpoint, file)

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        """Lightning's own would read the whole file into every rank's memory."""
        if type(self.checkpoint_io) is not self._usual_io or not Path(checkpoint_path).is_file():
            return super().load_checkpoint(checkpoint_path, weights_only=weights_only)  # type: ignore[no-any-return]
        mapped = torch.load(checkpoint_path, "cpu", weights_only=weights_only, mmap=True)
        return whole_state.unmapped(mapped)  # type: ignore[no-any-return]

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        with whole_state.loading([self.parallel_model]):
            super().load_model_state_dict(checkpoint, strict)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        with whole_state.loading(optimizers=self.optimizers):
            # Lightning's own would then move all the state to the device, offloaded or not.
            for optimizer, state in zip(self.optimizers, checkpoint["optimizer_states"], strict=False):
                optimizer.load_state_dict(state)

    def teardown(self) -> None:
        """As Lightning's own, but the shards stay on their device."""
        for part in (self.cluster_environment, self.precision_plugin, self.accelerator, self.checkpoint_io):
            if part is not None:
                part.teardown()


def strategy_in_place_of(given: Any, package: ModuleType) -> StrategyMixin:
    """Return an autoshard strategy with the timeout and the backend of `given`: a name, a strategy or None."""
    if isinstance(given, StrategyMixin):
        return given
    bases = StrategyMixin, package.strategies.DDPStrategy
    names = ("timeout", "process_group_backend")
    kept = {name: value for name in names if (value := getattr(given, f"_{name}", None)) is not None}
    return type("AutoshardStrategy", bases, {"_package": package.__name__})(**kept)  # type: ignore[no-any-return]


def _network(module: pl.LightningModule) -> nn.Module:
    """A child that has all the weights and a forward is planned as one program. Otherwise the module is the model."""
    holders = [child for child in module.children() if next(child.parameters(), None) is not None]
    has_own = any(True for _ in (*module.parameters(recurse=False), *module.buffers(recurse=False)))
    if len(holders) == 1 and not has_own and type(holders[0]).forward is not nn.Module.forward:
        return holders[0]
    return module
