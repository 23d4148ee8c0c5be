"""Checkpoints whose bytes change, and saves that the disk refuses."""

import contextlib
import errno
import os
import pickle
import re
import resource
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.storage import WriteResult
from torch.distributed.tensor import Shard

import autoshard
from tests.twins import close, on_ranks, parallelize, place, refused


def linear(seed):
    torch.manual_seed(seed)
    return nn.Linear(64, 64)


def sharded(mesh, seed):
    return parallelize(linear(seed), mesh, torch.zeros(2, 64), constraints={"weight": (Shard(0),)})


def flip(file, position):
    with open(file, "r+b") as stream:
        stream.seek(position)
        byte = stream.read(1)[0]
        stream.seek(position)
        stream.write(bytes([byte ^ 1]))


def pieces(folder):
    return dcp.FileSystemReader(folder).read_metadata().storage_data


def test_a_changed_bit_is_found_anywhere(tmp_path):
    model = linear(0)
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(64)).sum().backward()
    optimizer.step()
    autoshard.save(tmp_path, model, optimizer, extra={"step": 1})
    size = (tmp_path / ".metadata").stat().st_size
    places = [(".metadata", position) for position in (*range(0, size, 97), *range(size - 30, size))]
    for piece in pieces(tmp_path).values():
        places += [(piece.relative_path, piece.offset + step) for step in (0, piece.length // 2, piece.length - 1)]
    other = linear(1)
    others = torch.optim.AdamW(other.parameters())
    for name, position in places:
        flip(tmp_path / name, position)
        with refused(f"{re.escape(name)}.* checksum"):
            autoshard.load(tmp_path, other, others)
        flip(tmp_path / name, position)
    close(other.state_dict(), linear(1).state_dict(), 0)
    assert not others.state
    assert autoshard.load(tmp_path, other, others) == {"step": 1}
    close(other.state_dict(), model.state_dict(), 0)


def _without_checksums(data):
    index = pickle.loads(data)
    for piece in index.storage_data.values():
        del piece.crc32
    return pickle.dumps(index)


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-1], lambda data: data[:-25], lambda data: data + b"\n", _without_checksums],
)
def test_a_damaged_index_does_not_pass_for_version_1(tmp_path, damage):
    autoshard.save(tmp_path, linear(0))
    index = tmp_path / ".metadata"
    index.write_bytes(damage(index.read_bytes()))
    with refused(r"\.metadata.* checksum"):
        autoshard.load(tmp_path, linear(1))


def test_a_sound_file_of_another_save_is_refused(tmp_path):
    for seed in range(2):
        autoshard.save(tmp_path / str(seed), linear(seed))
    (ours,), (theirs,) = ((tmp_path / str(seed)).glob("*.distcp") for seed in range(2))
    theirs.replace(ours)
    with refused("checksum"):
        autoshard.load(tmp_path / "0", linear(2))


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_torch_reads_a_checkpoint_with_checksums(tmp_path):
    autoshard.save(tmp_path, linear(0))
    state = {"model.weight": torch.empty(64, 64)}
    dcp.load(state, checkpoint_id=tmp_path, no_dist=True)
    close(state["model.weight"], linear(0).weight.detach(), 0)


def _save(mesh, path):
    autoshard.save(path, sharded(mesh, 0))


def _load_is_refused(mesh, path, name):
    model = sharded(mesh, 1)
    with refused(f"model.weight in {name} does not match its checksum"):
        autoshard.load(path, model)
    close(dict(model.full_state_dict()), dict(linear(1).state_dict()), 0)


def test_a_piece_that_one_rank_reads_stops_all(ranks, tmp_path):
    ranks.run(_save, (4,), tmp_path)
    (piece,) = (piece for key, piece in pieces(tmp_path).items() if key.fqn == "model.weight" and key.offset[0] == 48)
    flip(tmp_path / piece.relative_path, piece.offset + piece.length // 2)
    ranks.run(_load_is_refused, (2,), tmp_path, piece.relative_path)


@contextlib.contextmanager
def files_of_at_most(size):
    """The kernel then refuses a write in mid-file, as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_write_that_fails_in_mid_tensor_names_the_cause(tmp_path):
    with files_of_at_most(2**21), refused(f"Cannot write the checkpoint to {tmp_path}/last: File too large"):
        autoshard.save(tmp_path / "last", nn.Linear(1024, 1024))
    assert os.listdir(tmp_path) == []


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
@on_ranks(2)
def test_a_full_disk_on_one_rank_leaves_the_old_checkpoint(mesh, tmp_path):
    autoshard.save(tmp_path, sharded(mesh, 0))
    before, model, opener = sorted(os.listdir(tmp_path)), sharded(mesh, 1), Path.open

    def onto_a_full_disk(path, *args, **kwargs):
        return opener(Path("/dev/full") if path.name.endswith("-1_0.distcp") else path, *args, **kwargs)

    with mock.patch.object(Path, "open", onto_a_full_disk), refused(f"{tmp_path}: No space left on device. Make room"):
        autoshard.save(tmp_path, model)
    autoshard.load(tmp_path, model)
    close(dict(model.full_state_dict()), dict(linear(0).state_dict()), 0)
    assert sorted(os.listdir(tmp_path)) == before


@pytest.mark.parametrize("path", ["notes.txt/last", "notes.txt/run/last"])
def test_a_path_under_a_file_is_named(tmp_path, path):
    (tmp_path / "notes.txt").touch()
    with refused(f"Cannot write the checkpoint to {tmp_path / path}: Not a directory"):
        autoshard.save(tmp_path / path, linear(0))


@pytest.mark.parametrize("call", ["os.mkdir", "os.fsync", "os.replace"])
def test_a_refusal_at_any_stage_is_named(tmp_path, call):
    denied = PermissionError(errno.EACCES, "Permission denied")
    with mock.patch(call, side_effect=denied), refused(f"to {tmp_path}/last: Permission denied. Choose a path"):
        autoshard.save(tmp_path / "last", linear(0))
    assert not (tmp_path / "last").exists()


@on_ranks(4)
def test_only_the_first_rank_gets_the_plans_and_receipts_of_others(mesh, tmp_path):
    model, arrived = sharded(mesh, 0), []

    def arrive(item, state):
        vars(item).update(state)
        arrived.append(type(item))

    with (
        mock.patch.object(dcp.SavePlan, "__setstate__", arrive, create=True),
        mock.patch.object(WriteResult, "__setstate__", arrive, create=True),
    ):
        autoshard.save(tmp_path, model)
    if place(mesh) == 0:
        assert arrived.count(dcp.SavePlan) >= 3 and WriteResult in arrived
    else:
        assert arrived == [dcp.SavePlan]
