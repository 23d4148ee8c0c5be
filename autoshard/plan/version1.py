"""Reads plans of format 1, which stored every table and mapping by column."""

from __future__ import annotations

from typing import Any

from autoshard.plan.columns import to_rows, unpack


def fields(body: dict[str, Any]) -> dict[str, Any]:
    """The fields of today's `PlanRecord`, not yet checked."""
    found = dict(body)
    for name in ("collectives", "spans", "blocks", "fallbacks", "dense_masks"):
        found[name] = to_rows(body.get(name, {}))
    for name in ("parameters", "baselines"):
        found[name] = dict(zip(body[name]["keys"], to_rows(body[name]["items"]), strict=True))
    for name in ("times", "memory", "timings", "recipe"):
        found[name] = dict(zip(body[name]["keys"], unpack(body[name]["items"]), strict=True))
    found["decisions"] = _decisions(body["decisions"])
    return found


def _decisions(stored: dict[str, Any]) -> dict[str, Any]:
    found = {name: to_rows(value) if name == "links" else unpack(value) for name, value in stored.items()}
    found["shared_layouts"] = found.pop("hubs")
    if found.pop("recomputed"):
        # These were positions in that release's lowered graph, and mean nothing now. Decisions without a fingerprint
        # fit no trace, so the planner keeps the parameters' layouts and solves the rest again.
        found["fingerprint"] = ""
    return found
