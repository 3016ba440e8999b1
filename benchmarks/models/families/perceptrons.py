"""Networks that are mostly linear layers."""

import torch
from torch import Tensor, nn

from benchmarks.models.families import FAMILIES
from benchmarks.models.families.layers import Apply, perceptron


def mlp() -> nn.Module:
    """A model so small that the call is much of its time."""
    return nn.Sequential(perceptron(64, 256, 128, 10), nn.Softmax(1))


def siren() -> nn.Module:
    """An image as a function of its coordinates. The first layer's sines span many periods."""
    layers = [nn.Linear(2, 128), Apply(lambda x: torch.sin(10 * x))]
    for _ in range(3):
        layers += [nn.Linear(128, 128), Apply(lambda x: torch.sin(1.5 * x))]
    return nn.Sequential(*layers, nn.Linear(128, 3))


class Recommender(nn.Module):
    """DLRM: a table of embeddings for each feature, and the dot product of each pair of features."""

    def __init__(self) -> None:
        super().__init__()
        family = FAMILIES["recommender"]
        tables = family.shapes["items"][1]
        self.tables = nn.ModuleList(nn.Embedding(family.indices["items"], 16) for _ in range(tables))
        rows, columns = torch.tril_indices(tables + 1, tables + 1, -1)
        self.pairs = rows * (tables + 1) + columns
        self.bottom, self.top = perceptron(13, 512, 256, 64, 16), perceptron(16 + len(self.pairs), 512, 256, 1)

    def forward(self, numbers: Tensor, items: Tensor) -> Tensor:
        dense = self.bottom(numbers).relu()
        features = torch.stack([dense, *(table(items[:, index]) for index, table in enumerate(self.tables))], 1)
        products = torch.bmm(features, features.transpose(1, 2)).flatten(1)[:, self.pairs]
        return self.top(torch.cat([dense, products], 1)).sigmoid()
