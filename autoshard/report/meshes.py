"""The result of `search_meshes`, and its table."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from autoshard.errors import AutoshardError, MemoryBudgetError, show_bytes
from autoshard.graph.sizes import Shape
from autoshard.report.plan import Plan
from autoshard.report.sheet import CodeBlock, Report, Table, TextReport
from autoshard.report.step import show_rate, tokens_per_second
from autoshard.report.strategy import strategy
from autoshard.report.usage_lines import lines_to_paste
from autoshard.report.words import clip, show_change, show_shape, show_time


class Candidate(NamedTuple):
    """A candidate is one mesh shape, with its plan or the error that says why it has none."""

    mesh_shape: Shape
    axis_names: tuple[str, ...]
    rows: int  # per rank
    batch_axes: tuple[str, ...]
    plan: Plan | None = None
    refusal: AutoshardError | None = None


@dataclass(frozen=True, repr=False)
class MeshRanking(Report):
    """A mesh ranking is the result of `search_meshes`. Print it for a table."""

    global_batch: int
    candidates: list[Candidate]  # the fastest first, and those without a plan last

    @property
    def best(self) -> Plan:
        """The fastest plan. If no shape has one, this raises the refusal of the shape that came closest."""
        first = self.candidates[0]
        if first.plan is None:
            raise first.refusal  # type: ignore[misc]
        return first.plan

    def __rich__(self) -> TextReport:
        rows = []
        for shape, names, count, batch_axes, plan, refusal in self.candidates:
            if plan is not None:
                change = "" if plan is self.best else show_change(plan.step_time, self.best.step_time)
                times = [show_time(plan.step_time), change, show_rate(tokens_per_second(plan)) if plan.tokens else ""]
                peak, text = show_bytes(plan.peak_memory), "; ".join(strategy(plan))
            elif isinstance(refusal, MemoryBudgetError):
                times, peak, text = (
                    [""] * 3,
                    show_bytes(refusal.smallest),
                    f"does not fit in {show_bytes(refusal.budget)}",
                )
            else:
                times, peak, text = [""] * 3, "", str(refusal)
            mesh = f"{show_shape(shape)} ({', '.join(names)})"
            rows.append([mesh, str(count), "+".join(batch_axes), *times, peak, clip(text, 120)])
        header = ["Mesh", "rows per rank", "batch axes", "predicted step", "change", "tokens/s/device", "peak memory"]
        table = Table([*header, "strategy"], "<><>>>><", rows)
        lines = [CodeBlock("To apply the best", lines_to_paste(self.best))] if self.candidates[0].plan else []
        return TextReport(f"Mesh shapes at a global batch of {self.global_batch}", [table, *lines])
