"""Model and optimizer state that each rank has saved for itself."""

from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

from tests.params.test_shards import backward, first_ranks, pair, same, train, trained
from tests.twins import (
    on_ranks,
    place,
    refused,
)

DATA = Path(__file__).parents[1] / "data"


@pytest.mark.parametrize("dtensors", [False, True])
@on_ranks(2)
def test_each_ranks_own_state_loads_and_another_ranks_shards_are_refused(mesh, dtensors):
    model, twin = pair(mesh, dtensor_params=dtensors)
    ours, theirs = (torch.optim.AdamW(net.parameters(), eps=1e-4) for net in (model, twin))
    for net, optimizer in ((model, ours), (twin, theirs)):
        backward(mesh, net)
        optimizer.step()
    outer = nn.Sequential(model)
    for net in (model, outer):
        first, own = first_ranks(mesh, net.state_dict())
        with refused("another rank's shards"):
            net.load_state_dict(torch.load(first, weights_only=False))
        net.load_state_dict(torch.load(own, weights_only=False))
    first, own = first_ranks(mesh, ours.state_dict())
    ours = torch.optim.AdamW(model.parameters())
    ours.load_state_dict(torch.load(first, weights_only=not dtensors))
    if dtensors:  # otherwise the file has whole tensors
        with refused("another rank"):
            ours.step()
        ours.load_state_dict(torch.load(own, weights_only=False))
    ours.step()
    theirs.step()
    same(model, twin)


@on_ranks(2)
def test_optimizer_state_that_each_rank_saved_as_plain_shards_opens(mesh):
    """The files are those of `torch.save(optimizer.state_dict())` after one step, when that wrote labelled shards."""
    files = [DATA / f"optimizer-shards-{rank}.pt" for rank in (place(mesh), 1 - place(mesh))]
    torch.manual_seed(0)
    model, twin = pair(mesh)
    ours, theirs = (torch.optim.AdamW(net.parameters(), eps=1e-4) for net in (model, twin))
    train(mesh, [twin], [theirs], steps=1)
    model.load_state_dict(twin.state_dict())
    ours.load_state_dict(torch.load(files[1]))
    with refused("saved by another rank"):
        ours.step()
    ours.load_state_dict(torch.load(files[0]))
    train(mesh, (model, twin), (ours, theirs))
    same(model, twin)


@on_ranks(2)
def test_torchs_checkpoint_does_not_take_optimizer_shards_for_whole_tensors(mesh, tmp_path):
    model, _, optimizer = trained(mesh, steps=1)
    state, group = get_optimizer_state_dict(model, optimizer), mesh.get_group()
    momentum = state["state"]["2.weight"]["momentum_buffer"]
    with pytest.raises(dcp.CheckpointException, match=r"autoshard\.save"):
        dcp.save(state, checkpoint_id=tmp_path, process_group=group)
    assert momentum.shape == (8, 16)
