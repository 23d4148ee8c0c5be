"""Train an unchanged PyTorch model on a device mesh, with every tensor's placement chosen by an ILP.

Names are imported on first use, so that the command line can answer without waiting for torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from autoshard.api import auto_parallelize as auto_parallelize
    from autoshard.api import make_plan as make_plan
    from autoshard.checkpoint.pretrained import load_pretrained as load_pretrained
    from autoshard.checkpoint.save_load import async_save as async_save
    from autoshard.checkpoint.save_load import load as load
    from autoshard.checkpoint.save_load import save as save
    from autoshard.costs import CostModel as CostModel
    from autoshard.errors import AutoshardError as AutoshardError
    from autoshard.errors import AutoshardWarning as AutoshardWarning
    from autoshard.errors import MemoryBudgetError as MemoryBudgetError
    from autoshard.options import PASSES as PASSES
    from autoshard.report.plan import Plan as Plan
    from autoshard.rules.custom import Annotation as Annotation
    from autoshard.rules.custom import check_rule as check_rule
    from autoshard.rules.custom import register_rule as register_rule
    from autoshard.tools.calibration import calibrate as calibrate
    from autoshard.tools.meshes import search_meshes as search_meshes
    from autoshard.tools.profiling import profile as profile
    from autoshard.tools.verification import verify as verify

_HOMES = {
    "api": ("auto_parallelize", "make_plan"),
    "costs": ("CostModel",),
    "errors": ("AutoshardError", "AutoshardWarning", "MemoryBudgetError"),
    "options": ("PASSES",),
    "report.plan": ("Plan",),
    "rules.custom": ("Annotation", "check_rule", "register_rule"),
    "checkpoint.save_load": ("async_save", "load", "save"),
    "checkpoint.pretrained": ("load_pretrained",),
    "tools.calibration": ("calibrate",),
    "tools.meshes": ("search_meshes",),
    "tools.profiling": ("profile",),
    "tools.verification": ("verify",),
}
__all__ = sorted(name for names in _HOMES.values() for name in names)


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{home}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
