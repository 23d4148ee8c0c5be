"""Reads a number of bytes as people write it."""

from __future__ import annotations

import math
import numbers
import re
from typing import Any

from autoshard.errors import refuse

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}


def parse_bytes(name: str, value: Any) -> int:
    match = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*([kmgt]i?|)b?\s*", value.lower()) if isinstance(value, str) else None
    size: Any = float(match[1]) * _UNITS[match[2]] if match else value
    if not isinstance(size, numbers.Real) or isinstance(size, bool) or not 1 <= float(size) < math.inf:
        refuse(name, value, 'a positive number of bytes, or a size such as "60GiB"')
    return int(size)  # type: ignore[call-overload, no-any-return]
