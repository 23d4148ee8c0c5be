"""Real gloo ranks for tests: a pool that all tests share, and `launch` for processes of a test's own.

The function that runs on the ranks must be defined at the top level of its module, and its arguments and result must
pickle. It gets a DeviceMesh first. A mesh may cover only part of the pool, so use its groups, never the default one.
"""

import contextlib
import datetime
import faulthandler
import gc
import math
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import threading
import time
import traceback
from multiprocessing.connection import wait
from pathlib import Path

import pytest

AXIS_NAMES = {1: ("dp",), 2: ("dp", "tp"), 3: ("dp", "cp", "tp")}
START_TIMEOUT = 300
TIMEOUT = float(os.environ.get("AUTOSHARD_TEST_TIMEOUT", 180))  # for one test, in seconds
# How long the other ranks may go on after one has failed, in seconds.
GRACE = 2


class RankError(Exception):
    """A rank hung or died, or raised something that cannot be sent back."""


class Ranks:
    """Long-lived rank processes, started on first use and again after anything that may have left them out of step."""

    def __init__(self, size=4, group_timeout=None, like_torchrun=False):
        self.size = size
        self.like_torchrun = like_torchrun
        self.group_timeout = group_timeout
        self.processes = []
        self.pipes = []
        self.folder = None

    def run(self, fn, mesh_shape, *args, timeout=TIMEOUT, may_die=(), **kwargs):
        """Call `fn(mesh, *args, **kwargs)` on the first prod(mesh_shape) ranks, and return the results by rank.

        A rank's exception is raised here with its traceback. Ranks listed in `may_die` give None if they exit.
        """
        __tracebackhide__ = True
        members = math.prod(mesh_shape)
        if members > self.size:
            raise ValueError(f"A mesh of {mesh_shape} needs more than the pool's {self.size} ranks. Use launch().")
        job = (sys.path, tuple(mesh_shape), pickle.dumps((fn, args, kwargs)))
        try:
            if not self.processes or not all(process.is_alive() for process in self.processes):
                self._start()
            for pipe in self.pipes:
                pipe.send(job)
            results, errors = self._collect(timeout, may_die)
        except BaseException:
            self.close()
            raise
        if errors:
            failed_alike = len(errors) == members and len({type(error) for error in errors}) == 1
            if not failed_alike or len(results) + len(errors) < self.size:
                self.close()
            raise errors[0]
        return [results[rank] for rank in range(members)]

    def close(self):
        for process in self.processes:
            process.kill()
        for process, pipe in zip(self.processes, self.pipes, strict=True):
            process.join()
            pipe.close()
        if self.folder:
            self.folder.cleanup()
        self.processes, self.pipes, self.folder = [], [], None

    def _start(self):
        self.close()
        self.folder = tempfile.TemporaryDirectory(prefix="autoshard-ranks-")
        context = multiprocessing.get_context("spawn")
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("OMP_NUM_THREADS", "1")
            patch.setenv("TORCHINDUCTOR_COMPILE_THREADS", "1")
            patch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
            for rank in range(self.size):
                for name, value in _torchruns_variables(rank, self.size).items() if self.like_torchrun else ():
                    patch.setenv(name, str(value))
                ours, theirs = context.Pipe()
                arguments = (rank, self.size, self.folder.name, self.group_timeout, theirs)
                process = context.Process(target=_serve, args=arguments)
                process.start()
                theirs.close()
                self.processes.append(process)
                self.pipes.append(ours)
        _, errors = self._collect(START_TIMEOUT, may_die=())
        if errors:
            raise errors[0]

    def _collect(self, timeout, may_die):
        """The results by rank, and the errors with the likeliest cause first."""
        results, errors = {}, []
        pending = {pipe: rank for rank, pipe in enumerate(self.pipes)}
        deadline = time.monotonic() + timeout
        while pending and (ready := wait(list(pending), max(0, deadline - time.monotonic()))):
            for pipe in ready:
                rank = pending.pop(pipe)
                try:
                    outcome, value, trace = pickle.loads(pipe.recv_bytes())
                except (EOFError, ConnectionError):
                    self.processes[rank].join(GRACE)
                    if rank in may_die:
                        results[rank] = None
                    else:
                        errors.insert(0, RankError(f"Rank {rank} exited with code {self.processes[rank].exitcode}."))
                    continue
                if outcome == "returned":
                    results[rank] = value
                else:
                    error = pytest.skip.Exception(value) if outcome == "skipped" else value
                    error.add_note(f"\nOn rank {rank}:\n{trace}")
                    errors.append(error)
            if errors:
                deadline = min(deadline, time.monotonic() + GRACE)
        if pending and not errors:
            hung = sorted(pending.values())
            raise RankError(f"Ranks {hung} did not finish in {timeout} s.\n{self._stacks(hung)}")
        return results, errors

    def _stacks(self, ranks):
        for rank in ranks:
            os.kill(self.processes[rank].pid, signal.SIGUSR1)
        time.sleep(0.5)
        files = {rank: Path(self.folder.name, f"stack{rank}") for rank in ranks}
        return "\n".join(f"Rank {rank}:\n{file.read_text()}" for rank, file in files.items() if file.exists())


