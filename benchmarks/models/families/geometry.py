"""Networks on point clouds and graphs."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from benchmarks.models.families.layers import Apply, conv, perceptron


def _pooled(widths: tuple[int, ...], outputs: int) -> nn.Module:
    """Return layers on each point, the maximum over all points, and a perceptron."""
    shared = [conv(inputs, width, axes=1) for inputs, width in pairwise(widths)]
    return nn.Sequential(*shared, Apply(lambda x: x.max(2)[0]), perceptron(widths[-1], 512, 256, outputs))


class PointNet(nn.Module):
    """A classifier of points, which first turns them by a matrix that it predicts."""

    def __init__(self) -> None:
        super().__init__()
        self.turn, self.classify = _pooled((3, 64, 128, 1024), 9), _pooled((3, 64, 128, 1024), 40)

    def forward(self, points: Tensor) -> Tensor:
        matrix = self.turn(points).view(-1, 3, 3) + torch.eye(3)
        return self.classify(torch.bmm(points.transpose(1, 2), matrix).transpose(1, 2))


def _edges(x: Tensor, neighbours: int = 20) -> Tensor:
    """Return [1, 2 * channels, points, neighbours]: the offsets to each point's nearest points, and the point."""
    points, squares = x[0].T, x.pow(2).sum(1)
    nearest = (2 * points @ x[0] - squares - squares.T).topk(neighbours)[1]
    centres = points[:, None].repeat(1, neighbours, 1)
    return torch.cat([points[nearest] - centres, centres], 2).permute(2, 0, 1)[None]


class Dgcnn(nn.Module):
    """Convolutions on the edges to nearest neighbours, which each layer finds anew."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            conv(2 * inputs, width, activation=nn.LeakyReLU) for inputs, width in pairwise((3, 64, 128))
        )
        self.classify = _pooled((192, 1024), 40)

    def forward(self, x: Tensor) -> Tensor:
        levels = [x]
        for layer in self.layers:
            levels.append(layer(_edges(levels[-1])).max(3)[0])
        return self.classify(torch.cat(levels[1:], 1))


class GraphNetwork(nn.Module):
    """GraphSAGE: each node takes the mean of its neighbours, by a gather and a scattered sum."""

    def __init__(self) -> None:
        super().__init__()
        widths = list(pairwise((128, 128, 64)))
        self.own = nn.ModuleList(nn.Linear(*pair) for pair in widths)
        self.others = nn.ModuleList(nn.Linear(*pair, bias=False) for pair in widths)
        self.classify = nn.Linear(64, 7)

    def forward(self, x: Tensor, edges: Tensor) -> Tensor:
        sources, targets = edges[0], edges[1]
        degrees = x.new_zeros(x.shape[0]).scatter_add(0, targets, x.new_ones(targets.shape[0])).clamp(min=1)
        for own, others in zip(self.own, self.others, strict=True):
            messages = x.index_select(0, sources)
            sums = torch.zeros_like(x).scatter_add(0, targets[:, None].expand_as(messages), messages)
            x = (own(x) + others(sums / degrees[:, None])).relu()
        return self.classify(x).log_softmax(1)
