"""Checks a rule numerically: runs each of its strategies on simulated shards, and compares with the whole op."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from autoshard.errors import AutoshardError
from autoshard.graph.builder import RankBuilder
from autoshard.graph.ir import Node, Value
from autoshard.graph.layout import MAX, MIN, PENDING, SUM, Layout, Shard
from autoshard.graph.sizes import Shape
from autoshard.rules.emit_context import Pick, Strategy
from autoshard.rules.expansion import strategy_for
from autoshard.rules.rule import Rule, emit

Rank = tuple[int, ...]  # a coordinate on each mesh axis
_COMBINE: dict[Any, Any] = {SUM: torch.add, MAX: torch.maximum, MIN: torch.minimum}


class SampleCall:
    """Runs an op once on real tensors, and keeps its node, its operands and its results."""

    def __init__(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.operands: list[Tensor] = []
        described = tuple(map(self._describe, args)), {key: self._describe(item) for key, item in kwargs.items()}
        self.node = Node(op, *described, [])
        returned = _call(self.node, self.operands)
        if not isinstance(returned, Tensor):
            self.node.slots = tuple(slot for slot, item in enumerate(returned) if isinstance(item, Tensor))
        self.results = _tensors(self.node, returned)
        self.node.results = [_value(tensor) for tensor in self.results]

    def _describe(self, item: Any) -> Any:
        if isinstance(item, Tensor):
            self.operands.append(item.detach())
            return _value(item)
        return [self._describe(element) for element in item] if isinstance(item, list | tuple) else item


def _value(tensor: Tensor) -> Value:
    return Value(tuple(tensor.shape), tensor.dtype, tensor.device)


def _call(node: Node, operands: Sequence[Tensor]) -> Any:
    args, kwargs = node.bind(operands)
    return node.target(*args, **kwargs)


def _tensors(node: Node, returned: Any) -> list[Tensor]:
    return [returned] if node.slots is None else [returned[slot] for slot in node.slots]


def check(example: SampleCall, rule: Rule) -> int:
    """Returns how many strategies share out the work. Of a random op, only the shapes are compared."""
    generator = torch.Generator().manual_seed(0)
    # A factor that neither 2 nor 3 divides gets a mesh of its own.
    odd = {_least_divisor(factor.size) for factor in rule.factors if factor.size > 1 and not factor.whole} - {2, 3}
    checked = 0
    for mesh in [(2,), (3,), (2, 2), *((ranks,) for ranks in sorted(odd))]:
        builder = RankBuilder(example.node.results[0].device, mesh)
        for strategy in _strategies(example.node, rule, mesh):
            try:
                _check_strategy(example, rule, strategy, builder, generator)
            except Exception as error:
                raise AutoshardError(
                    f"The rule for {example.node.target} is wrong on a mesh of shape {mesh}, under the strategy that "
                    f"takes {_text(example.node.operands, strategy.operands)} and gives "
                    f"{_text(example.node.results, strategy.results)}: {error}\nIf the op cannot be split that way, "
                    "mark the dimension as whole, or the operand as not linear."
                ) from error
            checked += any(strategy.picks)
    return checked


def _least_divisor(size: int) -> int:
    return next(ranks for ranks in range(2, size + 1) if not size % ranks)


def _text(values: Sequence[Value], layouts: Sequence[Layout]) -> str:
    texts = [", ".join(f"pending {p}" if p in PENDING else str(p) for p in layout) for layout in layouts]
    return "; ".join(f"{value} as ({text})" for value, text in zip(values, texts, strict=True)) or "nothing"


def _strategies(node: Node, rule: Rule, mesh: Shape) -> Iterator[Strategy]:
    """Each factor in the largest block and the smallest, and on a mesh of one axis in a block between them too."""
    ranks = mesh[0]
    options: list[Pick] = [None]
    for index, factor in enumerate(rule.factors):
        largest = factor.size // ranks
        between = [largest // _least_divisor(largest)] if largest > 1 and len(mesh) == 1 else []
        options += [(index, block) for block in sorted({largest, min(largest, 1), *between}, reverse=True)]
    for picks in itertools.product(options, repeat=len(mesh)):
        if (len(mesh) == 1 or all(picks)) and (strategy := strategy_for(node, rule, picks, mesh)):
            yield strategy


def _check_strategy(
    example: SampleCall, rule: Rule, strategy: Strategy, builder: RankBuilder, generator: torch.Generator
) -> None:
    mesh = builder.mesh
    shards = [_spread(*pair, mesh, generator) for pair in zip(example.operands, strategy.operands, strict=True)]
    ranks = list(itertools.product(*map(range, mesh)))
    operands = [_value(pieces[ranks[0]]) for pieces in shards]
    builder.nodes = []
    results = emit(builder, example.node, rule, strategy, operands)
    made: dict[Rank, list[Tensor]] = {}
    for number, rank in enumerate(ranks):
        known = {value: _restride(pieces[rank], number) for value, pieces in zip(operands, shards, strict=True)}
        known |= {v: torch.tensor([at], device=v.device) for v, at in zip(builder.coordinates, rank, strict=True)}
        for node in builder.nodes:
            returned = _tensors(node, _call(node, [known[operand] for operand in node.operands]))
            if [(tuple(t.shape), t.dtype) for t in returned] != [(v.shape, v.dtype) for v in node.results]:
                raise ValueError(f"on the shards, {node.target} returns {[*map(_value, returned)]}, not {node.results}")
            known.update(zip(node.results, returned, strict=True))
        made[rank] = [known[result] for result in results]
    if _is_random(example.node, rule):
        return
    tensors = (*example.operands, *example.results)
    epsilon = max((torch.finfo(t.dtype).eps for t in tensors if t.is_floating_point() or t.is_complex()), default=0)
    for index, (whole, layout) in enumerate(zip(example.results, strategy.results, strict=True)):
        groups: dict[Rank, list[Tensor]] = {}
        for rank in ranks:
            first = tuple(0 if placement in PENDING else at for placement, at in zip(layout, rank, strict=True))
            groups.setdefault(first, []).append(made[rank][index])
        combine = next((_COMBINE[placement] for placement in layout if placement in _COMBINE), torch.add)
        for rank, terms in groups.items():
            _compare(functools.reduce(combine, terms), _shard(whole, layout, mesh, rank), index, epsilon)


def _is_random(node: Node, rule: Rule) -> bool:
    return rule.random or torch.Tag.nondeterministic_seeded in node.target.tags


def _compare(actual: Tensor, expected: Tensor, index: int, epsilon: float) -> None:
    if torch.equal(actual, expected):
        return
    if actual.is_floating_point() or actual.is_complex():
        # Sums are reordered, so errors go with the size of the terms, for which the largest result stands.
        scale = max(expected.abs().nan_to_num(0, 0, 0).max().item(), 1)
        tolerance = min(epsilon**0.6, 0.05) * scale
        if torch.allclose(actual, expected, rtol=0, atol=tolerance, equal_nan=True):
            return
    wrong = int((actual != expected).sum())
    raise ValueError(f"result {index} differs from that of the whole op, in {wrong} of {actual.numel()} elements.")


def _shard(tensor: Tensor, layout: Layout, mesh: Shape, rank: Rank) -> Tensor:
    """Follows the definition of `Shard`, independently of the code that lowers it."""
    held: dict[int, Sequence[int]] = {}
    for placement, ranks, at in zip(layout, mesh, rank, strict=True):
        if isinstance(placement, Shard):
            indices = held.get(placement.dim, range(tensor.shape[placement.dim]))
            held[placement.dim] = [index for index in indices if index // placement.block % ranks == at]
    for dim, indices in held.items():
        tensor = tensor.index_select(dim, torch.tensor(indices, device=tensor.device))
    return tensor


def _spread(tensor: Tensor, layout: Layout, mesh: Shape, generator: torch.Generator) -> dict[Rank, Tensor]:
    """What each rank holds. A pending sum has uneven terms of both signs."""
    terms: dict[Rank, Tensor] = {(): tensor}
    for placement, ranks in zip(layout, mesh, strict=True):
        wider = {}
        for rank, rest in terms.items():
            for at in range(ranks):
                term = rest
                if placement == SUM and at < ranks - 1:
                    term = (torch.randn(tensor.shape, generator=generator) * 2).to(tensor)
                    rest = rest - term
                wider[*rank, at] = term
        terms = wider
    return {rank: _shard(term, layout, mesh, rank) for rank, term in terms.items()}


def _restride(tensor: Tensor, variant: int) -> Tensor:
    """The same values: contiguous, then reversed in memory with gaps, then with dimension 1 last, then with gaps."""
    variant %= 4
    if not variant or not tensor.ndim:
        return tensor.contiguous()
    dims = list(range(tensor.ndim))
    order = {1: dims[::-1], 2: dims[:1] + dims[2:] + dims[1:2], 3: dims}[variant]
    stored = tensor.permute(order).contiguous()
    if variant != 2:
        stored = torch.stack([torch.zeros_like(stored), stored], -1)[..., 1]
    return stored.permute([order.index(dim) for dim in dims])
