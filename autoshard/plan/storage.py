"""The JSON file of a plan, in format 2.

It holds a `PlanRecord` as pydantic dumps it, in which a named tuple is an array. So a field can be added without a new
format if it has a default and, in a named tuple, comes last. Nothing in the file refers to a lowered graph.
"""

from __future__ import annotations

import dataclasses
import hashlib
import json
import math
from typing import Any

import pydantic

from autoshard.errors import AutoshardError
from autoshard.files import FilePath, read_json, write_text
from autoshard.plan import version1
from autoshard.plan.columns import pack, to_columns, to_rows, unpack
from autoshard.plan.record import PlannedCollective, PlanRecord, Span

FORMAT = "autoshard plan"
VERSION = 2
_TABLES = {
    "collectives": PlannedCollective._fields,
    "spans": Span._fields,
    "other_collectives": PlannedCollective._fields,
}
_ORDERED = ("parameters", "times", "memory", "baselines", "timings")  # stored as pairs, which no tool will sort


class _Checked(pydantic.BaseModel):
    """Checks a record against its type hints, at every depth."""

    model_config = pydantic.ConfigDict(extra="forbid", revalidate_instances="always", defer_build=True)
    plan: PlanRecord


def _checksum(body: Any) -> str:
    """Of the content, so that indenting the file, sorting its keys or writing 1.0 as 1 does no harm."""
    numbers_alike = json.loads(json.dumps(body), parse_int=float)
    return hashlib.sha256(json.dumps(numbers_alike, sort_keys=True).encode()).hexdigest()


def _stored_fields(plan: PlanRecord) -> dict[str, Any]:
    return {field.name: getattr(plan, field.name) for field in dataclasses.fields(PlanRecord)}


def _body(plan: PlanRecord) -> dict[str, Any]:
    body = _Checked.model_validate({"plan": _stored_fields(plan)}).model_dump()["plan"]
    for name, columns in _TABLES.items():
        body[name] = to_columns(columns, body[name])
    for name in _ORDERED:
        body[name] = list(body[name].items())
    body["decisions"]["picks"] = pack(body["decisions"]["picks"])
    if not math.isfinite(plan.optimality_gap):  # JSON has no such numbers
        body["optimality_gap"] = str(plan.optimality_gap)
    return body


def _fields(body: dict[str, Any]) -> dict[str, Any]:
    """The inverse of `_body`, not yet checked."""
    tables = {name: to_rows(body[name]) for name in _TABLES if name in body}
    mappings = {name: dict(body[name]) for name in _ORDERED}
    decisions = body["decisions"] | {"picks": unpack(body["decisions"]["picks"])}
    return body | tables | mappings | {"decisions": decisions}


def write(path: FilePath, plan: PlanRecord) -> None:
    body = _body(plan)
    document = {"format": FORMAT, "version": VERSION, "checksum": _checksum(body), "plan": body}
    write_text(path, "plan", json.dumps(document, separators=(",", ":")) + "\n")


def read(path: FilePath) -> dict[str, Any]:
    """The checked fields of the `PlanRecord` in a file of any format so far."""
    document = read_json(path, "plan", "Copy it again, or plan again.")
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise AutoshardError(f"{path} is not a plan. Pass a file written by Plan.save or `autoshard plan --save`.")
    if (version := document.get("version")) not in (1, VERSION):
        raise AutoshardError(
            f"The plan {path} has format version {version!r}, and this release of autoshard reads versions up to "
            f"{VERSION}. Upgrade autoshard, or plan again."
        )
    if document.get("checksum") != _checksum(document.get("plan")):
        raise AutoshardError(
            f"The plan {path} was edited or damaged after it was saved: its checksum does not match. "
            "To change a placement, plan again with `constraints`."
        )
    try:
        fields = version1.fields(document["plan"]) if version == 1 else _fields(document["plan"])
        fields["flops"] = int(fields["flops"])  # some tools write it as a float, which is too large for pydantic
        return _stored_fields(_Checked.model_validate({"plan": fields}).plan)
    except (TypeError, ValueError, LookupError, AttributeError, OverflowError) as error:
        raise AutoshardError(
            f"The plan {path} holds other fields than this release of autoshard reads ({_fault(error)}). "
            "Upgrade autoshard, or plan again."
        ) from error


def _fault(error: Exception) -> str:
    if isinstance(error, pydantic.ValidationError):
        first = error.errors()[0]
        return f"{'.'.join(map(str, first['loc'][1:]))}: {first['msg']}"
    return f"{error} is missing" if isinstance(error, KeyError) else str(error)
