"""For the rewrites that replace a part of a graph only if it is exactly what they know."""


class PatternMismatch(Exception):
    """The graph computes something else, and stays as it is."""


def require(condition: object) -> None:
    if not condition:
        raise PatternMismatch
