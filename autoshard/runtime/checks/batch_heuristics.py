"""Warns of an input that is joined as if it were rows, though it looks shared."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from torch import Tensor

from autoshard.capture.trace import Tracer


def shared_looking(tracer: Tracer, given: Sequence[Tensor], differing: Collection[int], copies: int) -> list[str]:
    """`differing` numbers the inputs that differ along the batch axes. This may wait for the device."""
    arguments = tracer.call.arguments
    others = [arguments[index].name for index in sorted(differing) if arguments[index].rows]
    batch_warnings = []
    for index, item in enumerate(arguments) if others else ():
        if index in differing or not item.guessed or _repeats_one_row(given[index]):
            continue
        alone = tracer.output_shapes(lambda length, name: length // copies if name == item.name else length)  # noqa: B023
        if alone is not None:
            batch_warnings.append(
                f"The input {item.name} is the same on all ranks, while {others[0]} is not. It has the batch's size on "
                f"dimension 0, so the model gets {copies} copies of it, joined. If the ranks share it, pass "
                f"input_placements={{{item.name!r}: Replicate()}}. If it is rows, declare Shard(0)."
            )
    return batch_warnings


def _repeats_one_row(tensor: Tensor) -> bool:
    """As a mask without padding does, or positions. These are the same on all ranks and still belong to the rows."""
    return not tensor.is_floating_point() and bool((tensor == tensor[:1]).all())
