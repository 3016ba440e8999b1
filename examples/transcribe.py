"""Writes down the speech in a WAV file, with a Whisper model.

python examples/transcribe.py openai/whisper-tiny speech.wav
"""

import argparse
import sys
from pathlib import Path

import decoders
import numpy as np
import soundfile
import soxr
from tokenizers import Tokenizer

import luthier

RATE, FRAME, HOP = 16_000, 400, 160
WINDOW = 30 * RATE  # what the model hears at once


def windows(samples):
    """Yield up to 30 s at a time. To spare the words, each cut is at the quietest moment of the last 5 s."""
    while len(samples) > WINDOW:
        tenths = np.square(samples[:WINDOW]).reshape(300, -1).sum(1)
        cut = (2 * (250 + tenths[250:].argmin()) + 1) * RATE // 20
        yield samples[:cut]
        samples = samples[cut:]
    yield samples


def log_mel(samples, bands):
    """Return Whisper's input. Its mel scale is linear up to 1 kHz, which is 15 mels, and logarithmic above."""
    padded = np.pad(np.pad(samples, (0, WINDOW - len(samples))), FRAME // 2, "reflect")
    frames = np.lib.stride_tricks.sliding_window_view(padded, FRAME)[:WINDOW:HOP]
    power = np.abs(np.fft.rfft(frames * np.hanning(FRAME + 1)[:-1])) ** 2
    mels = np.linspace(0, 15 + 27 * np.log(8) / np.log(6.4), bands + 2)
    edges = np.where(mels < 15, mels * 1000 / 15, 1000 * 6.4 ** ((mels - 15) / 27))
    hertz = np.fft.rfftfreq(FRAME, 1 / RATE)
    filters = [np.interp(hertz, edges[n : n + 3], [0, 2 / (edges[n + 2] - edges[n]), 0]) for n in range(bands)]
    levels = np.log10(np.maximum(filters @ power.T, 1e-10))
    return np.float32(np.maximum(levels, levels.max() - 8)[None] / 4 + 1)


def transcribe(samples, language):
    """Return the tokens of one window."""
    (heard,) = encoder.run({"input_features": log_mel(samples, config["num_mel_bins"])}).values()

    def logits_after(token, first=False):
        """The first run also fills the caches of the encoder's output, which the later runs only read."""
        feed = {"input_ids": [[token]], "encoder_hidden_states": heard, "use_cache_branch": [not first]}
        return decoder.run(feed)["logits"][0, -1]

    decoder.reset()
    logits = logits_after(config["decoder_start_token_id"], first=True)
    if languages:
        logits_after(languages[f"<|{language}|>"] if language else max(languages.values(), key=logits.__getitem__))
        logits_after(config["task_to_id"]["transcribe"])
    logits, tokens = logits_after(config["no_timestamps_token_id"]), []
    logits[config["begin_suppress_tokens"]] = -np.inf
    while len(tokens) < context - 4:
        logits[config["suppress_tokens"]] = -np.inf
        if (token := int(logits[: config["eos_token_id"] + 1].argmax())) == config["eos_token_id"]:
            break
        tokens.append(token)
        logits = logits_after(token)
    return tokens


parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("model", help="a name on the Hugging Face hub, a folder or a merged decoder's .onnx file")
parser.add_argument("sound", type=argparse.FileType("rb"), help="at any rate, with any number of channels")
parser.add_argument("--language", help="such as en or de (default: the model's guess)")
parser.add_argument("--folder", type=Path, default=decoders.CACHE / "libraries", help="where libraries are kept")
options = parser.parse_args()

try:
    channels, rate = soundfile.read(options.sound, dtype="float32", always_2d=True)
except soundfile.LibsndfileError as error:
    sys.exit(f"error: cannot read {options.sound.name}: {error.error_string} Give a WAV, FLAC, Ogg or MP3 file.")

source = decoders.onnx_file(options.model, decoders.TRANSCRIPTION, "decoder_model_merged.onnx")
encoder_source = decoders.onnx_file(str(source.parent), decoders.TRANSCRIPTION, "encoder_model.onnx")
tokenizer = Tokenizer.from_file(str(decoders.needed(source, "tokenizer.json")))
for name in ("config.json", "generation_config.json"):
    decoders.needed(source, name)
config = decoders.settings(source)
context, languages = config["max_target_positions"], config.get("lang_to_id", {})
if options.language and languages and f"<|{options.language}|>" not in languages:
    parser.error(f"--language must be one of {' '.join(name.strip('<|>') for name in languages)}")

try:
    encoder = decoders.load(encoder_source, options.folder, context, state=None)
    decoder = decoders.load(source, options.folder, context, longest_run=1)
    for window in windows(soxr.resample(channels.mean(1), rate, RATE)):
        if np.abs(window).max(initial=0) > 1e-3:  # Whisper makes up words for silence
            print(tokenizer.decode(transcribe(window, options.language)).strip(), flush=True)
except luthier.LuthierError as error:
    sys.exit(f"error: {error}")
