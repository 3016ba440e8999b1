"""Layers that several families share."""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor, nn

CONVOLUTIONS = {1: nn.Conv1d, 2: nn.Conv2d, 3: nn.Conv3d}
BATCH_NORMS = {1: nn.BatchNorm1d, 2: nn.BatchNorm2d, 3: nn.BatchNorm3d}


class Apply(nn.Module):
    """A function without weights, as a layer."""

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.forward = function


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class Gate(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x * super().forward(x).sigmoid()


class Sum(nn.ModuleList):
    def forward(self, x: Tensor) -> Tensor:
        first, *others = (branch(x) for branch in self)
        return sum(others, first)


class Concat(nn.ModuleList):
    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([branch(x) for branch in self], 1)


class Attention(nn.Module):
    """Self-attention on [batch, tokens, width]."""

    def __init__(self, width: int, heads: int, bias: Tensor | None = None) -> None:
        super().__init__()
        self.heads, self.bias = heads, bias
        self.project, self.merge = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        batch, tokens, width = x.shape
        query, key, value = self.project(x).reshape(batch, tokens, 3, self.heads, -1).permute(2, 0, 3, 1, 4).unbind()
        mixed = nn.functional.scaled_dot_product_attention(query, key, value, self.bias)
        return self.merge(mixed.transpose(1, 2).reshape(batch, tokens, width))


def permute(*order: int) -> nn.Module:
    return Apply(lambda x: x.permute(order))


def conv(
    inputs: int,
    outputs: int,
    size: int = 1,
    stride: int | tuple[int, ...] = 1,
    *,
    groups: int = 1,
    dilation: int = 1,
    activation: Callable[[], nn.Module] = nn.ReLU,
    axes: int = 2,
) -> nn.Module:
    """Return a padded convolution, a batch normalisation and an activation."""
    layer = CONVOLUTIONS[axes](inputs, outputs, size, stride, size // 2 * dilation, dilation, groups, bias=False)
    return nn.Sequential(layer, BATCH_NORMS[axes](outputs), activation())


def squeeze_excite(width: int, squeezed: int, activation: Callable[[], nn.Module] = nn.ReLU, axes: int = 2) -> Gate:
    pool = nn.AdaptiveAvgPool2d(1) if axes == 2 else nn.AdaptiveAvgPool3d(1)
    return Gate(pool, CONVOLUTIONS[axes](width, squeezed, 1), activation(), CONVOLUTIONS[axes](squeezed, width, 1))


def feed_forward(width: int, hidden: int, activation: Callable[[], nn.Module] = nn.GELU) -> nn.Module:
    return nn.Sequential(nn.LayerNorm(width), nn.Linear(width, hidden), activation(), nn.Linear(hidden, width))


def classifier(width: int) -> nn.Module:
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 1000))


def perceptron(*widths: int) -> nn.Module:
    """Return linear layers with ReLU between them."""
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])
