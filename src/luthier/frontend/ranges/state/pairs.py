"""Pairs inputs with the outputs that feed them: as --state says, or by the names that exporters give them."""

import json
import re
import shlex
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from luthier.errors import ModelError, flag_name, listed, quoted
from luthier.frontend.importing import ParsedModel

# The pattern of an input's name, and its output's.
_USUAL_NAMES = (
    (r"past_key_values(.*)", r"present\1"),
    (r"(.*)past(.*)", r"\1present\2"),
    (r"(.*)[_.]in(?:put)?([_.]?\d*)", r"\1_out\2"),
    (r"(.*)[_.]in(?:put)?([_.]?\d*)", r"\1_output\2"),
    (r"(.*)\.in(.*)", r"\1.out\2"),
    (r"in((?:put)?_.+)", r"out\1"),
    *((r"(h|c|state)_?0?", rf"\1{suffix}") for suffix in ("n", "N", "_n")),
    *((r"(.+)", rf"{prefix}_\1") for prefix in ("output", "out", "new", "next")),
    *((r"(.+)", rf"\1_{suffix}") for suffix in ("out", "new", "next")),
)
_CACHE = r"past|cache"
_DATA = r"audio|wave|speech|signal|spec|mic|mix|frame|image|token|ids|mask"  # as in audio_in and audio_out


def is_cache_name(name: str) -> bool:
    return bool(re.search(_CACHE, name.lower()))


def usual_pairs(model: ParsedModel, consts: Collection[str]) -> dict[str, str]:
    """Return the outputs by input that are named as exporters name state."""
    inputs, outputs = [name for name in model.inputs if name not in consts], {info.name for info in model.graph.output}
    pairs: dict[str, str] = {}
    for name in inputs:
        if is_cache_name(name) or "state" in name.lower() or not re.search(_DATA, name.lower()):
            found = (match.expand(form) for pattern, form in _USUAL_NAMES if (match := re.fullmatch(pattern, name)))
            if output := next((output for output in found if output in outputs), None):
                pairs[name] = output
                outputs.remove(output)
    if len(pairs) == len(inputs) > 1 and not is_cache_name(inputs[0]):  # one of them is the model's real input
        del pairs[inputs[0]]
    return pairs


def named_caches(model: ParsedModel, consts: Collection[str]) -> dict[str, str]:
    return {source: result for source, result in usual_pairs(model, consts).items() if is_cache_name(source)}


def state_and_caches(model: ParsedModel, consts: Collection[str]) -> dict[str, str]:
    """Return the pairs of the state, and those that are named as caches, whether or not the context keeps them."""
    return named_caches(model, consts) | dict(model.state)


def with_state(model: ParsedModel, texts: Sequence[str], consts: Collection[str]) -> ParsedModel:
    """Return the model with the pairs of these --state flags, in the order of its inputs."""
    inputs, outputs = [name for name in model.inputs if name not in consts], [info.name for info in model.graph.output]
    pairs: dict[str, str] = {}
    for source, result in dict.fromkeys(_named(text, inputs, outputs, model.name) for text in texts if text != "auto"):
        if source in pairs or result in pairs.values():
            repeated = f"input {quoted(source)}" if source in pairs else f"output {quoted(result)}"
            raise ModelError(f"--state names {repeated} twice", "pair each input with an output of its own")
        pairs[source] = result
    if "auto" in texts:
        found = usual_pairs(model, consts)
        if not found:
            raise ModelError(
                f"--state auto finds no input of {model.name} that is named like one of its outputs' state",
                f"name each pair, as in --state IN=OUT; {_listing(inputs, outputs)}",
            )
        pairs = {source: result for source, result in found.items() if result not in pairs.values()} | pairs
    return replace(model, state={name: pairs[name] for name in inputs if name in pairs})


def _named(text: str, inputs: Sequence[str], outputs: Sequence[str], model_name: str) -> tuple[str, str]:
    """Split IN=OUT where both sides are names, since a name may hold "=" itself."""
    sources, results = _spellings(inputs), _spellings(outputs)
    splits = list(_splits(text))
    for left, right in splits:
        if left in sources and right in results:
            return sources[left], results[right]
    for left, right in splits:
        if right in sources and left in results:
            flag = shlex.quote(f"{right}={left}")
            raise ModelError(f"--state {quoted(text)} has the output first", f"write it as --state {flag}")
    if "=" not in text:
        raise ModelError(f"cannot read --state {quoted(text)}", "write it as --state IN=OUT, or --state auto")
    left, right = next((split for split in splits if split[0] in sources or split[1] in results), splits[0])
    wrong = f"{quoted(right)}, which is no output" if left in sources else f"{quoted(left)}, which is no input"
    raise ModelError(f"--state names {wrong} of {model_name}", _listing(inputs, outputs))


def _splits(text: str) -> Iterator[tuple[str, str]]:
    for separator in "=:":
        yield from ((text[:at].strip(), text[at + 1 :].strip()) for at, x in enumerate(text) if x == separator)


def _spellings(names: Sequence[str]) -> Mapping[str, str]:
    return {spelt: name for spell in (json.dumps, flag_name, str) for name in names for spelt in [spell(name)]}


def _listing(inputs: Sequence[str], outputs: Sequence[str]) -> str:
    return f"its inputs are {listed(inputs, 8)}, and its outputs are {listed(outputs, 8)}"
