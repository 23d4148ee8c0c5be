"""`AutoshardAccelerator`, for scripts that use Hugging Face Accelerate."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import accelerate
from torch import Tensor, nn
from torch.optim import Optimizer

from autoshard.comm.mesh import MeshContext
from autoshard.errors import AutoshardError
from autoshard.integrations import common, whole_state
from autoshard.module import ParallelModule
from autoshard.params.module_guards import owner_of

__all__ = ["AutoshardAccelerator"]
_TESTED = "1.16.0"
_RELIED_ON = (
    "prepare_model",
    "unwrap_model",
    "clip_grad_norm_",
    "get_state_dict",
    "save_state",
    "load_state",
    "prepare_optimizer",
)


class AutoshardAccelerator(accelerate.Accelerator):
    """An Accelerator whose `prepare` parallelizes each model with `autoshard_options`, in place of DDP."""

    def __init__(self, *args: Any, autoshard_options: Mapping[str, Any] | None = None, **kwargs: Any) -> None:
        options = common.check_options(autoshard_options)
        super().__init__(*args, **kwargs)
        self._start(options)

    def _start(self, options: Mapping[str, Any]) -> None:
        common.require_members(accelerate.Accelerator, _RELIED_ON, "accelerate", _TESTED)
        if not (hasattr(self, "_models") and hasattr(self, "_optimizers")):
            common.require_members(accelerate.Accelerator, ("_models", "_optimizers"), "accelerate", _TESTED)
        is_plain = self.distributed_type == "NO" or self.distributed_type.value.startswith("MULTI_")
        config = self.parallelism_config
        if not is_plain or (config and config.total_size > config.dp_replicate_size):
            raise AutoshardError(
                "autoshard shards the model itself. Remove the settings for FSDP, DeepSpeed, Megatron and "
                "parallelism_config from the arguments and from `accelerate config`, or launch with torchrun."
            )
        self._autoshard_options = options
        # Trainer goes on clipping a model after free_memory(), but drops the model of each trial in a search.
        self._parallel: weakref.WeakValueDictionary[int, ParallelModule] = weakref.WeakValueDictionary()
        self._comm: MeshContext | None = None  # the latest model's

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> nn.Module:
        """Also a model that is only evaluated is sharded, where its plan says so."""
        original = self.unwrap_model(model, keep_torch_compile=False)
        if next(original.parameters(), None) is None:
            return super().prepare_model(model, device_placement, evaluation_mode=True)
        if common.parallel_of(original) is None:
            super().prepare_model(original, device_placement=False, evaluation_mode=True)  # for its autocast
        parallel = common.parallelize(
            original, self.device, self._autoshard_options, self.gradient_accumulation_steps > 1
        )
        if original not in self._models:
            self._models.append(original)
        self._parallel[id(parallel)], self._comm = parallel, parallel._engine.weights.comm
        common.tell_of_optimizers(parallel, self._plain_optimizers(), self._autoshard_options)
        return parallel

    def prepare_optimizer(self, optimizer: Optimizer, device_placement: bool | None = None) -> Optimizer:
        """The state stays where the plan has it."""
        prepared = super().prepare_optimizer(optimizer, device_placement=False)
        for parallel in self._parallel.values():
            common.tell_of_optimizers(parallel, self._plain_optimizers(), self._autoshard_options)
        return prepared

    def unwrap_model(self, model: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
        """The original model, which can be called and can `generate`, on all ranks together."""
        return super().unwrap_model(model._model if isinstance(model, ParallelModule) else model, *args, **kwargs)

    def clip_grad_norm_(self, parameters: Iterable[Tensor], max_norm: float, norm_type: float = 2) -> Tensor:
        self.unscale_gradients()
        return common.clip(self._parallel.values(), parameters, max_norm, norm_type)

    def wait_for_everyone(self) -> None:
        """If a rank reads sharded weights alone meanwhile, all ranks raise. Accelerate's own barrier would hang."""
        if self._comm is not None:
            self._comm.barrier("wait_for_everyone()")
        super().wait_for_everyone()

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> dict[str, Any]:
        """Whole CPU tensors. All ranks must ask together."""
        with whole_state.saving_models(self._parallel_in(model), keep=True):
            return super().get_state_dict(self.unwrap_model(model), unwrap)

    def save_model(self, model: nn.Module, *args: Any, **kwargs: Any) -> None:
        with whole_state.saving_models(self._parallel_in(model), self._writes):
            super().save_model(model, *args, **kwargs)

    def save_state(self, *args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as stack:
            stack.enter_context(whole_state.saving_models(self._parallel_in(*self._models), self._writes))
            for optimizer in self._plain_optimizers():
                stack.enter_context(whole_state.saving_optimizer(optimizer, self._writes))
            folder = super().save_state(*args, **kwargs)
        self.wait_for_everyone()
        return folder

    def load_state(self, input_dir: Any = None, load_kwargs: Mapping[str, Any] | None = None, **kwargs: Any) -> None:
        def before_reading(models: Iterable[nn.Module], folder: str) -> None:
            for model in models:
                stack.enter_context(model.register_state_dict_post_hook(_show_shards))

        with contextlib.ExitStack() as stack:
            stack.enter_context(whole_state.loading(self._parallel_in(*self._models), self._plain_optimizers()))
            stack.enter_context(self.register_load_state_pre_hook(before_reading))  # which follows the user's hooks
            reading = {"mmap": True, **(load_kwargs or {})}
            super().load_state(input_dir, reading, **{"map_location": "cpu", **kwargs})

    @property
    def _writes(self) -> bool:
        return self.is_local_main_process if self.project_configuration.save_on_each_node else self.is_main_process

    def _parallel_in(self, *models: nn.Module) -> list[ParallelModule]:
        owners = dict.fromkeys(owner_of(module) for model in models for module in self.unwrap_model(model).modules())
        return [owner for owner in owners if owner is not None]

    def _plain_optimizers(self) -> list[Optimizer]:
        return [optimizer.optimizer for optimizer in self._optimizers]


def _show_shards(module: nn.Module, state: dict[str, Any], *_: Any) -> None:
    """Before safetensors loads a model, it finds the tied weights by the addresses in its state dict."""
    state.update({key: value.to_local() for key, value in state.items() if hasattr(value, "to_local")})
