"""Sends each token's rows to the ranks that hold their experts, and back. No row is ever dropped.

A rank takes at most its `capacity` of rows at once. Any more come in further, smaller rounds, so that uneven routing
costs time and no memory. A row that has no expert, such as one for a zero-computation expert, stays on its rank.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from autoshard._torch.distributed import functional
from autoshard._torch.tensors import assert_on_device
from autoshard.errors import AutoshardError

LATER_ROUNDS = 4  # of this many, all together take as many rows as the first
INVALID = -1  # as a key
_INVALID_KEY = (  # torch's assertion on a GPU takes at most 254 characters
    "The router of a layer of experts gave a key that is negative, or beyond a table that the keys index. Give a row "
    "that has no expert the number of experts as its key, so that it sorts last, and keep that key out of lookups."
)


class DispatchRound(NamedTuple):
    """A round is one all-to-all of rows to their experts and back. A slot is a token's place at one of its experts."""

    slots: Tensor  # of the rows that it sends, in that order
    experts: Tensor  # of the rows that it takes, sorted. Rows without one come last, with the number of its experts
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


def check_keys(keys: Tensor) -> None:
    """Fail if a key is invalid. A GPU does so in an assertion of its own, so that the host need not wait for it."""
    are_valid = (keys != INVALID).all()
    if not keys.is_cpu:
        assert_on_device(are_valid, _INVALID_KEY)
    elif not are_valid:
        raise AutoshardError(_INVALID_KEY)


def rounds(keys: Tensor, experts: int, capacity: int, ranks: int, group: str) -> Iterator[DispatchRound]:
    """Each of the group's ranks holds `experts` in turn, and `keys` has each slot's expert among all those.

    The next number marks a row that has no expert, and any higher one a row that is left out. A negative capacity says
    that all experts are here, so that nothing waits for the device. Otherwise an invalid key fails the whole group.
    """
    ordered, slots = keys.sort(stable=True)
    if capacity < 0:
        yield DispatchRound(slots, ordered, None, [], [], group)
        return
    bounds = torch.searchsorted(ordered, torch.arange(ranks * experts + 2, device=keys.device))
    # Each rank tells all others its bounds and its capacity, and then which of them they are.
    told = torch.cat([bounds, bounds.new_full((1,), capacity)]).expand(ranks, -1)
    told = torch.cat([told, torch.arange(ranks, device=keys.device).unsqueeze(1)], 1)
    table = (_all_to_all(told, [1] * ranks, [1] * ranks, group) if ranks > 1 else told).cpu()
    me, capacities, bounds = int(table[0, -1]), table[:, -2], table[:, :-2]
    if bounds[:, 0].any():
        raise AutoshardError(_INVALID_KEY)
    routed, staying = bounds.diff().split([ranks * experts, 1], 1)
    # Rows without an expert count as those of one more expert on their own rank.
    counts = torch.cat([routed.view(ranks, ranks, experts).transpose(0, 1), staying.flatten().diag().unsqueeze(2)], 2)
    if staying[me]:
        own_end, start, end = bounds[me, [(me + 1) * experts, -2, -1]].tolist()
        slots = torch.cat([slots[:own_end], slots[start:end], slots[own_end:start]])
    next_slot = [0, *counts[:, me].sum(1).cumsum(0).tolist()[:-1]]
    counts = counts.flatten(1)  # [taker, sender and expert]
    ends = counts.cumsum(1)
    for low, high in _windows(ends[:, -1], capacities):
        low, high = low.unsqueeze(1), high.unsqueeze(1)
        now = (ends.clamp(low, high) - (ends - counts).clamp(low, high)).view(ranks, ranks, experts + 1)
        sent, taken = now[:, me].sum(1).tolist(), now[me].sum(1).tolist()
        chosen = torch.cat([slots[start : start + count] for start, count in zip(next_slot, sent, strict=True)])
        next_slot = [start + count for start, count in zip(next_slot, sent, strict=True)]
        ids = torch.arange(experts + 1, device=keys.device).repeat(ranks)
        arriving = ids.repeat_interleave(now[me].flatten().to(keys.device), output_size=sum(taken))
        arriving, order = arriving.sort(stable=True) if ranks > 1 else (arriving, None)
        yield DispatchRound(chosen, arriving, order, sent, taken, group)
