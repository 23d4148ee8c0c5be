"""Numbers the calls of a model's repeated modules, and runs only one of each set of calls that do the same.

AOTAutograd runs forward twice. The first run records nothing: it shows which calls are pure, and which later ones
repeat them. In the second, each call that is repeated is traced between two boundaries, and each repeat is a single op.
"""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from autoshard._torch import inspection, tracing
from autoshard.capture.blocks.boundary import BlockBoundary, Pattern
from autoshard.capture.blocks.inputs import BlockInputs
from autoshard.capture.blocks.instantiate import BlockCopy
from autoshard.capture.blocks.layer_index import IndexStandInError, LayerCacheAccess
from autoshard.capture.blocks.select import BlockSelection
from autoshard.capture.blocks.template import BlockTemplate
from autoshard.capture.guards.reads import StateReads
from autoshard.capture.provenance import OpWatcher
from autoshard.capture.state import Slot
from autoshard.graph.ir import Origin

_MOST_RESTARTS = 4  # of the trace for blocks that need their real index, after which all get theirs
_MOST_TEMPLATES = 8  # that a call is compared with. Those that were repeated most recently are kept


class BlockCalls:
    """Intercepts the calls of repeated modules in a run of forward, and remembers what earlier runs showed."""

    def __init__(self, levels: BlockSelection, slots: Sequence[Slot], watcher: OpWatcher, device: torch.device) -> None:
        self._levels, self._watcher, self._device = levels, watcher, device
        self._plain = {id(holder) for slot in slots for holder, _ in slot.places}
        self._counts = collections.Counter[nn.Module]()
        self._repeats: dict[int, int] = {}  # for each call that repeats another, that one
        self._gradients: dict[int, Pattern] = {}  # which results of a call get one, where that has been seen to differ
        self._in_line = False
        self._survivor = ""  # the error that was still there when all blocks were traced in line
        self._need_index: set[nn.Module] = set()  # the blocks that a stand-in for their index does not satisfy
        self._copied = False  # whether this attempt has left out any call
        self.copies: dict[int, BlockCopy] = {}
        self._boundaries: dict[int, BlockBoundary] = {}  # by which each template and each copy returns

    @contextlib.contextmanager
    def intercepted(self, reads: StateReads) -> Iterator[None]:
        """Around one run of forward."""
        called_again = {module for module, count in self._counts.items() if count > 1}
        self._blocks = {*self._levels.repeated, *(called_again - self._watcher.loops.repeated_modules)}
        self._counts.clear()
        self._reads, self._recording = reads, inspection.is_recording()
        self._templates: dict[Hashable, list[BlockTemplate]] = {}
        self._sites: dict[int, tuple[Origin, int]] = {}  # of the templates, with the checkpoints before them
        self.copies, self._boundaries = {}, {}
        if not self._recording:
            self._repeats = {}
        try:
            with tracing.wrapped_calls([*self._levels.repeated, *self._levels.single], self._call):
                yield
        finally:
            self._templates = {}

    def retry(self, error: Exception) -> bool:
        """After a trace has failed: whether another, which copies or rolls less, may not."""
        loops = self._watcher.loops
        if isinstance(error, IndexStandInError):
            self._need_index.add(error.block)
            return True
        if loops.retry(error):
            return True
        if repr(error) == self._survivor:  # neither copies nor loops cause it
            return False
        if self._copy_less():
            return True
        self._survivor, self._in_line = repr(error), False
        return loops.give_up(error)

    def _copy_less(self) -> bool:
        if not self._copied:
            return False
        self._copied = False
        received = {block: boundary.received for block, boundary in self._boundaries.items()}
        if not self._gradients and any(received[n] != received[copy.template] for n, copy in self.copies.items()):
            self._gradients = received
        else:
            self._in_line = True
        return True

    def _call(self, module: nn.Module, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._counts[module] += 1
        loops = self._watcher.loops
        if module not in self._blocks or not self._watcher.is_outside_blocks():
            loops.note_module(module)
            return call(*args, **kwargs)
        (args, kwargs), call = loops.settled((args, kwargs)), functools.partial(loops.call_settled, call)
        with self._watcher.block(module) as block:
            is_planned = block in self._repeats or block in self._repeats.values()
            if self._in_line or (self._recording and not is_planned) or not self._watcher.is_innermost():
                return call(*args, **kwargs)
            with inspection.unwatched():
                stands_in = module not in self._need_index and len(self._need_index) < _MOST_RESTARTS
                own = LayerCacheAccess(module, [*args, *kwargs.values()], self._reads, stands_in)
                inputs = BlockInputs(module, (args, kwargs, own.state), self._plain)
            if not inputs.is_ordinary or any(holder[key] for holder, key in tracing.GLOBAL_HOOKS):
                return call(*args, **kwargs)
            return self._copy_or_trace(block, call, inputs, own)

    def _copy_or_trace(self, block: int, call: Callable[..., Any], inputs: BlockInputs, own: LayerCacheAccess) -> Any:
        site = self._watcher.origin()
        context = inspection.switches(self._device), inspection.modes(), bool(site.checkpoint)
        templates = self._templates.setdefault((inputs.key, own.key, context, self._gradients.get(block)), [])
        for template in templates:
            if self._recording and self._repeats.get(block) != template.block:
                continue
            if (partners := template.partners(inputs, own)) is not None:
                templates.remove(template)
                templates.insert(0, template)
                return self._copy(block, template, inputs, own, partners, site)
        template = BlockTemplate(block, inputs, own, self._reads, self._watcher, self._device)
        self._sites[block] = site, self._watcher.regions
        marked = self._recording and block in self._repeats.values()
        self._copied = self._copied or marked
        result = template.run(call, marked)
        if marked:
            self._boundaries[block] = template.boundaries[1]
        if not template.flaw and (marked or not self._recording):
            templates.insert(0, template)
            if not self._recording:
                del templates[_MOST_TEMPLATES:]
        return result

    def _copy(
        self,
        block: int,
        template: BlockTemplate,
        inputs: BlockInputs,
        own: LayerCacheAccess,
        partners: dict[int, Any],
        site: Origin,
    ) -> Any:
        self._copied, self._repeats[block] = True, template.block
        result, boundary = template.copy(block, inputs, own, partners)
        if self._recording:
            first, regions = self._sites[template.block]
            pairs = zip(template.inputs.modules, inputs.modules, strict=True)
            names = {self._watcher.name_of(theirs): self._watcher.name_of(ours) for theirs, ours in pairs}
            shift = site.checkpoint - first.checkpoint if site.checkpoint else self._watcher.regions - regions
            modules = {first.module: site.module} | names
            self._boundaries[block] = boundary
            entry, end = template.boundaries
            self.copies[block] = BlockCopy(
                template.block,
                boundary,
                entry,
                end,
                modules,
                {first.source: site.source},
                shift,
                site.spans,
                len(first.spans),
            )
        self._watcher.regions += template.regions
        return result
