"""What `autoshard run` and the adapters tell each other."""

from typing import Any

OPTIONS: dict[str, Any] = {}  # of auto_parallelize. They override the script's own
has_parallelized = False  # whether an adapter has taken over a model
