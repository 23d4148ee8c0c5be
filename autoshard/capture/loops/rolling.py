"""Finds the stretches of a tape that repeat one body, and states each as a function of the windows that it touches.

A stretch is rolled only if running that function in a loop is the same as making the calls. Anything else is refused,
and those calls are traced one by one.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from autoshard.capture.blocks.boundary import TensorMeta
from autoshard.capture.loops.arguments import ALL, map_leaves, put_together
from autoshard.capture.loops.tape import CallMode, Tape, TapedCall, TapedTensor
from autoshard.graph.loop import FIRST_COUNT, Affine, Window, WindowPart, are_disjoint

LEAST_ITERATIONS = 8  # in a stretch
# How many iterations to leave out at the start and at the end. The last is always left out, because Python still has
# its variables. Others may have a state of another dtype, or slices so short that they broadcast.
_MARGINS = ((0, 1), (1, 1), (2, 3))


class NotRollableError(Exception):
    """Signals that the iterations differ in a way that a loop cannot state."""


@dataclass(frozen=True)
class _FromStep:
    """Refers to a result of an earlier call in the same iteration."""

    step: int
    slot: int


@dataclass(frozen=True)
class _FromArray:
    """Refers to a window of one of the loop's arrays."""

    array: int
    window: Window = ()


@dataclass(eq=False)
class LoopArray:
    """A loop array is a tensor that outlives an iteration. It has a `source` before the loop, or starts empty."""

    form: TensorMeta
    source: TapedTensor | None
    is_written: bool = False
    is_mutated: bool = False  # whether the model writes to the source itself, in place
    entries: list[TapedTensor] = field(default_factory=list)  # the results that it holds after the loop


class _BodyStep(NamedTuple):
    """Describes one call of a loop's body, with references for its tensors and an Affine for each changing integer."""

    number: int
    func: Callable[..., Any]
    arguments: Any
    mode: CallMode


