import json

import pytest

from luthier.records.signatures import known_task


def signature(shape=(1, 4, 8, 8), operator="conv", **changes):
    attributes = {"dilations": [1, 1], "groups": 1, "pads": [0] * 4, "strides": [1, 1]} | changes
    inputs = [["float32", shape, False], ["float32", [2, 4, 3, 3], True]]
    return json.dumps({"inputs": inputs, "steps": [[operator, [0, 1], attributes]]})


def test_a_sound_signature_gives_its_task():
    assert known_task(signature()).summary == "conv3x3 1x4x8x8 -> 1x2x6x6"


@pytest.mark.parametrize(
    "text",
    [
        "task",
        pytest.param("[" * 5000, id="deep"),
        '{"inputs":[["float32",[1],false]],"steps":[]}',
        signature(operator="later"),
        signature(shape=(10**30, 4, 8, 8)),
        signature(shape=(-1, 4, 8, 8)),
        signature(shape=(float("nan"), 4, 8, 8)),
        signature(strides=[0, 0]),
        signature(groups=0),
        signature(pads=[2**40] * 4),
    ],
)
def test_a_signature_that_no_model_could_have_gives_none(text):
    assert known_task(text) is None
