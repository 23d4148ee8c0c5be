"""Reads the Python that FX and Inductor generate, to find which nodes of a graph a line belongs to."""

from __future__ import annotations

import functools
import linecache
import re
from types import FrameType

from torch import fx

_FX_FILE, _INDUCTOR_MODULE = "<eval_with_key>", "torch._inductor.runtime.compile_tasks."
_ASSIGNMENT = re.compile(r"\s*(\w+)(?:: [^=]*)? = ")
_COMMENT = re.compile(r"\s*# .*Source Nodes: \[(.*?)\]")  # above a Triton kernel, or a call of torch's
_CPP_KERNEL = re.compile(r"\s*cpp_fused_(\w+)_\d+\(")
_ALLOCATION = re.compile(r"\s*\w+ = empty_strided")


def short_name(name: str) -> str:
    """A node's name without underscores, since a C++ kernel's name joins those of its nodes by them."""
    return name.replace("_", "")


def name_kernels(module: fx.GraphModule) -> None:
    """Have Inductor name C++ kernels after their nodes, under `cpp.descriptive_names="torch"`. They get no comment."""
    for node in module.graph.nodes:
        node.meta["source_fn_stack"] = [(node.name, short_name(node.name))]


def is_generated(frame: FrameType) -> bool:
    is_wrapper = frame.f_globals.get("__name__", "").startswith(_INDUCTOR_MODULE)
    return is_wrapper or frame.f_code.co_filename.startswith(_FX_FILE)


def nodes_at(frame: FrameType, line: int) -> frozenset[str]:
    """Return the short names of the nodes that a line of a generated function runs, or allocates memory for."""
    if frame.f_code.co_filename.startswith(_FX_FILE):
        found = _ASSIGNMENT.match(linecache.getline(frame.f_code.co_filename, line, frame.f_globals))
        return frozenset([short_name(found[1])] if found else [])
    return _wrapper_lines(frame.f_code.co_filename).get(line, frozenset())


@functools.lru_cache(maxsize=256)
def _wrapper_lines(file: str) -> dict[int, frozenset[str]]:
    """An allocation belongs to the next kernel. Any other line belongs to the latest that was announced."""
    nodes: dict[int, frozenset[str]] = {}
    current, allocations = frozenset[str](), list[int]()
    for number, text in enumerate(linecache.getlines(file), 1):
        if found := _COMMENT.match(text) or _CPP_KERNEL.match(text):
            current = frozenset(map(short_name, found[1].split(", " if found.re is _COMMENT else "_")))
            nodes |= dict.fromkeys(allocations, current)
            allocations = []
        elif text.lstrip().startswith("def "):
            current, allocations = frozenset(), []
        elif _ALLOCATION.match(text):
            allocations.append(number)
        nodes[number] = current
    return nodes
