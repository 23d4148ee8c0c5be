"""Gives values to the tensors that are on meta, as shards."""

from __future__ import annotations

import dis
import functools
import inspect
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from autoshard._torch.autograd import version_of
from autoshard._torch.dispatch import address
from autoshard.capture.state import Slot, find_slots, swapped_tensors
from autoshard.comm.mesh import MeshContext
from autoshard.errors import AutoshardError, show_names
from autoshard.params.export import to_shard
from autoshard.params.paging import Pager
from autoshard.params.shard_spec import ShardSpec

InitFn = Callable[[nn.Module], object]


def materialize(
    model: nn.Module,
    specs: Mapping[Slot, ShardSpec],
    blank: Collection[Slot],
    comm: MeshContext,
    init_fn: InitFn | None,
) -> dict[Slot, Tensor]:
    """This rank's shard of each blank slot. `specs` has all slots. The model is left as it is, also if this fails."""
    # These need no values: the empty ones, and attributes such as weight_norm's, which each forward derives anew.
    idle = [s for s in blank if not s.tensor.numel() or (not s.registered and s.tensor.grad_fn is not None)]
    wanted = set(blank).difference(idle)
    ours = {id(slot.tensor) for slot in specs}
    others = [slot for slot in find_slots(model) if id(slot.tensor) not in ours]
    with torch.device("cpu"), torch.no_grad():
        shards = {s: to_shard(torch.zeros(s.shape, dtype=s.tensor.dtype), specs[s]) for s in idle}
        run = _Initialisation(model, specs, comm)
        lent = [*run.stand_ins.values(), *(_stand_in(slot, slot.tensor.to("meta")) for slot in others)]
        with swapped_tensors(model, [*specs, *others], lent):
            for module in model.modules():
                # FSDP's param_init_fn starts with to_empty. Here the tensors have their memory already.
                vars(module)["to_empty"] = functools.partial(lambda module, **_: module, module)
            if init_fn is None:
                run.as_constructed(wanted)
            else:
                run.given_initializer(init_fn, wanted)
                stored = run.pager.shards
                run.own_initializers({slot for slot in wanted if slot.kind == "buffer" and slot not in stored})
    if names := comm.from_first([slot.name for slot in specs if slot in wanted and slot not in run.pager.complete]):
        source = "param_init_fn" if init_fn else "the model's own initialisation"
        raise AutoshardError(
            f"{show_names(names)}: on meta, and {source} leaves some or all of the elements without a value. Set "
            "them in param_init_fn or in the module's reset_parameters, or build them on a real device, where they "
            "keep their values."
        )
    return shards | run.pager.shards


def _stand_in(slot: Slot, tensor: Tensor) -> Tensor:
    return nn.Parameter(tensor, slot.tensor.requires_grad) if slot.kind == "parameter" else tensor.detach()


