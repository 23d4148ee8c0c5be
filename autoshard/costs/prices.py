"""The planner's one door to a cost model."""

from __future__ import annotations

import math
import numbers

from autoshard.costs.model import CostModel
from autoshard.costs.work import Collective, Op
from autoshard.errors import AutoshardError


class CostCache:
    """Asks a cost model once for each distinct op and collective, and checks its answers.

    Make a new one for each solve, since it does not see later changes to the model.
    """

    def __init__(self, cost_model: CostModel) -> None:
        if not isinstance(cost_model, CostModel):
            raise AutoshardError(
                f"cost_model must be a CostModel, but is {cost_model!r}. "
                "Use CostModel.preset(name), CostModel.load(path) or an instance of a subclass."
            )
        self.model = cost_model
        self._seconds: dict[Op | Collective, float] = {}

    def op(self, op: Op) -> float:
        """Seconds for `op`, from the model's `op_time`."""
        return self._price("op_time", op)

    def collective(self, collective: Collective) -> float:
        """Seconds for `collective`, from the model's `collective_time`."""
        return self._price("collective_time", collective)

    def _price(self, method: str, work: Op | Collective) -> float:
        known = self._seconds.get(work)
        if known is not None:
            return known
        name = f"{type(self.model).__name__}.{method}"
        try:
            seconds = getattr(self.model, method)(work)
        except Exception as error:
            raise AutoshardError(f"{name} raised {type(error).__name__} for {work!r}: {error}") from error
        if isinstance(seconds, bool) or not isinstance(seconds, numbers.Real) or not 0 <= float(seconds) < math.inf:
            raise AutoshardError(
                f"{name} returned {seconds!r} for {work!r}. It must return a finite number of seconds, 0 or more."
            )
        self._seconds[work] = float(seconds)
        return float(seconds)
