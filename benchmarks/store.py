"""What a training step costs the key-value store, with many clients of a real TCPStore on loopback.

    python benchmarks/store.py [--ranks 16 64 256] [--steps 30]

Each client is a thread that makes a step's requests, with the summaries of a Llama's calls, and computes nothing.
The server has a process of its own, and its CPU time is what a job's step would wait for at most. The wall time also
counts the clients, which share this machine's cores and would have their own in a job. The peer is torch's own barrier
on a store, once for forward and once for backward. It tells the ranks nothing of each other.
"""

import argparse
import multiprocessing
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import psutil
import torch.distributed as dist
from torch.distributed.elastic.utils.store import barrier

from autoshard.comm.store_channel import StoreChannel
from autoshard.eager.coordinator import Ask, Need
from autoshard.eager.exchange import PassSummary
from autoshard.runtime.checks.call_summary import BackwardSummary, CallSummary, Extremes

WARM_UP = 4
BACKWARD = BackwardSummary(Extremes.of(2**50), Extremes(), Extremes(), 1)


def call(length):
    return CallSummary(Extremes.of(1), (("0" * 40, (length,)),), 0, 0, Extremes.of(2**50))


def equal_shapes(channel, step, length):
    channel.merge(call(512), "a call")
    channel.merge(BACKWARD, "backward")


def lengths_differ(channel, step, length):
    channel.merge(call(length), "a call")
    channel.merge(BACKWARD, "backward")


def eager_head(channel, step, length):
    channel.merge(CallSummary(Extremes.of(1), (), 16, 16), "a call")
    for activity, need, summary in (("forward", Need.FORWARD, call(length)), ("backward", Need.BACKWARD, BACKWARD)):
        channel.merge(Ask(need, payload=summary), activity)
        channel.merge(Ask(Need.DONE, payload=PassSummary()), f"the end of {activity}")


def torchs_barriers(channel, step, length):
    for phase in ("forward", "backward"):
        barrier(channel._store, channel._size, f"{step}/{phase}")


CASES = {
    "torch's barrier, twice": torchs_barriers,
    "equal shapes": equal_shapes,
    "lengths differ": lengths_differ,
    "an eager head": eager_head,
}


class Counting:
    """A store that counts its requests, those that write, and the bytes that come back."""

    def __init__(self, store):
        self.store, self.counts = store, [0, 0, 0]

    def __getattr__(self, name):
        def request(*args):
            reply = getattr(self.store, name)(*args)
            writes = name in ("add", "set", "append") or (name == "compare_set" and args[2] == reply != b"-")
            for position, amount in enumerate((1, writes, len(reply) if isinstance(reply, bytes) else 8)):
                self.counts[position] += amount
            return reply

        return getattr(self.store, name) if name in ("timeout", "set_timeout") else request


def serve(ports):
    server = dist.TCPStore("127.0.0.1", 0, is_master=True)
    ports.put(server.port)
    threading.Event().wait()


def measure(case, ranks, steps):
    """For one step: the server's CPU time, the wall time, and each rank's requests, writes and bytes read."""
    context = multiprocessing.get_context("spawn")
    ports = context.Queue()
    server = context.Process(target=serve, args=(ports,), daemon=True)
    server.start()
    port, clocks = ports.get(), []
    read_clocks = threading.Barrier(
        ranks, lambda: clocks.append((sum(psutil.Process(server.pid).cpu_times()[:2]), time.perf_counter()))
    )

    def client(rank):
        channel, lengths = (
            StoreChannel(dist.TCPStore("127.0.0.1", port), rank, ranks, lambda: 600.0),
            random.Random(rank),
        )
        store = channel._store = channel.store_barrier._store = Counting(channel._store)
        for step in range(WARM_UP + steps):
            if step == WARM_UP:
                read_clocks.wait()
                store.counts = [0, 0, 0]
            case(channel, step, lengths.randint(64, 2048))
        read_clocks.wait()
        return store.counts

    with mock.patch.object(dist, "get_rank", lambda: 1), ThreadPoolExecutor(ranks) as threads:
        counts = list(threads.map(client, range(ranks)))
    server.kill()
    times = [(end - start) / steps for start, end in zip(*clocks, strict=True)]
    return *times, *(sum(column) / ranks / steps for column in zip(*counts, strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, nargs="+", default=[16, 64, 256])
    parser.add_argument("--steps", type=int, default=30)
    args = parser.parse_args()
    print(f"{'':30}{'server ms':>10}{'of peer':>9}{'wall ms':>9}{'requests':>10}{'writes':>8}{'bytes read':>12}")
    for ranks in args.ranks:
        peer = None
        for name, case in CASES.items():
            server, wall, requests, writes, read = measure(case, ranks, args.steps)
            peer = peer or server
            print(
                f"{ranks:4} {name:25}{1e3 * server:10.1f}{server / (peer or 1):9.2f}{1e3 * wall:9.1f}{requests:10.1f}"
                f"{writes:8.2f}{read:12.0f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
