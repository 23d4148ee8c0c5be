"""The cost model: a roofline for ops, and latency plus bandwidth for collectives."""

from __future__ import annotations

import difflib
import math
import os
from collections.abc import Iterator, Mapping
from typing import Any, Self

import torch

from autoshard.costs import storage
from autoshard.costs.fields import FIELDS, OPTIONAL, assigned, dtype_key, plain, unknown_name
from autoshard.costs.presets import preset_figures
from autoshard.costs.work import COLLECTIVE_KINDS, OP_KINDS, Collective, Op
from autoshard.errors import AutoshardError

MATRIX_KINDS = ("matmul", "attention", "convolution")
_FULL_NODE = 8  # the ranks for which a link within a node has its stated bandwidth


class CostModel:
    """A cost model predicts the seconds of each op and collective. `CostModel()` has the "cpu" preset's figures.

    The fields below can be assigned, or passed as keywords, and so can a subclass's own. The manual describes
    each. Assigning a mapping to a table changes only the entries that it names, and one number sets every kind or
    dtype. A subclass may override `op_time` and `collective_time`, through which every price comes. For example::

        costs = autoshard.CostModel.preset("h100", node_size=4)
        costs.inter_node["bandwidth"] = 12e9
        costs.save("costs.toml")
        autoshard.make_plan(model, (8,), (rows,), cost_model=autoshard.CostModel.load("costs.toml"))
    """

    name: str
    device_type: str
    device_memory: int
    node_size: int
    overlap: float
    sustained: float
    fusion: float
    launch_time: float
    memory_bandwidth: float
    memory_overlap: float
    cache_size: int
    cache_speedup: float
    switch_reduction: bool
    grouped_kernel: bool
    # Tables. They are typed loosely because a number or a partial mapping may be assigned to them.
    flops: Any
    op_overhead: Any
    compute_efficiency: Any
    memory_efficiency: Any
    attention_speed: Any
    intra_node: Any
    inter_node: Any
    axes: Any
    host: Any

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        # Filled here, so that a subclass works even if its __init__ does not call ours.
        return cls._blank(preset_figures("cpu"))

    def __init__(self, **fields: Any) -> None:
        self._update(fields)

    @classmethod
    def preset(cls, name: str, /, **fields: Any) -> Self:
        """Return the model for "cpu" or for a GPU, such as "h100" or "rtx4090", with the given fields changed."""
        model = cls._blank(preset_figures(name))
        cls.__init__(model)
        model._update(fields)
        return model

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a TOML file that either gives every field, or names a `base` preset and changes some."""
        try:
            base, fields = storage.read(path)
            model = cls.preset("cpu" if base is None else base, **fields)
            if base is None and "grouped_kernel" not in fields:  # an older file, under which GPUs were priced so
                model.grouped_kernel = model.device_type == "cuda"
            if base is None and "fusion" not in fields:
                model.fusion = float(model.device_type == "cuda")
            if base is None and "host" not in fields and model.device_type == "cuda":
                model.host = preset_figures("h100")["host"]
            missing = list(_missing(CostModel()._figures(), fields)) if base is None else []
            if missing:
                raise AutoshardError(
                    f'It lacks {", ".join(missing)}. Add them, or name a preset to take them from: base = "h100".'
                )
        except AutoshardError as error:
            raise AutoshardError(f"Cannot load the cost model in {path}. {error}") from error
        return model

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write every field as TOML. A subclass's own attributes and methods are not written."""
        storage.write(path, self._figures())

    def peak_flops(self, dtype: torch.dtype) -> float:
        """Return the device's matmul rate in FLOP per second. Integer and complex dtypes get float32's."""
        return float(self.flops.get(dtype_key(dtype), self.flops["float32"]))

    def op_time(self, op: Op) -> float:
        """Return the seconds that one rank spends on `op`. An op without arithmetic or traffic is free."""
        if op.kind not in OP_KINDS:
            raise unknown_name("op kind", op.kind, OP_KINDS)
        if not op.flops and not op.bytes:
            return 0.0
        # Only matrix units are faster in low precision; other ops compute in float32 or wider.
        dtype = op.dtype if op.kind in MATRIX_KINDS or op.dtype == torch.float64 else torch.float32
        compute = op.flops / (self.peak_flops(dtype) * self.compute_efficiency[op.kind])
        if op.kernels and dtype.itemsize == 2:  # wider dtypes have no fast kernel, and their peak says so already
            compute /= max(self.attention_speed[kernel] for kernel in op.kernels)
        memory = memory_traffic(self, op) / (self.memory_bandwidth * self.memory_efficiency[op.kind])
        overhead = op.launches * self.op_overhead[op.kind]
        return float(overhead + compute + memory - self.memory_overlap * min(compute, memory))

    def collective_time(self, collective: Collective) -> float:
        """Return the seconds from the start of `collective` to its end, with nothing running beside it."""
        kind, size = collective.kind, collective.group_size
        if kind not in COLLECTIVE_KINDS:
            raise unknown_name("collective kind", kind, COLLECTIVE_KINDS)
        if size <= 1:
            return 0.0
        nodes, local = collective.spread(self.node_size)
        intra, inter = self.intra_node, self.inter_node
        latency = (intra if nodes == 1 else inter)["latency"][kind]
        all_hops, inter_hops = hops(kind, size), hops(kind, nodes)
        hop_latency = (inter_hops * inter["hop_latency"] + (all_hops - inter_hops) * intra["hop_latency"]) / all_hops
        bandwidth = intra["bandwidth"][kind] * (min(local, _FULL_NODE) / _FULL_NODE) ** intra["scaling"]
        if nodes > 1:
            network = network_cards(kind, size, local) * inter["bandwidth"][kind]
            bandwidth = min(bandwidth, network) if local > 1 else network

        # A group over several axes is as slow as the slowest of them.
        links = [self.axes.get(axis, {}) for axis in collective.axes] or [{}]
        latency = max(link.get("latency", {}).get(kind, latency) for link in links)
        hop_latency = max(link.get("hop_latency", hop_latency) for link in links)
        bandwidth = min(link.get("bandwidth", {}).get(kind, bandwidth) for link in links)
        sent = collective.bytes * traffic(kind, size, self.switch_reduction and nodes == 1)
        # NCCL sends short messages at half the bandwidth, until its faster protocol is worth that one's delay.
        slow_start = min(sent / bandwidth, intra["protocol_delay"])
        return float(latency + all_hops * hop_latency + slow_start + sent / bandwidth)

    def transfer_time(self, size: int, ranks: int) -> float:
        """Return the seconds of a copy to or from the host, while that many ranks of a node copy as much."""
        host = self.host
        return float(host["latency"] + size / min(host["link_bandwidth"], host["bandwidth"] / ranks))

    def __setattr__(self, name: str, value: Any) -> None:
        if name in FIELDS:
            value = assigned(name, FIELDS[name], vars(self).get(name), value)
        elif not self._may_keep(name):
            raise unknown_name("cost model field", name, FIELDS)
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in self._figures().items())})"

    @classmethod
    def _blank(cls, figures: Mapping[str, Any]) -> Self:
        """An instance with these figures, before `__init__`. Fields in a subclass's body win over them."""
        model = object.__new__(cls)
        for name, form in FIELDS.items():
            value = assigned(name, form, None, figures[name])
            if hasattr(cls, name) and not isinstance(getattr(cls, name), property):
                value = assigned(name, form, value, getattr(cls, name))
            vars(model)[name] = value
        return model

    @classmethod
    def _may_keep(cls, name: str) -> bool:
        """Whether `name` is a method or a subclass's own attribute, and not a misspelt field."""
        if name.startswith("_") or hasattr(cls, name):
            return True
        if any(name in getattr(base, "__annotations__", ()) for base in cls.__mro__):
            return True
        # Short fields such as "name" and "axes" are near too many honest words.
        long_fields = [field for field in FIELDS if len(field) > 5]
        return cls is not CostModel and not difflib.get_close_matches(name, long_fields, cutoff=0.87)

    def _update(self, fields: Mapping[str, Any]) -> None:
        for name, value in fields.items():
            if name not in FIELDS and not hasattr(self, name):
                raise unknown_name("cost model field", name, FIELDS)
            setattr(self, name, value)

    def _figures(self) -> dict[str, Any]:
        return {name: plain(getattr(self, name)) for name in FIELDS}


