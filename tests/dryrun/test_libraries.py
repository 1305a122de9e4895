"""cuDNN's RNNs, CTC and grid sampling, and cuFFT, on the dry-run GPU."""

import copy
import itertools

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import rnn

from support.gpu import needs_cuda_torch
from support.processes import (
    on_card,
)

pytestmark = [
    needs_cuda_torch,
    on_card(count=2),
    pytest.mark.filterwarnings("error:RNN module weights are not part"),
]

RNNS = {
    "relu": lambda: nn.RNN(6, 8, nonlinearity="relu"),
    "tanh": lambda: nn.RNN(6, 8, 2, bias=False, batch_first=True),
    "gru": lambda: nn.GRU(6, 8, 3, dropout=0.2, bidirectional=True),
    "lstm": lambda: nn.LSTM(6, 8, 2, dropout=0.5),
    "projected": lambda: nn.LSTM(6, 8, 2, proj_size=3, bidirectional=True),
    "projected without biases": lambda: nn.LSTM(6, 8, 2, proj_size=3, bias=False),
}


def taken_bytes(work):
    """What it keeps, and the most that it takes."""
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    result = work()
    taken = torch.cuda.memory_allocated() - before, torch.cuda.max_memory_allocated() - before
    del result
    return taken


def nodes(tensor):
    found, waiting = set(), [tensor.grad_fn]
    while waiting:
        if node := waiting.pop():
            found.add(node.name())
            waiting += [earlier for earlier, _ in node.next_functions]
    return " ".join(found)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16], ids=str)
@pytest.mark.parametrize("name", RNNS)
def test_an_rnn_has_its_weights_in_one_buffer_and_trains(name, dtype):
    on_host = RNNS[name]().to(dtype)
    model = copy.deepcopy(on_host).cuda()
    weights = sorted(model.parameters(), key=torch.Tensor.data_ptr)
    assert len({weight.untyped_storage().data_ptr() for weight in weights}) == 1
    for first, second in itertools.pairwise(weights):
        assert first.data_ptr() + first.nbytes == second.data_ptr()
    if model.bias:
        assert weights[0].untyped_storage().nbytes() == sum(weight.nbytes for weight in weights)
    torch.testing.assert_close(model.state_dict(), on_host.state_dict(), check_device=False)

    inputs = torch.randn(5, 4, 6, dtype=dtype)
    output = model(inputs.cuda())[0]
    assert output.shape == on_host(inputs)[0].shape and "CudnnRnn" in nodes(output)
    packed = model(rnn.pack_padded_sequence(inputs.cuda(), [2, 4, 1, 3], enforce_sorted=False))[0]
    assert packed.data.shape == (10, output.shape[-1])
    (output.sum() + rnn.pad_packed_sequence(packed)[0].sum()).backward()
    assert all(weight.grad.shape == weight.shape for weight in weights)


@pytest.mark.parametrize(("kind", "vectors"), [(nn.RNN, 1), (nn.GRU, 5), (nn.LSTM, 6)])
def test_an_rnn_keeps_a_reserve_for_each_token_only_in_training(kind, vectors):
    model = kind(16, 32, num_layers=2).cuda()
    inputs = torch.ones(32, 8, 16, device="cuda")
    packed = rnn.pack_padded_sequence(inputs, [32] * 4 + [16] * 4)
    states_bytes = (2 if kind is nn.LSTM else 1) * 2 * 8 * 32 * 4
    for batch, tokens in ((inputs, 256), (packed, 192)):
        output_bytes = tokens * 32 * 4
        kept_bytes, _ = taken_bytes(lambda: model.train()(batch))  # noqa: B023
        assert kept_bytes == output_bytes * (1 + 2 * vectors) + 2 * states_bytes
        with torch.no_grad():
            kept_bytes, _ = taken_bytes(lambda: model.eval()(batch))  # noqa: B023
        assert kept_bytes == output_bytes + states_bytes


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_ctc_runs_in_cudnn_with_a_workspace(device):
    scores = torch.randn(64, 4, 20, device="cuda", requires_grad=True).log_softmax(2)
    labels = torch.ones(40, dtype=torch.int32, device=device)
    lengths = [[64] * 4, [10] * 4]
    if device == "cuda":  # which takes other calls
        lengths = [torch.tensor(counts, dtype=torch.int32).cuda() for counts in lengths]
    kept_bytes, most_bytes = taken_bytes(lambda: F.ctc_loss(scores, labels, *lengths))
    assert most_bytes - kept_bytes >= 64 * 4 * 2 * 21 * 4
    loss = F.ctc_loss(scores, labels, *lengths)
    assert "CudnnCtcLoss" in nodes(loss)
    loss.backward()


def test_a_spatial_transformer_trains():
    images = torch.randn(2, 3, 8, 8, device="cuda", requires_grad=True)
    theta = torch.randn(2, 2, 3, device="cuda", requires_grad=True)
    grid = torch.cudnn_affine_grid_generator(theta, 2, 3, 5, 7)
    grid = grid + F.affine_grid(theta, [2, 3, 5, 7], align_corners=True)
    sampled = F.grid_sample(images, grid, align_corners=True)
    assert sampled.shape == (2, 3, 5, 7) and "CudnnGridSampler" in nodes(sampled)
    sampled.sum().backward()
    assert images.grad.shape == images.shape and theta.grad.shape == theta.shape


@pytest.mark.parametrize(
    "transform",
    [
        torch.fft.fft,
        torch.fft.ifftn,
        lambda signal: torch.fft.irfft2(torch.fft.rfft2(signal)),
        lambda signal: signal.stft(16, window=signal.new_ones(16), return_complex=True),
    ],
)
def test_a_fourier_transform_trains(transform):
    signal = torch.randn(3, 100, device="cuda", requires_grad=True)
    spectrum, expected = transform(signal), transform(torch.randn(3, 100))
    assert (spectrum.shape, spectrum.dtype) == (expected.shape, expected.dtype)
    spectrum.abs().sum().backward()
    assert signal.grad.shape == signal.shape


@pytest.mark.parametrize(("length", "copies"), [(420, 1), (131, 8)])
def test_a_fourier_transform_takes_a_work_area(length, copies):
    signal = torch.ones(64, length, dtype=torch.complex64, device="cuda")
    assert taken_bytes(lambda: torch.fft.fft(signal)) == (
        signal.nbytes,
        (1 + copies) * signal.nbytes,
    )
