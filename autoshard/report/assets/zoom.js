// Zooms and moves a chart that reaches from 0 to `end`, with a pointer or the keyboard. `reset` is its button.
function zoomable(canvas, reset, chart, end) {
  const END = end || 1, SHORTEST = Math.min(END, 1000);
  let view = [0, END], drag = null;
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
  });
  reset.addEventListener("click", () => {
    canvas.focus({ preventScroll: true }); // the button is about to be disabled, and would drop the focus
    showAll();
  });
  showAll();
  new ResizeObserver(() => chart.draw(view)).observe(canvas);
}
