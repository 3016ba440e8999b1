"""llama.cpp on the same weights in Q4_0, timed by its own llama-bench."""

import json
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.generation.models import checkpoint
from benchmarks.models import cache_folder
from benchmarks.worker import peak_bytes
from examples import decoders


def gguf_file(origin: str, programs: Path) -> Path:
    def write(output: Path) -> None:
        _write_float32(checkpoint(origin), floats := output / "f32.gguf")
        command = [programs / "llama-quantize", "--pure", floats, output / "model.gguf", "Q4_0"]
        subprocess.run(command, check=True, capture_output=True)
        floats.unlink()

    return decoders.cached(cache_folder() / f"{Path(origin).name}-q4_0", "writing a GGUF file", write) / "model.gguf"


def _write_float32(source: Path, path: Path) -> None:
    """The file serves for timing alone: it has no vocabulary, and rotary pairs stay in the checkpoint's order."""
    import gguf

    config = json.loads((source / "config.json").read_text())
    kind, is_gpt2 = config["model_type"], config["model_type"] == "gpt2"
    layers, width, heads = (
        (config["n_layer"], config["n_embd"], config["n_head"])
        if is_gpt2
        else (config["num_hidden_layers"], config["hidden_size"], config["num_attention_heads"])
    )
    writer = gguf.GGUFWriter(path, kind)
    writer.add_block_count(layers)
    writer.add_embedding_length(width)
    writer.add_head_count(heads)
    writer.add_head_count_kv(config.get("num_key_value_heads", heads))
    writer.add_feed_forward_length(config.get("intermediate_size", 4 * width))
    writer.add_context_length(config["n_positions" if is_gpt2 else "max_position_embeddings"])
    (writer.add_layer_norm_eps if is_gpt2 else writer.add_layer_norm_rms_eps)(1e-5)
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[kind.upper()], layers)
    for name, weight in _weights(source):
        if renamed := names.get_name(name, try_suffixes=(".weight", ".bias")):
            writer.add_tensor(renamed, np.ascontiguousarray(weight.T if is_gpt2 and ".c_" in name else weight))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _weights(source: Path) -> Iterator[tuple[str, NDArray[Any]]]:
    from safetensors.torch import load_file

    for name, weight in load_file(source / "model.safetensors").items():
        if not name.endswith((".attn.bias", ".attn.masked_bias")):  # GPT-2's stored masks
            yield name, weight.float().numpy()


def features(programs: Path) -> str:
    """Return the instruction sets that the build uses. conda-forge's has no AVX."""
    library = next(programs.parent.glob("*/libllama.so"), None)
    if library is None:
        return "unknown, as libllama.so is not beside it"
    script = "import ctypes, sys; info = ctypes.CDLL(sys.argv[1]).llama_print_system_info\n"
    script += "info.restype = ctypes.c_char_p; print(info())"
    output = subprocess.run([sys.executable, "-c", script, library], capture_output=True, text=True).stdout
    return ", ".join(re.findall(r"(\w+) = 1", output)) or "unknown"


def bench(
    programs: Path, model: Path, threads: int, rounds: int, prompt: int = 0, steps: int = 0, depth: int = 0
) -> tuple[list[float], int]:
    """Return the seconds of the prompt or of one step in each round, and the peak memory, at the faster attention."""
    flags = {"-m": model, "-t": threads, "-r": rounds, "-p": prompt, "-n": steps, "-d": depth, "-ngl": 0, "-o": "json"}
    command = [programs / "llama-bench", *(str(word) for flag in flags.items() for word in flag)]
    runs = [_run([*command, "--flash-attn", setting], max(steps, 1)) for setting in "01"]
    return min(runs, key=lambda run: median(run[0]))


def _run(command: list[str | Path], count: int) -> tuple[list[float], int]:
    memory = 0
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        while process.returncode is None:
            memory = max(memory, peak_bytes(process.pid))
            with suppress(subprocess.TimeoutExpired):
                output, errors = process.communicate(timeout=0.1)
    if process.returncode:
        raise SystemExit(f"llama-bench failed:\n{errors[-2000:]}")
    (result,) = json.loads(output)
    return [nanoseconds / 1e9 / count for nanoseconds in result["samples_ns"]], memory
