// The plan's data, and what the other scripts share. Names only ever become text nodes or canvas text.
const plan = JSON.parse(document.getElementById("data").textContent);
const word = (index) => plan.strings[index];
const spans = plan.spans.map(([start, time, phase, kind, module, recomputed, memory, repeats]) => (
  { start, time, phase: word(phase), kind: word(kind), module: word(module), recomputed, memory, repeats }));
const blocks = plan.blocks.map(([start, time, phase, module]) => ({ start, time, phase: word(phase), module: word(module) }));
const unpackCollective = ([start, time, exposed, phase, kind, axes, bytes, causes, repeats]) => ({
  start, time, exposed, bytes, repeats, phase: word(phase), kind: word(kind), axes: word(axes),
  causes: causes.map(([name, what, source, bytes]) => ({ name: word(name), what: word(what), source: word(source), bytes })),
});
const collectives = plan.collectives.map(unpackCollective);
const rankName = (place) => `${plan.axes[plan.pipeline]}=${place}`;

// The style sheet's colours, which the canvases draw with. Listeners that are added later see the new theme's.
const darkTheme = matchMedia("(prefers-color-scheme: dark)");
let INK, QUIET, LINE, FAINT, SHADE, RED;
function readTheme() {
  const style = getComputedStyle(document.documentElement), names = ["ink", "quiet", "line", "faint", "shade", "alarm"];
  [INK, QUIET, LINE, FAINT, SHADE, RED] = names.map((name) => style.getPropertyValue(`--${name}`).trim());
}
readTheme();
darkTheme.addEventListener("change", readTheme);

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

// `align` has "<" or ">" for each cell.
function tableRow(tag, align, cells) {
  return element("tr", "", ...cells.map((cell, i) => element(tag, align[i] === ">" ? "number" : "", cell)));
}

// Times and sizes are written as in the tables, which Python writes.
const TIME_UNITS = [["s", 1e9], ["ms", 1e6], ["us", 1e3]];
const timeUnit = (ns) => TIME_UNITS.find(([, size]) => ns >= size) ?? TIME_UNITS.at(-1);

function showTime(ns) {
  if (!ns) return "0";
  const [unit, size] = timeUnit(ns);
  return `${(ns / size).toFixed(ns < 10 * size ? 2 : 1)} ${unit}`;
}

// Round times within a view, each with its text. All share one unit, with as many decimals as it takes to tell them apart.
function timeTicks([from, to], pixels) {
  const rough = (to - from) / Math.max(4, pixels / 80), power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
  const [unit, size] = timeUnit(to), decimals = Math.max(0, Math.ceil(Math.log10(size / step) - 1e-9));
  const ticks = [];
  for (let count = Math.ceil(from / step); count * step <= to; count++) {
    ticks.push([count * step, count ? `${((count * step) / size).toFixed(decimals)} ${unit}` : "0"]);
  }
  return ticks;
}

// Adds each kind to a legend, and returns the colours that the style sheet gives them.
function fillLegend(legend, kinds) {
  const colors = {};
  for (const kind of new Set(kinds)) {
    const swatch = element("i");
    swatch.dataset.kind = kind;
    legend.append(element("li", "", swatch, kind));
    colors[kind] = getComputedStyle(swatch).backgroundColor;
  }
  return colors;
}

function showBytes(bytes) {
  if (bytes < 1024) return `${Math.round(bytes)} B`;
  const units = ["KiB", "MiB", "GiB", "TiB"];
  const power = Math.min(units.length, Math.floor(Math.log2(bytes) / 10));
  return `${(bytes / 1024 ** power).toFixed(2)} ${units[power - 1]}`;
}

// `actions` has a function for each key. Every other key, and every shortcut, is left to the browser.
function onKeys(target, actions) {
  target.addEventListener("keydown", (event) => {
    if (event.ctrlKey || event.metaKey || event.altKey || event.isComposing) return;
    if (!Object.hasOwn(actions, event.key)) return;
    event.preventDefault();
    actions[event.key]();
  });
}

function showTip(event, text) {
  const tip = document.getElementById("tip");
  tip.hidden = !text;
  if (!text) return;
  tip.textContent = text;
  tip.style.left = "0";
  tip.style.left = `${Math.max(0, Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 20))}px`;
  tip.style.top = `${Math.min(event.clientY + 16, innerHeight - tip.offsetHeight - 4)}px`;
}

// Clears a canvas, for drawing at that size on a screen of any density.
function surface(canvas, width, height) {
  canvas.width = width * devicePixelRatio;
  canvas.height = height * devicePixelRatio;
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  pen.font = `11px ${getComputedStyle(document.body).fontFamily}`;
  pen.textBaseline = "middle";
  return pen;
}

function label(pen, text, x, y, align = "left", color = QUIET) {
  pen.fillStyle = color;
  pen.textAlign = align;
  pen.fillText(text, x, y);
}

function box(pen, color, x, y, width, height) {
  pen.fillStyle = color;
  pen.fillRect(x, y, width, height);
}
