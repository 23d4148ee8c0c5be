"""`autoshard run` on scripts that do not mention autoshard, each beside its stock run."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import trl

from autoshard.cli import main
from tests.integrations.test_trainer import llama, texts, tokenizer
from tests.twins import close

COMMON = """
import json, sys, torch
torch.manual_seed(0)
net = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 8))
loader, losses = torch.utils.data.DataLoader(torch.randn(16, 8), batch_size=2), []

def report():
    held = sum(p.untyped_storage().nbytes() for p in net.parameters()) / sum(p.nbytes for p in net.parameters())
    if torch.distributed.get_rank() == 0:
        print(json.dumps([losses, held]))
"""
ACCELERATE = """
from accelerate import Accelerator
class Halving(Accelerator):
    def clip_grad_norm_(self, parameters, most):
        return super().clip_grad_norm_(parameters, most / 2)

accelerator = Halving(cpu=True)
model, optimizer, loader = accelerator.prepare(net, torch.optim.SGD(net.parameters(), 0.5), loader)
for x in loader:
    accelerator.backward(loss := model(x).square().mean())
    accelerator.clip_grad_norm_(model.module.parameters(), 0.1)
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.item())
report()
accelerator.end_training()
"""
LIGHTNING = """
class Lit(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = net

    def training_step(self, x):
        loss = self.net(x).square().mean()
        losses.append(loss.item())
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.5)

pl.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, barebones=True).fit(Lit(), loader)
report()
"""
SCRIPTS = {
    "accelerate": ACCELERATE,
    "lightning": "import lightning as pl" + LIGHTNING,
    "pytorch_lightning": "import pytorch_lightning as pl" + LIGHTNING,
}
RUN = "-m", "autoshard", "run", "--param-fraction", "0.6", "--backend", "eager"


def python(folder, *arguments):
    variables = os.environ | {"OMP_NUM_THREADS": "1", "HF_DATASETS_CACHE": str(folder / "datasets")}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True, timeout=300)


def torchrun(folder, *arguments):
    launch = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"
    done = python(folder, *launch, *arguments)
    assert done.returncode == 0 and "autoshard did nothing" not in done.stderr, done.stderr
    return done.stdout


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script_is_sharded_and_has_its_stock_losses(tmp_path, name):
    (tmp_path / "train.py").write_text(COMMON + SCRIPTS[name])
    (ours, held), (stock, _) = (json.loads(torchrun(tmp_path, *way, "train.py").splitlines()[-1]) for way in (RUN, ()))
    close(ours, stock)
    assert len(ours) == 4 and held <= 0.6


@pytest.mark.slow
def test_trls_own_script_saves_the_stock_runs_model(tmp_path):
    for part in (llama(), tokenizer()):
        part.save_pretrained(tmp_path / "model")
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "train.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in texts(16)))
    script = Path(trl.__file__).parent / "scripts" / "sft.py"
    given = "--model_name_or_path model --dataset_name data --use_cpu --bf16 false --max_steps 3 --report_to none"
    given += " --per_device_train_batch_size 2 --learning_rate 0.01 --adam_epsilon 1e-3 --dtype float32"
    for name, way in (("ours", RUN), ("stock", ())):
        torchrun(tmp_path, *way, script, *given.split(), "--output_dir", name)
    close(*(safetensors.torch.load_file(tmp_path / name / "model.safetensors") for name in ("ours", "stock")), 1e-4)


def test_the_script_runs_as_under_python(tmp_path):
    (tmp_path / "scripts").mkdir()
    (tmp_path / "scripts" / "sibling.py").write_text("NAME = 'beside'")
    text = "import sys, sibling\nprint(__name__, sys.argv, sibling.NAME, 'torch' in sys.modules)\n"
    (tmp_path / "scripts" / "a b.py").write_text(text + "if sys.argv[1:]: sys.exit(3)", encoding="utf-8-sig")
    done = python(tmp_path, *RUN, "scripts/a b.py", "--memory", "--", "-h")
    assert (done.returncode, done.stdout) == (3, "__main__ ['scripts/a b.py', '--memory', '--', '-h'] beside False\n")
    assert "autoshard did nothing" in python(tmp_path, *RUN, "--", "scripts/a b.py").stderr


@pytest.mark.slow
def test_lightning_may_not_start_ranks_of_its_own(tmp_path):
    (tmp_path / "train.py").write_text(COMMON + SCRIPTS["lightning"])
    assert "Launch with `torchrun --nproc-per-node 2 -m autoshard run`" in python(tmp_path, *RUN, "train.py").stderr


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "name the script"),
        ("gone.py", "no file 'gone.py'"),
        ("--memory lots x", "60GiB"),
        ("--param-fraction 0 x", "share"),
    ],
)
def test_bad_arguments_are_refused_before_the_script_starts(capsys, line, cause):
    with pytest.raises(SystemExit, match="2"):
        main(["run", *line.split()])
    assert cause in capsys.readouterr().err
