"""`save`, `async_save` and `load`. docs/reference/checkpoints.md describes the format."""

from __future__ import annotations

import contextlib
import functools
import io
import os
import random
import zlib
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from autoshard._torch.checkpoint import INDEX, DamageError, Reading, Writing
from autoshard._torch.overrides import local_shards
from autoshard.checkpoint import background, ranks
from autoshard.checkpoint.folder import Draft, open_folder, while_reading, while_writing
from autoshard.checkpoint.optimizer import OptimizerState
from autoshard.checkpoint.target import CheckpointTarget, blank_like, check_path
from autoshard.comm.mesh import MeshContext
from autoshard.comm.object_collectives import ObjectCollectives
from autoshard.errors import AutoshardError, refuse, show_names
from autoshard.params.optimizer_step import adopt_state
from autoshard.params.state_dict import check_fit
from autoshard.progress import Progress

VERSION = 2
_VERSION, _HEADER, _RANK, _MODEL = "autoshard.version", "autoshard.header", "autoshard.rank.", "model."

Optimizers = Optimizer | Sequence[Optimizer] | None


@local_shards()
def save(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizers = None,
    *,
    extra: Mapping[str, Any] | None = None,
) -> None:
    """Write the model, the optimizers, the random state and `extra` to a folder, atomically.

    All ranks of the model's mesh must call this together, and see the same folder. For example::

        autoshard.save("run/checkpoint", model, optimizer, extra={"step": step})

    Args:
        path: A new or empty folder, or an earlier checkpoint, which this one replaces once it is complete.
        model: The module that `auto_parallelize` returned, or an ordinary model in one process.
        optimizer: An optimizer of the model, a list of them, or None.
        extra: Any picklable values, such as a scheduler's state dict. Each rank stores its own.
    """
    subject = CheckpointTarget(model, "autoshard.save", saves=True)
    with Progress(subject.comm.leads, "saving a checkpoint"):
        folder, writing, share = _prepare(subject, path, optimizer, extra)
        _write(subject.comm, folder, writing, share)
    background.supersede(folder)


@local_shards()
def async_save(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizers = None,
    *,
    extra: Mapping[str, Any] | None = None,
) -> Future[None]:
    """Like `save`, but return as soon as this rank's part has been copied to host memory. A thread then writes it.

    The future is done once the whole checkpoint is in place, and has any error on every rank. A later save or load
    waits for it, and so does the end of the program. For example::

        saving = autoshard.async_save("run/checkpoint", model, optimizer, extra={"step": step})
        ...  # training goes on
        saving.result()
    """
    subject = CheckpointTarget(model, "autoshard.async_save", saves=True)
    comm, (folder, writing, share) = subject.comm, _prepare(subject, path, optimizer, extra)
    comm.run_or_raise_on_all(lambda: writing.stage(share))
    own = comm.for_thread("saving") if isinstance(comm, MeshContext) else comm
    return background.in_background(folder, functools.partial(_write, own, folder, writing, share))


def _prepare(
    subject: CheckpointTarget, path: str | os.PathLike[str], optimizer: Optimizers, extra: Mapping[str, Any] | None
) -> tuple[Path, Writing, Any]:
    """Check the arguments and gather what is stored. Return the folder, the writer, and what this rank is to write."""
    comm = subject.comm
    for item in optimizer if isinstance(optimizer, list | tuple) else [optimizer]:
        if isinstance(item, Optimizer):
            adopt_state(item)  # which may have been loaded from a file, and not yet used

    def describe() -> tuple[Path, list[OptimizerState], dict[str, Any]]:
        if extra is not None and not isinstance(extra, Mapping):
            refuse("extra", extra, 'a dict, such as {"step": step, "scheduler": scheduler.state_dict()}')
        _require_all_parts(subject)
        optimizers = _optimizers(subject, optimizer)
        header = {
            "ranks": comm.size,
            "modules": subject.versions,
            "values": {key: value for key, value in subject.state.items() if not isinstance(value, Tensor)},
            "optimizers": [item.describe() for item in optimizers],
        }
        return check_path(path), optimizers, header

    folder, optimizers, header = comm.run_or_raise_on_all(describe)
    keys = [key for item in optimizers for key in item.common_keys()]
    summary = f"{folder}, {len(optimizers)} optimizers with {len(keys)} tensors [{zlib.crc32(repr(keys).encode()):08x}]"
    comm.require_same("what they save", summary, "Pass the same on all.")
    tensors = {_MODEL + key: tensor for key, tensor in subject.export().items()}
    for item in optimizers:
        tensors |= item.export()
    tensors, absent = ranks.set_apart(comm, tensors)

    def records() -> dict[str, Tensor]:
        own = {"random": _random_state(), "extra": dict(extra or {})}
        if comm.rank:
            return {f"{_RANK}{comm.rank}": _pack(own | {"header": header, "absent": absent})}
        return {f"{_RANK}0": _pack(own), _VERSION: torch.tensor(VERSION, device="cpu"), _HEADER: _pack(header)}

    writing = comm.run_or_raise_on_all(lambda: Writing(records() | tensors))
    offers = comm.to_first(writing.offer)
    shares = comm.run_or_raise_on_all(lambda: writing.share_out(offers) if comm.leads else [])
    return folder, writing, comm.scatter(shares)


