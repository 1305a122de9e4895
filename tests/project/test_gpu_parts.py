"""How `make gpu-check` divides the tests."""

import itertools
from pathlib import Path

from support.gpu_parts import ALONE_ON_THE_GPU


def test_each_test_that_must_run_alone_exists():
    for name in itertools.chain(*ALONE_ON_THE_GPU.values()):
        file, function = name.split("::")
        assert f"\ndef {function}(" in (Path(__file__).parents[1] / file).read_text(), name
