"""State dicts and checkpoints, across meshes, plans and crashes."""

import errno
import os
import random
import shutil
import signal
import stat
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch import nn
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

import autoshard
from autoshard import AutoshardError, AutoshardWarning
from autoshard.checkpoint import save_load
from autoshard.checkpoint.folder import Draft
from tests.jobs import assert_same, build, train, wrap
from tests.twins import Net, close, on_ranks, place, refused, warned


def adamw(model, lr=0.01):
    return torch.optim.AdamW(model.parameters(), lr=lr)


def unbroken(steps):
    model = build()
    return model, train(model, adamw(model), range(steps))


def _state_dicts(mesh, folder):
    model, reference = wrap(build(), mesh), build()
    state = model.state_dict()
    assert all(isinstance(value, DTensor) for value in state.values())
    torch.testing.assert_close({key: value.full_tensor() for key, value in state.items()}, reference.state_dict())
    dcp.save(state, checkpoint_id=folder)

    other = build(seed=1)
    assert model.load_state_dict(other.state_dict()) == ([], [])
    for change, cause in [({"extra": 1}, "Unexpected key.* extra"), ({"unused": torch.ones(5)}, "size mismatch")]:
        with pytest.raises(AutoshardError, match=cause):
            model.load_state_dict(reference.state_dict() | change)
    with pytest.raises(AutoshardError, match="Missing key"):
        model.load_state_dict({} if mesh.get_rank() else reference.state_dict())
    missing, unexpected = model.load_state_dict({"extra": 1}, strict=False)
    assert (missing, unexpected) == (list(state), ["extra"])
    assert_same(model, other)

    around = nn.ModuleDict({"inner": model})
    around.load_state_dict({f"inner.{key}": value for key, value in reference.state_dict().items()})
    assert around.state_dict()["inner.embed.weight"].shape == (11, 8)
    assert_same(model, reference)


def _dcp_load(mesh, folder):
    model = wrap(build(seed=2), mesh)
    state = model.state_dict()
    dcp.load(state, checkpoint_id=folder, process_group=mesh.get_group())
    model.load_state_dict(state)
    assert_same(model, build())


def test_state_dicts_work_with_torchs_checkpoints(ranks, tmp_path):
    ranks.run(_state_dicts, (2, 2), tmp_path)
    ranks.run(_dcp_load, (2,), tmp_path)


def _train_and_save(mesh, path, **options):
    model = wrap(build(), mesh, **options)
    optimizer = adamw(model)
    autoshard.save(path, model, optimizer)
    train(model, optimizer, range(2), mesh)
    autoshard.save(path, model, optimizer, extra={"step": 2, "rank": mesh.get_rank()})


def _resume(mesh, path, meta=False, **options):
    with torch.device("meta" if meta else "cpu"):
        model = build(seed=3)
    if meta:
        options["param_init_fn"] = lambda module: [t.zero_() for t in (*module.parameters(), *module.buffers())]
    model = wrap(model, mesh, **options)
    optimizer = adamw(model, lr=5.0)
    extra = autoshard.load(path, model, optimizer)
    reference, losses = unbroken(4)
    assert train(model, optimizer, range(extra["step"], 4), mesh) == pytest.approx(losses[2:], rel=1e-9)
    assert_same(model, reference)
    return extra["rank"]


