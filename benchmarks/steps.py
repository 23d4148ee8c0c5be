"""Step time beside DDP, FSDP2 and hand-written tensor parallelism: forward, backward and AdamW.

torchrun --standalone --nproc-per-node 2 benchmarks/steps.py [deep wide llama experts] [--only PARTS]

The parts are speed, memory, passes, checks, host and phases.
"""

import argparse
import statistics
import time
from collections import Counter
from dataclasses import replace

import torch
import torch.distributed as dist
from measuring import HostClock, Trainer, allocated_peak, live_peak, median_times, now, say, start
from torch._dynamo.utils import counters
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.profiler import ProfilerActivity
from workloads import WORKLOADS

import autoshard
from autoshard.costs.work import COLLECTIVE_KINDS


def ddp(model, mesh, compiled):
    model = DistributedDataParallel(model, gradient_as_bucket_view=True)
    return torch.compile(model) if compiled else model


def fsdp(model, mesh, compiled):
    for block in model.blocks:
        if compiled:
            block.compile()
        fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def tensor_parallel(model, mesh, compiled):
    for block in model.blocks:
        parallelize_module(block, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    model.register_forward_pre_hook(lambda _, rows: DTensor.from_local(rows[0], mesh, [Shard(0)]).full_tensor())
    if compiled:
        model.blocks.compile()
    return model


def collectives(trainer):
    """Those that run in one step, by kind."""
    if hasattr(trainer.model, "graphs"):
        names = [str(node.target) for graph in trainer.model.graphs() for node in graph.graph.nodes]
    else:
        with torch.profiler.profile(activities=[ProfilerActivity.CPU], acc_events=True) as profiler:
            trainer()
        names = [event.name for event in profiler.events() if event.name.startswith(("gloo:", "nccl:"))]
    return dict(Counter(kind for name in names for kind in COLLECTIVE_KINDS if kind in name))


class Bench:
    def __init__(self, name, mesh, rounds):
        self.name, self.mesh, self.rounds = name, mesh, rounds
        self.sharded = {"param_fraction": 1.1 / mesh.size()}

    def trainer(self, wrap):
        make, rows = WORKLOADS[self.name]
        torch.manual_seed(0)
        model = make().to(self.mesh.device_type)
        torch.manual_seed(1 + dist.get_rank())
        batch = model.batch(rows).to(self.mesh.device_type)
        return Trainer(wrap(model, batch), batch)

    def ours(self, **options):
        return self.trainer(lambda model, batch: autoshard.auto_parallelize(model, self.mesh, (batch,), **options))

    def peer(self, wrap, compiled=False):
        return self.trainer(lambda model, batch: wrap(model, self.mesh, compiled))

    def report(self, trainers):
        times = median_times(trainers, self.rounds)
        for name, seconds in times.items():
            say(f"  {name:40}{1e3 * seconds:9.1f} ms  {collectives(trainers[name]) or ''}")
        return times

    def speed(self):
        peers = {"DDP": ddp, "FSDP2": fsdp} | ({"TP": tensor_parallel} if self.name == "wide" else {})
        trainers = {}
        for name, options in {"autoshard": {}, "autoshard, sharded": self.sharded}.items():
            began, misses = now(), counters["inductor"]["fxgraph_cache_miss"]
            trainers[name] = self.ours(**options)
            trainers[name]()
            cache = "cold" if counters["inductor"]["fxgraph_cache_miss"] > misses else "warm"
            say(f"  {name}: {now() - began:.1f} s to the end of the first step, {cache}")
        for name, wrap in peers.items():
            trainers |= {f"{name}, eager": self.peer(wrap), f"{name}, compiled": self.peer(wrap, compiled=True)}
        times = self.report(trainers)
        best, best_fsdp = (
            min(t for name, t in times.items() if name.startswith(kinds)) for kinds in (tuple(peers), "FSDP2")
        )
        say(f"  with memory free: {best / times['autoshard']:.2f}x the best peer")
        say(f"  sharded: {best_fsdp / times['autoshard, sharded']:.2f}x the best FSDP2")

    def memory(self):
        """What runs eagerly is counted op by op, and compiled code by the allocator."""
        trainers = {
            "FSDP2": (self.peer(fsdp), live_peak),
            "autoshard, sharded": (self.ours(**self.sharded), allocated_peak),
            "autoshard, sharded, eager": (self.ours(backend="eager", **self.sharded), live_peak),
        }
        peaks = {}
        for name, (trainer, measure) in trainers.items():
            trainer()
            peaks[name] = measure(trainer)
            say(f"  {name:40}{peaks[name] / 2**20:9.2f} MiB, {peaks[name] / peaks['FSDP2']:.3f} of FSDP2's")

    def passes(self):
        """All on the same placements, since a planner that lacks a pass may choose others."""
        if self.mesh.size() % 4 == 0:  # two axes, so that there is something to flatten
            self.mesh = init_device_mesh(self.mesh.device_type, (2, self.mesh.size() // 2))
        trainers = {"all passes": self.ours(backend="eager", **self.sharded)}
        plan = trainers["all passes"].model.plan
        links = [link._replace(axes=(axis,)) for link in plan.decisions.links for axis in link.axes]
        links += plan.decisions.links
        choices = {f"without {name}": tuple(p for p in autoshard.PASSES if p != name) for name in autoshard.PASSES}
        for name, chosen in (choices | {"no passes": ()}).items():
            flattened = plan.decisions.flattened if "flatten" in chosen else []
            decisions = replace(plan.decisions, passes=chosen, flattened=flattened, links=links)
            trainers[name] = self.ours(backend="eager", plan=replace(plan, decisions=decisions))
        self.report(trainers)

    def checks(self):
        """The cost of checking the ranks' steps, their replicas, and the Python values that forward read."""
        trainer, spent = self.ours(**self.sharded), Counter()
        engine = trainer.model._engine

        def timed(owner, name, part):
            def run(*args, **kwargs):
                began = time.perf_counter()
                try:
                    return function(*args, **kwargs)
                finally:
                    spent[part] += time.perf_counter() - began

            function = getattr(owner, name)
            setattr(owner, name, run)

        for name in ("flags", "check_flags", "before_call", "before_step"):
            timed(engine.step_check, name, "shards")
        timed(engine.weights, "current_parameters", "shards")
        timed(engine.cache, "candidates", "Python values")
        steps = []
        for _ in range(10 * self.rounds):
            began = now()
            trainer()
            steps.append({"step": now() - began, **spent})
            spent.clear()
        medians = {part: statistics.median(step[part] for step in steps) for part in steps[0]}
        for part, seconds in medians.items():
            say(f"  {part:40}{1e3 * seconds:9.3f} ms  {seconds / medians['step']:.2%}")

    def host(self):
        clock = HostClock()
        trainers = {"unwrapped": self.trainer(lambda model, batch: model), "FSDP2": self.peer(fsdp)}
        for trainer in trainers.values():
            trainer.model.blocks[-1].register_forward_hook(clock.watch, prepend=True)
        for name, options in {"autoshard": {}, "autoshard, dtensor_params": {"dtensor_params": True}}.items():
            trainers[name] = self.ours(backend=clock.backend, **options, **self.sharded)
        times = clock.medians(trainers, self.rounds)
        (computing, _, bare, bare_cpu), (whole, _, lead, lead_cpu) = times.pop("unwrapped"), times.pop("FSDP2")
        step = whole - computing
        columns = "beyond unwrapped", "outside graphs", "before backward", "its CPU time"
        say(f"  {'ms, and share of FSDP2':28}" + "".join(f"{column:>18}" for column in columns))
        say(f"  {'unwrapped':28}{1e3 * bare:46.3f}{1e3 * bare_cpu:18.3f}")
        say(f"  {'FSDP2':28}{1e3 * step:10.3f}{1e3 * lead:36.3f}{1e3 * lead_cpu:18.3f}")
        for name, (whole, outside, before, before_cpu) in times.items():
            pairs = (whole - computing, step), (outside, step), (before, lead), (before_cpu, lead_cpu)
            say(f"  {name:28}" + "".join(f"{1e3 * ours:10.3f}{ours / theirs:8.3f}" for ours, theirs in pairs))

    def phases(self):
        """The host's CPU time in each phase after forward, beside plain tensors of the shards' sizes and FSDP2."""
        trainers = {"unwrapped": self.trainer(lambda model, batch: model), "FSDP2": self.peer(fsdp)}
        trainers["autoshard"] = self.ours(**self.sharded)
        trainers["autoshard, dtensor_params"] = self.ours(dtensor_params=True, **self.sharded)
        shards = [torch.nn.Parameter(p.to_local().clone()) for p in trainers["autoshard"].model.parameters()]
        trainers["plain shards, no model"] = Trainer(_Gradients(shards), None)
        samples = {name: [] for name in trainers}
        for _ in range(3 * self.rounds):
            for name, trainer in trainers.items():
                samples[name] += [phase_times(trainer) for _ in range(2)][1:]
        say(f"  {'CPU ms':28}" + "".join(f"{column:>12}" for column in ("backward", "clipping", "step", "zero_grad")))
        for name, rows in samples.items():
            say(
                f"  {name:28}" + "".join(f"{1e3 * statistics.median(times):12.3f}" for times in zip(*rows, strict=True))
            )


class _Gradients(torch.nn.ParameterList):
    """Only gives its parameters gradients."""

    def forward(self, batch):
        return torch.stack([parameter.sum() for parameter in self]).sum()


def phase_times(trainer):
    loss, parameters = trainer.model(trainer.batch), trainer.optimizer.param_groups[0]["params"]
    clip, times = lambda: torch.nn.utils.clip_grad_norm_(parameters, 1.0), []
    with torch.autograd.set_multithreading_enabled(False):  # or a GPU's backward would run on another thread
        for phase in (loss.backward, clip, trainer.optimizer.step, trainer.optimizer.zero_grad):
            dist.barrier()
            began = time.thread_time()
            phase()
            times.append(time.thread_time() - began)
    return times


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--only", default="speed,memory,passes,checks,host,phases")
    parser.add_argument("--rounds", type=int, default=10)
    arguments = parser.parse_args()
    world = start()
    for workload in arguments.workloads:
        for part in arguments.only.split(","):
            say(f"{workload}: {part}")
            getattr(Bench(workload, world, arguments.rounds), part)()
    dist.destroy_process_group()
