"""Names from a model as they appear in messages."""

import json
from collections.abc import Iterable

import onnx

_LONGEST_NAME = 120


def quoted(name: object) -> str:
    """In quotes, with whatever a terminal might act on escaped."""
    text = str(name)
    text = text if len(text) <= _LONGEST_NAME else f"...{text[-_LONGEST_NAME:]}"
    return json.dumps(text, ensure_ascii=not text.isprintable())


def plain(name: object) -> str:
    """Without quotes, unless it needs them."""
    text = quoted(name)
    return text[1:-1] if text[1:-1] == name != "" else text


def listed(names: Iterable[object], most: int = 20) -> str:
    every = [quoted(name) for name in names]
    rest = f" and {len(every) - most} more" if len(every) > most else ""
    return ", ".join(every[:most]) + rest or "none"


def node_name(node: onnx.NodeProto) -> str:
    return as_text(node.name or next(filter(None, node.output), ""))


def as_text(name: str | bytes) -> str:
    """Protobuf gives bytes for a name that is not UTF-8."""
    return name if isinstance(name, str) else name.decode(errors="backslashreplace")
