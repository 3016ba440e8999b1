"""Networks on tokens."""

import torch
from torch import Tensor, nn

from benchmarks.models.families.layers import Apply, Attention, Residual, feed_forward, permute

WINDOW = 7


def _windows(x: Tensor) -> Tensor:
    """Cut [1, side, side, width] into [windows, tokens, width]."""
    _, side, _, width = x.shape
    across = side // WINDOW
    return x.reshape(across, WINDOW, across, WINDOW, width).transpose(1, 2).reshape(-1, WINDOW**2, width)


class _WindowAttention(nn.Module):
    def __init__(self, width: int, side: int, shift: int) -> None:
        super().__init__()
        self.across, self.shift, heads = side // WINDOW, shift, width // 32
        bias = torch.randn(1, heads, WINDOW**2, WINDOW**2)  # of relative positions
        if shift:  # tokens that the roll brings together from opposite edges must not see each other
            wrapped = (torch.arange(side) >= side - shift).float()
            regions = _windows((2 * wrapped[:, None] + wrapped)[None, :, :, None])
            bias = bias - 100.0 * (regions != regions.transpose(1, 2))[:, None]
        self.attention = Attention(width, heads, bias)

    def forward(self, x: Tensor) -> Tensor:
        rolled = x.roll((-self.shift, -self.shift), (1, 2)) if self.shift else x
        mixed = self.attention(_windows(rolled))
        mixed = mixed.reshape(self.across, self.across, WINDOW, WINDOW, -1).transpose(1, 2).reshape(x.shape)
        return mixed.roll((self.shift, self.shift), (1, 2)) if self.shift else mixed


def _merge_patches(x: Tensor) -> Tensor:
    return torch.cat([x[:, row::2, column::2] for column in (0, 1) for row in (0, 1)], -1)


def swin() -> nn.Module:
    """Swin-T's first two stages: attention in windows, plain and shifted."""

    def block(width: int, side: int, shift: int) -> nn.Module:
        attention = Residual(nn.LayerNorm(width), _WindowAttention(width, side, shift))
        return nn.Sequential(attention, Residual(feed_forward(width, 4 * width)))

    return nn.Sequential(
        *(nn.Conv2d(3, 96, 4, 4), permute(0, 2, 3, 1), nn.LayerNorm(96), block(96, 56, 0)),
        *(Apply(_merge_patches), nn.LayerNorm(384), nn.Linear(384, 192, bias=False), block(192, 28, 3)),
        *(nn.LayerNorm(192), Apply(lambda x: x.mean((1, 2))), nn.Linear(192, 1000)),
    )


def mixer() -> nn.Module:
    """Mixer-S/16: products across tokens and across channels in turn."""
    layers = [nn.Conv2d(3, 512, 16, 16), nn.Flatten(2), permute(0, 2, 1)]
    for _ in range(2):
        across_tokens = (permute(0, 2, 1), nn.Linear(196, 256), nn.GELU(), nn.Linear(256, 196), permute(0, 2, 1))
        layers += [Residual(nn.LayerNorm(512), *across_tokens), Residual(feed_forward(512, 2048))]
    return nn.Sequential(*layers, nn.LayerNorm(512), Apply(lambda x: x.mean(1)), nn.Linear(512, 1000))


def long_encoder() -> nn.Module:
    """The attention of one layer of Whisper-tiny's encoder."""
    return Residual(nn.LayerNorm(384), Attention(384, 6))
