"""The page as a file. `test_report_browser.py` tries it in Chromium."""

import dataclasses
import html
import re

from autoshard.plan.record import Blocks, Span
from autoshard.report.page_data import block_spans
from tests.report_cases import markup_plan, stack_plan


def turns(ops, blocks=()):
    """Each op is a module and a kind, and takes a second of forward."""
    spans = [Span("forward", kind, module, False, start, 1, 0) for start, (module, kind) in enumerate(ops)]
    plan = dataclasses.replace(stack_plan(), spans=spans, blocks=[Blocks(name, 2, 0, 0) for name in blocks])
    return [(turn.module, turn.start, turn.end) for turn in block_spans(plan)]


def test_a_block_is_not_cut_by_the_next_ones_prefetch():
    ops = [
        ("embed", "pointwise"),
        ("h.0.norm", "pointwise"),
        ("h.0.up", "matmul"),
        ("h.1.up", "pointwise"),
        ("h.0.down", "matmul"),
        ("h.0", "pointwise"),
        ("h.1.norm", "pointwise"),
        ("h.1.up", "matmul"),
        ("head", "matmul"),
    ]
    assert turns(ops) == [("h.0", 1, 6), ("h.1", 6, 8)]


def test_nested_blocks_are_marked_at_the_level_that_repeats():
    ops = [("stages.0.blocks.0.mlp.0", "matmul"), ("stages.0.blocks.1.mlp.0", "matmul")]
    assert turns(ops) == [("stages.0", 0, 2)]
    assert turns(ops, ["stages.0.blocks.0.mlp"]) == [("stages.0.blocks.0", 0, 1), ("stages.0.blocks.1", 1, 2)]


def test_a_deep_models_page_is_small_and_needs_no_network(tmp_path):
    plan = stack_plan()
    item = plan.parameters["layers.0.up.weight"]
    names = [f"model.layers.{layer}.self_attn.projection_{index}" for layer in range(80) for index in range(12)]
    deep = dataclasses.replace(
        plan,
        parameters={f"{name}.weight": item for name in names},
        spans=[plan.spans[0]._replace(module=name, start=i / 997) for i, name in enumerate(8 * names)],
        collectives=[plan.collectives[0]] * 4 * len(names),
    )
    deep.to_html(tmp_path / "plan.html")
    page = (tmp_path / "plan.html").read_text(encoding="utf-8")
    assert len(page.encode()) < 2e6
    assert not re.search(r"https?:|\b(src|href)=|url\(|@import", page)


def test_a_notebook_gets_the_page_in_a_frame(tmp_path):
    plan = markup_plan()
    plan.to_html(tmp_path / "plan.html")
    source = re.fullmatch(r'<iframe [^<>]*srcdoc="([^"<>]*)"></iframe>', plan._repr_html_())[1]
    assert html.unescape(source) == (tmp_path / "plan.html").read_text(encoding="utf-8")
