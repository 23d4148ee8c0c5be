"""One self-contained HTML page. Names reach it only as escaped text, or as JSON that the script treats as text."""

from __future__ import annotations

import html
import json
import math
import string
from collections.abc import Mapping
from importlib import resources

from autoshard.errors import show_bytes
from autoshard.plan.record import PlanRecord
from autoshard.report import summary
from autoshard.report.page_data import page_data
from autoshard.report.parameter_table import parameter_table
from autoshard.report.sheet import CodeBlock, Section, Table
from autoshard.report.stage_table import stage_table
from autoshard.report.step import is_cut, show_bubble, show_extent, show_microbatches, show_throughput
from autoshard.report.strategy import strategy
from autoshard.report.words import printable, show_mesh, show_rank, show_time

# They share one scope, and each may use those before it.
_SCRIPTS = (
    "common.js", "zoom.js", "schedule.js", "chart.js", "timeline.js", "modules.js", "search.js", "tensor.js",
    "panel.js", "tree.js",
)  # fmt: skip
_PARAMETER_ROWS = 200


def _asset(name: str) -> str:
    return (resources.files("autoshard.report") / "assets" / name).read_text(encoding="utf-8")


def _text(text: str) -> str:
    return html.escape(printable(text))


def page(plan: PlanRecord) -> str:
    data = json.dumps(page_data(plan), separators=(",", ":"))
    times = {kind: time for kind, time in plan.times.items() if time}
    memory = {kind: size for kind, size in sorted(plan.memory.items(), key=lambda pair: -pair[1]) if size}
    texts = {
        "title": summary.title(plan),
        "model": plan.model,
        "setting": f"{math.prod(plan.mesh_shape)} x {plan.hardware}, mesh {show_mesh(plan)}",
        "inputs": summary.inputs(plan),
        "strategy": "; ".join(strategy(plan)),
        "solver": summary.solver_status(plan),
        "step": show_time(plan.step_time),
        "utilisation": f"{plan.utilization:.1%}",
        "peak": show_bytes(plan.peak_memory),
        "budget": summary.budget(plan),
        "whole": "Show all" if is_cut(plan) else "Show the whole step",
    }
    if is_cut(plan):
        texts["inputs"] += f"; {show_microbatches(plan)}"
    if plan.stages:
        texts["budget"] = f"on the fullest rank, {texts['budget']}"
    wrapping = "wrapping" if plan.microbatches > 1 else ""  # the parameters then have one more column
    return string.Template(_asset("page.html")).substitute(
        {key: _text(text) for key, text in texts.items()},
        times=_bar(times, plan.step_time, {kind: show_time(time) for kind, time in times.items()}),
        memory=_bar(
            memory, max(plan.memory_budget, plan.peak_memory), {kind: show_bytes(size) for kind, size in memory.items()}
        ),
        verdict="".join(_paragraph(text, "quiet") for text in _verdict(plan)),
        throughput=_paragraph(show_throughput(plan), "rate"),
        schedule=_schedule(plan),
        stages=_section(stage_table(plan), "long"),
        extent=_paragraph(_extent(plan), "extent"),
        units=_paragraph(_units(plan), "quiet"),
        usage=_section(summary.usage(plan)),
        baselines=_baselines(plan),
        collectives=_section(summary.collective_table(plan)),
        parameters=_section(parameter_table(plan, list(plan.parameters), _PARAMETER_ROWS), wrapping),
        fallbacks=_section(summary.eager_table(plan)) + _section(summary.fallback_table(plan)),
        masks=_section(summary.mask_table(plan)),
        style=_asset("page.css"),
        data=data.replace("<", "\\u003c").replace(">", "\\u003e").replace("&", "\\u0026"),
        script="\n".join(map(_asset, _SCRIPTS)),
    )


def frame(plan: PlanRecord) -> str:
    """The page for a notebook, in a frame so that neither side's styles and scripts reach the other."""
    style = "width:100%;height:860px;border:0"
    return f'<iframe title="Plan" sandbox="allow-scripts" style="{style}" srcdoc="{html.escape(page(plan))}"></iframe>'


def _bar(parts: Mapping[str, float], whole: float, labels: Mapping[str, str]) -> str:
    bar, legend = [], []
    for kind, size in parts.items():
        marked = f'data-kind="{_text(kind)}"'
        if kind != "hidden communication":  # it runs beside compute, and adds nothing to the step
            bar.append(f'<i {marked} style="width:{size / whole:.3%}"></i>')
        legend.append(f"<li><i {marked}></i>{_text(kind)} <b>{labels[kind]}</b></li>")
    return f'<div class="bar">{"".join(bar)}</div><ul class="legend">{"".join(legend)}</ul>'


