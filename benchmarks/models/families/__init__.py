"""Small networks with seeded weights, one for each family of model.

Each has the layers and widths of its family, with fewer repeats of a block. This file lists them, and needs no torch.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Family:
    title: str
    network: str  # the module in this package and the callable in it that makes the network
    shapes: Mapping[str, tuple[int, ...]]
    indices: Mapping[str, int] = field(default_factory=dict)  # the inputs that hold indices, and how many they index


def _input(*shape: int) -> dict[str, tuple[int, ...]]:
    return {"input": shape}


_IMAGE = _input(1, 3, 224, 224)

FAMILIES: Mapping[str, Family] = {
    "regnet": Family("RegNetY", "classification.regnet", _IMAGE),
    "convnext": Family("ConvNeXt", "classification.convnext", _IMAGE),
    "efficientnet": Family("EfficientNet", "classification.efficientnet", _IMAGE),
    "shufflenet": Family("ShuffleNetV2", "classification.shufflenet", _IMAGE),
    "swin": Family("Swin", "transformers.swin", _IMAGE),
    "mixer": Family("MLP-Mixer", "transformers.mixer", _IMAGE),
    "long-attention": Family("Attention on 1,500 frames", "transformers.long_encoder", _input(1, 1500, 384)),
    "yolo": Family("YOLO", "detection.Yolo", _input(1, 3, 320, 320)),
    "unet": Family("U-Net", "segmentation.unet", _input(1, 3, 128, 128)),
    "deeplab": Family("DeepLab", "segmentation.deeplab", _input(1, 3, 257, 257)),
    "unet3d": Family("3-D U-Net", "segmentation.unet3d", _input(1, 1, 32, 32, 32)),
    "x3d": Family("X3D", "video.x3d", _input(1, 3, 4, 160, 160)),
    "flow": Family("Optical flow", "video.Flow", _input(2, 3, 128, 192)),
    "style": Family("Style transfer", "generation.style_transfer", _input(1, 3, 192, 192)),
    "super-resolution": Family("Super-resolution", "generation.super_resolution", _input(1, 3, 64, 64)),
    "diffusion": Family("Diffusion U-Net", "generation.Diffusion", {"input": (1, 4, 32, 32), "step": (1, 1)}),
    "dcgan": Family("DCGAN", "generation.dcgan", _input(1, 100, 1, 1)),
    "stft": Family("STFT front end", "audio.LogMel", _input(1, 160_000)),
    "conformer": Family("Conformer", "audio.conformer", _input(1, 1, 400, 80)),
    "vocoder": Family("HiFi-GAN vocoder", "audio.vocoder", _input(1, 80, 32)),
    "tasnet": Family("Conv-TasNet", "audio.TasNet", _input(1, 1, 8000)),
    "tcn": Family("TCN", "sequences.tcn", _input(1, 8, 1024)),
    "lstm256": Family("LSTM of 256", "sequences.lstm256", _input(1, 100, 80)),
    "lstm512": Family("LSTM of 512", "sequences.lstm512", _input(1, 50, 128)),
    "gru": Family("GRU", "sequences.gru", _input(1, 100, 64)),
    "crnn": Family("CRNN", "sequences.crnn", _input(1, 1, 32, 100)),
    "pointnet": Family("PointNet", "geometry.PointNet", _input(1, 3, 1024)),
    "dgcnn": Family("DGCNN", "geometry.Dgcnn", _input(1, 3, 512)),
    "graph": Family(
        "Graph network", "geometry.GraphNetwork", {"input": (2708, 128), "edges": (2, 10_556)}, {"edges": 2708}
    ),
    "mlp": Family("Small MLP", "perceptrons.mlp", _input(1, 64)),
    "siren": Family("Sine MLP", "perceptrons.siren", _input(4096, 2)),
    "recommender": Family(
        "Recommender", "perceptrons.Recommender", {"input": (256, 13), "items": (256, 26)}, {"items": 4000}
    ),
}
