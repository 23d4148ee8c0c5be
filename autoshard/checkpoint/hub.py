"""Fetches a model's safetensors files from the Hugging Face hub, into its usual cache."""

from __future__ import annotations

import os
import re
from pathlib import Path

from autoshard.checkpoint.weight_files import INDEX, SINGLE, files_in_index
from autoshard.comm.object_collectives import ObjectCollectives
from autoshard.errors import AutoshardError


def is_hub_name(source: object) -> bool:
    """Whether it has the form of a name on the hub, and is not a local path."""
    if not isinstance(source, str) or os.path.lexists(source) or source.endswith((".json", ".safetensors")):
        return False
    return re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", source) is not None


def download(name: str, comm: ObjectCollectives) -> Path:
    """The model's file or index on this rank's machine. All ranks must call this together.

    The first rank goes first. The others then ask for the commit that it got, so that all have the same weights, and
    those that share its cache need no network.
    """

    def fetch_latest() -> tuple[str, str]:
        found = _fetch(name, (SINGLE, INDEX), None)
        return found.name, found.parent.name  # the cache names each snapshot's folder after its commit

    file, commit = comm.on_first(fetch_latest, slow=True)
    return comm.run_or_raise_on_all(lambda: _fetch(name, (file,), commit), slow=True)


def _fetch(name: str, choices: tuple[str, ...], commit: str | None) -> Path:
    """The first of these files that the model has, along with all that it lists."""
    try:
        import huggingface_hub
        from huggingface_hub.errors import EntryNotFoundError
    except ImportError as error:
        raise AutoshardError(f"{name} is missing here. To look for it on the hub, install autoshard[hf].") from error

    try:
        for file in choices:
            try:
                found = Path(huggingface_hub.hf_hub_download(name, file, revision=commit))
                break
            except EntryNotFoundError:
                if file == choices[-1]:
                    raise
        if found.name == INDEX:
            for part in files_in_index(found):
                huggingface_hub.hf_hub_download(name, part, revision=found.parent.name)
    except AutoshardError:
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise AutoshardError(
            f"{name} is missing here, and the Hugging Face hub gave no safetensors files for it "
            f"({type(error).__name__}: {cause}). Check the name and the network, and log in if the model is gated. "
            "If it has only .bin files, convert them with from_pretrained and save_pretrained."
        ) from error
    return found
