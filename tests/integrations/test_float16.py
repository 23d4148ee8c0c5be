"""Float16 with torch's own GradScaler in each adapter, beside the stock run, with an overflow in one rank's shard."""

import itertools
from unittest import mock

import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch.distributed.tensor import Shard

from tests.integrations import test_accelerate_lightning as loops
from tests.integrations import test_trainer as trainers
from tests.twins import close

SCALE = 256.0


def overflowing(model, name, at):
    """In that backward pass, the last element of the gradient is infinite. Returns options that shard it."""
    passes = itertools.count(1)

    def hook(gradient):
        spike = torch.zeros(gradient.shape)
        spike[-1, -1] = torch.inf if next(passes) == at else 0
        return gradient + spike

    model.get_parameter(name).register_hook(hook)
    return {"constraints": {name: (Shard(0),)}}


def fusing(fused):
    return mock.patch.object(loops, "adam", lambda m: torch.optim.AdamW(m.parameters(), 0.01, eps=1e-2, fused=fused))


def as_on_a_gpu(accelerator):
    """On CPUs, Accelerate leaves out autocast and the scaler for float16."""
    accelerator.native_amp, accelerator.scaler = True, torch.amp.GradScaler("cpu", SCALE)
    return accelerator.scaler


def under_trainer(ours, folder, fused):
    model, optim = trainers.llama(), "adamw_torch_fused" if fused else "adamw_torch"
    args = trainers.arguments(folder, fp16=True, optim=optim, adam_epsilon=1e-2, gradient_accumulation_steps=1)
    trainer = trainers.make_trainer(model, args, ours, **overflowing(model, "model.layers.0.mlp.up_proj.weight", at=2))
    scaler = as_on_a_gpu(trainer.accelerator)
    trainer.train()
    return scaler, trainer.accelerator.get_state_dict(model)


def under_accelerate(ours, folder, fused):
    model = loops.network()
    with fusing(fused), mock.patch.dict(loops.OPTIONS, overflowing(model, "3.weight", at=3)):
        accelerator = loops.make_accelerator(ours, "fp16")
        scaler = as_on_a_gpu(accelerator)
        prepared = accelerator.prepare(model, loops.adam(model), loops.loader())
    return scaler, loops.epoch(accelerator, *prepared)[1]


def under_lightning(ours, folder, fused):
    module, scaler = loops.Lit(), torch.amp.GradScaler("cpu", SCALE)
    changes = {"plugins": [MixedPrecision("16-mixed", "cpu", scaler)], "gradient_clip_val": None if fused else 0.2}
    with fusing(fused), mock.patch.dict(loops.OPTIONS, overflowing(module.net, "3.weight", at=3)):
        trainer = loops.make_trainer(ours, folder, **changes)  # Lightning refuses to clip for a fused optimizer
        trainer.fit(module, loops.loader())
    return scaler, trainer.strategy.parallel_model.full_state_dict() if ours else module.net.state_dict()


def _compare(mesh, run, folder, fused):
    (scaler, ours), (stock_scaler, stock) = (run(ours, folder, fused) for ours in (True, False))
    assert scaler.get_scale() == stock_scaler.get_scale() == SCALE / 2
    close(dict(ours), dict(stock), 1e-4)


@pytest.mark.quick_cases(3)
@pytest.mark.parametrize("run", [under_trainer, under_accelerate, under_lightning])
@pytest.mark.parametrize("fused", [True, False])
def test_all_ranks_skip_the_step_in_which_one_shard_overflows(launched, tmp_path, run, fused):
    launched.run(_compare, (2,), run, tmp_path, fused)