class LoopIterations:
    """A stretch is `count` iterations of `period` taped calls each. It raises NotRollableError if they are no loop."""

    def __init__(self, tape: Tape, start: int, period: int, count: int) -> None:
        self._tape, self.start, self._period, self.end = tape, start, period, start + period * count
        self.counters = range(FIRST_COUNT, FIRST_COUNT + count)
        self.first = tape.calls[start : start + period]  # the first iteration
        self.sites = {site for call in self.first for site in (call.site, call.view_site)}
        self.arrays: list[LoopArray] = []
        self.reads: list[tuple[int, Window]] = []
        self.writes: list[tuple[int, Window, _FromStep | _FromArray]] = []
        self.hoisted: list[TapedCall] = []  # the calls that give the same in each iteration, and so run before the loop
        self.steps: list[_BodyStep] = []
        self.counts = False  # whether the body itself depends on the counter
        self._numbers: dict[Hashable, int] = {}  # of the arrays
        self._hoisted: dict[_FromStep, TapedTensor] = {}
        self._roots: dict[_FromStep, _FromArray] = {}  # of the results that are views of a window
        self._mutated: dict[_FromArray, None] = {}
        self._carried: dict[_FromStep, int] = {}
        columns = [self._column(step) for step in range(period)]
        for step, leaves in enumerate(columns):
            self._add_step(step, leaves)
        self._add_writes()
        self._check_memory()

    def _calls(self, step: int) -> list[TapedCall]:
        return self._tape.calls[self.start + step : self.end : self._period]

    def _entries(self, made: _FromStep) -> list[TapedTensor]:
        return [call.results[made.slot] for call in self._calls(made.step)]  # type: ignore[misc]

    def _column(self, step: int) -> list[Any]:
        """What each leaf of a call is over all iterations."""
        return [self._leaf(leaves) for leaves in zip(*(call.leaves for call in self._calls(step)), strict=True)]

    def _leaf(self, leaves: Sequence[Any]) -> Any:
        first = leaves[0]
        if type(first) is int:
            slope = leaves[1] - first
            if any(after - before != slope for before, after in itertools.pairwise(leaves)):
                raise NotRollableError("an integer does not change linearly")
            return Affine(slope, first - slope * FIRST_COUNT) if slope else first
        if type(first) is not TapedTensor or all(leaf is first for leaf in leaves):
            if type(first) is TapedTensor and first.position >= self.start:
                raise NotRollableError("all iterations read a result of the first")
            return first
        lag = first.position < self.start
        made = _FromStep(leaves[lag].position - self.start, leaves[lag].slot)
        if not 0 <= made.step < self._period or made.slot >= len(self.first[made.step].results):
            raise NotRollableError("each iteration reads another tensor")
        entries = self._entries(made)
        if any(leaf is not entry for leaf, entry in zip(leaves[lag:], entries, strict=False)):
            raise NotRollableError("a tensor comes from neither this iteration nor the one before")
        return self._carry(made, first, entries) if lag else made

    def _carry(self, made: _FromStep, initial: TapedTensor, entries: list[TapedTensor]) -> _FromArray:
        if made not in self._carried:
            self._check_passed_on([initial, *entries])
            self._carried[made] = len(self.arrays)
            self.arrays.append(LoopArray(initial.form, initial, is_written=True, entries=entries[-1:]))
        if self.arrays[self._carried[made]].source is not initial:
            raise NotRollableError("a state has two initial values")
        return _FromArray(self._carried[made])

    def _check_passed_on(self, entries: Sequence[TapedTensor]) -> None:
        """Tensors that leave an iteration are passed on by value, so nothing may change them afterwards."""
        if any(entry.form is not entries[0].form and entry.form.key() != entries[0].form.key() for entry in entries):
            raise NotRollableError("a tensor that leaves an iteration changes its shape")
        for entry in entries:
            finished = self.start if entry.born < self.start else self._end_of_iteration(entry.born)
            if self._tape.mutations.get(entry.storage, -1) >= finished:
                raise NotRollableError("a tensor is changed after its iteration")

    def _end_of_iteration(self, position: int) -> int:
        return position - (position - self.start) % self._period + self._period

    def _is_constant(self, entry: TapedTensor) -> bool:
        return self._tape.mutations.get(entry.storage, -1) < self.start

    def _leaves_iteration(self, made: _FromStep) -> bool:
        """Whether it is read later than as the next iteration's state."""
        entries, is_state = self._entries(made), made in self._carried
        return any(
            entry.is_held or entry.last_read >= self._end_of_iteration(entry.position) + is_state * self._period
            for entry in (entries[:-1] if is_state else entries)
        ) or (is_state and any(entry.last_read >= self.end for entry in entries[:-1]))

    def _array(self, source: TapedTensor) -> int:
        if source not in self._numbers:
            self._numbers[source] = len(self.arrays)
            self.arrays.append(LoopArray(source.form, source))
        return self._numbers[source]

    def _add_step(self, step: int, leaves: list[Any]) -> None:
        call = self.first[step]
        leaves = [self._hoisted.get(leaf, leaf) if type(leaf) is _FromStep else leaf for leaf in leaves]
        made = {_FromStep(step, slot): entry for slot, entry in enumerate(call.results) if entry is not None}
        if not call.behaviour.mutates and not any(type(leaf) in (_FromStep, _FromArray, Affine) for leaf in leaves):
            tensors = [*(leaf for leaf in leaves if type(leaf) is TapedTensor), *made.values()]
            stays_inside = not any(item in self._carried or self._leaves_iteration(item) for item in made)
            if stays_inside and all(map(self._is_constant, tensors)):
                self.hoisted.append(call)
                self._hoisted |= made
                return
        is_window = call.is_indexing and type(leaves[0]) is TapedTensor
        leaves = [_FromArray(self._array(leaf)) if type(leaf) is TapedTensor else leaf for leaf in leaves]
        args, kwargs = put_together(call.template, iter(leaves))
        if is_window:
            window, key = self._split_key(args[1])
            leaves[0] = _FromArray(leaves[0].array, window)
            args = (leaves[0], key, *args[2:])
        self.steps.append(_BodyStep(step, call.func, map_leaves((args, kwargs), self._note), call.mode))
        roots: list[Any] = [self._roots.get(leaf) if type(leaf) is _FromStep else leaf for leaf in leaves]
        self._mutated |= {roots[index]: None for index in call.behaviour.mutates if roots[index] is not None}
        for item in made:
            shares = call.behaviour.results[item.slot].shares
            if shares is not None and roots[shares] is not None:
                self._roots[item] = roots[shares]

    def _note(self, leaf: Any) -> Any:
        self.counts |= type(leaf) is Affine
        if type(leaf) is _FromArray and (leaf.array, leaf.window) not in self.reads:
            self.reads.append((leaf.array, leaf.window))
        return leaf

    def _split_key(self, key: tuple[Any, ...]) -> tuple[Window, tuple[Any, ...]]:
        """The part of a key that moves, and the key that is left to apply to that window."""
        window, rest, dims = [], [], itertools.count()
        for entry in key:
            dim = None if entry is None else next(dims)
            if type(entry) is Affine:
                window.append(WindowPart(dim, entry))  # type: ignore[arg-type]
                continue
            if type(entry) is slice and Affine in (type(entry.start), type(entry.stop)):
                start, stop = (end if type(end) is Affine else Affine(0, end) for end in (entry.start, entry.stop))
                length = Affine(stop.slope - start.slope, stop.intercept - start.intercept)
                if length.slope and min(length.at(self.counters[0]), length.at(self.counters[-1])) < FIRST_COUNT:
                    raise NotRollableError("a slice of changing length gets so short that it broadcasts")
                self.counts |= bool(length.slope)
                window.append(WindowPart(dim, start, length))  # type: ignore[arg-type]
                entry = ALL
            rest.append(entry)
        return tuple(window), tuple(rest)

    def _add_writes(self) -> None:
        self.writes += [(array, (), made) for made, array in self._carried.items()]
        for item in self._mutated:
            self.arrays[item.array].is_written = self.arrays[item.array].is_mutated = True
            self.writes.append((item.array, item.window, item))
        for step in self.steps:
            for slot, entry in enumerate(self.first[step.number].results):
                if entry is not None and self._leaves_iteration(made := _FromStep(step.number, slot)):
                    self._check_passed_on(entries := self._entries(made))
                    self.writes.append((len(self.arrays), (WindowPart(0, Affine(1, -FIRST_COUNT)),), made))
                    self.arrays.append(LoopArray(_stacked(entry.form, len(entries)), None, True, entries=entries))

    def _check_memory(self) -> None:
        """The body works on copies of its windows, and its results are copies too. That must make no difference."""
        ends = [(counter, counter) for counter in (self.counters[0], self.counters[-1])]
        for item in self._mutated:
            source = self.arrays[item.array].source
            assert source is not None
            if sum(array.source is not None and array.source.storage == source.storage for array in self.arrays) > 1:
                raise NotRollableError("two tensors share memory that the loop changes")
            for array, window in self.reads:
                if array == item.array and window != item.window and not are_disjoint(window, item.window, ends):
                    raise NotRollableError("an iteration changes a window that overlaps another")
        for entry in (entry for array in self.arrays for entry in array.entries):
            held = [other for other in self._tape.sharers[entry.storage] if other.is_held]
            is_own = len(held) == 1 and entry.born >= self.start
            if not is_own and any(entry in _bases(other) for other in held):
                raise NotRollableError("a result shares memory with another tensor that the model still has")
        if not self.writes or len({array.form.device for array in self.arrays}) > 1:
            raise NotRollableError("the loop has no results, or spans devices")
        if not (self._carried or self._mutated or any(window for _, window in self.reads)):
            raise NotRollableError("the loop only makes a list of new tensors, such as a state for each layer")

    def window_forms(self, counter: Any) -> list[TensorMeta]:
        """Of the reads, in one iteration. The counter may be symbolic."""
        forms = []
        for array, window in self.reads:
            form = self.arrays[array].form
            shape, strides = list(form.shape), list(form.strides or ())
            for dim, _, length in reversed(window):
                if length is None:
                    del shape[dim], strides[dim]
                else:
                    shape[dim] = length.at(counter) if length.slope else length.intercept
            forms.append(form._replace(shape=tuple(shape), strides=tuple(strides)))
        return forms

    def run_body(self, windows: Sequence[Tensor], number: Callable[[Any], Any]) -> list[Tensor]:
        """One iteration, from its reads to its writes. `number` gives the value of an Affine or a symbolic integer."""
        tensors: dict[Any, Tensor] = {_FromArray(*read): t for read, t in zip(self.reads, windows, strict=True)}
        for item in self._mutated:  # with the same strides, so that the same calls give views
            old = tensors[item]
            tensors[item] = old.new_empty_strided(old.shape, old.stride()).copy_(old)

        def value(leaf: Any) -> Any:
            if type(leaf) in (_FromStep, _FromArray):
                return tensors[leaf]
            return number(leaf) if type(leaf) in (Affine, torch.SymInt) else leaf

        for step, func, arguments, mode in self.steps:
            args, kwargs = map_leaves(arguments, value)
            with mode.restored():
                made = func(*args, **kwargs)
            for slot, tensor in enumerate(made if isinstance(made, tuple | list) else [made]):
                tensors[_FromStep(step, slot)] = tensor
        return [tensors[item] for _, _, item in self.writes]


