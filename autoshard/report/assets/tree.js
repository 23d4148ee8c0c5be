// The module tree with its search, and the panel for the selected module or parameter.
(() => {
  const MOST_ROWS = 600;
  const tree = document.getElementById("tree"), search = document.getElementById("search");
  const nodes = new Map();

  function nodeFor(name) {
    if (!nodes.has(name)) {
      const cut = name.lastIndexOf("."), parent = name ? nodeFor(name.slice(0, Math.max(0, cut))) : null;
      const node = { name, parent, short: name.slice(cut + 1) || plan.model, children: [], bytes: 0, compute: 0, links: 0 };
      node.depth = parent ? parent.depth + 1 : 0;
      parent?.children.push(node);
      nodes.set(name, node);
    }
    return nodes.get(name);
  }

  function lineage(node) {
    return node ? [node, ...lineage(node.parent)] : [];
  }

  function add(name, field, amount) {
    for (const node of lineage(nodeFor(name))) node[field] += amount;
  }

  // A bucket's time is shared among its tensors by their bytes.
  const moves = collectives.flatMap((item) => {
    const bytes = item.causes.reduce((sum, cause) => sum + cause.bytes, 0) || 1;
    return item.causes.map((cause) => ({ ...cause, item, time: (item.time * cause.bytes) / bytes }));
  });
  const root = nodeFor("");
  for (const [name, first, tensor] of plan.parameters) {
    Object.assign(nodeFor(word(name)), { tensor: plan.tensors[tensor], tiedTo: name === first ? null : word(first) });
    if (name === first) add(word(name), "bytes", plan.tensors[tensor].bytes);
  }
  plan.modules.map(word).forEach(nodeFor);
  for (const span of spans) if (span.phase !== "optimizer") add(span.module, "compute", span.time);
  for (const move of moves) add(move.name, "links", move.time);

  function collectiveTable(node) {
    const groups = new Map(), owner = node.tiedTo ? nodes.get(node.tiedTo) : node;
    for (const move of moves.filter((move) => lineage(nodes.get(move.name)).includes(owner))) {
      const cells = [`${move.item.kind} on ${move.item.axes}`, move.item.phase], key = cells.join();
      const group = groups.get(key) ?? { cells, bytes: 0, time: 0, sources: new Set() };
      groups.set(key, { ...group, bytes: group.bytes + move.bytes, time: group.time + move.time });
      group.sources.add(move.source);
    }
    const rows = [...groups.values()].map(({ cells, bytes, time, sources }) => (
      Object.assign(tableRow("td", "<<>>", [...cells, showBytes(bytes), showTime(time)]), { title: [...sources].join("\n") })));
    return rows.length ? element("div", "scroll", element("table", "", ...rows)) : element("p", "quiet", "No collectives");
  }

  function showDetail(node) {
    const { tensor } = node, parts = [element("h3", "", node.name || plan.model)];
    if (tensor) {
      const tie = node.tiedTo ? `, tied to ${node.tiedTo}` : "";
      parts.push(element("p", "quiet", `${tensor.text}, ${showBytes(tensor.bytes)} per rank${tie}`));
      const same = tensor.use === "as stored";
      parts.push(tensorPicture(same ? "Stored and used" : "Stored", tensor.stored));
      if (!same) parts.push(tensorPicture("Used", { ...tensor.used, text: `${tensor.used.text}, ${tensor.use}` }));
    } else {
      parts.push(element("p", "quiet", `${showBytes(node.bytes)} of parameters per rank, ${showTime(node.compute)} of compute`));
      for (const child of node.children.filter((child) => child.tensor).slice(0, 2)) {
        parts.push(tensorPicture(child.short, child.tensor.stored));
      }
    }
    document.getElementById("detail").replaceChildren(...parts, collectiveTable(node));
  }

  function matches(name, pieces) {
    let from = 0;
    return pieces.every((piece) => {
      const at = name.indexOf(piece, from);
      from = at + piece.length;
      return at >= 0;
    });
  }

  function row(node, open) {
    const blank = (amount, show) => (amount ? show(amount) : "");
    const made = tableRow("td", "<<>>>", [
      node.short, node.tensor?.stored.text ?? "",
      blank(node.bytes, showBytes), blank(node.compute, showTime), blank(node.links, showTime),
    ]);
    Object.assign(made, { title: node.name, tabIndex: 0, className: node === selected ? "selected" : "" });
    made.firstChild.dataset.mark = !node.children.length ? "" : open ? "\u25be" : "\u25b8";
    made.firstChild.style.paddingLeft = `${4 + 14 * node.depth}px`;
    made.onclick = () => {
      selected = node;
      node.open = !open;
      showDetail(node);
      showTree();
      tree.querySelector(".selected")?.focus({ preventScroll: true });
    };
    made.onkeydown = (event) => event.key === "Enter" && made.click();
    return made;
  }

  function showTree() {
    const query = search.value.trim().toLowerCase(), pieces = query.split("*"), shown = [];
    const hits = query ? [...nodes.values()].filter((node) => matches(node.name.toLowerCase(), pieces)) : [];
    const wanted = new Set(hits.flatMap(lineage));
    (function visit(node) {
      if (query && !wanted.has(node)) return;
      shown.push(node);
      if (query || node.open) node.children.forEach(visit);
    })(root);
    const header = tableRow("th", "<<>>>", ["", `stored on ${plan.axes.join(", ")}`, "per rank", "compute", "collectives"]);
    const rows = shown.slice(0, MOST_ROWS).map((node) => row(node, query || node.open));
    const left = shown.length - rows.length;
    const remark = left ? `${left} more rows; narrow the search` : rows.length ? "" : "No name matches";
    tree.replaceChildren(element("table", "", header, ...rows), element("p", "quiet", remark));
  }

  // Start at the largest parameter of the first repeated block, since that is what most of a model looks like.
  const tensors = [...nodes.values()].filter((node) => node.tensor), inBlocks = tensors.filter((node) => /\.\d+\./.test(node.name));
  let selected = (inBlocks.length ? inBlocks : tensors).reduce((best, node) => (best.tensor && best.bytes >= node.bytes ? best : node), root);
  for (const node of lineage(selected)) node.open = true;
  search.oninput = showTree;
  showTree();
  showDetail(selected);
})();
