"""Watches the user's code as it is traced, and marks each op with the module and the line that called it."""

from __future__ import annotations

import contextlib
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch import fx, nn

from autoshard._torch.inspection import PRYING, SPAN_EDGES, modes
from autoshard._torch.tracing import is_fake
from autoshard.capture.loops.arguments import map_leaves
from autoshard.capture.loops.recorder import LoopRecorder
from autoshard.capture.patterns.layerdrop import LayerDropMode
from autoshard.capture.patterns.substitutes import substitutes
from autoshard.errors import RUN_EAGERLY, UntraceableError
from autoshard.graph.ir import Origin, ProfilerSpan

_LIBRARIES = (os.path.dirname(torch.__file__) + os.sep, os.path.dirname(os.path.dirname(__file__)) + os.sep)
_MODULE_CALL = nn.Module._call_impl.__code__
_TO_PYTHON = (torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.__array__)
_SEE_GRADIENTS = (torch.Tensor.register_hook, torch.autograd.grad)
_SET_DATA = torch.Tensor.data.__set__  # type: ignore[attr-defined]
_NAMESPACES = ("c10d", "_c10d_functional", "_c10d_functional_autograd", "c10d_functional")
_FILE = os.path.join("torch", "distributed", "distributed_c10d.py")


def is_users(filename: str) -> bool:
    return not filename.startswith(_LIBRARIES) and not filename.startswith("<") and "contextlib" not in filename


