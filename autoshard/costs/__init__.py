"""What ops and collectives cost on a given machine."""

from autoshard.costs.calibration import measure
from autoshard.costs.hardware import for_device, for_planning
from autoshard.costs.model import CostModel
from autoshard.costs.prices import CostCache
from autoshard.costs.work import Collective, Op

__all__ = ["Collective", "CostCache", "CostModel", "Op", "for_device", "for_planning", "measure"]
