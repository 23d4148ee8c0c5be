"""Sends each token's rows to the ranks that hold their experts, and back. No row is ever dropped.

A rank takes at most its `capacity` of rows at once. Any more come in further, smaller rounds, so that uneven routing
costs time and no memory. A row that has no expert, such as one for a zero-computation expert, stays on its rank.
A large round travels in chunks, each for some of every rank's experts, so that one travels while another is computed.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from autoshard._torch.distributed import functional
from autoshard._torch.tensors import assert_on_device
from autoshard.errors import AutoshardError

LATER_ROUNDS = 4  # of this many, all together take as many rows as the first
_MOST_CHUNKS, _LEAST_CHUNK_BYTES = 4, 2**24  # a smaller all-to-all is mostly latency
INVALID = -1  # as a key
_INVALID_KEY = (  # torch's assertion on a GPU takes at most 254 characters
    "The router of a layer of experts gave a key that is negative, or beyond a table that the keys index. Give a row "
    "that has no expert the number of experts as its key, so that it sorts last, and keep that key out of lookups."
)


class DispatchChunk(NamedTuple):
    """A chunk is one all-to-all of rows to their experts and back. A slot is a token's place at one of its experts."""

    slots: Tensor  # of the rows that it sends, in that order
    held: slice  # its share of each rank's experts
    experts: Tensor  # of the rows that it takes, sorted and counted within `held`. Rows without one come last
    order: Tensor | None  # sorts them as they arrive; None if nothing travels
    sent: list[int]  # to each rank
    taken: list[int]  # from each
    group: str
    start: int = 0  # of the rows that it takes, among those of its round

    def start_dispatch(self, rows: Tensor) -> Tensor:
        """The rows are in the order of `slots`."""
        return rows if self.order is None else functional.all_to_all_single(rows, self.taken, self.sent, self.group)

    def finish_dispatch(self, arriving: Tensor) -> Tensor:
        """Return the rows in the order of `experts`."""
        return arriving if self.order is None else functional.wait_tensor(arriving).index_select(0, self.order)

    def start_combine(self, rows: Tensor) -> Tensor:
        if self.order is None:
            return rows
        rows = rows.new_empty(rows.shape).index_copy_(0, self.order, rows)
        return functional.all_to_all_single(rows, self.sent, self.taken, self.group)  # type: ignore[no-any-return]

    def finish_combine(self, arriving: Tensor) -> Tensor:
        return arriving if self.order is None else functional.wait_tensor(arriving)


def chunk_count(experts: int, ranks: int, size: int) -> int:
    """Return in how many chunks a round travels, given a rank's experts and the bytes of its capacity."""
    return max(1, min(_MOST_CHUNKS, experts, size // _LEAST_CHUNK_BYTES)) if ranks > 1 else 1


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


def rounds(
    keys: Tensor, experts: int, row_bytes: int, capacity: int, ranks: int, group: str
) -> Iterator[list[DispatchChunk]]:
    """Yield the chunks of each round. The first round has one for every expert.

    Each of the group's ranks holds `experts` in turn, and `keys` has each slot's expert among all those. The next
    number marks a row that has no expert, and any higher one a row that is left out. A negative capacity says that all
    experts are here, so that nothing waits for the device. Otherwise an invalid key fails the whole group.
    """
    ordered, slots = keys.sort(stable=True)
    if capacity < 0:
        yield [DispatchChunk(slots, slice(0, experts), ordered, None, [], [], group)]
        return
    bounds = torch.searchsorted(ordered, torch.arange(ranks * experts + 2, device=keys.device))
    # Each rank tells all others its bounds and its capacity, and then which of them they are.
    told = torch.cat([bounds, bounds.new_full((1,), capacity)]).expand(ranks, -1)
    told = torch.cat([told, torch.arange(ranks, device=keys.device).unsqueeze(1)], 1)
    if ranks > 1:
        told = functional.wait_tensor(functional.all_to_all_single(told, [1] * ranks, [1] * ranks, group))
    table = told.cpu()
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
    count = chunk_count(experts, ranks, row_bytes * int(capacities.max()))
    edges = [experts * number // count for number in range(count + 1)]
    for number, (low, high) in enumerate(_windows(ends[:, -1], capacities)):
        low, high = low.unsqueeze(1), high.unsqueeze(1)
        whole = (ends.clamp(low, high) - (ends - counts).clamp(low, high)).view(ranks, ranks, experts + 1)
        arrivals, chunks, done = whole[me].to(keys.device), list[DispatchChunk](), 0
        for first, end in itertools.pairwise(edges):
            columns = slice(first, end + (end == experts))
            now = whole[:, :, columns].sum(2)
            if number and not now.any():
                continue
            sent, taken = now[:, me].tolist(), now[me].tolist()
            chosen = torch.cat([slots[start : start + size] for start, size in zip(next_slot, sent, strict=True)])
            next_slot = [start + size for start, size in zip(next_slot, sent, strict=True)]
            ids = torch.arange(columns.stop - first, device=keys.device).repeat(ranks)
            arriving = ids.repeat_interleave(arrivals[:, columns].flatten(), output_size=sum(taken))
            arriving, order = arriving.sort(stable=True) if ranks > 1 else (arriving, None)
            chunks.append(DispatchChunk(chosen, slice(first, end), arriving, order, sent, taken, group, done))
            done += sum(taken)
        yield chunks
