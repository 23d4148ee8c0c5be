"""A record of torch calls that have been put off, with the shapes of their results and the memory that they share."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autoshard._torch.deferring import OnlyPredictableOps, outside_trace
from autoshard._torch.inspection import spelling, storage_of, writes_to
from autoshard.capture.blocks.boundary import TensorMeta
from autoshard.capture.blocks.inputs import has_known_shape
from autoshard.capture.loops.arguments import put_together
from autoshard.capture.loops.sites import CallSite
from autoshard.graph.ir import Origin


class CallMode(NamedTuple):
    """Holds the global settings that change what a torch call computes."""

    grad: bool
    default_dtype: torch.dtype
    autocast: tuple[tuple[str, bool, torch.dtype], ...]  # by the type of device

    @classmethod
    def current(cls, device_types: Sequence[str]) -> CallMode:
        autocast = [(kind, torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in device_types]
        return cls(torch.is_grad_enabled(), torch.get_default_dtype(), tuple(autocast))

    def _set(self) -> None:
        torch.set_grad_enabled(self.grad)
        torch.set_default_dtype(self.default_dtype)
        for kind, enabled, dtype in self.autocast:
            torch.set_autocast_enabled(kind, enabled)
            torch.set_autocast_dtype(kind, dtype)

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        outer = self.current([kind for kind, _, _ in self.autocast])
        if outer == self:
            yield
            return
        self._set()
        try:
            yield
        finally:
            outer._set()


class LazyView(NamedTuple):
    """A lazy view is `source[key]`, not yet traced. `site` is that of the `unbind` or `split` that gave it, if any."""

    source: Tensor
    key: tuple[Any, ...]
    mode: CallMode
    site: CallSite = ()


@dataclass(eq=False, slots=True)
class TapedTensor:
    """Represents a tensor that a taped call makes or reads. Once the tape is traced, it has `real` or `view`."""

    form: TensorMeta
    position: int = -1  # of the call that makes it, if that is on the tape
    slot: int = 0  # among that call's results
    base: TapedTensor | None = None  # the argument of which it is a view
    storage: Hashable = None  # equal for tensors that share memory
    born: int = -1  # the position of the call that allocates its memory
    last_read: int = -1
    real: Tensor | None = None
    view: LazyView | None = None
    stand_in: weakref.ref[Tensor] | None = None  # what the model's code got for it
    bypassed_by: Collection[CallSite] = ()  # the calls to trace one by one if all its readers are to go through `real`

    @property
    def is_held(self) -> bool:
        """Whether the model's code can still use it."""
        return self.stand_in is not None and self.stand_in() is not None


class ResultForm(NamedTuple):
    """Describes one tensor that a call returns. The arguments that it refers to are numbered among the leaves."""

    form: TensorMeta
    shares: int | None  # the argument whose memory it is in
    is_argument: bool  # whether it is that very tensor


class CallEffects(NamedTuple):
    """Describes what a torch call returns and mutates, as far as that can be told without values."""

    container: type | None  # of the results, unless there is one or none
    results: tuple[ResultForm, ...]
    mutates: tuple[int, ...]
    gains_grad: bool  # whether something that it mutates requires a gradient only afterwards


class TapedCall(NamedTuple):
    """Records a torch call that was put off. Those with equal signatures differ only in their tensors and integers."""

    func: Callable[..., Any]
    template: Hashable
    leaves: list[Any]  # a TapedTensor for each tensor
    mode: CallMode
    behaviour: CallEffects
    results: list[TapedTensor | None]  # None for one that is an argument
    is_indexing: bool  # whether it reads or writes by a key from `as_indexing`
    site: CallSite
    view_site: CallSite  # if it stands for a lazy view, that view's
    origin: Origin
    signature: int


def form_of(tensor: Tensor) -> TensorMeta:
    """Its offset is left out, since it changes with a loop's index and no call that is put off depends on it."""
    return TensorMeta.of(tensor)._replace(offset=0)


class _Fresh(torch.autograd.Function):
    """Makes a tensor that requires a gradient and can still be changed in place."""

    @staticmethod
    def forward(ctx: Any, form: TensorMeta, anchor: Tensor) -> Tensor:
        return form.empty()


def _example(form: TensorMeta) -> Tensor:
    with torch.enable_grad():
        return _Fresh.apply(form, torch.empty(0, requires_grad=True)) if form.requires_grad else form.empty()


