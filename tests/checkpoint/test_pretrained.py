"""Files that Transformers renames or fuses, models on the hub, and quantised weights."""

import json
import os
import subprocess
import sys
import weakref
from unittest import mock

import huggingface_hub
import pytest
import torch
import transformers as hf
from huggingface_hub.errors import LocalEntryNotFoundError
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed.tensor import Shard
from transformers import conversion_mapping
from transformers.core_model_loading import Transpose, WeightConverter

import autoshard
from autoshard import AutoshardWarning
from autoshard.checkpoint.weight_files import StoredTensor
from tests.twins import Net, close, on_ranks, place, refused

pytestmark = pytest.mark.filterwarnings("error::autoshard.AutoshardWarning")

BLOCKS = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = BLOCKS | {"vocab_size": 32, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
MARIAN = {"vocab_size": 32, "d_model": 8, "pad_token_id": 0, "decoder_start_token_id": 0}
for side in ("encoder", "decoder"):
    MARIAN |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 8}
CONFIGS = {
    "MixtralForCausalLM": TEXT | {"num_key_value_heads": 2, "num_local_experts": 12},  # expert 10 comes after 2
    "GPTNeoXForCausalLM": TEXT,
    "LlamaForCausalLM": TEXT,
    "ViTForImageClassification": BLOCKS | {"image_size": 8, "patch_size": 4},
    "MarianMTModel": MARIAN,
}


def build(name, seed):
    """Every stored tensor is random, so that none can be taken for another."""
    torch.manual_seed(seed)
    kind = getattr(hf, name)
    model = kind(kind.config_class(**CONFIGS[name]))
    for key, tensor in model.state_dict().items():
        if "embed_positions" not in key:
            tensor.normal_()
    return model


def in_shards(name, mesh, **options):
    with torch.device("meta"):
        model = build(name, 1)
    return autoshard.auto_parallelize(model, mesh, backend="eager", **options)


def _load(mesh, name, path, **options):
    model = in_shards(name, mesh, **options)
    assert autoshard.load_pretrained(model, path) == ([], [])
    close(dict(model.full_state_dict()), dict(build(name, 0).state_dict()), 0)


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("name", [name for name in CONFIGS if "Llama" not in name])
def test_what_save_pretrained_wrote_loads_into_shards(ranks, tmp_path, name):
    build(name, 0).save_pretrained(tmp_path, max_shard_size="20KB")
    ranks.run(_load, (2,), name, tmp_path, dtensor_params="GPT" in name)


@pytest.mark.parametrize("name", ["MixtralForCausalLM", "ViTForImageClassification"])
def test_the_models_own_names_and_its_base_model_load(tmp_path, name):
    saved, model = build(name, 0), build(name, 1)
    save_file(saved.state_dict(), tmp_path / "own.safetensors")
    assert autoshard.load_pretrained(model, tmp_path / "own.safetensors") == ([], [])
    close(model.state_dict(), saved.state_dict(), 0)
    saved.save_pretrained(tmp_path / "head")
    saved.base_model.save_pretrained(tmp_path / "base")
    head = [key for key in saved.state_dict() if not key.startswith(saved.base_model_prefix)]
    model, base = build(name, 1), build(name, 1).base_model
    assert autoshard.load_pretrained(model, tmp_path / "base", strict=False) == (head, [])
    assert sorted(autoshard.load_pretrained(base, tmp_path / "head", strict=False).unexpected_keys) == sorted(head)
    for loaded in (model.base_model, base):
        close(loaded.state_dict(), saved.base_model.state_dict(), 0)


def test_a_head_and_its_base_model_may_use_one_name(tmp_path):
    def make():
        base = Net(None, dense=nn.Linear(2, 2), base_model_prefix="body")
        return Net(None, body=base, dense=nn.Linear(2, 2), base_model_prefix="body")

    saved, model, base = make(), make(), make().body
    save_file(saved.state_dict(), tmp_path / "head.safetensors")
    save_file(saved.body.state_dict(), tmp_path / "base.safetensors")
    unmatched = autoshard.load_pretrained(model, tmp_path / "base.safetensors", strict=False)
    assert unmatched == (["dense.weight", "dense.bias"], [])
    autoshard.load_pretrained(base, tmp_path / "head.safetensors", strict=False)
    for loaded in (model.body, base):
        close(loaded.state_dict(), saved.body.state_dict(), 0)


