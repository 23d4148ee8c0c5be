"""What each microbatch of one call reads, and what they all add up to."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from autoshard.comm.p2p import blank
from autoshard.graph.ir import Value
from autoshard.graph.joint import Input, JointGraph
from autoshard.graph.layout import Shard
from autoshard.graph.sizes import concrete, concrete_shape

_NAN_FREE = 1  # stands for a total that is not known yet, by which the loss may be divided


class Microbatches:
    """Cuts one call's tensors into microbatches, and collects what this rank's stages make of those.

    Without the graph's `microbatch`, the parts are consecutive rows, the loss is the mean of theirs, and each reads the
    buffers as the one before has left them.
    """

    def __init__(self, joint: JointGraph, inputs: Sequence[Value], tensors: Sequence[Tensor], count: int) -> None:
        """`inputs` are this rank's values for the graph's, and the call's `tensors` lack the carried ones."""
        self.count, self._about = count, joint.microbatch
        self._number = {item: index for index, item in enumerate(joint.inputs)}
        known = sum(item.kind != "carried" for item in joint.inputs)
        self.tensors, self._seed = list(tensors[:-1]), tensors[-1]  # numbered as a stage numbers them
        self.pieces: dict[int, Shard] = {}  # the inputs that are cut
        self.updates: dict[int, Tensor] = {}  # the latest, of those that this rank makes
        self.outputs: dict[int, list[Tensor]] = {}  # by position: the latest, or for a mean each microbatch's
        self.gradients: dict[int, Tensor] = {}  # of the inputs that are not cut, added up so far
        self._piece_gradients: dict[int, list[Tensor]] = {}
        if self._about is None:
            for index, item in enumerate(joint.inputs if count > 1 else ()):
                if item.kind == "argument" and tensors[index].shape[:1] != concrete_shape(inputs[index].shape[:1]):
                    self.pieces[index] = Shard(0, len(tensors[index]) // count)
            return
        for item, (dim, block) in self._about.pieces.items():
            self.pieces[self._number[item]] = Shard(dim, concrete(block))
        wholes = {whole: self.tensors[self._number[item]] for whole, item in self._about.wholes.items()}
        carried = zip(joint.inputs[known:], inputs[known:], strict=True)
        self.tensors[known:known] = [wholes[item] if item in wholes else blank(v).zero_() for item, v in carried]
        for pair in self._about.sums:
            if pair.total is not None:
                self.tensors[self._number[pair.total]].fill_(_NAN_FREE)
        self._indices = torch.arange(count, device=joint.device).view(-1, 1)

    def of(self, microbatch: int, wanted: Sequence[int]) -> list[Tensor]:
        """Return that microbatch's inputs, the coordinates and its seed. Only the `wanted` inputs are cut."""
        tensors = [*self.tensors, torch.cat([self._seed, self._seed.new_tensor([microbatch])])]
        for index in self.pieces.keys() & wanted:
            tensors[index] = self._piece(index, microbatch)
        for index in self.updates if self._about is None else self.updates.keys() & self._running():
            tensors[index] = self.updates[index]
        if self._about is not None:
            assert self._about.index is not None
            tensors[self._number[self._about.index]] = self._indices[microbatch]
        return tensors

    def _running(self) -> list[int]:
        return [self._number[pair.running] for pair in self._about.sums] if self._about else []

    def _piece(self, index: int, microbatch: int) -> Tensor:
        dim, block = self.pieces[index]
        parts = self.tensors[index].detach().unflatten(dim, (-1, self.count, block))
        return parts.select(dim + 1, microbatch).flatten(dim, dim + 1).contiguous()

    def add_output(self, position: int, tensor: Tensor) -> None:
        earlier = self.outputs.get(position, []) if self.loss_weight < 1 and not position else []
        self.outputs[position] = [*earlier, tensor]

    def add_gradient(self, index: int, term: Tensor) -> None:
        """The first term becomes the total."""
        if index in self.pieces:
            self._piece_gradients.setdefault(index, []).append(term)
        elif index in self.gradients:
            self.gradients[index].add_(term)
        else:
            self.gradients[index] = term

    def take_gradient(self, index: int) -> Tensor | None:
        """Return an input's gradient, if this rank has made one, and keep it no longer."""
        if index not in self._piece_gradients:
            return self.gradients.pop(index, None)
        (dim, block), parts = self.pieces[index], self._piece_gradients.pop(index)
        return torch.stack([part.unflatten(dim, (-1, block)) for part in parts], dim + 1).flatten(dim, dim + 2)

    @property
    def needed_first(self) -> list[tuple[Input, int, int]]:
        """The sums that the gradients depend on, each with the positions of its running sum and its total."""
        pairs = self._about.sums if self._about else []
        return [(running, self._number[running], self._number[total]) for running, total in pairs if total]

    @property
    def loss_weight(self) -> float:
        return 1.0 if self._about else 1 / self.count
