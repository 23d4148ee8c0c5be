"""Tensors that stand for others: weights that get their values when an op reads them, and parameters that redirect."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
_LAZY_BITS = (aten._conj.default, aten._neg_view.default)  # views that strides cannot describe
# These concern the parameter itself, and not its values or its shape.
_OWN = {
    *(Tensor.requires_grad_, Tensor.register_hook, Tensor.register_post_accumulate_grad_hook),
    *(getattr(Tensor, name).__get__ for name in ("requires_grad", "grad", "dtype", "device", "is_meta", "is_leaf")),
    *(getattr(Tensor, name).__set__ for name in ("requires_grad", "grad")),
}
SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
DETACHING = (Tensor.data.__get__, Tensor.detach)  # type: ignore[attr-defined]


class WeightSource(Protocol):
    """The provider of a lazy weight's values, which also takes the writes to it."""

    def read(self) -> Tensor:
        """The whole weight, contiguous."""

    def before_write(self, is_recorded: bool) -> None:
        """`is_recorded` says whether autograd records the op."""

    def after_write(self, whole: Tensor) -> None: ...

    def attribute(self, name: str) -> Any: ...


class LazyWeight(Tensor):
    """A weight, or a view of one, without memory. Autograd saves it as it is, so backward reads it anew."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    _source: WeightSource

    @staticmethod
    def __new__(cls: Any, source: WeightSource, like: Tensor, device: torch.device) -> Any:
        """`like` is a tensor on meta that lies in its memory as this does in the weight's."""
        with torch.inference_mode(False):
            weight = Tensor._make_wrapper_subclass(
                cls, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=device
            )
        vars(weight).update(_source=source, _like=like)
        return weight

    def __init__(self, *args: Any) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self._source.attribute(name)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<a weight of shape {list(self.shape)} that autoshard gathers when an op reads it>"

    @property
    def whole_shape(self) -> torch.Size:
        """That of the weight, of which this may be a view."""
        return (self._like if self._like._base is None else self._like._base).shape  # type: ignore[no-any-return]

    def requires_grad_(self, mode: bool = True) -> Tensor:
        """Forward may freeze or thaw a weight that stands in a parameter's place, though that is no leaf."""
        if "_is_param" not in vars(self):
            return super().requires_grad_(mode)
        return self._source.set_trainable(mode)  # type: ignore[attr-defined, no-any-return]

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "requires_grad":
            self.requires_grad_(value)
        else:
            super().__setattr__(name, value)

    def fetch(self, whole: Tensor | None = None) -> Tensor:
        whole = self._source.read() if whole is None else whole
        if whole.dtype != self.dtype:  # as for view_as_real
            whole = whole.view(-1).view(self.dtype)
        return whole.as_strided(self.shape, self.stride(), whole.storage_offset() + self.storage_offset())

    def __format__(self, form: str) -> str:
        return format(self.fetch(), form) if form or not self.ndim else repr(self)

    def tolist(self) -> Any:
        return self.fetch().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = self.fetch().numpy(force=force)
        array.flags.writeable = False  # a write would not reach the shards
        return array

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.fetch().clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.fetch().clone()

    def data_ptr(self) -> int:
        """Triton's kernels take their operands by this."""
        return self.fetch().data_ptr()

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if func.is_view and func not in _LAZY_BITS:
            base = args[0]
            views = func(base._like, *args[1:], **kwargs)
            return tree_map_only(Tensor, lambda like: cls(base._source, like, base.device), views)
        if torch.Tag.inplace_view in func.tags and func is not aten.detach_.default:
            raise RuntimeError(f"{func} cannot reshape a sharded tensor in place. Use its out-of-place form.")
        written = _written(func, args, kwargs)
        for weight in written:
            recorded = any(getattr(item, "requires_grad", False) for item in tree_leaves((args, kwargs)))
            weight._source.before_write(recorded and torch.is_grad_enabled() and func.namespace != "c10d")
        sources = {_memory(weight): weight._source for weight in written}
        wholes = {memory: source.read() for memory, source in sources.items()}
        real_args, real_kwargs = tree_map_only(LazyWeight, lambda w: w.fetch(wholes.get(_memory(w))), (args, kwargs))
        result = func(*real_args, **real_kwargs)
        if written and func.namespace == "c10d":
            torch.distributed.Work.unbox(tree_leaves(result)[-1]).wait()
        for memory, source in sources.items():
            source.after_write(wholes[memory])
        return args[0] if written and result is real_args[0] else result


