"""Absurd sizes are refused at once, and the message gives the limit."""

import json
from types import SimpleNamespace

import pytest
import torch

import autoshard
from autoshard.cli import main
from tests.twins import mlp, refused


@pytest.mark.parametrize("mesh", [(10**9,), (1000, 1000, 1000), {"dp": 2**20, "tp": 2}], ids=str)
def test_a_mesh_beyond_the_limit(mesh):
    with refused("limit is 1,048,576"):
        autoshard.make_plan(mlp(), mesh, torch.ones(2, 8))
    with refused("limit is 1,048,576"):
        autoshard.search_meshes(mlp(), 10**9, torch.ones(2, 8))


@pytest.mark.parametrize(
    "fields",
    [
        {"model_type": "llama", "num_hidden_layers": 10_000},
        {"model_type": "gpt2", "n_layer": 10**9},
        {"model_type": "llava", "text_config": {"num_hidden_layers": 10_000}},
        {"model_type": "swin", "depths": [2, 2, 10_000, 2]},
    ],
    ids=lambda fields: fields["model_type"],
)
def test_a_config_beyond_the_limit(fields, tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps(fields))
    assert main(["plan", str(tmp_path / "config.json"), "--mesh", "8"]) != 0
    assert "limit is 4,096 layers" in capsys.readouterr().err
    model = mlp()
    model.config = SimpleNamespace(**fields)
    with refused("limit is 4,096 layers"):
        autoshard.make_plan(model, (2,), torch.ones(2, 8))


@pytest.mark.parametrize("depth", [70, 900, 100_000])
def test_files_that_are_nested_too_deep(depth, tmp_path):
    path = tmp_path / "file"
    for text in ("a = " + "[" * depth + "]" * depth, "a" + ".a" * depth + " = 1", "[a" + ' . "a"' * depth + "]"):
        path.write_text(f"version = 1\n{text}\n")
        with refused("more than 64 levels deep"):
            autoshard.CostModel.load(path)
    path.write_text('{"format": "autoshard plan", "version": 1, "plan": ' + "[" * depth + "]" * depth + "}")
    with refused("more than 64 levels deep"):
        autoshard.Plan.load(path)


@pytest.mark.parametrize("count", [10**9, 1e9])
@pytest.mark.parametrize("field", ["num_labels", "num_local_experts"])
def test_counts_for_which_python_builds_an_object_each(field, count, tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "mixtral", field: count}))
    assert main(["plan", str(tmp_path), "--mesh", "8"]) != 0
    assert "and the limit is" in capsys.readouterr().err


def test_a_huge_file_is_not_read(tmp_path, capsys):
    with (path := tmp_path / "config.json").open("wb") as file:
        file.truncate(2**36)  # sparse
    assert main(["plan", str(path), "--mesh", "8"]) != 0
    assert "the limit is 16 MiB" in capsys.readouterr().err
    for load in (autoshard.CostModel.load, autoshard.Plan.load):
        with refused("too large: the limit is"):
            load(path)
