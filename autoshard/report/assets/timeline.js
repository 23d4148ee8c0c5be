// Compute, communication and memory over one step, on a shared time axis.
(() => {
  const canvas = document.getElementById("timeline"), reset = document.getElementById("reset");
  // Collectives on different mesh axes run at the same time, so each group of axes has a track of its own.
  const tracks = plan.tracks.map(word);
  const LEFT = 100, COMPUTE = 20, LANE = 26, PITCH = 32;
  const TOP = COMPUTE + PITCH * (1 + tracks.length) + 14, BOTTOM = TOP + 100, HEIGHT = BOTTOM + 22;
  const trackTop = (axes) => COMPUTE + PITCH * (1 + tracks.indexOf(axes));
  canvas.style.height = `${HEIGHT}px`;
  const kindOf = (span) => (span.recomputed ? "recomputed" : span.kind);
  const whole = [0, plan.step || 1];
  let view = whole, drag = null;

  const colors = {};
  const linkKinds = collectives.length ? ["exposed communication", "hidden communication"] : [];
  for (const kind of new Set([...spans.map(kindOf), ...linkKinds])) {
    const swatch = element("i");
    swatch.dataset.kind = kind;
    document.getElementById("timeline-legend").append(element("li", "", swatch, kind));
    colors[kind] = getComputedStyle(swatch).backgroundColor;
  }

  const width = () => Math.max(1, canvas.clientWidth - LEFT);
  const toX = (time) => LEFT + ((time - view[0]) / (view[1] - view[0])) * width();
  const toTime = (x) => view[0] + (Math.max(0, Math.min(width(), x - LEFT)) / width()) * (view[1] - view[0]);
  const visible = (item) => item.start + item.time >= view[0] && item.start <= view[1];

  function stretch(pen, color, start, end, y, height) {
    const from = Math.max(LEFT, toX(start)), to = Math.min(LEFT + width(), toX(end));
    if (to > from) box(pen, color, from, y, to - from, height);
  }

  function drawAxis(pen) {
    const rough = (view[1] - view[0]) / Math.max(2, width() / 110), unit = 10 ** Math.floor(Math.log10(rough));
    const step = unit * [1, 2, 5, 10].find((factor) => factor * unit >= rough);
    for (let tick = Math.ceil(view[0] / step) * step; tick <= view[1]; tick += step) {
      box(pen, LINE, toX(tick), COMPUTE, 1, BOTTOM - COMPUTE + 4);
      if (toX(tick) < LEFT + width() - 24) label(pen, showTime(tick), toX(tick), BOTTOM + 13, "center");
    }
    for (const phase of ["forward", "backward"]) {
      const first = spans.find((span) => span.phase === phase && visible(span));
      if (first) label(pen, phase, Math.max(LEFT, toX(first.start)), 9);
    }
    label(pen, "compute", 0, COMPUTE + LANE / 2, "left", INK);
    for (const axes of tracks) label(pen, `on ${axes}`, 0, trackTop(axes) + LANE / 2, "left", INK);
    label(pen, "memory", 0, (TOP + BOTTOM) / 2, "left", INK);
  }

  function drawMemory(pen) {
    // A budget far above the peak would flatten the curve, so it is then only named.
    const inScale = plan.budget <= 4 * plan.peak, most = (inScale ? plan.budget : 1.15 * plan.peak) || 1;
    const toY = (bytes) => BOTTOM - (bytes / most) * (BOTTOM - TOP);
    pen.beginPath();
    pen.moveTo(LEFT, BOTTOM);
    spans.forEach((span, i) => {
      for (const time of [i ? span.start : 0, spans[i + 1]?.start ?? whole[1]]) {
        pen.lineTo(Math.max(LEFT, Math.min(LEFT + width(), toX(time))), toY(span.memory));
      }
    });
    pen.lineTo(LEFT + width(), BOTTOM);
    pen.fillStyle = "#2a9d9a38";
    pen.strokeStyle = "#2a9d9a";
    pen.fill();
    pen.stroke();
    if (inScale) for (let x = 0; x < width(); x += 8) box(pen, "#c23b3b", LEFT + x, TOP, 5, 1);
    const budget = `budget ${showBytes(plan.budget)}${inScale ? "" : ", above this chart"}`;
    label(pen, budget, LEFT + width(), TOP - 8, "right", "#c23b3b");
    label(pen, showBytes(most), LEFT - 6, TOP, "right");
  }

  function draw() {
    const pen = surface(canvas, canvas.clientWidth, HEIGHT);
    drawAxis(pen);
    for (const span of spans.filter(visible)) {
      stretch(pen, colors[kindOf(span)], span.start, span.start + span.time, COMPUTE, LANE);
    }
    for (const item of collectives.filter(visible)) {
      const exposed = LANE * Math.min(1, item.exposed / (item.time || 1)), end = item.start + item.time;
      const y = trackTop(item.axes);
      stretch(pen, colors["hidden communication"], item.start, end, y, LANE - exposed);
      stretch(pen, colors["exposed communication"], item.start, end, y + LANE - exposed, exposed);
    }
    drawMemory(pen);
    if (drag) stretch(pen, "#3567c430", Math.min(...drag), Math.max(...drag), COMPUTE, BOTTOM - COMPUTE);
    reset.disabled = view === whole;
    reset.textContent = reset.disabled ? "Drag to zoom" : "Show the whole step";
  }

  function describe(x, y) {
    const time = toTime(x), slack = toTime(x + 2) - time;
    const at = (items) => items.findLast((item) => item.start <= time && time <= item.start + item.time + slack);
    if (x < LEFT) return "";
    const track = tracks.find((axes) => y >= trackTop(axes) && y < trackTop(axes) + LANE);
    if (track !== undefined) {
      const item = at(collectives.filter((item) => item.axes === track));
      if (!item) return "";
      const names = [...new Set(item.causes.map((cause) => cause.name || plan.model))];
      return [
        `${item.kind} on ${item.axes}, ${showBytes(item.bytes)}`,
        `${showTime(item.time)}, ${showTime(item.exposed)} exposed`,
        ...names.slice(0, 4), ...(names.length > 4 ? [`and ${names.length - 4} more`] : []),
      ].join("\n");
    }
    const span = at(spans);
    if (!span) return "";
    const what = `${span.recomputed ? "recomputed" : span.phase} ${span.kind}, ${showTime(span.time)}`;
    return `${span.module || plan.model}\n${what}\n${showBytes(span.memory)} in use`;
  }

  canvas.onpointerdown = (event) => {
    drag = [toTime(event.offsetX), toTime(event.offsetX)];
  };
  canvas.onpointermove = (event) => {
    showTip(event, drag ? "" : describe(event.offsetX, event.offsetY));
    if (!drag) return;
    drag[1] = toTime(event.offsetX);
    draw();
  };
  canvas.onpointerup = canvas.onpointerleave = (event) => {
    showTip(event, "");
    if (!drag) return;
    const [from, to] = drag.sort((a, b) => a - b);
    if (toX(to) - toX(from) > 4 && to - from > 100) view = [from, to];
    drag = null;
    draw();
  };
  reset.onclick = () => {
    view = whole;
    draw();
  };
  addEventListener("resize", draw);
  draw();
})();
