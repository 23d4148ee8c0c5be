// The tree of modules with its search box. It is one stop for Tab, and the arrow keys move within it.
(() => {
  const MOST_ROWS = 600, PAGE = 15;
  const SAVINGS = ["tight", "no-times", "no-placements", "wrapped"]; // classes that save width, the mildest first
  const tree = document.getElementById("tree"), search = document.getElementById("search");
  const browsing = new Set(); // the open nodes while there is no search
  let open = browsing, found = null, selected = firstSelection();
  let listed = [], rows = new Map();

  // The largest parameter of the first repeated block, since that is what most of a model looks like.
  function firstSelection() {
    const hasTimes = (node) => !plan.schedule || node.tensor.stored.holders.includes(plan.shownRank);
    const weights = [...nodes.values()].filter((node) => node.tensor && hasTimes(node));
    const inBlocks = weights.filter((node) => /\.\d+\./.test(node.name));
    let best = root;
    for (const node of inBlocks.length ? inBlocks : weights) if (best === root || node.bytes > best.bytes) best = node;
    return best;
  }

  // The selected row, or the first if a search has hidden that.
  const current = () => (rows.has(selected) ? selected : listed[0]);

  function row(node) {
    const blank = (amount, show) => (amount ? show(amount) : "");
    const isAlias = node.tensor && node.aliases[0] !== node;
    const made = tableRow("td", "<<>>>", [
      node.short, node.tensor?.stored.text ?? "", isAlias ? "tied" : blank(node.bytes, showBytes),
      blank(node.compute, showTime), blank(node.links, showTime),
    ]);
    made.title = node.name;
    made.classList.toggle("match", Boolean(found?.has(node)));
    made.style.setProperty("--depth", node.depth);
    made.setAttribute("aria-level", node.depth + 1);
    if (node.children.length) made.setAttribute("aria-expanded", open.has(node));
    made.addEventListener("click", () => toggle(node));
    return made;
  }

  function fit() {
    tree.classList.remove(...SAVINGS);
    for (const saving of SAVINGS) if (tree.scrollWidth > tree.clientWidth) tree.classList.add(saving);
  }

  function showRows() {
    const onTheWay = new Set([...(found ?? [])].flatMap(lineage));
    listed = [];
    (function visit(node, isWanted) {
      if (!isWanted && !onTheWay.has(node)) return;
      listed.push(node);
      if (open.has(node)) for (const child of node.children) visit(child, isWanted || found.has(node));
    })(root, !found);
    const shown = listed.slice(0, listed.indexOf(selected) + MOST_ROWS);
    rows = new Map(shown.map((node) => [node, row(node)]));
    const header = tableRow("th", "<<>>>", ["", `stored on ${plan.axes.join(", ")}`, "per rank", "compute", "collectives"]);
    const table = element("table", "", header, ...rows.values());
    table.setAttribute("role", "treegrid");
    table.setAttribute("aria-label", "Modules and parameters");
    tree.replaceChildren(table);
    if (shown.length < listed.length) {
      tree.append(element("p", "quiet", `${listed.length - shown.length} more rows; search, or go on with the down arrow`));
    }
    fit();
    markSelection();
  }

  function markSelection() {
    for (const [node, made] of rows) {
      made.setAttribute("aria-selected", node === selected);
      made.tabIndex = node === current() ? 0 : -1;
    }
    const made = rows.get(current());
    if (!made) return;
    // Only the tree scrolls, so that the page stays still while one types.
    const frame = tree.getBoundingClientRect(), at = made.getBoundingClientRect();
    const top = frame.top + tree.querySelector("th").offsetHeight, bottom = frame.top + tree.clientHeight;
    if (at.top < top) tree.scrollTop -= Math.ceil(top - at.top);
    else if (at.bottom > bottom) tree.scrollTop += Math.ceil(at.bottom - bottom);
  }

  function select(node) {
    selected = node;
    document.getElementById("detail").replaceChildren(...panelFor(node));
  }

  function goTo(node) {
    if (!node) return;
    select(node);
    if (rows.has(node)) markSelection();
    else showRows();
    rows.get(node).focus();
  }

  function toggle(node) {
    if (!open.delete(node)) open.add(node);
    selected = node;
    showRows();
    goTo(node);
  }

  function step(count) {
    goTo(listed[Math.max(0, Math.min(listed.length - 1, listed.indexOf(current()) + count))]);
  }

  function goIn() {
    if (!current().children.length) return;
    if (open.has(current())) step(1);
    else toggle(current());
  }

  function goOut() {
    if (current().children.length && open.has(current())) toggle(current());
    else goTo(current().parent);
  }

  function applySearch() {
    const query = search.value.trim(), matches = query ? findNodes(query) : [];
    found = query ? new Set(matches) : null;
    open = query ? new Set() : browsing;
    if (query && !matches.length) document.getElementById("detail").replaceChildren();
    else select(matches.length === 1 ? matches[0] : selected);
    for (const node of query ? matches : [selected]) {
      for (const outer of lineage(node.parent)) open.add(outer);
      if (matches.length === 1 || node.children.every((child) => child.tensor)) open.add(node);
    }
    let count = `${matches.length} matches`;
    if (matches.length < 2) count = matches.length ? "1 match" : "No name matches";
    document.getElementById("matches").textContent = query ? count : "";
    showRows();
  }

  function leaveSearch() {
    if (!found || found.has(selected)) goTo(listed.includes(selected) ? selected : listed[0]);
    else goTo(listed.find((node) => found.has(node)));
  }

  // A click on the header or the scroll bar focuses the tree itself, which may then have no rows.
  const withRows = (action) => () => {
    if (listed.length) action();
  };
  onKeys(tree, {
    ArrowDown: () => step(1),
    ArrowUp: () => step(-1),
    PageDown: () => step(PAGE),
    PageUp: () => step(-PAGE),
    Home: () => step(-Infinity),
    End: () => step(Infinity),
    ArrowRight: withRows(goIn),
    ArrowLeft: withRows(goOut),
    Enter: withRows(() => toggle(current())),
    " ": withRows(() => toggle(current())),
  });
  onKeys(search, { Enter: leaveSearch, ArrowDown: leaveSearch });
  search.addEventListener("input", applySearch);
  addEventListener("resize", fit);
  darkTheme.addEventListener("change", applySearch);
  applySearch();
})();
