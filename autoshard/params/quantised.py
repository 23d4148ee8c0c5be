"""Turns the layers that hold a library's quantised weights into layers that hold the same bytes as plain parameters."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from autoshard._torch.overrides import whole_tensors
from autoshard._torch.stand_ins import LazyWeight
from autoshard._torch.tracing import is_fake
from autoshard.capture.state import Slot
from autoshard.errors import AutoshardError
from autoshard.kernels.quantised import DEQUANTISE, LINEAR
from autoshard.kernels.quantised_formats import SUPPORTED, Form, Packed, bitsandbytes_weight, form_from, form_of
from autoshard.params.sharded_tensor import as_whole, spec_of

KEYS = ("weight", "weight_scales")
_LIBRARIES = ("bitsandbytes", "torchao", "hqq", "optimum", "quanto")
_FROZEN = (
    "A parallelized model's quantised weights cannot be changed, as merging adapters would. Save the adapters, and "
    "merge them into a base that is loaded without autoshard."
)


def _refuse_edit() -> NoReturn:
    raise AutoshardError(_FROZEN)


class _Dequantiser(NamedTuple):
    """Gives a lazy weight its values."""

    form: str
    packed: Packed

    def read(self) -> Tensor:
        with whole_tensors():
            return DEQUANTISE(self.form, *map(as_whole, self.packed))  # type: ignore[no-any-return]

    def before_write(self, is_recorded: bool) -> None:
        _refuse_edit()

    def after_write(self, whole: Tensor) -> None:
        _refuse_edit()

    def attribute(self, name: str) -> Any:
        raise AttributeError(f"This weight has no attribute {name!r}. {_FROZEN}")


class PackedLayer(nn.Module):
    """A mixin for a module whose parameters `weight` and `weight_scales` are a quantised weight's bytes.

    Its attribute `weight` is the dequantised weight, which is computed only if its values are used.
    """

    form: str

    @property
    def packed(self) -> Any:
        return tuple(self._parameters[key] for key in KEYS)

    @property
    def weight(self) -> Tensor:
        codes, form = self.packed[0], form_from(self.form)
        if is_fake(codes) or codes.is_meta:
            return DEQUANTISE(self.form, *self.packed)  # type: ignore[no-any-return]
        like = torch.empty(form.rows, form.columns, dtype=form.dtype, device="meta")
        return LazyWeight(_Dequantiser(self.form, self.packed), like, codes.device)

    def __setattr__(self, name: str, value: Any) -> None:
        _refuse_edit() if name in KEYS else super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        _refuse_edit() if name in KEYS else super().__delattr__(name)

    def extra_repr(self) -> str:
        return self.form

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """Whole weights are saved as their library would."""
        nn.Module._save_to_state_dict(self, destination, prefix, keep_vars)
        codes = self.packed[0]
        if not keep_vars and type(codes) is nn.Parameter and codes.numel() and not (spec_of(codes) or codes.is_meta):
            self.to_library(destination, prefix)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:  # type: ignore[override]
        self.from_library(state_dict, prefix)
        nn.Module._load_from_state_dict(self, state_dict, prefix, *args)

    def to_library(self, state: dict[str, Any], prefix: str) -> None:
        """Replace this layer's whole bytes in a state dict by the entries that the library's layer has."""
        entries = form_from(self.form).entries(state[prefix + KEYS[0]], state.pop(prefix + KEYS[1]))
        state.update({f"{prefix}weight{suffix}": value for suffix, value in entries.items()})

    def from_library(self, state: dict[str, Any], prefix: str) -> None:
        """The reverse. An unquantised weight is quantised."""
        codes, scales = (prefix + key for key in KEYS)
        if codes in state and scales not in state:
            others = {key: state.pop(key) for key in list(state) if key.startswith(f"{codes}.")}
            weight = bitsandbytes_weight(state[codes], others) if others else state[codes]
            state[codes], state[scales] = self.pack(weight, codes)

    def pack(self, weight: Tensor, name: str) -> Packed:
        """The bytes of a weight that is either unquantised or in this layer's form."""
        ours, theirs = form_from(self.form), form_of(weight)
        if theirs is None and weight.is_floating_point() and weight.shape == (ours.rows, ours.columns):
            return ours.quantise(weight)
        self.require_form(theirs, name)
        return ours.pack(weight)

    def require_form(self, theirs: Form | None, name: str) -> None:
        if str(theirs).split()[:7] != self.form.split()[:7]:  # the dtype that disguises the codes does not matter
            raise AutoshardError(
                f"{name} is stored as {theirs or 'an unknown format'}, and the model has {self.form}. Build the model "
                "with the dtype and the quantisation that it was saved with. Nothing was loaded."
            )