class FakeCallCache:
    """Finds out what calls do by running them on fake tensors, once for each set of shapes."""

    def __init__(self) -> None:
        self._known: dict[Hashable, CallEffects | None] = {}

    def behaviour(self, func: Any, template: Hashable, leaves: Sequence[Any], mode: CallMode) -> CallEffects | None:
        """None for a call that cannot be put off. `leaves` has a TapedTensor for each tensor."""
        forms = [leaf.form.key() if type(leaf) is TapedTensor else spelling(leaf) for leaf in leaves]
        if (key := (func, template, mode, *forms)) not in self._known:
            with outside_trace(), mode.restored():
                examples = [_example(leaf.form) if type(leaf) is TapedTensor else leaf for leaf in leaves]
                self._known[key] = _rehearse(func, template, examples)
        return self._known[key]


def _rehearse(func: Any, template: Hashable, leaves: list[Any]) -> CallEffects | None:
    tensors = {index: leaf for index, leaf in enumerate(leaves) if isinstance(leaf, Tensor)}
    before = {index: (form_of(tensor), writes_to(tensor)) for index, tensor in tensors.items()}
    args, kwargs = put_together(template, iter(leaves))
    try:
        with OnlyPredictableOps():
            returned = func(*args, **kwargs)
    except Exception:  # the call is traced at once instead, and raises there if it is wrong
        return None
    is_sequence = isinstance(returned, tuple | list)
    made = list(returned) if is_sequence else [] if returned is None else [returned]
    mutates = tuple(index for index, tensor in tensors.items() if writes_to(tensor) != before[index][1])
    if not (made or mutates) or not all(isinstance(item, Tensor) and item.layout == torch.strided for item in made):
        return None
    forms = [(form_of(tensor), before[index][0]) for index, tensor in tensors.items()]
    if any(new._replace(requires_grad=old.requires_grad).key() != old.key() for new, old in forms):
        return None
    owners = {storage_of(tensor): index for index, tensor in tensors.items()}
    results = []
    for tensor in made:
        shares = owners.get(storage_of(tensor))
        results.append(ResultForm(form_of(tensor), shares, shares is not None and tensor is tensors[shares]))
    new = [storage_of(tensor) for tensor, result in zip(made, results, strict=True) if result.shares is None]
    if len(set(new)) < len(new) or not all(has_known_shape(result.form) for result in results):
        return None
    if any(tensor.is_conj() or tensor.is_neg() for tensor in made):
        return None
    gains_grad = any(new.requires_grad != old.requires_grad for new, old in forms)
    return CallEffects(type(returned) if is_sequence else None, tuple(results), mutates, gains_grad)


class Tape:
    """A tape lists the torch calls that have been put off since the trace last caught up."""

    def __init__(self) -> None:
        self.calls: list[TapedCall] = []
        self.mutations: dict[Hashable, int] = {}  # for each storage, the position of the last call that changes it
        self.sharers: dict[Hashable, list[TapedTensor]] = {}  # the tensors in each storage
        self._outside: dict[int, TapedTensor] = {}
        self._signatures: dict[Hashable, int] = {}

    def outside(self, tensor: Tensor) -> TapedTensor:
        """The entry for a tensor that the trace already has."""
        if id(tensor) not in self._outside:
            self._outside[id(tensor)] = TapedTensor(form_of(tensor), storage=storage_of(tensor), real=tensor)
        return self._outside[id(tensor)]

    def can_gain_grad(self, entry: TapedTensor) -> bool:
        """Whether no other tensor would have to learn of that."""
        return entry.born >= 0 and len(self.sharers[entry.storage]) == 1

    def append(self, call: TapedCall) -> list[TapedTensor | None]:
        """Fills in the call's signature and its results, and returns those."""
        position, leaves, behaviour = len(self.calls), call.leaves, call.behaviour
        kinds: list[Hashable] = []
        for leaf in leaves:
            if type(leaf) is TapedTensor:
                leaf.last_read = position
                kinds.append((len(leaf.form.shape), *leaf.form[3:]))
            else:
                kinds.append(None if type(leaf) is int else spelling(leaf))
        for index in behaviour.mutates:
            self.mutations[leaves[index].storage] = position
            if behaviour.gains_grad:
                leaves[index].form = leaves[index].form._replace(requires_grad=True)
        for slot, (form, shares, is_argument) in enumerate(behaviour.results):
            entry = None
            if not is_argument:
                base = None if shares is None else leaves[shares]
                storage, born = ((position, slot), position) if base is None else (base.storage, base.born)
                entry = TapedTensor(form, position, slot, base, storage, born)
                self.sharers.setdefault(storage, []).append(entry)
            call.results.append(entry)
        aliasing = tuple(result[1:] for result in behaviour.results), behaviour.mutates
        key = call.site, call.func, call.template, call.mode, aliasing, *kinds
        self.calls.append(call._replace(signature=self._signatures.setdefault(key, len(self._signatures))))
        return call.results
