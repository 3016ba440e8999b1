"""What programs that were written for ONNX Runtime ask of a session."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper

from luthier import InferenceSession
from luthier.errors import ModelError, UsageError
from luthier.runtime import Model
from luthier.session.contexts import Contexts
from luthier.target import usable_cores
from tests.api.models import saved, two_inputs
from tests.frontend.models import Net, single
from tests.session.models import check, dense, rows


def options(**entries):
    made = onnxruntime.SessionOptions()
    for key, value in entries.items():
        made.add_session_config_entry(key, value)
    return made


def with_a_default():
    """Its input c0 has an initializer."""
    net = Net()
    net.Add(net.input(3), [1.0, 2.0, 3.0])
    model = net.case().model
    model.graph.input.append(helper.make_tensor_value_info("c0", onnx.TensorProto.FLOAT, [3]))
    return model


def test_the_model_is_described_as_onnx_runtime_describes_it(builds):
    net = Net()
    kinds = (np.float32, np.float64, np.float16, np.int64, np.uint8, bool)
    fed = [net.feed(np.zeros((2, 3, 4), dtype)) for dtype in kinds]
    outputs = [net.Identity(name) for name in (*fed, net.input())]
    model = net.case(*outputs, declared={"x0": ["batch", None, 4], "x1": [-1, 3, 4], "x2": None}).model
    for output, source in zip(model.graph.output, model.graph.input, strict=True):
        output.type.CopyFrom(source.type)
    model.producer_name, model.domain, model.doc_string, model.model_version = "maker", "org", "résumé", 7
    helper.set_model_props(model, {"character": "a\nb"})

    def described(session):
        tensors = (session.get_inputs(), session.get_outputs(), session.get_overridable_initializers())
        meta = session.get_modelmeta()
        fields = {name: getattr(meta, name) for name in dir(onnxruntime.ModelMetadata) if name[0] != "_"}
        return [[(x.name, x.type, x.shape) for x in some] for some in tensors], fields, session.get_providers()

    for content in (model.SerializeToString(), with_a_default().SerializeToString()):
        ours, theirs = described(InferenceSession(content)), described(onnxruntime.InferenceSession(content))
        if len(theirs[0][0]) == 1:  # its output declares nothing, and ONNX Runtime infers it
            ours[0][1] = theirs[0][1]
        assert ours == theirs
    assert not builds


def test_feeds_and_names_of_outputs():
    case = two_inputs()
    content, (x, y) = case.model.SerializeToString(), case.inputs.values()
    ours, theirs = InferenceSession(content), onnxruntime.InferenceSession(content)
    first, second = (output.name for output in ours.get_outputs())
    forms = (
        lambda array: array.tolist(),
        np.asfortranarray,
        lambda array: np.repeat(array, 2, -1)[..., ::2],
        onnxruntime.OrtValue.ortvalue_from_numpy,
    )
    for form, names in zip(forms, (None, [], [second], [second, first]), strict=True):
        feed = {"x1": form(y), "x0": form(x)}
        actual = ours.run(output_names=names, input_feed=feed, run_options=onnxruntime.RunOptions())
        assert type(actual) is list
        np.testing.assert_array_equal(actual, theirs.run(names, feed), strict=True)


def test_a_scalar_may_come_in_a_list_and_none_is_no_input():
    net = Net()
    net.Mul(net.input(3), net.input())
    case = net.case()
    check(InferenceSession(case.model.SerializeToString()), case.model, case.inputs | {"x1": [2.0], "other": None})


@pytest.mark.parametrize(
    ("names", "feed", "message"),
    [
        (None, {}, 'missing input "x0"'),
        (None, rows(2) | {"y": 1}, 'unknown input "y"'),
        (None, [np.ones(3)], "the inputs are a list"),
        (None, {"x0": np.ones((2, 4))}, "expected dtype float32, got float64"),
        (None, {"x0": [[1], [2, 3]]}, "is no array of float32"),
        (None, {"x0": np.ones((2, 5), np.float32)}, r"expected shape \[n, 4\], got \[2, 5\]"),
        (None, {"x0": np.ones(4, np.float32)}, r"expected shape \[n, 4\], got \[4\]"),
        (["y"], rows(2), '"y", no output'),
        ("Relu1_0", rows(2), "a string, not a list"),
    ],
)
def test_a_bad_run_is_refused_before_any_build(builds, names, feed, message):
    with pytest.raises(UsageError, match=message):
        InferenceSession(dense().SerializeToString()).run(names, feed)
    assert not builds


def test_a_model_that_can_never_run_is_refused_at_once(tmp_path):
    listing = single("SequenceConstruct", [1.0]).model
    listing.graph.output[0].type.sequence_type.elem_type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    for source, message in (
        (tmp_path / "absent.onnx", "no such file"),
        (tmp_path, "no such file"),
        (b"<html>", "an HTML page"),
        (dense(), "cannot be of type ModelProto"),
        (single("StringNormalizer", [1.0]).model.SerializeToString(), "StringNormalizer"),
        (listing.SerializeToString(), "is not a tensor"),
    ):
        with pytest.raises(ModelError, match=message):
            InferenceSession(source)


def test_threads_come_from_any_options_and_stay_within_the_cores(tmp_path):
    path, own = saved(dense(), tmp_path / "net.onnx"), options()
    own.intra_op_num_threads, own.optimized_model_filepath = 1, str(tmp_path / "optimised.onnx")
    like = SimpleNamespace(intra_op_num_threads=999)
    for given, threads in ((own, 1), (like, usable_cores("all")), (None, usable_cores())):
        session = InferenceSession(str(path), given, providers=[("CUDAExecutionProvider", {}), "CPUExecutionProvider"])
        assert session._libraries._threads == threads
        assert session.get_session_options() == (given or SimpleNamespace(intra_op_num_threads=0))
    assert own.optimized_model_filepath and not (tmp_path / "optimised.onnx").exists()


def test_options_that_would_change_the_answers_are_refused():
    content, value = dense().SerializeToString(), onnxruntime.OrtValue.ortvalue_from_numpy(np.ones((4, 5), np.float32))
    replacing, external = options(), options()
    replacing.add_initializer("c0", value)
    external.add_external_initializers(["c0"], [value])
    for given, providers, message in (
        (replacing, None, 'replace "c0"'),
        (external, None, "replace external initializers"),
        (options(**{"optimization.enable_gelu_approximation": "1"}), None, "would change the answers"),
        (options(**{"session.disable_cpu_ep_fallback": "1"}), ["CUDAExecutionProvider"], "forbids the processor"),
        (SimpleNamespace(intra_op_num_threads="2"), None, "intra_op_num_threads"),
    ):
        with pytest.raises(UsageError, match=message):
            InferenceSession(content, given, providers)
    harmless = options(**{"optimization.enable_gelu_approximation": "0", "session.intra_op.allow_spinning": "0"})
    session = InferenceSession(with_a_default().SerializeToString(), harmless)
    for given, message in ((SimpleNamespace(terminate=True), "terminate"), (onnxruntime.RunOptions(), "adapters")):
        with pytest.raises(UsageError, match=message):
            session.run(None, {"x0": [1, 2, 3]}, given)


def test_a_fed_initializer_is_honoured(builds):
    model, x = with_a_default(), np.ones(3, np.float32)
    session = InferenceSession(model.SerializeToString())
    for more in ({}, {"c0": 5 * x}, {"c0": 7 * x}) * 2:
        check(session, model, {"x0": x} | more)
    assert len(builds) == 3


def test_threads_share_a_session_and_its_builds(builds):
    model = dense()
    session = InferenceSession(model.SerializeToString(), SimpleNamespace(intra_op_num_threads=1))
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda count: check(session, model, rows(count)), [3, 4, 5, 6, 7, 8] * 10))
    assert len(builds) == 1


def test_threads_open_a_cached_library_once(monkeypatch):
    model, opened, second, start = dense(), [], threading.Event(), Contexts.__init__

    def slowly(*arguments):
        opened.append(start(*arguments))
        second.wait(0.2) if len(opened) == 1 else second.set()

    check(InferenceSession(model.SerializeToString()), model, rows(3))
    monkeypatch.setattr(Contexts, "__init__", slowly)
    session = InferenceSession(model.SerializeToString())
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda count: check(session, model, rows(count)), [3, 4]))
    assert len(opened) == 1


@pytest.mark.skipif(usable_cores() < 2, reason="the CPU has one core")
def test_runs_go_side_by_side_where_there_are_cores(monkeypatch):
    model, run, both, contexts = dense(), Model.run, threading.Barrier(2), set()
    session = InferenceSession(model.SerializeToString(), SimpleNamespace(intra_op_num_threads=1))
    check(session, model, rows(3))
    monkeypatch.setattr(Model, "run", lambda own, inputs: (contexts.add(own), both.wait(60), run(own, inputs))[-1])
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda count: check(session, model, rows(count)), [3, 4]))
    assert len(contexts) == 2
