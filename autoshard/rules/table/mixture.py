"""A layer of experts: split by token with local routing, by expert, or by each expert's width.

A split by expert either exchanges the tokens by all-to-all, or masks other ranks' experts and leaves a pending sum.
"""

from __future__ import annotations

from autoshard.graph.ir import Node
from autoshard.graph.layout import REPLICATE, SUM
from autoshard.graph.mixture import EXPERT, SLOT, TOKEN
from autoshard.kernels.mixture import EXPERTS
from autoshard.rules.expert_shares import KEPT, emit_share, flops_of_a_row, operands_and_results, share_cost
from autoshard.rules.registry import rule
from autoshard.rules.rule import ChunkedDim, Dim, Factor, Role, Rule
from autoshard.rules.widths import width_of


@rule(EXPERTS)
def experts(node: Node) -> Rule:
    mixture, keys, _, backward = node.args
    (operands, results), slots, count = operands_and_results(node), Dim(0, mixture.per_token), mixture.offsets.shape[0]

    def factor(size: int, given: dict[str, Role], made: dict[str, Role], **flags: bool) -> Factor:
        ins = [given.get(kind, REPLICATE) for kind in (SLOT, *(kind for _, kind in operands))]
        return Factor(size, tuple(ins), tuple(made.get(kind, REPLICATE) for _, kind in results), **flags)

    rows: dict[str, Role] = {TOKEN: Dim(0), SLOT: slots, KEPT: slots}
    split: dict[str, Role] = {EXPERT: ChunkedDim(0)}
    tokens = keys.shape[0] // mixture.per_token
    factors = [  # in the order in which `expert_shares` numbers them
        factor(tokens, rows, rows | {EXPERT: SUM}),
        factor(tokens, rows | split, rows | split),
        factor(count, split, split | {TOKEN: SUM, SLOT: SUM}),
        factor(count, split, split, own=True, whole=not mixture.across_own),
    ]
    if width := width_of(mixture):
        ins, outs = ([width.roles.get(value, REPLICATE) for value, _ in pairs] for pairs in (operands, results))
        factors.append(Factor(width.size, (REPLICATE, *ins), tuple(outs)))
    flops = keys.shape[0] * flops_of_a_row((mixture.backward if backward else mixture.forward).nodes)
    private = 0 if backward else len(mixture.split[0])
    return Rule(tuple(factors), emit_share, "matmul", flops, private=private, cost=share_cost, same_on_rows=True)
