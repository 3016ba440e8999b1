"""Whole decoders. An example compiles each one, and then its library is compared with ONNX Runtime."""

import os
import re
import subprocess
import sys

import numpy as np
import onnx
import pytest

from benchmarks.engines import Setup
from benchmarks.generation import __main__ as benchmark
from benchmarks.generation.engines import Luthier
from benchmarks.generation.measuring import COMMON_TOKENS, make_inputs, step_errors
from benchmarks.generation.models import GPT2, MODELS, SMOLLM, WHISPER
from tests.docs.pages import CHECKOUT

pytestmark = pytest.mark.slow
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

FORCED = 200


def example(script, *arguments, folder):
    command = [sys.executable, CHECKOUT / "examples" / script, *arguments, "--folder", folder]
    return subprocess.run(command, capture_output=True, text=True)


def printed(result):
    assert result.returncode == 0, result.stderr
    return result.stdout


def forced(decoder, pieces, features):
    decoder.start(features)
    return np.concatenate([decoder.step(tokens).copy() for tokens in pieces])


def unrounded(model, folder):
    """Return ONNX Runtime on the same weights, with activations that stay in float32."""
    proto = onnx.load(model.path())
    for attribute in (attribute for node in proto.graph.node for attribute in node.attribute):
        if attribute.name == "accuracy_level":
            attribute.i = 1
    onnx.save(proto, folder / "unrounded.onnx")
    return model.reference(Setup(folder / "unrounded.onnx", {}, 1, "host"))


def assert_logits_match(name, folder):
    """The second sequence is another, so whatever `reset` left of the first would show."""
    model = MODELS[name]
    (library,) = folder.glob(f"{model.path().stem}-*/model.so")
    ours = Luthier(Setup(library, {}, 1, "host"), next(folder.glob("encoder_model-*/model.so"), None))
    theirs = model.reference(Setup(model.path(), {}, 1, "host"))
    for seed, prompt in enumerate((1, 1 if model.encoder else 37)):
        tokens = np.random.default_rng(seed).integers(COMMON_TOKENS, size=FORCED)
        pieces, features = np.split(tokens, range(prompt, FORCED)), make_inputs(seed, True)["features"]
        actual, expected = (forced(decoder, pieces, features) for decoder in (ours, theirs))
        assert len(actual) == FORCED and step_errors(actual, expected).max() < model.tolerance
        if model.four_bits:  # that tolerance is wide, so also hold us to the peer's distance from the exact result
            exact = forced(unrounded(model, folder), [tokens], None)
            assert step_errors(actual, exact).mean() < 1.15 * step_errors(expected, exact).mean()


@pytest.mark.parametrize("name", ["smollm-spelt-out", "smollm", "smollm-4bit"])
def test_smollm_answers(name, tmp_path):
    path = MODELS[name].path()
    model = {"smollm-spelt-out": SMOLLM, "smollm": path.parent, "smollm-4bit": path}[name]
    assert "Paris" in printed(example("generate.py", model, "What is the capital of France?", folder=tmp_path))
    again = example("generate.py", model, "1, 2, 3, 4, 5, 6,", "--plain", "--tokens", "6", folder=tmp_path)
    assert printed(again) == " 7, 8,\n" and "once" not in again.stderr
    assert_logits_match(name, tmp_path)


def test_distilgpt2_continues_a_long_prompt_until_its_cache_is_full(tmp_path):
    result = example("generate.py", GPT2, " red green blue" * 100, "--context", "303", folder=tmp_path)
    assert printed(result) == " red green blue red\n" and "full at 303" in result.stderr
    assert "from 1 to 1024" in example("generate.py", GPT2, " red" * 1025, folder=tmp_path).stderr
    assert_logits_match("distilgpt2", tmp_path)


def test_distilgpt2_continues_in_four_bits(tmp_path):
    path = MODELS["distilgpt2-4bit"].path()
    assert (
        printed(example("generate.py", path, "The United States of", "--tokens", "1", folder=tmp_path)) == " America\n"
    )
    assert_logits_match("distilgpt2-4bit", tmp_path)


def test_whisper_transcribes(tmp_path):
    import soundfile
    import soxr

    from tests.models.speech import PHONEMES, RATE, spoken

    def heard(samples, rate, subtype, *flags):
        soundfile.write(tmp_path / "speech.wav", soxr.resample(samples, RATE, rate), rate, subtype)
        result = example("transcribe.py", WHISPER, tmp_path / "speech.wav", *flags, folder=tmp_path)
        return re.sub(r"[.,!]", "", printed(result).lower()).splitlines()

    first, second = sentences = list(PHONEMES)
    assert heard(spoken(first), 16_000, "PCM_16") == [first]
    assert heard(np.outer(spoken(second), [0, 1]), 44_100, "PCM_24", "--language", "en") == [second]
    # A cut at 30 s would fall within the second sentence.
    long = np.concatenate([np.pad(spoken(first), (0, 30 * RATE))[: int(29.1 * RATE)], spoken(second)])
    assert heard(long, 48_000, "FLOAT") == sentences
    assert heard(np.zeros(RATE), 8_000, "PCM_32") == []
    assert_logits_match("whisper", tmp_path)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["generate.py", "missing.onnx", "hello"], "no folder or .onnx file"),
        (["generate.py", CHECKOUT / "docs", "hello"], "nor a config.json"),
        (["transcribe.py", WHISPER, "missing.wav"], "missing.wav"),
        (["transcribe.py", WHISPER, __file__], "Give a WAV"),
    ],
)
def test_a_mistake_gets_a_message(arguments, message, tmp_path):
    result = example(*arguments, folder=tmp_path)
    assert result.returncode and message in result.stderr and "Traceback" not in result.stderr


def test_the_benchmark_runs(tmp_path, capsys):
    flags = ["--models", "distilgpt2-4bit", "--threads", "2", "--rounds", "1", "--time", "0", "--folder", str(tmp_path)]
    assert benchmark.main(flags) == 0
    assert re.findall(r"Prompt of 128|Step at [\d,]+", capsys.readouterr().out)[1:] == ["Step at 256", "Step at 1,000"]
