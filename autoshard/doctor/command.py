"""Chooses the checks, prints each finding as it comes, and gives the verdict."""

from __future__ import annotations

import platform
import time
from collections.abc import Collection, Mapping, Sequence
from functools import partial

import torch

from autoshard.doctor.attention import check_attention
from autoshard.doctor.check import CheckResult, HealthCheck, Status
from autoshard.doctor.speed import check_speed
from autoshard.doctor.strategies import check_experts, check_long
from autoshard.doctor.supervisor import RankSupervisor
from autoshard.doctor.training import check_offloading, check_pipeline, check_sharded, check_tensor_parallel
from autoshard.report.words import clip, printable, some

_KERNELS = {
    "torch's choice": None,
    "flash": "FLASH_ATTENTION",
    "efficient": "EFFICIENT_ATTENTION",
    "cuDNN": "CUDNN_ATTENTION",
    "math": "MATH",
}
SPEED = "speed"
PARTS: Mapping[str, Sequence[HealthCheck]] = {
    "attention": [
        HealthCheck(f"attention, {name}", partial(check_attention, kernel=kernel)) for name, kernel in _KERNELS.items()
    ],
    "training": [
        *(
            HealthCheck(f"{kind}, {name}", partial(check, backend=name.lower()))
            for name in ("eager", "Inductor")
            for kind, check in (("sharded", check_sharded), ("tensor parallel", check_tensor_parallel))
        ),
        HealthCheck("pipeline", partial(check_pipeline, backend="eager")),
        HealthCheck("offloading", partial(check_offloading, backend="eager")),
        HealthCheck("experts", check_experts),
        HealthCheck("long sequences", check_long),
    ],
    "speed": [HealthCheck(SPEED, check_speed)],
}


def choose(parts: Collection[str]) -> list[HealthCheck]:
    return [check for part, checks in PARTS.items() if part in parts for check in checks]


def run_checks(checks: Sequence[HealthCheck], supervisor: RankSupervisor) -> int:
    """Returns the exit status, which is the same in all of a launcher's processes."""

    def say(line: str) -> None:
        if supervisor.leads:
            print(line.encode("ascii", "backslashreplace").decode(), flush=True)

    with supervisor:
        cuda = f"CUDA {torch.version.cuda}" if torch.version.cuda else "no CUDA"
        say(f"autoshard doctor: torch {torch.__version__}, {cuda}, Python {platform.python_version()}\n")
        width, since = max(len(check.name) for check in checks), time.monotonic()
        findings = {}
        for name, finding in supervisor.run(checks):
            findings[name], now = finding, time.monotonic()
            status = finding.status.name if finding.status > Status.OK else finding.status.name.lower()
            text = clip(printable(" ".join(finding.text.split())), 600)
            say(f"{status:8}{name:{width}} {now - since:4.0f} s  {text}")
            since = now
        code, words = verdict(findings)
        say(f"\n{words}")
    return code


def verdict(findings: Mapping[str, CheckResult]) -> tuple[int, str]:
    """The exit status, and the same in words."""

    def having(status: Status) -> str:
        return some((f'"{name}"' for name, finding in findings.items() if finding.status is status), 3)

    lines = []
    if wrong := having(Status.WRONG):
        lines.append(f"Values are WRONG in {wrong}. Do not train with autoshard here until that is explained.")
    if failed := having(Status.FAILED):
        lines.append(f"FAILED to finish {failed}. --traceback shows where.")
    if lines:
        return 1, "\n".join(lines)
    if slow := having(Status.SLOW):
        return 3, f"No value was wrong, but autoshard is SLOW here: see {slow}. Was the machine otherwise idle?"
    if SPEED in findings:
        return 0, "autoshard is right and fast here, in all that was checked."
    return 0, "autoshard is right here, in all that was checked. Speed was not measured."
