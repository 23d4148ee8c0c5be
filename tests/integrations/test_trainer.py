"""Hugging Face's Trainer and TRL's, each beside its stock run under DDP."""

import contextlib
from unittest import mock

import datasets
import peft
import pytest
import safetensors.torch
import tokenizers
import torch
import transformers
import trl
from accelerate.state import AcceleratorState
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.tensor import Shard

import autoshard
from autoshard.integrations.transformers import AutoshardMixin, AutoshardTrainer
from tests.jobs import tiny_llama
from tests.ranks import Ranks
from tests.twins import close, held_share, refused, warned

OPTIONS = {"backend": "eager", "param_fraction": 0.6}
WORDS = ["<pad>", "<s>", "</s>", *(f"w{index}" for index in range(30))]
LOGGED = ("loss", "grad_norm", "eval_loss", "eval_accuracy", "mean_token_accuracy", "rewards/margins")


class ShardedSFT(AutoshardMixin, trl.SFTTrainer):
    pass


class ShardedDPO(AutoshardMixin, trl.DPOTrainer):
    pass


def tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<pad>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="</s>")


def sentences(count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(4, 12, (count,), generator=generator).tolist()
    return [torch.randint(3, 33, (length,), generator=generator).tolist() for length in lengths]


def texts(count, seed=0):
    return [" " + " ".join(WORDS[token] for token in sentence) for sentence in sentences(count, seed)]


def llama(lora=False):
    torch.manual_seed(0)
    model = tiny_llama(pad_token_id=0, tie_word_embeddings=True)
    return peft.get_peft_model(model, peft.LoraConfig("CAUSAL_LM", r=2, init_lora_weights=False)) if lora else model


def arguments(folder, kind=transformers.TrainingArguments, **changes):
    AcceleratorState._reset_state()
    usual = {
        "use_cpu": True, "bf16": False, "max_steps": 3, "logging_steps": 1, "learning_rate": 0.01, "adam_epsilon": 1e-3,
        "per_device_train_batch_size": 2, "per_device_eval_batch_size": 2, "gradient_accumulation_steps": 2,
        "max_grad_norm": 0.3, "save_strategy": "no", "report_to": [], "disable_tqdm": True,
        "gradient_checkpointing": False,
    }  # fmt: skip
    return kind(output_dir=str(folder), **usual | changes)


def accuracy(prediction):
    counted = prediction.label_ids[:, 1:] != -100
    return {"accuracy": (prediction.predictions[:, :-1].argmax(-1) == prediction.label_ids[:, 1:])[counted].mean()}


def make_trainer(model, args, ours, **options):
    kind, extra = (AutoshardTrainer, {"autoshard_options": OPTIONS | options}) if ours else (transformers.Trainer, {})
    train, test = ([{"input_ids": ids} for ids in sentences(count, count)] for count in (40, 7))
    collator = transformers.DataCollatorForLanguageModeling(tokenizer(), mlm=False)
    return kind(model, args, collator, train, test, compute_metrics=accuracy, **extra)


def logs(trainer):
    return [{key: float(entry[key]) for key in LOGGED if key in entry} for entry in trainer.state.log_history]


def assert_alike(ours, stock, tolerance=2e-5):
    assert any("grad_norm" in entry for entry in logs(stock))
    close(logs(ours), logs(stock), tolerance)
    close(dict(ours.accelerator.get_state_dict(ours.model)), dict(stock.model.state_dict()), tolerance)


def is_sharded(trainer):
    return held_share(trainer.model) <= 0.6


def _train(mesh, folder, lora, changes):
    runs = []
    for ours in (True, False):
        runs.append(make_trainer(llama(lora), arguments(folder, **changes), ours))
        runs[-1].train()
        runs[-1].evaluate()
    assert_alike(*runs, 5e-3 if changes.get("bf16") else 2e-5)
    assert is_sharded(runs[0]) and not runs[0].accelerator.prepare(runs[0].model).plan.eager
    prompt = torch.tensor([sentences(2)[mesh.get_rank()]])
    assert torch.equal(*(run.model.generate(input_ids=prompt, max_new_tokens=2) for run in runs))


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    ("lora", "changes"), [(False, {}), (True, {"gradient_checkpointing": True}), (False, {"bf16": True})], ids=str
)
def test_trainer(launched, tmp_path, lora, changes):
    launched.run(_train, (2,), tmp_path, lora, changes)


