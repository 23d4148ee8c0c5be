// Zooms and moves a chart that reaches from 0 to `end`, with a pointer or the keyboard. `reset` is its button.
function zoomable(canvas, reset, chart, end) {
  const END = end || 1, SHORTEST = Math.min(END, 1000);
  let view = [0, END], drag = null, stop = -1;
  const length = () => view[1] - view[0];

  // Shows that much time around a moment, as far as the step reaches.
  function show(middle, wanted) {
    const time = Math.min(END, Math.max(SHORTEST, wanted));
    const start = Math.max(0, Math.min(END - time, middle - time / 2));
    view = [start, start + time];
    reset.disabled = time === END;
    canvas.setAttribute("aria-label", chart.summary(view));
    chart.draw(view);
  }

  const zoom = (factor) => show(view[0] + length() / 2, length() / factor);
  const move = (share) => show(view[0] + length() * (0.5 + share), length());
  const showAll = () => show(0, END);

  // Marks the next item or the one before, and writes its figures under the chart. It starts within the view.
  function read(direction) {
    const isInView = (item) => item && item.start + item.time >= view[0] && item.start <= view[1];
    const next = isInView(chart.stops[stop]) ? stop + direction : chart.stops.findIndex(isInView);
    const item = chart.stops[next];
    if (!item) return;
    stop = next;
    if (!isInView(item)) show(item.start, length());
    chart.draw(view, [item.start, item.start + Math.max(item.time, length() / 400)]);
    document.getElementById(`${canvas.id}-reading`).textContent = `At ${showTime(item.start)}: ${item.text().replaceAll("\n", "; ")}`;
  }

  canvas.addEventListener("pointerdown", (event) => {
    if (event.button !== 0) return;
    canvas.setPointerCapture(event.pointerId);
    drag = [chart.toTime(event.offsetX), chart.toTime(event.offsetX)];
  });
  canvas.addEventListener("pointermove", (event) => {
    showTip(event, drag ? "" : chart.describe(event.offsetX, event.offsetY));
    if (!drag) return;
    drag[1] = chart.toTime(event.offsetX);
    chart.draw(view, drag);
  });
  canvas.addEventListener("pointerup", () => {
    if (!drag) return;
    const [from, to] = drag.sort((a, b) => a - b);
    if (chart.toX(to) - chart.toX(from) > 4) show((from + to) / 2, to - from);
  });
  // This follows every drag, also one that the browser takes over for scrolling.
  canvas.addEventListener("lostpointercapture", () => {
    drag = null;
    chart.draw(view);
  });
  canvas.addEventListener("pointerleave", (event) => showTip(event, ""));
  onKeys(canvas, {
    "+": () => zoom(2),
    "=": () => zoom(2),
    "-": () => zoom(0.5),
    ArrowLeft: () => move(-0.25),
    ArrowRight: () => move(0.25),
    0: showAll,
    n: () => read(1),
    p: () => read(-1),
  });
  reset.addEventListener("click", () => {
    canvas.focus({ preventScroll: true }); // the button is about to be disabled, and would drop the focus
    showAll();
  });
  showAll();
  darkTheme.addEventListener("change", () => chart.draw(view));
  new ResizeObserver(() => chart.draw(view)).observe(canvas);
}
