"""Checked figures: every value of a cost model passes through here, whether assigned, passed or read from a file.

Pydantic checks the values. The tables around them are ours, since a pydantic model neither checks an assignment to
`model.flops[dtype]` nor merges a partial mapping into what a field holds.
"""

from __future__ import annotations

import difflib
import functools
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass
from typing import Annotated, Any

import torch
from pydantic import Field, FiniteFloat, TypeAdapter, ValidationError

from autoshard.costs.work import ATTENTION_KERNELS, COLLECTIVE_KINDS, OP_KINDS
from autoshard.errors import AutoshardError
from autoshard.units import parse_bytes

DTYPES = ("float64", "float32", "bfloat16", "float16", "float8")


def dtype_key(dtype: torch.dtype) -> str:
    """The name under which a dtype's rate is stored."""
    name = str(dtype).removeprefix("torch.")
    return "float8" if name.startswith("float8") else name


def unknown_name(what: str, name: object, known: Iterable[str], prefix: str = "") -> AutoshardError:
    """The error for a misspelt name, with the nearest right one."""
    known = list(known)
    nearest = difflib.get_close_matches(str(name).lower(), known, n=1)
    hint = f"Did you mean '{prefix}{nearest[0]}'? " if nearest else ""
    return AutoshardError(f"Unknown {what} '{prefix}{name}'. {hint}Choose from: {', '.join(known)}.")


def _refusal(name: str, wanted: str, value: object) -> AutoshardError:
    return AutoshardError(f"The cost model's '{name}' must be {wanted}, but is {value!r}.")


@dataclass(frozen=True)
class ScalarSchema:
    """Checks one value of a cost model with pydantic, and words the refusal. A whole number may be written as 80e9."""

    wanted: str
    kind: type
    limits: tuple[tuple[str, Any], ...] = ()  # arguments of pydantic's Field

    def check(self, name: str, value: Any) -> Any:
        if self == _BYTES and isinstance(value, str):
            value = parse_bytes(f"The cost model's '{name}'", value)
        try:
            return self.kind(_adapter(self).validate_python(value, strict=True))
        except ValidationError as error:
            no_number = error.errors()[0]["type"] == "float_type"
            wanted = f"{self.wanted}, with no quotes or unit" if no_number else self.wanted
            raise _refusal(name, wanted, value) from None


def _figure(wanted: str, kind: type, **limits: Any) -> ScalarSchema:
    return ScalarSchema(wanted, kind, tuple(limits.items()))


@functools.cache
def _adapter(figure: ScalarSchema) -> TypeAdapter[Any]:
    """Kept apart from the figure, which is copied and pickled with each cost model."""
    hint: Any = FiniteFloat if figure.kind in (int, float) else figure.kind
    return TypeAdapter(Annotated[hint, Field(**dict(figure.limits))])


@dataclass(frozen=True)
class TableSchema:
    """Describes a table whose values all have one schema. With no `keys`, any string is a key."""

    form: FieldSchema
    keys: tuple[str, ...] | None = None


FieldSchema = ScalarSchema | TableSchema | Mapping[str, Any]

_SECONDS = _figure("a finite number of seconds, 0 or more", float, ge=0)
_RATE = _figure("a finite rate per second, above 0", float, gt=0)
_SHARE = _figure("a number from 0 to 1", float, ge=0, le=1)
_EFFICIENCY = _figure("a number above 0 and at most 1", float, gt=0, le=1)
_FACTOR = _figure("a finite number, 1 or more", float, ge=1)
_COUNT = _figure("a whole number, 1 or more", int, ge=1, multiple_of=1)
_BYTES = _figure('a whole number of bytes, or a size such as "24GiB"', int, ge=1, multiple_of=1)
_FLAG = _figure("true or false", bool)
_TEXT = _figure("a string that is not empty", str, min_length=1)
_DEVICE_TYPE = _figure("'cpu' or 'cuda'", str, pattern="^(cpu|cuda)$")
_LINK = {
    "latency": TableSchema(_SECONDS, COLLECTIVE_KINDS),
    "hop_latency": _SECONDS,
    "bandwidth": TableSchema(_RATE, COLLECTIVE_KINDS),
}
_NODE_LINK = _LINK | {"protocol_delay": _SECONDS, "scaling": _figure("a number from -4 to 4", float, ge=-4, le=4)}

