"""Chooses the kernel calls that compute attention under a mask, from the range of keys that each query sees.

This runs on the host and touches no tensor. In order of preference:

1. A causal mask, with or without right padding, is one causal call for all rows. Padded queries are computed again,
   against their row's real keys.
2. Documents, windows and other padding are sequences for the variable-length kernel, where the device has it.
3. Without that kernel, documents and padding are rectangles and causal squares that need no mask.
4. Anything else is computed under its mask: in one call if it is short, and otherwise in tiles.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from autoshard.kernels.mask_spans import tile_shape

SHORT = 512  # up to this length, a mask is cheaper to build whole than to take apart
UNBOUNDED = -1  # the side of a window that has no limit, as the variable-length kernel spells it
SEQUENCE_PADDING = 128  # that kernel's backward pass allocates so many further rows for each sequence
_ALIGNMENT, _ALL = 64, slice(None)
_FEW_CORRECTIONS = 8  # calls for padded queries that are made however small they are
_MOST_RUNS = 16  # of consecutive queries in one row, when positions are split among ranks


class RowSegment(NamedTuple):
    """A segment is a run of consecutive queries of one row, with the keys that they see.

    The last query is aligned with the last key. Each query sees `left` keys before its own and `right` after it.
    """

    row: int
    queries: range
    keys: range
    left: int
    right: int

    def fits(self, left: int, right: int) -> bool:
        """Whether that window shows each query the same keys as the segment's own does."""
        sides = (self.left, left, len(self.keys)), (self.right, right, len(self.queries))
        return all(own == other or (own == UNBOUNDED and other >= length - 1) for own, other, length in sides)


class SequenceBatch(NamedTuple):
    """Describes one call of the variable-length kernel. Its segments are in order, and no two share a key."""

    left: int
    right: int
    segments: list[RowSegment]


class AttentionRegion(NamedTuple):
    """Describes one call of an ordinary kernel. Regions of the same queries are adjacent, and their results merged."""

    rows: slice
    queries: slice
    keys: slice
    causal: bool = False
    masked: bool = False


class MaskDispatch(NamedTuple):
    """Lists the kernel calls for one mask. `regions` and `batches` replace what `shared` gives for their queries."""

    shared: Sequence[AttentionRegion] = ()  # each covers all rows
    regions: Sequence[AttentionRegion] = ()
    batches: Sequence[SequenceBatch] = ()
    replaced: np.ndarray | None = None  # [rows, heads, queries]: the queries that `shared` gets wrong
    blank: np.ndarray | None = None  # likewise: those that see no key, and so give zero
    recurs: bool = True  # whether the shapes in `shared` follow from the call's sizes, whatever the mask's values


