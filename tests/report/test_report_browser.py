"""The page in Chromium, with real keys and a real pointer."""

import dataclasses
import re
import shutil

import pytest

from autoshard.errors import show_bytes
from autoshard.plan.record import CollectiveCause
from autoshard.report.step import schedule
from tests.report_cases import MARKUP, long_pipeline, markup_plan, overlapping, pipeline_plan, stack_plan, two_axis_plan

playwright = pytest.importorskip("playwright.sync_api")

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
# Keeps the texts of each canvas's latest drawing, each with its middle, its height and its anchor.
RECORD_TEXTS = """
const pens = CanvasRenderingContext2D.prototype, { fillText, scale } = pens;
pens.scale = function (...args) {
  this.canvas.texts = [];
  scale.apply(this, args);
};
pens.fillText = function (text, x, y, ...rest) {
  this.canvas.texts.push([text, x + this.measureText(text).width / 2, y, x]);
  fillText.call(this, text, x, y, ...rest);
};
"""
PIXELS = """(canvas, [x, y, width, height]) => {
  const { data } = canvas.getContext("2d").getImageData(x, y, width, height);
  return [...Array(data.length / 4).keys()].map((i) => [...data.slice(4 * i, 4 * i + 4)]);
}"""
# Names that have no room, spill from their cell, or lie outside the tree.
CUT_NAMES = """(tree) => [...tree.querySelectorAll("td:first-child")].filter((cell) => {
  const range = document.createRange();
  range.selectNodeContents(cell);
  const text = range.getBoundingClientRect();
  const edge = Math.min(cell.getBoundingClientRect().right, tree.getBoundingClientRect().right);
  return text.right > edge + 1 || text.width < Math.min(60, 6 * cell.textContent.length);
}).map((cell) => cell.textContent)"""
FIRST_WEIGHT = "layers.0.up.weight"


@pytest.fixture(scope="module")
def browser():
    if CHROMIUM is None:
        pytest.skip("Chromium is not installed")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def visit(browser, tmp_path):
    """Opens a plan's page. An error in its scripts fails the test."""
    page, errors = browser.new_page(), []
    page.set_default_timeout(20_000)
    page.on("pageerror", lambda error: errors.append(error.message))
    page.add_init_script(RECORD_TEXTS)

    def open_page(plan, width=1280):
        plan.to_html(tmp_path / "plan.html")
        page.set_viewport_size({"width": width, "height": 900})
        page.goto((tmp_path / "plan.html").as_uri())
        return page

    yield open_page
    page.close()
    assert errors == []


def with_names(names):
    plan = stack_plan()
    parameters = dict.fromkeys(names, plan.parameters[FIRST_WEIGHT])
    return dataclasses.replace(plan, parameters=parameters, spans=[], collectives=[])


def deep_plan():
    modules = ("self_attn.q_proj", "mlp.down_proj", "post_attention_layernorm")
    return with_names(f"model.layers.{layer}.{module}.weight" for layer in range(20) for module in modules)


def rows(page):
    return page.eval_on_selector_all("#tree tr[title]", "rows => rows.map((row) => row.title)")


def selected(page):
    return page.inner_text("#detail h3")


def press(page, *keys):
    """Returns what has the focus afterwards: a row's full name, or an element's id."""
    for key in keys:
        page.keyboard.press(key)
    return page.evaluate("document.activeElement.title || document.activeElement.id")


def texts(page):
    return page.eval_on_selector("#timeline", "canvas => canvas.texts.map((text) => text.slice(0, 3))")


def position(page, text):
    return next((x, y) for drawn, x, y in texts(page) if drawn == text)


def time_labels(page):
    lowest = max(y for _, _, y in texts(page))
    return [text for text, _, y in texts(page) if y == lowest]


def pixels(page, x, y, width, height):
    return page.eval_on_selector("#timeline", PIXELS, [int(x), int(y), width, height])


def x_of(page, share):
    """Where that share of the whole step lies on the timeline, which begins 6 pixels after the memory axis's zero."""
    left = page.eval_on_selector("#timeline", "canvas => canvas.texts.findLast(([text]) => text === '0')[3]") + 6
    return left + share * (page.locator("#timeline").bounding_box()["width"] - left)


def point(page, x, y):
    """Returns the tip that appears there on the timeline."""
    box = page.locator("#timeline").bounding_box()
    page.mouse.move(box["x"] + x, box["y"] + y)
    return page.inner_text("#tip") if page.is_visible("#tip") else ""


def test_tab_passes_through_the_tree_in_one_stop(visit):
    page = visit(stack_plan())
    assert [press(page, "Tab") for _ in range(3)] == ["timeline", "search", FIRST_WEIGHT]
    press(page, "Tab")
    assert page.locator("#tree:focus-within").count() == 0
    assert [press(page, "Shift+Tab") for _ in range(2)] == [FIRST_WEIGHT, "search"]