class _Initialisation:
    """Runs the initialisers over a model on meta, on whole tensors that stand in for its own."""

    def __init__(self, model: nn.Module, specs: Mapping[Slot, ShardSpec], comm: MeshContext) -> None:
        self._model, self._comm = model, comm
        self._names = {module: name for name, module in model.named_modules()}
        holders = {id(h): module for module in self._names for h in (module._parameters, module._buffers, vars(module))}
        self._own: dict[nn.Module, list[Slot]] = {module: [] for module in self._names}
        for slot in specs:
            for module in {holders[id(holder)] for holder, _ in slot.places}:
                self._own[module].append(slot)
        self._holders = holders
        self._writes = {slot: version_of(slot.tensor) for slot in specs if slot.kind == "parameter"}  # so far, on meta
        room = max(sum(slot.tensor.nbytes for slot in own) for own in self._own.values())
        self.pager = comm.run_or_raise_on_all(lambda: Pager(specs, comm, room))
        self.stand_ins = {slot: _stand_in(slot, self.pager.wholes[slot]) for slot in specs}

    def given_initializer(self, init_fn: InitFn, wanted: set[Slot]) -> None:
        """As FSDP does: from the top down, on each module that has tensors of its own."""
        modules = [module for module, own in self._own.items() if not wanted.isdisjoint(own)]
        self._run_all([(module, functools.partial(init_fn, module)) for module in modules], wanted)

    def as_constructed(self, wanted: set[Slot]) -> None:
        """Each module's own initialiser, and then any method with which the model initialises itself as a whole."""

        def needs_values(module: nn.Module) -> bool:
            return not wanted.isdisjoint(self._within(module))

        methods = self._comm.run_or_raise_on_all(lambda: list(_whole_initializers(self._model, needs_values)))
        with torch.random.fork_rng([], enabled=bool(methods)):  # which then draw what they would after to_empty
            if methods:
                torch.default_generator.manual_seed(zlib.crc32(torch.get_rng_state().numpy().tobytes()))
            self.own_initializers(wanted)
        self._run_all(methods, wanted)
        theirs = {slot for m, owner in with_owners(self._model) if _is_hugging_faces(owner) for slot in self._own[m]}
        ours = [slot for slot in self._writes if slot in wanted and slot not in theirs]
        missed = [slot.name for slot in ours if self._writes[slot] > self._repeated_writes(slot) > 0]
        covered = {inner for module, _ in methods for inner in module.modules()}
        for module in self._names.keys() - covered:
            if needs_values(module):
                missed += [f"{self._names[module]}.{name}".lstrip(".") for name in _unseen_writes(module)]
        if missed := self._comm.from_first(sorted(missed)):
            raise AutoshardError(
                f"{show_names(missed)}: on meta, and initialised by a constructor in a way that cannot be repeated. "
                "Move that code into an init_weights() method of the model, or pass param_init_fn."
            )

    def _repeated_writes(self, slot: Slot) -> int:
        """How many of the constructors' writes to it the initialisers account for."""
        count, holder = version_of(self.stand_ins[slot]), self._holders[id(slot.places[0][0])]
        kinds = [kind for kind in type(holder).__mro__ if hasattr(vars(kind).get("__init__"), "__code__")]
        resets = sum("reset_parameters" in vars(kind)["__init__"].__code__.co_names for kind in kinds)
        return count * max(resets, 1) + (len(slot.places) - 1) * (count - 1)  # `_init_weights` meets each holder

    def own_initializers(self, wanted: set[Slot]) -> None:
        jobs = [
            (module, functools.partial(self._initialize, module, owner))
            for module, owner in with_owners(self._model)
            if not wanted.isdisjoint(self._within(module))
        ]
        self._run_all(jobs, wanted)

    def _within(self, module: nn.Module) -> list[Slot]:
        return [slot for inner in module.modules() for slot in self._own[inner]]

    def _initialize(self, module: nn.Module, owner: object) -> None:
        """A tied tensor keeps what its first holder gave it, as an embedding does when the head is tied to it."""
        for slot in self._own[module]:
            if slot in self.pager.touched and self._holders[id(slot.places[0][0])] is not module:
                slot.assign(_stand_in(slot, torch.empty(slot.shape, dtype=slot.tensor.dtype, device="meta")))
        initialize(module, owner)

    def _run_all(self, jobs: Sequence[tuple[nn.Module, Callable[[], object]]], wanted: set[Slot]) -> None:
        self.pager.writable = wanted
        for module, job in jobs:
            self._comm.run_or_raise_on_all(functools.partial(self._run, module, job))
        self.pager.flush()

    def _run(self, module: nn.Module, job: Callable[[], object]) -> None:
        try:
            with self.pager.watching():
                job()
                self._take_back(module)
        except Exception as error:
            raise AutoshardError(
                f"Initialising {self._names[module] or 'the model'} ({type(module).__name__}) failed, with "
                f"{type(error).__name__}: {error}"
            ) from error

    def _take_back(self, module: nn.Module) -> None:
        """An initialiser may put a new tensor in a stand-in's place, or give it new `.data`. Its values are kept."""
        for slot in self._within(module):
            whole, stand_in = self.pager.wholes[slot], self.stand_ins[slot]
            for holder, key in slot.places:
                new = holder.get(key)
                if not isinstance(new, Tensor) or new.is_meta or (new is stand_in and address(new) == address(whole)):
                    continue
                if new.shape != whole.shape:
                    raise ValueError(f"{slot.name} changed its shape from {list(slot.shape)} to {list(new.shape)}")
                if new.dtype == whole.dtype == torch.bool:  # as bytes, or those without a value would turn into True
                    whole.view(torch.uint8).copy_(new.view(torch.uint8))
                else:
                    whole.copy_(new)
            if address(stand_in) != address(whole):
                stand_in.data = whole
            slot.assign(stand_in)


