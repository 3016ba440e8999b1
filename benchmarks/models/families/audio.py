"""Networks that hear, separate and make speech."""

import torch
from torch import Tensor, nn

from benchmarks.models.families.layers import Apply, Attention, Residual, Sum, conv, feed_forward, permute
from benchmarks.models.log_mel import mel_filters


class LogMel(nn.Module):
    """A speech model's front end, with an STFT of 512 points."""

    def __init__(self) -> None:
        super().__init__()
        self.window, self.filters = torch.hann_window(512), torch.from_numpy(mel_filters(512, 80))

    def forward(self, signal: Tensor) -> Tensor:
        spectrum = torch.stft(signal, 512, 160, window=self.window, return_complex=False)
        return (spectrum.pow(2).sum(-1).transpose(1, 2) @ self.filters + 1e-3).log()


def conformer() -> nn.Module:
    """Conformer-S: subsampling, then attention and a gated depthwise convolution between two half feed-forwards."""
    width = 144

    def half_step() -> nn.Module:
        return Residual(feed_forward(width, 4 * width, nn.SiLU), Apply(lambda x: 0.5 * x))

    layers = [nn.Conv2d(1, width, 3, 2), nn.ReLU(), nn.Conv2d(width, width, 3, 2), nn.ReLU()]
    layers += [permute(0, 2, 1, 3), nn.Flatten(2), nn.Linear(19 * width, width)]
    for _ in range(4):
        convolution = Residual(
            *(nn.LayerNorm(width), permute(0, 2, 1), nn.Conv1d(width, 2 * width, 1), nn.GLU(1)),
            conv(width, width, 31, groups=width, activation=nn.SiLU, axes=1),
            *(nn.Conv1d(width, width, 1), permute(0, 2, 1)),
        )
        attention = Residual(nn.LayerNorm(width), Attention(width, 4))
        layers += [half_step(), attention, convolution, half_step(), nn.LayerNorm(width)]
    return nn.Sequential(*layers, nn.Linear(width, 1024), nn.LogSoftmax(-1))


def vocoder() -> nn.Module:
    """HiFi-GAN V3: transposed convolutions to 256 samples a frame, each followed by dilated ones of three sizes."""

    def dilated(width: int, size: int, dilation: int) -> nn.Module:
        return Residual(nn.LeakyReLU(0.1), nn.Conv1d(width, width, size, 1, size // 2 * dilation, dilation))

    layers = [nn.Conv1d(80, 256, 7, padding=3)]
    for width, stride in ((128, 8), (64, 8), (32, 4)):
        layers += [nn.LeakyReLU(0.1), nn.ConvTranspose1d(2 * width, width, 2 * stride, stride, stride // 2)]
        layers += [Sum([dilated(width, 3, 1), dilated(width, 5, 6), dilated(width, 7, 12)]), Apply(lambda x: x / 3)]
    return nn.Sequential(*layers, nn.LeakyReLU(), nn.Conv1d(32, 1, 7, padding=3), nn.Tanh())


class TasNet(nn.Module):
    """Conv-TasNet for two speakers: dilated depthwise convolutions between normalisations over the whole signal."""

    def __init__(self) -> None:
        super().__init__()
        blocks = [
            Residual(
                *(nn.Conv1d(128, 512, 1), nn.PReLU(), nn.GroupNorm(1, 512)),
                *(nn.Conv1d(512, 512, 3, 1, dilation, dilation, groups=512), nn.PReLU(), nn.GroupNorm(1, 512)),
                nn.Conv1d(512, 128, 1),
            )
            for dilation in (1, 4, 16, 64)
        ]
        self.encode, self.decode = nn.Conv1d(1, 512, 16, 8, bias=False), nn.ConvTranspose1d(512, 1, 16, 8, bias=False)
        self.masks = nn.Sequential(
            nn.GroupNorm(1, 512), nn.Conv1d(512, 128, 1), *blocks, nn.PReLU(), nn.Conv1d(128, 1024, 1), nn.Sigmoid()
        )

    def forward(self, mixture: Tensor) -> Tensor:
        encoded = self.encode(mixture).relu()
        return self.decode(self.masks(encoded).view(2, 512, -1) * encoded)
