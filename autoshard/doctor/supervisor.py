"""Runs the checks in child processes, so that one which crashes or hangs ends only itself.

Under a launcher each of its processes supervises one rank, and otherwise one process supervises all. The first rank's
supervisor decides how each check ended. After a failure, all start fresh ranks for the checks that are left.
"""

from __future__ import annotations

import contextlib
import datetime
import itertools
import json
import multiprocessing
import os
import signal
import socket
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from multiprocessing.process import BaseProcess

import psutil
import torch
import torch.distributed as dist

from autoshard.comm.store_barrier import unused_name
from autoshard.doctor.check import CheckResult, HealthCheck, Status
from autoshard.doctor.worker import START, RankSetup, post, posted, serve
from autoshard.errors import AutoshardError
from autoshard.report.words import some

_POLL_SECONDS = 0.1
_GRACE_SECONDS = 1.0  # after a failure, for the rank that caused it to be heard
_START_SECONDS = 60.0  # beyond the limit, for importing torch
_MARGIN_SECONDS = 30.0  # by which supervisors may lag behind each other
_NETWORK_HINT = "If the ranks cannot reach each other, set NCCL_SOCKET_IFNAME or GLOO_SOCKET_IFNAME to the interface."


class RankSupervisor:
    """Runs the ranks' processes, as a context manager. Under a launcher, none leaves it before the first rank's has."""

    def __init__(self, ranks: int | None, cpu: bool, seconds: float, tracebacks: bool = False) -> None:
        timeout = datetime.timedelta(seconds=seconds + _START_SECONDS)
        if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
            if ranks is not None:
                raise AutoshardError("The launcher has started the ranks already. Leave out --ranks.")
            store, rank, size = next(dist.rendezvous("env://", timeout=timeout))
            host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
            own = {rank: int(os.environ.get("LOCAL_RANK", rank))}
        else:
            size = ranks or max(2, 0 if cpu else torch.cuda.device_count())
            listener = socket.create_server(("127.0.0.1", 0))
            host, port = listener.getsockname()
            store = dist.TCPStore(host, port, None, True, timeout, master_listen_fd=listener.detach())
            own = {rank: rank for rank in range(size)}
            # The host's name then need not resolve.
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
        self.leads = 0 in own
        self._setup, self._store = RankSetup(host, port, size, own, cpu, seconds, tracebacks), store
        corner = dist.PrefixStore("autoshard doctor", store)
        name = unused_name(corner, min(own), size // len(own), timeout.total_seconds())
        self._prefix = f"autoshard doctor/{name}"
        self._attempts = itertools.count()

    def __enter__(self) -> RankSupervisor:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        """A launcher ends all processes once one has failed, and the store may live in the first."""
        if kind is not None:
            return
        over, left, margin = f"{self._prefix}/over", f"{self._prefix}/left", _MARGIN_SECONDS
        with contextlib.suppress(dist.DistError):
            if self.leads:
                self._store.set(over, "")
            self._store.wait([over], datetime.timedelta(seconds=margin))
            deadline = time.monotonic() + margin
            count = self._store.add(left, len(self._setup.own))
            while self.leads and count < self._setup.size and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
                count = self._store.add(left, 0)

    def run(self, checks: Sequence[HealthCheck]) -> Iterator[tuple[str, CheckResult]]:
        """Each check's name and how it ended, after those of joining the ranks."""
        left, first = list(checks), True
        while left:
            prefix = f"{self._prefix}/{next(self._attempts)}"
            store = dist.PrefixStore(prefix, self._store)
            with self._ranks(prefix, left) as processes:
                finding = self._outcome(store, START, processes, self._setup.seconds + _START_SECONDS)
                if finding.status is Status.FAILED:
                    yield START, CheckResult(finding.status, f"{finding.text.rstrip('.')}. {_NETWORK_HINT}")
                    yield from ((name, CheckResult(Status.SKIPPED, "the ranks did not start")) for name, _ in left)
                    return
                if first:
                    first = False
                    yield START, finding
                while left and finding.status is not Status.FAILED:
                    name = left.pop(0).name
                    finding = self._outcome(store, name, processes, self._setup.seconds)
                    yield name, finding

    @contextlib.contextmanager
    def _ranks(self, prefix: str, checks: Sequence[HealthCheck]) -> Iterator[dict[int, BaseProcess]]:
        context = multiprocessing.get_context("spawn")
        processes: dict[int, BaseProcess] = {}
        try:
            for rank in self._setup.own:
                process = context.Process(target=serve, args=(self._setup, prefix, rank, checks))
                process.start()
                processes[rank] = process
            yield processes
        finally:
            _end(list(processes.values()))

    def _outcome(
        self, store: dist.Store, name: str, processes: Mapping[int, BaseProcess], seconds: float
    ) -> CheckResult:
        key, deadline = f"outcome/{name}", time.monotonic() + seconds
        alive = dict(processes)
        while not store.check([key]):
            for rank, process in list(alive.items()):
                if (code := process.exitcode) is not None:
                    post(store, name, rank, CheckResult(Status.FAILED, _show_exit(code)))
                    del alive[rank]
            now = time.monotonic()
            if self.leads:
                findings = posted(store, name)
                if any(finding.status is Status.FAILED for finding in findings.values()):
                    deadline = min(deadline, now + _GRACE_SECONDS)
                    done = now > deadline
                else:
                    done = now > deadline or len(findings) == self._setup.size
                if done:
                    store.set(key, json.dumps(_merge(findings, self._setup.size, seconds)))
                    break
            elif now > deadline + _MARGIN_SECONDS:
                raise AutoshardError(f"The first rank's doctor has not answered in {name!r}. See its own output.")
            time.sleep(_POLL_SECONDS)
        status, text = json.loads(store.get(key))
        return CheckResult(Status(status), text)


_DIED = "the process "


def _show_exit(code: int) -> str:
    return f"{_DIED}exited with status {code}" if code >= 0 else f"{_DIED}died ({signal.strsignal(-code)})"


def _merge(findings: Mapping[int, CheckResult], size: int, seconds: float) -> CheckResult:
    """The worst finding. Of several failures, a death or else the earliest is the likeliest cause of the others."""
    worst = max(findings.values(), key=lambda found: (found.status, found.text.startswith(_DIED)), default=None)
    if worst is None or (len(findings) < size and worst.status is not Status.FAILED):
        late = some((str(rank) for rank in range(size) if rank not in findings), 4)
        return CheckResult(Status.FAILED, f"rank {late} did not finish in {seconds:g} s; --timeout allows more")
    alike = sorted(rank for rank, finding in findings.items() if finding.status is worst.status)
    if worst.status is Status.OK or (len(alike) == size and not worst.text.startswith(_DIED)):
        return worst
    rank = next(rank for rank, finding in findings.items() if finding == worst)
    return CheckResult(worst.status, f"on rank {rank}: {worst.text}")


def _end(processes: Sequence[BaseProcess]) -> None:
    """With the compilers that they started."""
    descendants = []
    for process in processes:
        if process.is_alive():
            with contextlib.suppress(psutil.Error):
                descendants += psutil.Process(process.pid).children(recursive=True)
    for process in processes:
        process.kill()
    for descendant in descendants:
        with contextlib.suppress(psutil.Error):
            descendant.kill()
    for process in processes:
        process.join(_MARGIN_SECONDS)
