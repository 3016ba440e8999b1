"""Answers a prompt, or continues it, with the likeliest token at each step.

python examples/generate.py HuggingFaceTB/SmolLM2-135M-Instruct "Why is the sky blue?"
"""

import argparse
import sys
import time
from pathlib import Path

import decoders
import numpy as np
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

import luthier

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("model", help="a name on the Hugging Face hub, a folder or an .onnx file")
parser.add_argument("prompt")
parser.add_argument("--tokens", type=int, default=100, help="the most to generate (default 100)")
parser.add_argument("--context", type=int, default=2048, help="the most that the cache holds (default 2048)")
parser.add_argument("--plain", action="store_true", help="continue the text, even if the model has a chat template")
parser.add_argument("--folder", type=Path, default=decoders.CACHE / "libraries", help="where libraries are kept")
options = parser.parse_args()

source = decoders.onnx_file(options.model, decoders.GENERATION, "model.onnx", "decoder_model_merged.onnx")
config, context = decoders.settings(source), decoders.positions(source, options.context)
tokenizer = Tokenizer.from_file(str(decoders.needed(source, "tokenizer.json")))

template_file = decoders.beside(source, "chat_template.jinja")
template = template_file.read_text("utf-8") if template_file.is_file() else config.get("chat_template")
if template and not options.plain:
    chat = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True).from_string(template)
    text = chat.render(config, messages=[{"role": "user", "content": options.prompt}], add_generation_prompt=True)
    prompt = tokenizer.encode(text, add_special_tokens=False).ids
else:
    prompt = tokenizer.encode(options.prompt).ids
if not 0 < len(prompt) <= context:
    parser.error(f"the prompt has {len(prompt)} tokens, and must have from 1 to {context}")


def likeliest_after(tokens, cached):
    """Run the model on more tokens. It keeps their keys and values, so none is passed in or out."""
    total = cached + len(tokens)
    feed = {
        "input_ids": np.array([tokens]),
        "attention_mask": np.ones((1, total), np.int64),
        "position_ids": np.arange(cached, total)[None],
        "use_cache_branch": np.array([cached > 0]),
    }
    return int(model.run({tensor.name: feed[tensor.name] for tensor in model.inputs})["logits"][0, -1].argmax())


try:
    model = decoders.load(source, options.folder, context)
    start = time.perf_counter()
    for first in range(0, len(prompt), decoders.LONGEST_RUN):
        token = likeliest_after(prompt[first : first + decoders.LONGEST_RUN], first)
    prompted, cached, stream = time.perf_counter(), len(prompt), DecodeStream(skip_special_tokens=True)
    while cached < len(prompt) + options.tokens and token not in np.ravel(config.get("eos_token_id")):
        print(stream.step(tokenizer, token) or "", end="", flush=True)
        if cached == context:
            print(f"\nstopped: the cache is full at {context} tokens", end="", file=sys.stderr)
            break
        token, cached = likeliest_after([token], cached), cached + 1
except luthier.LuthierError as error:
    sys.exit(f"error: {error}")
print(flush=True)
rate = (cached - len(prompt)) / (time.perf_counter() - prompted)
print(f"{len(prompt)} tokens of prompt in {prompted - start:.2f} s, then {rate:.0f} tokens a second", file=sys.stderr)