def launch(fn, mesh_shape, *args, group_timeout=None, **kwargs):
    """Like `Ranks.run`, on fresh processes that make up the whole world. Collectives fail after `group_timeout` s."""
    with contextlib.closing(Ranks(math.prod(mesh_shape), group_timeout)) as ranks:
        return ranks.run(fn, mesh_shape, *args, **kwargs)


def _torchruns_variables(rank, size):
    """The ranks are connected through a file, so nothing uses the address."""
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    return place | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 0}


def _serve(rank, size, folder, group_timeout, pipe):
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    stack_file = os.open(Path(folder, f"stack{rank}"), os.O_WRONLY | os.O_CREAT)
    faulthandler.register(signal.SIGUSR1, stack_file)

    # Imported here so that a test run which starts no ranks does not wait for torch.
    import torch
    import torch.distributed as dist
    from torch.distributed.device_mesh import DeviceMesh

    meshes = {}

    def call(mesh_shape, payload):
        # Making a mesh takes every rank of the world, members or not.
        if mesh_shape not in meshes:
            grid = torch.arange(math.prod(mesh_shape)).view(mesh_shape)
            meshes[mesh_shape] = DeviceMesh("cpu", grid, mesh_dim_names=AXIS_NAMES[len(mesh_shape)])
            dist.barrier()
        if rank >= math.prod(mesh_shape):
            return None
        mesh = meshes[mesh_shape]
        fn, args, kwargs = pickle.loads(payload)
        if group_timeout is not None:
            # Only now, so that slow imports do not count against it.
            dist.barrier()
            for group in (dist.group.WORLD, *mesh.get_all_groups()):
                group.set_timeout(datetime.timedelta(seconds=group_timeout))
        gc.collect()
        gc.freeze()  # so that later collections leave out the libraries that have been imported
        torch.manual_seed(0)
        return fn(mesh, *args, **kwargs)

    torch.set_num_threads(1)
    store = dist.FileStore(str(Path(folder, "store")), size)
    pipe.send_bytes(_reply(dist.init_process_group, "gloo", store=store, rank=rank, world_size=size))
    with contextlib.suppress(EOFError):
        while True:
            sys.path[:], mesh_shape, payload = pipe.recv()
            pipe.send_bytes(_reply(call, mesh_shape, payload))


def _reply(fn, *args, **kwargs):
    """The pickled outcome of a call. Plain pickle copies tensors, where the pipe's own would share their memory."""
    try:
        return pickle.dumps(("returned", fn(*args, **kwargs), ""))
    except pytest.skip.Exception as skip:
        return pickle.dumps(("skipped", str(skip), ""))
    except BaseException as error:
        trace = traceback.format_exc()
        try:
            reply = pickle.dumps(("raised", error, trace))
            pickle.loads(reply)
        except Exception:
            reply = pickle.dumps(("raised", RankError(f"{type(error).__name__}: {error}"), trace))
        return reply


def _exit_with_parent():
    multiprocessing.parent_process().join()
    os._exit(1)
