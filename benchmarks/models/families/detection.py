"""A one-stage object detector."""

from functools import partial

import torch
from torch import Tensor, nn

from benchmarks.models.families import layers

conv = partial(layers.conv, activation=nn.SiLU)
BINS, CLASSES = 16, 80


class _CrossStage(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        half = outputs // 2
        self.enter, self.leave = conv(inputs, outputs), conv(3 * half, outputs)
        self.bottleneck = layers.Residual(conv(half, half, 3), conv(half, half, 3))

    def forward(self, x: Tensor) -> Tensor:
        first, second = self.enter(x).chunk(2, 1)
        return self.leave(torch.cat([first, second, self.bottleneck(second)], 1))


class _PoolPyramid(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.enter, self.leave = conv(width, width // 2), conv(2 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        levels = [self.enter(x)]
        for _ in range(3):
            levels.append(nn.functional.max_pool2d(levels[-1], 5, 1, 2))
        return self.leave(torch.cat(levels, 1))


def _head(inputs: int) -> nn.Module:
    branches = [nn.Sequential(conv(inputs, width, 3), nn.Conv2d(width, width, 1)) for width in (4 * BINS, CLASSES)]
    return nn.Sequential(layers.Concat(branches), nn.Flatten(2))


class Yolo(nn.Module):
    """YOLOv8n at two scales: a backbone, a neck that goes up and down, and heads whose boxes are distributions."""

    def __init__(self) -> None:
        super().__init__()
        self.fine = nn.Sequential(
            conv(3, 16, 3, 2), conv(16, 32, 3, 2), _CrossStage(32, 32), conv(32, 64, 3, 2), _CrossStage(64, 64)
        )
        self.coarse = nn.Sequential(conv(64, 128, 3, 2), _CrossStage(128, 128), _PoolPyramid(128))
        self.up, self.join_fine = nn.Upsample(scale_factor=2), _CrossStage(192, 64)
        self.down, self.join_coarse = conv(64, 64, 3, 2), _CrossStage(192, 128)
        self.fine_head, self.coarse_head = _head(64), _head(128)
        self.expectation = nn.Conv2d(BINS, 1, 1, bias=False)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        fine = self.fine(x)
        coarse = self.coarse(fine)
        fine = self.join_fine(torch.cat([self.up(coarse), fine], 1))
        coarse = self.join_coarse(torch.cat([self.down(fine), coarse], 1))
        sides, scores = torch.cat([self.fine_head(fine), self.coarse_head(coarse)], 2).split([4 * BINS, CLASSES], 1)
        distances = self.expectation(sides.view(1, 4, BINS, -1).transpose(1, 2).softmax(1))
        return distances.view(1, 4, -1), scores.sigmoid()
