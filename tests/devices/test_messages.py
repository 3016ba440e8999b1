import math
import random

import pytest

from luthier.devices import ModelTiming
from luthier.devices.messages import HelloAnswer, InputTensor, JobAnswer
from luthier.devices.protocol import Garbled, Reader, encode
from tests.devices.frames import integers, listed, reals, string


@pytest.mark.parametrize("seed", range(5))
def test_a_message_is_its_fields_in_order_and_cannot_be_cut_short(seed):
    generator = random.Random(seed)
    shape = tuple(generator.randrange(-(2**63), 2**63) for _ in range(seed))
    tensor = InputTensor("é" * seed, seed, shape, generator.randbytes(3 * seed))
    payload = string(tensor.name) + integers(seed) + listed(shape, integers) + string(tensor.data)
    assert encode(tensor) == payload
    assert Reader(payload).read(InputTensor) == tensor
    for size in range(len(payload)):
        with pytest.raises(Garbled, match="cut short"):
            Reader(payload[:size]).read(InputTensor)


def timing(*samples):
    return listed(samples, reals) + 2 * listed([0.0], reals) + reals(0) + listed([3.0], reals)


def test_a_sample_of_no_time_can_be_divided_by():
    assert Reader(timing(0.0, 2.0)).read(ModelTiming) == ModelTiming((1e-15, 2.0), (0.0,), (0.0,), 0.0, (3.0,))


@pytest.mark.parametrize(
    ("schema", "payload"),
    [
        *((ModelTiming, timing(*samples)) for samples in ((), (math.nan,), (math.inf,), (-1.0,))),
        *((JobAnswer, integers(failure, 0, 0)) for failure in (-1, 8)),
        (HelloAnswer, integers(0, 0, 0, 0)),
    ],
)
def test_impossible_values_are_refused(schema, payload):
    with pytest.raises(Garbled, match="impossible"):
        Reader(payload).read(schema)