@on_ranks(2)
def test_a_conversion_that_asks_for_a_shape_gets_the_whole_one(mesh, tmp_path):
    saved, key = build("LlamaForCausalLM", 0), "lm_head.weight"
    save_file(saved.state_dict(), file := tmp_path / f"{place(mesh)}.safetensors")
    tokens = {"input_ids": torch.zeros(2, 4, dtype=torch.int64)}
    model = in_shards("LlamaForCausalLM", mesh, example_kwargs=tokens, constraints={key: (Shard(0),)})
    turned = [WeightConverter("head.matrix", key, [Transpose(check_dims=True)])]
    for matrix in (saved.lm_head.weight + 1, saved.lm_head.weight.T + 2):
        save_file({"head.matrix": matrix.detach().contiguous()}, file)
        with mock.patch.object(conversion_mapping, "get_model_conversion_mapping", return_value=turned):
            autoshard.load_pretrained(model, file, strict=False)
        close(model.full_state_dict()[key], matrix if len(matrix) == 32 else matrix.T, 0)


@pytest.mark.parametrize(
    ("lost", "cause"),
    [("experts.10.w2", "size mismatch for .*down_proj"), ("experts.3.w1", "cannot be made into .*gate_up_proj")],
)
def test_a_missing_expert_changes_nothing(tmp_path, lost, cause):
    build("MixtralForCausalLM", 0).save_pretrained(tmp_path)
    file, model = tmp_path / "model.safetensors", build("MixtralForCausalLM", 1)
    save_file({key: value.clone() for key, value in load_file(file).items() if lost not in key}, file)
    with refused(cause):
        autoshard.load_pretrained(model, tmp_path, strict=False)
    close(model.state_dict(), build("MixtralForCausalLM", 1).state_dict(), 0)


def test_only_the_parts_of_one_tensor_are_held_at_a_time(tmp_path):
    build("MixtralForCausalLM", 0).save_pretrained(tmp_path)
    read, seen, held = StoredTensor.read, [], []

    def watched(stored):
        tensor = read(stored)
        seen.append(weakref.ref(tensor))
        held.append(sum(reference() is not None for reference in seen))
        return tensor

    with mock.patch.object(StoredTensor, "read", watched):
        autoshard.load_pretrained(build("MixtralForCausalLM", 1), tmp_path)
    assert len(seen) == len(load_file(tmp_path / "model.safetensors"))
    assert max(held) == 2 * 12  # one layer's gate and up projections


def hub_of(folder, asked):
    """Serves `folder` as a snapshot of some/model."""

    def download(name, file, revision=None):
        asked.append(revision)
        if name != "some/model" or not (folder / file).exists():
            raise LocalEntryNotFoundError("No such entry.")
        return str(folder / file)

    return mock.patch.object(huggingface_hub, "hf_hub_download", download)


def _from_the_hub(mesh, folder):
    asked = []
    with hub_of(folder, asked):
        _load(mesh, "GPTNeoXForCausalLM", "some/model")
        assert place(mesh) == 0 or set(asked) == {folder.name}
        with refused("some/other is missing here, and the Hugging Face hub gave no"):
            _load(mesh, "GPTNeoXForCausalLM", "some/other")


@pytest.mark.parametrize("size", ["1GB", "10KB"])
def test_a_hub_name_gives_all_ranks_one_commit(ranks, tmp_path, size):
    build("GPTNeoXForCausalLM", 0).save_pretrained(tmp_path / "c0ffee", max_shard_size=size)
    ranks.run(_from_the_hub, (2,), tmp_path / "c0ffee")


def test_a_local_folder_comes_before_the_hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved, model, asked = build("LlamaForCausalLM", 0), build("LlamaForCausalLM", 1), []
    saved.save_pretrained("some/model")
    with hub_of(tmp_path, asked):
        autoshard.load_pretrained(model, "some/model")
        for path in ("absent.safetensors", "./absent", tmp_path / "absent"):
            with refused("missing"):
                autoshard.load_pretrained(model, path)
    close(model.state_dict(), saved.state_dict(), 0)
    assert not asked


def codes(dtype, *shape):
    return torch.ones(shape or (4, 4)).to(dtype)


