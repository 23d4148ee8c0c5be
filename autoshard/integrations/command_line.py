"""What `autoshard run` and the adapters tell each other."""

from typing import Any

OPTIONS: dict[str, Any] = {}  # of auto_parallelize. They override the script's own
parallelized: list[str] = []  # the classes of the models that the adapters have taken over
