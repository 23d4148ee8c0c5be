"""Sends each token's rows to the ranks that hold their experts, and back. No row is ever dropped.

A rank takes at most its `capacity` of rows at once. Any more come in further, smaller rounds, so that uneven routing
costs time and no memory.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from autoshard._torch.distributed import functional

LATER_ROUNDS = 4  # of this many, all together take as many rows as the first


class Round(NamedTuple):
    """The rows that one rank sends and takes at once. A slot is one token's place at one of its experts."""

    slots: Tensor  # of the rows that it sends, in that order
    experts: Tensor  # of the rows that it takes, sorted
    order: Tensor | None  # sorts them as they arrive; None if nothing travels
    sent: list[int]  # to each rank
    taken: list[int]  # from each
    group: str

    def dispatch(self, rows: Tensor) -> Tensor:
        """From the order of `slots` to that of `experts`."""
        if self.order is None:
            return rows
        rows = _all_to_all(rows, self.taken, self.sent, self.group)
        return rows.index_select(0, self.order)

    def combine(self, rows: Tensor) -> Tensor:
        if self.order is None:
            return rows
        rows = rows.new_empty(rows.shape).index_copy_(0, self.order, rows)
        return _all_to_all(rows, self.sent, self.taken, self.group)


def _all_to_all(rows: Tensor, taken: list[int], sent: list[int], group: str) -> Tensor:
    return functional.wait_tensor(functional.all_to_all_single(rows, taken, sent, group))  # type: ignore[no-any-return]


def _windows(total: Tensor, capacity: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """For each round, the range of its rows that each rank takes. There is always a first."""
    low, high = torch.zeros_like(capacity), capacity
    yield low, high
    while (high < total).any():
        low, high = high, high + (capacity.max() // LATER_ROUNDS).clamp(min=1)  # all plan for the largest batch
        yield low, high


def rounds(keys: Tensor, experts: int, capacity: int, ranks: int, group: str) -> Iterator[Round]:
    """`keys` has each slot's expert, or a negative number for none. Each of the group's ranks holds `experts` in turn.

    A negative capacity says that all experts are here, so that nothing waits for the device.
    """
    ordered, slots = keys.sort(stable=True)
    if capacity < 0:
        yield Round(slots, ordered, None, [], [], group)
        return
    bounds = torch.searchsorted(ordered, torch.arange(ranks * experts + 1, device=keys.device))
    # Each rank tells all others its bounds and its capacity, and then which of them they are.
    told = torch.cat([bounds, bounds.new_full((1,), capacity)]).expand(ranks, -1)
    told = torch.cat([told, torch.arange(ranks, device=keys.device).unsqueeze(1)], 1)
    table = (_all_to_all(told, [1] * ranks, [1] * ranks, group) if ranks > 1 else told).cpu()
    me, capacities, bounds = int(table[0, -1]), table[:, -2], table[:, :-2]
    counts = bounds.diff().view(ranks, ranks, experts).transpose(0, 1).flatten(1)  # [taker, sender and expert]
    ends = counts.cumsum(1)
    next_slot = bounds[me, :-1:experts].tolist()
    for low, high in _windows(ends[:, -1], capacities):
        low, high = low.unsqueeze(1), high.unsqueeze(1)
        now = (ends.clamp(low, high) - (ends - counts).clamp(low, high)).view(ranks, ranks, experts)
        sent, taken = now[:, me].sum(1).tolist(), now[me].sum(1).tolist()
        chosen = torch.cat([slots[start : start + count] for start, count in zip(next_slot, sent, strict=True)])
        next_slot = [start + count for start, count in zip(next_slot, sent, strict=True)]
        ids = torch.arange(experts, device=keys.device).repeat(ranks)
        arriving = ids.repeat_interleave(now[me].flatten().to(keys.device), output_size=sum(taken))
        arriving, order = arriving.sort(stable=True) if ranks > 1 else (arriving, None)
        yield Round(chosen, arriving, order, sent, taken, group)