class _PackedLinear(PackedLayer):
    """A mixin that stands in for the forward of nn.Linear and of bitsandbytes' Linear4bit."""

    bias: Tensor | None

    def forward(self, input: Tensor) -> Tensor:
        device, form = input.device.type, form_from(self.form)
        if not input.is_floating_point():
            raise TypeError(f"a quantised linear layer needs a floating-point input, not {input.dtype}")
        dtype = getattr(self, "compute_dtype", None) or input.dtype
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else dtype
        result: Tensor = LINEAR(input.reshape(-1, form.columns).to(dtype), self.form, False, *self.packed)
        result = result if self.bias is None else result + self.bias.to(dtype)
        return result.to(input.dtype).view(*input.shape[:-1], form.rows)


@functools.cache
def _packed_class(kind: type[nn.Module]) -> type:
    is_linear = kind.forward is nn.Linear.forward or kind.forward.__qualname__ == "Linear4bit.forward"
    return type(kind.__name__, (_PackedLinear if is_linear else PackedLayer, kind), {"__module__": __name__})


def pack_layer(module: nn.Module, form: Form, packed: Sequence[Tensor]) -> None:
    """Make the module hold these bytes in place of its weight."""
    module.__class__ = _packed_class(type(module))  # type: ignore[arg-type]
    module._parameters.update(zip(KEYS, map(_frozen, packed), strict=True))
    state = vars(module)
    for stale in ("quant_state", "extra_repr"):
        state.pop(stale, None)
    if "_old_forward" in state:  # Accelerate's hooks call this
        state["_old_forward"] = type(module).forward.__get__(module)
    state["form"] = str(form)


def _frozen(tensor: Tensor) -> nn.Parameter:
    return tensor if isinstance(tensor, nn.Parameter) else nn.Parameter(tensor, requires_grad=False)


def _quantised(model: nn.Module, ignored: Collection[nn.Module]) -> Iterator[tuple[nn.Module, Form]]:
    skipped = {inner for module in ignored for inner in module.modules()}
    for prefix, module in model.named_modules():
        for key, weight in () if module in skipped else module._parameters.items():
            package = type(weight).__module__.partition(".")[0]
            if package not in _LIBRARIES or weight is None:
                continue
            form = form_of(weight) if key == "weight" else None
            if form is None or (package == "bitsandbytes" and not isinstance(module, nn.Linear)):
                raise AutoshardError(
                    f"{f'{prefix}.{key}'.lstrip('.')} of {type(module).__name__} is {package}'s "
                    f"{type(weight).__name__}, in a form that autoshard cannot shard. It supports {SUPPORTED}. Use "
                    "one of those, or list that module in ignored_modules."
                )
            if weight.requires_grad:
                raise AutoshardError(f"{prefix}.{key} is quantised, so it cannot be trained. Set requires_grad=False.")
            yield module, form


def pack_weights(model: nn.Module, ignored: Collection[nn.Module]) -> None:
    """Convert the model's quantised layers in place. It computes the same afterwards."""
    made: dict[int, tuple[Any, list[nn.Parameter]]] = {}  # for weights that are tied
    for module, form in list(_quantised(model, ignored)):
        weight: Any = module._parameters["weight"]
        if getattr(getattr(weight, "quant_state", None), "packing_format_for_cpu", False):
            module.state_dict()  # which undoes the order that bitsandbytes gives the codes for inference on a CPU
            form = form_of(weight) or form
        if id(weight) not in made:
            made[id(weight)] = weight, list(map(_frozen, form.blank() if weight.is_meta else form.pack(weight)))
        pack_layer(module, form, made[id(weight)][1])


def with_packed_weights(model: nn.Module, ignored: Collection[nn.Module]) -> nn.Module:
    """For planning: a model that shares all with this one, but whose quantised layers are packed and on meta."""
    forms = dict(_quantised(model, ignored))

    @functools.cache
    def twin_of(module: nn.Module) -> nn.Module:
        if forms.keys().isdisjoint(module.modules()):
            return module
        twin = object.__new__(type(module))
        children = {name: child and twin_of(child) for name, child in module._modules.items()}
        vars(twin).update(vars(module), _modules=children, _parameters=dict(module._parameters))
        if module in forms:
            pack_layer(twin, forms[module], forms[module].blank())
        return twin

    return twin_of(model)


def packed_layers(model: nn.Module) -> dict[str, PackedLayer]:
    """By the prefixes of their keys in a state dict."""
    modules = model.named_modules(remove_duplicate=False)
    return {f"{name}.".lstrip("."): module for name, module in modules if isinstance(module, PackedLayer)}


def packed_slots(model: nn.Module, slots: Sequence[Slot]) -> list[Slot]:
    holders = {id(layer._parameters) for layer in packed_layers(model).values()}
    return [slot for slot in slots if any(id(holder) in holders and key in KEYS for holder, key in slot.places)]


def converted(model: nn.Module, state: Mapping[str, Any], convert: Callable[..., None]) -> Any:
    """A state dict after `PackedLayer.to_library` or `from_library` for each layer."""
    if not (layers := packed_layers(model)) or not isinstance(state, dict):
        return state
    result = state.copy()
    if hasattr(state, "_metadata"):
        result._metadata = state._metadata  # type: ignore[attr-defined]
    for prefix, layer in layers.items():
        convert(layer, result, prefix)
    return result
