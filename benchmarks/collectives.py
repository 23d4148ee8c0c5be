"""Prints the presets' predictions for GPU collectives beside published nccl-tests figures. Needs no GPU.

    python benchmarks/collectives.py

Sources: the nccl-tests logs in waynehacking8/nccl-collectives-bench at 8ab7496 for 4 H100, and issues 290 and 175 of
NVIDIA/nccl-tests for the bus bandwidths. Exits with 1 if a prediction is more than 20% off.
"""

import sys
from collections.abc import Iterator

from autoshard.costs import Collective, CostModel
from autoshard.solve.pricing import LEAST_LAUNCHES

TOLERANCE = 0.2  # these are other machines than those that the presets are fitted to
KINDS = ("all_gather", "reduce_scatter", "all_reduce")
# The buffer's name and size, then microseconds for each of KINDS.
FOUR_H100 = [
    ("1 KiB", 2**10, (22, 21, 23)),
    ("16 MiB", 2**24, (67, 63, 102)),
    ("64 MiB", 2**26, (195, 190, 329)),
    ("1 GiB", 2**30, (2459, 2446, 4533)),
]
# What was run, its preset, the mesh whose first axis is the group, GB/s, and whether it was used for fitting.
ALL_REDUCE_BUS_BANDWIDTH = [
    ("8 H100", "h100", (8,), 476, False),
    ("8 A100", "a100", (8,), 232, False),
    ("one 400 Gb/s card", "h100", (2, 8), 47, True),
]


def comparisons() -> Iterator[tuple[str, float, float, bool]]:
    """What was measured, the published figure, the prediction, and whether the figure was used for fitting."""
    h100 = CostModel.preset("h100")
    for label, nbytes, figures in FOUR_H100:
        for kind, published in zip(KINDS, figures, strict=True):
            predicted = h100.collective_time(Collective(kind, nbytes, 4, ("dp",)))
            predicted = max(predicted, LEAST_LAUNCHES * h100.launch_time)
            yield f"4 H100, {kind}, {label} (us)", published, predicted * 1e6, nbytes == 2**10
    for label, preset, mesh_shape, published, fitted in ALL_REDUCE_BUS_BANDWIDTH:
        # Bus bandwidth is quoted at its plateau, so the buffer is large.
        nbytes, size = 2**33, mesh_shape[0]
        collective = Collective("all_reduce", nbytes, size, ("dp",), mesh_shape, (0,))
        predicted = nbytes * 2 * (size - 1) / size / CostModel.preset(preset).collective_time(collective)
        yield f"{label}, all_reduce bus bandwidth (GB/s)", published, predicted / 1e9, fitted


def main() -> int:
    print(f"{'':52}{'published':>10}{'predicted':>11}{'error':>8}  used for fitting")
    worst = 0.0
    for label, published, predicted, fitted in comparisons():
        error = predicted / published - 1
        worst = max(worst, abs(error))
        print(f"{label:52}{published:10,.0f}{predicted:11,.0f}{error:+8.1%}  {'yes' if fitted else 'no'}")
    print(f"Largest error: {worst:.1%} (target: {TOLERANCE:.0%})")
    return int(worst > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
