"""A layer of experts as one op: it sorts the rows by expert, runs the model's own ops on them, and puts them back.

Each operand and result has a row for each token, a row for each slot, or an entry for each expert. The programs take
the rows' experts, the groups' offsets, and then the operands. Backward's goes on with what forward has kept.
"""

from __future__ import annotations

import functools
import json
import math
from collections.abc import Callable, Iterator, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autoshard.graph.mixture import EXPERT, SLOT, TOKEN
from autoshard.kernels.routing import DispatchChunk, check_keys, rounds
from autoshard.kernels.row_program import RowProgram, eager_program

_library = torch.library.Library("autoshard", "FRAGMENT")
SCHEMA = "(str spec, Tensor keys, Tensor[] operands, SymInt tokens, SymInt capacity, int ranks, str group) -> Tensor[]"
_library.define("experts" + SCHEMA)
EXPERTS = torch.ops.autoshard.experts.default

ProgramReader = Callable[[str, torch.device], RowProgram]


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

    @property
    def row_bytes(self) -> int:
        """The size of the widest row that can travel."""
        metas = [meta for meta in (*self.operands, *self.results) if meta.kind != EXPERT]
        return max(math.prod(meta.shape) * getattr(torch, meta.dtype).itemsize for meta in metas)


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

    def __init__(
        self, spec: LayerSpec, read: ProgramReader, keys: Tensor, operands: Sequence[Tensor], tokens: int, capacity: int
    ) -> None:
        self._spec, self._read, self._keys, self._operands = spec, read, keys, operands
        self._tokens, self._per_token, self._capacity = tokens, len(keys) // max(tokens, 1), capacity
        self._is_first_round = True
        self.results: list[Any] = [None] * (len(spec.results) + (0 if spec.backward else len(spec.kept)))

    def run_round(self, chunks: Sequence[DispatchChunk]) -> None:
        """While a chunk is computed, the next one's rows are being sent, and the previous one's are returning."""
        returning: list[tuple[int, DispatchChunk, Tensor]] = []
        following = self._start_inputs(chunks[0])
        for number, chunk in enumerate(chunks, 1):
            inputs, following = following, self._start_inputs(chunks[number]) if number < len(chunks) else []
            earlier, returning = returning, []
            for position, tensor in self._compute(chunk, inputs):
                if position >= len(self._spec.results):
                    self._keep(position, chunk, tensor)
                elif self._spec.results[position].kind == EXPERT:
                    self._add_to_experts(position, chunk, tensor)
                elif len(chunks) > 1:
                    returning.append((position, chunk, chunk.start_combine(tensor)))
                else:
                    self._add_to_rows(position, chunk, chunk.start_combine(tensor))
                del tensor
            while earlier:
                self._add_to_rows(*earlier.pop(0))
        while returning:
            self._add_to_rows(*returning.pop(0))
        self._is_first_round = False

    def _index(self, meta: TensorSpec, chunk: DispatchChunk) -> Tensor:
        return chunk.slots // self._per_token if meta.kind == TOKEN else chunk.slots

    def _start_inputs(self, chunk: DispatchChunk) -> list[Any]:
        """Return the chunk's part of each operand, after starting to send the rows among them."""
        inputs: list[Tensor | None] = []
        are_kept = self._is_first_round and chunk.order is not None  # those of forward's rows that have travelled
        for position, (meta, tensor) in enumerate(zip(self._spec.operands, self._operands, strict=False)):
            if meta.kind == EXPERT:
                inputs.append(tensor[chunk.held])
            elif position < self._spec.earlier and are_kept:
                inputs.append(None)
            else:
                inputs.append(chunk.start_dispatch(tensor.index_select(0, self._index(meta, chunk))))
        return inputs

    def _compute(self, chunk: DispatchChunk, inputs: list[Any]) -> Iterator[tuple[int, Tensor]]:
        """Forward keeps the rows of the first round alone, so backward makes the others again."""
        spec, rows = self._spec, slice(chunk.start, chunk.start + len(chunk.experts))
        for position, meta in enumerate(spec.operands):
            if meta.kind != EXPERT and inputs[position] is not None:
                inputs[position] = chunk.finish_dispatch(inputs[position])
        if spec.backward and self._is_first_round:
            inputs += [tensor[rows] for tensor in self._operands[len(spec.operands) :]]
        elif spec.backward:
            inputs += map(itemgetter(1), sorted(self._run(spec.again, chunk, inputs[: spec.earlier], spec.kept)))
        return self._run(spec.program, chunk, inputs, (*spec.results, *spec.kept))

    def _run(
        self, text: str, chunk: DispatchChunk, inputs: list[Any], metas: Sequence[TensorSpec]
    ) -> Iterator[tuple[int, Tensor]]:
        """A rank that gets no rows still takes part in the collectives, and in the same order."""
        rows, device = len(chunk.experts), self._keys.device
        program, count = self._read(text, device), chunk.held.stop - chunk.held.start
        if not rows:
            for position in program.order:
                meta = metas[position]
                yield position, _empty(meta, self._keys, None if meta.kind == EXPERT else 0).zero_()
            return
        every = torch.arange(count, device=device)
        inputs[:0] = chunk.experts, torch.searchsorted(chunk.experts, every, right=True, out_int32=True)
        yield from program.run(inputs, rows, device)

    def _keep(self, position: int, chunk: DispatchChunk, rows: Tensor) -> None:
        if self._capacity < 0:
            self.results[position] = rows.contiguous()
        elif self._is_first_round:
            if self.results[position] is None:
                meta = self._spec.kept[position - len(self._spec.results)]
                self.results[position] = _empty(meta, self._keys, self._capacity)
            self.results[position][chunk.start : chunk.start + len(rows)] = rows

    def _add_to_experts(self, position: int, chunk: DispatchChunk, tensor: Tensor) -> None:
        """A tensor that the program itself has sized has an entry for each of the rank's experts, the chunk's first."""
        count = chunk.held.stop - chunk.held.start
        if not self._is_first_round:
            self.results[position][chunk.held].add_(tensor[:count])
        elif count == self._spec.experts:
            self.results[position] = tensor.contiguous()
        else:
            if self.results[position] is None:
                self.results[position] = _empty(self._spec.results[position], self._keys, None)
            self.results[position][chunk.held] = tensor[:count]

    def _add_to_rows(self, position: int, chunk: DispatchChunk, arriving: Tensor) -> None:
        meta, total, rows = self._spec.results[position], self.results[position], chunk.finish_combine(arriving)
        if total is None:
            total = self.results[position] = _empty(meta, self._keys, _rows_of(meta, self._keys, self._tokens))
            if meta.kind == TOKEN or self._capacity >= 0:
                total.zero_()
        if meta.kind == SLOT:
            total.index_copy_(0, chunk.slots, rows)
        elif total.is_cpu:
            total.index_add_(0, self._index(meta, chunk), rows)
        else:  # where index_add_ would sum in another order in every run
            total.index_put_((self._index(meta, chunk),), rows, accumulate=True)


