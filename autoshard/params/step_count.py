"""Counts a model's updates, so that weights from different steps are never exported together."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from autoshard._torch.autograd import version_of
from autoshard._torch.overrides import local_shards
from autoshard.comm.mesh import MeshContext
from autoshard.errors import AutoshardError


class StepCount:
    """A step count says how far this rank has updated its weights since they were loaded."""

    def __init__(self, shards: Sequence[Tensor] = ()) -> None:
        self.count = 0  # of the optimizers' finished steps
        self.is_unfinished = False  # whether the latest step is still running, or has raised
        self.since_call = False  # whether a step has finished since the model's last call
        self.watch(shards)

    @local_shards()
    def watch(self, shards: Sequence[Tensor]) -> None:
        """`shards` are the sharded parameters, whose versions show an update that was written by hand."""
        self._shards, self._versions = shards, sum(map(version_of, shards))

    def note_call(self) -> None:
        self.since_call, self._versions = False, sum(map(version_of, self._shards))

    @local_shards()
    def require_same(self, comm: MeshContext, activity: str) -> None:
        """A barrier before the weights are exported, which raises unless they belong together."""
        own = self.count, self.is_unfinished, self.since_call or self._versions != sum(map(version_of, self._shards))
        if comm.has_others and (len(set(comm.gather(own, activity))) > 1 or self.is_unfinished):
            raise AutoshardError(
                "Only some ranks have finished an optimizer's step, so the weights are partly from one step and partly "
                "from the next. Nothing was saved. Go on from the last checkpoint. To save on a signal, set a flag in "
                "the handler, and save between two steps."
            )