def _experts_under_autocast(mesh, folder):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    config = transformers.Qwen3MoeConfig(vocab_size=len(WORDS), pad_token_id=0, **sizes, **experts)
    for policy in (None, MixedPrecisionPolicy(torch.bfloat16, torch.float32)):
        torch.manual_seed(0)
        model, args = transformers.Qwen3MoeForCausalLM(config), arguments(folder, bf16=True, max_steps=1)
        with warned(mesh, "compute in float32", times=int(policy is None)):
            make_trainer(model, args, ours=True, mixed_precision=policy).train()


@pytest.mark.slow
def test_float32_experts_draw_a_warning_whose_remedy_works(launched, tmp_path):
    launched.run(_experts_under_autocast, (2,), tmp_path)


def _resume(mesh, folder, lora):
    saving = {"save_strategy": "steps", "save_steps": 2, "gradient_accumulation_steps": 1}
    saving |= {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True, "max_steps": 4}
    stock = make_trainer(llama(lora), arguments(folder / "stock", **saving), ours=False)
    stock.train()
    make_trainer(llama(lora), arguments(folder / "first", **saving), ours=True).train()
    with contextlib.nullcontext() if lora else torch.device("meta"):
        model = llama(lora)
    resumed = make_trainer(model, arguments(folder / "second", **saving), ours=True)
    resumed.train(str(folder / "first" / "checkpoint-2"))
    assert_alike(resumed, stock)
    resumed.save_model(str(folder / "export"))
    if lora:
        exported = peft.PeftModel.from_pretrained(llama(), folder / "export")
    else:
        exported = transformers.AutoModelForCausalLM.from_pretrained(folder / "export")
    close(dict(exported.state_dict()), dict(stock.model.state_dict()))


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("lora", [False, True])
def test_saving_resuming_and_exporting(launched, tmp_path, lora):
    launched.run(_resume, (2,), tmp_path, lora)


class Recording(transformers.Trainer):
    loaded = ()

    def _load_from_checkpoint(self, *args):
        self.loaded += ("model",)
        super()._load_from_checkpoint(*args)

    def _load_optimizer_and_scheduler(self, *args):
        self.loaded += ("optimizer",)
        super()._load_optimizer_and_scheduler(*args)

    def _load_best_model(self):
        self.loaded += ("best",)
        super()._load_best_model()


def _overrides(mesh, folder):
    def trained(name, resume=None):
        saving = {"save_strategy": "steps", "save_steps": 2, "eval_strategy": "steps", "eval_steps": 2, "max_steps": 4}
        args, kind = arguments(folder / name, load_best_model_at_end=True, **saving), (AutoshardMixin, Recording)
        with mock.patch(f"{__name__}.AutoshardTrainer", type("Sharded", kind, {})):
            trainer = make_trainer(llama(), args, ours=True)
        trainer.train(resume)
        return trainer

    first, resumed = trained("first"), trained("second", str(folder / "first" / "checkpoint-2"))
    assert resumed.loaded == ("model", "optimizer", "best") and is_sharded(resumed)
    close(*(dict(each._parallel().full_state_dict()) for each in (resumed, first)))


@pytest.mark.skipif(torch.__version__ < "2.13", reason="Trainer's own loading asks for cpu:0, which this torch refuses")
def test_a_subclasss_own_loading_still_runs(launched, tmp_path):
    launched.run(_overrides, (2,), tmp_path)


def _qlora(mesh, folder):
    def run(kind, name, resume=None, **extra):
        four_bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_use_double_quant=True)
        base = transformers.LlamaForCausalLM.from_pretrained(folder, device_map="cpu", quantization_config=four_bits)
        torch.manual_seed(0)
        model = peft.get_peft_model(base, peft.LoraConfig("CAUSAL_LM", r=2, init_lora_weights=False))
        args = arguments(folder / name, trl.SFTConfig, save_strategy="steps", save_steps=2, gradient_checkpointing=True)
        trainer = kind(model, args, None, datasets.Dataset.from_dict({"text": texts(40)}), None, tokenizer(), **extra)
        trainer.train(resume)
        return trainer

    llama().save_pretrained(folder)
    torch.distributed.barrier()
    stock, first = run(trl.SFTTrainer, "stock"), run(ShardedSFT, "first", autoshard_options=OPTIONS)
    close(logs(first), logs(stock), 2e-3)  # TRL keeps the adapters of a quantised base in bfloat16
    assert is_sharded(first)
    run(ShardedSFT, "second", str(folder / "first" / "checkpoint-2"), autoshard_options=OPTIONS)
    files = [folder / name / "checkpoint-3" / "adapter_model.safetensors" for name in ("first", "second", "stock")]
    ours, resumed, theirs = map(safetensors.torch.load_file, files)
    close(resumed, ours, 0)
    close(ours, theirs, 5e-3)


