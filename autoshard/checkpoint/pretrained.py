"""`load_pretrained`: safetensors files straight into shards."""

from __future__ import annotations

import os
from pathlib import Path

import torch
from torch import Tensor, nn

from autoshard._torch.overrides import local_shards
from autoshard.checkpoint import hub, quantised
from autoshard.checkpoint.base_model import BaseModel
from autoshard.checkpoint.conversions import Conversions
from autoshard.checkpoint.matching import TensorSource, match
from autoshard.checkpoint.ranks import alike
from autoshard.checkpoint.target import CheckpointTarget, check_path
from autoshard.checkpoint.weight_files import list_tensors
from autoshard.errors import AutoshardError, show_names
from autoshard.module import Unmatched
from autoshard.params.state_dict import check_fit
from autoshard.progress import Progress


@local_shards()
@torch.no_grad()
def load_pretrained(model: nn.Module, path: str | os.PathLike[str], *, strict: bool = True) -> Unmatched:
    """Load pretrained weights into a model, and return the keys that are missing and those that are unexpected.

    It reads one tensor at a time, renamed, fused and quantised as `from_pretrained` would. A PEFT model's adapters keep
    their values. All ranks of the model's mesh must call this together. For example::

        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(config)
        model = autoshard.auto_parallelize(model, mesh)
        autoshard.load_pretrained(model, "llama-3-8b/")

    Args:
        model: The module that `auto_parallelize` returned, or an ordinary model.
        path: A safetensors file, an index of them, the folder that holds either, or a name on the Hugging Face hub.
        strict: Whether a tensor that the files lack is an error, and one that the model lacks gets a warning.
            Otherwise the first keeps its value, and the second is left out. It also refuses a tied weight with two
            values, and weights that may be quantised.
    """
    subject = CheckpointTarget(model, "autoshard.load_pretrained")
    comm = subject.comm
    if comm.from_first(hub.is_hub_name(path)):
        files = hub.download(str(path), comm)
    else:
        files = comm.run_or_raise_on_all(lambda: check_path(path))
    loader = comm.run_or_raise_on_all(lambda: _Loader(subject, files, str(path), strict))
    doubts = [
        f"{show_names(names)} of {path} {doubt}"
        for names, doubt in (
            (loader.untied, "is left out: the model ties it to a weight that has other values there. Untie them, as "
             "tie_word_embeddings=False does, to load both."),
            (loader.doubtful, "may be quantised, and the model has no scale for it. If it needs one, the weights are "
             "wrong: load unquantised ones."),
        )
        if names
    ]  # fmt: skip
    if doubts and strict:
        raise AutoshardError(f"{doubts[0]} Nothing was loaded. To load the rest as it is, pass strict=False.")
    with Progress(comm.leads, "loading pretrained weights"):
        comm.run_or_raise_on_all(loader.fill, slow=True)
    if loader.unexpected and strict:
        doubts.append(f"The model has no place for {show_names(loader.unexpected)} of {path}.")
    for doubt in doubts:
        comm.warn(doubt)
    return Unmatched(loader.missing, loader.unexpected + loader.untied)


class _Loader:
    """Loads pretrained weights on one rank. Making it checks everything, and only `fill` changes the model."""

    def __init__(self, subject: CheckpointTarget, files: Path, label: str, strict: bool) -> None:
        self._subject, self._base = subject, BaseModel(subject, list_tensors(files))
        base, ties = getattr(self._base.model, "base_model_prefix", ""), self._base.ties()
        blanks = {key: self._base.blank(key) for keys in ties for key in keys}
        parameters = set(filter(self._base.is_parameter, blanks))
        self._conversions = conversions = Conversions(self._base.model)
        self._sources, unused = match(self._base.tensors, blanks, conversions, base)
        source_of = {key: source for source in self._sources for key in source.gives}

        wanted, shapes = {}, {}
        for keys in ties:
            stored = [key for key in keys if key in source_of]
            if stored:
                shapes[keys[0]] = tuple(source_of[stored[0]].gives[stored[0]].shape)
            if stored or not all(conversions.may_be_missing(key, key in parameters) for key in keys):
                wanted[keys[0]] = tuple(blanks[keys[0]].shape)
        unused = [item for item in unused if not conversions.may_be_unused(item.key)]
        quantised.refuse_packed([key for key in wanted if key not in shapes], unused, base)
        self.doubtful = quantised.refuse_unscaled(self._sources, unused, blanks, parameters)
        self.missing, _ = check_fit(label, wanted, shapes, strict or not shapes)
        self.unexpected = [item.tensor.name for item in unused]

        for key, source in source_of.items():
            self._base.check(key, source.parts[0].tensor)

        self.untied: list[str] = []
        self._skipped: set[str] = set()  # of a tied weight's keys, only the first that is stored is loaded
        for keys in ties:
            stored = [key for key in keys if key in source_of]
            self._skipped.update(stored[1:])
            for key in stored[1:]:
                if not alike(self._read(source_of[stored[0]])[stored[0]], self._read(source_of[key])[key]):
                    self.untied += source_of[key].names

    def _read(self, source: TensorSource) -> dict[str, Tensor]:
        return self._conversions.convert(source.parts, lambda tensor: tensor.read())

    def fill(self) -> None:
        for source in self._sources:
            if keys := [key for key in source.gives if key not in self._skipped]:
                values = self._read(source)
                for key in keys:
                    self._base.write(key, values.pop(key))
        self._subject.note_loaded(self._base.written)
