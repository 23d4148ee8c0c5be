"""Ordinary training scripts on CUDA, each beside its stock run. Two ranks share a GPU over gloo if there is only one.

Values are compared last, so that a wrong value hides no crash.
"""

import contextlib
import copy
import importlib.util
import os

import pytest
import tokenizers
import torch
import torch.distributed as dist
import transformers
from accelerate.state import AcceleratorState
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

import autoshard
from autoshard.doctor.check import Status, compare
from autoshard.integrations.transformers import AutoshardMixin, AutoshardTrainer
from tests import stepping
from tests.jobs import tiny_llama
from tests.ranks import Ranks, launch
from tests.twins import FreeLinks, step_both

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
TIMEOUT = 400
WORDS = ["<pad>", "<s>", "</s>", *(f"w{index}" for index in range(30))]
MISSING_FOR_TRL = [name for name in ("trl", "datasets", "dill", "multiprocess") if not importlib.util.find_spec(name)]


@pytest.fixture(scope="module")
def pair():
    with contextlib.closing(Ranks(2, like_torchrun=True)) as pool:
        yield pool


def gpu_mesh():
    """Over the world's gloo group. The mesh that an adapter makes would use NCCL, which refuses a shared GPU."""
    index = dist.get_rank() % torch.cuda.device_count()
    torch.cuda.set_device(index)
    os.environ["LOCAL_RANK"] = str(index)  # the frameworks take it for the GPU's number
    return DeviceMesh.from_group(dist.group.WORLD, "cuda", mesh_dim_names=("dp",))


def llama():
    torch.manual_seed(0)
    return tiny_llama(hidden_size=64, intermediate_size=128, num_hidden_layers=2, pad_token_id=0)


def tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<pad>"))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="</s>")


def examples(count):
    """Of different lengths, so that batches are padded."""
    generator = torch.Generator().manual_seed(0)
    lengths = torch.randint(6, 16, (count,), generator=generator).tolist()
    return [{"input_ids": torch.randint(3, len(WORDS), (n,), generator=generator).tolist()} for n in lengths]


def arguments(kind, folder, **changes):
    """A large epsilon keeps Adam from blowing rounding errors up into whole steps."""
    AcceleratorState._reset_state(reset_partial_state=True)
    usual = {"max_steps": 3, "per_device_train_batch_size": 4, "learning_rate": 0.01, "adam_epsilon": 1e-2}
    quiet = {"logging_steps": 1, "save_strategy": "no", "report_to": [], "disable_tqdm": True}
    return kind(output_dir=str(folder), ddp_backend="gloo", **usual | quiet | changes)


def assert_alike(ours, stock, figures, tolerance):
    """`ours` and `stock` are state dicts. What training changed in them is compared, since the rest would hide it."""
    start = llama().state_dict()
    changes = [torch.cat([(state[k].cpu() - start[k]).flatten() for k in start]) for state in (ours, stock)]
    finding = compare(figures | {"the change of the weights": tuple(changes)}, tolerance)
    assert finding.status is Status.OK, finding.text


def assert_trainers_alike(ours, stock, tolerance):
    def logged(trainer, key):
        return torch.tensor([float(entry[key]) for entry in trainer.state.log_history if key in entry])

    state = ours.accelerator.get_state_dict(ours.model)
    sizes = [sum(p.untyped_storage().nbytes() for p in trainer.model.parameters()) for trainer in (ours, stock)]
    assert sizes[0] <= 0.6 * sizes[1]
    figures = {key: (logged(ours, key), logged(stock, key)) for key in ("loss", "grad_norm")}
    assert_alike(state, stock.model.state_dict(), figures, tolerance)


def fine_tunes_under_trl(cpu_mesh, folder):
    import datasets
    import trl

    class ShardedSFT(AutoshardMixin, trl.SFTTrainer):
        pass

    runs, options = [], {"mesh": gpu_mesh(), "param_fraction": 0.6}
    for kind, extra in ((ShardedSFT, {"autoshard_options": options}), (trl.SFTTrainer, {})):
        data, args = datasets.Dataset.from_list(examples(24)), arguments(trl.SFTConfig, folder)
        runs.append(kind(llama(), args, train_dataset=data, processing_class=tokenizer(), **extra))
        runs[-1].train()
    assert runs[0].args.bf16
    assert_trainers_alike(*runs, tolerance=8e-2)


