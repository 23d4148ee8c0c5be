"""The tensors that a graph holds on to: those that forward makes from Python values, or finds in a closure."""

from __future__ import annotations

import torch
from torch import Tensor

from autoshard.comm.mesh import MeshContext
from autoshard.rules.analysis import GraphAnalysis


def agreed_constants(analysis: GraphAnalysis, comm: MeshContext, shared: bool) -> list[Tensor]:
    """The first rank's if they are `shared`, followed by this rank's coordinates. All ranks must ask together."""
    constants, differing = [], list[str]()
    for item in analysis.joint.inputs:
        if item.tensor is None:
            continue
        own = item.tensor.detach().to(item.value.device)
        if not shared:
            constants.append(own)
            continue
        first = own.clone(memory_format=torch.contiguous_format)
        comm.groups.broadcast(first)
        same = torch.equal(first, own) or torch.allclose(first, own, rtol=0, atol=0, equal_nan=True)
        constants.append(own if same else first)
        if not same:
            differing += [user.origin.source for user in analysis.users.get(item.value, ())[:1]]
    if places := [place for theirs in (comm.gather(differing) if constants else ()) for place in theirs]:
        message = (
            f"The model uses a tensor at {places[0]} that differs between ranks, and is neither an input nor a "
            "buffer. All ranks compute with the first rank's. Pass it to forward if each should have its own."
        )
        comm.run_or_raise_on_all(lambda: comm.warn(message))
    return constants + [torch.tensor([place], device=comm.device) for place in comm.coordinate]
