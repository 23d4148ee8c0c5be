// A tensor cut into its pieces, beside the mesh. A rank has the colour of the piece that it holds, and is grey without one.
function tensorPicture(caption, { text, shape, shards, holders }) {
  const WIDTH = 400, HEIGHT = 112, TOP = 16, SIDE = 92, TENSOR = [18, 132], MESH = [204, 190];
  const canvas = element("canvas");
  const sharding = plan.mesh.map((_, axis) => axis).filter((axis) => shards[axis]);
  // The two dimensions that are drawn: those that are sharded, and then the first ones.
  const dims = [...new Set([...sharding.map((axis) => shards[axis][0]), ...shape.keys()])].slice(0, 2).sort((a, b) => a - b);
  const drawn = sharding.filter((axis) => dims.includes(shards[axis][0]));
  const piece = (place) => drawn.reduce((index, axis) => index * plan.mesh[axis] + place[axis], 0);

  // Under a pipeline, only some ranks have the tensor. A piece's place says nothing about that axis.
  const lacks = (place) => place[plan.pipeline] !== undefined && !holders.includes(place[plan.pipeline]);

  function color(place, focus) {
    if (lacks(place) || (focus && lacks(focus))) return FAINT;
    if (focus && piece(place) !== piece(focus)) return FAINT;
    if (!drawn.length) return "#a3c0f0";
    const outer = plan.mesh[drawn[0]], inner = drawn.slice(1).reduce((count, axis) => count * plan.mesh[axis], 1);
    const lightness = inner > 1 ? 42 + (40 * (piece(place) % inner)) / (inner - 1) : 62;
    return `hsl(${218 + (320 * place[drawn[0]]) / outer} 58% ${lightness}%)`;
  }

  // Stretches of pixels along one dimension that the same ranks hold, each with those ranks' coordinates.
  function stretches(dim, pixels) {
    const found = [];
    for (let pixel = 0; pixel < pixels; pixel++) {
      const index = Math.floor(((pixel + 0.5) / pixels) * shape[dim]), place = {};
      for (const axis of drawn.filter((axis) => shards[axis][0] === dim)) {
        place[axis] = Math.floor(index / shards[axis][1]) % plan.mesh[axis];
      }
      const key = JSON.stringify(place);
      if (found.at(-1)?.key === key) found.at(-1).size++;
      else found.push({ key, place, from: pixel, size: 1 });
    }
    return found;
  }

  const ranks = plan.mesh.reduce((a, b) => a * b);
  const columns = plan.mesh.length > 1 ? ranks / plan.mesh[0] : Math.min(ranks, Math.max(8, 2 ** Math.ceil(Math.log2(ranks) / 2)));
  const rows = Math.ceil(ranks / columns), cell = [Math.min(23, MESH[1] / columns), Math.min(23, SIDE / rows)];
  const placeOf = (rank) => plan.mesh.map((size, axis) => (
    Math.floor(rank / plan.mesh.slice(axis + 1).reduce((a, b) => a * b, 1)) % size));

  function upright(pen, words, x, y) {
    pen.save();
    pen.translate(x, y);
    pen.rotate(-Math.PI / 2);
    label(pen, words, 0, 0, "center");
    pen.restore();
  }

  function draw(focus) {
    const pen = surface(canvas, WIDTH, HEIGHT), across = dims.length > 1 ? TENSOR[1] : 26;
    const gap = (size) => (size >= 6 ? 1 : 0);
    for (const row of stretches(dims[0], SIDE)) {
      for (const column of stretches(dims[1], across)) {
        const fill = color({ ...row.place, ...column.place }, focus);
        box(pen, fill, TENSOR[0] + column.from, TOP + row.from, column.size - gap(column.size), row.size - gap(row.size));
      }
    }
    if (dims.length) upright(pen, `dim ${dims[0]}: ${shape[dims[0]]}`, 8, TOP + SIDE / 2);
    if (dims.length > 1) label(pen, `dim ${dims[1]}: ${shape[dims[1]]}`, TENSOR[0] + across / 2, 7, "center");
    for (let rank = 0; rank < ranks; rank++) {
      const x = MESH[0] + (rank % columns) * cell[0], y = TOP + Math.floor(rank / columns) * cell[1];
      box(pen, color(placeOf(rank), focus), x, y, cell[0] - gap(cell[0]), cell[1] - gap(cell[1]));
    }
    const flat = plan.mesh.length === 1;
    label(pen, `ranks along ${plan.axes.slice(flat ? 0 : 1).join(", ")}`, MESH[0], 7);
    if (!flat) upright(pen, plan.axes[0], MESH[0] - 10, TOP + (rows * cell[1]) / 2);
  }

  canvas.onpointermove = canvas.onpointerleave = (event) => {
    const scale = WIDTH / canvas.clientWidth;
    const column = Math.floor((event.offsetX * scale - MESH[0]) / cell[0]);
    const rank = Math.floor((event.offsetY * scale - TOP) / cell[1]) * columns + column;
    const over = event.type === "pointermove" && column >= 0 && column < columns && rank >= 0 && rank < ranks;
    showTip(event, over ? `rank ${rank}: ${placeOf(rank).map((at, axis) => `${plan.axes[axis]}=${at}`).join(", ")}` : "");
    draw(over ? placeOf(rank) : null);
  };
  draw(null);
  return element("div", "picture", element("b", "", caption), ` ${text}`, canvas);
}
