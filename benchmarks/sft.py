"""SmolLM2-135M-Instruct under TRL's SFTTrainer with its defaults, sharded and compiled, beside the stock run.

    torchrun --standalone --nproc-per-node 2 benchmarks/sft.py [--steps 12] [--float32] [--gpu-head]

It prints each run's step time, and how far the two differ in their losses, gradient norms and weights. On CPUs,
--gpu-head has TRL take the branch that it takes on a GPU, without its Triton kernels. With --config, the weights are
random and the rows are random tokens, so that nothing is downloaded.
"""

import argparse
import contextlib
import itertools
import statistics
import tempfile
from pathlib import Path
from unittest import mock

import datasets
import tokenizers
import torch
import torch.distributed as dist
import transformers
import trl
from measuring import now, say

from autoshard.integrations.transformers import AutoshardMixin

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
SIZES = {"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
SIZES |= {"num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True, "pad_token_id": 2}


class ShardedSFT(AutoshardMixin, trl.SFTTrainer):
    pass


class Clock(transformers.TrainerCallback):
    def __init__(self):
        self.times = [now()]

    def on_step_end(self, *args, **kwargs):
        self.times.append(now())


def job(args):
    """The model, its tokenizer and rows of different lengths."""
    transformers.set_seed(0)
    if args.config:
        words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<unk>": 0, "</s>": 1, "<pad>": 2}, "<unk>"))
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="</s>")
        lengths = torch.randint(args.config // 4, args.config + 1, (256,)).tolist()
        rows = {"input_ids": [torch.randint(3, SIZES["vocab_size"], (length,)).tolist() for length in lengths]}
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES)), tokenizer, rows
    text = (Path(__file__).parent.parent / "examples" / "lighthouse.txt").read_text()
    rows = {"text": [sentence + "." for sentence in " ".join(text.split()).split(". ")] * 8}
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    return model, transformers.AutoTokenizer.from_pretrained(NAME), rows


def train(name, kind, args, folder, **options):
    model, tokenizer, rows = job(args)
    start = torch.cat([tensor.flatten() for tensor in model.state_dict().values()])
    config = trl.SFTConfig(
        folder, max_steps=args.steps, per_device_train_batch_size=args.rows, use_cpu=not torch.cuda.is_available(),
        logging_steps=1, save_strategy="no", report_to=[], disable_tqdm=True, **{"bf16": False} if args.float32 else {},
    )  # fmt: skip
    data = datasets.Dataset.from_dict(rows)
    trainer = kind(model, config, train_dataset=data, processing_class=tokenizer, **options)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.add_callback(clock := Clock())
    trainer.train()
    steps = [end - began for began, end in itertools.pairwise(clock.times)]
    steady = statistics.median(steps[len(steps) // 2 :])
    say(f"{name:10} first step {steps[0]:6.1f} s, all {sum(steps):6.1f} s, steady step {steady:7.3f} s")
    state = trainer.accelerator.get_state_dict(trainer.model)
    change = torch.cat([tensor.cpu().flatten() for tensor in state.values()]) - start if state else None
    logged = [[float(row[key]) for key in ("loss", "grad_norm")] for row in trainer.state.log_history if "loss" in row]
    return trainer, steady, torch.tensor(logged), change


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--rows", type=int, default=8, help="on each rank; the default is TRL's")
    parser.add_argument("--float32", action="store_true", help="in place of TRL's bfloat16 autocast")
    parser.add_argument("--gpu-head", action="store_true")
    parser.add_argument("--config", type=int, metavar="LENGTH", help="random weights, and rows up to this long")
    args = parser.parse_args()
    datasets.disable_progress_bars()
    head = mock.patch("trl.trainer.utils._use_triton", lambda device: True) if args.gpu_head else None
    with tempfile.TemporaryDirectory() as folder, head or contextlib.nullcontext():
        _, stock_step, stock_logs, stock_change = train("stock", trl.SFTTrainer, args, folder)
        ranks = dist.get_world_size() if dist.is_initialized() else 1
        options = {"param_fraction": min(1, 1.1 / ranks)}
        ours, step, logs, change = train("autoshard", ShardedSFT, args, folder, autoshard_options=options)
    plan = ours.accelerator.prepare(ours.model).plan
    say(f"eager parts: {[part.module or 'the head' for part in plan.eager] or 'none'}; blocks: {plan.blocks}")
    say(f"autoshard's steady step is {stock_step / step:.2f}x as fast as the stock run's under DDP")
    loss, norm = ((logs - stock_logs).abs() / stock_logs).amax(0).tolist()
    say(f"largest relative difference: {loss:.1e} in the loss, {norm:.1e} in the gradient's norm")
    if change is not None:
        say(f"the weights' changes differ by {(change - stock_change).norm() / stock_change.norm():.1e} of their norm")


if __name__ == "__main__":
    main()
