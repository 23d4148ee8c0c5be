"""Starting ranks, timing steps and counting live memory, for the benchmarks that run under torchrun."""

import gc
import itertools
import os
import statistics
import time
import weakref

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from autoshard._torch.inductor import compile_boxed


def start():
    """A mesh of all ranks: NCCL where there is a GPU for each, and otherwise gloo with one thread a rank."""
    gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    torch.set_num_threads(1)
    if gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if gpus else "gloo")
    return init_device_mesh("cuda" if gpus else "cpu", (dist.get_world_size(),), mesh_dim_names=("dp",))


def say(*words):
    if dist.get_rank() == 0:
        print(*words, flush=True)


def now():
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


class Trainer:
    def __init__(self, model, batch):
        self.model, self.batch = model, batch
        self.optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)

    def __call__(self):
        self.model(self.batch).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()


def median_times(steps, rounds, warm_up=2):
    """Seconds for each named step function. They take turns, so that all meet the same noise."""
    times = {name: [] for name in steps}
    for step in steps.values():
        for _ in range(warm_up):
            step()
    for _ in range(rounds):
        for name, step in steps.items():
            step()  # brings its own tensors back into the caches
            dist.barrier()
            for _ in range(2):
                began = now()
                step()
                times[name].append(now() - began)
    return {name: statistics.median(values) for name, values in times.items()}


class LiveBytes(TorchDispatchMode):
    """The most bytes of tensor storage alive after any op. It cannot see inside compiled code."""

    def __init__(self, tensors):
        super().__init__()
        self.storages, self.peak = weakref.WeakValueDictionary(), 0
        self.note(tensors)

    def note(self, tensors):
        for tensor in tree_leaves(tensors):
            if isinstance(tensor, torch.Tensor):
                storage = getattr(tensor, "_local_tensor", tensor).untyped_storage()
                self.storages[id(storage)] = storage
        self.peak = max(self.peak, sum(storage.nbytes() for storage in list(self.storages.values())))

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.note([args, result])
        return result


def _lasting(trainer):
    gc.collect()
    state = [list(state.values()) for state in trainer.optimizer.state.values()]
    return LiveBytes([*trainer.model.parameters(), *trainer.model.buffers(), trainer.batch, state])


def live_peak(trainer):
    """The peak of one step of a trainer that runs eagerly and has stepped before, without kernels' own buffers."""
    with _lasting(trainer) as live:
        trainer()
    return live.peak


class FreeingHere(TorchDispatchMode):
    """Holds a collective's operands until gloo's thread has let go of them. The profiler would miss a release there."""

    def __init__(self):
        super().__init__()
        self.operands = {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func is torch.ops._c10d_functional.wait_tensor.default:
            time.sleep(0.01)
            self.operands.pop(args[0].untyped_storage().data_ptr(), None)
        elif func.namespace == "_c10d_functional":
            self.operands[result.untyped_storage().data_ptr()] = args
        return result


def allocated_peak(trainer):
    """The same from the allocator, which sees compiled code and kernels' own buffers too. Gloo's own are left out."""
    before = _lasting(trainer).peak
    if trainer.batch.is_cuda:
        torch.cuda.reset_peak_memory_stats()
        at_rest = torch.cuda.memory_allocated()
        trainer()
        return before + torch.cuda.max_memory_allocated() - at_rest
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profiler, FreeingHere():
        trainer()
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    events = [event for event in events if event.name() == "[memory]"]
    changes = [event.nbytes() for event in events if event.start_thread_id() == events[0].start_thread_id()]
    return before + max(itertools.accumulate(changes))


class HostClock:
    """A step's CPU time, in all and outside autoshard's graphs, and the wall and CPU time to backward's first op."""

    inside, entered = 0.0, None

    def enter(self, grads=None):
        if self.entered is None:  # a pass runs many graphs, and the first counts
            self.entered, self.entered_cpu = time.perf_counter(), time.thread_time()

    def backend(self, graph, inputs):
        compiled = compile_boxed(graph, inputs, visible=0)

        def run(box):
            self.enter()
            began = time.thread_time()
            results = compiled(box)
            self.inside += time.thread_time() - began
            return results

        run._boxed_call = True
        return run

    def watch(self, module, inputs, output):
        """A forward hook for the last block of a model that has no graphs."""
        tree_leaves(output)[0].grad_fn.register_prehook(self.enter)

    def sample(self, trainer):
        dist.barrier()
        self.inside, began = 0.0, time.thread_time()
        loss = trainer.model(trainer.batch)
        with torch.autograd.set_multithreading_enabled(False):  # or a GPU's backward would run on another thread
            self.entered = None
            called_cpu, called = time.thread_time(), time.perf_counter()
            loss.backward()
        whole = time.thread_time() - began
        trainer.optimizer.zero_grad()
        return whole, whole - self.inside, self.entered - called, self.entered_cpu - called_cpu

    def medians(self, trainers, rounds):
        samples = {name: [] for name in trainers}
        for _ in range(rounds):
            for name, trainer in trainers.items():
                samples[name] += [self.sample(trainer) for _ in range(4)][1:]
        return {name: [statistics.median(times) for times in zip(*rows, strict=True)] for name, rows in samples.items()}
