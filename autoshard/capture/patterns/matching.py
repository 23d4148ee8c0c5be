"""For the rewrites that replace a part of a graph only if it is exactly what they know."""


class PatternMismatch(Exception):
    """Signals that a part of the graph is not the pattern that a rewrite knows, and so stays as it is."""


def require(condition: object) -> None:
    if not condition:
        raise PatternMismatch
