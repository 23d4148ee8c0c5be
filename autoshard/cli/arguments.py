"""The command line's grammar, and the checks that need no torch."""

from __future__ import annotations

import argparse
import contextlib
import math
import os
import re
from collections.abc import Sequence
from typing import NoReturn

from autoshard.errors import AutoshardError
from autoshard.units import parse_bytes

DTYPES = ("float32", "bfloat16", "float16")
DOCTOR_PARTS = ("attention", "training", "speed")
_HARDWARE = "cpu, a100, a100-40gb, h100, h200, b200, l40s, rtx4090, rtx-pro-6000 or a TOML file"
_FACTORY_HELP = "the module:factory that the plan was made from"


class _Parser(argparse.ArgumentParser):
    """Refuses bad arguments in one line."""

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"autoshard: error: {' '.join(message.split())} (see `{self.prog} --help`)\n")


def _count(text: str) -> int:
    if not text.strip().isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def _microbatches(text: str) -> int | str:
    return text if text == "auto" else _count(text)


def _mesh(text: str) -> list[int]:
    sizes = re.split(r"[xX×,]", text)
    if len(sizes) > 4 or not all(size.strip().isdecimal() and int(size) for size in sizes):
        raise argparse.ArgumentTypeError(f"{text!r} is not a mesh of 1 to 4 positive sizes, such as 64, 8x8 or 4x2x8")
    return [int(size) for size in sizes]


def _size(text: str) -> str:
    try:
        parse_bytes("the size", text)
    except AutoshardError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return text


