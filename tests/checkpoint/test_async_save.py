"""`async_save` has the guarantees of `save`, while training goes on."""

import errno
import os
import subprocess
import sys
import threading
from pathlib import Path
from unittest import mock

import pytest
import torch

import autoshard
from autoshard._torch.checkpoint import Writing
from tests.jobs import assert_same, build, train, wrap
from tests.twins import on_ranks, place, refused


def started(mesh, seed=0):
    model = wrap(build(seed), mesh) if mesh else build(seed)
    return model, torch.optim.AdamW(model.parameters(), lr=0.01)


def before_writing(action):
    write = Writing.write
    return mock.patch.object(Writing, "write", lambda *args: action() and write(*args))


@pytest.mark.parametrize("shape", [(2,), (2, 2)])
@on_ranks()
def test_it_stores_the_state_at_the_call_while_training_goes_on(mesh, tmp_path):
    (model, optimizer), (twin, twins), gate, extra = started(mesh), started(None), threading.Event(), {"seen": [1]}
    train(model, optimizer, range(2), mesh)
    with before_writing(gate.wait):
        saving = autoshard.async_save(tmp_path / "a", model, optimizer, extra=extra)
        extra["seen"].append(2)
        train(model, optimizer, range(2, 5), mesh)
        was_pending = not (saving.done() or saving.cancel() or (tmp_path / "a").exists())
        torch.distributed.barrier(mesh.get_group(0))
        model.full_state_dict()
        gate.set()
        resumed, resumed_optimizer = started(mesh, seed=1)
        assert autoshard.load(tmp_path / "a", resumed, resumed_optimizer) == {"seen": [1]}  # this waits for the save
    assert was_pending and saving.result(0) is None
    train(resumed, resumed_optimizer, range(2, 5), mesh)
    train(twin, twins, range(5))
    assert_same(resumed, twin)
    assert_same(model, twin)


@on_ranks(2)
def test_a_failure_on_one_rank_reaches_all_and_leaves_the_earlier_checkpoint(mesh, tmp_path):
    def fill_the_disk():
        if place(mesh):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return True

    model, optimizer = started(mesh)
    with refused("extra must be"):
        autoshard.async_save(tmp_path / "a", model, extra=3)
    first, second = (autoshard.async_save(tmp_path / "a", model, extra={"step": step}) for step in (1, 2))
    assert first.done() and second.result() is None
    files = sorted(os.listdir(tmp_path / "a"))
    with before_writing(fill_the_disk), refused("No space left on device. Make room"):
        autoshard.async_save(tmp_path / "a", model, optimizer, extra={"step": 3}).result()
    assert autoshard.load(tmp_path / "a", model) == {"step": 2} and sorted(os.listdir(tmp_path / "a")) == files


SCRIPT = """
import sys, time, torch, autoshard
from autoshard._torch.checkpoint import Writing
from tests.jobs import build, wrap

write = Writing.write
Writing.write = lambda *args: time.sleep(1) or write(*args)
mesh = torch.distributed.device_mesh.init_device_mesh("cpu", (2,))
model = wrap(build(), mesh)
for path in sys.argv[1:]:
    autoshard.async_save(path, model, extra={"step": 7})
torch.distributed.destroy_process_group()
"""


@pytest.mark.slow
def test_a_job_that_ends_waits_for_its_save_and_fails_if_that_does(tmp_path):
    (tmp_path / "job.py").write_text(SCRIPT)

    def run(*paths):
        launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        variables = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
        command = [*launch, "--nproc-per-node=2", tmp_path / "job.py", *paths]
        return subprocess.run(command, env=variables, capture_output=True, text=True, timeout=120)

    assert run(tmp_path / "a").returncode == 0
    assert autoshard.load(tmp_path / "a", build(1)) == {"step": 7}
    failed = run(tmp_path / "job.py" / "a", tmp_path / "b")
    assert failed.returncode and "an async_save failed. Cannot write" in failed.stderr
