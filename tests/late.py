"""A process group that is as late as NCCL may be, so that a missing or misplaced wait changes the result.

A collective reads its input and fills its output only when it is waited for. Until then the output holds NaN.
"""

import contextlib
import itertools
from unittest import mock

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from autoshard.comm.groups import Groups

_numbers = itertools.count()


def _poison(tensor):
    """Integers have no NaN, and get a value that no count or index has."""
    if tensor.is_floating_point():
        return torch.nan
    return True if tensor.dtype is torch.bool else torch.iinfo(tensor.dtype).max - 1


class _Work(c10d.Work):
    """One collective that has started. `finish` carries it out."""

    def __init__(self, group, output, finish):
        super().__init__()
        self.group, self.output, self.finish = group, output, finish
        output.fill_(_poison(output))
        self.poisoned = output.clone()
        group.pending.append(self)

    def wait(self, timeout=None):
        if self in self.group.pending:
            self.group.pending.remove(self)
            if not torch.equal(self.output.view(-1).view(torch.uint8), self.poisoned.view(-1).view(torch.uint8)):
                self.group.faults.append("an output was written to before its wait")
            self.finish().wait()
            self.group.finished += 1
            self.output = self.finish = self.poisoned = None
        return True


class LateGroup(c10d.ProcessGroup):
    """Has the ranks of `real`, a gloo group, which does the work at each wait."""

    def __init__(self, real):
        super().__init__(real.rank(), real.size())
        self.real, self.pending, self.faults, self.finished = real, [], [], 0
        cpu, kind, name = torch.device("cpu"), c10d.ProcessGroup.BackendType.GLOO, f"late_{next(_numbers)}"
        self._set_default_backend(kind)
        self._register_backend(cpu, kind, real._get_backend(cpu))
        self.late_name = name
        c10d._register_process_group(name, self)

    def allreduce(self, tensors, options):
        (tensor,) = tensors
        given, reduction = tensor.clone(), dist.AllreduceOptions()  # input and output are one, so set the input aside
        reduction.reduceOp = options.reduceOp
        return _Work(self, tensor, lambda: self.real.allreduce([tensor.copy_(given)], reduction))

    def allgather_into_tensor_coalesced(self, outputs, inputs, options=None):
        (output,), (given,) = outputs, inputs
        return _Work(self, output, lambda: self.real.allgather([list(output.view(self.size(), *given.shape))], [given]))

    def reduce_scatter_tensor_coalesced(self, outputs, inputs, options):
        (output,), (given,), reduction = outputs, inputs, dist.ReduceScatterOptions()
        reduction.reduceOp = options.reduceOp
        return _Work(self, output, lambda: self.real._reduce_scatter_base(output, given, reduction))

    def alltoall_base(self, output, given, output_sizes, input_sizes, options):
        return _Work(self, output, lambda: self.real.alltoall_base(output, given, output_sizes, input_sizes))

    # Newer torch calls these names, and its base class has them too.
    all_gather_single_coalesced = allgather_into_tensor_coalesced
    reduce_scatter_single_coalesced = reduce_scatter_tensor_coalesced
    all_to_all_single = alltoall_base


def _gather_into_buffer(given, size, name, *, out):
    """Torch gives a Python group no way to serve this op."""
    group = c10d._resolve_process_group(name)
    if isinstance(group, LateGroup):
        c10d._register_work(out, group.allgather_into_tensor_coalesced([out], [given]))
    else:
        group.allgather([list(out.view(size, *given.shape))], [given]).wait()
    return out


@contextlib.contextmanager
def late_collectives():
    """Graphs that are built inside use late groups, which this yields. All their collectives must be waited for."""
    groups = {}

    def name(of_mesh, axes):
        real = of_mesh.along(axes)
        if real not in groups:
            groups[real] = LateGroup(real)
        return groups[real].late_name

    with (
        mock.patch.object(Groups, "name", name),
        torch.library._scoped_library("_c10d_functional", "IMPL") as ops,
    ):
        ops.impl("all_gather_into_tensor_out", _gather_into_buffer, "CPU")
        try:
            yield groups.values()
        finally:
            for group in groups.values():
                group.faults += ["a collective was never waited for"] * len(group.pending)
                for work in list(group.pending):
                    work.finish = mock.Mock()
                    torch.ops._c10d_functional.wait_tensor(work.output)  # so that torch forgets it
    faults = {fault for group in groups.values() for fault in group.faults}
    assert not faults, faults
