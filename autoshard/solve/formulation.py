"""The placement ILP.

    minimise    op times + optimizer step + redistributions + recomputation + communication that no compute can hide
    subject to  stored parameter bytes <= param_fraction
                memory <= budget: at the end of forward, in the optimizer step, and at each cut added later

`SearchSpace` has the variables. Shares (see `saving`) choose with them which gathered weights and activations are
kept for backward. Weight gathers and gradient reductions can overlap with compute, so most of their time goes into a
soft limit for their pass, against which that pass's compute counts.

With microbatches, the times are one microbatch's share of the step. With a pipeline, the memory is that of an even
share of the graph, on the rank that has the most microbatches in flight.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from autoshard.costs.optimizers import ParameterStep
from autoshard.graph.ir import Value, is_free
from autoshard.graph.layout import REPLICATE, SUM, local_numel, padded_shape
from autoshard.graph.sizes import Shape, concrete
from autoshard.solve.activations import saved_classes
from autoshard.solve.pricing import HIDING, Pricing, host_time
from autoshard.solve.saving import RecomputeClass, SavedClass, add_saving
from autoshard.solve.space import LayoutByChoice, ParameterClass, SearchSpace, StrategyByChoice
from autoshard_solver import Problem

_UNLIKELY = 0.01  # the weight of backward work for outputs that are not expected to get a gradient


class MoveClass(NamedTuple):
    """Identifies a class of redistributions that cost the same."""

    source: LayoutByChoice
    target: LayoutByChoice
    shape: Shape
    itemsize: int
    hidden: bool
    backward: bool
    no_gather: bool
    elsewhere: bool  # whether the tensor is off the mesh's device
    last: bool  # whether it takes a gradient to its parameter's layout


class MemoryCut(NamedTuple):
    """A memory cut is a linear term for the bytes in use at one moment, beside parameters and optimizer state."""

    terms: tuple[tuple[LayoutByChoice, Shape, float], ...]  # with the bytes per element
    constant: float


class Formulation:
    """States the placement ILP for any budget, after pricing every choice once.

    Op times come from `_table_times`, the optimizer step and first gathers from `_price_parameter`, redistributions
    from `_matrix`, and recomputation from `_tensors`. `problem` adds the limits on overlap, `limit_parameters` that
    on param_fraction, and `_limit_memory` those on memory.
    """

    def __init__(self, space: SearchSpace, pricing: Pricing, once: bool = False) -> None:
        """With `once`, all weights stay gathered between microbatches, and all gradients are reduced after the last."""
        self.space, self.pricing, self.options, self.analysis = space, pricing, space.options, space.analysis
        self.parameters = list(dict.fromkeys(space.stored.values()))
        self._overlap, self._once = pricing.overlap, once
        self._microbatches, self._stages = self.options.microbatches or 1, self.options.pipeline_ranks
        self._keeps_gradients = self.options.accumulation or (self._microbatches > 1 and not once)
        self._offloaded, self._offloaded_state = map(set, self.options.offloaded[:2])  # type: ignore[arg-type]
        self.numel = functools.cache(self._numel)
        self._times = functools.cache(self._table_times)
        self._costs = [np.zeros(size) for size in space.sizes]
        self._hiding = [[np.zeros(size) for size in space.sizes] for _ in range(2)]  # forward, backward
        weights: Counter[tuple[StrategyByChoice, bool]] = Counter()
        for node, table in space.strategies_of.items():
            weights[table, node.backward] += self._weight(node.results[0])  # type: ignore[assignment]
        for (table, backward), weight in weights.items():
            self._costs[table.variable] += weight * self._times(table)
            self._hiding[backward][table.variable] -= HIDING * weight * self._times(table)
        views, users = self.analysis.weights, self.analysis.users
        self._read_in_backward = {name for v, name in views.items() if any(u.backward for u in users.get(v, ()))}
        for stored in self.parameters:
            self._price_parameter(stored)
        self._edges = [(edge, count, count * self._matrix(edge)) for edge, count in self._count_edges().items()]

        for edge, count, _ in self._edges:
            if edge.last:
                self._costs[edge.source.variable] += count * self._adding(edge.source, edge.shape, edge.itemsize)

    def _adding(self, track: LayoutByChoice, shape: Shape, itemsize: int) -> np.ndarray:
        """Per choice, the time that it takes to add one microbatch's gradient to the earlier ones."""
        return np.array([self.pricing.addition(int(size), int(size)) for size in itemsize * self.numel(track, shape)])

    def _weight(self, value: Value) -> float:
        return _UNLIKELY if value in self.analysis.unused_output_grads else 1.0

    def _numel(self, track: LayoutByChoice, shape: Shape) -> np.ndarray:
        return np.array([local_numel(shape, layout, self.space.mesh) for layout in track.layouts], float)[track.index]

    def stored_bytes(self, stored: ParameterClass) -> np.ndarray:
        """Per choice, for all parameters of the class."""
        first = stored.items[0]
        return len(stored.items) * first.dtype.itemsize * self.numel(stored.storage, first.value.shape)

    def _padded(self, stored: ParameterClass) -> np.ndarray:
        """Per choice, whether `dtensor_params` needs a padded copy of the shard."""
        shape, track = stored.items[0].value.shape, stored.storage
        uneven = [padded_shape(shape, layout, self.space.mesh) != shape for layout in track.layouts]
        return np.array(uneven)[track.index] & self.options.dtensor_params

    def _table_times(self, table: StrategyByChoice) -> np.ndarray:
        rule, flops = self.analysis.rules[table.node], self.analysis.flops[table.node]
        times = {s: self.pricing.op(table.node, rule, flops, s) for s in set(table.strategies)}
        total = np.array([times[strategy] for strategy in table.strategies], float)
        values = (*table.node.operands, *table.node.results)
        for value, track in zip(values, (*table.operands, *table.results), strict=True):
            if value.device != self.analysis.joint.device and rule.kind != "view":
                total = total + host_time(value.dtype.itemsize) * self.numel(track, value.shape)
        return total

    def _gather_times(self, stored: ParameterClass) -> np.ndarray:
        value, storage, use = stored.items[0].value, stored.storage, stored.use
        moves = [(storage.layouts[a], use.layouts[b]) for a, b in zip(storage.index, use.index, strict=True)]
        times = np.array(
            [self.pricing.move(value.shape, value.dtype.itemsize, *move, True)[0] for move in moves], float
        )
        return times + self._transfer_times(stored)

    def _offloaded_share(self, stored: ParameterClass) -> float:
        return sum(item.name in self._offloaded for item in stored.items) / len(stored.items)

    def _transfer_times(self, stored: ParameterClass) -> np.ndarray | float:
        """Per choice, the mean time to bring one of the class's shards from the host."""
        if not (share := self._offloaded_share(stored)):
            return 0.0
        sizes = self.stored_bytes(stored) / len(stored.items)
        return share * np.array([self.pricing.collective("load", (), int(size)) for size in sizes])

    def _steps(self, stored: ParameterClass) -> Counter[ParameterStep]:
        """How the optimizer steps the class's parameters."""
        optimizer, offloaded, state = self.options.optimizer, self._offloaded, self._offloaded_state
        return Counter(
            optimizer.step(item.name, item.value.shape, item.dtype, item.name in offloaded, item.name in state)
            for item in filter(self.analysis.trains, stored.items)
        )

    def block_time(self, choices: Sequence[int]) -> float:
        """The mean time of a repeated block's forward pass."""
        blocks = self.analysis.blocks.all
        tables = [self.space.strategies_of.get(node) for block in blocks for node in block.nodes if not node.backward]
        return float(sum(self._times(table)[choices[table.variable]] for table in tables if table) / len(blocks))

    def _price_parameter(self, stored: ParameterClass) -> None:
        first, variable, count = stored.items[0], stored.use.variable, len(stored.items)
        if first.gradient is not None:
            numels = self.numel(stored.storage, first.value.shape)
            for step, alike in self._steps(stored).items():
                times = np.array([self.pricing.optimizer_step(int(numel), step) for numel in numels])
                self._costs[variable] += alike * times / self._microbatches
        if first.gradient is not None and self._microbatches > 1 and not self._once:
            self._costs[variable] += count * self._adding(stored.storage, first.value.shape, first.dtype.itemsize)
        if self._once:
            self._costs[variable] += count * self._gather_times(stored) / self._microbatches
            return
        users = self.analysis.users.get(first.value, ())
        again = self.options.reshard_after_forward is True and first.name in self._read_in_backward
        for backward in range(bool(users) + again):
            self._costs[variable] += (1 - self._overlap) * count * self._gather_times(stored)
            self._hiding[backward][variable] += self._overlap * count * self._gather_times(stored)

    def _reads(self) -> Iterator[tuple[Value, LayoutByChoice, bool]]:
        """Each value with a layout in which it is wanted, and whether that is in backward."""
        space, joint = self.space, self.analysis.joint
        for node, table in space.strategies_of.items():
            yield from ((v, track, node.backward) for v, track in zip(node.operands, table.operands, strict=True))
        yield from ((output.value, space.fixed(output.layout), False) for output in joint.outputs)
        for item in joint.inputs:
            layout = tuple(REPLICATE if placement == SUM else placement for placement in item.layout)
            home = space.stored[item].storage if item.kind == "parameter" else space.fixed(layout)
            gradient = None if item.kind == "parameter" and self.options.own_ranks > 1 else item.gradient
            yield from ((v, home, v is gradient) for v in (item.update, gradient) if v is not None)

    def _count_edges(self) -> dict[MoveClass, float]:
        space, analysis = self.space, self.analysis
        moves = {
            (v, space.layouts_of[v], shared_layout): v.node is not None and v.node.backward
            for v, shared_layout in space.shared_layouts.items()
        }
        for value, wanted, backward in self._reads():
            if not is_free(value):
                moves.setdefault((value, space.source(value, wanted), wanted), backward)
        for item in analysis.joint.parameters if self.options.own_ranks > 1 else ():
            if item.gradient is not None and not is_free(item.gradient):
                made = space.shared_layouts.get(item.gradient, space.layouts_of[item.gradient])
                moves[item.gradient, space.pending_mean(made), space.stored[item].storage] = True
        counts: dict[MoveClass, float] = {}
        homes = {item.gradient: space.stored[item].storage for item in analysis.joint.parameters}
        for (value, source, target), backward in moves.items():
            if source is not target:
                dtype = self.options.reduce_dtype(value.dtype) if value in analysis.gradient_only else value.dtype
                hidden = value in analysis.gradient_only or value in analysis.weights
                no_gather = backward and value in analysis.weights and self.options.reshard_after_forward is False
                elsewhere = value.device != analysis.joint.device
                last = self._once and value in homes and target is homes[value]
                edge = MoveClass(
                    source, target, value.shape, dtype.itemsize, hidden, backward, no_gather, elsewhere, last
                )
                counts[edge] = counts.get(edge, 0) + self._weight(value)
        return counts

    def _matrix(self, edge: MoveClass) -> np.ndarray:
        source, target = edge.source, edge.target
        matrix = np.zeros((len(source.layouts), len(target.layouts)))
        same = source.variable == target.variable
        for row, column in set(zip(source.index, target.index, strict=True)) if same else np.ndindex(matrix.shape):
            move = edge.shape, edge.itemsize, source.layouts[row], target.layouts[column], edge.hidden
            time, gathers = self.pricing.move(*move)
            ends = {source.layouts[row], target.layouts[column]}
            if edge.elsewhere and len(ends) > 1:
                time += host_time(edge.itemsize * sum(local_numel(edge.shape, end, self.space.mesh) for end in ends))
            matrix[row, column] = np.inf if gathers and edge.no_gather else time
        return matrix

    def problem(self, budget: float | None, cuts: Sequence[MemoryCut] = (), lean: bool = False) -> Problem:
        """With no budget, memory is left out. With `lean`, the limits are soft, and going over them outweighs time."""
        problem = Problem()
        for costs in self._costs:
            problem.add_node(costs)
        passes = [problem.add_limit("overlap", 0, overflow_cost=1) for _ in range(2)] if self._overlap else []
        for limit, amounts in zip(passes, self._hiding, strict=False):
            for variable, amount in enumerate(amounts):
                problem.add_usage(limit, variable, amount)
        in_passes = (
            [] if budget is None else self._limit_memory(problem, budget, cuts, lean, passes[1] if passes else None)
        )
        for edge, count, matrix in self._edges:
            usage = None
            if edge.last:  # its source is summed over the microbatches
                sizes = count * edge.itemsize * self.numel(edge.source, edge.shape) / self._stages
                for limit in in_passes:
                    problem.add_usage(limit, edge.source.variable, sizes)
                matrix = matrix / self._microbatches
            elif edge.hidden and passes:
                usage = {passes[edge.backward]: self._overlap * np.nan_to_num(matrix, posinf=0)}
                matrix = (1 - self._overlap) * matrix
            problem.add_edge(
                edge.source.variable, edge.target.variable, edge.source.index, edge.target.index, matrix, usage
            )
        return problem

    def limit_parameters(self, problem: Problem, most: float) -> None:
        limit = problem.add_limit("param_fraction", most)
        for stored in self.parameters:
            problem.add_usage(limit, stored.use.variable, self.stored_bytes(stored))

    def _limit_memory(
        self, problem: Problem, budget: float, cuts: Sequence[MemoryCut], lean: bool, overlap: int | None
    ) -> list[int]:
        """Returns the limits on the moments during the passes."""
        least = sum(self.stored_bytes(stored).min() for stored in self.parameters) + self._end_of_forward.constant
        steep = 1000 * sum(costs.max() for costs in self._costs) / max(least, budget, 1)

        def add(cut: MemoryCut, soft: bool) -> int:
            limit = problem.add_limit("memory_budget", budget - cut.constant, steep if soft else None)
            for stored in self.parameters:
                problem.add_usage(limit, stored.use.variable, self._resident(stored, cut is not stepping))
            for (track, shape, itemsize), count in Counter(cut.terms).items():
                problem.add_usage(limit, track.variable, count * itemsize * self.numel(track, shape))
            return limit

        trained = [
            i for i in self.analysis.joint.parameters if self.analysis.trains(i) and i.name not in self._offloaded
        ]
        gradients = tuple(
            (self.space.stored[item].storage, item.value.shape, item.dtype.itemsize / self._stages) for item in trained
        )
        stepping = MemoryCut(() if self._keeps_gradients else gradients, 0)
        add(stepping, lean or self._stages > 1)
        # The others are estimates, which must not rule out a plan that would fit.
        limits = [add(cut, True) for cut in (*cuts, self._end_of_forward)]
        add_saving(problem, self._tensors, limits[-1], overlap)
        return limits

    def _resident(self, stored: ParameterClass, in_passes: bool) -> np.ndarray:
        """Per choice, what a class of parameters takes throughout the passes, or else in the optimizer's step."""
        first = stored.items[0]
        state = sum(alike * step.state for step, alike in self._steps(stored).items() if not step.streamed)
        held = (1 + self._keeps_gradients * self.analysis.trains(first)) * (1 - self._offloaded_share(stored))
        size = (held + state / len(stored.items) + self._padded(stored)) * self.stored_bytes(stored)
        if self._once and in_passes:
            itemsize = first.value.dtype.itemsize * (self._gather_times(stored) > 0)
            size = size + len(stored.items) * itemsize * self.numel(stored.use, first.value.shape)
        return size / self._stages

    @functools.cached_property
    def _end_of_forward(self) -> MemoryCut:
        """The inputs and outputs, and room to work on the largest activation and the largest weight."""
        joint, mesh = self.analysis.joint, self.space.mesh
        given = [(item.value, item.layout) for item in joint.inputs if item.kind != "parameter"]
        given += [(output.value, output.layout) for output in joint.outputs]
        made = [
            n.results[0] for n in self.space.strategies_of if not n.backward and self.analysis.rules[n].kind != "view"
        ]
        largest = [
            max(values, key=lambda v: v.nbytes) for values in (made, [i.value for i in joint.parameters]) if values
        ]
        return MemoryCut(
            tuple((self.space.settled(value), value.shape, 2 * value.dtype.itemsize) for value in largest),
            sum(local_numel(value.shape, layout, mesh) * value.dtype.itemsize for value, layout in given),
        )

    def most_memory(self) -> float:
        """A bound on what any plan could need, under which the budget can be left out."""
        joint = self.analysis.joint
        state = sum(concrete(item.value.numel) * item.dtype.itemsize for item in joint.inputs) * (
            4 + self.options.optimizer_state
        )
        return state + sum(value.nbytes for node in joint.nodes for value in node.results)

    @functools.cached_property
    def _tensors(self) -> list[SavedClass]:
        weights: dict[Value, SavedClass] = {}
        for stored in () if self.options.reshard_after_forward or self._once else self.parameters:
            first, count, variable = stored.items[0], len(stored.items), stored.use.variable
            gather = self._gather_times(stored)
            copies = count * first.value.dtype.itemsize * self.numel(stored.use, first.value.shape) * (gather > 0)
            regather = RecomputeClass(variable, 0 * gather, 0 * gather)
            regather.add(count * gather, hidden=self._overlap, hides=0)
            tensor = SavedClass(variable, copies, regather if self.options.reshard_after_forward is None else None)
            weights.update((item.value, tensor) for item in stored.items)
        tensors = saved_classes(self.space, self.pricing, weights, self.numel, self._times)
        for tensor in tensors if self._microbatches < self._stages else ():
            tensor.bytes = tensor.bytes * self._microbatches / self._stages
        return tensors
