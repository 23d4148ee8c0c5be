"""Reuses the plan that an earlier launch found for the same graph, options and cost model.

The key is made from the traced graph, and not from the model's source. A trace can depend on things that no guard
sees, such as a file or a patched library, so only running the model shows that it computes what it did before.
"""

from __future__ import annotations

import dataclasses
import pickle
from collections.abc import Callable, Sequence

from autoshard.cache.folder import key_of
from autoshard.costs import CostModel
from autoshard.graph.sizes import hinted_sizes
from autoshard.options import Options
from autoshard.progress import Progress
from autoshard.report.plan import Plan
from autoshard.rules.analysis import GraphAnalysis

Solved = tuple[Plan, dict[str, str]]  # with the passes that failed, and their errors


def solve_cached(
    solve: Callable[[], Solved],
    graphs: Sequence[GraphAnalysis],
    options: Options,
    arguments: object,
    progress: Progress,
) -> Solved:
    """Return what `solve` returns, from the cache if it is there. `arguments` are the search's other arguments.

    A subclass of CostModel has Python code of its own, which no key can cover, so its plans are never cached.
    """
    if options.cache is None or type(options.cost_model) is not CostModel:
        return solve()
    progress("cache")
    name = f"{key_of(list(map(_describe_graph, graphs)), _describe_options(options), hinted_sizes(), arguments)}.plan"
    if (entry := options.cache.get(name)) is not None:
        plan, failed_passes = pickle.loads(entry)
        return dataclasses.replace(plan, timings=progress.timings), failed_passes
    solved = solve()
    options.cache.put(name, pickle.dumps(solved))
    return solved


def _describe_graph(analysis: GraphAnalysis) -> object:
    """What the ops compute and cost, and the names and source lines that a report shows."""
    joint, number = analysis.joint, {node: index for index, node in enumerate(analysis.joint.nodes)}
    distinct_ops = {signature: node for node, signature in analysis.signature.items()}.values()
    rules = [[field for field in vars(analysis.rules[node]).values() if not callable(field)] for node in distinct_ops]
    return (
        analysis.fingerprint,
        joint.device.type,
        rules,
        [(node.kwargs, analysis.flops[node]) for node in distinct_ops],
        [tuple(node.origin) for node in joint.nodes],
        [vars(item) | {"tensor": None} for item in joint.inputs],
        [vars(output) for output in joint.outputs],
        len(joint.ignored),
        [[(number.get(node), number.get(twin)) for node, twin in joint.twins.items()], list(joint.obstacles)],
        [(number.get(node), picks) for node, picks in analysis.pinned.items()],
    )


def _describe_options(options: Options) -> object:
    matrices = options.optimizer.matrices
    return vars(options) | {
        "cache": None,
        "cost_model": options.cost_model._figures(),
        "optimizer": (*options.optimizer[:-1], None if matrices is None else sorted(matrices)),
        "user_passes": len(options.user_passes),  # they run on the finished graphs
        "ignored_modules": len(options.ignored_modules),  # the graph has their calls
    }