def _share(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a share above 0, such as 0.5")


def _value(text: str) -> bool | float | str:
    """What is neither a flag nor a number, such as 40GiB, is left for the field to check."""
    if text in ("true", "false"):
        return text == "true"
    try:
        return float(text)
    except ValueError:
        return text


def _output(path: str) -> str:
    """Checked now, so that no work is lost to a misspelt folder."""
    full = os.path.expanduser(path)
    if not path or os.path.isdir(full):
        raise argparse.ArgumentTypeError(f"{path!r} is a folder; name a file in it")
    if not os.path.isdir(folder := os.path.dirname(full) or "."):
        raise argparse.ArgumentTypeError(f"the folder {folder!r} does not exist")
    return full


def _add_outputs(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--html", type=_output, metavar="FILE", help="write the report as a page")
    parser.add_argument("--perfetto", type=_output, metavar="FILE", help="write the predicted timeline for Perfetto")
    parser.add_argument("--json", action="store_true", help="print JSON in place of the report")


def _add_memory(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--memory", type=_size, metavar="SIZE", help="the budget per rank, such as 70GiB (default: 90%% of the device)")
    add(
        "--offload", action=argparse.BooleanOptionalAction, help="wherever it pays, or never (default: if nothing fits)"
    )
    add("--host-memory", type=_size, metavar="SIZE", help="the most that a rank offloads to host memory")


def _add_run(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--param-fraction", type=_share, metavar="SHARE", help="the most of the parameters that one rank may store")
    add("--backend", choices=("inductor", "eager"), help="what compiles the graphs (default: inductor)")
    _add_memory(parser)
    add("script", nargs=argparse.REMAINDER, metavar="SCRIPT ARGS...", help="a Python file and its own arguments")


def _add_plan(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a Hugging Face name, a config file or folder, or module:factory")
    where = parser.add_mutually_exclusive_group(required=True)
    where.add_argument("--mesh", type=_mesh, metavar="SHAPE", help="such as 64, 8x8 (dp, tp) or 4x2x8 (dp, cp, tp)")
    where.add_argument("--devices", type=_count, metavar="N", help="rank the mesh shapes, and report on the best")
    add("--hardware", default="h100", metavar="NAME", help=f"{_HARDWARE} (default: h100)")
    add("--node-size", type=_count, metavar="N", help="devices per node (default: the hardware's)")
    add("--batch", type=_count, metavar="ROWS", help="rows per rank (default: 1)")
    add("--global-batch", type=_count, metavar="ROWS", help="with --devices: also rank pipelines and microbatches")
    add("--microbatches", type=_microbatches, metavar="N", help="a number or auto (default: auto with --global-batch)")
    add("--pipeline", action="store_true", help="the first axis of --mesh holds the stages of a pipeline")
    add("--seq", type=_count, metavar="TOKENS", help="tokens per row (default: the model's limit, up to 2048)")
    add("--batch-axes", metavar="AXES", help="the axes along which rows differ, such as dp (default: all)")
    add("--dtype", choices=DTYPES, help="of the parameters (default: the config's)")
    add("--mixed-precision", choices=DTYPES[1:], help="compute in this dtype, and reduce gradients in float32")
    add("--optimizer", type=_value, default="adamw", metavar="NAME", help="a name, or its copies of each parameter")
    add("--lora", type=_count, metavar="RANK", help="freeze the model, and add adapters to its linear layers")
    add("--lora-targets", metavar="A,B", help="the layers that get adapters (default: all but the head)")
    add("--quantize", choices=("nf4", "int8"), help="quantise the frozen linear layers")
    add("--float8", action="store_true", help="run the blocks' products in float8, as torchao converts them")
    _add_memory(parser)
    add("--no-join-batches", action="store_true", help="the plan that the adapters for Trainer and others run")
    add("--attention-mask", action="store_true", help="plan for calls that pass an attention_mask")
    add("--loss-only", action="store_true", help="return only the loss, so that no whole logits exist")
    add("--save", type=_output, metavar="FILE", help="write the plan, for Plan.load and the other commands")
    _add_outputs(parser)


def _add_price(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("plan", metavar="PLAN")
    add("--hardware", required=True, metavar="NAME", help=_HARDWARE)
    add("--node-size", type=_count, metavar="N", help="devices per node (default: the hardware's)")
    add("--model", metavar="FACTORY", help=_FACTORY_HELP)
    _add_outputs(parser)


def _add_sweep(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("plan", metavar="PLAN")
    add("field", metavar="FIELD", help="memory_budget, or a cost-model field such as inter_node.bandwidth")
    add("values", nargs="+", type=_value, metavar="VALUE", help="such as 40GiB 60GiB, or 25e9 50e9")
    add("--model", metavar="FACTORY", help=_FACTORY_HELP)


def _add_doctor(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--only", nargs="+", choices=DOCTOR_PARTS, default=DOCTOR_PARTS, help="the parts to run (default: all)")
    add("--ranks", type=_count, metavar="N", help="how many to start (default: one for each GPU, and at least 2)")
    add("--cpu", action="store_true", help="leave the GPUs alone")
    add("--timeout", type=_count, default=300, metavar="SECONDS", help="the limit for each check (default: 300)")


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = _Parser(prog="autoshard", description="Plan how to shard a PyTorch model, and report on plans.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        made = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        made.add_argument("--traceback", action="store_true", help="show where an error came from")
        return made

    _add_plan(command("plan", "plan a training step, with no GPU and no weights"))
    show = command("show", "report on a saved plan")
    show.add_argument("plan", metavar="PLAN")
    _add_outputs(show)
    explain = command("explain", "say why a parameter or a module lies as it does, and price the alternatives")
    explain.add_argument("plan", metavar="PLAN")
    explain.add_argument("name", metavar="NAME", help="a parameter, a module or a glob")
    explain.add_argument("--model", metavar="FACTORY", help=_FACTORY_HELP)
    explain.add_argument("--quick", action="store_true", help="leave out the alternatives, which need a new trace")
    _add_price(command("price", "price a saved plan on other hardware, without solving again"))
    _add_sweep(command("sweep", "solve again for several memory budgets, or values of a cost-model field"))
    diff = command("diff", "show what changes from one saved plan to another")
    diff.add_argument("first", metavar="A")
    diff.add_argument("second", metavar="B")
    calibrate = command("calibrate", "measure this hardware under torchrun, and write a cost model for --hardware")
    calibrate.add_argument(
        "output", type=_output, nargs="?", default="hardware.toml", metavar="FILE", help="default: hardware.toml"
    )
    calibrate.add_argument("--mesh", type=_mesh, metavar="SHAPE", help="default: nodes x ranks per node")
    _add_doctor(command("doctor", "check that autoshard is right and fast on this machine, or on torchrun's ranks"))
    run = command("run", "run an unchanged Trainer, TRL, Accelerate or Lightning script, under torchrun")
    _add_run(run)
    arguments = parser.parse_args(argv)
    if arguments.command == "run":
        script = arguments.script = arguments.script[arguments.script[:1] == ["--"] :]
        if not script or not os.path.isfile(script[0]):
            run.error(f"there is no file {script[0]!r}" if script else "name the script to run")
    return arguments
