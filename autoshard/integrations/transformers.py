"""`AutoshardTrainer`, and `AutoshardMixin` for the subclasses of Hugging Face's Trainer, such as TRL's."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import transformers
from torch import nn
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from autoshard.checkpoint.pretrained import load_pretrained
from autoshard.errors import AutoshardError
from autoshard.integrations import common, whole_state
from autoshard.integrations.accelerate import AutoshardAccelerator
from autoshard.module import ParallelModule

__all__ = ["AutoshardMixin", "AutoshardTrainer"]
_TESTED = "5.27.1"
_RELIED_ON = (
    *("create_accelerator_and_postprocess", "_move_model_to_device", "_load_from_checkpoint", "_load_best_model"),
    *("_save_optimizer_and_scheduler", "_load_optimizer_and_scheduler"),
)
_CALLING_THE_MODEL = ("compute_loss", "training_step", "prediction_step")
if TYPE_CHECKING:
    from transformers import Trainer as _Trainer
else:
    _Trainer = object


class AutoshardMixin(_Trainer):
    """A mixin that makes a subclass of Trainer parallelize its model, when that is first used, in place of DDP.

    Put it before the Trainer class among your class's bases. `autoshard_options` has `auto_parallelize`'s options.
    """

    def __init__(self, *args: Any, autoshard_options: Mapping[str, Any] | None = None, **kwargs: Any) -> None:
        common.require_members(transformers.Trainer, _RELIED_ON, "transformers", _TESTED)
        self._autoshard_options = common.check_options(autoshard_options)
        super().__init__(*args, **kwargs)
        if self._reads_only_the_loss():
            self.accelerator._autoshard_options = {"loss_only": True, **self.accelerator._autoshard_options}

    def _reads_only_the_loss(self) -> bool:
        own = [getattr(type(self), name) is not getattr(transformers.Trainer, name) for name in _CALLING_THE_MODEL]
        return not any(own) and self.compute_loss_func is None and self.label_smoother is None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if transformers.Trainer in cls.__mro__[: cls.__mro__.index(AutoshardMixin)]:
            raise AutoshardError(
                f"AutoshardMixin would have no effect on {cls.__name__}. List it first among the bases."
            )

    def create_accelerator_and_postprocess(self) -> None:
        if isinstance(getattr(self, "model", None), ParallelModule):
            raise AutoshardError("The trainer parallelizes the model itself. Leave auto_parallelize out.")
        if self.args.n_gpu > 1:
            raise AutoshardError("autoshard needs one process for each GPU. Launch the script with torchrun.")
        super().create_accelerator_and_postprocess()
        self.accelerator.__class__ = AutoshardAccelerator  # Trainer has no way to name another class
        self.accelerator._start({"accumulation": self.args.gradient_accumulation_steps > 1, **self._autoshard_options})

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        """Only its shards go there, when it is parallelized."""

    def _parallel(self) -> ParallelModule:
        return self.accelerator.prepare_model(self.model)

    def save_model(self, *args: Any, **kwargs: Any) -> None:
        """All ranks must call this together."""
        with whole_state.saving_models([self._parallel()], self.args.should_save, hasattr(self.model, "peft_config")):
            super().save_model(*args, **kwargs)
        self.accelerator.wait_for_everyone()

    def _is_overridden(self, method: str) -> bool:
        """Whether a class between this one and Trainer has its own version, which must then run."""
        return getattr(super(), method).__func__ is not getattr(transformers.Trainer, method)

    def _load_weights(self, folder: str) -> bool:
        """One tensor at a time. False if the checkpoint holds adapters, or is in another format."""
        has_weights = any(Path(folder, name).is_file() for name in (SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME))
        if has_weights:
            load_pretrained(self._parallel(), folder)
        return has_weights

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        if self._is_overridden("_load_from_checkpoint") or not self._load_weights(resume_from_checkpoint):
            with whole_state.loading([self._parallel()]):
                super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_best_model(self) -> None:
        self.accelerator.wait_for_everyone()
        if self._is_overridden("_load_best_model") or not self._load_weights(self.state.best_model_checkpoint):
            with whole_state.loading([self._parallel()]):
                super()._load_best_model()

    def _plain_optimizer(self) -> Any:
        return getattr(self.optimizer, "optimizer", self.optimizer)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        with whole_state.saving_optimizer(self._plain_optimizer(), self.args.should_save):
            super()._save_optimizer_and_scheduler(output_dir)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        """Trainer's own would read the whole state into each GPU."""
        if self._is_overridden("_load_optimizer_and_scheduler"):
            with whole_state.loading(optimizers=[self._plain_optimizer()]):
                return super()._load_optimizer_and_scheduler(checkpoint)
        files = [Path(checkpoint or "", name) for name in (OPTIMIZER_NAME, SCHEDULER_NAME)]
        if checkpoint is None or not all(file.is_file() for file in files):
            return
        optimizer, scheduler = (torch.load(file, "cpu", weights_only=True, mmap=True) for file in files)
        with whole_state.loading(optimizers=[self._plain_optimizer()]):
            self.optimizer.load_state_dict(optimizer)
        self.lr_scheduler.load_state_dict(scheduler)


class AutoshardTrainer(AutoshardMixin, transformers.Trainer):
    """A Trainer that parallelizes its model with `autoshard_options`, in place of DDP."""
