"""Pads the ranks' inputs on the right to common sizes before they are joined, and cuts the outputs back."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from autoshard.capture.call import by_name
from autoshard.capture.padding import find_leaks
from autoshard.capture.tree import unflatten
from autoshard.errors import AutoshardError
from autoshard.graph.ir import live_nodes
from autoshard.graph.joint import Output
from autoshard.graph.sizes import Shape, Size, concrete_shape, size_hints, symbols_of
from autoshard.options import Options
from autoshard.runtime.checks.call_check import CallChecks
from autoshard.runtime.checks.call_summary import CallSummary
from autoshard.runtime.dynamic_shapes import Dimension, Shapes
from autoshard.runtime.program import Program
from autoshard.runtime.signature import Request
from autoshard.runtime.size_ranges import MOST_SIZES

_aten = torch.ops.aten
_MERGING = (_aten.repeat.default, _aten.view.default, _aten._unsafe_view.default, _aten.reshape.default)
_IGNORED_LABEL = -100
_TOKENS, _LABELS = ("input_ids", "decoder_input_ids"), ("labels", "shift_labels")
_ZEROS = (
    *("attention_mask", "decoder_attention_mask", "token_type_ids", "position_ids", "decoder_position_ids"),
    *("inputs_embeds", "decoder_inputs_embeds"),
)


class Padder:
    """Pads one rank's call to the sizes that the ranks have agreed on. It needs no other rank."""

    def __init__(self, model: nn.Module, options: Options, calls: CallChecks) -> None:
        self._model, self._options, self._calls = model, options, calls
        self._checked = weakref.WeakKeyDictionary[Program, set[tuple[Dimension, ...]]]()  # what each can have padded
        # For each program, the outputs' shapes by the inputs' shapes before and after padding.
        self._cut_shapes = weakref.WeakKeyDictionary[Program, dict[tuple[Shapes, Shapes], list[Shape]]]()

    def can_pad(self, request: Request) -> bool:
        return self._options.data_ranks > 1 and bool(self._values(request))

    def _values(self, request: Request) -> dict[int, float]:
        """What pads each tensor that can be padded, by its number."""
        names, table = self._calls.reader.names(request.signature.structure), dict(self._options.pad_values)
        if "attention_mask" in names.values():
            table = self._conventions({name: request.given[index] for index, name in names.items()}) | table
        found = {index: by_name(table, name) for index, name in names.items() if table}
        return {i: value for i, value in found.items() if value is not None and type(request.given[i]) is not DTensor}

    def _conventions(self, tensors: Mapping[str, Tensor]) -> dict[str, float]:
        """Hugging Face's. They do not say how to pad a matrix of masks, or labels that are no classes."""
        if tensors["attention_mask"].ndim != 2:
            return {}
        config: Any = getattr(self._model, "config", None)
        config = config.get_text_config() if hasattr(config, "get_text_config") else config
        token = max(getattr(config, "pad_token_id", None) or 0, 0)
        labels = [name for name in _LABELS if name in tensors and tensors[name].dtype == torch.int64]
        return dict.fromkeys(_ZEROS, 0) | dict.fromkeys(_TOKENS, token) | dict.fromkeys(labels, _IGNORED_LABEL)

    def pad(self, request: Request, least: Shapes, most: Shapes) -> tuple[Sequence[Any], Mapping[str, Any]] | None:
        """The arguments with each size as large as on any rank. None if the ranks differ in what cannot be padded."""
        values, tensors = self._values(request), list(request.given)
        names = self._calls.reader.names(request.signature.structure)
        for index, (own, smallest, largest) in enumerate(zip(request.shapes, least, most, strict=True)):
            if smallest == largest:
                continue
            rows = getattr(by_name(self._options.input_placements, names[index]), "dim", 0) % len(own)
            if index not in values or smallest[rows] != largest[rows]:
                return None
            if own != largest:
                widths = [
                    width for mine, size in zip(own[::-1], largest[::-1], strict=True) for width in (0, size - mine)
                ]
                tensors[index] = nn.functional.pad(tensors[index], widths, value=values[index])
        args, kwargs = unflatten(request.signature.structure, tensors)
        return args, kwargs

    def may_use(self, program: Program, least: Shapes, most: Shapes) -> bool:
        """Only a graph with symbols for the padded lengths shows what the padding reaches, so such a one is tried."""
        symbolic = {place for dimensions, _ in program.pattern.symbols for place in dimensions}
        return program.has_padded or symbolic.issuperset(_padded_dimensions(least, most))

    def _require_no_leak(self, program: Program, request: Request, padded: tuple[Dimension, ...]) -> None:
        """Whoever gives `pad_values` means the model to see them. Reading from the end is wrong in any case."""
        analysis, names = program.ranges.planner.analysis, self._calls.reader.names(request.signature.structure)
        inputs = [item.value for item in analysis.joint.inputs if item.kind == "argument"]
        is_asked = all(by_name(self._options.pad_values, names[tensor]) is not None for tensor, _ in padded)
        sizes: list[Any] = [inputs[tensor].shape[dim] for tensor, dim in padded]
        if not all(type(size) is Size for size in sizes):
            if not is_asked:
                raise _leaking("forward turns a length into a Python number, so nothing shows what the padding reaches")
            return
        values = {inputs[index]: value for index, value in self._values(request).items()}
        with size_hints(program.sizes):
            for node, deed, counts_from_the_end in find_leaks(analysis, symbols_of(sizes).values(), values):
                if counts_from_the_end or not is_asked:
                    where = node.origin.source or node.origin.module or "the model"
                    raise _leaking(f"{node.target} at {where} {deed}, so the padding would change the result")

    def cutter(
        self, program: Program, request: Request, summary: CallSummary
    ) -> Callable[[Sequence[Tensor]], list[Tensor]]:
        """What cuts the program's outputs to the sizes that they would have for this rank's own inputs.

        Every rank first tries the least sizes, so that all raise together if the outputs cannot be cut.
        """
        assert summary.shapes is not None
        (least, most), own, program.has_padded = summary.shapes, request.shapes, True
        arguments = range(len(program.slots), len(program.slots) + len(own))
        if program.fills_arguments or not set(arguments).isdisjoint(program.step.updated):
            raise AutoshardError(
                "The ranks' lengths differ, and forward changes its arguments, which it would get as padded copies. "
                "Pad them to a common length yourself, or pass join_batches=False."
            )
        known = self._cut_shapes.setdefault(program, {})
        if len(known) >= MOST_SIZES:
            known.clear()

        def shapes_for(sizes: Shapes) -> list[Shape]:
            if (sizes, most) not in known:
                known[sizes, most] = self._own_shapes(program, sizes, most)
            return known[sizes, most]

        shapes_for(least)
        if (padded := _padded_dimensions(least, most)) not in self._checked.setdefault(program, set()):
            self._require_no_leak(program, request, padded)
            self._checked[program].add(padded)
        rows = self._rows(program)
        return lambda tensors: _cut_all(program.outputs, shapes_for(own), rows, tensors)

    def _rows(self, program: Program) -> int:
        with size_hints(program.sizes):
            return next((concrete_shape(item.rows)[1] for item in program.call.arguments if item.rows), 1)

    def _own_shapes(self, program: Program, own: Shapes, padded: Shapes) -> list[Shape]:
        """Of the outputs on this rank."""
        pattern = program.pattern
        sizes = tuple(own[tensor][dim] // unit for ((tensor, dim), *_), unit in pattern.symbols)
        with size_hints(program.sizes):
            joined = [concrete_shape(output.value.shape) for output in program.outputs]
            arguments = [item._replace(shape=concrete_shape(item.shape)) for item in program.call.arguments]
        shapes: Sequence[Shape] | None
        if pattern.at(sizes) == own:
            with size_hints(sizes):
                shapes = [concrete_shape(output.value.shape) for output in program.outputs]
        else:
            for index, item in enumerate(arguments):
                dims = zip(item.shape, own[index], padded[index], strict=True)
                arguments[index] = item._replace(shape=tuple(n if mine == most else mine for n, mine, most in dims))
            shapes = self._calls.output_shapes(dataclasses.replace(program.call, arguments=tuple(arguments)))
        if shapes is None or list(map(len, shapes)) != list(map(len, joined)):
            raise _uncuttable("The model does not give the same outputs for this rank's own lengths")
        local = []
        for output, shape, whole in zip(program.outputs, shapes, joined, strict=True):
            if shape != whole and (_has_padding_inside(program, output) or any(map(int.__gt__, shape, whole))):
                raise _uncuttable(f"The padding does not end up at the end of the {output.name}")
            rows = output.rows.dim if output.rows else None
            local.append(tuple(n // self._options.data_ranks if dim == rows else n for dim, n in enumerate(shape)))
        return local


def _padded_dimensions(least: Shapes, most: Shapes) -> tuple[Dimension, ...]:
    return tuple([(n, dim) for n, shape in enumerate(least) for dim, size in enumerate(shape) if size != most[n][dim]])


def _leaking(cause: str) -> AutoshardError:
    return AutoshardError(
        f"The ranks' lengths differ, and {cause}. Pass join_batches=False, so that each rank keeps its own length, or "
        "pad to a common length yourself."
    )


def _uncuttable(cause: str) -> AutoshardError:
    return AutoshardError(
        f"{cause}, so the outputs cannot be cut back. Pad to a common length yourself, or pass join_batches=False."
    )


def _has_padding_inside(program: Program, output: Output) -> bool:
    """Whether a dimension is two lengths merged, a length repeated, or one with something joined on after it."""
    sizes: set[Any] = {size for size in output.value.shape if isinstance(size, Size)}
    rows = {term for item in program.call.arguments if item.rows for term in getattr(item.rows.block, "terms", ())}
    if any(len([term for term in size.terms if term not in rows]) > 1 for size in sizes):
        return True
    derived = sizes.difference(*(item.shape for item in program.call.arguments))
    if output.rows is not None:
        derived.discard(output.value.shape[output.rows.dim])
    for node in live_nodes(program.ranges.planner.analysis.joint.nodes, [output.value]) if derived else ():
        made = derived.intersection(node.results[0].shape).difference(*(value.shape for value in node.operands))
        if made and node.target is _aten.cat.default:
            if any(type(value.shape[node.argument("dim")]) is Size for value in node.operands[:-1]):
                return True
        elif made and node.target in _MERGING:
            return True
    return False


def _cut_all(outputs: Sequence[Output], shapes: Sequence[Shape], rows: int, tensors: Sequence[Tensor]) -> list[Tensor]:
    cut = []
    for output, shape, tensor in zip(outputs, shapes, tensors, strict=True):
        whole = tensor
        for dim, size in enumerate(shape):
            if size == tensor.shape[dim]:
                continue
            is_merged = output.rows is not None and output.rows.dim == dim
            if is_merged and concrete_shape(output.rows)[1] == tensor.shape[dim]:  # type: ignore[arg-type]
                tensor = tensor.unflatten(dim, (rows, -1)).narrow(dim + 1, 0, size // rows).flatten(dim, dim + 1)
            else:
                tensor = tensor.narrow(dim, 0, size)
        cut.append(tensor if tensor is whole else tensor.contiguous())
    return cut
