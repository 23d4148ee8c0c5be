import contextlib

import pytest

from ranks import Ranks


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