def test_other_keys_and_shortcuts_are_left_to_the_browser(visit):
    page = visit(stack_plan())
    page.evaluate("window.taken = []; addEventListener('keydown', (e) => e.defaultPrevented && taken.push(e.key))")
    for target in ("#timeline", "#tree [aria-selected=true]"):
        page.focus(target)
        press(page, "a", "Escape", "Control+a", "Control+0", "Control+Home", "ArrowLeft")
    assert page.evaluate("taken") == ["ArrowLeft", "ArrowLeft"]


def test_the_arrows_walk_and_fold_the_tree(visit):
    page = visit(stack_plan())
    page.focus("#tree [aria-selected=true]")
    assert press(page, "ArrowDown") == selected(page) == "layers.0.down"
    assert press(page, "ArrowRight", "ArrowRight") == selected(page) == "layers.0.down.weight"
    assert press(page, "ArrowLeft", "ArrowLeft", "ArrowLeft", "ArrowLeft") == "layers.0"
    assert rows(page) == ["", "layers", "layers.0", "layers.1", "layers.2"]
    assert press(page, "End", "Enter") == "layers.2" and "layers.2.up" in rows(page)
    assert press(page, "Space", "ArrowUp") == "layers.1" and "layers.2.up" not in rows(page)
    assert press(page, "Home", "ArrowUp", "ArrowDown") == "layers"


def test_the_keyboard_reaches_rows_beyond_those_that_are_listed(visit):
    page = visit(with_names(f"experts.{index}.weight" for index in range(700)))
    assert "experts.699" not in rows(page)
    page.focus("#tree [aria-selected=true]")
    assert press(page, "End") == selected(page) == "experts.699"


def test_names_are_whole_at_every_width(visit):
    page = visit(deep_plan(), 900)
    page.fill("#search", "17")
    page.click("#tree tr[title$='17.post_attention_layernorm']")
    for width in (900, 520, 320, 1280):
        page.set_viewport_size({"width": width, "height": 900})
        page.evaluate("new Promise(requestAnimationFrame)")
        assert page.eval_on_selector("#tree", CUT_NAMES) == []
        assert page.eval_on_selector("#tree", "tree => tree.scrollWidth <= tree.clientWidth")
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.is_visible("#tree th:text('per rank')")
    assert page.is_visible("#tree th:text('stored on')") and page.is_visible("#tree th:text('collectives')")


def test_a_search_selects_its_one_match(visit):
    page = visit(deep_plan())
    for query, name in [
        ("17*down", "17.mlp.down_proj"),
        ("1 down", "1.mlp.down_proj"),
        ("17 down", "17.mlp.down_proj"),
        (" Q_PROJ  7", "7.self_attn.q_proj"),
        ("model.layers.3.mlp.down_proj.weight", "3.mlp.down_proj.weight"),
    ]:
        page.fill("#search", query)
        assert selected(page) == f"model.layers.{name}"
        assert page.inner_text("#matches") == "1 match" and press(page) == "search"
    page.fill("#search", "")
    assert {selected(page), "model.layers.19"} <= set(rows(page))


def test_a_search_counts_its_matches_and_enter_goes_to_the_first(visit):
    page = visit(deep_plan())
    page.fill("#search", "down*17")
    assert page.inner_text("#matches") == "No name matches" and rows(page) == []
    assert press(page, "Enter") == "search"
    page.fill("#search", "layers.*.mlp")
    assert page.inner_text("#matches") == "20 matches"
    assert press(page, "Enter") == selected(page) == "model.layers.0.mlp"
    assert press(page, "ArrowRight", "ArrowRight") == "model.layers.0.mlp.down_proj"


def moving_plan():
    """One weight, which `head` shares. It is gathered on dp, and stays split by row on tp."""
    plan = stack_plan()
    weight = plan.parameters["layers.0.down.weight"]._replace(aliases=("head.weight",))
    moves = [
        ("all_gather", "dp", "forward", CollectiveCause("down", "net.py:7", "down.weight", False, 64)),
        ("all_reduce", "tp", "forward", CollectiveCause("down", "net.py:7", "", False, 64)),
        ("all_to_all", "tp", "forward", CollectiveCause("norm", "net.py:8", "", False, 64)),
        ("reduce_scatter", "dp", "backward", CollectiveCause("down", "net.py:7", "down.weight", True, 64)),
    ]
    collectives = [
        plan.collectives[0]._replace(kind=kind, axes=(axis,), phase=phase, causes=(cause,))
        for kind, axis, phase, cause in moves
    ]
    return dataclasses.replace(plan, parameters={"down.weight": weight}, spans=[], collectives=collectives)


