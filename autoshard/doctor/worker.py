"""One rank's process: it joins the others, runs the checks in order, and posts what it finds to the store."""

from __future__ import annotations

import datetime
import faulthandler
import json
import multiprocessing
import os
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist

from autoshard.doctor.check import CheckResult, HealthCheck, Status, compare
from autoshard.errors import AutoshardError
from autoshard.report.words import plural, some

START = "ranks"  # the name under which joining is reported


class RankSetup(NamedTuple):
    """Says where the ranks meet, and how they are to run."""

    host: str  # of the store
    port: int
    size: int
    own: dict[int, int]  # the ranks that this process starts, each with its number on this machine
    cpu: bool  # whether GPUs are to be left alone
    seconds: float  # the limit for one check
    tracebacks: bool


def post(store: dist.Store, name: str, rank: int, finding: CheckResult) -> None:
    store.append(f"found/{name}", json.dumps([rank, *finding]) + "\n")  # type: ignore[attr-defined]


def posted(store: dist.Store, name: str) -> dict[int, CheckResult]:
    """Each rank's first finding, in the order in which they came."""
    findings: dict[int, CheckResult] = {}
    if store.check([f"found/{name}"]):
        for rank, status, text in map(json.loads, store.get(f"found/{name}").splitlines()):
            findings.setdefault(rank, CheckResult(Status(status), text))
    return findings


def serve(setup: RankSetup, prefix: str, rank: int, checks: Sequence[HealthCheck]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends this process
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    # As in a user's script. Under "spawn", locks have names, and Python warns of those that a killed process leaves.
    multiprocessing.set_start_method(None, force=True)
    if setup.tracebacks:
        faulthandler.enable()
    # Longer than the parent waits, so that a hang is always reported in the same way.
    timeout = datetime.timedelta(seconds=2 * setup.seconds + 60)
    store = dist.PrefixStore(prefix, dist.TCPStore(setup.host, setup.port, timeout=timeout))
    name = START
    try:
        device, finding = _join(setup, store, rank, timeout)
        post(store, name, rank, finding)
        for name, run in checks:
            if setup.tracebacks:
                faulthandler.dump_traceback_later(0.95 * setup.seconds)
            finding = run(device)
            if device.type == "cuda":
                torch.cuda.synchronize()  # a kernel's error belongs to the check that launched it
            post(store, name, rank, finding)
        faulthandler.cancel_dump_traceback_later()
    except Exception as error:
        if setup.tracebacks:
            traceback.print_exc()
        post(store, name, rank, CheckResult(Status.FAILED, f"{type(error).__name__}: {error}"))
    sys.stdout.flush()
    threading.Event().wait()  # other ranks may still need this one's connections


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _join(
    setup: RankSetup, store: dist.Store, rank: int, timeout: datetime.timedelta
) -> tuple[torch.device, CheckResult]:
    """NCCL if every rank has a GPU to itself, and otherwise gloo."""
    device, model, identity = torch.device("cpu"), "", ""
    if not setup.cpu and torch.cuda.is_available():
        device = torch.device("cuda", setup.own[rank] % torch.cuda.device_count())
        torch.cuda.set_device(device)
        properties = torch.cuda.get_device_properties(device)
        model, identity = properties.name, f"{properties.uuid} {device.index}"
    store.set(f"place/{rank}", json.dumps([socket.gethostname(), model, identity]))
    places = [tuple(json.loads(place)) for place in store.multi_get([f"place/{r}" for r in range(setup.size)])]
    hosts, models, _ = zip(*places, strict=True)
    if any(models) and not all(models):
        raise AutoshardError(f"Rank {models.index('')} sees no GPU, and rank {models.index(max(models))} does.")
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // hosts.count(hosts[rank])))
    backend = "nccl" if model and len(set(places)) == setup.size else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=setup.size, timeout=timeout)

    total = torch.full((1024,), rank + 1.0, dtype=torch.float64, device=device)
    dist.all_reduce(total)
    wanted = torch.full((1024,), setup.size * (setup.size + 1) / 2)
    finding = compare({"torch's own all-reduce": (total, wanted)}, 1e-6)
    where = f"{plural(len(set(places)), 'GPU')} ({some(models, 2)})" if model else "the CPU"
    text = f"{plural(setup.size, f'{backend} rank')} on {where}, {plural(len(set(hosts)), 'host')}"
    return device, CheckResult(finding.status, text if finding.status is Status.OK else f"{text}: {finding.text}")
