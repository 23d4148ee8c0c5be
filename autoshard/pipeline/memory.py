"""Says what fills a rank's memory at the peak of a step."""

from __future__ import annotations

from autoshard.lower.local import GRADIENT, WEIGHT
from autoshard.pipeline.trial import Trial


def memory_by_kind(trial: Trial) -> dict[str, int]:
    usage = trial.usage
    kinds = {**trial.fixed, "activations": 0, "gathered weights": 0, "temporaries": 0}
    if usage.optimizer == usage.peak:
        kinds["gradients"] = sum(value.nbytes for value in trial.trained)
        kinds["temporaries"] = trial.optimizer_scratch
    else:
        for value, node, lasting in usage.alive_at_peak():
            stream = node.note.stream if node else ""
            if stream == WEIGHT:
                kinds["gathered weights"] += value.nbytes
            else:
                kinds["temporaries" if not lasting else "gradients" if stream == GRADIENT else "activations"] += (
                    value.nbytes
                )
    kinds["activations"] += usage.peak - sum(kinds.values())  # the outputs that the user holds
    return kinds
