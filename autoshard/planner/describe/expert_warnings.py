"""Warns of experts that give the right result, but much more slowly than the user would expect."""

from __future__ import annotations

import math

import torch

from autoshard.graph.ir import Node, Origin
from autoshard.graph.mixture import is_grouped_product
from autoshard.kernels.mixture import EXPERTS
from autoshard.options import Options
from autoshard.report.words import show_source, some
from autoshard.rules.analysis import GraphAnalysis


def expert_warnings(analysis: GraphAnalysis, options: Options) -> list[str]:
    """At most one message for each problem, however many layers have it."""
    forward = [node for node in analysis.joint.nodes if not node.backward]
    messages = []
    unrecognised = list(filter(is_grouped_product, forward))
    if unrecognised and math.prod(options.whole_mesh) > 1:
        obstacle = analysis.joint.obstacles.get(unrecognised[0].origin)
        cause = ""
        if obstacle is not None and is_grouped_product(obstacle):
            cause = " Its rows or its offsets are not known to follow from one sort of the router's keys."
        elif obstacle is not None:
            cause = f" The op in the way is {obstacle.target} in {_show_place(obstacle.origin)}."
        messages.append(
            f"The grouped matrix product in {_show_place(unrecognised[0].origin)} is not part of a layer of experts "
            f"that autoshard recognises.{cause} The results are right, but there is no expert parallelism for "
            f"{_show_modules(unrecognised)}. To get it, sort the rows by expert, take the offsets from plain counts of "
            "the keys, and use only ops that treat each row by itself until the rows are put back."
        )
    in_float32 = [node for node in forward if torch.float32 in _expert_dtypes(node)]
    products = (node for node in forward if analysis.rules[node].kind == "matmul" and not _expert_dtypes(node))
    if in_float32 and any(node.results[0].dtype in (torch.bfloat16, torch.float16) for node in products):
        messages.append(
            f"The experts of {_show_modules(in_float32)} compute in float32, while other matrix products use 16 bits. "
            "Autocast, and so Trainer's bf16=True, does not reach grouped products, which in float32 run expert by "
            "expert and several times slower. Pass mixed_precision=MixedPrecisionPolicy(torch.bfloat16, torch.float32)"
            " among autoshard's options, or load the model in bfloat16."
        )
    return messages


def _expert_dtypes(node: Node) -> set[torch.dtype]:
    """The dtypes of the grouped products that the op runs."""
    inner = node.args[0].forward.nodes if node.target is EXPERTS else [node]
    return {product.operands[0].dtype for product in inner if is_grouped_product(product)}


def _show_place(origin: Origin) -> str:
    return (origin.module or "the model") + (f" ({show_source(origin.source)})" if origin.source else "")


def _show_modules(nodes: list[Node]) -> str:
    return some((node.origin.module or "the model" for node in nodes), 2)