@pytest.fixture(scope="module")
def saved(ranks, tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "deeper" / "checkpoint"
    ranks.run(_train_and_save, (2, 2), path)
    return path


@pytest.mark.parametrize(
    "options",
    [{}, {"planned": False, "constraints": {"*.weight": (Shard(1),)}}, {"planned": False, "meta": True}],
    ids=["planned", "before_the_first_call", "meta"],
)
def test_save_on_2x2_and_resume_on_2(ranks, saved, options):
    assert ranks.run(_resume, (2,), saved, **options) == [0, 1]


def test_dtensor_params_share_the_format(ranks, saved, tmp_path):
    ranks.run(_resume, (2,), saved, dtensor_params=True, planned=False)
    ranks.run(_train_and_save, (2,), tmp_path, dtensor_params=True)
    assert ranks.run(_resume, (4,), tmp_path) == [0, 1, 0, 1]


def test_one_plain_process_loads_and_saves(ranks, saved, tmp_path):
    model = build(seed=3)
    optimizer = adamw(model)
    extra = autoshard.load(saved, model, optimizer)
    autoshard.save(tmp_path, model, optimizer, extra=extra)
    assert train(model, optimizer, [2, 3]) == pytest.approx(unbroken(4)[1][2:], rel=1e-9)
    ranks.run(_resume, (2,), tmp_path)
    assert len(list(saved.glob("*.distcp"))) == 4 and os.listdir(saved.parent) == ["checkpoint"]


def _dropout(mesh, path):
    model = wrap(build(dropout=0.5), mesh)
    optimizer = adamw(model)
    torch.manual_seed(mesh.get_rank())
    train(model, optimizer, [0], mesh)
    autoshard.save(path, model, optimizer)
    expected = train(model, optimizer, [1, 2], mesh), torch.rand(1)
    model = wrap(build(seed=1, dropout=0.5), mesh, planned=False)
    optimizer = adamw(model)
    autoshard.load(path, model, optimizer)
    assert (train(model, optimizer, [1, 2], mesh), torch.rand(1)) == expected


def test_the_random_state_resumes(ranks, tmp_path):
    ranks.run(_dropout, (2,), tmp_path)


def _refused(mesh, path, cause, change=None):
    model = build(seed=3)
    if change == "wider":
        model.unused = nn.Parameter(torch.zeros(5))
    model = wrap(model, mesh, planned=False)
    optimizer = {
        "sgd": lambda: torch.optim.SGD(model.parameters()),
        "fewer": lambda: torch.optim.AdamW(model.qkv.parameters()),
    }.get(change, lambda: adamw(model))()
    before, seed = model.full_state_dict(), torch.get_rng_state()
    with pytest.raises(AutoshardError, match=cause):
        autoshard.load(path, model, optimizer)
    torch.testing.assert_close(model.full_state_dict(), before, rtol=0, atol=0)
    assert not optimizer.state and torch.equal(seed, torch.get_rng_state())


@pytest.mark.parametrize(
    ("pattern", "damage", "cause"),
    [
        ("*-3_0.distcp", None, "is missing"),
        ("*-1_0.distcp", lambda data: data[:-1], r"1_0\.distcp is truncated.*checksum"),
        ("*-2_0.distcp", lambda data: bytes(len(data)), r"2_0\.distcp does not match its checksum"),
        (".metadata", None, "no checkpoint"),
        (".metadata", lambda data: data[:100], r"\.metadata, is truncated.*checksum"),
        (".metadata", lambda data: data.replace(b"qkv", b"qkw"), r"\.metadata, does not match its checksum"),
    ],
)
def test_a_damaged_checkpoint_changes_nothing(ranks, saved, tmp_path, pattern, damage, cause):
    (file,) = shutil.copytree(saved, tmp_path / "copy").glob(pattern)
    file.write_bytes(damage(file.read_bytes())) if damage else file.unlink()
    ranks.run(_refused, (2,), tmp_path / "copy", cause)


@pytest.mark.parametrize(
    ("change", "cause"), [("wider", "size mismatch for unused"), ("sgd", "AdamW.*SGD"), ("fewer", "embed.weight")]
)
def test_a_mismatched_checkpoint_changes_nothing(ranks, saved, change, cause):
    ranks.run(_refused, (2,), saved, cause, change)


def test_other_folders_and_versions_are_refused(tmp_path, monkeypatch):
    model, notes = build(), tmp_path / "notes.txt"
    notes.write_text("keep")
    for path in (tmp_path, notes):
        with pytest.raises(AutoshardError, match="not a checkpoint"):
            autoshard.save(path, model)
    with pytest.raises(AutoshardError, match="does not exist"):
        autoshard.load(tmp_path / "new", model)
    autoshard.save(tmp_path / "new", model, extra={"step": 1})
    notes = notes.rename(tmp_path / "new" / "notes.txt")
    autoshard.save(tmp_path / "new", model, extra={"step": 2})
    with pytest.raises(AutoshardError, match="pickle"):
        autoshard.save(tmp_path / "new", model, extra={"step": lambda: 3})
    assert autoshard.load(tmp_path / "new", model) == {"step": 2} and notes.read_text() == "keep"
    with pytest.raises(AutoshardError, match="0 optimizers"):
        autoshard.load(tmp_path / "new", model, adamw(model))
    monkeypatch.setattr(save_load, "VERSION", 1)
    with pytest.raises(AutoshardError, match=r"has version 2.*Upgrade"):
        autoshard.load(tmp_path / "new", model)


def with_table(seed, rows=5):
    torch.manual_seed(seed)
    return Net(lambda m, ids: m.head(m.table(ids)).square().mean(), table=nn.Embedding(rows, 4), head=nn.Linear(4, 4))


def _own_tables(mesh, path, uneven):
    def start(seed):
        model = with_table(seed + place(mesh), 5 + uneven * place(mesh))
        if uneven:
            model.table.register_buffer(f"only_on_{place(mesh)}", torch.randn(2))
        model = autoshard.auto_parallelize(model, mesh, backend="eager", ignored_modules=[model.table])
        return model, adamw(model)

    model, optimizer = start(0)
    model(torch.tensor([place(mesh), 4])).backward()
    if uneven and place(mesh) == 0:
        model.table.weight.grad = None
    optimizer.step()
    autoshard.save(path, model, optimizer)
    other, others = start(10)
    with warned(mesh, "differed", times=0):
        autoshard.load(path, other, others)
    close(other.table.state_dict(), model.table.state_dict(), 0)
    close(others.state[other.table.weight], optimizer.state[model.table.weight], 0)
    return model.table.weight.detach()


@pytest.mark.parametrize("uneven", [False, True])
def test_each_rank_gets_its_own_ignored_modules_back(ranks, tmp_path, uneven):
    first, _ = ranks.run(_own_tables, (2,), tmp_path, uneven)
    model = with_table(3)
    if uneven:
        model.table.register_buffer("only_on_0", torch.zeros(2))
    with pytest.warns(AutoshardWarning, match=r"table\.weight.* differed between the 2 ranks"):
        autoshard.load(tmp_path, model)
    assert torch.equal(model.table.weight, first)


@on_ranks(2)
def test_an_ignored_module_that_cannot_take_its_values_is_named(mesh, tmp_path):
    for device in ("cpu", "meta"):
        model = with_table(0)
        model = autoshard.auto_parallelize(model, mesh, backend="eager", ignored_modules=[model.table.to(device)])
        if device == "cpu":
            autoshard.save(tmp_path, model)
    with warned(mesh, "table.weight: on meta"):
        autoshard.load(tmp_path, model)


@on_ranks(2)
def test_ranks_cannot_load_different_saves(mesh, tmp_path):
    model = wrap(build(), mesh, planned=False)
    for run in range(2):
        autoshard.save(tmp_path / str(run) / "last", model)
    with refused("differ in what they load"):
        autoshard.load(tmp_path / str(place(mesh)) / "last", model)
    copy = shutil.copytree(tmp_path / "0" / "last", tmp_path / f"copy{place(mesh)}")
    autoshard.load(copy, model)


@on_ranks(2)
def test_what_would_be_saved_in_part_is_refused(mesh, tmp_path):
    foreign = nn.Linear(4, 4)
    foreign.weight = nn.Parameter(distribute_tensor(foreign.weight.detach(), mesh, [Shard(0)]))
    with refused("weight.* other processes"):
        autoshard.save(tmp_path / str(place(mesh)), foreign)
    model = wrap(build(), mesh)
    with refused("not one of the original modules"):
        autoshard.save(tmp_path / str(place(mesh)), model.qkv)
    optimizer = adamw(model)
    optimizer.state[model.qkv.weight]["history"] = [torch.ones_like(model.qkv.weight)]
    with refused("'history' for qkv.weight"):
        autoshard.save(tmp_path / "nested", model, optimizer)
    optimizer.state.clear()
    if place(mesh):
        optimizer.state[model.qkv.weight]["sum"] = torch.ones_like(model.qkv.weight)
    with refused("differ in what they save"):
        autoshard.save(tmp_path / "uneven", model, optimizer)


def test_two_weights_do_not_load_into_one_that_is_tied(tmp_path):
    untied, tied = build(), build(seed=1)
    untied.head.weight = nn.Parameter(untied.embed.weight.detach() + 1)
    autoshard.save(tmp_path / "untied", untied)
    with refused("embed.weight and head.weight are tied"):
        autoshard.load(tmp_path / "untied", tied)
    close(tied.state_dict(), build(seed=1).state_dict(), 0)
    save_file(untied.state_dict(), tmp_path / "untied.safetensors")
    with refused("head.weight of .* the model ties it"):
        autoshard.load_pretrained(tied, tmp_path / "untied.safetensors")
    with pytest.warns(AutoshardWarning, match="head.weight of .* the model ties it"):
        autoshard.load_pretrained(tied, tmp_path / "untied.safetensors", strict=False)
    save_file({key: value.clone() for key, value in tied.state_dict().items()}, tmp_path / "tied.safetensors")
    assert autoshard.load_pretrained(tied, tmp_path / "tied.safetensors") == ([], [])


class Versioned(nn.Linear):
    _version = 2

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        if metadata.get("version", 1) < 2:
            state[f"{prefix}weight"] = state[f"{prefix}weight"].T
        super()._load_from_state_dict(state, prefix, metadata, *rest)


def test_modules_learn_the_version_that_saved_them(tmp_path):
    model, other = nn.Sequential(Versioned(3, 3)), nn.Sequential(Versioned(3, 3))
    autoshard.save(tmp_path, model)
    autoshard.load(tmp_path, other)
    close(other.state_dict(), model.state_dict(), 0)


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_an_optimizer_may_list_a_tied_weight_twice(tmp_path):
    models = build(), build(seed=1)
    saving, loading = (torch.optim.AdamW([model.embed.weight, model.head.weight]) for model in models)
    train(models[0], saving, [0])
    autoshard.save(tmp_path, models[0], saving)
    autoshard.load(tmp_path, models[1], loading)
    close(loading.state_dict()["state"], saving.state_dict()["state"], 0)


def test_sparse_optimizer_state_comes_back(tmp_path):
    models = [nn.Embedding(5, 2, sparse=True) for _ in range(2)]
    saving, loading = (torch.optim.SGD(model.parameters(), momentum=0.9) for model in models)
    models[0](torch.tensor([1, 3])).sum().backward()
    saving.step()
    autoshard.save(tmp_path, models[0], saving)
    autoshard.load(tmp_path, models[1], loading)
    close(loading.state_dict()["state"], saving.state_dict()["state"], 0)


def test_a_class_that_is_gone_is_not_called_corruption(tmp_path, monkeypatch):
    autoshard.save(tmp_path, build(), extra={"kind": Versioned})
    monkeypatch.delattr(sys.modules[__name__], "Versioned")
    with refused("cannot be imported.*Versioned"):
        autoshard.load(tmp_path, build())


def test_a_second_save_cannot_disturb_one_in_progress(tmp_path, monkeypatch):
    commit = Draft.commit

    def overtaken(draft):
        monkeypatch.undo()
        with refused("Another save"):
            autoshard.save(tmp_path / "last", build(), extra={"by": "second"})
        commit(draft)

    for _ in ("a new path", "an existing one"):
        monkeypatch.setattr(Draft, "commit", overtaken)
        autoshard.save(tmp_path / "last", build(), extra={"by": "first"})
        assert autoshard.load(tmp_path / "last", build()) == {"by": "first"}


def test_a_file_system_need_not_lock_or_sync_folders(tmp_path, monkeypatch):
    def unsupported(descriptor, *_):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr("os.fsync", unsupported)
    monkeypatch.setattr("fcntl.flock", unsupported)
    autoshard.save(tmp_path / "last", build(), extra={"step": 1})
    assert autoshard.load(tmp_path / "last", build()) == {"step": 1}


def fixture_model():
    """The model of data/checkpoint-v*.tar.xz, saved by two ranks with `table` ignored and the tied weight sharded."""
    model = Net(lambda m, ids: m.head(m.table(ids)), table=nn.Embedding(2, 2), head=nn.Linear(2, 3, bias=False))
    model.tied = model.head.weight
    model.register_buffer("count", torch.tensor(0))
    return model


def _open_fixture(mesh, path):
    model, rank = fixture_model(), 0 if mesh is None else place(mesh)
    if mesh is not None:
        options = {"ignored_modules": [model.table], "constraints": {"tied": (Shard(1),)}, "backend": "eager"}
        model = autoshard.auto_parallelize(model, mesh, torch.tensor([0]), **options)
    optimizer = adamw(model)
    assert autoshard.load(path, model, optimizer) == {"step": 7, "rank": rank}
    weight, table = torch.arange(6.0).view(3, 2), torch.full((2, 2), 1.0 + rank)
    state = model.state_dict() if mesh is None else model.full_state_dict()
    close(dict(state), {"tied": weight, "head.weight": weight, "table.weight": table, "count": torch.tensor(5)}, 0)
    for parameter in model.parameters():
        wanted = {"step": torch.tensor(7.0), "exp_avg": -parameter.detach(), "exp_avg_sq": 2 * parameter.detach()}
        close(optimizer.state[parameter], wanted, 0)
    assert optimizer.param_groups[0]["lr"] == 0.25
    assert (random.random(), np.random.rand()) == (random.Random(0).random(), np.random.RandomState(0).rand())
    assert torch.rand(1) == torch.rand(1, generator=torch.Generator().manual_seed(0))


@pytest.mark.filterwarnings("ignore:table.weight.* differed")
@pytest.mark.parametrize("version", [1, 2])
def test_a_checkpoint_of_each_version_opens(ranks, tmp_path, version):
    with tarfile.open(Path(__file__).parents[1] / "data" / f"checkpoint-v{version}.tar.xz") as archive:
        for member in archive:
            (tmp_path / member.name).write_bytes(archive.extractfile(member).read())
    _open_fixture(None, tmp_path)
    ranks.run(_open_fixture, (2,), tmp_path)


@pytest.mark.slow
def test_a_rank_killed_in_mid_save_and_a_torchrun_restart(tmp_path):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--max-restarts=1"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", __file__, str(tmp_path)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"}
    environment["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "survivor").exists()
    assert (tmp_path / "starts").read_text() == "0 2 "
    model = build(seed=3)
    assert autoshard.load(tmp_path / "checkpoint", model) == {"step": 4}
    torch.testing.assert_close(model.state_dict(), unbroken(4)[0].state_dict(), rtol=1e-9, atol=1e-9)
    assert len(os.listdir(tmp_path / "checkpoint")) == 3


def _job(folder):
    """In its first life, the second rank is killed while it writes the third checkpoint."""
    life, rank = os.environ["TORCHELASTIC_RESTART_COUNT"], int(os.environ["RANK"])
    store = torch.distributed.FileStore(str(folder / f"store{life}"), 2)
    torch.distributed.init_process_group("gloo", store=store, rank=rank, world_size=2)
    mesh = torch.distributed.init_device_mesh("cpu", (2,))
    model, path = wrap(build(), mesh), folder / "checkpoint"
    optimizer = adamw(model)
    start = autoshard.load(path, model, optimizer)["step"] if path.exists() else 0
    if rank == 0:
        with open(folder / "starts", "a") as log:
            log.write(f"{start} ")
    for step in range(start, 4):
        train(model, optimizer, [step], mesh)
        if (life, step) == ("0", 2):
            signal.signal(signal.SIGTERM, signal.SIG_IGN)  # the survivor must notice without torchrun's help
            if rank == 1:
                os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
        try:
            autoshard.save(path, model, optimizer, extra={"step": step + 1})
        except RuntimeError:
            (folder / "survivor").touch()
            raise
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    _job(Path(sys.argv[1]))
