"""What the user is told when their code treats a shard as the whole tensor."""

from __future__ import annotations

from autoshard.runtime.marks import Mark

_CLIP = "To clip, call model.clip_grad_norm_(max_norm), which measures the whole gradient."
_EXCHANGE = (
    "autoshard shards the optimizer's state and averages the gradients already, so use the plain optimizer and "
    "remove the collective."
)
SCALER = (
    "GradScaler looks for overflow in this rank's shards only, so ranks may skip different steps. Use "
    "torch.distributed.fsdp.sharded_grad_scaler.ShardedGradScaler, or bfloat16, which needs no scaler."
)
LATE_EDIT = (
    "The gradients were changed by hand before this step, and were not in the first steps, which autoshard watched. "
    f"Each is only this rank's shard, so the change is right only if it is elementwise. {_CLIP}"
)


def _keep_whole(name: str) -> str:
    return f"keep the parameter whole, with Replicate() on every axis in constraints[{name!r}] and no pipeline_axis"


def needs_whole(optimizer: str, why: str, name: str) -> str:
    return (
        f"{optimizer} needs whole tensors: {why}. No weight has changed. Use an elementwise optimizer such as AdamW, "
        f"or {_keep_whole(name)}."
    )


def refusal(mark: Mark, into: str, optimizer: str | None) -> str:
    name = mark.source.name
    what = f"{mark.cause} on this rank's shard of {name} flows into {into}"
    if "across ranks" in mark.cause:
        return f"{optimizer or 'This code'} mixes different shards: {what}. {_EXCHANGE} No weight has changed."
    if optimizer is not None:
        return needs_whole(optimizer, what, name)
    remedy = "Compute that term inside forward, where the parameter is whole, or"
    if into != "the loss":
        remedy = f"{_CLIP} For anything else, such as a gradient hook that picks rows, do it inside forward, or"
    return f"The result would not be that of one process: {what}. {remedy} {_keep_whole(name)}."


def different_numbers(name: str, what: str, optimizer: str | None) -> str:
    if optimizer is not None:
        return (
            f"{optimizer} needs whole tensors: it updates the shards of {name} with Python numbers that differ between "
            f"ranks, as their norms do. No weight has changed. Use an elementwise optimizer, or {_keep_whole(name)}."
        )
    return (
        f"The ranks changed their shards of {what} of {name} with different Python numbers, as a norm of each rank's "
        f"own shards would give. {_CLIP} For anything else, {_keep_whole(name)}."
    )


def doubt(mark: Mark, action: str, optimizer: str) -> str:
    name = mark.source.name
    seen = f"reads the result of {mark.cause} on this rank's shard of {name} into Python"
    if action == "keeps":
        seen = f"keeps the result of {mark.cause} on this rank's shard of {name} in its state"
    elif action == "hides":
        seen = f"updates this rank's shard of {name} with a kernel that autoshard cannot look into"
    return (
        f"{optimizer} {seen}. The result is right only if its update is elementwise, as Adam's is and LAMB's is not. "
        f"If it is not, {_keep_whole(name)}."
    )


def drifted_gradient(name: str) -> str:
    return (
        f"The gradient of {name} differs between ranks that hold the same copy of it, so they would train apart. It "
        "was used in the loss outside forward, or a hook or an edit depends on the rank. Use it only inside forward, "
        "where its gradient is averaged. No weight has changed."
    )


def drifted_weight(name: str) -> str:
    return (
        f"{name} has come to differ between ranks that hold the same copy of it. It was used in the loss outside "
        "forward, or changed by something that depends on the rank, such as a random draw. Change it alike on all "
        "ranks, and go on from a checkpoint or from load_state_dict(full_state_dict())."
    )


def copied_shards(name: str) -> str:
    return (
        f"Every rank now holds the same numbers in its shard of {name}, so one rank's were copied over the others', as "
        "by a broadcast. Remove that, since auto_parallelize has given all ranks the first rank's weights already, and "
        "load the weights again with load_state_dict."
    )
