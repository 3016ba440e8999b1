"""Inputs that chance would not find, under the fuzzers' caps."""

import pytest

from luthier.compiler.pipeline import read_model
from luthier.records import read_records
from luthier.records.autotvm import import_logs
from luthier.records.encoding import encode
from tests.frontend.models import Net
from tests.fuzz.campaign import run_campaign
from tests.records.entries import trial


def outcome(act):
    findings = run_campaign(lambda random: None, lambda case: act(), 0, 1)
    assert not findings.faults, str(findings)
    return next(iter(findings.outcomes))


@pytest.mark.parametrize(
    "read", [read_model, lambda path: read_records([path]), lambda path: import_logs([path], "/dev/null")]
)
def test_a_device_without_an_end_is_refused(read):
    assert outcome(lambda: read("/dev/zero")) == "refused"


def test_giant_lines_cost_only_themselves(tmp_path):
    path, size = tmp_path / "records", 1_000_000
    sound = encode(trial(0))
    giants = ("[" * size, "9" * size, sound.replace('"samples":[', '"samples":[' + "1.5," * (size // 4) + "x"))
    path.write_text("\n".join((sound, *giants)))

    def read():
        records = read_records([path])
        assert (len(records.entries), len(records.notes)) == (1, len(giants))
        assert max(map(len, records.notes)) < 1000

    assert outcome(read) == "accepted"


def chain(net, step, times):
    x = net.input(2, 3)
    for _ in range(times):
        x = step(x)
    return x


MODELS = {
    "wide sum": lambda net: net.Sum(*(net.input(4) for _ in range(1200))),
    "wide concat": lambda net: net.Concat(*[net.input(4)] * 1200, axis=0),
    "wide constant concat": lambda net: net.Add(net.input(1), net.Concat(*[net.constant([1.0])] * 5000, axis=0)),
    "wide split": lambda net: net.Split(net.input(1200), outputs=1200)[-1],
    "outer einsum": lambda net: net.Einsum(*[net.input(9)] * 26, equation=",".join("abcdefghijklmnopqrstuvwxyz")),
    "doubling uses": lambda net: chain(net, lambda x: net.Add(x, x), 300),
    "tangled views": lambda net: chain(net, lambda x: net.Reshape(net.Transpose(x), [2, 3]), 300),
    "tangled pads": lambda net: chain(net, lambda x: net.Pad(x, [0, 1, 0, -1], mode="reflect"), 300),
    "many axes": lambda net: net.Neg(net.Reshape(net.input(1), [1] * 3000)),
    "many constant axes": lambda net: net.Add(net.input(1), net.ConstantOfShape([1] * 3000)),
    "huge window": lambda net: net.AveragePool(net.input(1, 1, 4), kernel_shape=[2**29], pads=[2**28] * 2),
    "huge tile": lambda net: net.Tile([1.0, 2.0], [2**29]),
    "huge constant sort": lambda net: net.TopK(net.ConstantOfShape([2**30]), [1], outputs=2)[0],
    "huge identity": lambda net: net.EyeLike(net.ConstantOfShape([40000, 40000])),
    "huge one-hot": lambda net: net.OneHot([0], 2**31 - 1, [0.0, 1.0]),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_an_extreme_model_is_imported_or_refused(name):
    net = Net()
    model = net.case(MODELS[name](net)).model
    outcome(lambda: read_model(model))  # which asserts that there was no fault