def test_one_panel_has_a_weights_layouts_and_all_that_it_moves(visit):
    page = visit(moving_plan())
    for query in ("down", "down weight"):
        page.fill("#search", query)
        panel = page.inner_text("#detail")
        assert "Stored (Shard(1), Shard(1))" in panel and "Used (Replicate, Shard(1)" in panel
        assert "gathered on dp" in panel and "split by row on tp" in panel
        weights, gradients, activations = (panel.index(f"\n{what}") for what in ("weights", "gradients", "activations"))
        assert "net.py:7\nall_gather on dp, forward" in panel[weights:gradients]
        assert "reduce_scatter on dp, backward" in panel[gradients:activations]
        assert "all_reduce on tp, forward" in panel[activations:] and "all_to_all" not in panel
    colors = page.eval_on_selector("#detail canvas", PIXELS, [18, 60, 132, 1])
    assert len({tuple(color) for color in colors if color[3] == 255}) == 8


def test_a_tied_weight_moves_under_each_of_its_names(visit):
    page = visit(moving_plan())
    for query in ("head", "head weight"):
        page.fill("#search", query)
        panel = page.inner_text("#detail")
        assert "tied to down.weight" in panel and "reduce_scatter on dp" in panel


def test_bytes_of_one_weight_and_of_all_like_it_are_named_apart(visit):
    plan = stack_plan()
    size = plan.parameters[FIRST_WEIGHT].local_bytes
    page = visit(plan)
    assert show_bytes(size) in page.inner_text("#tree [aria-selected=true]")
    assert f"{show_bytes(size)} per rank; {show_bytes(3 * size)} for all 3 of" in page.inner_text("#detail")
    table = page.inner_text("section:has(h2:text-is('Parameters'))")
    assert "per rank x count" in table and show_bytes(3 * size) in table


def test_the_timeline_marks_blocks_and_the_peak(visit):
    plan = two_axis_plan()
    page = visit(plan)
    lane = position(page, "blocks")[1]
    tips = [point(page, x, lane) for _, x, y in texts(page) if y == lane + 1]
    assert [tip.split(",")[0].split() for tip in tips] == [
        *([f"layers.{index}", "forward"] for index in (0, 1, 2)),
        *([f"layers.{index}", "backward"] for index in (2, 1, 0)),
    ]
    peak = max(plan.spans, key=lambda span: span.memory)
    x, _ = position(page, f"peak {show_bytes(plan.peak_memory)}")
    assert x == pytest.approx(x_of(page, (peak.start + peak.time / 2) / plan.step_time), abs=50)


