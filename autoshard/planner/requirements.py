"""What the user requires of how parameters are stored: `constraints`, `dtensor_params` and `param_fraction`."""

from __future__ import annotations

from collections.abc import Sequence

from autoshard.errors import AutoshardError
from autoshard.graph.placements import is_plain
from autoshard.solve.formulation import Formulation
from autoshard.solve.restrictions import user_masks


class StorageRequirements:
    """Storage requirements are the user's limits on the layouts of parameters, and on the bytes that a rank stores.

    Requirements that conflict are refused at once.
    """

    def __init__(self, formulation: Formulation, most_stored: float) -> None:
        self._options, self._most_stored = formulation.options, most_stored
        self._sizes = {stored: formulation.stored_bytes(stored) for stored in formulation.parameters}
        self.masks = user_masks(formulation.space)
        for stored in self._sizes:
            if not self.masks[stored.use.variable].any():
                raise AutoshardError(
                    f"dtensor_params=True conflicts with the placement required of {stored.items[0].name}, which "
                    "Shard and Replicate cannot express. Change the constraints or the plan, or drop dtensor_params."
                )
        self.least_stored = sum(size[self.masks[stored.use.variable]].min() for stored, size in self._sizes.items())
        if self.least_stored > most_stored:
            raise self._too_much_stored()

    def _too_much_stored(self) -> AutoshardError:
        options = self._options
        whole = sum(item.value.numel * item.dtype.itemsize for stored in self._sizes for item in stored.items)
        whole *= options.pipeline_ranks
        if sum(size.min() for size in self._sizes.values()) > self._most_stored:
            problem, remedy = f"cannot be met on the mesh {options.whole_mesh}", "use more ranks"
        else:
            problem, remedy = (
                f"conflicts with {'constraints' if options.constraints else 'dtensor_params'}",
                "shard more",
            )
        return AutoshardError(
            f"param_fraction={options.param_fraction:g} {problem}: a rank must store at least "
            f"{self.least_stored / whole + 5e-5:.4f} of the parameters. Raise it, or {remedy}."
        )

    def stored(self, choices: Sequence[int]) -> int:
        """The bytes of parameters that a solution of the ILP puts on a rank, or on one of each stage."""
        return int(sum(size[choices[stored.use.variable]] for stored, size in self._sizes.items()))

    def unmet(self, choices: Sequence[int]) -> tuple[str, ...]:
        """The options that a solution of the ILP goes against."""
        options, unmet = self._options, {}
        if self.stored(choices) > self._most_stored:
            unmet["param_fraction"] = True
        for stored in self._sizes:
            first, layout = stored.items[0], stored.storage.at(choices)
            if options.constraints.get(first.name, layout) != layout:
                unmet["constraints"] = True
            if options.dtensor_params and not is_plain(first.value.shape, layout, options.mesh):
                unmet["dtensor_params"] = True
        return tuple(unmet)