FP8, SCALE = torch.float8_e4m3fn, torch.full((1,), 0.5)
QUANTISED = {
    "fp8 in blocks": {"weight": codes(FP8), "weight_scale_inv": SCALE},
    "fp8 under another scale name": {"weight": codes(FP8), "factor": SCALE},
    "int8": {"weight": codes(torch.int8), "SCB": SCALE},
    "int8 whose scale is elsewhere": {"weight": codes(torch.int8)},
    "nf4": {"weight": codes(torch.uint8, 8, 1), "weight.absmax": SCALE},
    "gptq": {"qweight": codes(torch.int32, 1, 4), "scales": SCALE},
    "mxfp4": {"weight_blocks": codes(torch.uint8, 4, 2), "weight_scales": codes(torch.uint8, 4)},
    "quanto": {"weight._data": codes(torch.int8), "weight._scale": SCALE},
}


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("prefix", ["", "0."])
@pytest.mark.parametrize("form", QUANTISED)
def test_quantised_weights_are_refused(tmp_path, form, prefix, strict):
    model = nn.Sequential(nn.Linear(4, 4)) if prefix else nn.Linear(4, 4)
    before = {key: value.clone() for key, value in model.state_dict().items()}
    stored = QUANTISED[form] | {"bias": torch.zeros(4)}
    save_file({prefix + key: value for key, value in stored.items()}, tmp_path / "model.safetensors")
    with refused(r"weight\S* of .*model.safetensors is quantised"):
        autoshard.load_pretrained(model, tmp_path, strict=strict)
    close(model.state_dict(), before, 0)


def _quantised_experts(mesh, path):
    with refused(r"experts\.0\.w\d\.\w+ of .* is quantised"):
        autoshard.load_pretrained(in_shards("MixtralForCausalLM", mesh), path, strict=False)


@pytest.mark.parametrize("form", ["fp8 in blocks", "gptq"])
def test_quantised_experts_are_refused_on_every_rank(ranks, tmp_path, form):
    build("MixtralForCausalLM", 0).save_pretrained(tmp_path)
    stored = {key: value.clone() for key, value in load_file(tmp_path / "model.safetensors").items()}
    for key in [key for key in stored if ".experts." in key]:
        shape = stored.pop(key).shape
        for name, value in QUANTISED[form].items():
            stored[key.removesuffix("weight") + name] = value.clone() if value is SCALE else codes(value.dtype, *shape)
    save_file(stored, tmp_path / "model.safetensors")
    ranks.run(_quantised_experts, (2,), tmp_path)


@pytest.mark.parametrize("stored", [{"weight": codes(FP8)}, {"weight": codes(torch.half), "weight_scale": SCALE}])
def test_weights_that_may_need_no_scale_load_with_a_warning(tmp_path, stored):
    save_file(stored, tmp_path / "model.safetensors")
    model = nn.Linear(4, 4)
    with pytest.warns(AutoshardWarning, match="weight of .* may be quantised"):
        autoshard.load_pretrained(model, tmp_path, strict=False)
    close(model.weight.detach(), torch.ones(4, 4), 0)


def test_masks_and_a_model_that_keeps_its_own_scales_load(tmp_path):
    model = Net(None, weight=nn.Parameter(torch.zeros(4, 4).to(FP8)), weight_scale=torch.ones(1), mask=torch.zeros(4))
    stored = {"weight": codes(FP8), "weight_scale": SCALE, "mask": codes(torch.uint8, 4), "head.bias": torch.ones(1)}
    save_file(stored, tmp_path / "model.safetensors")
    assert autoshard.load_pretrained(model, tmp_path, strict=False) == ([], ["head.bias"])
    close(model.weight.float() * model.weight_scale * model.mask, torch.full((4, 4), 0.5), 0)


@pytest.mark.parametrize("index", [[], {"weight_map": ["a"]}, {"weight_map": {"weight": 1}}])
def test_a_wrong_index_is_named(tmp_path, index):
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    with refused("index.json is not a safetensors index"):
        autoshard.load_pretrained(nn.Linear(4, 4), tmp_path)


@pytest.mark.slow
def test_a_plain_model_loads_without_importing_transformers(tmp_path):
    save_file(nn.Linear(2, 2).state_dict(), tmp_path / "model.safetensors")
    code = "import sys, torch, autoshard; autoshard.load_pretrained(torch.nn.Linear(2, 2), sys.argv[1]);"
    code += "assert not {'transformers', 'huggingface_hub'} & set(sys.modules)"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", code, tmp_path], env=environment, timeout=120, check=True)
