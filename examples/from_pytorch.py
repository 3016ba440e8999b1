"""Goes from a PyTorch module, whose input has any length, to a tuned library.

python examples/from_pytorch.py [SECONDS]
"""

import sys

import torch
from torch import nn

import luthier


class Tagger(nn.Module):
    """Scores 10 classes for each frame of a spectrogram."""

    def __init__(self):
        super().__init__()
        self.front = nn.Conv1d(40, 128, kernel_size=5, padding=2)
        self.encoder = nn.TransformerEncoderLayer(128, nhead=4, dim_feedforward=256, batch_first=True)
        self.head = nn.Linear(128, 10)

    def forward(self, audio):
        return self.head(self.encoder(self.front(audio).relu().transpose(1, 2)))


def trained_module():
    torch.manual_seed(0)  # yours would load its weights
    return Tagger().eval()


if __name__ == "__main__":
    module = trained_module()
    torch.onnx.export(
        module,
        (torch.randn(1, 40, 100),),
        "tagger.onnx",
        input_names=["audio"],
        output_names=["scores"],
        dynamic_shapes=[{2: "frames"}],  # the name that `dims` uses
    )

    # Any length from 1 to 1,000 will run. Tuning favours 100.
    seconds = sys.argv[1] if len(sys.argv) > 1 else 60
    result = luthier.tune("tagger.onnx", "tagger.so", dims={"frames": "1..1000@100"}, time=seconds)
    print(f"tuned from {result.untuned_ms:.3f} ms to {result.tuned_ms:.3f} ms")

    with luthier.load("tagger.so") as library, torch.no_grad():
        for frames in (7, 100, 640):
            audio = torch.randn(1, 40, frames)
            scores = torch.from_numpy(library.run({"audio": audio})["scores"])
            print(
                f"{frames} frames: {list(scores.shape)}, within {(scores - module(audio)).abs().max():.1e} of PyTorch"
            )
