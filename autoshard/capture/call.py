"""One call's arguments: their names, which are batched, and what they look like for the whole mesh."""

from __future__ import annotations

import difflib
import inspect
import numbers
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed import tensor as dtensor

from autoshard.capture.tree import NONE, Container, Leaf, Structure, TensorLeaf, flatten, paths, show
from autoshard.errors import RUN_EAGERLY, AutoshardError, UntraceableError, suggestion
from autoshard.graph.layout import REPLICATE, SUM, Layout, Shard, chunked, is_valid, replace, replicated
from autoshard.graph.sizes import Shape
from autoshard.options import Options

_Parameter = inspect.Parameter


class Argument(NamedTuple):
    """Describes one tensor among a call's inputs, and how it lies on the mesh."""

    name: str
    shape: Shape  # for the whole mesh
    dtype: torch.dtype
    requires_grad: bool
    layout: Layout
    rows: Shard | None = None  # the dimension along which the ranks' pieces are joined, and the length of a piece
    distributed: bool = False  # passed as a DTensor
    declared: bool = False  # named in `input_placements`

    @property
    def guessed(self) -> bool:
        """Whether only its size says that it is batched."""
        return self.rows is not None and not self.declared and not self.distributed


@dataclass(frozen=True)
class Call:
    """Describes a call of the model as one device would get it, with all ranks' rows joined."""

    structure: Structure
    arguments: tuple[Argument, ...]
    parts: tuple[str, ...]  # this rank's arguments, for people, with keywords sorted
    batch_warnings: tuple[str, ...] = ()  # to warn of

    def show_joined(self) -> str:
        batched = [f"{item.name} along dimension {item.rows.dim}" for item in self.arguments if item.rows]
        return ", ".join(batched) or "no input"


def show_tensor(tensor: Tensor) -> str:
    text = f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"
    text += f" as {tuple(tensor.placements)}" if isinstance(tensor, dtensor.DTensor) else ""
    return text + (" requiring grad" if tensor.requires_grad else "")


def show_form(tensor: Tensor) -> str:
    """What the sizes leave open."""
    return f"{tensor.dtype} {tensor.ndim} {tensor.requires_grad} {tensor.layout} {tensor.is_nested}"


def show_arguments(
    structure: Structure, tensors: Sequence[Tensor], show_one: Callable[[Tensor], str] = show_tensor
) -> list[str]:
    names = list(map(show_one, tensors))
    args, kwargs = _args_and_kwargs(structure)
    return [show(part, names) for part in args] + sorted(f"{key}={show(part, names)}" for key, part in kwargs.items())


def _args_and_kwargs(structure: Any) -> tuple[Sequence[Structure], dict[str, Structure]]:
    """Take apart the structure of a call, which `flatten_call` made."""
    args, kwargs = structure.children
    return args.children, dict(zip(kwargs.context, kwargs.children, strict=True))


def flatten_call(args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Structure, list[Tensor]]:
    """The tensors are numbered alike whatever the order of the keywords, which the structure keeps."""
    tensors: list[Tensor] = []
    positional = flatten(tuple(args), tensors, inputs=True)
    by_key = {key: flatten(kwargs[key], tensors, inputs=True) for key in sorted(kwargs)}
    keywords = Container("dict", dict, tuple([by_key[key] for key in kwargs]), tuple(kwargs))
    return Container("sequence", tuple, (positional, keywords)), tensors


