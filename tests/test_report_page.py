import dataclasses
import html
import json
import os
import re
import shutil
import subprocess

import pytest

from report_cases import MARKUP, markup_plan, overlapping, stack_plan, two_axis_plan

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
FLAGS = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"
FLAGS += " --disable-component-update --window-size=1280,900 --dump-dom"
# Acts as a user would, and leaves what it saw in the page.
VISIT = """
const seen = { errors, title: document.title, planted: document.querySelectorAll("img, #planted").length };
const rows = () => [...document.querySelectorAll("#tree tr[title]")];
const pixels = (c) => new Uint32Array(c.getContext("2d").getImageData(0, 0, c.width, c.height).data.buffer);
const search = document.getElementById("search"), timeline = document.getElementById("timeline");
seen.rows = rows().map((row) => row.title);
search.value = QUERY;
search.dispatchEvent(new Event("input"));
seen.found = rows().map((row) => row.title);
rows().at(-1).click();
seen.detail = document.getElementById("detail").textContent;
seen.colors = new Set(pixels(document.querySelector("#detail canvas")).filter((pixel) => pixel >>> 24 === 255)).size;
const whole = pixels(timeline).join(), at = timeline.getBoundingClientRect();
const point = (type, x, y = 30) => timeline.dispatchEvent(
  new PointerEvent(type, { clientX: at.x + x, clientY: at.y + y }));
seen.tips = [...Array(Math.floor(at.height)).keys()].map((y) => {
  point("pointermove", 100 + MOMENT * (at.width - 100), y);
  return document.getElementById("tip").textContent;
});
point("pointermove", at.width - 3);
seen.tip = document.getElementById("tip").textContent;
point("pointerdown", 200), point("pointermove", 400), point("pointerup", 400);
seen.zooms = pixels(timeline).join() !== whole;
document.getElementById("reset").click();
seen.resets = document.getElementById("reset").disabled;
document.body.replaceChildren(Object.assign(document.createElement("output"), { textContent: JSON.stringify(seen) }));
"""


def visit(plan, query, folder, moment=0.0):
    """`moment` is the share of the step at which the pointer is moved down the timeline."""
    if CHROMIUM is None:
        pytest.skip("Chromium is not installed")
    path = folder / "plan.html"
    plan.to_html(path)
    page = path.read_text(encoding="utf-8")
    page = page.replace("<body>", "<body><script>const errors = []; onerror = (text) => errors.push(text);</script>")
    actions = VISIT.replace("QUERY", json.dumps(query)).replace("MOMENT", str(moment))
    script = f"<script>onload = () => {{ {actions} }}</script>"
    path.write_text(page.replace("</body>", f"{script}</body>"), encoding="utf-8")
    as_root = ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [CHROMIUM, *FLAGS.split(), *as_root, f"--user-data-dir={folder / 'profile'}", path.as_uri()]
    dom = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120, check=True).stdout
    seen = json.loads(html.unescape(re.search(r"<output>(.*)</output>", dom)[1]))
    assert seen["errors"] == []
    return seen


def test_the_page_searches_draws_and_zooms(tmp_path):
    seen = visit(stack_plan(), "2*DOWN", tmp_path)
    assert "layers.0.up.weight" in seen["rows"] and "layers.2.down" not in seen["rows"]
    assert seen["found"] == ["", "layers", "layers.2", "layers.2.down", "layers.2.down.weight"]
    assert "float32 4096x16384" in seen["detail"] and "(Shard(1), Shard(1))" in seen["detail"]
    assert seen["colors"] >= 8
    assert "optimizer" in seen["tip"]
    assert seen["zooms"] and seen["resets"]


def test_collectives_that_overlap_have_tracks_of_their_own(tmp_path):
    plan = two_axis_plan()
    *pair, time = overlapping(plan)[0]
    tips = visit(plan, "up", tmp_path, time / plan.step_time)["tips"]
    for item in pair:
        assert any(tip.startswith(f"{item.kind} on {'+'.join(item.axes)},") for tip in tips)


def test_names_stay_text_in_the_page(tmp_path):
    seen = visit(markup_plan(), "onerror", tmp_path)
    assert seen["planted"] == 0
    assert seen["title"].endswith("mesh <i>=2")
    assert set(MARKUP[:3]) <= set(seen["rows"])
    assert MARKUP[1] in seen["detail"]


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
