"""Notices that the model's code is in a loop, and puts off its torch calls until the loop is over.

Python runs every iteration, on stand-ins that have only shapes. When the loop ends, the iterations that repeat one body
are traced as one op, and all other calls as they were made. AOTAutograd runs forward twice. The first run finds the
long loops, and the second, which makes the graph, puts off no calls but theirs.
"""

from __future__ import annotations

import contextlib
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, fx, nn

from autoshard._torch import deferring, inspection
from autoshard._torch.overrides import local_shards
from autoshard._torch.tracing import DATA_DEPENDENT
from autoshard.capture.loops import views
from autoshard.capture.loops.arguments import GET, SET, as_indexing, at_origin, map_leaves, put_together, take_apart
from autoshard.capture.loops.rolled import LoopError, RolledLoop
from autoshard.capture.loops.rolling import LEAST_ITERATIONS, LoopIterations, find_stretches
from autoshard.capture.loops.sites import CallSite, CallSites
from autoshard.capture.loops.tape import CallMode, FakeCallCache, LazyView, Tape, TapedCall, TapedTensor
from autoshard.errors import AutoshardError
from autoshard.graph.ir import Origin

_HOT = 16  # how often the first run traces a call as usual, before it starts to put it off
_FACTORIES = {torch.zeros, torch.ones, torch.full, torch.empty, torch.arange, torch.eye, torch.tensor}
_PROPERTIES = (
    "shape",
    "ndim",
    "dtype",
    "device",
    "layout",
    "requires_grad",
    "is_cpu",
    "is_cuda",
    "is_meta",
    "is_nested",
)
_METHODS = ("size", "dim", "numel", "stride", "is_contiguous", "is_floating_point", "is_complex", "__len__")
_QUERIES = {getattr(Tensor, name).__get__ for name in _PROPERTIES} | {getattr(Tensor, name) for name in _METHODS}
_TRANSPOSES = {Tensor.T.__get__, Tensor.mT.__get__}  # type: ignore[attr-defined]


class CallWatcher(Protocol):
    """A call watcher is the torch function mode through which the model's calls arrive."""

    def origin(self) -> Origin: ...

    def trace_call(self, func: Callable[..., Any], args: Any, kwargs: Any, origin: Origin | None) -> Any: ...


class PendingTensor(deferring.MetadataTensor):
    """Stands in for the result of a call that was put off. Every later call gets the traced tensor in its place."""

    entry: TapedTensor
    recorder: LoopRecorder

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """For calls that the watcher does not see, such as those on the model's outputs."""
        args, kwargs = map_leaves((args, kwargs or {}), lambda x: x.recorder.traced(x) if type(x) is cls else x)
        with local_shards():
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise RuntimeError(f"the result of a loop reached {func} without passing through torch's Python interface")


