"""What the placement ILP knows of the activations that backward reads, and of the work that could make them again."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping

import numpy as np

from autoshard.graph.ir import Node, Value, is_free
from autoshard.graph.layout import local_numel
from autoshard.graph.sizes import Shape
from autoshard.solve.pricing import HIDING, Pricing
from autoshard.solve.saving import RecomputeClass, SavedClass
from autoshard.solve.space import LayoutByChoice, SearchSpace, StrategyByChoice


def saved_classes(
    space: SearchSpace,
    pricing: Pricing,
    weights: Mapping[Value, SavedClass],
    numel: Callable[[LayoutByChoice, Shape], np.ndarray],
    times: Callable[[StrategyByChoice], np.ndarray],
) -> list[SavedClass]:
    """With those of the gathered `weights`. `numel` and `times` give one entry for each choice."""
    analysis, folding = space.analysis, space.folding
    tensors: dict[Hashable, SavedClass] = {}
    works: dict[Hashable, RecomputeClass] = {}
    move_times: dict[Hashable, np.ndarray] = {}
    with_maker: set[SavedClass] = set()  # once it is set, a reader in another segment may still rule it out
    made = dict(weights)
    moved: dict[Value, SavedClass] = {}  # the copies in the layout of the first heavy op that reads a value
    reduced = {
        analysis.base(value): value
        for value in space.shared_layouts
        if any(space.layouts_of[value].pending) and value.numel == analysis.base(value).numel
    }

    def work_of(node: Node) -> RecomputeClass | None:
        return works.get((folding.kind[node], space.strategies_of[node])) if node in folding.segment else None

    def count(key: Hashable, value: Value, layouts: LayoutByChoice) -> SavedClass:
        size = value.dtype.itemsize * numel(layouts, value.shape)
        if (key, layouts) not in tensors:
            tensors[key, layouts] = SavedClass(layouts.variable, 0 * size)
        tensors[key, layouts].bytes += size
        return tensors[key, layouts]

    def read(value: Value, reader: Node, work: RecomputeClass | None) -> None:
        base = analysis.base(value)
        tensor = made.get(base)
        if tensor is None:
            return
        if reader.backward:
            tensor.needed = True
        elif work is not None:
            tensor.readers[work] = None
            if base.node is not None and folding.segment.get(base.node) != folding.segment.get(reader):
                tensor.maker = None

    def move(value: Value, reader: Node, layouts: LayoutByChoice) -> None:
        """Lowering saves the copy that the op read. Making that again is a move from the leanest layout."""
        key = "moved", folding.value_kind(value)
        tensor = moved[value] = count(key, value, layouts)
        if (key, layouts) not in move_times:
            move_times[key, layouts] = _move_times(value, space.settled(value), layouts, pricing)
            tensor.maker = RecomputeClass(layouts.variable, 0 * tensor.bytes, 0 * tensor.bytes)
        assert tensor.maker is not None
        tensor.maker.add(move_times[key, layouts], hidden=0, hides=0)
        read(value, reader, tensor.maker)

    for node, table in space.strategies_of.items():
        rule = analysis.rules[node]
        if rule.kind == "view":
            continue
        if not node.backward and node in folding.segment:
            if (key := (folding.kind[node], table)) not in works:
                works[key] = RecomputeClass(table.variable, 0 * times(table), 0 * times(table))
            works[key].add(times(table), hidden=0, hides=HIDING)
        for value, layouts in zip(node.operands, table.operands, strict=True):
            is_activation = value not in analysis.weights and not is_free(value) and analysis.base(value) in made
            if rule.heavy and is_activation and not node.backward and value not in moved:
                move(value, node, layouts)
            if not (rule.heavy and value in moved):
                read(value, node, work_of(node))
            elif node.backward:
                moved[value].needed = True
            elif work := work_of(node):
                moved[value].readers[work] = None
        for value in node.results if not node.backward else ():
            held = reduced.get(value, value)
            made[value] = count(folding.value_kind(value), held, space.settled(held))
            if made[value] not in with_maker:
                with_maker.add(made[value])
                made[value].maker = work_of(node)
    return [*dict.fromkeys(weights.values()), *tensors.values()]


def _move_times(value: Value, sources: LayoutByChoice, targets: LayoutByChoice, pricing: Pricing) -> np.ndarray:
    """For each choice of the target, from the cheapest of the sources that take the least memory."""
    sizes = [local_numel(value.shape, layout, pricing.mesh) for layout in sources.layouts]
    leanest = [layout for layout, size in zip(sources.layouts, sizes, strict=True) if size == min(sizes)]
    times = [
        min(pricing.move(value.shape, value.dtype.itemsize, source, target, False)[0] for source in leanest)
        for target in targets.layouts
    ]
    return np.array(times, float)[targets.index]
