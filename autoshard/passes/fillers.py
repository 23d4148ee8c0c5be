"""Hides the collectives of activations behind matrix products that do not need them.

In backward, nothing waits for a weight's gradient, so its product can be put off until a collective is under way. An
activation that is gathered again can start early.
"""

from __future__ import annotations

from collections.abc import Sequence

from autoshard.graph.ir import Node, Value, users_of
from autoshard.lower.local import buffer_bytes, is_call, is_comm
from autoshard.passes.bucket import BucketPolicies
from autoshard.passes.chunks import PRODUCTS, is_worth_hiding
from autoshard.passes.motion import move_earlier


def _to_hide(node: Node, links: BucketPolicies) -> float:
    """The arithmetic that takes as long as the collective."""
    return buffer_bytes(node) * links[node.target[:2]].flops_per_byte


def _is_product(node: Node) -> bool:
    return node.target in PRODUCTS and bool(node.note.flops)


def start_early(nodes: Sequence[Node], links: BucketPolicies) -> tuple[list[Node], set[Node]]:
    """Moves each collective in front of the product before it, if it does not need that. Also returns those."""
    after: dict[Value, int] = {}  # the position of the last heavy op or collective that a value depends on
    targets, latest = {}, -1
    for position, node in enumerate(nodes):
        needs = max((after.get(value, -1) for value in node.operands), default=-1)
        if (
            is_worth_hiding(node, links)
            and needs < latest
            and (nodes[latest].note.flops or 0) >= _to_hide(node, links) / 2
        ):
            targets[position], latest = latest, -1
        if _is_product(node):
            latest = position
        after.update(
            dict.fromkeys(node.results, position if _is_product(node) or is_comm(node) or is_call(node) else needs)
        )
    return move_earlier(nodes, targets), {nodes[position] for position in targets}


def fill_with_weight_gradients(nodes: Sequence[Node], links: BucketPolicies, hidden: set[Node]) -> list[Node]:
    """Puts the products whose results only leave the graph behind the next collectives, which join `hidden`."""
    users, leaving = users_of(nodes), set[Node]()
    for node in reversed(nodes):
        if (node.is_view or _is_product(node)) and not is_comm(node):
            readers = [user for value in node.results for user in users.get(value, ())]
            if all(reader in leaving and reader.is_view for reader in readers):
                leaving.add(node)
    exposed = [node for node in nodes if is_worth_hiding(node, links) and node not in hidden]
    out: list[Node] = []
    waiting: list[list[Node]] = []  # each product with the views of its result
    for node in nodes:
        owner = next((ops for ops in waiting if any(v in op.results for op in ops for v in node.operands)), None)
        if owner is not None:
            owner.append(node)
        elif node in leaving and _is_product(node) and node.backward and exposed:
            waiting.append([node])
        else:
            out.append(node)
        if exposed and node is exposed[0]:
            left = _to_hide(exposed.pop(0), links)
            while waiting and (left > 0 or not exposed):
                left -= waiting[0][0].note.flops or 0
                out += waiting.pop(0)
            if left < _to_hide(node, links) / 2:
                hidden.add(node)
    return out
