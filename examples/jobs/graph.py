"""A graph attention network on one whole graph of ogbn-arxiv's size."""

import itertools

import torch
from torch import Tensor, nn

import vramgov

from .run import Run

HEADS, CLASSES = 4, 40


class GraphAttention(nn.Module):
    """It gathers and scatters as PyTorch Geometric's GATConv does."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.linear = nn.Linear(inputs, outputs, bias=False)
        self.attention = nn.Parameter(torch.randn(2, HEADS, outputs // HEADS) / outputs**0.5)

    def forward(self, x: Tensor, edges: Tensor) -> Tensor:
        sources, targets = edges
        x = self.linear(x).unflatten(1, (HEADS, -1))
        sent, received = ((x * weights).sum(-1) for weights in self.attention)
        scores = sent.index_select(0, sources) + received.index_select(0, targets)
        scores = nn.functional.leaky_relu(scores, 0.2).exp()
        totals = torch.zeros_like(sent).index_add_(0, targets, scores)
        shares = scores / totals.index_select(0, targets)
        messages = shares.unsqueeze(-1) * x.index_select(0, sources)
        places = targets.view(-1, 1, 1).expand_as(messages)
        return torch.zeros_like(x).scatter_add_(0, places, messages).flatten(1)


class Network(nn.Module):
    def __init__(self, widths: list[int]) -> None:
        super().__init__()
        self.layers = nn.ModuleList(GraphAttention(*pair) for pair in itertools.pairwise(widths))
        self.classes = nn.Linear(widths[-1], CLASSES)

    def forward(self, x: Tensor, edges: Tensor) -> Tensor:
        for layer in self.layers:
            x = layer(x, edges).relu()
        return self.classes(x)


def gat(run: Run) -> list[torch.nn.Module]:
    nodes, edges, features = run.size((1024, 14_000, 32), (169_343, 2_315_598, 128))
    with torch.device(run.device):
        model = Network([features, *[2 * features] * 3])
        x, labels = torch.randn(nodes, features), torch.randint(CLASSES, (nodes,))
    edge_index = torch.randint(nodes, (2, edges)).to(run.device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    if run.budget:
        vramgov.wrap(model, optimizer, run.budget)
    for _ in run.each_step():
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x, edge_index), labels).backward()
        optimizer.step()
    return [model]
