"""Keeps a deep model's file small: long tables are stored by column, and a column that repeats itself only once."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any


def pack(values: Sequence[Any]) -> Any:
    """The values, or if most are repeats, the distinct ones and an index into them. They must be hashable."""
    position = {value: index for index, value in enumerate(dict.fromkeys(values))}
    if 2 * len(position) >= len(values):
        return values
    return {"values": list(position), "at": [position[value] for value in values]}


def unpack(column: Any) -> Any:
    """The inverse of `pack`."""
    if isinstance(column, dict):
        return [column["values"][int(index)] for index in column["at"]]
    return column


def to_columns(names: Sequence[str], rows: Sequence[Sequence[Any]]) -> dict[str, Any]:
    return {name: pack([row[index] for row in rows]) for index, name in enumerate(names)}


def to_rows(columns: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The inverse of `to_columns`, with each row by its columns' names."""
    return [dict(zip(columns, row, strict=True)) for row in zip(*map(unpack, columns.values()), strict=True)]