def _require_all_parts(subject: CheckpointTarget) -> None:
    spread = [
        key
        for key, value in subject.state.items()
        if isinstance(value, DTensor)
        and value.device_mesh.size() > subject.comm.size
        and not all(placement.is_replicate() for placement in value.placements)
    ]
    if spread:
        raise AutoshardError(
            f"{show_names(spread)}: sharded over other processes than autoshard manages, so the checkpoint would hold "
            "only a part. Use torch.distributed.checkpoint.save."
        )


def _write(comm: ObjectCollectives, folder: Path, writing: Writing, share: Any) -> None:
    on_disk = while_writing(folder)
    with contextlib.ExitStack() as held:
        draft = comm.on_first(on_disk(lambda: Draft(folder, held)))
        try:
            prefix = f"{draft.prefix}{comm.rank}_"
            receipts = comm.to_first(
                comm.run_or_raise_on_all(on_disk(lambda: writing.write(share, draft.folder, prefix)))
            )
            comm.on_first(on_disk(lambda: draft.check(comm.size)))
            comm.on_first(on_disk(lambda: writing.write_index(receipts, draft.index_folder)))
        except AutoshardError:
            if comm.rank == 0:
                draft.discard()
            raise
        comm.on_first(on_disk(draft.commit))


@local_shards()
def load(path: str | os.PathLike[str], model: nn.Module, optimizer: Optimizers = None) -> dict[str, Any]:
    """Restore what `save` wrote, on any mesh or into an ordinary model, and return its `extra`.

    All ranks of the model's mesh must call this together. Everything is checked and read before anything changes.
    For example::

        step = autoshard.load("run/checkpoint", model, optimizer)["step"]

    Args:
        path: The folder that `save` wrote. It holds pickles, so load only one that you trust.
        model: The module that `auto_parallelize` returned, or an ordinary model.
        optimizer: Optimizers like those that were saved, in the same order, or None to leave their state out.
    """
    subject = CheckpointTarget(model, "autoshard.load")
    comm = subject.comm

    def read() -> tuple[Reading, list[OptimizerState], dict[str, Any], dict[str, Any], dict[str, Tensor]]:
        folder, optimizers = check_path(path), _optimizers(subject, optimizer)
        with while_reading(folder):
            reading = open_folder(folder)
            header = _read_header(reading, folder)
            rank = comm.rank % header["ranks"]
            own = _unpack(_read(reading, f"{_RANK}{rank}"), folder)
        header = own.get("header", header)
        places = ranks.as_seen_by(rank, reading.tensors, own.get("absent", ()))
        listed = {key: reading.tensors[place] for key, place in places.items()}
        stored = {key.removeprefix(_MODEL): item for key, item in listed.items() if key.startswith(_MODEL)}
        shapes = {key: shape for key, (shape, _) in stored.items() if key not in subject.left_on_meta}
        check_fit(f"The checkpoint at {folder}", subject.shapes, shapes | dict.fromkeys(header["values"]), True)
        if optimizers and len(optimizers) != len(header["optimizers"]):
            raise AutoshardError(
                f"The checkpoint at {folder} has the state of {len(header['optimizers'])} optimizers, not of "
                f"{len(optimizers)}. Pass as many, or none."
            )
        tensors = {_MODEL + key: blank_like(subject.state[key], stored[key][1]) for key in shapes}
        for item, saved in zip(optimizers, header["optimizers"], strict=False):
            tensors |= item.blanks(saved, listed)
        with while_reading(folder):
            reading.fill({places[key]: tensor for key, tensor in tensors.items()})
        _require_ties(subject, tensors, folder)
        return reading, optimizers, header, own, tensors

    with Progress(comm.leads, "loading a checkpoint"):
        reading, optimizers, header, own, tensors = comm.run_or_raise_on_all(read)
    # A file's name tells which save it is from, in whatever folder a rank finds its copy.
    summary = f"the save that wrote {min(reading.file_sizes)}, {len(optimizers)} optimizers"
    comm.require_same("what they load", summary, "Pass the same on all.")
    differed = [key.removeprefix(_MODEL) for key in ranks.differing(reading.tensors) if key in tensors]
    skipped = sorted(key for key in subject.left_on_meta if _MODEL + key in reading.tensors)
    state: Any = OrderedDict({key: tensors.pop(_MODEL + key) for key in subject.state if _MODEL + key in tensors})
    state.update(header["values"])
    state._metadata = header.get("modules")
    subject.model.load_state_dict(state, strict=False)
    del state
    for item, saved in zip(optimizers, header["optimizers"], strict=False):
        item.restore(saved, tensors)
    _set_random_state(own["random"])
    if differed and comm.size != header["ranks"]:
        comm.warn(
            f"{show_names(differed)} differed between the {header['ranks']} ranks that saved {path}. Of the "
            f"{comm.size} here, rank r gets the copy of rank r modulo {header['ranks']}."
        )
    if skipped:
        comm.warn(f"{show_names(skipped)}: on meta, so not loaded from {path}. Call to_empty on the module first.")
    return own["extra"]


