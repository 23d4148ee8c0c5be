"""Chooses the modules that count as blocks: a transformer's layers, say, but not their halves or groups of them."""

from __future__ import annotations

import collections
from collections.abc import Collection
from typing import NamedTuple

from torch import nn

_LEAST_MATRICES = 2  # in a block
_FEW = 3  # with no more copies than this, a module is worth less as a block than the layers inside it


class BlockSelection(NamedTuple):
    """Lists the modules whose calls may be blocks."""

    repeated: list[nn.Module]  # those that have others of their class beside them
    single: list[nn.Module]  # those that are blocks only if forward calls them more than once


class _ModuleSummary(NamedTuple):
    """Summarises what a module is made of, so that modules can be compared."""

    kind: object  # its class; for a Sequential, with those of its children
    form: int  # the same for modules with the same classes and shapes throughout
    matrices: int
    layers: int  # the most modules of one kind, each fit for a block, that lie side by side somewhere inside it


def choose_blocks(model: nn.Module, ignored: Collection[nn.Module]) -> BlockSelection:
    """Goes down the module tree, and stops at each class that repeats, unless it only groups layers."""
    outlines: dict[nn.Module, _ModuleSummary] = {}
    _outline(model, ignored, outlines, {})
    by_kind = collections.defaultdict(list)
    for outline in outlines.values():
        if outline.matrices >= _LEAST_MATRICES:
            by_kind[outline.kind].append(outline)
    kinds = {kind for kind, copies in by_kind.items() if len(copies) > 1 and not _are_stages(copies)}
    levels, holds_blocks = BlockSelection([], []), dict[nn.Module, bool]()

    def descend(module: nn.Module) -> bool:
        if module not in holds_blocks:
            holds_blocks[module] = False
            if outlines[module].matrices < _LEAST_MATRICES:
                return False
            is_called = module is not model and not isinstance(module, nn.ModuleList | nn.ModuleDict)
            if is_called and outlines[module].kind in kinds:
                levels.repeated.append(module)
                holds_blocks[module] = True
            else:
                found = [descend(child) for child in module.children()]
                holds_blocks[module] = any(found)
                if is_called and not holds_blocks[module]:
                    levels.single.append(module)
        return holds_blocks[module]

    descend(model)
    return levels


def _are_stages(copies: list[_ModuleSummary]) -> bool:
    depths = {outline.layers for outline in copies if outline.layers > 1}
    if not depths:
        return False
    all_differ = len({outline.form for outline in copies}) == len(copies)
    few = len(copies) <= _FEW and all(outline.layers > len(copies) for outline in copies)
    return len(depths) > 1 or all_differ or few


def _outline(
    module: nn.Module, ignored: Collection[nn.Module], known: dict[nn.Module, _ModuleSummary], forms: dict[object, int]
) -> _ModuleSummary:
    if module in known:
        return known[module]
    known[module] = _ModuleSummary(type(module), -1, 0, 0)
    if module in ignored:
        return known[module]
    children = [_outline(child, ignored, known, forms) for child in module.children()]
    shapes = tuple(tuple(tensor.shape) for tensor in module.parameters(recurse=False))
    form = forms.setdefault((type(module), shapes, tuple(child.form for child in children)), len(forms))
    kind: object = type(module)
    if kind is nn.Sequential:
        kind = frozenset(child.kind for child in children)
    layers = [child.layers for child in children]
    if isinstance(module, nn.ModuleList | nn.ModuleDict | nn.Sequential):
        layers += collections.Counter(child.kind for child in children if child.matrices >= _LEAST_MATRICES).values()
    matrices = sum(len(shape) > 1 for shape in shapes) + sum(child.matrices for child in children)
    known[module] = _ModuleSummary(kind, form, matrices, max(layers, default=0))
    return known[module]
