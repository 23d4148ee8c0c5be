const PASSES = ["forward", "backward", "weight gradients"];

// One rank's step as stretches of time in order, from what page_data.py packs. The gaps are its bubble.
function unpackRank({ opening, closing, kinds, order }) {
  const { stages, microbatches, twice, optimizer, step } = plan.schedule;
  const numbers = [];
  for (const entry of order) {
    if (!Array.isArray(entry)) numbers.push(entry);
    else for (let count = 0; count < entry[1]; count++) numbers.push(numbers[numbers.length - entry[0]]);
  }
  const items = [{ kind: "once a step", text: "gathers and casts, once a step", start: 0, time: opening }];
  const passed = stages.map(() => PASSES.map(() => 0));
  let clock = opening;
  for (const [stage, phase, wait] of numbers.map((number) => kinds[number])) {
    const turn = passed[stage][phase]++, time = stages[stage][2 + phase];
    const isExtra = twice && !phase && turn < microbatches;
    items.push({ kind: PASSES[phase], stage, microbatch: turn % microbatches, isExtra, start: clock + wait, time });
    clock += wait + time;
  }
  items.push({ kind: "once a step", text: "reductions, once a step", start: clock, time: closing });
  items.push({ kind: "optimizer", text: "optimizer, after summing any tied weights' gradients", start: optimizer, time: step - optimizer });
  return items.filter((item) => item.time > 0);
}

// Draws a pipeline's ranks as rows over a stretch of the step, and says what lies under a point.
function scheduleChart(canvas, legend) {
  const { stages, step } = plan.schedule, ranks = plan.schedule.ranks.map(unpackRank);
  const PITCH = Math.max(4, Math.min(28, Math.floor(400 / ranks.length))), LANE = PITCH - (PITCH > 10 ? 3 : 1);
  const BOTTOM = PITCH * ranks.length, HEIGHT = BOTTOM + 22;
  const NARROWEST = 1.5; // pixels that the average pass needs to be drawn by itself
  const present = new Set(ranks.flat().map((item) => item.kind));
  const kinds = [...PASSES, "once a step", "optimizer"].filter((kind) => present.has(kind));
  const colors = fillLegend(legend, [...kinds, "bubble"]);
  const passes = ranks.flat().filter((item) => "stage" in item);
  const average = passes.reduce((sum, item) => sum + item.time, 0) / (passes.length || 1);
  let view, pen, left, right;
  canvas.style.height = `${HEIGHT}px`;

  const clamp = (x) => Math.max(left, Math.min(right, x));
  const toX = (time) => left + ((time - view[0]) / (view[1] - view[0])) * (right - left);
  const toTime = (x) => view[0] + ((clamp(x) - left) / (right - left)) * (view[1] - view[0]);
  const visible = (item) => item.start + item.time > view[0] && item.start < view[1];
  const widthOf = (text) => pen.measureText(text).width;

  function drawNames() {
    right = Math.max(3, canvas.clientWidth);
    left = Math.min(Math.ceil(widthOf(rankName(ranks.length - 1))) + 10, right / 3);
    pen.fillStyle = INK;
    for (let place = 0; place < ranks.length; place += Math.ceil(13 / PITCH)) {
      pen.fillText(rankName(place), 0, place * PITCH + Math.max(6, LANE / 2), left - 4);
    }
  }

  function drawTicks() {
    let free = 0;
    for (const [time, text] of timeTicks(view, right - left)) {
      const x = toX(time), from = Math.max(left, Math.min(right - widthOf(text), x - widthOf(text) / 2));
      box(pen, QUIET, x, BOTTOM, 1, 4);
      if (from < free) continue;
      label(pen, text, from, BOTTOM + 13);
      free = from + widthOf(text) + 4;
    }
  }

  function drawEach(items, y) {
    const room = widthOf(plan.schedule.microbatches - 1) + 3; // that the longest number needs
    for (const item of items) {
      const from = clamp(toX(item.start)), width = clamp(toX(item.start + item.time)) - from;
      box(pen, colors[item.kind], from, y, width, LANE);
      if (Math.floor(item.stage / ranks.length) % 2) box(pen, "#00000050", from, y, width, LANE);
      if (width > 5) box(pen, "#ffffffb0", from + width - 1, y, 1, LANE);
      if ("stage" in item && LANE > 10 && width > room) {
        label(pen, String(item.microbatch), from + width / 2 - 0.5, y + LANE / 2 + 1, "center", "#fff");
      }
    }
  }

  // In each column, a kind gets the share of the height that it has of the time. What is left is bubble.
  function drawShares(items, y, columnWidth) {
    const columns = Array.from({ length: Math.ceil((right - left) / columnWidth) }, () => ({}));
    for (const item of items) {
      const from = clamp(toX(item.start)) - left, to = clamp(toX(item.start + item.time)) - left;
      for (let i = Math.floor(from / columnWidth); i * columnWidth < to && i < columns.length; i++) {
        const inside = Math.min(to, (i + 1) * columnWidth) - Math.max(from, i * columnWidth);
        columns[i][item.kind] = (columns[i][item.kind] ?? 0) + inside;
      }
    }
    columns.forEach((column, i) => {
      const x = left + i * columnWidth, width = Math.min(columnWidth, right - x);
      let top = y + LANE;
      for (const kind of kinds.filter((kind) => column[kind])) {
        const height = (LANE * column[kind]) / width;
        top -= height;
        box(pen, colors[kind], x, top, width, height);
      }
    });
  }

  // `range` is the first and last time to show, and `marked` two times between which to shade, if any.
  function draw(range, marked) {
    view = range;
    pen = surface(canvas, canvas.clientWidth, HEIGHT);
    drawNames();
    drawTicks();
    const passWidth = toX(average) - toX(0);
    ranks.forEach((items, place) => {
      box(pen, colors.bubble, left, place * PITCH, right - left, LANE);
      if (passWidth >= NARROWEST) drawEach(items.filter(visible), place * PITCH);
      else drawShares(items.filter(visible), place * PITCH, Math.max(2, Math.round(8 * passWidth)));
    });
    if (marked) box(pen, "#1c243050", toX(Math.min(...marked)), 0, Math.abs(toX(marked[1]) - toX(marked[0])), BOTTOM);
  }

  function describe(x, y) {
    const place = Math.floor(y / PITCH), items = ranks[place], time = toTime(x);
    if (x < left || !items) return "";
    const index = items.findLastIndex((item) => item.start <= time), item = items[index];
    const end = item ? item.start + item.time : 0;
    if (!item || time > end) return `${rankName(place)}\nbubble, ${showTime((items[index + 1]?.start ?? step) - end)}`;
    return describeItem(place, item);
  }

  function describeItem(place, item) {
    if (item.text) return `${rankName(place)}\n${item.text}, ${showTime(item.time)}`;
    const [first, last] = stages[item.stage];
    const lines = [
      `${rankName(place)}, stage ${item.stage}`,
      `${item.kind} of microbatch ${item.microbatch}, ${showTime(item.time)}`,
      first === last ? first : `${first} to ${last}`,
    ];
    if (item.isExtra) lines.push("in the first round, for sums over the whole batch");
    return lines.join("\n");
  }

  const summary = ([from, to]) => `The passes of ${ranks.length} ranks from ${showTime(from)} to ${showTime(to)}`;
  const stops = ranks
    .flatMap((items, place) => items.map((item) => ({ start: item.start, time: item.time, text: () => describeItem(place, item) })))
    .sort((a, b) => a.start - b.start);
  return { draw, describe, stops, summary, toTime, toX };
}
