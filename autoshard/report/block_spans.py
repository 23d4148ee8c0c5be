"""When each numbered block of a model, such as `layers.17`, runs in the predicted step."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from autoshard.plan.record import PlanRecord
from autoshard.report.names import pattern
from autoshard.report.step import microbatch_window


@dataclass
class BlockSpan:
    """Says when one block runs in one pass. In backward, that includes its recomputation."""

    module: str
    phase: str
    start: float
    end: float


def block_spans(plan: PlanRecord) -> list[BlockSpan]:
    """In order of time, and without overlap.

    A block's weights are cast and copied while earlier blocks run, so only products, convolutions and attentions
    say whose turn it is. A block's other ops count if they come between those of the blocks before and after it.
    """
    repeated = {pattern(name) for run in plan.blocks for name in _numbered(run.module)[-1:]}
    block_of = {module: _block_of(module, repeated) for module in {span.module for span in plan.spans}}
    turns: list[BlockSpan] = []
    waiting: dict[tuple[str, str], float] = {}  # when each block began, if that is since the last turn's end
    first, last = microbatch_window(plan)
    for span in plan.spans:
        if not first <= span.start < last:
            continue
        block, end = block_of[span.module], span.start + span.time
        if turns and (turns[-1].module, turns[-1].phase) == (block, span.phase):
            if block or span.kind != "pointwise":
                turns[-1].end = end
                waiting.clear()
        elif span.kind == "pointwise":
            waiting.setdefault((block, span.phase), span.start)
        else:
            turns.append(BlockSpan(block, span.phase, waiting.get((block, span.phase), span.start), end))
            waiting.clear()
    return [turn for turn in turns if turn.module]


def _numbered(module: str) -> list[str]:
    """The modules on the way to this one whose names end in a number, the outermost first."""
    parts = module.split(".")
    return [".".join(parts[: index + 1]) for index, part in enumerate(parts) if part.isdecimal()]


def _block_of(module: str, repeated: Collection[str]) -> str:
    """The block that the planner found to repeat, or else the outermost numbered module. Empty outside of any."""
    around = _numbered(module)
    for name in around:
        if pattern(name) in repeated:
            return name
    return around[0] if around else ""