def most_sequences(tokens: int) -> int:
    """The limit for one call of the variable-length kernel, which keeps its padding in proportion to the queries."""
    return max(64, tokens // SEQUENCE_PADDING)


def dispatch(spans: np.ndarray, rows: int, keys: int, device_type: str, varlen: bool, dense: bool) -> MaskDispatch:
    """`spans` is as `mask_spans` gives it, for a batch of so many rows.

    `varlen` says whether the variable-length kernel takes this call, and `dense` whether the mask exists whole anyway.
    """
    blank = spans[..., 1] == 0
    spans = np.where(blank[..., None], (0, 0, 1), spans)
    for dim in (0, 1):
        if (spans == spans.take([0], dim)).all():
            spans = spans.take([0], dim)
    found = None
    if spans.shape[1] == 1 and spans[..., 2].all():
        found = _without_mask(spans[:, 0, :, 0], spans[:, 0, :, 1], rows, keys, device_type, varlen)
    if found is None and (dense or max(spans.shape[2], keys) <= SHORT):
        found = MaskDispatch([AttentionRegion(_ALL, _ALL, _ALL, masked=True)], replaced=blank if blank.any() else None)
    if found is None:
        found = MaskDispatch(regions=list(_masked_tiles(spans, keys, device_type)))
    return found._replace(blank=blank if blank.any() else None)


def _without_mask(
    first: np.ndarray, end: np.ndarray, rows: int, keys: int, device_type: str, varlen: bool
) -> MaskDispatch | None:
    """For queries that each see an unbroken range of keys. None if that would take too many small calls."""
    if not first.any() and (end == keys).all():
        return MaskDispatch([AttentionRegion(_ALL, _ALL, _ALL)])
    queries, found = end.shape[1], MaskDispatch()
    if (causal := _causal_ends(first, end, keys)) is not None:
        runs = list(_segments(np.zeros_like(causal), causal))
        if len(runs) <= 2 * _MOST_RUNS:
            shared, replaced = [region for run in runs for region in _regions(run, _ALL)], end != causal
            found = MaskDispatch(
                shared,
                replaced=replaced[:, None] if replaced.any() else None,
                recurs=sum(len(run.queries) for run in runs if run.right == 0) == queries,
            )
            end = np.where(replaced, end, 0)
    segments = list(_segments(first, end))
    if varlen:
        if len(end) == 1:
            segments = [segment._replace(row=row) for row in range(rows) for segment in segments]
        batches = _batches(segments, most_sequences(rows * queries), rows + _MOST_RUNS)
        return None if batches is None else found._replace(batches=batches)
    if any(segment.left != UNBOUNDED for segment in segments):
        return None
    regions = [region for s in segments for region in _regions(s, slice(s.row, s.row + 1) if len(end) > 1 else _ALL)]
    smallest = 128**2 if device_type == "cpu" else 512**2  # pairs that take about as long as launching a call
    most = max(_FEW_CORRECTIONS if found.shared else 1, rows * queries * keys // smallest)
    return found._replace(regions=regions) if len(regions) <= most else None


def _causal_ends(first: np.ndarray, end: np.ndarray, keys: int) -> np.ndarray | None:
    """Where each query's keys would end without padding, if the mask is causal with at most right padding.

    A rank that holds only some of the queries does not know their positions, and takes them from its longest row.
    """
    if first.any():
        return None
    is_square = end.shape[1] == keys
    causal = np.arange(1, keys + 1)[None] if is_square else end.max(0, keepdims=True)
    is_padded = (end == np.minimum(causal, end.max(1, keepdims=True))) | (end == 0)
    return causal if is_padded.all() and (is_square or (np.diff(causal) == 1).any()) else None


def _segments(first: np.ndarray, end: np.ndarray) -> Iterator[RowSegment]:
    """Cuts each row's queries into segments, and leaves out those that see no key."""
    for row, (starts, ends) in enumerate(zip(first, end, strict=True)):
        for top, bottom in itertools.pairwise(_cuts(starts, ends)):
            if not ends[top]:
                continue
            keys, count = range(int(starts[top]), int(ends[bottom - 1])), bottom - top
            slides, grows = int(starts[bottom - 1]) - keys.start, keys.stop - int(ends[top])
            left = len(keys) - 1 - slides if slides else UNBOUNDED
            right = count - 1 - grows if grows else UNBOUNDED
            if left == UNBOUNDED and right > 0:  # right padding, which would need a window of its own in each row
                yield RowSegment(row, range(top, bottom - right), keys, UNBOUNDED, 0)
                yield RowSegment(row, range(bottom - right, bottom), keys, UNBOUNDED, UNBOUNDED)
            else:
                yield RowSegment(row, range(top, bottom), keys, left, right)


def _cuts(first: np.ndarray, end: np.ndarray) -> list[int]:
    """The queries at which one row's segments begin, and then the number of queries.

    From query to query within a segment, the first key stays and then advances by one, and the last key advances by
    one and then stays. Any of those four phases may be missing.
    """
    slides, grows, seeing = np.diff(first), np.diff(end), end > 0
    is_step = np.isin(slides, (0, 1)) & np.isin(grows, (0, 1)) & (seeing[1:] == seeing[:-1])
    kinds = np.where(is_step, 2 * slides + grows, -1)
    changes = np.flatnonzero((np.diff(kinds, prepend=-2) != 0) | ~is_step)
    cuts, slid, grew = [0], 0, 1
    for at, kind in zip(changes.tolist(), kinds[changes].tolist(), strict=True):
        slide, grow = divmod(kind, 2)
        if kind < 0:
            cuts.append(at + 1)
            slide, grow = 0, 1
        elif slide < slid or grow > grew:
            # Cutting before the step gives a document its first query back, after documents of a single token.
            cuts.append(at)
        slid, grew = slide, grow
    return [*cuts, len(end)]


def _regions(segment: RowSegment, rows: slice) -> Iterator[AttentionRegion]:
    """For a segment without a window. Kernels agree on where the diagonal lies only in a square."""
    queries, (start, stop) = slice(segment.queries.start, segment.queries.stop), (segment.keys.start, segment.keys.stop)
    diagonal = stop if segment.right == UNBOUNDED else stop - len(segment.queries)
    if start < diagonal:
        yield AttentionRegion(rows, queries, slice(start, diagonal))
    if diagonal < stop:
        yield AttentionRegion(rows, queries, slice(diagonal, stop), causal=True)


def _batches(segments: Sequence[RowSegment], longest: int, most: int) -> list[SequenceBatch] | None:
    """Groups the segments into at most `most` calls, of at most `longest` sequences each."""
    windows = sorted({(s.left, s.right) for s in segments}, key=lambda window: (window.count(UNBOUNDED), window))
    if len(windows) > most:
        return None
    batches: list[SequenceBatch] = []
    for segment in segments:
        window = next(window for window in windows if segment.fits(*window))
        for batch in batches:
            last = batch.segments[-1]
            is_apart = last.row < segment.row or last.keys.stop <= segment.keys.start
            if batch[:2] == window and is_apart and len(batch.segments) < longest:
                batch.segments.append(segment)
                break
        else:
            batches.append(SequenceBatch(*window, [segment]))
            if len(batches) > most:
                return None
    return batches


def _masked_tiles(spans: np.ndarray, keys: int, device_type: str) -> Iterator[AttentionRegion]:
    """Each tile of queries skips the keys that none of them sees, and takes those that all see without a mask."""
    height, width = tile_shape(device_type)
    for row, own in enumerate(spans):
        for top in range(0, spans.shape[2], height):
            first, end, solid = np.moveaxis(own[:, top : top + height], -1, 0)
            low, high = int(first.min(initial=keys, where=end > 0)), int(end.max())
            low, high = low - low % _ALIGNMENT, min(high + -high % _ALIGNMENT, keys)
            start, stop = int(first.max()), int(end.min())
            start, stop = start + -start % _ALIGNMENT, stop - stop % _ALIGNMENT
            where = slice(row, row + 1) if len(spans) > 1 else _ALL, slice(top, top + height)
            edges = [(low, high)]
            if solid.all() and start < stop:
                edges = [(low, start), (stop, high)]
                yield AttentionRegion(*where, slice(start, stop))
            for left, right in edges:
                for at in range(left, right, width):
                    yield AttentionRegion(*where, slice(at, min(at + width, right)), masked=True)
