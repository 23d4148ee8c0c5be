"""Sizes beyond which a request is taken for a mistake, and refused before it takes hours or all memory."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from autoshard.errors import AutoshardError

MOST_RANKS = 2**20
MOST_LAYERS = 4096
MOST_LABELS = 2**20
MOST_EXPERTS = 2**16
MOST_FILE_MIB = {"config": 16, "cost model": 1, "safetensors index": 128, "plan": 256}
MOST_NESTING = 64  # of the lists and tables in a file
TOO_DEEP = f"nested more than {MOST_NESTING} levels deep, which is the limit"
_COUNTS = {  # a config's fields for each of which Python builds an object, by what they count
    "layers": (re.compile(r"(^|_)(layers?|blocks|depths?)$"), MOST_LAYERS),
    "labels": (re.compile(r"(^|_)num_(labels|classes)$"), MOST_LABELS),
    "experts or codebooks": (re.compile(r"(^|_)(experts|codebooks|quantizers)$"), MOST_EXPERTS),
}


def check_ranks(ranks: int) -> None:
    if ranks > MOST_RANKS:
        raise AutoshardError(f"The mesh has {ranks:,} ranks, and the limit is {MOST_RANKS:,}. Check its sizes.")


def check_config(config: Mapping[str, Any]) -> None:
    """For the fields of a Hugging Face config, and of those inside it."""
    for key, value in config.items():
        if isinstance(value, Mapping):
            check_config(value)
        counts = value if isinstance(value, list | tuple) and key == "depths" else [value]
        total = sum(count for count in counts if type(count) in (int, float))
        for things, (pattern, most) in _COUNTS.items():
            if total > most and pattern.search(str(key)):
                raise AutoshardError(f"The config has {key} = {total:,}, and the limit is {most:,} {things}. Lower it.")


def is_too_deep(data: Any) -> bool:
    level = [data]
    for _ in range(MOST_NESTING):
        level = [item for item in level if isinstance(item, dict | list)]
        level = [inner for item in level for inner in (item.values() if isinstance(item, dict) else item)]
    return any(isinstance(item, dict | list) for item in level)
