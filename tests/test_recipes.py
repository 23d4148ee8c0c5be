"""Runs the tutorial and the recipes: quickly in the shared ranks, and slowly by the very commands that they show."""

import contextlib
import functools
import io
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import safetensors.torch
import torch
from accelerate.state import AcceleratorState

import autoshard
from tests.integrations.test_trainer import llama, tokenizer

ROOT = Path(__file__).parent.parent
PAGES = {page.stem: page for page in [ROOT / "docs/tutorial.md", *sorted((ROOT / "docs/recipes").glob("*.md"))]}
FALLING = "falling"
# What each page must print, or a file that it must leave.
OUTCOMES = {
    "tutorial": (FALLING, "Baselines", Path("run/.metadata")),
    "lora": (Path("adapters/adapter_model.safetensors"),),
    "muon": (FALLING, Path("pretrained/.metadata")),
    "grpo": (Path("policy/model.safetensors"),),
    "diffusion": (FALLING, Path("ema.pt")),
    "experts": (FALLING, "expert parallel"),
    "pipeline": (FALLING, "Stages"),
    "cluster": ("16 GPUs: ",),
    "cost-model": ("compute_efficiency", "intra_node.bandwidth"),
}
NEED_THE_COMMAND = ("lora", "grpo", "cluster")


def blocks(name, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[name].read_text(), re.S)


def write_script(name, folder):
    """A tiny model in a folder stands for the one on the hub."""
    (folder / "examples").symlink_to(ROOT / "examples")
    words = tokenizer()
    words.backend_tokenizer.model.unk_token = "w0"
    for part in (llama(), words):
        part.save_pretrained(folder / "tiny")
    (code,) = blocks(name, "python")
    script = folder / code.splitlines()[0].removeprefix("# ")
    script.write_text(code.replace("HuggingFaceTB/SmolLM2-135M-Instruct", "tiny"))
    return script


def check(name, folder, printed):
    for outcome in OUTCOMES[name]:
        if outcome == FALLING:
            losses = list(map(float, re.findall(r"^step \d+: loss (\S+)", printed, re.M)))
            assert losses[-1] < losses[0], printed
        elif isinstance(outcome, str):
            assert outcome in printed, printed
        elif outcome.suffix == ".safetensors":
            assert all(tensor.isfinite().all() for tensor in safetensors.torch.load_file(folder / outcome).values())
        else:
            assert (folder / outcome).stat().st_size


def run_eagerly(mesh, script):
    AcceleratorState._reset_state()
    eagerly = functools.partial(autoshard.auto_parallelize, backend="eager")
    with (
        contextlib.chdir(script.parent),
        mock.patch.dict(os.environ, WORLD_SIZE="2"),  # Lightning's teardown removes it from these ranks
        contextlib.redirect_stdout(io.StringIO()) as printed,
        mock.patch.object(autoshard, "auto_parallelize", eagerly),
        mock.patch.object(torch.distributed, "destroy_process_group"),
    ):
        runpy.run_path(str(script), run_name="__main__")
    return printed.getvalue()


@pytest.mark.parametrize("name", [name for name in PAGES if name not in NEED_THE_COMMAND])
def test_the_script_runs(launched, tmp_path, name):
    autoshard.CostModel.preset("cpu").save(tmp_path / "hardware.toml")
    check(name, tmp_path, launched.run(run_eagerly, (2,), write_script(name, tmp_path))[0])


@pytest.mark.slow
@pytest.mark.parametrize("name", PAGES)
def test_the_commands_run(tmp_path, name):
    write_script(name, tmp_path)
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    variables = os.environ | {
        "PATH": path,
        "AUTOSHARD_CACHE_DIR": str(tmp_path / "cache"),
        "PET_LOCAL_ADDR": "127.0.0.1",
    }
    command = ["bash", "-ec", "".join(blocks(name, "sh"))]
    done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    check(name, tmp_path, done.stdout)
    assert name != "tutorial" or "step 40: loss" in done.stdout
