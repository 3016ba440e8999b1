import json
from pathlib import Path

import pytest

from luthier.cli.flags import read_consts, read_shapes
from luthier.errors import UsageError, flag_name
from tests.api.models import ODD_NAME

FORMS = ["1,3,224,224", "1x3x224x224", "1X3X224X224", "[1,3,224,224]", "(1, 3, 224, 224)", "1 3 224 224"]
FULL_WIDTH = "\uff081\uff0c3\uff0c224\uff0c\u00a0224\uff09"


@pytest.mark.parametrize("name", ["x", "0", "input.1", "input:0", "a/b/c:0", "a=b", "x[0]", "my input", ODD_NAME])
def test_any_name_with_any_form_of_shape(name):
    for form in [*FORMS, "1\u00d73\u00d7224\u00d7224", "1*3*224*224", " 1, 3, 224, 224,", FULL_WIDTH]:
        for separator in "=:":
            assert read_shapes([f"{name}{separator}{form}"]) == {name: [(1, 3, 224, 224)]}
    assert read_shapes([f"{name}[1,3]"]) == {name: [(1, 3)]}


@pytest.mark.parametrize("form", FORMS)
def test_a_shape_without_a_name(form):
    assert read_shapes([form]) == {"": [(1, 3, 224, 224)]}


def test_several_inputs():
    expected = {"a:0": [(1, 2)], "b": [(3,)], "s": [()]}
    assert read_shapes(["a:0=1,2", "b=(3,)", "s=[]"]) == expected
    assert read_shapes(["a:0:[1, 2] b:[3] s:[]"]) == expected


@pytest.mark.parametrize("text", ["", "x", "x=", "x=1,,3", "x=1.5,3", "x=N,3", "x=[1,3", "x=1,3]", "x=224\u00b2"])
def test_what_is_no_shape_is_refused(text):
    with pytest.raises(UsageError, match="cannot read --shape"):
        read_shapes([text])


def test_naming_an_input_again_adds_a_shape():
    assert read_shapes(["x=1,3", "y=4", "x=2,3"]) == {"x": [(1, 3), (2, 3)], "y": [(4,)]}


def test_constants():
    Path("lr=1.npy").touch()
    texts = ["sr=16000", "a=b=-1e-3", "on=True", "v=1,2", "m=[[1], [2.5]]", "f:0=lr=1.npy", "big=9007199254740993"]
    expected = {"sr": 16000, "a=b": -1e-3, "on": True, "v": [1, 2], "m": [[1], [2.5]], "f:0": "lr=1.npy"}
    assert read_consts(texts) == {**expected, "big": 2**53 + 1}


@pytest.mark.parametrize("texts", [["sr"], ["=1"], ["sr="], ["sr=fast"], ["a=1", "a=2"]])
def test_bad_constants(texts):
    with pytest.raises(UsageError, match="--const"):
        read_consts(texts)


@pytest.mark.parametrize("name", [" x ", "a\0b", '"x"', '"', "a\\", "x] y:[1", ODD_NAME])
def test_a_name_in_double_quotes_is_a_json_string(name):
    for typed in (json.dumps(name), flag_name(name)):
        assert read_shapes([f"{typed}=1,3"]) == read_shapes([f"{typed}:[1,3]"]) == {name: [(1, 3)]}
        assert read_consts([f"{typed}=2"]) == {name: 2}
