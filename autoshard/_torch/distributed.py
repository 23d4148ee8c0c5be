"""Process groups that only their members need to create, and the functional collectives."""

from __future__ import annotations

import contextlib
import datetime
import functools
import hashlib
import re
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives  # registers the ops' fake kernels
from torch._C import _distributed_c10d as c10d

T = TypeVar("T")
functional: Any = torch.ops._c10d_functional

# Members must agree on whether a group exists yet, so groups live as long as the world and not as long as a model.
_made: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()


def users_timeout(group: Any, device: torch.device) -> datetime.timedelta:
    """The group's timeout. A mesh gives its groups torch's default, and then that of `init_process_group` counts."""
    for candidate in filter(None, (group, dist.group.WORLD)):
        served = device if serves(candidate, device) else candidate._device_types[0]
        options = getattr(candidate._get_backend(served), "options", None)
        default = dist.distributed_c10d._get_default_timeout(dist.Backend(backend_of(candidate, served)))
        if (timeout := getattr(options, "_timeout", default)) != default:
            break
    return timeout


def serves(group: Any, device: torch.device) -> bool:
    """An NCCL world has no backend for the CPU, though a gloo group in it has."""
    return any(served.type == device.type for served in group._device_types)


def backend_of(group: Any, device: torch.device) -> str:
    return str(group._get_backend(device).name()).lower()


def all_gather_and_forget(part: torch.Tensor, group_name: Any) -> None:
    """Take part in an all-gather whose result this rank does not need."""
    group = c10d._resolve_process_group(group_name)
    group._allgather_base(part.new_empty(group.size() * part.numel()), part)


def name_for(purpose: str, ranks: Sequence[Any]) -> str:
    """The same in every run, so that compiled code which names a group can be reused."""
    return f"autoshard_{purpose}_{hashlib.sha1(repr(list(ranks)).encode()).hexdigest()[:12]}"


def store_for(name: str) -> dist.Store:
    """A corner of the world's key-value store."""
    return dist.PrefixStore(name, dist.distributed_c10d._get_default_store())


def once_per_world(name: str, make: Callable[[], T]) -> T:
    made = _made.setdefault(dist.group.WORLD, {})
    if name not in made:
        made[name] = make()
    return made[name]


def private_group(ranks: Sequence[int], backend: str, purpose: str, timeout: datetime.timedelta) -> Any:
    """A group in exactly this order. `new_group` would need every rank of the world, or sort them."""
    name = name_for(f"{purpose}_{backend}", ranks)
    return once_per_world(name, lambda: _new_group(name, ranks, backend, timeout))


def _new_group(name: str, ranks: Sequence[int], backend: str, timeout: datetime.timedelta) -> Any:
    store = store_for(name)
    rank, size = list(ranks).index(dist.get_rank()), len(ranks)
    implementation: Any
    if backend == "nccl":
        options: Any = c10d.ProcessGroupNCCL.Options()
        options._timeout, options.global_ranks_in_group, options.group_name = timeout, list(ranks), name
        kind, devices = c10d.ProcessGroup.BackendType.NCCL, ["cuda"]
        implementation = c10d.ProcessGroupNCCL(store, rank, size, options)
    elif backend == "fake":
        kind, devices = c10d.ProcessGroup.BackendType.CUSTOM, ["cpu", "cuda"]
        implementation = c10d.FakeProcessGroup._create_internal(rank, size)
    else:
        kind, devices = c10d.ProcessGroup.BackendType.GLOO, ["cpu", "cuda"]
        implementation = c10d.ProcessGroupGloo(store, rank, size, timeout)
    group = c10d.ProcessGroup(store, rank, size)
    group._set_default_backend(kind)
    for device in devices:
        group._register_backend(torch.device(device), kind, implementation)
    group._set_group_name(name)  # type: ignore[arg-type]
    c10d._register_process_group(name, group)  # type: ignore[arg-type]
    _shut_down_with_the_world(group, ranks)
    return group


class _RankTable(dict[int, int]):
    """A group's own rank for each global rank. Unlike a plain dict, it can have a finalizer."""


def _shut_down_with_the_world(group: Any, ranks: Sequence[int]) -> None:
    """Arrange for `destroy_process_group()` to shut the group down, without listing it among torch's groups.

    Torch before 2.14 derives the names of some new groups from the length of that list. Only a private group's members
    know of it, so listing it would make the ranks disagree on a later group's name, and hang. The group is entered only
    in the table that translates ranks. Torch empties that table when it destroys the world, which runs the finalizer.
    """
    groups: list[Any] = once_per_world("private groups", list)
    groups.append(group)
    table = _RankTable({member: place for place, member in enumerate(ranks)})
    dist.distributed_c10d._world.pg_group_ranks[group] = table
    weakref.finalize(table, _shut_down, groups).atexit = False  # at exit, the other ranks may be gone


def _shut_down(groups: list[Any]) -> None:
    """Shutting down can wait for the group's other members, so all ranks go in the order of the names."""
    groups.sort(key=lambda group: group.group_name)
    while groups:
        groups.pop().shutdown()


_COLLECTIVES = re.compile(r"_?(all_?(reduce|gather|to_?all)|reduce|broadcast|gather|scatter|barrier|monitored_barrier)")
_listeners: list[Callable[[], None]] = []


@contextlib.contextmanager
def before_collectives(listener: Callable[[], None]) -> Iterator[None]:
    """Inside, each collective of the user's code calls the listener first. Ours, under `local_shards`, do not."""
    _announcing_kernels()
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


@functools.cache
def _announcing_kernels() -> torch.library.Library:
    """Kernels for c10d's ops. A dispatch mode would slow every other op too, and not last through a backward pass."""

    def announce(op: Any, keys: torch._C.DispatchKeySet, *args: Any, **kwargs: Any) -> Any:
        for listener in list(_listeners) if torch._C._is_torch_function_enabled() else ():
            listener()
        return op.redispatch(keys.remove(torch._C.DispatchKey.BackendSelect), *args, **kwargs)

    library = torch.library.Library("c10d", "IMPL")
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("c10d::") and _COLLECTIVES.match(name := name.removeprefix("c10d::")):
            kernel = functools.partial(announce, getattr(torch.ops.c10d, name).default)
            library.impl(name, kernel, "BackendSelect", with_keyset=True)
    return library
