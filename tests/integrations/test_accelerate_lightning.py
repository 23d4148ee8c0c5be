"""Accelerate and Lightning, each beside its stock run under DDP."""

import gc
import subprocess
import sys
import weakref
from unittest import mock

import accelerate
import lightning
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from accelerate.state import AcceleratorState
from lightning.pytorch.callbacks import EMAWeightAveraging
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.distributed.tensor import Replicate
from torch.utils.data import DataLoader

import autoshard
from autoshard.integrations.accelerate import AutoshardAccelerator
from autoshard.integrations.lightning import AutoshardStrategy
from tests.twins import close, held_share, mlp, refused

OPTIONS = {"backend": "eager", "param_fraction": 0.6}


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(20, 8), mlp(), mlp(), nn.Linear(8, 20))


def loader(count=24):
    """Each batch is padded to its own longest row."""
    generator = torch.Generator().manual_seed(count)
    rows = [torch.randint(1, 20, (3 + index % 5,), generator=generator) for index in range(count)]
    return DataLoader(rows, 2, collate_fn=lambda rows: nn.utils.rnn.pad_sequence(rows, batch_first=True))


def loss_of(logits, tokens):
    return F.cross_entropy(logits[:, :-1].flatten(0, 1).float(), tokens[:, 1:].flatten(), ignore_index=0)


def adam(model):
    return torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3)


def make_accelerator(ours, precision):
    AcceleratorState._reset_state()
    kind, extra = (AutoshardAccelerator, {"autoshard_options": OPTIONS}) if ours else (accelerate.Accelerator, {})
    return kind(cpu=True, mixed_precision=precision, gradient_accumulation_steps=2, **extra)


def start(ours, precision="no", model=None):
    accelerator, model = make_accelerator(ours, precision), model or network()
    return accelerator, *accelerator.prepare(model, adam(model), loader())


def epoch(accelerator, model, optimizer, batches):
    logged = []
    for tokens in batches:
        with accelerator.accumulate(model):
            logged.append(loss := loss_of(model(tokens), tokens))
            accelerator.backward(loss)
            if accelerator.sync_gradients:
                logged.append(accelerator.clip_grad_norm_(model.parameters(), 0.2))
            optimizer.step()
            optimizer.zero_grad()
    with torch.no_grad():
        logged.append(accelerator.gather_for_metrics(loss_of(model(tokens), tokens)[None]))
    return logged, dict(accelerator.get_state_dict(model))


def _accelerate(mesh, precision):
    ours = start(True, precision)
    close(epoch(*ours), epoch(*start(False, precision)), 5e-3 if precision == "bf16" else 2e-5)
    assert held_share(ours[1]) <= 0.6


@pytest.mark.parametrize("precision", ["no", "bf16"])
def test_accelerate(launched, precision):
    launched.run(_accelerate, (2,), precision)


def _accelerate_resumes(mesh, folder):
    first = start(True)
    epoch(*first)
    first[0].save_state(folder / "state")
    with torch.device("meta"):
        blank = network()
    resumed = start(True, model=blank)
    assert held_share(blank) <= 0.6
    resumed[0].load_state(folder / "state")
    ours = epoch(*resumed)
    resumed[0].save_model(resumed[1], folder / "export")
    resumed[0].wait_for_everyone()
    close(safetensors.torch.load_file(folder / "export" / "model.safetensors"), ours[1])
    stock = start(False)
    epoch(*stock)
    close(ours, epoch(*stock))
    stock[0].load_state(folder / "state")  # the files are the usual ones
    close(ours, epoch(*stock))


def test_accelerate_saves_and_resumes(launched, tmp_path):
    launched.run(_accelerate_resumes, (2,), tmp_path)


class Lit(lightning.LightningModule):
    """With `parts`, its step calls several children, and it has no forward."""

    def __init__(self, parts=False):
        super().__init__()
        self.save_hyperparameters()
        self.net, self.logged = network(), []
        if parts:
            self.net, self.head, self.scale = self.net[:3], self.net[3], nn.Parameter(torch.ones(20))

    def loss(self, tokens):
        logits = self.net(tokens)
        return loss_of(self.head(logits) * self.scale if self.hparams.parts else logits, tokens)

    def training_step(self, tokens):
        loss = self.loss(tokens)
        self.logged.append(loss.item())
        return loss

    def validation_step(self, tokens):
        self.log("loss", self.loss(tokens), sync_dist=True, batch_size=len(tokens))

    def configure_optimizers(self):
        return adam(self)