def test_qlora_trains_saves_and_resumes_under_trl(launched, tmp_path):
    launched.run(_qlora, (2,), tmp_path)


def _offloading(mesh, folder):
    def make(name, ours=True, **options):
        torch.manual_seed(0)
        model = tiny_llama(pad_token_id=0, hidden_size=64, intermediate_size=256, num_hidden_layers=6)
        return make_trainer(model, arguments(folder / name, save_strategy="steps", save_steps=2), ours, **options)

    stock, options = make("stock", ours=False), {"host_memory_budget": "1GiB", "memory_budget": "2.5MiB"}
    stock.train()
    make("first", **options).train()
    resumed = make("second", **options)
    resumed.train(str(folder / "first" / "checkpoint-2"))
    assert_alike(resumed, stock)
    assert resumed.accelerator.prepare(resumed.model).plan.on_host["optimizer state"]


@pytest.mark.slow
def test_offloaded_state_is_saved_and_resumed(launched, tmp_path):
    launched.run(_offloading, (2,), tmp_path)


def _adafactor(mesh, folder):
    changes = {"optim": "adafactor", "save_strategy": "steps", "save_steps": 2, "gradient_accumulation_steps": 1}
    runs = [make_trainer(llama(), arguments(folder / str(ours), **changes), ours) for ours in (True, False)]
    for run in runs:
        run.train()
    close(*(torch.load(folder / str(ours) / "checkpoint-2" / "optimizer.pt")["state"] for ours in (True, False)))
    resumed = make_trainer(llama(), arguments(folder / "resumed", **changes), ours=True)
    resumed.train(str(folder / "True" / "checkpoint-2"))
    assert_alike(resumed, runs[1])
    assert is_sharded(resumed)


@pytest.mark.slow
def test_adafactor_saves_the_stock_state_and_resumes(launched, tmp_path):
    launched.run(_adafactor, (2,), tmp_path)


def _merge(mesh, folder):
    merged = []
    for ours in (True, False):
        trainer = make_trainer(llama(lora=True), arguments(folder, max_steps=1, gradient_accumulation_steps=1), ours)
        trainer.train()
        assert is_sharded(trainer) == ours
        trainer.model.merge_and_unload().save_pretrained(folder / str(ours))
        trainer.accelerator.wait_for_everyone()
        merged.append(safetensors.torch.load_file(folder / str(ours) / "model.safetensors"))
    close(*merged)


def test_merging_lora_weights_and_saving_after_training(launched, tmp_path):
    launched.run(_merge, (2,), tmp_path)


def _prompt_tuning(mesh, folder):
    prompts = []
    for ours in (True, False):
        model = peft.get_peft_model(llama(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4))
        args = arguments(folder, max_steps=1, gradient_accumulation_steps=1)
        trainer = make_trainer(model, args, ours, constraints={"prompt_encoder.*": (Shard(0),)})
        trainer.train()
        trainer.save_model(str(folder / str(ours)))
        trainer.accelerator.wait_for_everyone()
        prompts.append(safetensors.torch.load_file(folder / str(ours) / "adapter_model.safetensors"))
    close(*prompts)


@pytest.mark.slow
def test_the_rank_that_saves_may_run_a_sharded_module_alone(launched, tmp_path):
    launched.run(_prompt_tuning, (2,), tmp_path)