def _verdict(plan: PlanRecord) -> list[str]:
    """Whether the plan fits, what causes its peak, and what else the summary says of its memory."""
    spare = plan.memory_budget - plan.peak_memory
    text = f"It fits, with {show_bytes(spare)} to spare." if spare >= 0 else f"It lacks {show_bytes(-spare)} to fit."
    if plan.spans and plan.peak_memory:
        span = plan.peak_span or max(plan.spans, key=lambda span: span.memory)
        kind = max(plan.memory, key=plan.memory.__getitem__)
        where = "the optimizer's step" if span.phase == "optimizer" else f"{span.phase} of {span.module or plan.model}"
        place = max(plan.stages, key=lambda stage: stage.peak_memory).rank if plan.peak_span else plan.shown_rank
        rank = f" on {plan.pipeline_axis}={place}" if plan.stages else ""
        text += f" The largest share is the {kind}, and memory{rank} peaks in {where}."
    notes = [*summary.logits_note(plan), *summary.offloading_note(plan)]
    return [text, *(f"{note.label} {note.text}.".lstrip() for note in notes)]


def _baselines(plan: PlanRecord) -> str:
    """Each baseline's step time and memory as bars, beside the plan's own."""
    if not plan.baselines:
        return ""
    entries = summary.comparison(plan)
    slowest = max(item.step_time for item in entries.values()) or 1
    largest = max(item.peak_memory for item in entries.values()) or 1
    rows = []
    for name, item in entries.items():
        time, change, memory = summary.baseline_cells(plan, item)
        style = "" if item.fits else "unfit"
        if name not in plan.baselines:
            style, change = "chosen", ""
        remark = "" if item.fits else f"does not fit: {summary.why_unfit(plan, item)}"
        rows.append(
            f'<tr class="{style}"><td>{_text(name)}</td>'
            f'<td>{time} <span>{change}</span><i style="width:{item.step_time / slowest:.1%}"></i></td>'
            f'<td>{memory} <span>{_text(remark)}</span><i style="width:{item.peak_memory / largest:.1%}"></i></td></tr>'
        )
    header = "<tr><th></th><th>predicted step</th><th>peak memory</th></tr>"
    return f'<section><h2>Baselines</h2><table id="baselines">{header}{"".join(rows)}</table></section>'


def _schedule(plan: PlanRecord) -> str:
    if not plan.stages:
        return ""
    about = f"{plan.schedule}, {show_microbatches(plan)}; {show_bubble(plan)}"
    return string.Template(_asset("schedule.html")).substitute(about=_text(about))


def _extent(plan: PlanRecord) -> str:
    """What the timeline shows, unless that is the whole step."""
    if not is_cut(plan):
        return ""
    text = f"This shows {show_extent(plan)}, with what runs once a step before and after it."
    if plan.stages:
        text += " Waits for other ranks are left out, and memory includes the other microbatches in flight."
    return text


def _units(plan: PlanRecord) -> str:
    """What the tree's figures are of."""
    sentences = []
    if plan.microbatches > 1:
        sentences.append("Compute is for one microbatch, and collectives are for the whole step.")
    if plan.stages:
        sentences.append(f"Only what runs on {show_rank(plan)} has times.")
        sentences.append("A module's bytes are those of the rank that holds most of it.")
    return " ".join(sentences)


def _paragraph(text: str, style: str) -> str:
    return f'<p class="{style}">{_text(text)}</p>' if text else ""


def _section(section: Section, style: str = "") -> str:
    if isinstance(section, CodeBlock):
        code = "\n".join(map(_text, section.lines))
        return f"<section><h2>{_text(section.title)}</h2><pre>{code}</pre></section>"
    if not isinstance(section, Table):
        return "".join(f"<section><h2>{_text(label)}</h2><p>{_text(text)}</p></section>" for label, text in section)
    sides = [' class="number"' if side == ">" else "" for side in section.align]
    rows = [
        "".join(f"<{tag}{side}>{_text(cell)}</{tag}>" for cell, side in zip(row, sides, strict=True))
        for tag, row in (("th", ["", *section.header[1:]]), *(("td", row) for row in section.rows))
    ]
    table = f"<table><tr>{'</tr><tr>'.join(rows)}</tr></table>"
    body = f'<div class="scroll {style}">{table}</div>{_paragraph(section.footer, "quiet")}'
    return f"<section><h2>{_text(section.header[0])}</h2>{body}</section>"
