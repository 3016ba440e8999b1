"""Writes families as ONNX: `python -m benchmarks.models.families.export FOLDER NAME...`. `export_families` runs it."""

import os
import sys
from contextlib import ExitStack
from pathlib import Path
from pkgutil import resolve_name

import torch
from torch import Tensor, nn

from benchmarks.models import make_inputs
from benchmarks.models.families import FAMILIES
from benchmarks.models.families.layers import BATCH_NORMS, CONVOLUTIONS

PRODUCTS = (nn.Linear, *CONVOLUTIONS.values(), nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
NORMS = (nn.LayerNorm, nn.GroupNorm, nn.InstanceNorm2d, *BATCH_NORMS.values())


def _rescale(layer: nn.Module, _: tuple[Tensor, ...], output: Tensor) -> Tensor:
    size = output.square().mean().sqrt()
    for parameter in layer.parameters():
        parameter /= size
    return output / size


@torch.no_grad()
def seeded(name: str, inputs: tuple[Tensor, ...]) -> nn.Module:
    """Return the network with random weights, scaled so that each product's output has an RMS of 1 on these inputs."""
    torch.manual_seed(0)
    network = resolve_name(f"{__package__}.{FAMILIES[name].network}")().eval()
    with ExitStack() as hooks:
        for layer in network.modules():
            if isinstance(layer, PRODUCTS):
                hooks.enter_context(layer.register_forward_hook(_rescale))
            elif isinstance(layer, NORMS):  # with ones and zeros, an engine that ignored them would pass
                layer.weight.uniform_(0.75, 1.25)
                layer.bias.normal_(0, 0.2)
        network(*inputs)
    return network


def export(name: str, path: Path) -> None:
    arrays = make_inputs(name)
    inputs = tuple(map(torch.from_numpy, arrays.values()))
    partial = path.with_suffix(f".{os.getpid()}.partial")
    torch.onnx.export(seeded(name, inputs), inputs, partial, input_names=list(arrays), opset_version=17, dynamo=False)
    partial.replace(path)


if __name__ == "__main__":
    torch.set_num_threads(1)  # so that the weights do not depend on the number of cores
    for family in sys.argv[2:]:
        export(family, Path(sys.argv[1]) / f"{family}.onnx")