def _is_hugging_faces(module: object) -> bool:
    return any(kind.__name__ == "PreTrainedModel" for kind in type(module).__mro__)


def _required_arguments(module: nn.Module, method: str) -> int | None:
    """None if its class has no such method."""
    if not callable(getattr(type(module), method, None)):
        return None
    formals = inspect.signature(getattr(module, method)).parameters.values()
    return sum(
        item.default is item.empty and item.kind not in (item.VAR_POSITIONAL, item.VAR_KEYWORD) for item in formals
    )


def _whole_initializers(
    module: nn.Module, needs_values: Callable[[nn.Module], bool]
) -> Iterator[tuple[nn.Module, Callable[[], object]]]:
    """Those of the outermost modules that have one, which are taken to call those of the modules inside."""
    if not needs_values(module):
        return
    if _is_hugging_faces(module):
        method: Any = module.init_weights
        if not method.__module__.startswith("transformers."):
            yield module, method
        return
    for name in ("init_weights", "initialize_weights", "_init_weights"):
        if _required_arguments(module, name) == 0:
            yield module, getattr(module, name)
            return
    if _required_arguments(module, "init_weights"):
        raise AutoshardError(
            f"The model is on meta, and {type(module).__name__}.init_weights needs arguments. Give the model an "
            "init_weights() that passes them, or pass param_init_fn."
        )
    for child in module.children():
        yield from _whole_initializers(child, needs_values)


def _unseen_writes(module: nn.Module) -> Iterator[str]:
    """The parameters that its constructor sets in ways that bump no version: through `.data`, or in a child."""
    code = getattr(type(module).__init__, "__code__", None)
    if code is None or _is_hugging_faces(module) or type(module).__module__.startswith(("torch.", "transformers.")):
        return
    own, path = dict(module.named_parameters(remove_duplicate=False)), list[str]()
    is_made = False  # whether the value that is about to be stored is a call's result, and not another parameter
    for instruction in dis.get_instructions(code):
        is_store, name = instruction.opname == "STORE_ATTR", instruction.argval
        if not is_store and instruction.opname not in ("LOAD_ATTR", "LOAD_METHOD"):
            path, is_made = [], is_made if instruction.opname.startswith("LOAD") else "CALL" in instruction.opname
            continue
        if path[-1:] == ["data"] and name.endswith("_"):
            written = path[:-1]
        elif is_store and name == "data":
            written = path
        else:
            written = [*path, name] if is_store and path and is_made else []
        if ".".join(written) in own:
            yield ".".join(written)
        path, is_made = ([], False) if is_store else ([*path, name], is_made)


def with_owners(model: nn.Module) -> Iterator[tuple[nn.Module, Any]]:
    """Each module after its children, as constructors finish, with the nearest one that has `_init_weights(m)`."""
    seen: set[nn.Module] = set()

    def visit(module: nn.Module, owner: Any) -> Iterator[tuple[nn.Module, Any]]:
        seen.add(module)
        if _is_hugging_faces(module) or _required_arguments(module, "_init_weights") == 1:
            owner = module
        for child in module.children():
            if child not in seen:
                yield from visit(child, owner)
        yield module, owner

    return visit(model, None)


def initialize(module: Any, owner: Any) -> None:
    """What building the module on a real device does, as far as the module can repeat it."""
    for name in ("reset_parameters", "_reset_parameters"):
        if hasattr(type(module), name):
            getattr(module, name)()
            break
    if owner is not None:
        # Its public caller skips modules that are flagged as initialised, which those built on meta may be.
        owner._init_weights(module)
    if hasattr(type(module), "reset_lora_parameters"):
        for adapter in module.r:
            module.reset_lora_parameters(adapter, True)
