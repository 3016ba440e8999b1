"""Real speech for the tests, from Piper."""

import json
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

from luthier.checking.comparing.reference import open_session

VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
RATE = 22_050
PHONEMES = {
    "we are going to the market": "wiː ɑːɹ ɡˈoʊɪŋ tə ðə mˈɑːɹkɪt.",  # noqa: RUF001
    "please open the window": "plˈiːz ˈoʊpən ðə wˈɪndoʊ.",  # noqa: RUF001
}


def spoken(sentence):
    numbers = json.loads(Path(hf_hub_download(VOICE[0], f"{VOICE[1]}.json")).read_bytes())["phoneme_id_map"]
    ids = [numbers[symbol][0] for symbol in "_".join(f"^{PHONEMES[sentence]}$")]
    feed = {"input": [ids], "input_lengths": [len(ids)], "scales": np.float32([0, 1.1, 0])}
    (samples,) = open_session(Path(hf_hub_download(*VOICE)), 1).run(None, feed)
    return np.pad(samples.ravel(), (RATE // 4, 0))
