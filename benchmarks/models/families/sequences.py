"""Recurrent networks at batch 1, and the causal convolutions that stand in for them."""

from torch import Tensor, nn

from benchmarks.models.families.layers import Apply, Residual, conv, permute


class _Recurrent(nn.Module):
    """Recurrent layers from a state of zeros, and a product with each step's output."""

    def __init__(self, layers: nn.RNNBase, outputs: int) -> None:
        super().__init__()
        self.layers, self.head = layers, nn.Linear(layers.hidden_size * (1 + layers.bidirectional), outputs)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.layers(x)[0])


def lstm256() -> nn.Module:
    return _Recurrent(nn.LSTM(80, 256, 2, batch_first=True), 32)


def lstm512() -> nn.Module:
    return _Recurrent(nn.LSTM(128, 512, batch_first=True), 128)


def gru() -> nn.Module:
    return _Recurrent(nn.GRU(64, 256, 2, batch_first=True), 32)


def crnn() -> nn.Module:
    """A reader of text lines: convolutions down to one row, then an LSTM in both directions."""
    return nn.Sequential(
        *(conv(1, 64, 3), nn.MaxPool2d(2), conv(64, 128, 3), nn.MaxPool2d(2)),
        *(conv(128, 256, 3), nn.MaxPool2d((2, 1)), conv(256, 512, 3), nn.MaxPool2d((2, 1))),
        *(nn.Conv2d(512, 512, 2), nn.ReLU(), Apply(lambda x: x.squeeze(2)), permute(2, 0, 1)),
        _Recurrent(nn.LSTM(512, 256, bidirectional=True), 37),
    )


def tcn() -> nn.Module:
    """A temporal convolutional network, whose layers pad both ends and drop the outputs that saw the future."""

    def causal(dilation: int) -> nn.Module:
        reach = 2 * dilation
        return nn.Sequential(nn.Conv1d(64, 64, 3, 1, reach, dilation), Apply(lambda x: x[:, :, :-reach]), nn.ReLU())

    blocks = [nn.Sequential(Residual(causal(2**level), causal(2**level)), nn.ReLU()) for level in range(6)]
    return nn.Sequential(nn.Conv1d(8, 64, 1), *blocks, permute(0, 2, 1), nn.Linear(64, 10))
