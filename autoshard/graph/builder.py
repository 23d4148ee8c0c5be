"""Appends ops to a graph and works out the metadata of their results."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from autoshard.graph.ir import Node, Origin, Provenance, Value, call_signature
from autoshard.graph.sizes import map_sizes, sizes_in

aten = torch.ops.aten
_STAND_INS = (1009, 2003)


class GraphBuilder:
    """Appends ops to a graph. New nodes get the `backward`, `origin` and `note` that it has at the time."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.nodes: list[Node] = []
        self.backward = False
        self.origin = Origin()
        self.note = Provenance()
        self._inferred: dict[Any, Any] = {}

    def add(
        self,
        target: Any,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        results: list[Value],
        slots: tuple[int, ...] | None = None,
    ) -> list[Value]:
        """Append a call whose results are known."""
        self.nodes.append(Node(target, tuple(args), kwargs, results, slots, self.backward, self.origin, self.note))
        return results

    def op(self, target: Any, *args: Any, **kwargs: Any) -> Any:
        """Append a call of an OpOverload. Returns a value, or a list of them if the op returns several tensors."""
        key = call_signature(target, args, kwargs)
        if key not in self._inferred:
            self._inferred[key] = self._infer(Node(target, args, kwargs, []))
        templates, slots = self._inferred[key]
        results = self.add(target, args, kwargs, [value.like() for value in templates], slots)
        return results[0] if slots is None else results

    def _infer(self, node: Node) -> tuple[list[Value], tuple[int, ...] | None]:
        """Sizes that change are replaced by numbers and then recognised again. Two sets of numbers must agree."""
        sizes = list(dict.fromkeys(sizes_in([node.args, node.kwargs, [value.shape for value in node.operands]])))
        if not sizes:
            return self._run_on_meta(node)
        outcomes = []
        for first in _STAND_INS:
            numbers = {size: first + 2 * index for index, size in enumerate(sizes)}
            operands = [value.like(map_sizes(value.shape, numbers.__getitem__)) for value in node.operands]
            args, kwargs = map_sizes(node.bind(operands), numbers.__getitem__)
            results, slots = self._run_on_meta(Node(node.target, args, kwargs, []))
            known: dict[int, Any] = {number: size for size, number in numbers.items()}
            outcomes.append([value.like([known.get(size, size) for size in value.shape]) for value in results])
        if repr(outcomes[0]) != repr(outcomes[1]):
            raise NotImplementedError(f"the shape of {node} does not follow from its operands' sizes")
        return outcomes[0], slots

    def _run_on_meta(self, node: Node) -> tuple[list[Value], tuple[int, ...] | None]:
        args, kwargs = node.bind(torch.empty(v.shape, dtype=v.dtype, device="meta") for v in node.operands)
        device = kwargs.get("device") or next((v.device for v in node.operands if v.ndim), None)
        device = device or (node.operands[0].device if node.operands else self.device)
        if "device" in kwargs:
            kwargs["device"] = torch.device("meta")
        returned = node.target(*args, **kwargs)
        if isinstance(returned, torch.Tensor):
            return [Value(tuple(returned.shape), returned.dtype, device)], None
        slots = tuple(slot for slot, tensor in enumerate(returned) if tensor is not None)
        return [Value(tuple(returned[slot].shape), returned[slot].dtype, device) for slot in slots], slots

    def reshape(self, value: Value, shape: Sequence[int]) -> Value:
        if value.shape == tuple(shape):
            return value
        return self.add(aten.reshape.default, (value, list(shape)), {}, [value.like(shape)])[0]

    def stretches(self, value: Value, dim: int, length: int) -> Value:
        """A view in which `dim` is two dimensions, of which the second has that length."""
        return self.reshape(value, (*value.shape[:dim], value.shape[dim] // length, length, *value.shape[dim + 1 :]))

    def permute(self, value: Value, order: Sequence[int]) -> Value:
        if list(order) == sorted(order):
            return value
        return self.add(aten.permute.default, (value, list(order)), {}, [value.like([value.shape[d] for d in order])])[
            0
        ]

    def cast(self, value: Value, dtype: torch.dtype) -> Value:
        if value.dtype == dtype:
            return value
        return self.add(aten._to_copy.default, (value,), {"dtype": dtype}, [value.like(dtype=dtype)])[0]

    def to(self, value: Value, device: torch.device) -> Value:
        if value.device == device:
            return value
        moved = Value(value.shape, value.dtype, device)
        return self.add(aten._to_copy.default, (value,), {"device": device}, [moved])[0]

    def clone(self, value: Value) -> Value:
        """A contiguous copy."""
        return self.add(aten.clone.default, (value,), {"memory_format": torch.contiguous_format}, [value.like()])[0]

    def full(self, like: Value, fill: Any) -> Value:
        kwargs = {"dtype": like.dtype, "device": like.device}
        return self.add(aten.full.default, (list(like.shape), fill), kwargs, [like.like()])[0]


class RankBuilder(GraphBuilder):
    """Builds one rank's graph. Its place in the mesh is an input, so that all ranks have the same graph."""

    def __init__(self, device: torch.device, mesh: tuple[int, ...]) -> None:
        super().__init__(device)
        self.mesh = mesh
        self.coordinates = [Value((1,), torch.int64, device) for _ in mesh]
        # The step's seed and then the coordinates, where a kernel can read them without waiting for the device.
        self.seed = Value((1 + len(mesh),), torch.int64, torch.device("cpu"))

    def coordinate(self, axis: int, beside: Value) -> Value:
        """This rank's place on the axis, on the device of another tensor."""
        return self.to(self.coordinates[axis], beside.device)

    def positions(self, axis: int, block: int, beside: Value) -> Value:
        """Where this rank's block lies in a stretch that the axis splits."""
        count = self.op(aten.arange.default, block, dtype=torch.int64, device=beside.device)
        return self.op(aten.add.Tensor, count, self.op(aten.mul.Scalar, self.coordinate(axis, beside), block))
