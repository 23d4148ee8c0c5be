"""The host memory that each adapter takes to save a checkpoint and to resume from it, beyond a rank's own share.

torchrun --standalone --nproc-per-node 2 benchmarks/resume_memory.py

It counts anonymous memory, which the system cannot drop as it can the pages of a file. It needs Linux.
"""

import contextlib
import ctypes
import re
import shutil
import tempfile
import threading
from pathlib import Path

import lightning
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.utils.data import DataLoader

from autoshard.integrations.accelerate import AutoshardAccelerator
from autoshard.integrations.lightning import AutoshardStrategy
from autoshard.integrations.transformers import AutoshardTrainer

WIDTH, LAYERS = 2048, 12
OPTIONS = {"backend": "eager", "param_fraction": 0.51}
ROWS = [{"x": torch.ones(WIDTH)}] * 8
MMAP_THRESHOLD = -3  # for mallopt


def anonymous():
    return int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


@contextlib.contextmanager
def measuring(label):
    """Print each rank's peak, above the larger of what it holds before and after."""
    samples, done = [anonymous()], threading.Event()

    def sample():
        while not done.wait(0.001):
            samples.append(anonymous())

    (thread := threading.Thread(target=sample)).start()
    yield
    done.set()
    thread.join()
    found = [None] * dist.get_world_size()
    dist.all_gather_object(found, max(0, max(samples) - max(samples[0], anonymous())))
    if dist.get_rank() == 0:
        print(f"{label:22}", *(f"{extra:6.0f} MiB" for extra in found), flush=True)


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(*[nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS)])

    def forward(self, x):
        return {"loss": self.net(x).square().mean()}

    def training_step(self, batch):
        return self(**batch)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def with_accelerate(folder):
    accelerator, model = AutoshardAccelerator(cpu=True, autoshard_options=OPTIONS), Model()
    model, optimizer = accelerator.prepare(model, model.configure_optimizers())
    accelerator.backward(model(torch.ones(2, WIDTH))["loss"])
    optimizer.step()
    with measuring("Accelerate, saving"):
        accelerator.save_state(folder)
    optimizer.state.clear()
    with measuring("Accelerate, resuming"):
        accelerator.load_state(folder)


def with_trainer(folder):
    args = transformers.TrainingArguments(folder, max_steps=1, use_cpu=True, save_strategy="no", disable_tqdm=True)
    trainer = AutoshardTrainer(Model(), args, train_dataset=ROWS, autoshard_options=OPTIONS)
    trainer.train()
    with measuring("Trainer, saving"):
        trainer._save_checkpoint(trainer.model, None)
    trainer.accelerator.wait_for_everyone()
    trainer.optimizer.state.clear()
    with measuring("Trainer, resuming"):
        trainer._load_from_checkpoint(f"{folder}/checkpoint-1")
        trainer._load_optimizer_and_scheduler(f"{folder}/checkpoint-1")


def with_lightning(folder):
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    strategy, ranks = AutoshardStrategy(**OPTIONS), dist.get_world_size()
    trainer = lightning.Trainer(accelerator="cpu", devices=ranks, strategy=strategy, max_steps=1, **quiet)
    trainer.fit(Model(), DataLoader(ROWS, 2))
    with measuring("Lightning, saving"):
        trainer.save_checkpoint(f"{folder}/last.ckpt")
    trainer.optimizers[0].state.clear()
    with measuring("Lightning, resuming"):
        checkpoint = strategy.load_checkpoint(f"{folder}/last.ckpt")
        strategy.load_model_state_dict(checkpoint)
        strategy.load_optimizer_state_dict(checkpoint)
        del checkpoint


def main():
    ctypes.CDLL(None).mallopt(MMAP_THRESHOLD, 2**20)  # so that a tensor that is freed goes back to the system
    dist.init_process_group("gloo")
    if dist.get_rank() == 0:
        tensor = WIDTH * WIDTH * 4 / 2**20
        print(f"A tensor has {tensor:.0f} MiB, and the checkpoint {3 * LAYERS * tensor:.0f}. Extra memory by rank:")
    for run in (with_accelerate, with_trainer, with_lightning):
        folder = [tempfile.mkdtemp() if dist.get_rank() == 0 else None]
        dist.broadcast_object_list(folder)
        run(folder[0])
        if dist.get_rank() == 0:
            shutil.rmtree(folder[0])
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
