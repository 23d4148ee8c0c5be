import collections
import contextlib
import os

import pytest

from tests.ranks import Ranks

os.environ["AUTOSHARD_CACHE_DIR"] = os.devnull  # so that no test depends on another. Those of the cache name a folder


@pytest.fixture(scope="session")
def ranks():
    """Four gloo ranks that all tests share: `ranks.run(fn, mesh_shape, *args)`."""
    with contextlib.closing(Ranks()) as pool:
        yield pool


@pytest.fixture(scope="session")
def launched():
    """Two ranks that make up the whole world, with torchrun's variables set, for the frameworks."""
    with contextlib.closing(Ranks(2, like_torchrun=True)) as pool:
        yield pool


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Under `quick_cases(n)`, all but a test's first n cases are slow."""
    seen = collections.Counter()
    for item in items:
        if marker := item.get_closest_marker("quick_cases"):
            seen[item.path, item.originalname] += 1
            if seen[item.path, item.originalname] > marker.args[0]:
                item.add_marker(pytest.mark.slow)
