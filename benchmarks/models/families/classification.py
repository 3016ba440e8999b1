"""Convolutional image classifiers."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from benchmarks.models.families.layers import (
    Concat,
    Residual,
    Sum,
    classifier,
    conv,
    feed_forward,
    permute,
    squeeze_excite,
)


def regnet() -> nn.Module:
    """RegNetY-400MF: convolutions in groups of 8 channels."""

    def block(inputs: int, width: int, stride: int) -> nn.Module:
        branch = nn.Sequential(
            conv(inputs, width),
            conv(width, width, 3, stride, groups=width // 8),
            squeeze_excite(width, inputs // 4),
            conv(width, width, activation=nn.Identity),
        )
        shortcut = nn.Identity() if stride == 1 else conv(inputs, width, 1, stride, activation=nn.Identity)
        return nn.Sequential(Sum([shortcut, branch]), nn.ReLU())

    layers = [conv(3, 32, 3, 2), block(32, 48, 2)]
    for inputs, width in pairwise((48, 104, 208, 440)):
        layers += [block(inputs, width, 2), block(width, width, 1)]
    return nn.Sequential(*layers, classifier(440))


def convnext() -> nn.Module:
    """ConvNeXt-T: 7x7 depthwise convolutions, and layer normalisations with the channels last."""

    def channels_last(layer: nn.Module) -> nn.Module:
        return nn.Sequential(permute(0, 2, 3, 1), layer, permute(0, 3, 1, 2))

    def block(width: int) -> nn.Module:
        depthwise = nn.Conv2d(width, width, 7, padding=3, groups=width)
        return Residual(depthwise, channels_last(feed_forward(width, 4 * width)))

    layers = [nn.Conv2d(3, 96, 4, 4), channels_last(nn.LayerNorm(96)), block(96)]
    for inputs, width in pairwise((96, 192, 384, 768)):
        layers += [channels_last(nn.LayerNorm(inputs)), nn.Conv2d(inputs, width, 2, 2), block(width)]
    return nn.Sequential(*layers, classifier(768))


def efficientnet() -> nn.Module:
    """EfficientNet-B0: inverted residuals with SiLU and squeeze-excite."""

    def block(inputs: int, outputs: int, size: int, stride: int, expansion: int = 6) -> nn.Module:
        width = inputs * expansion
        return (Residual if inputs == outputs else nn.Sequential)(
            conv(inputs, width, activation=nn.SiLU) if expansion > 1 else nn.Identity(),
            conv(width, width, size, stride, groups=width, activation=nn.SiLU),
            squeeze_excite(width, inputs // 4, nn.SiLU),
            conv(width, outputs, activation=nn.Identity),
        )

    blocks = [(16, 24, 3, 2), (24, 24, 3, 1), (24, 40, 5, 2), (40, 40, 5, 1), (40, 80, 3, 2), (80, 112, 5, 1)]
    blocks += [(112, 192, 5, 2), (192, 320, 3, 1)]
    return nn.Sequential(
        conv(3, 32, 3, 2, activation=nn.SiLU),
        block(32, 16, 3, 1, expansion=1),
        *(block(*sizes) for sizes in blocks),
        conv(320, 1280, activation=nn.SiLU),
        classifier(1280),
    )


class _OnHalf(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        kept, changed = x.chunk(2, 1)
        return torch.cat([kept, super().forward(changed)], 1)


class _Shuffle(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        batch, _, height, width = x.shape
        return x.view(batch, 2, -1, height, width).transpose(1, 2).reshape(batch, -1, height, width)


def shufflenet() -> nn.Module:
    """ShuffleNetV2 1.0x: channels that are split, joined and shuffled."""

    def separable(inputs: int, outputs: int, stride: int) -> nn.Module:
        depthwise = conv(inputs, inputs, 3, stride, groups=inputs, activation=nn.Identity)
        return nn.Sequential(depthwise, conv(inputs, outputs))

    layers = [conv(3, 24, 3, 2), nn.MaxPool2d(3, 2, 1)]
    for inputs, width in pairwise((24, 116, 232, 464)):
        half = width // 2
        layers += [Concat([separable(inputs, half, 2), nn.Sequential(conv(inputs, half), separable(half, half, 2))])]
        for _ in range(2):
            layers += [_Shuffle(), _OnHalf(conv(half, half), separable(half, half, 1))]
        layers += [_Shuffle()]
    return nn.Sequential(*layers, conv(464, 1024), classifier(1024))
