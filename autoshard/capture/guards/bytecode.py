"""What a function's code may read, as far as its bytecode shows."""

from __future__ import annotations

import dis
import functools
import itertools
import types
from typing import NamedTuple

_ADDING = ("append", "extend")


class BytecodeReads(NamedTuple):
    """Lists the names that a function's bytecode uses, with those of the functions nested in it."""

    names: frozenset[str]  # all of them, with the strings that could be one
    variables: frozenset[str]  # the global ones
    imports: frozenset[str]
    appended: frozenset[str]  # loaded in order to append to them
    used: frozenset[str]  # loaded for anything else


@functools.lru_cache(maxsize=4096)
def bytecode_reads(code: types.CodeType) -> BytecodeReads:
    strings = {item for item in code.co_consts if isinstance(item, str) and item.isidentifier()}
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    loads = [
        (step.argval, following.opname.startswith(("LOAD_ATTR", "LOAD_METHOD")) and following.argval in _ADDING)
        for step, following in itertools.pairwise(steps)
        if step.opname in ("LOAD_ATTR", "LOAD_DEREF", "LOAD_GLOBAL")
    ]
    found = BytecodeReads(
        frozenset({*code.co_names, *strings}),
        frozenset(step.argval for step in steps if step.opname.endswith("_GLOBAL")),
        frozenset(step.argval for step in steps if step.opname == "IMPORT_NAME"),
        frozenset(name for name, appends in loads if appends),
        frozenset(strings.union(name for name, appends in loads if not appends)),
    )
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            found = BytecodeReads(*map(frozenset.union, found, bytecode_reads(inner)))
    return found
