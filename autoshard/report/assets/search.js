// Finds modules and parameters by name. Words may come in any order, and a star within a word stands for any text.
function findNodes(query) {
  const terms = query.toLowerCase().split(/\s+/).map((term) => term.split("*").filter(Boolean));
  const isDigit = (character) => character >= "0" && character <= "9";

  // Where the piece first ends, or -1. Numbers match whole, so that 1 does not find 17.
  function endOf(piece, name, from) {
    for (let at = name.indexOf(piece, from); at >= 0; at = name.indexOf(piece, at + 1)) {
      const end = at + piece.length;
      const cutsNumber = (isDigit(piece[0]) && isDigit(name[at - 1])) || (isDigit(piece.at(-1)) && isDigit(name[end]));
      if (!cutsNumber) return end;
    }
    return -1;
  }

  function contains(name, pieces) {
    let from = 0;
    for (const piece of pieces) {
      from = endOf(piece, name, from);
      if (from < 0) return false;
    }
    return true;
  }

  // All within a match have its name as a prefix, so they are not further matches.
  function outermost(node) {
    const name = node.name.toLowerCase();
    if (terms.every((pieces) => contains(name, pieces))) return [node];
    return node.children.flatMap(outermost);
  }

  return outermost(root);
}