def _require_ties(subject: CheckpointTarget, tensors: Mapping[str, Tensor], folder: Path) -> None:
    for first, *others in subject.ties():
        for other in others:
            if not ranks.alike(tensors[_MODEL + first], tensors[_MODEL + other]):
                raise AutoshardError(
                    f"The checkpoint at {folder} does not fit the model: {first} and {other} are tied in the model, "
                    "and differ there. Nothing was loaded."
                )


def _optimizers(subject: CheckpointTarget, given: Optimizers) -> list[OptimizerState]:
    listed: Any = [] if given is None else given if isinstance(given, list | tuple) else [given]
    if not all(isinstance(item, Optimizer) for item in listed):
        refuse("optimizer", given, "a torch optimizer, a list of them, or None")
    return [OptimizerState(subject.model, item, f"optimizer.{index}.") for index, item in enumerate(listed)]


def _read_header(reading: Reading, folder: Path) -> dict[str, Any]:
    if _VERSION not in reading.tensors:
        raise AutoshardError(f"autoshard.save did not write {folder}. Load it with torch.distributed.checkpoint.load.")
    version = int(_read(reading, _VERSION))
    if not 1 <= version <= VERSION:
        raise AutoshardError(
            f"The checkpoint at {folder} has version {version}, and this autoshard reads up to version {VERSION}. "
            "Upgrade autoshard."
        )
    if version > 1 and not reading.has_checksums:
        raise DamageError(f"its index, {INDEX}, has lost its checksums")
    return _unpack(_read(reading, _HEADER), folder)


def _read(reading: Reading, key: str) -> Tensor:
    shape, dtype = reading.tensors[key]
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    reading.fill({key: tensor})
    return tensor


def _pack(item: dict[str, Any]) -> Tensor:
    torch.save(item, stream := io.BytesIO())
    return torch.frombuffer(bytearray(stream.getvalue()), dtype=torch.uint8)


def _unpack(data: Tensor, folder: Path) -> dict[str, Any]:
    try:
        return torch.load(io.BytesIO(data.numpy().tobytes()), map_location="cpu", weights_only=False)
    except (ImportError, AttributeError) as error:
        raise AutoshardError(
            f"The checkpoint at {folder} holds an object whose class cannot be imported here: {error}. Define it where "
            "it was when the checkpoint was saved."
        ) from error


def _random_state() -> dict[str, Any]:
    state = {"python": random.getstate(), "numpy": np.random.get_state(), "cpu": torch.get_rng_state()}
    return state | ({"cuda": torch.cuda.get_rng_state()} if torch.cuda.is_initialized() else {})


def _set_random_state(state: dict[str, Any]) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["cpu"])
    if "cuda" in state and torch.cuda.is_available():
        torch.cuda.set_rng_state(state["cuda"])
