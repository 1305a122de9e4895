"""A function that runs tile by tile gives the results and gradients of one whole call."""

import pytest
import torch

from support.training import assert_match, relative_error
from vramgov._savings.tiles.run import TileFunction, Tiling, run_in_tiles


class Scores(TileFunction):
    """Its rows are the input's second axis, and the output's first."""

    calls = 0

    def __call__(self, tensors):
        self.calls += 1
        return [(tensors[0] @ tensors[1]).tanh().sum(0)]


def tensors(dtype, rows=7):
    torch.manual_seed(0)
    return [torch.randn(*shape).to(dtype).requires_grad_() for shape in ((2, rows, 4), (4, 3))]


@pytest.mark.parametrize("is_eager", [False, True])
def test_results_and_two_derivatives(is_eager):
    def results(output):
        first = torch.autograd.grad(3 * output.sum(), inputs, retain_graph=True)
        calls = function.calls
        (again,) = torch.autograd.grad(output.sum(), inputs[0], create_graph=True)
        return [output, *first, *torch.autograd.grad(again.square().sum(), inputs)], calls

    inputs, function = tensors(torch.float64), Scores()
    ours, calls = results(
        *run_in_tiles(function, inputs, Tiling([3, 3, 1], [1, None], [0]), is_eager)
    )
    assert_match(ours, results(*function(inputs))[0])
    assert calls == (3 if is_eager else 6)


def test_small_tiles_do_not_round_a_weights_gradient_away():
    def gradient(output, inputs):
        return torch.autograd.grad(output.sum(), inputs[1])

    inputs = tensors(torch.bfloat16, rows=512)
    wide = [tensor.double() for tensor in inputs]
    tiled = run_in_tiles(Scores(), inputs, Tiling([1] * 512, [1, None], [0]))
    assert relative_error(gradient(*tiled, inputs), gradient(*Scores()(wide), wide)) < 0.01
