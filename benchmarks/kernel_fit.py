"""The GPU presets beside measured kernels and collectives, on rows that the fit left out.

python benchmarks/kernel_fit.py FOLDER [--fit]

FOLDER has products.csv, attention.csv and collectives.csv, with the columns that are read below, as extracted from
ai-dynamo/aiconfigurator at 095f58a. With --fit, it fits the presets' figures again on every other row, and prints them.
"""

import argparse
import csv
import statistics
from pathlib import Path

import numpy as np
import torch
from scipy.optimize import least_squares

from autoshard.costs import Collective, CostModel, Op
from autoshard.costs.work import COLLECTIVE_KINDS

PRESETS = {"a100_sxm": "a100", "h100_sxm": "h100", "h200_sxm": "h200", "b200_sxm": "b200", "l40s": "l40s"}
PRESETS |= {"rtx_pro_6000_server": "rtx-pro-6000"}


def product(row):
    m, n, k = (int(row[name]) for name in "mnk")
    return Op("mm", 2 * m * n * k, 2 * (m * k + k * n + m * n), torch.bfloat16, "matmul")


def attention(row):
    names = ("batch_size", "isl", "num_heads", "num_key_value_heads", "head_dim")
    rows, length, heads, kv_heads, width = (int(row[name]) for name in names)
    size = 4 * rows * length * width * (heads + kv_heads)
    return Op("attention", 2 * rows * heads * length**2 * width, size, torch.bfloat16, "attention", ("cudnn", "flash"))


def collective(row):
    return Collective(row["op_name"].replace("alltoall", "all_to_all"), int(row["bytes"]), int(row["num_gpus"]), ("x",))


TABLES = {"products": product, "attention": attention, "collectives": collective}


def read(folder, table, gpu):
    """Each row's work and seconds."""
    with open(folder / f"{table}.csv", newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["gpu"] == gpu]
    return [(TABLES[table](row), float(row["milliseconds"]) / 1e3) for row in rows]


def ratios(costs, rows):
    return [(costs.op_time if isinstance(work, Op) else costs.collective_time)(work) / time for work, time in rows]


def fit(costs, rows, figures):
    """`figures` has a table, a key and bounds for each. They are fitted to the ratios' logarithms, robustly."""
    low, high = np.array([figure[2:] for figure in figures]).T

    def errors(shares):
        for (table, key, *_), value in zip(figures, low + shares * (high - low), strict=True):
            table[key] = float(value)
        return np.log(ratios(costs, rows))

    errors(least_squares(errors, np.full(len(low), 0.4), bounds=(0, 1), loss="soft_l1", f_scale=0.05, max_nfev=40).x)
    return ", ".join(f"{table[key]:.3g}" for table, key, *_ in figures)


def fit_all(costs, tables):
    figures = [(vars(costs), "memory_overlap", 0, 1)]
    for kind in ("matmul", "attention"):
        figures += [(costs.op_overhead, kind, 0, 6e-5), (costs.compute_efficiency, kind, 0.1, 1)]
        figures += [(costs.memory_efficiency, kind, 0.05, 1)]
    print("  kernels:", fit(costs, tables["products"][::2] + tables["attention"][::2], figures))
    link = costs.intra_node
    figures = [(link, "hop_latency", 0, 5e-6), (link, "protocol_delay", 0, 1e-4), (link, "scaling", -2.5, 2)]
    figures += [(link["latency"], kind, 0, 3e-5) for kind in COLLECTIVE_KINDS]
    fastest = max(work.bytes / time for work, time in tables["collectives"])
    figures += [(link["bandwidth"], kind, fastest / 100, 1.2 * fastest) for kind in COLLECTIVE_KINDS]
    print("  link:", fit(costs, tables["collectives"][::2], figures))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--fit", action="store_true")
    given, pooled = parser.parse_args(), {table: [] for table in TABLES}
    for gpu, preset in PRESETS.items():
        costs, tables = CostModel.preset(preset), {table: read(given.folder, table, gpu) for table in TABLES}
        if given.fit:
            fit_all(costs, tables)
        errors = {table: [abs(ratio - 1) for ratio in ratios(costs, rows[1::2])] for table, rows in tables.items()}
        pooled = {table: pooled[table] + errors[table] for table in TABLES}
        print(f"{preset:14}", *(f"{table} {statistics.median(errors[table]):5.1%}" for table in TABLES))
    print(f"{'all':14}", *(f"{table} {statistics.median(pooled[table]):5.1%}" for table in TABLES))