def _bases(entry: TapedTensor | None) -> Iterator[TapedTensor]:
    while entry is not None:
        yield entry
        entry = entry.base


def _stacked(form: TensorMeta, count: int) -> TensorMeta:
    """That of a tensor whose layers have this form."""
    strides = form.strides or ()
    extent = 1 + sum((size - 1) * stride for size, stride in zip(form.shape, strides, strict=True))
    return form._replace(shape=(count, *form.shape), strides=(extent, *strides))


def find_stretches(tape: Tape) -> Iterator[LoopIterations]:
    """In order. A candidate's period is the distance to the next call with the same signature."""
    calls, position = tape.calls, 0
    signatures = np.array([call.signature for call in calls])
    following, latest = [0] * len(calls), dict[int, int]()
    for index in reversed(range(len(calls))):
        following[index], latest[calls[index].signature] = latest.get(calls[index].signature, len(calls)), index
    while position < len(calls):
        period = following[position] - position
        least = period * LEAST_ITERATIONS
        ahead, here = signatures[position + period :], signatures[position:]
        if len(ahead) < least or not np.array_equal(ahead[:least], here[:least]):
            position += 1
            continue
        differences = np.flatnonzero(ahead != here[: len(ahead)])
        end = position + period + int(differences[0] if len(differences) else len(ahead))
        # An iteration starts where Python jumps back to, which is the call with the lowest offsets.
        start = min(range(position, position + period), key=lambda index: calls[index].site[1::2])
        iterations, position = (end - start) // period, end
        for skipped, dropped in _MARGINS:
            if (count := iterations - skipped - dropped) >= LEAST_ITERATIONS:
                try:
                    stretch = LoopIterations(tape, start + skipped * period, period, count)
                except NotRollableError:
                    continue
                yield stretch
                break