@pytest.mark.skipif(bool(MISSING_FOR_TRL), reason=f"TRL was NOT tested. Install {', '.join(MISSING_FOR_TRL)}")
def test_sft_with_the_defaults_of_trl_under_inductor(pair, tmp_path):
    pair.run(fine_tunes_under_trl, (2,), tmp_path, timeout=TIMEOUT)


def trains_in_float16_under_trainer(cpu_mesh, folder):
    runs, options = [], {"mesh": gpu_mesh(), "param_fraction": 0.6, "backend": "eager"}
    for kind, extra in ((AutoshardTrainer, {"autoshard_options": options}), (transformers.Trainer, {})):
        args = arguments(transformers.TrainingArguments, folder, fp16=True, optim="adamw_torch_fused")
        collator = transformers.DataCollatorForLanguageModeling(tokenizer(), mlm=False)
        runs.append(kind(llama(), args, collator, examples(24), **extra))
        runs[-1].accelerator.scaler.load_state_dict(runs[-1].accelerator.scaler.state_dict() | {"scale": 1024.0})
        runs[-1].train()  # at that scale no step overflows, so all norms can be compared
    assert_trainers_alike(*runs, tolerance=2e-2)


def test_float16_under_trainer(pair, tmp_path):
    pair.run(trains_in_float16_under_trainer, (2,), tmp_path, timeout=TIMEOUT)


def trains_in_float16(cpu_mesh):
    mesh, device = gpu_mesh(), torch.device("cuda")
    ours = autoshard.auto_parallelize(llama(), mesh, join_batches=False, param_fraction=0.6)
    stock = nn.parallel.DistributedDataParallel(llama().to(device))
    torch.manual_seed(dist.get_rank())
    batches, losses, scales = torch.randint(3, len(WORDS), (3, 4, 16)).to(device), [], []
    for model in (ours, stock):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, fused=True)
        scaler = torch.amp.GradScaler(device.type, init_scale=1024.0)
        for step, ids in enumerate(batches):
            with torch.autocast(device.type, torch.float16):
                loss = model(input_ids=ids, labels=ids, use_cache=False).loss
            # In the second step one rank's gradients overflow, and all ranks must skip it.
            scaler.scale(loss * (1e9 if (step, dist.get_rank()) == (1, 1) else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            losses.append(loss.detach())
        scales.append(scaler.get_scale())
    state = ours.full_state_dict()
    assert scales == [512.0, 512.0]
    assert_alike(state, stock.module.state_dict(), {"the loss": torch.stack(losses).chunk(2)}, tolerance=2e-2)


def test_float16_with_a_scaler_under_inductor(pair):
    pair.run(trains_in_float16, (2,), timeout=TIMEOUT)


def trains_a_pipeline(cpu_mesh, folder):
    """With `device_id`, under which NCCL runs all the transfers of a group on one stream."""
    rank, device = dist.get_rank(), torch.device("cuda", dist.get_rank())
    dist.destroy_process_group()
    torch.cuda.set_device(device)
    store = dist.FileStore(str(folder / "store"), 2)
    dist.init_process_group("nccl", store=store, rank=rank, world_size=2, device_id=device)
    mesh, twin = dist.init_device_mesh("cuda", (2,), mesh_dim_names=("pp",)), stepping.gpt2()
    options = {"pipeline_axis": "pp", "microbatches": 2, "cost_model": FreeLinks.preset("h100")}
    parallel = autoshard.auto_parallelize(copy.deepcopy(twin), mesh, **options)
    for whole in map(stepping.batch, range(2)):
        ours, theirs = parallel.forward_backward(**{k: v.to(device) for k, v in whole.items()}), twin(**whole).loss
        theirs.backward()
        step_both(parallel, twin, 1e-3)
        torch.testing.assert_close(ours.cpu(), theirs.detach(), rtol=1e-3, atol=1e-3)
    assert parallel.plan.schedule.startswith("interleaved")
    dist.destroy_process_group()  # which must shut the links down, and not hang


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_an_interleaved_pipeline_on_nccl(tmp_path):
    launch(trains_a_pipeline, (2,), tmp_path, timeout=TIMEOUT)
