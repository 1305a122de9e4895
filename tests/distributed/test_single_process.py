import pytest
import torch
from torch import nn

from vramgov._distributed.choice import data_parallel_of


def test_one_process_only_calls_what_it_is_given():
    model = nn.Linear(2, 2)
    parallel = data_parallel_of(model)
    assert parallel.module is model and not parallel.is_distributed
    assert parallel.guard(model, trains=True) is model
    assert parallel.run(lambda: 2, True, lambda result: parallel.clip(lambda: result + 1)) == 3
    with parallel.apart():
        assert model(torch.ones(2)).requires_grad
    with pytest.raises(KeyError):
        parallel.fail(KeyError(), trains=True)
