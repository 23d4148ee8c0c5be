"""Runs the Python of every reference page on two ranks, with the names that the page takes for granted."""

import contextlib
import functools
import logging
import os
import re
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed import device_mesh

import autoshard

ROOT = Path(__file__).parent.parent
REFERENCE = [ROOT / "README.md", *sorted((ROOT / "docs/reference").glob("*.md"))]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.S)


def run_page(mesh, page, folder):
    sizes = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "vocab_size": 32,
    }
    config, tokens = transformers.LlamaConfig(**sizes), torch.randint(32, (2, 4))
    model, batch = transformers.LlamaForCausalLM(config), {"input_ids": tokens, "labels": tokens}
    names = {
        "autoshard": autoshard,
        "torch": torch,
        "mesh": mesh,
        "model": model,
        "config": config,
        "batch": batch,
        "loader": [batch],
    }
    names |= {"AutoModelForCausalLM": transformers.AutoModelForCausalLM, "step": 1, "path": "fsdp2", "__name__": "page"}
    names["dcp"] = mock.Mock(load=functools.partial(dcp.load, process_group=mesh.get_group()))
    with (
        contextlib.chdir(folder),
        mock.patch.object(device_mesh, "init_device_mesh", return_value=mesh),
        mock.patch.object(
            autoshard, "auto_parallelize", functools.partial(autoshard.auto_parallelize, backend="eager")
        ),
        mock.patch.object(logging.getLogger("autoshard"), "level", logging.NOTSET),  # a page sets it
    ):
        if mesh.get_local_rank() == 0:
            model.save_pretrained("llama-3-8b")
        dcp.save({"model": model.state_dict()}, checkpoint_id="fsdp2", process_group=mesh.get_group())
        if page.name == "migrating.md":
            names["model"] = autoshard.auto_parallelize(model, mesh, example_kwargs=batch, param_fraction=0.6)
        # These are written for one process, so the ranks would overwrite each other's files.
        if page.name in ("reports.md", "cost-models.md"):
            os.chdir(tempfile.mkdtemp(dir=folder))
        for block in blocks(page):
            if "scheduler" in block:
                names["optimizer"] = torch.optim.AdamW(names["model"].parameters())
                names["scheduler"] = torch.optim.lr_scheduler.ConstantLR(names["optimizer"])
            exec(compile(block, str(page), "exec"), names)
    return len(blocks(page))


@pytest.mark.parametrize("page", [page for page in REFERENCE if blocks(page)], ids=lambda page: page.name)
def test_the_code_runs(ranks, page, tmp_path):
    assert ranks.run(run_page, (2,), page, tmp_path) == [len(blocks(page))] * 2


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", re.sub(r"`[^`]*`", "", page.read_text())):
        other = page.parent / target if target else page
        assert other.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", other.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
