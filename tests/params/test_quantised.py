"""Adapters train on a quantised base as they do in one process."""

import copy

import bitsandbytes as bnb
import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import save_file
from torch import nn
from torch.distributed.tensor import Shard
from torchao import quantization as ao
from transformers.integrations import replace_with_bnb_linear

import autoshard
from tests.jobs import tiny_llama
from tests.twins import Net, Watch, close, held_share, on_ranks, place, refused, rows

SHARDED = {"constraints": {"*": (Shard(0),)}, "backend": "eager"}


def four_bit(**settings):
    def convert(layer):
        new = bnb.nn.Linear4bit(layer.in_features, layer.out_features, **settings)
        new.load_state_dict(layer.state_dict())
        return new.to("cpu")

    return convert


def int8(**settings):
    return lambda layer: ao.quantize_(layer, ao.Int8WeightOnlyConfig(**settings)) or layer


def nf4(layer):
    layer.weight = nn.Parameter(ao.to_nf4(layer.weight.detach(), 64, 16), requires_grad=False)
    return layer


FORMATS = {
    "double quantised": four_bit(quant_type="nf4"),
    "int8": int8(),
    "torchao's nf4": nf4,
    "fp4 stored as bfloat16": four_bit(compress_statistics=False, quant_storage=torch.bfloat16),
    "int8 in groups": int8(granularity=ao.PerGroup(32)),
}


def adapted(name, branches=False):
    def forward(s, x):
        x = x if not branches or x.abs().max() < 1e9 else -x
        for block in s.blocks:
            x = x + block(x)
        return x

    def block():
        base = [FORMATS[name](nn.Linear(*sizes).requires_grad_(False)) for sizes in ((64, 96), (96, 64))]
        return Net(lambda s, x: s.down((s.up(x) + s.lora(x)).tanh()), up=base[0], down=base[1], lora=nn.Linear(64, 96))

    torch.manual_seed(0)
    return Net(forward, blocks=nn.ModuleList(block() for _ in range(3)))


def train_alike(mesh, parallel, twin, steps=2):
    for _ in range(steps):
        x = torch.randn(4, 5, 64)
        ours, theirs = parallel(rows(mesh, x)), twin(x)
        close(ours, rows(mesh, theirs), 1e-4)
        for model, result in ((parallel, ours), (twin, theirs)):
            result.sin().mean().backward()
            torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 1.0).step()
            model.zero_grad()
    state = parallel.full_state_dict()
    close(state["blocks.0.lora.weight"], twin.blocks[0].lora.weight, 1e-4)
    return state


@pytest.mark.quick_cases(3)
@pytest.mark.parametrize("name", FORMATS)
@on_ranks(2)
def test_each_format_trains_sharded_and_keeps_its_librarys_state_dict(mesh, name):
    twin, parallel = adapted(name), autoshard.auto_parallelize(adapted(name), mesh, **SHARDED)
    state = train_alike(mesh, parallel, twin)
    assert held_share(parallel) < 0.55 and state.keys() == twin.state_dict().keys()
    key = "blocks.1.up.weight"
    assert (
        type(state[key]).__name__ == type(twin.state_dict()[key]).__name__
        and state[key].dtype == twin.state_dict()[key].dtype
    )
    with torch.no_grad():
        dict(parallel.named_parameters())[key].zero_()
    parallel.load_state_dict(state)
    train_alike(mesh, parallel, twin, 1)


@pytest.mark.parametrize("branches", [True, False])
@on_ranks(2)
def test_with_own_batches_and_eager_parts(mesh, branches):
    model, twin = (adapted("double quantised", branches) for _ in range(2))
    parallel = autoshard.auto_parallelize(model, mesh, join_batches=False, **SHARDED)
    train_alike(mesh, parallel, twin)
    assert bool(parallel.plan.eager) == branches


@pytest.mark.slow
@on_ranks(2)
def test_compiled_and_offloaded(mesh):
    options = {"offload": True, "host_memory_budget": "1GiB"}
    with pytest.raises(autoshard.MemoryBudgetError) as caught:
        autoshard.auto_parallelize(adapted("int8"), mesh, torch.randn(2, 5, 64), memory_budget=1, **options)
    parallel = autoshard.auto_parallelize(adapted("int8"), mesh, memory_budget=caught.value.smallest, **options)
    train_alike(mesh, parallel, adapted("int8"))
    assert "blocks.1.up.weight" in parallel.plan.decisions.offloaded.parameters


