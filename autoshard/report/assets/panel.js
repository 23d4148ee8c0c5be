// The panel for a module or a parameter: how its weights are stored and used, and all that they make move.
function panelFor(node) {
  const MOST_WEIGHTS = 4, MOST_SOURCES = 3;
  const quiet = (text) => element("p", "quiet", text);
  const starred = (name) => name.split(".").map((part) => (/^\d+$/.test(part) ? "*" : part)).join(".");

  const holders = new Set(subtree(node).flatMap((inner) => inner.tensor?.stored.holders ?? []));
  const isElsewhere = holders.size > 0 && !holders.has(plan.shownRank);

  function describeWeight(weight) {
    const { tensor } = weight;
    let text = `${tensor.text}, ${showBytes(tensor.bytes)} per rank`;
    const tied = weight.aliases.filter((other) => other !== weight).map((other) => other.name);
    if (tied.length) text += `, tied to ${tied.slice(0, 2).join(", ")}`;
    if (tied.length > 2) text += ` and ${tied.length - 2} more`;
    const pattern = starred(weight.name);
    const alike = [...nodes.values()].filter((other) => other.tensor && other.bytes && starred(other.name) === pattern);
    if (alike.length > 1) {
      text += `; ${showBytes(alike.reduce((sum, other) => sum + other.bytes, 0))} for all ${alike.length} of ${pattern}`;
      if (plan.schedule) text += " over all stages";
    }
    const parts = [quiet(text), tensorPicture(tensor.moved ? "Stored" : "Stored and used", tensor.stored)];
    if (tensor.moved) parts.push(tensorPicture("Used", { ...tensor.used, text: `${tensor.used.text}, ${tensor.use}` }));
    if (tensor.splits) parts.push(element("p", "picture", element("b", "", "Products"), ` are split ${tensor.splits}`));
    if (tensor.once) parts.push(element("p", "picture", element("b", "", "Once a step"), ` it is ${tensor.once}`));
    return parts;
  }

  function describeModule() {
    const sums = [`${showBytes(node.bytes)} of parameters per rank`];
    let compute = `${showTime(node.compute)} of compute`;
    if (plan.microbatches > 1) compute += " per microbatch";
    if (node.once) compute += ` and ${showTime(node.once)} once a step`;
    if (plan.schedule) compute += ` on ${rankName(plan.shownRank)}`;
    if (!isElsewhere) sums.push(compute);
    if (subtree(node).some((inner) => inner.tensor && inner.aliases[0] !== inner)) sums[0] += " (tied ones count once)";
    const parts = [quiet(sums.join(", "))], weights = node.children.filter((child) => child.tensor);
    for (const weight of weights.slice(0, MOST_WEIGHTS)) parts.push(element("h4", "", weight.short), ...describeWeight(weight));
    if (weights.length > MOST_WEIGHTS) parts.push(quiet(`The tree has its ${weights.length - MOST_WEIGHTS} other parameters`));
    return parts;
  }

  // A weight's layout also decides which activations move, and those are listed under the modules that hold it.
  function movesOf() {
    const causes = new Set();
    for (const inner of subtree(node)) causes.add(inner.tensor ? inner.aliases[0].name : inner.name);
    if (node.tensor) for (const alias of node.aliases) causes.add(alias.parent.name);
    return (isElsewhere ? otherMoves : moves).filter((move) => causes.has(move.name));
  }

  function heading(what, moved) {
    const sources = [...new Set(moved.map((move) => move.source))].filter(Boolean);
    let text = sources.slice(0, MOST_SOURCES).join(", ");
    if (sources.length > MOST_SOURCES) text += ` and ${sources.length - MOST_SOURCES} more`;
    const title = node.tensor && what === "activations" ? "activations of its module" : what;
    const cell = element("th", "", element("b", "", title), text && ` at ${text}`);
    cell.colSpan = 4;
    return element("tr", "", cell);
  }

  function sums(moved) {
    const groups = new Map();
    for (const move of moved) {
      const name = `${move.item.kind} on ${move.item.axes}, ${move.item.phase}`;
      if (!groups.has(name)) groups.set(name, { bytes: 0, time: 0, exposed: 0 });
      for (const field of ["bytes", "time", "exposed"]) groups.get(name)[field] += move[field];
    }
    return [...groups].map(([name, { bytes, time, exposed }]) => (
      tableRow("td", "<>>>", [name, showBytes(bytes), showTime(time), showTime(exposed)])));
  }

  function collectiveTable() {
    if (isElsewhere && !otherMoves.length) return quiet(`The plan has collectives only for ${rankName(plan.shownRank)}`);
    const all = movesOf();
    if (!all.length) return quiet("No collectives");
    const table = element("table", "", tableRow("th", "<>>>", ["what moves", "bytes", "predicted", "exposed"]));
    for (const what of ["weights", "gradients", "activations"]) {
      const moved = all.filter((move) => move.what === what);
      if (moved.length) table.append(heading(what, moved), ...sums(moved));
    }
    return element("div", "scroll", table);
  }

  // A stage is named by its first and its last module, and has those that lie between them in the model.
  function describeStages() {
    if (!plan.schedule || !holders.size) return [];
    const order = subtree(root), [first, last] = [node, subtree(node).at(-1)].map((end) => order.indexOf(end));
    const ranks = plan.schedule.ranks.length, held = plan.schedule.stages.flatMap(([from, to], stage) => {
      const reaches = from && to && nodes.has(from) && nodes.has(to)
        && order.indexOf(nodes.get(from)) <= last && first <= order.indexOf(subtree(nodes.get(to)).at(-1));
      return reaches && holders.has(stage % ranks) ? [stage] : [];
    });
    const places = [...holders].sort((a, b) => a - b).map(rankName).join(", ");
    return [quiet(held.length ? `In stage${held.length > 1 ? "s" : ""} ${held.join(", ")}, on ${places}` : `On ${places}`)];
  }

  const about = node.tensor ? describeWeight(node) : describeModule();
  return [element("h3", "", node.name || plan.model), ...describeStages(), ...about, collectiveTable()];
}
