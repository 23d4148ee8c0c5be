"""What each command does."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import json
import math
import os
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from rich.console import Console

import autoshard
from autoshard.cli import recipe as recipes
from autoshard.cli.remedies import add_remedies
from autoshard.errors import AutoshardError, MemoryBudgetError
from autoshard.limits import check_ranks
from autoshard.options import check_mesh
from autoshard.report.diff import diff
from autoshard.report.explain import explain, resolve
from autoshard.report.figures import figures
from autoshard.report.plan import Plan


def _print(report: Any) -> None:
    if sys.stdout.isatty():
        Console(soft_wrap=True).print(report)
    else:
        encoding = sys.stdout.encoding or "utf-8"
        print(str(report).encode(encoding, "backslashreplace").decode(encoding))


def _report(plan: Plan, given: argparse.Namespace, **more: Any) -> None:
    if given.html:
        plan.to_html(given.html)
    if given.perfetto:
        plan.to_perfetto(given.perfetto)
    if given.json:
        print(json.dumps(figures(plan) | more, indent=1))
    else:
        _print(plan)


def _plan(given: argparse.Namespace) -> None:
    if given.devices and given.batch_axes is not None:
        raise AutoshardError("--batch-axes refers to one mesh. Pass --mesh with it, in place of --devices.")
    if given.devices and given.pipeline:
        raise AutoshardError("--pipeline refers to one mesh. Pass --mesh with it, or --global-batch to search for one.")
    if given.global_batch and (given.batch or not given.devices):
        raise AutoshardError("--global-batch goes with --devices, and takes the place of --batch.")
    microbatches = given.microbatches or ("auto" if given.global_batch or given.pipeline else None)
    steps: dict[str, Any] = {} if microbatches is None else {"microbatches": microbatches}
    check_ranks(given.devices or math.prod(given.mesh))
    recipe = recipes.from_arguments(given)
    with contextlib.redirect_stdout(sys.stderr):  # what the model's code prints would spoil the JSON
        if given.devices:
            model, args, kwargs = recipe.build()
            ranking = autoshard.search_meshes(
                model, given.devices, args, kwargs, global_batch=given.global_batch, **steps, **recipe.options()
            )
        else:
            axes = None if given.batch_axes is None else given.batch_axes.replace(",", " ").split()
            steps |= {"batch_axes": axes, "pipeline_axis": "pp" if given.pipeline else None}
            plan = _plan_on_mesh(recipe, given.mesh, steps)
    more = {}
    if given.devices:
        if not given.json:
            _print(ranking)
            print()
        more["meshes"] = [
            {"mesh_shape": item.mesh_shape, "step_time": item.plan and item.plan.step_time, "fits": bool(item.plan)}
            | ({"axis_names": item.plan.axis_names, "microbatches": item.plan.microbatches} if item.plan else {})
            for item in ranking.candidates
        ]
        plan = ranking.best
        recipe = recipe._replace(batch=ranking.candidates[0].rows) if steps else recipe
    plan = dataclasses.replace(plan, recipe=recipe._asdict())
    if given.save:
        plan.save(given.save)
        plan = dataclasses.replace(plan, settings=plan.settings | {"plan": f"autoshard.Plan.load({given.save!r})"})
    _report(plan, given, **more)


def _plan_on_mesh(recipe: recipes.Recipe, mesh: list[int], steps: Mapping[str, Any]) -> Plan:
    def make(recipe: recipes.Recipe) -> Plan:
        model, args, kwargs = recipe.build()
        return autoshard.make_plan(model, mesh, args, kwargs, **steps, **recipe.options())

    try:
        return make(recipe)
    except MemoryBudgetError as error:
        add_remedies(error, recipe, make)
        raise


def _explain(given: argparse.Namespace) -> None:
    plan = Plan.load(given.plan)
    parameters, _ = resolve(plan, given.name)
    recipe = recipes.from_plan(plan.recipe, given.model)
    if given.quick or not parameters:
        hint = "--quick leaves them out"
    elif recipe is None and plan.recipe:
        hint = f"to run the code that the plan names, pass --model {plan.recipe.get('source')}"
    else:
        hint = "that needs a plan from `autoshard plan --save`, or plan.explain on one from make_plan"
        plan = plan if recipe is None else _traced(plan, recipe)
    _print(explain(plan, given.name, math.inf, plan.solver, plan.options, hint))


def _traced(saved: Plan, recipe: recipes.Recipe) -> Plan:
    """The saved plan, able to solve again."""
    model, args, kwargs = recipe.build(like=saved)
    mesh = dict(zip(saved.axis_names, saved.mesh_shape, strict=True))
    options: dict[str, Any] = {"batch_axes": saved.batch_axes, "pipeline_axis": saved.pipeline_axis or None}
    options |= recipe.options()
    if saved.decisions.stages:  # with one microbatch and no pipeline, only "auto" gives a plan for forward_backward
        options["microbatches"] = saved.microbatches if saved.microbatches > 1 or saved.stages else "auto"
    fresh = autoshard.make_plan(model, mesh, args, kwargs, **options)
    shapes = [{name: item.shape for name, item in plan.parameters.items()} for plan in (saved, fresh)]
    if shapes[0] != shapes[1] or saved.inputs != fresh.inputs:
        raise AutoshardError(f"{recipe.source} builds other parameters or inputs than the plan has. Plan again.")
    return dataclasses.replace(saved, solver=fresh.solver, options=fresh.options)


def _load_traced(given: argparse.Namespace) -> Plan:
    plan = Plan.load(given.plan)
    recipe = recipes.from_plan(plan.recipe, given.model)
    if recipe is None and plan.recipe:
        raise AutoshardError(f"To run the code that the plan names, pass --model {plan.recipe.get('source')}")
    if recipe is None:
        raise AutoshardError(
            f"{given.plan} does not say how to build its model. Pass a plan from `autoshard plan --save`, or call "
            f"plan.{given.command} on one from make_plan."
        )
    with contextlib.redirect_stdout(sys.stderr):
        return _traced(plan, recipe)


def _price(given: argparse.Namespace) -> None:
    costs = recipes.cost_model(given)
    _report(_load_traced(given).price(costs), given)


def _calibrate(given: argparse.Namespace) -> None:
    if "RANK" not in os.environ or "WORLD_SIZE" not in os.environ:
        raise AutoshardError("calibrate measures live ranks. Run `torchrun --nproc-per-node N -m autoshard calibrate`.")
    ranks = int(os.environ["WORLD_SIZE"])
    local = int(os.environ.get("LOCAL_WORLD_SIZE", ranks))
    shape, names = check_mesh(given.mesh or ((ranks // local, local) if 1 < local < ranks else (ranks,)))
    if math.prod(shape) != ranks:
        raise AutoshardError(f"--mesh has {math.prod(shape)} ranks, and torchrun started {ranks}. Make them agree.")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    mesh = dist.device_mesh.init_device_mesh(device, shape, mesh_dim_names=names)
    try:
        model = autoshard.calibrate(mesh, given.output)
        if dist.get_rank() == 0:
            _print(f"Measured {model.name} on {ranks} ranks. Plan with --hardware {given.output}")
    finally:
        dist.destroy_process_group()


def _doctor(given: argparse.Namespace) -> int:
    from autoshard.doctor.command import choose, run_checks  # slow to import
    from autoshard.doctor.supervisor import RankSupervisor

    return run_checks(choose(given.only), RankSupervisor(given.ranks, given.cpu, given.timeout, given.traceback))


# A command may return its exit status.
COMMANDS: Mapping[str, Callable[[argparse.Namespace], int | None]] = {
    "plan": _plan,
    "show": lambda given: _report(Plan.load(given.plan), given),
    "explain": _explain,
    "price": _price,
    "sweep": lambda given: _print(_load_traced(given).sweep(given.field, given.values)),
    "diff": lambda given: _print(diff(Plan.load(given.first), Plan.load(given.second))),
    "calibrate": _calibrate,
    "doctor": _doctor,
}
