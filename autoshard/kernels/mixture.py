"""A layer of experts as one op: it sorts the rows by expert, runs the model's own ops on them, and puts them back.

Each operand and result has a row for each token, a row for each slot, or an entry for each expert. The programs take
the rows' experts, the groups' offsets, and then the operands. Backward's goes on with what forward has kept.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Iterator, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autoshard.graph.mixture import EXPERT, SLOT, TOKEN
from autoshard.kernels import row_program
from autoshard.kernels.routing import DispatchRound, check_keys, rounds

_library = torch.library.Library("autoshard", "FRAGMENT")
_SHARING = "SymInt capacity, int ranks, str group"  # as `rounds` takes them
_library.define(f"experts(str spec, Tensor keys, Tensor[] operands, SymInt tokens, {_SHARING}) -> Tensor[]")
EXPERTS = torch.ops.autoshard.experts.default


class TensorSpec(NamedTuple):
    """Describes an operand or a result of a layer of experts."""

    kind: str
    shape: Sequence[int]  # without the rows, but with the experts
    dtype: str


class LayerSpec(NamedTuple):
    """Describes one call of a layer of experts. The kept rows follow forward's results, and backward's operands."""

    experts: int  # on this rank
    operands: Sequence[TensorSpec]  # backward's begin with forward's
    results: Sequence[TensorSpec]
    kept: Sequence[TensorSpec]
    program: str
    backward: bool
    # In backward: how many operands are forward's, and the program that makes the kept rows again from those.
    earlier: int = 0
    again: str = ""
    checks_keys: bool = False


@functools.lru_cache(maxsize=256)
def _read(text: str) -> LayerSpec:
    experts, *metas, program, backward, earlier, again, checks_keys = json.loads(text)
    operands, results, kept = ([TensorSpec(*meta) for meta in some] for some in metas)
    return LayerSpec(experts, operands, results, kept, program, backward, earlier, again, checks_keys)


def _empty(meta: TensorSpec, keys: Tensor, rows: int | None) -> Tensor:
    shape = meta.shape if rows is None else (rows, *meta.shape)
    return keys.new_empty(shape, dtype=getattr(torch, meta.dtype))


def _rows_of(meta: TensorSpec, keys: Tensor, tokens: int) -> int | None:
    return {TOKEN: tokens, SLOT: keys.shape[0], EXPERT: None}[meta.kind]


class _LayerCall:
    """Runs one call of a layer of experts, round by round."""

    def __init__(self, spec: LayerSpec, keys: Tensor, operands: Sequence[Tensor], tokens: int) -> None:
        self._spec, self._keys, self._operands, self._tokens = spec, keys, operands, tokens
        self._per_token = len(keys) // max(tokens, 1)
        self.results: list[Any] = [None] * len(spec.results)

    def _index(self, meta: TensorSpec, part: DispatchRound) -> Tensor:
        return part.slots // self._per_token if meta.kind == TOKEN else part.slots

    def _inputs(self, part: DispatchRound, positions: range) -> list[Tensor | None]:
        inputs: list[Tensor | None] = []
        for position in positions:
            meta, tensor = self._spec.operands[position], self._operands[position]
            if meta.kind != EXPERT:
                tensor = part.dispatch(tensor.index_select(0, self._index(meta, part)))
            inputs.append(tensor)
        return inputs

    def _run(
        self, text: str, part: DispatchRound, inputs: list[Any], metas: Sequence[TensorSpec]
    ) -> Iterator[tuple[int, Tensor]]:
        """A rank that gets no rows still takes part in the collectives, and in the same order."""
        program, rows, device = row_program.read(text), len(part.experts), self._keys.device
        if not rows:
            for position in program.order():
                meta = metas[position]
                yield position, _empty(meta, self._keys, None if meta.kind == EXPERT else 0).zero_()
            return
        every = torch.arange(self._spec.experts, device=device)
        inputs[:0] = part.experts, torch.searchsorted(part.experts, every, right=True, out_int32=True)
        yield from program.run(inputs, rows, device)

    def _deliver(self, position: int, part: DispatchRound, tensor: Tensor, is_whole: bool) -> None:
        meta, total = self._spec.results[position], self.results[position]
        if meta.kind == EXPERT:
            self.results[position] = tensor.contiguous() if total is None else total.add_(tensor)
            return
        if total is None:
            total = self.results[position] = _empty(meta, self._keys, _rows_of(meta, self._keys, self._tokens))
            if meta.kind == TOKEN or not is_whole:
                total.zero_()
        if meta.kind == SLOT:
            total.index_copy_(0, part.slots, part.combine(tensor))
        elif total.is_cpu:
            total.index_add_(0, self._index(meta, part), part.combine(tensor))
        else:  # where index_add_ would sum in another order in every run
            total.index_put_((self._index(meta, part),), part.combine(tensor), accumulate=True)

    def forward(self, part: DispatchRound, kept: list[Any], capacity: int, is_first: bool) -> None:
        """Only the first round's rows are kept."""
        spec, count = self._spec, len(self._spec.results)
        inputs = self._inputs(part, range(len(spec.operands)))
        for position, tensor in self._run(spec.program, part, inputs, (*spec.results, *spec.kept)):
            if position < count:
                self._deliver(position, part, tensor, capacity < 0)
            elif is_first and capacity < 0:
                kept[position - count] = tensor.contiguous()
            elif is_first:
                kept[position - count] = _empty(spec.kept[position - count], self._keys, capacity)
                kept[position - count][: len(tensor)] = tensor
            del tensor

    def backward(self, part: DispatchRound, capacity: int, is_first: bool) -> None:
        spec, count = self._spec, len(self._spec.operands)
        kept = [tensor[: len(part.experts)] for tensor in self._operands[count:]]
        inputs: list[Any] = list(self._operands[: spec.earlier])  # rows that travelled are among the kept ones
        if part.order is None or not is_first:
            inputs = self._inputs(part, range(spec.earlier))
        if not is_first:
            kept = [
                tensor for _, tensor in sorted(self._run(spec.again, part, list(inputs), spec.kept), key=itemgetter(0))
            ]
        inputs += [*self._inputs(part, range(spec.earlier, count)), *kept]
        kept.clear()
        for position, tensor in self._run(spec.program, part, inputs, spec.results):
            self._deliver(position, part, tensor, capacity < 0)
            del tensor


def _experts(
    text: str, keys: Tensor, operands: Sequence[Tensor], tokens: int, capacity: int, ranks: int, group: str
) -> list[Tensor]:
    spec = _read(text)
    if spec.checks_keys:
        check_keys(keys)
    call, kept = _LayerCall(spec, keys, operands, tokens), [None] * len(spec.kept)
    for number, part in enumerate(rounds(keys, spec.experts, capacity, ranks, group)):
        if spec.backward:
            call.backward(part, capacity, number == 0)
        else:
            call.forward(part, kept, capacity, number == 0)
    return call.results if spec.backward else call.results + kept


def _fake(text: str, keys: Tensor, operands: Sequence[Tensor], tokens: int, capacity: int, *rest: Any) -> list[Tensor]:
    spec = _read(text)
    results = [_empty(meta, keys, _rows_of(meta, keys, tokens)) for meta in spec.results]
    rows = keys.shape[0] if isinstance(capacity, int) and capacity < 0 else capacity
    return results if spec.backward else results + [_empty(meta, keys, rows) for meta in spec.kept]


_library.impl("experts", _experts, "CompositeExplicitAutograd")
torch.library.register_fake("autoshard::experts", _fake, lib=_library)
