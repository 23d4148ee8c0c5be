"""Reads the Python that FX and Inductor generate, to find which nodes of a graph a line belongs to."""

from __future__ import annotations

import contextlib
import functools
import linecache
import re
from types import FrameType
from typing import Any
from unittest import mock

_FX_FILE, _INDUCTOR_MODULE = "<eval_with_key>", "torch._inductor.runtime.compile_tasks."
_ASSIGNMENT = re.compile(r"\s*(\w+)(?:: [^=]*)? = ")
_COMMENT = re.compile(r"\s*# .*Source Nodes: \[(.*?)\]")
_ALLOCATION = re.compile(r"\s*\w+ = empty_strided")


def annotating_cpp_kernels() -> contextlib.AbstractContextManager[Any]:
    """Have Inductor list the nodes of a C++ kernel above each call of it, as it does for all other kernels."""
    from torch._inductor.codegen.cpp import CppScheduling
    from torch._inductor.utils import get_kernel_metadata
    from torch._inductor.virtualized import V

    define = CppScheduling.define_kernel

    def define_and_comment(scheduling: Any, code: str, nodes: Any, *rest: Any, **keywords: Any) -> Any:
        wrapper = V.graph.wrapper_code
        wrapper.writeline(get_kernel_metadata(nodes, wrapper)[0])
        return define(scheduling, code, nodes, *rest, **keywords)

    return mock.patch.object(CppScheduling, "define_kernel", define_and_comment)


def is_generated(frame: FrameType) -> bool:
    is_wrapper = frame.f_globals.get("__name__", "").startswith(_INDUCTOR_MODULE)
    return is_wrapper or frame.f_code.co_filename.startswith(_FX_FILE)


def nodes_at(frame: FrameType, line: int) -> frozenset[str]:
    """Return the names of the nodes that a line of a generated function runs, or allocates memory for."""
    if frame.f_code.co_filename.startswith(_FX_FILE):
        found = _ASSIGNMENT.match(linecache.getline(frame.f_code.co_filename, line, frame.f_globals))
        return frozenset([found[1]] if found else [])
    return _wrapper_lines(frame.f_code.co_filename).get(line, frozenset())


@functools.lru_cache(maxsize=256)
def _wrapper_lines(file: str) -> dict[int, frozenset[str]]:
    """An allocation belongs to the next kernel. Any other line belongs to the kernel in the latest comment."""
    nodes: dict[int, frozenset[str]] = {}
    current, allocations = frozenset[str](), list[int]()
    for number, text in enumerate(linecache.getlines(file), 1):
        if found := _COMMENT.match(text):
            current = frozenset(found[1].split(", "))
            nodes |= dict.fromkeys(allocations, current)
            allocations = []
        elif text.lstrip().startswith("def "):
            current, allocations = frozenset(), []
        elif _ALLOCATION.match(text):
            allocations.append(number)
        nodes[number] = current
    return nodes
