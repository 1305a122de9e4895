import contextlib
import os

import pytest

from distributed.pool import RankPool


@pytest.fixture(scope="package")
def rank_pool():
    with contextlib.closing(RankPool(os.environ)) as pool:
        yield pool
