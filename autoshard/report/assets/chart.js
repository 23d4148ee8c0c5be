// Draws blocks, compute, communication and memory over a stretch of the step, and says what lies under a point.
function stepChart(canvas, legend) {
  // Collectives on different mesh axes run at the same time, so each group of axes has a track of its own.
  const tracks = plan.tracks.map(word);
  const BLOCKS = 20, BLOCK_LANE = 16, LANE = 24, PITCH = 30, TEAL = "#2a9d9a";
  const COMPUTE = blocks.length ? BLOCKS + BLOCK_LANE + 4 : BLOCKS;
  const TOP = COMPUTE + PITCH * (1 + tracks.length) + 16, BOTTOM = TOP + 100, HEIGHT = BOTTOM + 22;
  const trackTop = (axes) => COMPUTE + PITCH * (1 + tracks.indexOf(axes));
  const kindOf = (span) => (span.recomputed ? "recomputed" : span.kind);
  const peak = spans.reduce((most, span) => (span.memory > most.memory ? span : most), spans[0]);
  // A budget far above the peak would flatten the curve, so it is then only named.
  const budgetInScale = plan.budget <= 4 * plan.peak;
  const fullScale = (budgetInScale ? Math.max(plan.budget, plan.peak) : 1.25 * plan.peak) || 1;
  let view, pen, left, right, taken;
  canvas.style.height = `${HEIGHT}px`;

  const linkKinds = collectives.length ? ["exposed communication", "hidden communication"] : [];
  const colors = fillLegend(legend, [...spans.map(kindOf), ...linkKinds]);

  const clamp = (x) => Math.max(left, Math.min(right, x));
  const toX = (time) => left + ((time - view[0]) / (view[1] - view[0])) * (right - left);
  const toY = (bytes) => BOTTOM - (bytes / fullScale) * (BOTTOM - TOP);
  const toTime = (x) => view[0] + ((clamp(x) - left) / (right - left)) * (view[1] - view[0]);
  const visible = (item) => item.start + item.time > view[0] && item.start < view[1];
  const widthOf = (text) => pen.measureText(text).width;

  function stretch(color, { start, time }, y, height, least = 0) {
    const from = clamp(toX(start)), to = clamp(toX(start + time));
    box(pen, color, from, y, Math.max(least, to - from), height);
  }

  // Centres a text on x as far as the chart's edges allow, unless it would touch one that is already there.
  function place(text, x, y, color = QUIET) {
    const width = widthOf(text), from = Math.max(left, Math.min(right - width, x - width / 2));
    const touches = (other) => Math.abs(other.y - y) < 11 && from < other.to + 3 && other.from < from + width + 3;
    if (taken.some(touches)) return false;
    taken.push({ y, from, to: from + width });
    label(pen, text, from, y, "left", color);
    return true;
  }

  function drawNames() {
    const rows = [["compute", COMPUTE + LANE / 2], ["memory", (TOP + BOTTOM) / 2]];
    if (blocks.length) rows.push(["blocks", BLOCKS + BLOCK_LANE / 2]);
    for (const axes of tracks) rows.push([`on ${axes}`, trackTop(axes) + LANE / 2]);
    const widest = Math.max(widthOf(showBytes(fullScale)), ...rows.map(([name]) => widthOf(name)));
    right = Math.max(3, canvas.clientWidth);
    left = Math.min(Math.ceil(widest) + 10, right / 3);
    pen.fillStyle = INK;
    for (const [name, y] of rows) pen.fillText(name, 0, y, left - 4);
  }

  function drawTicks() {
    for (const [time, text] of timeTicks(view, right - left)) {
      box(pen, LINE, toX(time), COMPUTE, 1, BOTTOM - COMPUTE + 4);
      place(text, toX(time), BOTTOM + 13);
    }
    for (const phase of ["forward", "backward"]) {
      const first = spans.find((span) => span.phase === phase && visible(span));
      if (first) place(phase, clamp(toX(first.start)) + widthOf(phase) / 2, 9);
    }
  }

  function drawBlocks() {
    blocks.forEach((block, i) => {
      if (visible(block)) stretch(i % 2 ? SHADE : FAINT, block, BLOCKS, BLOCK_LANE);
    });
    for (const block of blocks.filter(visible)) {
      const from = clamp(toX(block.start)), room = clamp(toX(block.start + block.time)) - from;
      const number = block.module.split(".").at(-1);
      const text = widthOf(block.module) + 8 < room ? block.module : number;
      // Where blocks are narrower than their numbers, every second one is named, or every fourth, and so on.
      const every = 2 ** Math.max(0, Math.ceil(Math.log2((widthOf("00") + 4) / Math.max(room, 0.1))));
      if (number % every === 0) place(text, from + room / 2, BLOCKS + BLOCK_LANE / 2 + 1, INK);
    }
  }

  // Even the shortest collective gets a line. Waits are painted last, so that no neighbour's line hides them.
  function drawCollectives() {
    const shown = collectives.filter(visible);
    for (const item of shown) stretch(colors["hidden communication"], item, trackTop(item.axes), LANE, 0.5);
    for (const item of shown) {
      const exposed = LANE * Math.min(1, item.exposed / (item.time || 1));
      stretch(colors["exposed communication"], item, trackTop(item.axes) + LANE - exposed, exposed, 0.5);
    }
  }

  // A span's memory holds until the next span. Only the levels in view are drawn, and only their top is outlined.
  function drawMemory() {
    const outline = new Path2D();
    spans.forEach((span, i) => {
      const start = i ? span.start : 0, end = spans[i + 1]?.start ?? plan.end;
      if (!visible({ start, time: end - start })) return;
      outline.lineTo(clamp(toX(start)), toY(span.memory));
      outline.lineTo(clamp(toX(end)), toY(span.memory));
    });
    const area = new Path2D(outline);
    area.lineTo(right, BOTTOM);
    area.lineTo(left, BOTTOM);
    pen.fillStyle = `${TEAL}38`;
    pen.strokeStyle = TEAL;
    pen.fill(area);
    pen.stroke(outline);
    label(pen, showBytes(fullScale), left - 6, TOP, "right");
    label(pen, "0", left - 6, BOTTOM - 3, "right");
  }

  function drawPeak() {
    if (!peak || peak.start > view[1] || peak.start + peak.time < view[0]) return;
    const x = (clamp(toX(peak.start)) + clamp(toX(peak.start + peak.time))) / 2, y = toY(plan.peak);
    box(pen, `${INK}55`, x - 0.5, y, 1, BOTTOM - y);
    pen.beginPath();
    pen.arc(x, y, 3, 0, 2 * Math.PI);
    pen.fillStyle = INK;
    pen.fill();
    const crossesBudget = budgetInScale && Math.abs(y - 11 - toY(plan.budget)) < 8;
    place(`peak ${showBytes(plan.peak)}`, x, crossesBudget ? toY(plan.budget) - 9 : y - 11, INK);
  }

  function drawBudget() {
    const y = budgetInScale ? toY(plan.budget) : TOP;
    if (budgetInScale) for (let x = left; x < right; x += 8) box(pen, RED, x, y, 5, 1);
    const text = `budget ${showBytes(plan.budget)}${budgetInScale ? "" : ", above this chart"}`;
    for (const [x, offset] of [[right, -8], [left, -8], [right, 10], [right, 22]]) {
      if (place(text, x, y + offset, RED)) return;
    }
  }

  // `range` is the first and last time to show, and `marked` two times between which to shade, if any.
  function draw(range, marked) {
    view = range;
    pen = surface(canvas, canvas.clientWidth, HEIGHT);
    taken = [];
    drawNames();
    drawTicks();
    drawBlocks();
    for (const span of spans.filter(visible)) stretch(colors[kindOf(span)], span, COMPUTE, LANE);
    drawCollectives();
    drawMemory();
    drawPeak();
    drawBudget();
    if (marked) {
      stretch("#3567c430", { start: Math.min(...marked), time: Math.abs(marked[1] - marked[0]) }, BLOCKS, BOTTOM - BLOCKS);
    }
  }

  // The item under x, or else one within two pixels.
  function itemAt(items, x) {
    const within = (slack) => items.findLast((item) => toX(item.start) - slack <= x && x <= toX(item.start + item.time) + slack);
    return within(0) ?? within(2);
  }

  function describeCollective(item) {
    const names = [...new Set(item.causes.map((cause) => cause.name || plan.model))];
    const lines = [
      `${item.kind} on ${item.axes}, ${showBytes(item.bytes)}`,
      `${showTime(item.time)}, ${showTime(item.exposed)} exposed`,
      ...names.slice(0, 4),
    ];
    if (plan.microbatches > 1) lines[1] += item.repeats > 1 ? `, ${item.repeats} times a step` : ", once a step";
    if (names.length > 4) lines.push(`and ${names.length - 4} more`);
    return lines.join("\n");
  }

  function describe(x, y) {
    if (x < left) return "";
    if (y < COMPUTE) {
      const block = itemAt(blocks, x);
      return block ? `${block.module}\n${block.phase}, ${showTime(block.time)}` : "";
    }
    const track = tracks.find((axes) => y >= trackTop(axes) && y < trackTop(axes) + PITCH);
    if (track !== undefined) {
      const item = itemAt(collectives.filter((item) => item.axes === track), x);
      return item ? describeCollective(item) : "";
    }
    const span = itemAt(spans, x);
    return span ? describeSpan(span) : "";
  }

  function describeSpan(span) {
    const what = `${span.recomputed ? "recomputed" : span.phase} ${span.kind}, ${showTime(span.time)}`;
    return `${span.module || plan.model}\n${what}\n${showBytes(span.memory)} in use`;
  }

  function summary([from, to]) {
    const text = `Compute, communication and memory from ${showTime(from)} to ${showTime(to)}`;
    return peak ? `${text}. Memory peaks at ${showTime(peak.start)}, in ${peak.module || plan.model}` : text;
  }

  // What the keyboard steps through.
  const stops = [...spans.map((span) => [span, describeSpan]), ...collectives.map((item) => [item, describeCollective])]
    .map(([item, say]) => ({ start: item.start, time: item.time, text: () => say(item) }))
    .sort((a, b) => a.start - b.start);

  return { draw, describe, stops, summary, toTime, toX };
}
