import gc

import pytest


@pytest.fixture(autouse=True, scope="module")
def _thawed():
    """Each run freezes what the collector has found alive."""
    yield
    gc.unfreeze()
