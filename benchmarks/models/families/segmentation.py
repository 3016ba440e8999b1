"""Networks that label each pixel or voxel."""

from torch import Tensor, nn

from benchmarks.models.families.layers import Concat, Residual, conv


def _level(inputs: int, width: int, depth: int, axes: int) -> nn.Module:
    """Return a U-Net's level, with `depth` narrower levels below it."""

    def twice(channels: int) -> nn.Module:
        return nn.Sequential(conv(channels, width, 3, axes=axes), conv(width, width, 3, axes=axes))

    if depth == 0:
        return twice(inputs)
    down, up = (nn.MaxPool2d, nn.ConvTranspose2d) if axes == 2 else (nn.MaxPool3d, nn.ConvTranspose3d)
    below = nn.Sequential(down(2), _level(width, 2 * width, depth - 1, axes), up(2 * width, width, 2, 2))
    return nn.Sequential(twice(inputs), Concat([nn.Identity(), below]), twice(2 * width))


def unet() -> nn.Module:
    return nn.Sequential(_level(3, 16, depth=3, axes=2), nn.Conv2d(16, 2, 1))


def unet3d() -> nn.Module:
    return nn.Sequential(_level(1, 8, depth=2, axes=3), nn.Conv3d(8, 3, 1))


class _Resized(nn.Sequential):
    """Layers whose result is interpolated to the size of their input."""

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.interpolate(super().forward(x), x.shape[2:], mode="bilinear")


def deeplab() -> nn.Module:
    """DeepLabV3 on MobileNetV2's blocks: dilated convolutions, and a pyramid of them."""

    def block(inputs: int, outputs: int, stride: int, dilation: int = 1) -> nn.Module:
        width = 6 * inputs
        return (Residual if inputs == outputs else nn.Sequential)(
            conv(inputs, width, activation=nn.ReLU6),
            conv(width, width, 3, stride, groups=width, dilation=dilation, activation=nn.ReLU6),
            conv(width, outputs, activation=nn.Identity),
        )

    whole_image = _Resized(nn.AdaptiveAvgPool2d(1), conv(160, 256))
    pyramid = Concat([conv(160, 256), *(conv(160, 256, 3, dilation=rate) for rate in (6, 12, 18)), whole_image])
    return _Resized(
        *(conv(3, 16, 3, 2), block(16, 24, 2), block(24, 32, 2), block(32, 96, 2)),
        *(block(96, 160, 1), block(160, 160, 1, dilation=2)),
        *(pyramid, conv(5 * 256, 256), nn.Conv2d(256, 21, 1)),
    )