class LazyGradient(LazyWeight):
    """A gradient that is reduced when an op reads it. Adding to it, as autograd does, reads nothing."""

    _source: Any

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is aten.add_.Tensor and type(args[0]) is cls and args[0] is args[0]._source.stand_in:
            args[0]._source.add(fetch_all([args[1]])[0], (kwargs or {}).get("alpha", 1))
            return args[0]
        return super().__torch_dispatch__(func, types, args, kwargs)

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        self._source.read().data = fetch_all([value])[0].contiguous()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<a gradient of shape {list(self.shape)} that autoshard reduces when an op reads it>"


def _memory(weight: LazyWeight) -> Any:
    """The same for all views of one tensor, even if they have sources of their own."""
    return getattr(weight._source, "memory", weight._source)


def _written(op: Any, args: Any, kwargs: Mapping[str, Any]) -> list[LazyWeight]:
    if op.namespace == "c10d" and op.overloadpacket.__name__.endswith("_"):  # whose schemas do not say
        return [item for item in tree_leaves(args[0]) if isinstance(item, LazyWeight)]
    if not op._schema.is_mutable:
        return []
    formal = op._schema.arguments
    given = dict(zip((item.name for item in formal), args, strict=False)) | dict(kwargs)
    targets = [given.get(item.name) for item in formal if item.alias_info and item.alias_info.is_write]
    return [item for item in tree_leaves(targets) if isinstance(item, LazyWeight)]


class Placeholder(Tensor):
    """A tensor without memory, whose `values` are computed when an op reads it."""

    @staticmethod
    def __new__(cls: Any, like: Tensor, device: torch.device) -> Any:
        return Tensor._make_wrapper_subclass(cls, like.shape, dtype=like.dtype, device=device)

    def __init__(self, *args: Any) -> None:
        pass

    def values(self) -> Tensor:
        raise NotImplementedError

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, lambda item: item.values().detach(), (args, kwargs or {}))
        return func(*args, **kwargs)


def with_values(kind: type[Placeholder], items: Any) -> Any:
    return tree_map_only(kind, kind.values, items)


def fetch_all(tensors: list[Any]) -> list[Any]:
    return [tensor.fetch() if isinstance(tensor, LazyWeight) else tensor for tensor in tensors]


def as_parameter(weight: LazyWeight) -> LazyWeight:
    """So that `isinstance(weight, nn.Parameter)` holds."""
    vars(weight)["_is_param"] = True
    return weight


Redirect = Callable[[Any], Tensor | None]  # given a function, the tensor that it gets instead, or None for no other
_redirects: dict[int, Redirect] = {}


def _redirect(cls: Any, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    swapped: list[Tensor] = []

    def swap(item: Any) -> Any:
        if type(item) in (list, tuple):
            return type(item)(map(swap, item))
        if id(item) in _redirects and (other := _redirects[id(item)](func)) is not None:
            swapped.append(other)
            return other
        return item

    kwargs = kwargs or {}
    if func not in _OWN:
        with torch._C.DisableTorchFunctionSubclass():
            args, kwargs = swap(args), {key: swap(item) for key, item in kwargs.items()}
    return func(*args, **kwargs) if swapped else cls.__base__.__torch_function__(func, types, args, kwargs)


@functools.cache
def _redirecting(kind: type) -> type:
    return type(kind.__name__, (kind,), {"__slots__": (), "__torch_function__": classmethod(_redirect)})


@contextlib.contextmanager
def redirected(parameters: Mapping[Tensor, Redirect]) -> Iterator[None]:
    """Inside, torch's functions get other tensors in place of these, however the code has reached them."""
    kinds = {parameter: type(parameter) for parameter in parameters if id(parameter) not in _redirects}
    try:
        for parameter, kind in kinds.items():
            _redirects[id(parameter)] = parameters[parameter]
            parameter.__class__ = _redirecting(kind)
        yield
    finally:
        for parameter, kind in kinds.items():
            parameter.__class__ = kind
            _redirects.pop(id(parameter), None)