class LoopRecorder:
    """Finds one model's loops, over all attempts to trace it. With `enabled=False` all are traced call by call."""

    def __init__(self, watcher: CallWatcher, device: torch.device, enabled: bool) -> None:
        self._watcher, self._enabled = watcher, enabled
        self._device_types = list(dict.fromkeys(("cpu", device.type)))
        self._sites = CallSites()
        self._refused: set[CallSite] = set()
        self._long: set[CallSite] = set()  # the calls of the loops that the first run has rolled
        self.repeated_modules: set[nn.Module] = set()  # and the modules that those loops call
        self.rolled: list[RolledLoop] = []  # in the latest run
        self._has_deferred = False  # in this attempt
        self._is_watching = False
        # By id: the traced tensors that some of their readers bypass, so that autograd gives them too small a gradient.
        self._bypassed: dict[int, TapedTensor] = {}
        self._tape, self._modules = Tape(), list[tuple[int, nn.Module]]()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Around one run of forward, and around the watcher."""
        self._root, self._recording = sys._getframe(2), inspection.is_recording()  # the frame with the `with`
        if not self._recording:
            self._long, self._rehearsals = set(), FakeCallCache()
        self._visits, self._tape, self._modules, self.rolled = Counter[CallSite](), Tape(), [], []
        self._failure: Exception | None = None
        self._stand_ins: list[tuple[weakref.ref[Tensor], CallSite]] = []
        self._is_watching = self._enabled and (not self._recording or bool(self._long))
        try:
            with deferring.watched_autograd_functions(self._apply, self._check_unseen_apply):
                yield
                self._catch_up()
                if self._failure is not None:  # the model has caught it
                    raise self._failure
        finally:
            self._is_watching, self._tape, self._bypassed = False, Tape(), {}
            del self._root

    def retry(self, error: Exception) -> bool:
        """After a trace has failed because of one loop: whether another, which traces that call by call, may not."""
        is_new = isinstance(error, LoopError) and not error.sites <= self._refused
        self._refused |= getattr(error, "sites", set())
        self.repeated_modules = set() if is_new else self.repeated_modules
        return is_new

    def give_up(self, error: Exception) -> bool:
        """After a trace has failed for an unknown reason: whether another, which puts nothing off, may not."""
        if not self._has_deferred or isinstance(error, (AutoshardError, *DATA_DEPENDENT)):
            return False
        self._enabled = self._has_deferred = False
        self.repeated_modules = set()
        return True

    @contextlib.contextmanager
    def _paused(self) -> Iterator[None]:
        was_watching, self._is_watching = self._is_watching, False
        try:
            yield
        finally:
            self._is_watching = was_watching

    def _apply(self, apply: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Autograd must see the traced tensors that go into an autograd.Function, and those that come out."""
        if not self._is_watching:
            return apply(*args, **kwargs)
        args = self.settled(args)
        with self._paused():
            return apply(*args, **kwargs)

    def _check_unseen_apply(self) -> None:
        if not self._is_watching:
            return
        self._stand_ins = [(ref, site) for ref, site in self._stand_ins if ref() is not None]
        sites = [site for ref, site in self._stand_ins if deferring.is_held_by_torch(ref())]  # type: ignore[arg-type]
        if sites := sites + [call.site for call in self._tape.calls]:
            self._failure = LoopError("an autograd.Function may have got a tensor that is yet to be computed", sites)
            raise self._failure

    def settled(self, item: Any) -> Any:
        """Traces all calls that were put off. Returns the item with traced tensors for any stand-ins in it."""
        if not self._has_deferred:
            return item
        if not inspection.has_function_mode():
            return self._settled(item)
        return torch.overrides.handle_torch_function(lambda: self._settled(item), ())  # below the watcher

    def call_settled(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return self.settled(call(*args, **kwargs))

    def _settled(self, item: Any) -> Any:
        """Lists and dicts are changed in place, since the model may have other references to them."""
        self._catch_up()
        if type(item) is PendingTensor:
            return self.traced(item)
        if type(item) is tuple:
            changed = tuple(map(self._settled, item))
            return item if all(new is old for new, old in zip(changed, item, strict=True)) else changed
        for key in range(len(item)) if type(item) is list else list(item) if type(item) is dict else ():
            item[key] = self._settled(item[key])
        return item

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """Around the call of a block. Its copies make the same calls, and are no iterations of a loop."""
        outer, self._visits = self._visits, Counter()
        try:
            yield
        finally:
            self._visits = outer

    def note_module(self, module: nn.Module) -> None:
        if self._tape.calls:
            self._modules.append((len(self._tape.calls), module))

    def call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The result of one of the model's calls, which is either put off or traced."""
        if func in _QUERIES and args and type(args[0]) is PendingTensor:
            if args[0].entry.real is None:
                with inspection.unwatched():
                    return func(*args, **kwargs)
        elif self._is_watching and func not in _QUERIES and _can_defer(func, args, kwargs):
            with self._paused():
                if (result := self._defer(func, args, kwargs)) is not NotImplemented:
                    return result
        if self._tape.calls and func not in _QUERIES and _has_tensors((args, kwargs)):
            self._catch_up()
        with self._paused():
            return self._trace(func, args, kwargs, None)

    def _defer(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """NotImplemented if the call is to be traced now."""
        site = self._sites.current(self._root)
        self._visits[site] += 1
        if site in self._refused or not deferring.is_plain_autograd() or deferring.is_in_autograd_function():
            return NotImplemented
        if func in views.CUTS and (site in self._long or not self._recording):
            with inspection.unwatched():
                keys = views.keys_of_cut(func, args, kwargs)
            if len(keys) > _HOT + LEAST_ITERATIONS:
                return self._lazy_views(args[0], keys, site)
        visits = self._visits[site]
        is_hot = site in self._long if self._recording else visits > _HOT
        if visits == 1 or not (is_hot or self._tape.calls):  # a call from a new place means that the loop is over
            if visits == 1 and self._tape.calls:
                self._catch_up()
            return NotImplemented
        return self._record(func, args, kwargs, site)

    def _lazy_views(self, source: Tensor, keys: list[tuple[Any, ...]], site: CallSite) -> Any:
        self._catch_up()
        source, mode, made = self.traced(source), CallMode.current(self._device_types), []
        if not inspection.is_ordinary(source):
            return NotImplemented
        for key in keys:
            call = self._prepare(GET, (Tape().outside(source), key), {}, mode, site)
            if call is None:
                return NotImplemented
            entry = TapedTensor(call.behaviour.results[0].form, view=LazyView(source, key, mode, site))
            entry.bypassed_by = {site}
            made.append(self._stand_in(entry, site))
        return tuple(made)

    def _stand_in(self, entry: TapedTensor, site: CallSite) -> PendingTensor:
        tensor = PendingTensor.make(entry.form.shape, entry.form.strides, *entry.form[3:])
        tensor.entry, tensor.recorder, entry.stand_in = entry, self, weakref.ref(tensor)
        self._stand_ins.append((entry.stand_in, site))
        self._has_deferred = True
        return tensor

    def _entry(self, tensor: Tensor, site: CallSite) -> TapedTensor | None:
        """A lazy view goes on the tape as a call that indexes its source."""
        if type(tensor) is PendingTensor:
            entry = tensor.entry
            if entry.real is None and entry.view is None:
                return entry
            if entry.real is None and entry.view is not None:
                source, key, mode, view_site = entry.view
                call = self._prepare(GET, (self._tape.outside(source), key), {}, mode, site)
                return call and self._tape.append(call._replace(view_site=view_site, origin=self._watcher.origin()))[0]
            tensor = entry.real  # type: ignore[assignment]
        return self._tape.outside(tensor) if inspection.is_ordinary(tensor) else None

    def _prepare(self, func: Any, args: Any, kwargs: Any, mode: CallMode, site: CallSite) -> TapedCall | None:
        """For arguments with a TapedTensor for each tensor."""
        is_method = args and type(args[0]) is TapedTensor
        key = as_indexing(func, args, kwargs, args[0].form.shape) if is_method else None
        leaves, rehearsed = list[Any](), list[Any]()
        if key is None:
            template, rehearsed = take_apart((args, kwargs), leaves, TapedTensor), leaves
        else:
            func, rest = (SET, args[2:]) if func is SET else (GET, ())
            template = take_apart(((args[0], key, *rest), {}), leaves, TapedTensor)
            take_apart((args[0], at_origin(key), *rest), rehearsed, TapedTensor)
        behaviour = self._rehearsals.behaviour(func, template, rehearsed, mode)
        return behaviour and TapedCall(
            func, template, leaves, mode, behaviour, [], key is not None, site, (), Origin(), 0
        )

    def _record(self, func: Any, args: Any, kwargs: dict[str, Any], site: CallSite) -> Any:
        leaves: list[Any] = []
        try:
            template = take_apart((args, kwargs), leaves, Tensor)
        except TypeError:
            return NotImplemented
        given = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        if len(given) > _HOT:  # a list of a loop's results
            return NotImplemented
        entries = [self._entry(leaf, site) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        if any(entry is None for entry in entries):
            return NotImplemented
        args, kwargs = put_together(template, iter(entries))
        call = self._prepare(func, args, kwargs, CallMode.current(self._device_types), site)
        if call is None:
            return NotImplemented
        behaviour, tensors = call.behaviour, iter(given)
        originals = [next(tensors) if type(leaf) is TapedTensor else leaf for leaf in call.leaves]
        if behaviour.gains_grad:
            if not all(self._tape.can_gain_grad(call.leaves[index]) for index in behaviour.mutates):
                return NotImplemented
            with inspection.unwatched():
                for index in behaviour.mutates:
                    originals[index].requires_grad_()
        self._has_deferred = True
        made = self._tape.append(call._replace(origin=self._watcher.origin()))
        results = [
            originals[result.shares] if entry is None else self._stand_in(entry, site)  # type: ignore[index]
            for result, entry in zip(behaviour.results, made, strict=True)
        ]
        return behaviour.container(results) if behaviour.container else next(iter(results), None)

    def traced(self, item: Any) -> Any:
        """The traced tensor for a stand-in or an entry of a tape. Anything else is returned as it is."""
        entry = item.entry if type(item) is PendingTensor else item
        if type(entry) is not TapedTensor:
            return item
        if entry.real is None and entry.view is None:
            self._catch_up()
        if entry.real is None:
            if entry.view is None:
                raise RuntimeError("a tensor from an unfinished run of forward has no values")
            with entry.view.mode.restored():
                entry.real = entry.view.source[entry.view.key]
        if entry.bypassed_by:
            self._bypassed[id(entry.real)] = entry
        return entry.real

    def _trace(self, func: Any, args: Any, kwargs: Any, origin: Origin | None) -> Any:
        if not self._has_deferred:
            return self._watcher.trace_call(func, args, kwargs, origin)
        if func in views.JOINS and args and type(args[0]) in (list, tuple) and kwargs.keys() <= {"dim"}:
            entries = [item.entry if type(item) is PendingTensor else item for item in args[0]]
            lazy = [item.view if type(item) is TapedTensor and item.real is None else None for item in entries]
            if len(list(views.runs_of(lazy))) < len(lazy):
                dim = [*args[1:], *kwargs.values(), 0][0]
                return self._watcher.trace_call(
                    lambda: views.join(func, lazy, lambda index: self.traced(entries[index]), dim), (), {}, origin
                )
        with fx.traceback.annotate({"origin": origin or self._watcher.origin()}):
            args, kwargs = map_leaves((args, kwargs), self.traced)
        if func in inspection.PRYING:
            map_leaves((args, kwargs), self._refuse_bypassed)
        return self._watcher.trace_call(func, args, kwargs, origin)

    def _refuse_bypassed(self, item: Any) -> None:
        """A hook on a loop's state must also see the gradient from the next iteration, which stays inside the op."""
        if (entry := self._bypassed.get(id(item))) is not None:
            self._failure = LoopError("the model hooks into autograd at a tensor of one iteration", entry.bypassed_by)
            raise self._failure

    def _catch_up(self) -> None:
        """Traces the tape, and starts a new one."""
        if self._tape.calls:
            tape, modules, self._tape, self._modules = self._tape, self._modules, Tape(), []
            try:
                self._trace_tape(tape, modules)
            except Exception as error:
                self._failure = error
                raise

    def _trace_tape(self, tape: Tape, modules: Sequence[tuple[int, nn.Module]]) -> None:
        position = 0
        if not deferring.is_plain_autograd():
            raise LoopError("a loop ends inside a transform", [call.site for call in tape.calls])
        with self._paused():
            for stretch in list(find_stretches(tape)):
                self._replay(tape.calls[position : stretch.start])
                self._roll(stretch, tape.calls[stretch.end - 1].origin)
                self.repeated_modules.update(module for at, module in modules if stretch.start <= at < stretch.end)
                position = stretch.end
            self._replay(tape.calls[position:])

    def _replay(self, calls: Sequence[TapedCall]) -> None:
        for call in calls:
            args, kwargs = put_together(call.template, iter(call.leaves))
            with call.mode.restored():
                made = self._trace(call.func, args, kwargs, call.origin)
            for entry, tensor in zip(call.results, made if call.behaviour.container else [made], strict=False):
                if entry is not None:
                    entry.real = tensor

    def _roll(self, stretch: LoopIterations, last: Origin) -> None:
        self._long |= stretch.sites
        self._replay(stretch.hoisted)
        origin = stretch.first[0].origin
        if origin.checkpoint != last.checkpoint:  # a checkpoint for each iteration, which is how backward runs anyway
            origin = origin._replace(checkpoint=0)
        mode = CallMode.current(self._device_types)._replace(grad=True)
        with mode.restored(), fx.traceback.annotate({"origin": origin}):
            self.rolled.append(loop := RolledLoop(len(self.rolled), stretch))
            sources = [self.traced(stretch.arrays[array].source) for array in loop.sourced]
            for number, tensor in zip(loop.written, loop.apply(sources), strict=True):
                array = stretch.arrays[number]
                for entry in array.entries:
                    entry.bypassed_by = stretch.sites
                if array.is_mutated:
                    self.traced(array.source).copy_(tensor)
                elif array.source is not None:
                    array.entries[0].real = tensor
                else:
                    for index, entry in enumerate(array.entries):
                        entry.view = LazyView(tensor, (index,), mode)


def _has_tensors(item: Any) -> bool:
    if isinstance(item, tuple | list | dict):
        return any(map(_has_tensors, item.values() if isinstance(item, dict) else item))
    return isinstance(item, Tensor)


def _can_defer(func: Any, args: Any, kwargs: Any) -> bool:
    """Only torch's own functions can be called again later, since the user's may have effects."""
    if func in inspection.PRYING or getattr(func, "__name__", "__get__") in ("__get__", "__set__"):
        return func in _TRANSPOSES
    home = getattr(func, "__module__", None) or "torch"  # a tensor's methods have none
    return home.partition(".")[0] == "torch" and (func in _FACTORIES or _has_tensors((args, kwargs)))