def make_trainer(ours, folder, **changes):
    shared = {"cluster_environment": LightningEnvironment()}
    strategy = AutoshardStrategy(**shared, **OPTIONS) if ours else DDPStrategy(**shared, find_unused_parameters=True)
    usual = {
        "max_epochs": 1, "accumulate_grad_batches": 2, "gradient_clip_val": 0.2, "logger": False,
        "enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False,
    }  # fmt: skip
    return lightning.Trainer(
        accelerator="cpu", devices=2, strategy=strategy, default_root_dir=folder, **usual | changes
    )


def _lightning(mesh, folder, parts, precision):
    results = []
    for ours in (True, False):
        module, trainer = Lit(parts), make_trainer(ours, folder, precision=precision, enable_model_summary=True)
        trainer.fit(module, loader(), loader(6))
        metrics = trainer.validate(module, loader(6), verbose=False)
        trainer.save_checkpoint(folder / f"{ours}.ckpt")
        exported = Lit.load_from_checkpoint(folder / f"{ours}.ckpt")
        results.append((module.logged, metrics, dict(exported.state_dict())))
        assert (held_share(module) <= 0.6) == ours
    close(*results, 2e-5 if precision == "32" else 5e-3)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(("parts", "precision"), [(False, "32"), (True, "32"), (True, "bf16-mixed")])
def test_lightning(launched, tmp_path, parts, precision):
    launched.run(_lightning, (2,), tmp_path, parts, precision)


def _under_inductor(mesh, folder):
    with mock.patch.dict(OPTIONS, backend="inductor"):
        _accelerate(mesh, "no")
        _lightning(mesh, folder, False, "32")


@pytest.mark.slow
def test_both_under_inductor(launched, tmp_path):
    launched.run(_under_inductor, (2,), tmp_path)


class Adversaries(Lit):
    def __init__(self):
        super().__init__()
        self.critic, self.automatic_optimization = mlp(20), False

    def training_step(self, tokens):
        for sign, optimizer in zip((1, -1), self.optimizers(), strict=True):
            with optimizer.toggle_model():
                self.manual_backward(sign * self.critic(self.net(tokens)).sin().mean())
                optimizer.step()
                optimizer.zero_grad()

    def configure_optimizers(self):
        return adam(self.net), adam(self.critic)


def _manual_optimization(mesh, folder):
    states = []
    for ours in (True, False):
        trainer = make_trainer(ours, folder, accumulate_grad_batches=1, gradient_clip_val=None, limit_train_batches=3)
        trainer.fit(Adversaries(), loader())
        states.append(dict(trainer.strategy.lightning_module_state_dict()))
    return states


def test_lightning_with_manual_optimization(launched, tmp_path):
    close(*launched.run(_manual_optimization, (2,), tmp_path)[0])


def _lightning_resumes(mesh, folder):
    make_trainer(True, folder, enable_checkpointing=True).fit(Lit(), loader())
    (path,) = folder.glob("checkpoints/*.ckpt")
    with torch.device("meta"):
        blank = Lit()
    trainer, stock = make_trainer(True, folder, max_epochs=2), Lit()
    trainer.fit(blank, loader(), ckpt_path=path)
    make_trainer(False, folder, max_epochs=2).fit(stock, loader())
    close(dict(trainer.strategy.parallel_model.full_state_dict()), dict(stock.net.state_dict()))


def test_lightning_saves_and_resumes(launched, tmp_path):
    launched.run(_lightning_resumes, (2,), tmp_path)


