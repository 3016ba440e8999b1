"""Networks on several frames."""

from functools import partial
from itertools import pairwise

import torch
from torch import Tensor, nn

from benchmarks.models.families.layers import Sum, conv, squeeze_excite


def x3d() -> nn.Module:
    """X3D-XS: 3-D depthwise convolutions between pointwise ones."""
    conv3d = partial(conv, axes=3)

    def block(inputs: int, outputs: int, step: int) -> nn.Module:
        width, stride = outputs * 9 // 4, (1, step, step)
        branch = nn.Sequential(
            conv3d(inputs, width),
            conv3d(width, width, 3, stride, groups=width, activation=nn.Identity),
            squeeze_excite(width, 8, axes=3) if step == 2 else nn.Identity(),
            nn.SiLU(),
            conv3d(width, outputs, activation=nn.Identity),
        )
        shortcut = nn.Identity() if step == 1 else conv3d(inputs, outputs, 1, stride, activation=nn.Identity)
        return nn.Sequential(Sum([shortcut, branch]), nn.ReLU())

    layers = [nn.Conv3d(3, 24, (1, 3, 3), (1, 2, 2), (0, 1, 1), bias=False)]
    layers += [nn.Conv3d(24, 24, (5, 1, 1), padding=(2, 0, 0), groups=24), nn.ReLU()]
    for inputs, outputs in pairwise((24, 24, 48, 96)):
        layers += [block(inputs, outputs, 2), block(outputs, outputs, 1)]
    return nn.Sequential(*layers, conv3d(96, 216), nn.AdaptiveAvgPool3d(1), nn.Flatten(), nn.Linear(216, 400))


class Flow(nn.Module):
    """One level of PWC-Net: warp the second frame's features by a coarse flow, correlate, and refine."""

    REACH = 2

    def __init__(self) -> None:
        super().__init__()
        leaky = partial(conv, size=3, activation=partial(nn.LeakyReLU, 0.1))
        self.features = nn.Sequential(leaky(3, 16, stride=2), leaky(16, 16), leaky(16, 32, stride=2), leaky(32, 32))
        self.coarse = nn.Sequential(
            leaky(64, 64, stride=2), nn.Conv2d(64, 2, 3, 1, 1), nn.ConvTranspose2d(2, 2, 4, 2, 1)
        )
        costs = (2 * self.REACH + 1) ** 2
        self.refine = nn.Sequential(leaky(costs + 34, 96), leaky(96, 64), leaky(64, 32), nn.Conv2d(32, 2, 3, 1, 1))
        columns, rows = torch.meshgrid(torch.linspace(-1, 1, 48), torch.linspace(-1, 1, 32), indexing="xy")
        self.grid = torch.stack([columns, rows], -1)

    def forward(self, frames: Tensor) -> Tensor:
        first, second = self.features(frames).chunk(2)
        flow = self.coarse(torch.cat([first, second], 1))
        warped = nn.functional.grid_sample(second, self.grid + flow.permute(0, 2, 3, 1) / 16, align_corners=True)
        padded, shifts = nn.functional.pad(warped, [self.REACH] * 4), range(2 * self.REACH + 1)
        height, width, _ = self.grid.shape
        shifted = [padded[:, :, top : top + height, left : left + width] for top in shifts for left in shifts]
        costs = [(first * features).mean(1, keepdim=True) for features in shifted]
        return flow + self.refine(torch.cat([*costs, first, flow], 1))
