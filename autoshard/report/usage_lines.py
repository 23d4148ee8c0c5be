"""The lines of Python that apply a plan."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence

from autoshard.plan.record import PlanRecord
from autoshard.report.step import device_type, is_cut
from autoshard.report.words import plural, printable

_MOST_KEYWORDS = 4
_KEYWORD = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
_CONSTANT = re.compile(r"True|False|None|-?\d+(\.\d+)?")


def lines_to_paste(plan: PlanRecord) -> list[str]:
    """They parallelize `model` and run one step's forward and backward. Comments do the same under Trainer."""
    mesh = f"{_quoted(device_type(plan))}, {tuple(plan.mesh_shape)}, mesh_dim_names={_names(plan.axis_names)}"
    settings = ", ".join(printable(f"{name}={value}") for name, value in plan.settings.items())
    return [
        "import autoshard, torch, torch.distributed.fsdp",
        f"mesh = torch.distributed.init_device_mesh({mesh})",
        f"options = dict({settings})",
        f"model = autoshard.auto_parallelize(model, mesh, {', '.join(_options(plan))}, **options)",
        *_step(plan),
        *_under_trainer(plan),
    ]


def _under_trainer(plan: PlanRecord) -> list[str]:
    """Trainer gives each rank other rows, and calls the model and backward itself."""
    shared = [name for name, size in zip(plan.axis_names, plan.mesh_shape, strict=True) if size > 1]
    if is_cut(plan) or not set(shared) <= set(plan.batch_axes):
        return ["# Trainer cannot run this plan, since it has microbatches, stages, or ranks that share their rows."]
    return [
        "# Or from autoshard.integrations.transformers import AutoshardTrainer, and in place of the loop:",
        "# AutoshardTrainer(model, args, train_dataset=data, autoshard_options=dict(options, mesh=mesh)).train()",
    ]


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _names(names: Sequence[str]) -> str:
    if len(names) == 1:
        return f"({_quoted(names[0])},)"
    return f"({', '.join(map(_quoted, names))})"


def _options(plan: PlanRecord) -> list[str]:
    options = [f"batch_axes={_names(plan.batch_axes)}"]
    if plan.pipeline_axis:
        options.append(f"pipeline_axis={_quoted(plan.pipeline_axis)}")
    if is_cut(plan):
        options.append(f"microbatches={plan.microbatches}")
    if not plan.join_batches:
        options.append("join_batches=False")
    return options


def _step(plan: PlanRecord) -> list[str]:
    call = f"({_arguments(plan)})  # {printable(_rows(plan))}"
    if not plan.training:
        return ["with torch.no_grad():", f"    output = model{call}"]
    if is_cut(plan):
        return [f"loss = model.forward_backward{call}"]
    return [f"output = model{call}", "loss_of(output).backward()  # your loss, such as output.loss"]


def _arguments(plan: PlanRecord) -> str:
    """Keywords keep their names and their constants."""
    keywords = [match for match in map(_KEYWORD.fullmatch, plan.inputs) if match]
    positional = len(plan.inputs) - len(keywords)
    arguments = []
    if positional:
        arguments.append("inputs" if positional == 1 else "*inputs")
    if len(keywords) > _MOST_KEYWORDS:
        return ", ".join([*arguments, "**batch"])
    for name, value in (match.groups() for match in keywords):
        arguments.append(f"{name}={value if _CONSTANT.fullmatch(value) else name}")
    return ", ".join(arguments)


def _rows(plan: PlanRecord) -> str:
    rows = plan.rows
    text = f"{plural(rows, 'row')} per rank" if rows else "inputs"
    axes = [name for name, size in zip(plan.axis_names, plan.mesh_shape, strict=True) if size > 1]
    different = [name for name in axes if name in plan.batch_axes]
    same = [name for name in axes if name not in plan.batch_axes]
    if not different:
        return f"{text}, the same on all ranks"
    text += f", different along {' and '.join(different)}"
    if same:
        text += f", the same along {' and '.join(same)}"
    return text
