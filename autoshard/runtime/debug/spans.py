"""Opens a profiler span around each block, and the spans that the model's own `record_function` calls had.

The compiled code has no spans in it, and so costs the same whether or not they are wanted. While the profiler is on, a
line tracer opens and closes those that begin inside a piece.
"""

from __future__ import annotations

import contextlib
import re
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch

from autoshard._torch.generated_code import is_generated
from autoshard.graph.ir import Node, Origin, ProfilerSpan
from autoshard.runtime.debug.source import PieceSource, common_start, full_name

Spans = tuple[str, ...]  # the outermost first
_NUMBERED = re.compile(r"(.*?\.)??\d+(?=\.|$)")


class SpanStack:
    """Holds the spans that are open during one run of a graph."""

    def __init__(self, phase: str) -> None:
        self._phase = phase
        self._open: list[tuple[str, Any]] = []

    def move_to(self, spans: Spans) -> None:
        kept = len(common_start([tuple(name for name, _ in self._open), spans]))
        while len(self._open) > kept:
            self._open.pop()[1].__exit__(None, None, None)
        self._open += [(name, torch.profiler.record_function(name).__enter__()) for name in spans[kept:]]

    def _spans_of(self, source: PieceSource, ops: list[Node]) -> list[Spans]:
        """Leave out views and the moves of weights and gradients, which the passes reorder across blocks."""
        own = [op for op in ops if not op.is_view and (op.note.flops or not op.note.stream)]
        return list(dict.fromkeys(map(self._names, dict.fromkeys(map(source.origin, own)))))

    def _names(self, origin: Origin) -> Spans:
        """As in eager mode, the user's spans end with the forward pass.

        A submodule that eager code calls counts as a block, and so does the outermost numbered module around an op.
        """
        spans = origin.spans
        if full_name(""):
            spans = ProfilerSpan("", is_block=True), *spans
        elif not any(span.is_block for span in spans) and (numbered := _NUMBERED.match(origin.module)):
            spans = *spans, ProfilerSpan(numbered[0], is_block=True)
        shown = [span for span in spans if span.is_block or self._phase == "forward"]
        return tuple(f"{full_name(name)} {self._phase}" if is_block else name for name, is_block in shown)

    @contextlib.contextmanager
    def around(self, source: PieceSource) -> Iterator[None]:
        wanted = self._spans_of(source, source.graph.nodes)

        def on_line(frame: FrameType, event: str, argument: Any) -> Any:
            if event == "line" and (ops := source.ops_at(frame, frame.f_lineno)) != latest:
                latest[:] = ops
                # A fused kernel counts for the span of its last op. Its other spans open and close at once, so
                # that each appears in the trace.
                here = self._spans_of(source, ops)
                for spans in [item for item in here[:-1] if item not in shown] + here[-1:]:
                    self.move_to(spans)
                    shown.add(spans)
            elif event == "return":  # Inductor has a span of its own around this function
                self.move_to(outer)
            return on_line

        outer, latest, shown = common_start(wanted), list[Node](), set[Spans]()
        if wanted:
            self.move_to(outer)
        with _tracing_lines(on_line) if len(wanted) > 1 else contextlib.nullcontext():
            yield


@contextlib.contextmanager
def _tracing_lines(on_line: Any) -> Iterator[None]:
    """Call `on_line` in the outermost generated function. Those inside it belong to ops that run graphs themselves."""

    def on_call(frame: FrameType, event: str, argument: Any) -> Any:
        if not is_generated(frame):
            return None
        files.append(frame.f_code.co_filename)
        return on_line if frame.f_code.co_filename == files[0] else None

    files, before = list[str](), sys.gettrace()
    sys.settrace(on_call)
    try:
        yield
    finally:
        sys.settrace(before)