def _continue(mesh, folder, start, steps):
    """The same four rows in a step, on any number of ranks."""
    changes = {"per_device_train_batch_size": 4 // mesh.size(), "gradient_accumulation_steps": 1, "max_steps": steps}
    args = arguments(folder, save_strategy="steps", save_steps=1, lr_scheduler_type="constant", **changes)
    trainer = make_trainer(llama(), args, ours=start is not None, param_fraction=min(1, 1.2 / mesh.size()))
    trainer.train(start or None)
    return trainer.accelerator.get_state_dict(trainer.model)


@pytest.mark.slow
def test_resuming_on_another_number_of_ranks(launched, tmp_path):
    launched.run(_continue, (2,), tmp_path, False, 1)
    with contextlib.closing(Ranks(1)) as alone:
        alone.run(_continue, (1,), tmp_path, True, 2)
    ours = launched.run(_continue, (2,), tmp_path, True, 3)[0]
    close(dict(ours), dict(launched.run(_continue, (2,), tmp_path / "stock", None, 3)[0]))


def _sft(mesh, folder, lora):
    runs, data = [], datasets.Dataset.from_dict({"text": texts(40)})
    for kind, extra in ((ShardedSFT, {"autoshard_options": OPTIONS}), (trl.SFTTrainer, {})):
        args = arguments(folder, trl.SFTConfig, gradient_checkpointing=lora)
        runs.append(kind(llama(lora), args, None, data, data.take(7), tokenizer(), **extra))
        runs[-1].train()
        runs[-1].evaluate()
    assert_alike(*runs)
    assert is_sharded(runs[0])
    return runs[0]


def _sft_as_one_program(mesh, folder, lora):
    trainer = _sft(mesh, folder, lora)
    assert not trainer.accelerator.prepare(trainer.model).plan.eager


@pytest.mark.slow
@pytest.mark.parametrize("lora", [True, False])
def test_sft(launched, tmp_path, lora):
    launched.run(_sft_as_one_program, (2,), tmp_path, lora)


@contextlib.contextmanager
def as_on_a_gpu():
    """TRL's head then selects the labelled tokens, and loops over their number. Its Triton kernels stay off."""
    with mock.patch("trl.trainer.utils._use_triton", lambda device: True):
        yield


def assert_only_the_head_is_eager(trainer):
    parallel = trainer.accelerator.prepare(trainer.model)
    assert all("trl" in part.source and "layers" not in part.module for part in parallel.plan.eager)
    assert (
        parallel.plan.eager
        and [type(module).__name__ for module in parallel._runner.parts._collective][-1] == "LlamaModel"
    )
    assert "attention" in parallel.graphs()[0].code


def _with_the_gpus_head(mesh, folder, run, lora, backend):
    with as_on_a_gpu(), mock.patch.dict(OPTIONS, backend=backend):
        assert_only_the_head_is_eager(run(mesh, folder, lora))


def _dpo(mesh, folder, lora, **changes):
    runs = []
    data = datasets.Dataset.from_dict({"prompt": texts(24), "chosen": texts(24, 1), "rejected": texts(24, 2)})
    for kind, extra in ((ShardedDPO, {"autoshard_options": OPTIONS}), (trl.DPOTrainer, {})):
        args, reference = arguments(folder, trl.DPOConfig, max_steps=2, **changes), None if lora else llama()
        extra |= {"train_dataset": data, "eval_dataset": data.take(4), "processing_class": tokenizer()}
        runs.append(kind(llama(lora), reference, args, **extra))
        runs[-1].train()
        runs[-1].evaluate()
    assert_alike(*runs)
    assert is_sharded(runs[0])
    if not lora:
        close(*(dict(run.accelerator.get_state_dict(run.ref_model)) for run in runs))
    return runs[0]


def _dpo_on_the_cpu(mesh, folder, lora):
    """Without LoRA, the reference is a model of its own, which follows the policy."""
    _dpo(mesh, folder, lora, sync_ref_model=not lora, ref_model_sync_steps=1)


@pytest.mark.slow
@pytest.mark.parametrize("lora", [True, False])
def test_dpo(launched, tmp_path, lora):
    launched.run(_dpo_on_the_cpu, (2,), tmp_path, lora)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    ("run", "lora", "backend"),
    [(_sft, False, "inductor"), (_dpo, False, "eager"), (_sft, True, "eager"), (_dpo, True, "eager")],
)
def test_on_the_branch_that_a_gpu_takes_only_trls_head_is_eager(launched, tmp_path, run, lora, backend):
    launched.run(_with_the_gpus_head, (2,), tmp_path, run, lora, backend)


def _refusals(mesh, folder):
    wrapped = autoshard.auto_parallelize(llama(), mesh, **OPTIONS)
    with refused("AutoshardTrainer"):
        make_trainer(wrapped, arguments(folder), ours=False).train()
    with refused("Leave auto_parallelize out"):
        make_trainer(wrapped, arguments(folder), ours=True).train()
    with refused("join_batches=True would give wrong gradients"):
        make_trainer(llama(), arguments(folder), ours=True, join_batches=True)
    with refused("their own gradient accumulation"):
        make_trainer(llama(), arguments(folder), ours=True, microbatches=2)
    with pytest.MonkeyPatch.context() as patch, refused("_load_best_model.*Install transformers=="):
        patch.delattr(transformers.Trainer, "_load_best_model")
        make_trainer(llama(), arguments(folder), ours=True)
    with refused("List it first"):
        type("Backwards", (transformers.Trainer, AutoshardMixin), {})


def test_refusals(launched, tmp_path):
    launched.run(_refusals, (2,), tmp_path)