def _moving_average(mesh, folder):
    results = []
    for ours in (True, False):
        module, trainer = Lit(), make_trainer(ours, folder, callbacks=[EMAWeightAveraging(decay=0.7)])
        trainer.fit(module, loader(), loader(6))
        trainer.save_checkpoint(folder / f"{ours}.ckpt")
        saved = torch.load(folder / f"{ours}.ckpt")
        results.append((trainer.callback_metrics["loss"], saved["state_dict"], dict(saved["current_model_state"])))
        assert (held_share(module) <= 0.6) == ours
    close(*results)


def test_lightning_with_a_moving_average(launched, tmp_path):
    launched.run(_moving_average, (2,), tmp_path)


def _saving_alone(mesh, folder):
    accelerator, model, optimizer, batches = start(ours=True)
    epoch(accelerator, model, optimizer, batches)
    for save in (
        lambda: torch.save(accelerator.unwrap_model(model).state_dict(), folder / "model.pt"),
        lambda: accelerator.save_state(folder / "state"),
    ):
        with refused("out of step.*rank 1 is in wait_for_everyone"):
            if accelerator.is_main_process:
                save()
            accelerator.wait_for_everyone()
    accelerator.save_model(model, folder / "whole")
    accelerator.wait_for_everyone()
    close(safetensors.torch.load_file(folder / "whole" / "model.safetensors"), dict(model.full_state_dict()))

    trainer, module = make_trainer(True, folder), Lit(parts=False)
    trainer.fit(module, loader())
    with refused("out of step.*rank 1 is in the strategy's barrier"):
        if trainer.is_global_zero:
            torch.save(module.state_dict(), folder / "module.pt")
        trainer.strategy.barrier()


def test_saving_on_one_rank_while_the_others_wait_raises_on_all(launched, tmp_path):
    launched.run(_saving_alone, (2,), tmp_path)


def _replicated_alone(mesh, folder):
    with mock.patch.dict(OPTIONS, param_fraction=None, constraints={"*": (Replicate(),)}):
        accelerator, model, optimizer, batches = start(ours=True)
    for _ in range(2):
        epoch(accelerator, model, optimizer, batches)
        if accelerator.is_main_process:
            with torch.no_grad():
                model(torch.ones(1, 4, dtype=torch.long))
            torch.save(accelerator.unwrap_model(model).state_dict(), folder / "model.pt")
        accelerator.wait_for_everyone()
        close(dict(torch.load(folder / "model.pt")), dict(model.full_state_dict()))


def test_one_rank_may_evaluate_and_save_a_replicated_model_while_the_others_wait(launched, tmp_path):
    launched.run(_replicated_alone, (2,), tmp_path)


def _dropped_model(mesh):
    accelerator, model, optimizer, batches = start(True)
    epoch(accelerator, model, optimizer, batches)
    original = weakref.ref(accelerator.unwrap_model(model))
    model, optimizer = accelerator.free_memory(model, optimizer)
    gc.collect()
    assert original() is None


def test_the_accelerator_does_not_keep_a_model_that_was_dropped(launched):
    launched.run(_dropped_model, (2,))


def _dtensors_resume(mesh, folder):
    with mock.patch.dict(OPTIONS, dtensor_params=True):
        first, resumed = start(True), start(True)
    epoch(*first)
    first[0].save_state(folder)
    resumed[0].load_state(folder)
    close(epoch(*resumed), epoch(*first), 0)


def test_accelerate_saves_and_resumes_dtensor_parameters(launched, tmp_path):
    launched.run(_dtensors_resume, (2,), tmp_path)


def _refusals(mesh, folder):
    AcceleratorState._reset_state()
    module = Lit()
    module.net = autoshard.auto_parallelize(module.net, mesh, **OPTIONS)
    with refused("AutoshardAccelerator"):
        accelerate.Accelerator(cpu=True).prepare(module.net)
    with refused("AutoshardStrategy"):
        make_trainer(False, folder).fit(module, loader())
    with refused("Leave auto_parallelize out"):
        start(True, model=module.net)


def test_the_stock_classes_refuse_a_parallel_model(launched, tmp_path):
    launched.run(_refusals, (2,), tmp_path)


@pytest.mark.slow
def test_importing_autoshard_imports_no_framework():
    code = "import sys, autoshard; autoshard.auto_parallelize; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert {"accelerate", "lightning", "transformers", "trl"}.isdisjoint(modules)