def memory_traffic(model: CostModel, op: Op) -> float:
    """An op's bytes, with those that fit in the cache counted for less."""
    cached = min(op.bytes, model.cache_size)
    return op.bytes - cached + cached / model.cache_speedup


def hops(kind: str, size: int) -> int:
    """Messages that follow one another in a collective: up and down a tree for all-reduce, otherwise round a ring."""
    return 2 * math.ceil(math.log2(size)) if kind == "all_reduce" else size - 1


def network_cards(kind: str, size: int, local: int) -> float:
    """How many cards' worth of bandwidth a group has between nodes, with `local` of its ranks on each.

    A ring leaves each node once, through the cards of all its ranks there. In an all-to-all each rank has only its
    own card, but what is for its own node does not pass through it.
    """
    return (size - 1) / (size - local) if kind == "all_to_all" else local


def traffic(kind: str, size: int, switch_reduction: bool) -> float:
    """Bytes that each rank sends for each byte of the buffer."""
    ring = (size - 1) / size
    if kind != "all_reduce":
        return ring
    # With the sum done in the switch, a rank sends its buffer once and then its share of the result.
    return min(2 * ring, 1 + 1 / size) if switch_reduction else 2 * ring


def _missing(wanted: Mapping[str, Any], given: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for name, value in wanted.items():
        if name not in given:
            if value != {} and name not in OPTIONAL:
                yield prefix + name
        elif isinstance(given[name], Mapping):
            yield from _missing(value, given[name], f"{prefix}{name}.")
