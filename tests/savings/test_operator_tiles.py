"""RNNs and message passing run in tiles inside a module that stays whole."""

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.checkpoint import checkpoint

from support.tiling import assert_trains_in
from support.training import assert_match, cpu_only
from vramgov._savings.tiles.messages import Messages, MessageTiles
from vramgov._savings.tiles.recurrent import RecurrentTiles

pytestmark = cpu_only

LENGTHS = torch.tensor([2, 6, 1, 6, 3, 5, 2])
NODES, EDGES, FEATURES = 12, 60, 16


def in_three_tiles(kind, function, *args):
    asked = []
    result = kind(lambda *sizes: asked.append(sizes) or 3).call(function, *args)
    return result, bool(asked)


def with_gradients(results, sources):
    loss = sum((result * result.detach().sin()).sum() for result in results)
    return [*results, *torch.autograd.grad(loss, sources)]


def rnn_results(rnn, x, state, is_packed):
    x = pack_padded_sequence(x, LENGTHS, rnn.batch_first, False) if is_packed else x
    outputs, last = rnn(x, state)
    return [outputs.data if is_packed else outputs, *(last if type(last) is tuple else [last])]


@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (nn.LSTM, {"num_layers": 2, "bidirectional": True, "batch_first": True}),
        (nn.LSTM, {"proj_size": 3, "bias": False}),
        (nn.LSTM, {"num_layers": 3, "bidirectional": True, "dropout": 1e-300}),
        (nn.GRU, {"num_layers": 2}),
        (nn.RNN, {"nonlinearity": "relu", "batch_first": True}),
    ],
)
def test_an_rnn_gives_what_it_does_whole(kind, options, is_packed):
    rnn = kind(4, 5, **options).double()
    x = torch.randn((7, 6, 4) if rnn.batch_first else (6, 7, 4)).double().requires_grad_()
    rows = rnn.num_layers * (1 + rnn.bidirectional)
    widths = (rnn.proj_size or 5, 5)[: 1 + (kind is nn.LSTM)]
    states = [torch.randn(rows, 7, width).double().requires_grad_() for width in widths]
    arguments = rnn, x, tuple(states) if kind is nn.LSTM else states[0], is_packed
    results, is_tiled = in_three_tiles(RecurrentTiles, rnn_results, *arguments)
    sources = [x, *states, *rnn.parameters()]
    assert is_tiled
    assert_match(with_gradients(results, sources), with_gradients(rnn_results(*arguments), sources))


def test_an_rnns_dropout_is_the_same_in_the_backward_pass():
    rnn = nn.GRU(2, 3, num_layers=2, dropout=0.5).double()

    def outputs(x, seed=0):
        torch.manual_seed(seed)
        return in_three_tiles(RecurrentTiles, rnn, x)[0][0]

    x = torch.randn(3, 6, 2, dtype=torch.float64, requires_grad=True)
    assert not torch.allclose(outputs(x), outputs(x, seed=1))
    assert torch.autograd.gradcheck(outputs, x, fast_mode=True)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.LSTM(8, 16, num_layers=4, batch_first=True)

    def forward(self, x):
        lengths = torch.arange(len(x)) % 3 + x.shape[1] - 2
        states, _ = self.rnn(pack_padded_sequence(x, lengths, True, enforce_sorted=False))
        return pad_packed_sequence(states, batch_first=True)[0][..., :8]


@pytest.mark.parametrize("governed", [False, True])
def test_rnns_inside_blocks_train_in_a_third(governed):
    model = nn.Sequential(Encoder(), Encoder()).double()
    batches = [torch.randn(rows, 6, 8, dtype=torch.float64) for rows in (256, 256, 200)]
    result = assert_trains_in(1 / 3, model, batches, lambda it, x: it(x).square().mean(), governed)
    assert result.tiled == {"0.rnn", "1.rnn"}


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(context, messages):
        return 2 * messages

    @staticmethod
    def backward(context, gradient):
        return 2 * gradient


def scatter(messages, targets):
    places = targets.view(-1, 1).expand_as(messages)
    return messages.new_zeros(NODES, messages.size(-1)).scatter_add_(0, places, messages)


def overwritten(x, weights, sources, targets):
    x, weights = x.clone(), weights.clone()
    messages = x[sources] + weights
    x += 1
    weights *= 2
    return scatter(messages, targets)


def written(x, weights, sources, targets):
    messages = x[sources]
    earlier = messages + weights
    messages.mul_(3)
    return scatter(messages, targets) + scatter(earlier, targets)


STAY_LAZY = {
    "weighted": lambda x, w, s, t: scatter(w * x.index_select(-2, s), t),
    "differences": lambda x, w, s, t: x.index_add(0, t, (x[s] - x[t]).tanh() * w + x[0]),
    "used twice": lambda x, w, s, t: scatter((m := x[s]).relu() * m, t) / scatter(m.exp() + w, s),
    "overwritten": overwritten,
}
MADE_WHOLE = {
    "written": written,
    "mixed": lambda x, w, s, t: scatter(torch.cat([x[s], w], 1).softmax(1), t),
    "returned": lambda x, w, s, t: x[s] * w,
    "function": lambda x, w, s, t: scatter(Doubled.apply(x[s] * w), t),
    "checkpoint": lambda x, w, s, t: checkpoint(
        lambda x: scatter(x[s].sin() * w, t), x + x[s][:NODES], use_reentrant=False
    ),
    "by feature": lambda x, w, s, t: x.scatter_add(
        0, (t[:, None] + torch.arange(FEATURES)) % NODES, x[s] * w
    ),
}


@pytest.mark.parametrize("name", [*STAY_LAZY, *MADE_WHOLE])
def test_message_passing_gives_what_it_does_whole(name, monkeypatch):
    made, real_values = [], Messages.real_values
    monkeypatch.setattr(Messages, "real_values", lambda it: made.append(1) or real_values(it))
    function, edges = (STAY_LAZY | MADE_WHOLE)[name], torch.randint(NODES, (2, EDGES))
    edges[0, :NODES] = torch.arange(NODES)
    sources = [
        torch.rand(*shape).double().requires_grad_() for shape in ((NODES, FEATURES), (EDGES, 1))
    ]
    result, is_lazy = in_three_tiles(MessageTiles, function, *sources, *edges)
    assert is_lazy and type(result) is torch.Tensor and bool(made) == (name in MADE_WHOLE)
    expected = function(*sources, *edges)
    assert_match(with_gradients([result], sources), with_gradients([expected], sources))


def test_message_passing_has_a_second_derivative():
    x, edges = torch.rand(NODES, 8).double().requires_grad_(), torch.randint(NODES, (2, EDGES))

    def sums(x):
        return in_three_tiles(MessageTiles, lambda: scatter(x[edges[0]].sin(), edges[1]))[0]

    assert torch.autograd.gradgradcheck(sums, x, fast_mode=True)