def staircase():
    """A step of 2 s in which memory is high in the first and last quarter, and low in between."""
    plan = stack_plan()
    levels = (plan.peak_memory, plan.peak_memory // 10, plan.peak_memory // 10, plan.peak_memory)
    spans = [plan.spans[0]._replace(start=i / 2, time=0.5, memory=size) for i, size in enumerate(levels)]
    return dataclasses.replace(plan, spans=spans, collectives=[], step_time=2.0)


def test_dragging_zooms_without_a_spike_at_the_edges(visit):
    page = visit(staircase())
    whole, row = time_labels(page), position(page, "memory")[1]
    left, right = int(x_of(page, 0)), int(x_of(page, 1))

    def has_curve():
        line = pixels(page, left - 12, row, right - left + 12, 1)
        return any(alpha and green > red + 50 for red, green, _, alpha in line)

    assert has_curve()
    point(page, x_of(page, 0.4), row)
    page.mouse.down()
    point(page, x_of(page, 0.6), row + 200)  # a drag may stray from the chart
    page.mouse.up()
    assert "1.00 s" in time_labels(page) and not has_curve()
    assert not any(text.startswith("peak") for text, _, _ in texts(page))
    page.click("#reset")
    assert time_labels(page) == whole and press(page) == "timeline"


@pytest.mark.parametrize("width", [1280, 360])
def test_time_labels_differ_at_every_zoom(visit, width):
    page = visit(staircase(), width)
    whole = time_labels(page)
    page.focus("#timeline")
    for _ in range(8):
        press(page, "+", "+", "+", "ArrowRight")
        labels = time_labels(page)
        assert labels and len(set(labels)) == len(labels)
        assert all(0.9 < float(label.removesuffix(" s")) < 1.3 for label in labels)
    press(page, "0")
    assert time_labels(page) == whole


def test_collectives_that_overlap_have_tracks_of_their_own(visit):
    plan = two_axis_plan()
    *pair, time = overlapping(plan)[0]
    page = visit(plan)
    x = x_of(page, time / plan.step_time)
    for item in pair:
        track = f"on {'+'.join(item.axes)}"
        y = position(page, track)[1]
        assert point(page, x, y).startswith(f"{item.kind} {track},")
        [(red, _, blue, _)] = pixels(page, x, y, 1, 1)
        assert red > blue + 80


def test_names_stay_text_in_the_page(visit):
    page = visit(markup_plan())
    assert set(MARKUP[:3]) <= set(rows(page))
    page.fill("#search", "onerror")
    assert selected(page) == MARKUP[1]
    assert page.locator("img, #planted").count() == 0
    assert page.title().endswith("mesh <i>=2")


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("width", [1280, 380])
def test_a_long_schedule_is_drawn_with_its_bubble_and_zooms_to_single_passes(visit, width):
    plan = long_pipeline(uneven=0.002)
    page, last = visit(plan, width), schedule(plan)[-1].actions
    canvas = page.locator("#schedule")
    canvas.scroll_into_view_if_needed()
    box = canvas.bounding_box()

    def labels():
        return {text: y for text, _, y, _ in canvas.evaluate("canvas => canvas.texts")}

    def tip(x, name):
        page.mouse.move(box["x"] + x, box["y"] + labels()[name])
        return page.inner_text("#tip")

    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert {f"pp={rank}" for rank in range(16)} <= labels().keys()
    unpacked = page.evaluate("unpackRank(plan.schedule.ranks.at(-1)).filter((item) => 'stage' in item)")
    assert [(item["stage"], item["kind"] == "backward", item["microbatch"]) for item in unpacked] == [
        tuple(item.action) for item in last
    ]
    assert [item["start"] for item in unpacked] == pytest.approx([1e9 * item.start for item in last], rel=1e-6)
    column = canvas.evaluate(PIXELS, [int(box["width"] / 2), int(labels()["pp=15"]) - 10, 1, 20])
    assert [0x35, 0x67, 0xC4, 255] in column and [0x2A, 0x9D, 0x9A, 255] in column  # forward and backward

    canvas.focus()
    press(page, *"+" * 9)
    assert any(text.isdecimal() and 100 < int(text) < 156 for text in labels())
    assert "pp=15, stage" in tip(box["width"] / 2, "pp=15") and "of microbatch 1" in page.inner_text("#tip")
    page.click("#schedule-reset")
    box = canvas.bounding_box()
    left = canvas.evaluate("canvas => canvas.texts.find(([text]) => text === '0')[3]")
    end = left + (box["width"] - left) * last[0].start / plan.step_time
    page.mouse.move(box["x"] + 1, box["y"] + 5)
    page.mouse.down()
    page.mouse.move(box["x"] + end + 6, box["y"] + 5)
    page.mouse.up()
    tips = {tip(x, "pp=15").split("\n")[1].split(",")[0] for x in range(int(left) + 1, int(box["width"]), 12)}
    assert {"gathers and casts", "bubble"} <= tips


def test_a_pipelines_page_tells_the_ranks_apart(visit):
    plan = pipeline_plan()
    page = visit(plan)
    assert f"one microbatch of 4 on the busiest rank, pp={plan.shown_rank}" in page.inner_text("main")
    elsewhere = next(name for name, item in plan.parameters.items() if plan.shown_rank not in item.holders)
    page.fill("#search", elsewhere)
    detail = page.inner_text("#detail")
    assert f"(on {1 - plan.shown_rank}, Shard(0))" in detail and "all_gather" in detail
    held = [sum(item.local_bytes for item in plan.parameters.values() if rank in item.holders) for rank in (0, 1)]
    assert show_bytes(max(held)) in page.inner_text("#tree tr[aria-level='1']")


def test_the_keyboard_reads_the_charts_figures_and_reaches_the_panel(visit):
    page = visit(pipeline_plan())
    for chart, words in (("timeline", "in use|exposed"), ("schedule", "pp=")):
        page.focus(f"#{chart}")
        readings = []
        for key in "nnp":
            page.keyboard.press(key)
            readings.append(page.inner_text(f"#{chart}-reading"))
        assert readings[0] == readings[2] != readings[1] and re.search(words, readings[1])
    page.locator("#tree tr[tabindex='0']").focus()
    page.keyboard.press("Tab")
    assert page.evaluate("document.activeElement.id") == "detail"
    assert re.search(r"In stage \d+, on pp=\d", page.inner_text("#detail"))
    page.fill("#search", "no such layer")
    assert not page.inner_text("#detail")
    page.fill("#search", "")
    assert page.inner_text("#detail")
    assert re.search("It fits, with .* to spare. The largest share is", page.inner_text("main"))


def test_the_charts_follow_a_dark_theme(visit):
    page, ink = visit(stack_plan()), "document.getElementById('timeline').toDataURL()"
    light = page.evaluate(ink)
    page.emulate_media(color_scheme="dark")
    page.evaluate("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")
    assert page.evaluate(ink) != light
    assert page.evaluate("getComputedStyle(document.getElementById('timeline')).backgroundColor") == "rgb(26, 32, 42)"