def run_layer(
    read: ProgramReader,
    text: str,
    keys: Tensor,
    operands: Sequence[Tensor],
    tokens: int,
    capacity: int,
    ranks: int,
    group: str,
) -> list[Tensor]:
    """The last three arguments are those of `rounds`."""
    spec = _read(text)
    if spec.checks_keys:
        check_keys(keys)
    if spec.again and capacity >= 0:
        read(spec.again, keys.device)  # which may compile, so it must not wait for a rank's first overflow
    call = _LayerCall(spec, read, keys, operands, tokens, capacity)
    for chunks in rounds(keys, spec.experts, spec.row_bytes, capacity, ranks, group):
        call.run_round(chunks)
    return call.results


def fake_results(
    text: str, keys: Tensor, operands: Sequence[Tensor], tokens: int, capacity: int, *rest: Any
) -> list[Tensor]:
    spec = _read(text)
    results = [_empty(meta, keys, _rows_of(meta, keys, tokens)) for meta in spec.results]
    rows = keys.shape[0] if isinstance(capacity, int) and capacity < 0 else capacity
    return results if spec.backward else results + [_empty(meta, keys, rows) for meta in spec.kept]


_library.impl("experts", functools.partial(run_layer, eager_program), "CompositeExplicitAutograd")
torch.library.register_fake("autoshard::experts", fake_results, lib=_library)