class CallReader:
    """Reads a model's calls by the names of forward's parameters, under the user's `input_placements`."""

    def __init__(self, model: nn.Module, options: Options) -> None:
        try:
            formal = list(inspect.signature(model.forward).parameters.values())
        except ValueError:  # a built-in function
            formal = [_Parameter("kwargs", _Parameter.VAR_KEYWORD)]
        self._options, self._declared = options, options.input_placements
        self._known = [item.name for item in formal if item.kind is not _Parameter.VAR_KEYWORD]
        self._positional = [item.name for item in formal if item.kind <= _Parameter.POSITIONAL_OR_KEYWORD]
        self._rest = next((item.name for item in formal if item.kind is _Parameter.VAR_POSITIONAL), "args")
        self._summed = {name for name, placement in self._declared.items() if placement.is_partial()}
        for option, names in (("input_placements", self._declared), ("pad_values", options.pad_values)):
            for name in names if len(self._known) == len(formal) else ():
                if name.partition(".")[0] not in self._known:
                    raise AutoshardError(
                        f"{option} names {name!r}, and forward takes {self._known}.{suggestion(name, self._known)}"
                    )

    def _name_at(self, position: int) -> str:
        if position < len(self._positional):
            return self._positional[position]
        return f"{self._rest}.{position - len(self._positional)}"

    def flatten(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Structure, list[Tensor]]:
        """A number that is to be summed over the ranks becomes a tensor."""

        def summable(name: str, value: Any) -> Any:
            return torch.tensor(value) if name in self._summed and isinstance(value, numbers.Real) else value

        if self._summed:
            args = [summable(self._name_at(position), value) for position, value in enumerate(args)]
            kwargs = {key: summable(key, value) for key, value in kwargs.items()}
        return flatten_call(args, kwargs)

    def _leaves(self, structure: Structure) -> list[tuple[str, Leaf]]:
        """Positional inputs, then keywords in the order of forward's parameters, then the others as they were given."""
        args, keywords = _args_and_kwargs(structure)
        roots = [(self._name_at(position), part) for position, part in enumerate(args)]
        roots += [(name, keywords.pop(name)) for name in self._known if name in keywords]
        return [leaf for name, part in (*roots, *keywords.items()) for leaf in paths(part, name)]

    def names(self, structure: Structure) -> dict[int, str]:
        """Those of the tensors, by their numbers and in the order of forward's parameters."""
        return {leaf.position: name for name, leaf in self._leaves(structure) if isinstance(leaf, TensorLeaf)}

    def _placement(self, name: str) -> dtensor.Placement | None:
        return by_name(self._declared, name)

    def describe(self, structure: Structure, tensors: Sequence[Tensor], differing: Collection[int] = ()) -> Call:
        """`differing` numbers the tensors that are known to differ along the batch axes."""
        leaves, names = self._leaves(structure), self.names(structure)
        self._check_declared(leaves)
        for tensor in tensors:
            if tensor.layout != torch.strided or tensor.is_nested:
                raise UntraceableError(
                    f"Sparse and nested tensors are not supported as inputs. Pass dense, padded tensors. {RUN_EAGERLY}",
                    "an input is sparse or nested",
                )
            if isinstance(tensor, dtensor.DTensor) and not self._options.join_batches:
                raise UntraceableError("An input is a DTensor.", "an input is a DTensor")
        rows, batch_warnings = self._rows(structure, tensors, names, differing)
        arguments = [self._argument(names[index], tensor, rows) for index, tensor in enumerate(tensors)]
        if rows is None:
            arguments = self._batch_of_dtensors(arguments)
        batch_warnings += self._misspelled([name for name, _ in leaves])
        return Call(structure, tuple(arguments), tuple(show_arguments(structure, tensors)), tuple(batch_warnings))

    def _check_declared(self, leaves: Sequence[tuple[str, Leaf]]) -> None:
        holders = [name for name, leaf in leaves if isinstance(leaf, TensorLeaf)]
        for declared, placement in self._declared.items():
            passed = [name for name, leaf in leaves if _is_within(name, declared) and leaf != NONE]
            if passed and not placement.is_replicate() and not any(_is_within(name, declared) for name in holders):
                raise AutoshardError(
                    f"input_placements gives {declared} as {placement!r}, but it holds no tensor. Pass it as one."
                )

    def _misspelled(self, passed: Sequence[str]) -> list[str]:
        """A forward that takes any keyword cannot say which names exist."""
        others = [name for name in passed if self._placement(name) is None]
        batch_warnings = []
        for declared in self._declared:
            if declared in self._known or any(_is_within(name, declared) for name in passed):
                continue
            if near := difflib.get_close_matches(declared, others, 1, 0.85):
                batch_warnings.append(
                    f"input_placements names {declared!r}, which this call lacks. Did you mean {near[0]!r}?"
                )
        return batch_warnings

    def _rows(
        self, structure: Structure, tensors: Sequence[Tensor], names: Mapping[int, str], differing: Collection[int]
    ) -> tuple[int | None, list[str]]:
        """The size on dimension 0 that marks an undeclared tensor as batched, and any doubt about it."""
        sizes, undeclared = {}, []
        for index, name in names.items():
            tensor, placement = tensors[index], self._placement(name)
            if isinstance(tensor, dtensor.DTensor) or not tensor.ndim:
                continue
            if placement is None:
                sizes[index] = tensor.shape[0]
                undeclared.append(index)
            elif isinstance(placement, dtensor.Shard):
                sizes[index] = tensor.shape[_joined_dim(name, tensor, placement)]
        if not sizes or not self._options.join_batches:
            return None, []
        first = next(iter(sizes))
        by_keyword = names[first].partition(".")[0] in _args_and_kwargs(structure)[1]
        if first in undeclared and not by_keyword:
            return sizes[first], []
        for index in undeclared:
            if index in differing:
                return sizes[index], []
        unordered = by_keyword and names[first].partition(".")[0] not in self._known
        if unordered and self._options.data_ranks > 1 and len({sizes[index] for index in undeclared}) > 1:
            return sizes[first], [
                f"Nothing shows which keyword has the batch on dimension 0, so the first, {names[first]}, is taken to. "
                "Give the others in input_placements, as Shard(0) or Replicate()."
            ]
        return sizes[first], []

    def _argument(self, name: str, tensor: Tensor, rows: int | None) -> Argument:
        mesh, batch_axes, copies = self._options.mesh, self._options.batch_axes, self._options.data_ranks
        placement, shape = self._placement(name), list(tensor.shape)
        plain = Argument(name, tuple(shape), tensor.dtype, tensor.requires_grad, replicated(mesh))
        if isinstance(tensor, dtensor.DTensor):
            return plain._replace(layout=_layout_of(tensor, mesh), distributed=True)
        plain = plain._replace(declared=placement is not None)
        if placement is None and shape[:1] == [rows]:
            placement = dtensor.Shard(0)
        if placement is None or placement.is_replicate():
            return plain
        if not isinstance(placement, dtensor.Shard):
            if tensor.dtype == torch.bool:
                raise AutoshardError(f"input_placements sums {name}, which is boolean. Pass it as integers.")
            splits = [axis in batch_axes and ranks > 1 for axis, ranks in enumerate(mesh)]
            return plain._replace(layout=tuple(SUM if split else REPLICATE for split in splits))
        dim = _joined_dim(name, tensor, placement)
        if not shape[dim] and copies > 1:
            raise AutoshardError(f"The input {name} has no rows. Give every rank the same, non-zero number of rows.")
        piece, shape[dim] = Shard(dim, shape[dim]), shape[dim] * copies
        layout = chunked(tuple(shape), [dim if axis in batch_axes else None for axis in range(len(mesh))], mesh)
        return plain._replace(shape=tuple(shape), layout=layout, rows=piece)

    def _batch_of_dtensors(self, arguments: list[Argument]) -> list[Argument]:
        """Where only DTensors are passed, the first one's dimension 0 is the batch."""
        copies = self._options.data_ranks
        lengths = [item.shape[0] for item in arguments if item.distributed and item.shape]
        rows = next((length for length in lengths if not length % copies), 0)
        return [
            item._replace(rows=Shard(0, rows // copies)) if rows and item.distributed and item.shape[:1] == (rows,)
            else item
            for item in arguments
        ]  # fmt: skip


def by_name(table: Mapping[str, Any], name: str) -> Any:
    """The entry for an input, or for the nearest container around it. None if there is none."""
    while name and name not in table:
        name = name.rpartition(".")[0]
    return table.get(name)


def _is_within(name: str, outer: str) -> bool:
    return name == outer or name.startswith(f"{outer}.")


def _joined_dim(name: str, tensor: Tensor, placement: dtensor.Shard) -> int:
    if not -tensor.ndim <= placement.dim < tensor.ndim:
        raise AutoshardError(
            f"input_placements gives {name} as {placement!r}, but it is {show_tensor(tensor)}. Name a dimension that "
            "it has, or Partial() for a number that is summed."
        )
    return placement.dim % tensor.ndim


def _layout_of(tensor: dtensor.DTensor, mesh: Shape) -> Layout:
    shape = tuple(tensor.shape)
    supported = [
        type(p) in (dtensor.Shard, dtensor.Replicate) or (type(p) is dtensor.Partial and p.reduce_op == "sum")
        for p in tensor.placements
    ]
    if tuple(tensor.device_mesh.shape) != mesh or not all(supported):
        raise AutoshardError(
            f"The DTensor input {show_tensor(tensor)} must lie on the model's mesh {mesh}, with Shard, Replicate or "
            "Partial() placements. Redistribute it, or pass its full_tensor()."
        )
    layout = chunked(shape, [p.dim if isinstance(p, dtensor.Shard) else None for p in tensor.placements], mesh)
    if not is_valid(shape, layout, mesh):
        raise AutoshardError(
            f"The DTensor input {show_tensor(tensor)} is sharded unevenly. Pad it, or redistribute it to Replicate()."
        )
    for axis, placement in enumerate(tensor.placements):
        if placement.is_partial() and mesh[axis] > 1:
            layout = replace(layout, axis, SUM)
    return layout