FIELDS: Mapping[str, FieldSchema] = {
    "name": _TEXT,
    "device_type": _DEVICE_TYPE,
    "device_memory": _BYTES,
    "node_size": _COUNT,
    "overlap": _SHARE,
    "sustained": _EFFICIENCY,
    "fusion": _SHARE,
    "launch_time": _SECONDS,
    "memory_bandwidth": _RATE,
    "memory_overlap": _SHARE,
    "cache_size": _BYTES,
    "cache_speedup": _FACTOR,
    "switch_reduction": _FLAG,
    "grouped_kernel": _FLAG,
    "flops": TableSchema(_RATE, DTYPES),
    "op_overhead": TableSchema(_SECONDS, OP_KINDS),
    "compute_efficiency": TableSchema(_EFFICIENCY, OP_KINDS),
    "memory_efficiency": TableSchema(_EFFICIENCY, OP_KINDS),
    "attention_speed": TableSchema(_EFFICIENCY, ATTENTION_KERNELS),
    "intra_node": _NODE_LINK,
    "inter_node": _LINK,
    "axes": TableSchema(_LINK),
    "host": {"memory": _BYTES, "latency": _SECONDS, "link_bandwidth": _RATE, "bandwidth": _RATE},
}
# A file without a base may leave these out, since older ones do.
OPTIONAL = {"attention_speed", "grouped_kernel", "host", "protocol_delay", "scaling"}
OPTIONAL |= {"sustained", "fusion", "launch_time"}


class FigureTable(MutableMapping[str, Any]):
    """This mapping holds a cost model's table, and checks each key and value as it is stored."""

    __slots__ = ("_form", "_items", "_name")

    def __init__(self, name: str, form: TableSchema | Mapping[str, FieldSchema]) -> None:
        self._name = name
        self._form = form
        self._items: dict[str, Any] = {}

    def __setitem__(self, key: str | torch.dtype, value: Any) -> None:
        key = dtype_key(key) if isinstance(key, torch.dtype) else key
        form = self._form
        known = form.keys if isinstance(form, TableSchema) else form
        if known is not None and key not in known:
            if key in FIELDS:
                raise AutoshardError(
                    f"The cost model's '{key}' does not belong in '{self._name}'. "
                    "In a file, put it above the first [table]."
                )
            raise unknown_name("cost model field", key, known, prefix=f"{self._name}.")
        name = f"{self._name}.{_TEXT.check(f'{self._name} key', key)}"
        self._items[key] = assigned(
            name, form.form if isinstance(form, TableSchema) else form[key], self.get(key), value
        )

    def __getitem__(self, key: str | torch.dtype) -> Any:
        return self._items[dtype_key(key) if isinstance(key, torch.dtype) else key]

    def __delitem__(self, key: str) -> None:
        if self._name.partition(".")[0] != "axes":
            raise AutoshardError(f"The cost model's '{self._name}.{key}' cannot be removed. Assign another value.")
        del self._items[key]

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(self._items))

    def __len__(self) -> int:
        return len(self._items)

    def __repr__(self) -> str:
        return repr(dict(self))


def assigned(name: str, form: FieldSchema, old: Any, new: Any) -> Any:
    """What a field holds once `new` is assigned over `old`, which is left as it was.

    A mapping changes only the entries that it names, and one number stands for every kind or dtype.
    """
    if isinstance(form, ScalarSchema):
        return form.check(name, new)
    if not isinstance(new, Mapping):
        if not (isinstance(form, TableSchema) and form.keys):
            raise _refusal(name, "a table", new)
        new = dict.fromkeys(form.keys, assigned(name, form.form, None, new))
    table = FigureTable(name, form)
    table.update(old or {})
    table.update(new)
    return table


def plain(value: Any) -> Any:
    """A figure with its tables turned into dicts."""
    return {key: plain(item) for key, item in value.items()} if isinstance(value, Mapping) else value
