"""What goes into one call of a block: the tensors that it is passed and those that it owns, and its other arguments."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from autoshard._torch.inspection import is_ordinary, parts_of
from autoshard._torch.symbols import example_of
from autoshard.capture.blocks.boundary import TensorMeta


class BlockInputs:
    """Collects the tensors, modules and other arguments that go into one call of a block.

    Calls with the same `key` differ only in their tensors' values, in `others`, and in the modules' attributes.
    """

    def __init__(self, module: nn.Module, arguments: Any, plain: Collection[int]) -> None:
        """`plain` has the ids of the attribute dicts that hold tensors. Make this while no function mode watches."""
        self.tensors: list[Tensor] = []  # each once
        self.others: list[Any] = []  # the arguments that are neither tensors nor plain containers
        self.modules: list[nn.Module] = []  # the block, then those inside it
        self.containers: set[int] = set()  # the lists and dicts among the arguments, by id
        self.arguments, self._plain = arguments, plain
        self._numbers: dict[int, int] = {}  # of the tensors and the modules, by id
        self._homes: list[tuple[dict[str, Any], str, int]] = []  # where the modules keep their tensors
        self._layout = self._argument(arguments), self._module(module)
        self.is_ordinary = all(map(is_ordinary, self.tensors))
        self.forms = list(map(TensorMeta.of, self.tensors)) if self.is_ordinary else []
        self.is_ordinary = self.is_ordinary and all(map(has_known_shape, self.forms))
        self.key: object = self._layout, tuple([form.key() for form in self.forms])

    def _tensor(self, tensor: Tensor) -> int:
        if id(tensor) not in self._numbers:
            self._numbers[id(tensor)] = len(self.tensors)
            self.tensors.append(tensor)
        return self._numbers[id(tensor)]

    def _argument(self, item: Any) -> object:
        if isinstance(item, Tensor):
            return self._tensor(item)
        if not _is_opened(item):
            self.others.append(item)
            return None
        if not isinstance(item, tuple):
            self.containers.add(id(item))
        if type(item) is dict:
            return dict, tuple(item), tuple(map(self._argument, item.values()))
        return type(item), tuple(map(self._argument, item))

    def _module(self, module: nn.Module | None) -> object:
        if module is None or id(module) in self._numbers:
            return self._numbers.get(id(module))
        self._numbers[id(module)] = len(self.modules)
        self.modules.append(module)
        state, parameters, buffers, children = parts_of(module)
        layout: list[object] = [type(module), tuple(parameters), tuple(buffers), tuple(children)]
        for holder in (parameters, buffers, state) if id(state) in self._plain else (parameters, buffers):
            for name, item in holder.items():
                if isinstance(item, Tensor):
                    self._homes.append((holder, name, self._tensor(item)))
                    layout.append((name, self._homes[-1][2]))
        return *layout, *map(self._module, children.values())

    @property
    def homes(self) -> list[tuple[dict[str, Any], str]]:
        return [(holder, name) for holder, name, _ in self._homes]

    @contextlib.contextmanager
    def replaced(self, tensors: Sequence[Tensor]) -> Iterator[Any]:
        """Lends the modules these tensors in place of their own, and gives the arguments with them too."""

        def rebuild(item: Any) -> Any:
            if not _is_opened(item):
                return tensors[self._numbers[id(item)]] if isinstance(item, Tensor) else item
            if type(item) is dict:
                return {key: rebuild(value) for key, value in item.items()}
            return type(item)(*map(rebuild, item)) if hasattr(item, "_fields") else type(item)(map(rebuild, item))

        for holder, name, number in self._homes:
            holder[name] = tensors[number]
        try:
            yield rebuild(self.arguments)
        finally:
            for holder, name, number in self._homes:
                holder[name] = self.tensors[number]


def has_known_shape(form: TensorMeta) -> bool:
    """False if it depends on a tensor's values."""
    return all(type(size) is int or type(example_of(size)) is int for size in form.shape)


def _is_opened(item: Any) -> bool:
    kind = type(item)
    if kind is dict:
        return all(type(key) in (str, int) for key in item)
    return kind in (tuple, list) or (issubclass(kind, tuple) and hasattr(kind, "_fields"))
