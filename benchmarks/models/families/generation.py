"""Networks that make images."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from benchmarks.models.families.layers import Attention, Residual


def style_transfer() -> nn.Module:
    """Johnson's network at half width: reflected borders, instance normalisation, and 9x9 convolutions at the ends."""

    def reflected(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Module:
        return nn.Sequential(nn.ReflectionPad2d(size // 2), nn.Conv2d(inputs, outputs, size, stride))

    def normalised(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> nn.Module:
        return nn.Sequential(reflected(inputs, outputs, size, stride), nn.InstanceNorm2d(outputs, affine=True))

    layers = [normalised(3, 16, 9), nn.ReLU(), normalised(16, 32, 3, 2), nn.ReLU(), normalised(32, 64, 3, 2), nn.ReLU()]
    layers += [Residual(normalised(64, 64), nn.ReLU(), normalised(64, 64)) for _ in range(2)]
    for inputs, outputs in pairwise((64, 32, 16)):
        layers += [nn.Upsample(scale_factor=2), normalised(inputs, outputs), nn.ReLU()]
    return nn.Sequential(*layers, reflected(16, 3, 9))


def super_resolution() -> nn.Module:
    """EDSR's baseline, which doubles the size with a pixel shuffle."""

    def conv(inputs: int, outputs: int) -> nn.Module:
        return nn.Conv2d(inputs, outputs, 3, padding=1)

    body = Residual(Residual(conv(64, 64), nn.ReLU(), conv(64, 64)), conv(64, 64))
    return nn.Sequential(conv(3, 64), body, conv(64, 256), nn.PixelShuffle(2), conv(64, 3))


def dcgan() -> nn.Module:
    """DCGAN's generator: transposed convolutions from noise to 64x64."""
    layers = [nn.ConvTranspose2d(100, 512, 4, bias=False)]
    for inputs, outputs in pairwise((512, 256, 128, 64, 3)):
        layers += [nn.BatchNorm2d(inputs), nn.ReLU(), nn.ConvTranspose2d(inputs, outputs, 4, 2, 1, bias=False)]
    return nn.Sequential(*layers, nn.Tanh())


def _normalised_conv(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.GroupNorm(32, inputs), nn.SiLU(), nn.Conv2d(inputs, outputs, 3, padding=1))


class _TimedBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.first, self.second = _normalised_conv(inputs, outputs), _normalised_conv(outputs, outputs)
        self.time = nn.Linear(256, outputs)
        self.shortcut = nn.Identity() if inputs == outputs else nn.Conv2d(inputs, outputs, 1)

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        return self.shortcut(x) + self.second(self.first(x) + self.time(time)[:, :, None, None])


class Diffusion(nn.Module):
    """A denoising U-Net of two levels: group normalisation, an embedded step, and attention between pixels."""

    def __init__(self) -> None:
        super().__init__()
        self.frequencies = 100 * torch.logspace(0, -4, 32)
        self.embed = nn.Sequential(nn.Linear(64, 256), nn.SiLU(), nn.Linear(256, 256), nn.SiLU())
        self.enter, self.leave = nn.Conv2d(4, 64, 3, padding=1), _normalised_conv(64, 4)
        self.before, self.middle, self.after = _TimedBlock(64, 64), _TimedBlock(64, 128), _TimedBlock(192, 64)
        self.down = nn.Conv2d(64, 64, 3, 2, 1)
        self.up = nn.Sequential(nn.Upsample(scale_factor=2), nn.Conv2d(128, 128, 3, padding=1))
        self.norm, self.attention = nn.GroupNorm(32, 128), Attention(128, 4)

    def forward(self, x: Tensor, step: Tensor) -> Tensor:
        angles = step * self.frequencies
        time = self.embed(torch.cat([angles.sin(), angles.cos()], 1))
        fine = self.before(self.enter(x), time)
        coarse = self.middle(self.down(fine), time)
        attended = self.attention(self.norm(coarse).flatten(2).transpose(1, 2))
        coarse = coarse + attended.transpose(1, 2).reshape(coarse.shape)
        return self.leave(self.after(torch.cat([self.up(coarse), fine], 1), time))
