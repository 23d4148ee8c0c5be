// The model's modules and parameters as a tree of nodes, each with the sums of all that is within it.
const nodes = new Map();

function nodeFor(name) {
  if (!nodes.has(name)) {
    const cut = name.lastIndexOf("."), parent = name ? nodeFor(name.slice(0, Math.max(0, cut))) : null;
    const node = { name, parent, short: name.slice(cut + 1) || plan.model, children: [], bytes: 0, compute: 0, once: 0, links: 0 };
    node.held = new Map(); // its bytes at each place along the pipeline's axis, of which `bytes` is the most
    node.depth = parent ? parent.depth + 1 : 0;
    parent?.children.push(node);
    nodes.set(name, node);
  }
  return nodes.get(name);
}

// The node, and then those around it.
const lineage = (node) => (node ? [node, ...lineage(node.parent)] : []);
// The node, and then all within it.
const subtree = (node) => [node, ...node.children.flatMap(subtree)];

// One for each tensor that a collective moves, over the whole step. A bucket's time is shared among its tensors by their bytes.
function movesIn(item) {
  const bytes = item.causes.reduce((sum, cause) => sum + cause.bytes, 0) || 1;
  return item.causes.map((cause) => {
    const share = (item.repeats * cause.bytes) / bytes;
    return { ...cause, item, bytes: item.repeats * cause.bytes, time: item.time * share, exposed: item.exposed * share };
  });
}
const moves = collectives.flatMap(movesIn), otherMoves = plan.otherCollectives.map(unpackCollective).flatMap(movesIn);

const root = nodeFor("");
(() => {
  function add(name, field, amount) {
    for (const node of lineage(nodeFor(name))) node[field] += amount;
  }

  function hold(name, { bytes, stored: { holders } }) {
    for (const node of lineage(nodeFor(name))) {
      for (const place of holders.length ? holders : [0]) {
        node.held.set(place, (node.held.get(place) ?? 0) + bytes);
        node.bytes = Math.max(node.bytes, node.held.get(place));
      }
    }
  }

  // A tied parameter has a node for each of its names, and counts under the first.
  for (const [name, firstName, tensor] of plan.parameters) {
    const node = nodeFor(word(name)), first = nodeFor(word(firstName));
    if (node === first) hold(node.name, plan.tensors[tensor]);
    node.tensor = plan.tensors[tensor];
    node.aliases = first.aliases ?? [];
    node.aliases.push(node);
  }
  plan.modules.map(word).forEach(nodeFor);
  const isOnce = ({ repeats }) => plan.microbatches > 1 && repeats === 1;
  for (const span of spans) if (span.phase !== "optimizer") add(span.module, isOnce(span) ? "once" : "compute", span.time);
  for (const move of moves) add(move.name, "links", move.time);
})();