@on_ranks(2)
def test_only_packed_bytes_are_gathered_and_no_weight_is_saved(mesh):
    parallel, saved = autoshard.auto_parallelize(adapted("double quantised"), mesh, **SHARDED), []
    parallel(x := torch.randn(2, 5, 64)).sum().backward()
    with Watch() as watch, torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        parallel(x)
    assert 0 < sum(size for _, size in watch.collectives) <= 1.05 * sum(p.nbytes for p in parallel.parameters())
    assert saved and not any(t.is_floating_point() and t.shape == (64, 96) for t in saved)


@on_ranks(2)
def test_the_weight_reads_as_dequantised_and_cannot_be_merged_into(mesh):
    model, twin = adapted("int8"), adapted("int8")
    autoshard.auto_parallelize(model, mesh, torch.randn(2, 5, 64), **SHARDED)
    layer = model.blocks[0].up
    if place(mesh) == 0:
        assert (layer.weight.shape, layer.weight.dtype) == ((96, 64), torch.float32)
    close(layer.weight + 0, twin.blocks[0].up.weight.dequantize())
    with refused("merging adapters"):
        layer.weight.data += 1


@on_ranks(2)
def test_verify(mesh):
    plan = autoshard.verify(adapted("int8"), mesh, torch.randn(2, 5, 64), **SHARDED)
    assert plan.placements["blocks.0.up.weight"] == (Shard(0),)


def test_planning_leaves_the_model_alone_and_other_types_are_refused_by_name():
    model, x = adapted("double quantised"), torch.randn(2, 5, 64)
    assert "frozen weights nf4" in autoshard.make_plan(model, (2,), x).precision
    assert type(model.blocks[0].up) is bnb.nn.Linear4bit and type(model.blocks[0].up.weight) is bnb.nn.Params4bit
    dynamic = nn.Sequential(nn.Linear(64, 64))
    ao.quantize_(dynamic, ao.Int8DynamicActivationInt8WeightConfig())
    for other, name in ((nn.Sequential(bnb.nn.Linear8bitLt(64, 64)), "Int8Params"), (dynamic, "Int8Tensor")):
        with refused(f"0.weight of .* {name}"):
            autoshard.make_plan(other, (2,), x)


NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}


def with_lora(model):
    torch.manual_seed(1)
    return peft.get_peft_model(
        model, peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], task_type="CAUSAL_LM")
    )


def pretrained(folder):
    config = transformers.BitsAndBytesConfig(**NF4)
    return transformers.LlamaForCausalLM.from_pretrained(folder, device_map="cpu", quantization_config=config).train()


@pytest.mark.parametrize("stored", ["unquantised", "quantised"])
@on_ranks(2)
def test_a_base_on_meta_loads_shard_by_shard(mesh, stored, tmp_path):
    folder, ids = tmp_path / "base", torch.randint(0, 30, (4, 6))
    (whole := tiny_llama(use_cache=False)).save_pretrained(folder)
    dist.barrier(mesh.get_group())
    twin = pretrained(folder)
    if stored == "quantised":
        save_file(twin.state_dict(), folder := tmp_path / f"{place(mesh)}.safetensors")
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(copy.deepcopy(whole.config))
        model = with_lora(replace_with_bnb_linear(model, ["lm_head"], transformers.BitsAndBytesConfig(**NF4)))
    parallel = autoshard.auto_parallelize(model, mesh, **SHARDED)
    with refused("has no values yet"):
        parallel(input_ids=rows(mesh, ids))
    assert autoshard.load_pretrained(parallel, folder) == ([], [])
    close(parallel(input_ids=rows(mesh, ids)).logits, rows(mesh, twin(ids).logits), 1e-4)
    autoshard.save(tmp_path / "run", parallel)
    autoshard.load(tmp_path / "run", parallel)
    close(parallel(input_ids=rows(mesh, ids)).logits, rows(mesh, twin(ids).logits), 1e-4)
