"""What generate.py and transcribe.py share: from a model's name to an ONNX file, and from that to a library."""

import hashlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path

import luthier

CACHE = user_cache_path("luthier-examples")
# Optimum needs an older transformers than most environments have, so it gets a folder of its own.
OPTIMUM = ("optimum-onnx==0.1.0", "optimum==2.1.0", "transformers==4.57.6", "tokenizers==0.22.2")
OPTIMUM += ("huggingface-hub==0.36.2",)
EXPORT = """
import sys
from optimum.exporters.onnx import main_export
main_export(sys.argv[1], output=sys.argv[2], task=sys.argv[3], do_validation=False)
"""
GENERATION, TRANSCRIPTION = "text-generation-with-past", "automatic-speech-recognition-with-past"
LONGEST_RUN = 256  # tokens; a longer prompt goes in pieces


def python(*arguments: object, **variables: str) -> None:
    """Run another Python, whose output is shown only if it fails."""
    environment = {**os.environ, "HF_HUB_DISABLE_TELEMETRY": "1", "ORT_DISABLE_TELEMETRY": "1", **variables}
    done = subprocess.run([sys.executable, *map(str, arguments)], env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit("error: that failed, and its output ended with:\n" + "\n".join(done.stderr.splitlines()[-6:]))


def cached(folder: Path, doing: str, fill: Callable[[Path], object]) -> Path:
    """Return the folder, filled on first use. An interrupted attempt leaves nothing behind."""
    if not folder.is_dir():
        print(f"{doing}, once, into {folder}", file=sys.stderr)
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            (unfinished := Path(scratch) / folder.name).mkdir()
            fill(unfinished)
            if not folder.is_dir():  # another process may have been quicker
                unfinished.rename(folder)
    return folder


def digest(files: Iterable[Path], *settings: object) -> str:
    """Return a short name that changes when one of the files or settings does."""
    stamps = sorted((str(file.resolve()), file.stat().st_mtime_ns) for file in files if file.is_file())
    return hashlib.sha256(repr((stamps, settings)).encode()).hexdigest()[:12]


def installed(*packages: str) -> Path:
    """Return a folder with just these packages. The environment stays as it is."""
    install = ["-m", "pip", "install", "--no-deps", *packages, "--target"]
    folder = CACHE / "tools" / digest([], packages, sys.version_info[:2])
    return cached(folder, f"installing {packages[0]}", lambda target: python(*install, target))


def onnx_file(model: str, task: str, *names: str) -> Path:
    """Return the first of these files of a model: a name on the hub, a folder, or the file itself."""
    path = Path(model)
    if path.is_file() and path.suffix == ".onnx":
        return path
    if path.is_file() or (not path.exists() and (path.suffix == ".onnx" or path.is_absolute())):
        sys.exit(f"error: {model} is no folder or .onnx file; give one, or a name such as openai/whisper-tiny")
    if not any(path.glob("*.onnx")) and not any(path.glob("onnx/*.onnx")):
        if path.is_dir() and not (path / "config.json").is_file():
            sys.exit(f"error: {model} has neither an .onnx file nor a config.json; give a model's own folder")

        def export(output: Path) -> None:
            if not find_spec("torch"):
                sys.exit("error: exporting needs torch: pip install -e '.[examples]'")
            python("-c", EXPORT, model, output, task, PYTHONPATH=str(installed(*OPTIMUM)))

        name = f"{path.resolve().name}-{digest(path.glob('*'), task, '' if path.exists() else model)}"
        path = cached(CACHE / "exports" / name, f"exporting {model}", export)
    found = [folder / name for name in names for folder in (path, path / "onnx") if (folder / name).is_file()]
    return found[0] if found else sys.exit(f"error: {path} has no {' or '.join(names)}; name the .onnx file itself")


def beside(source: Path, name: str) -> Path:
    """Return the path of a file that goes with an ONNX file. The hub's repositories keep those one folder up."""
    return source.parent.parent / name if source.parent.name == "onnx" else source.parent / name


def needed(source: Path, name: str) -> Path:
    """Return such a file, or stop if it is missing."""
    file = beside(source, name)
    return file if file.is_file() else sys.exit(f"error: {file} is missing; copy it from the model's repository")


def settings(source: Path) -> dict[str, Any]:
    """Return the model's configuration, from whichever of the usual files it has."""
    merged: dict[str, Any] = {}
    for name in ("tokenizer_config", "genai_config", "config", "generation_config"):
        if (file := beside(source, f"{name}.json")).is_file():
            merged |= json.loads(file.read_bytes())
    genai = merged.get("model", {})
    return {**genai, **genai.get("decoder", {}), **merged}


def positions(source: Path, most: int) -> int:
    """Return how many tokens the model can hold, up to `most`."""
    names = ("max_position_embeddings", "n_positions", "max_target_positions", "context_length")
    return min([most, *filter(None, map(settings(source).get, names))])


def ranges(source: Path, context: int, longest_run: int = LONGEST_RUN) -> dict[str, Any]:
    """Return `dims` for one sequence of up to `context` tokens. Exporters name them as they like, so go by place."""
    import onnx

    config, dims = settings(source), {}
    for tensor in onnx.load(source, load_external_data=False).graph.input:
        if tensor.name in ("input_ids", "position_ids"):
            axes = [1, (1, min(longest_run, context))]
        elif tensor.name == "attention_mask":
            axes = [1, (1, context)]
        elif tensor.name == "input_features":
            axes = [1, config.get("num_mel_bins"), 2 * config["max_source_positions"]]
        elif tensor.name == "encoder_hidden_states":
            axes = [1, config["max_source_positions"]]
        else:  # a cache: batch, heads, tokens, head size
            length = config["max_source_positions"] if ".encoder." in tensor.name else (0, context)
            axes = [1, config.get("num_key_value_heads"), length, config.get("head_size", config.get("head_dim"))]
        for axis, extent in zip(tensor.type.tensor_type.shape.dim, axes, strict=False):
            if axis.dim_param and extent:
                dims.setdefault(axis.dim_param, extent)
    return dims


def load(source: Path, folder: Path, context: int, longest_run: int = LONGEST_RUN, state: str | None = "auto") -> Any:
    """Open the file's library, which is compiled on first use and keeps the caches as its state."""

    def build(output: Path) -> None:
        luthier.compile(source, output / "model.so", dims=ranges(source, context, longest_run), state=state)

    key = digest(source.parent.glob(f"{source.name}*"), context, longest_run, luthier.__version__)
    return luthier.load(cached(folder / f"{source.stem}-{key}", f"compiling {source.name}", build) / "model.so")
