"""Fine-tune a chat model with Hugging Face's Trainer, with evaluation, samples, resuming and export.

    torchrun --nproc-per-node 2 examples/trainer.py --text my.txt --out runs/mine

The model learns to finish the text's sentences. Run the same command again and it resumes. The only line that is
autoshard's is the name of the trainer's class.
"""

import argparse
import re
from pathlib import Path

import peft
import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    BitsAndBytesConfig,
    DataCollatorForSeq2Seq,
    TrainingArguments,
    set_seed,
)
from transformers.trainer_utils import get_last_checkpoint

from autoshard.integrations.transformers import AutoshardTrainer

HELD_OUT = 4


def parse_arguments(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a folder")
    parser.add_argument("--text", type=Path, default=Path(__file__).with_name("lighthouse.txt"))
    parser.add_argument("--out", type=Path, default=Path("finetuned"), help="gets the checkpoints and export/")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--rows", type=int, default=2, help="for each rank")
    parser.add_argument("--save-every", type=int, default=10)
    method = parser.add_mutually_exclusive_group()
    method.add_argument("--full", action="store_true", help="train all weights, in place of LoRA adapters")
    method.add_argument("--qlora", action="store_true", help="keep the frozen weights in 4 bits, with bitsandbytes")
    parser.add_argument("--backend", choices=["inductor", "eager"], default="inductor")
    parser.add_argument("--param-fraction", type=float, help="the share of the weights that a rank may store")
    return parser.parse_args(argv)


def examples_from(text, tokenizer):
    """For each sentence, a request with its first half, and the second half as the answer that is learned."""
    examples = []
    for words in map(str.split, re.split(r"(?<=[.!?])\s+", text.strip())):
        half = len(words) // 2
        request = [{"role": "user", "content": f"Finish the sentence: {' '.join(words[:half])}"}]
        prompt = tokenizer.apply_chat_template(request, add_generation_prompt=True)["input_ids"]
        answer = tokenizer(" ".join(words[half:]) + tokenizer.eos_token, add_special_tokens=False)["input_ids"]
        examples.append({"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer})
    if len(examples) <= HELD_OUT:
        raise SystemExit(f"The text needs more than the {HELD_OUT} sentences that are held out for evaluation.")
    return examples


def trainer_arguments(args):
    set_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    loading = {"dtype": torch.float32}
    if args.qlora:  # on the host, so that only its shards ever go to a GPU
        four_bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
        loading |= {"quantization_config": four_bits, "device_map": "cpu"}
    model = AutoModelForCausalLM.from_pretrained(args.model, **loading)
    if not args.full:
        model = peft.get_peft_model(model, peft.LoraConfig("CAUSAL_LM", r=8))
    examples = examples_from(args.text.read_text(encoding="utf-8"), tokenizer)
    settings = TrainingArguments(
        output_dir=str(args.out),
        max_steps=args.steps,
        per_device_train_batch_size=args.rows,
        per_device_eval_batch_size=args.rows,
        learning_rate=5e-5 if args.full else 5e-4,
        logging_steps=5,
        eval_strategy="steps",
        eval_steps=args.save_every,
        save_steps=args.save_every,
        save_total_limit=1,
        use_cpu=not torch.cuda.is_available(),
        disable_tqdm=True,
    )
    return {
        "model": model,
        "args": settings,
        "data_collator": DataCollatorForSeq2Seq(tokenizer),
        "train_dataset": examples[HELD_OUT:],
        "eval_dataset": examples[:HELD_OUT],
        "processing_class": tokenizer,
    }


def make_trainer(args):
    options = {"backend": args.backend, "param_fraction": args.param_fraction}
    return AutoshardTrainer(**trainer_arguments(args), autoshard_options=options)


def show_sample(trainer):
    """Every rank generates, each from a prompt of its own."""
    example = trainer.eval_dataset[trainer.args.process_index % HELD_OUT]
    prompt = torch.tensor([example["input_ids"][: example["labels"].count(-100)]], device=trainer.args.device)
    tokens = trainer.model.eval().generate(input_ids=prompt, max_new_tokens=16, use_cache=True)
    answer = trainer.processing_class.decode(tokens[0, prompt.shape[1] :], skip_special_tokens=True)
    print(f"Rank {trainer.args.process_index} answers: {answer!r}", flush=True)


def main():
    args = parse_arguments()
    args.out.mkdir(parents=True, exist_ok=True)
    trainer = make_trainer(args)
    trainer.train(get_last_checkpoint(args.out))
    show_sample(trainer)
    trainer.save_model(str(args.out / "export"))
    trainer.accelerator.end_training()


if __name__ == "__main__":
    main()
