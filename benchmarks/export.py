"""Writes one model as ONNX: `python -m benchmarks.export NAME OUT.onnx`. `models.model_path` runs this."""

import os
import shutil
import sys
from pathlib import Path

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import torch
import transformers
from huggingface_hub import hf_hub_download

from benchmarks.models import IMAGE, MODELS


class Logits(torch.nn.Module):
    """A classifier with one tensor in and one out."""

    def __init__(self, classifier: torch.nn.Module) -> None:
        super().__init__()
        self.classifier = classifier

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        return self.classifier(image).logits


def seeded(network: torch.nn.Module) -> torch.nn.Module:
    """Random weights, with batch-norm statistics from a forward pass: without them activations vanish."""
    for layer in network.modules():
        if isinstance(layer, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(layer.weight)
        elif isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
            torch.nn.init.uniform_(layer.weight, 0.5, 1.5)
            torch.nn.init.normal_(layer.bias, 0.5, 0.25)
    with torch.no_grad():
        network.train()(torch.randn(4, *IMAGE[1:]))
    return network


def classifier(name: str) -> torch.nn.Module:
    torch.manual_seed(0)
    match name:
        case "resnet18":
            sizes = {"depths": [2, 2, 2, 2], "hidden_sizes": [64, 128, 256, 512]}
            config = transformers.ResNetConfig(layer_type="basic", num_labels=1000, **sizes)
            return seeded(transformers.ResNetForImageClassification(config))
        case "mobilenetv2":
            config = transformers.MobileNetV2Config(tf_padding=False, num_labels=1000)
            return seeded(transformers.MobileNetV2ForImageClassification(config))
        case "resnet50" | "resnet50-batch8":
            return transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
        case "vit":
            return transformers.ViTForImageClassification.from_pretrained("google/vit-base-patch16-224")
    raise SystemExit(f"{name} is not a model that is exported")


def export(name: str, path: Path) -> None:
    if name == "minilm":
        shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), path)
        return
    ((input_name, shape),) = MODELS[name].shapes.items()
    torch.onnx.export(
        Logits(classifier(name)).eval(),
        (torch.zeros(shape),),
        str(path),
        input_names=[input_name],
        output_names=["logits"],
        opset_version=17,
        dynamo=False,
    )


if __name__ == "__main__":
    export(sys.argv[1], Path(sys.argv[2]))