def at_user_line(error: BaseException) -> str:
    """The innermost line of the user's code in the traceback, as a suffix for a message."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if is_users(frame.filename)]
    return f" at {frames[-1].filename}:{frames[-1].lineno}, `{frames[-1].line}`" if frames else ""


def origin_of(node: fx.Node) -> Origin | None:
    return node.meta.get("custom", {}).get("origin")


class OpWatcher(torch.overrides.TorchFunctionMode):
    """This torch function mode marks each traced op with the module and the line that called it.

    It also swaps in `stand_ins`, by id, for the model's real tensors that reach an op through a list or a closure.
    """

    def __init__(self, model: nn.Module, alone: bool, device: torch.device, rolls_loops: bool) -> None:
        """A model that is `alone` on its mesh may call collectives of its own."""
        super().__init__()
        self.loops = LoopRecorder(self, device, rolls_loops)
        self.real: dict[int, torch.Tensor] = {}  # the tensors that ops were given, and that are not fake
        self.looked_into: dict[int, torch.Tensor] = {}  # those of them whose values went to Python
        self._alone = alone
        self.stand_ins: Mapping[int, torch.Tensor] = {}
        self.assigned: list[torch.Tensor] = []  # those whose `.data` has been set
        self._model = model
        self._names = {id(module): name for name, module in model.named_modules()}
        self.pried = 0  # counts the uses of real tensors, and of more than a tensor's values and shape
        self.retains: Origin | None = None  # where forward asks for an activation's gradient to be kept
        # By id: the results of copied blocks that have several. Their gradients lack what one result passes to another.
        self.sibling_results: dict[int, torch.Tensor] = {}
        self.hooks: list[Any] = []  # that this run has put on tensors
        self.floats: set[float] = set()  # that this run has passed to ops
        self.regions = 0  # counts the checkpointed calls
        self._region = 0
        self._block = self._blocks = 0
        self._spans: tuple[ProfilerSpan, ...] = ()
        self._chances = LayerDropMode()
        self._substitutes = substitutes() | {_SET_DATA: self._overwrite}

    @contextlib.contextmanager
    def checkpoint(self) -> Iterator[None]:
        outer = self._region
        self.regions += 1
        self._region = outer or self.regions
        try:
            yield
        finally:
            self._region = outer

    @contextlib.contextmanager
    def block(self, module: nn.Module) -> Iterator[int]:
        """Around the call of a repeated module. Gives its number."""
        self._block = self._blocks = self._blocks + 1
        outer, self._spans = self._spans, (*self._spans, ProfilerSpan(self.name_of(module) or "", is_block=True))
        try:
            with self.loops.scope():
                yield self._block
        finally:
            self._block, self._spans = 0, outer

    def start(self, stand_ins: Mapping[int, torch.Tensor]) -> None:
        """Before each run of forward."""
        self.stand_ins, self.assigned, self.sibling_results = stand_ins, [], {}
        self.hooks, self.floats, self._spans = [], set(), ()
        self.regions = self._blocks = 0

    def is_outside_blocks(self) -> bool:
        return not self._block

    def is_innermost(self) -> bool:
        """False inside a mode that the model has entered, whose state is unknown, and in another thread."""
        return modes() == self._modes

    def __enter__(self) -> OpWatcher:
        super().__enter__()
        self._modes = modes()
        return self

    def name_of(self, module: nn.Module) -> str | None:
        return self._names.get(id(module))

    def origin(self) -> Origin:
        """That of an op called here."""
        return self._origin(sys._getframe(1))

    def origin_of_error(self, error: BaseException) -> Origin:
        """The innermost module and the innermost line of the user's code in its traceback."""
        module = source = ""
        for frame, line in traceback.walk_tb(error.__traceback__):
            if frame.f_code is _MODULE_CALL:
                module = self._names.get(id(frame.f_locals.get("self")), module)
            elif is_users(frame.f_code.co_filename):
                source = f"{frame.f_code.co_filename}:{line}"
        return Origin(module, source)

    def _origin(self, frame: FrameType | None) -> Origin:
        module, source = None, ""
        while frame is not None and (module is None or not source):
            code = frame.f_code
            if code is _MODULE_CALL:
                owner = frame.f_locals["self"]
                module = self._names.get(id(owner)) if module is None else module
                if owner is self._model:
                    break
            elif not source and is_users(code.co_filename):
                source = f"{code.co_filename}:{frame.f_lineno}"
            frame = frame.f_back
        return Origin(module or "", source, self._region, self._block, self._spans)

    def _swap(self, item: Any) -> Any:
        if type(item) in (list, tuple):
            return type(item)(self._swap(element) for element in item)
        if type(item) is float and item == item:
            self.floats.add(item)
        elif isinstance(item, torch.Tensor) and not is_fake(item):
            self.real[id(item)] = item
            self.pried += 1
        return self.stand_ins.get(id(item), item)

    def _overwrite(self, tensor: torch.Tensor, data: torch.Tensor) -> None:
        """`tensor.data = data`, which a trace would not see, as a copy. That is wrong if the old data is needed."""
        if (tensor.shape, tensor.dtype) != (data.shape, data.dtype) or any(tensor is other for other in self.assigned):
            raise RuntimeError(
                "assigning .data twice, or with another shape or dtype, cannot be traced. To compute with q in place "
                "of x and give x the gradient, write x + (q - x).detach()"
            )
        self.assigned.append(tensor)
        with torch.no_grad():  # autograd then refuses if it has saved this activation
            (tensor.data if tensor.grad_fn is None else tensor).copy_(data.detach())

    def _refuse_sibling_result(self, item: Any) -> None:
        """Tracing then starts again, with all blocks in line."""
        if id(item) in self.sibling_results:
            raise RuntimeError("forward looks at the gradient of one of a copied block's results")

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (edge := getattr(func, "overloadpacket", func)) in SPAN_EDGES:  # the runtime opens the span again
            self._spans = (*self._spans, ProfilerSpan(args[0])) if edge is SPAN_EDGES[0] else self._spans[:-1]
            return self._spans  # in place of its handle
        args, kwargs = self._swap(args), {key: self._swap(item) for key, item in (kwargs or {}).items()}
        if func in PRYING:
            self.pried += 1
        if func in _SEE_GRADIENTS:
            map_leaves((args, kwargs), self._refuse_sibling_result)
        if func is torch.Tensor.register_hook:
            self.hooks += [*args[1:], *kwargs.values()]
        if func is torch.Tensor.retain_grad:
            self.retains = self._origin(sys._getframe(1))
        return self.loops.call(func, args, kwargs)

    def trace_call(self, func: Callable[..., Any], args: Any, kwargs: Any, origin: Origin | None) -> Any:
        """Makes a call of the model's. One that was put off brings its `origin`."""
        if getattr(func, "__name__", "") == "__get__":
            result = func(*args, **kwargs)
            if isinstance(result, torch.Tensor):  # an alias, such as `.data`
                self._chances.forget(args)
            return result
        origin = origin or self._origin(sys._getframe(1))
        if not self._alone and (name := collective_name(func)):
            raise refusal(name, f"at {origin.source or origin.module}", origin.module, origin.source)
        if func in _TO_PYTHON and id(args[0]) in self.real:
            self.looked_into[id(args[0])] = args[0]
        with fx.traceback.annotate({"origin": origin}):
            return self._chances.call(self._substitutes.get(func, func), args, kwargs)


def collective_name(target: Any) -> str | None:
    """For an op, or a function of torch.distributed that takes tensors."""
    if getattr(target, "__module__", None) == dist.all_reduce.__module__:
        return str(target.__name__)
    namespace, _, name = str(target).partition(".")
    return name.partition(".")[0] if namespace in _NAMESPACES else None


def collective_behind(error: BaseException) -> str | None:
    """The function of torch.distributed in which a trace failed, such as one that sends Python objects."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename.endswith(_FILE)]
    return frames[0].name if frames else None


def refusal(name: str, where: str, module: str = "", source: str = "") -> UntraceableError:
    message = (
        f"The model calls {name} {where}. forward already sees the rows of all ranks joined, so the result would count "
        f"them twice. Remove the call, as for one process, and use BatchNorm in place of SyncBatchNorm. {RUN_EAGERLY}"
    )
    return UntraceableError(message, f"it calls {name}", module, source)
