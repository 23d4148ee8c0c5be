"""One module that is compiled by itself, among eager code. It gets whole weights, and needs no rank with other rows."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import Replicate
from torch.utils.checkpoint import checkpoint

from autoshard._torch.stand_ins import fetch_all
from autoshard.capture.state import find_slots
from autoshard.graph.layout import Layout
from autoshard.graph.sizes import assuming
from autoshard.options import Options
from autoshard.planner.option_checker import OptionChecker
from autoshard.runtime.cache import ProgramCache
from autoshard.runtime.compiled import Toolchain
from autoshard.runtime.engine import Engine
from autoshard.runtime.flow import FLOW
from autoshard.runtime.program import Program
from autoshard.runtime.signature import Request
from autoshard.runtime.step import Step
from autoshard.runtime.team import Team
from autoshard.runtime.weights import Weights

_NO_LIMIT = 2**60  # what the part keeps is weighed by its caller


class _Borrowed(Weights):
    """The lazy weights that are in a module's places during a call. They are whole, and stay as they are."""

    def _check_sharing(self) -> list[tuple[Tensor, str]]:
        return []

    @property
    def is_taken_over(self) -> bool:
        return True

    def shard(self, layouts: Mapping[str, Layout]) -> None:
        self.layouts = layouts


class PartCompiler:
    """Makes the engines of one model's parts. Those that trace to the same graph share their plans and their code."""

    def __init__(self, team: Team, options: Options, tools: Toolchain, check_inputs: bool) -> None:
        """`team` has the ranks that get the same inputs as this one."""
        self.team, self._options, self._check_inputs = team, options, check_inputs
        self._tools = dataclasses.replace(tools, team=team, fetch=fetch_all)
        self._caches: list[ProgramCache] = []

    def engine_for(self, module: nn.Module) -> Engine:
        team, outer, slots = self.team, self._options, find_slots(module)
        given = {
            "join_batches": False,
            "batch_axes": (),
            "constraints": {"*": (Replicate(),) * len(team.shape)},
            "memory_budget": _NO_LIMIT,
            "optimizer": "sgd",
            "cost_model": outer.cost_model,
            "passes": (*outer.passes, *outer.user_passes),
            "time_limit": outer.time_limit,
            "fold": outer.fold,
        }

        check = OptionChecker(given, team.shape, team.axis_names, slots, "eager", gloo=outer.gloo, is_part=True)
        return Engine(_Borrowed(module, slots, team), check, self._tools, None, self._check_inputs, 0, self._caches)


def saved_bytes(program: Program) -> int:
    """What its latest call keeps for backward."""
    with assuming(program.sizes):
        assert isinstance(program.step, Step)
        return program.step.saved_bytes() if program.step.differentiated else 0


def can_recompute(program: Program) -> bool:
    """Whether running it again changes nothing."""
    return not program.has_effects and not program.step.updated


def run(engine: Engine, program: Program, request: Request, recompute: bool) -> Any:
    """For the program that the engine has just chosen."""
    finish = functools.partial(_as_in_eager_mode, program.memory_orders)
    if not recompute:
        return engine.run(program, request, finish)
    chosen = program.sizes, program.step

    def again(on_device: Tensor) -> Any:
        program.sizes, program.step = chosen
        with FLOW.aside():
            return engine.run(program, request, finish)

    return checkpoint(again, torch.empty(0, device=engine.team.device), use_reentrant=False)


def _as_in_eager_mode(orders: Sequence[tuple[int, ...]], outputs: Sequence[Tensor]) -> list[Tensor]:
    """The code around the module may take views that count on how an output lies in memory."""
    tensors = []
    for order, tensor in zip(orders, outputs, strict=True):
        if not order:
            tensor = tensor.contiguous()
        elif not tensor.permute(order).is_contiguous():
            tensor = tensor.permute(order).contiguous().permute([order.index(dim) for dim in range(len(order))])
        tensors.append(tensor)
    return tensors
