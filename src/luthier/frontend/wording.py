"""Names from a model as they appear in messages."""

import onnx

from luthier.errors import listed, quoted

__all__ = ["as_text", "listed", "node_name", "plain", "quoted"]


def plain(name: object) -> str:
    """Without quotes, unless it needs them."""
    text = quoted(name)
    return text[1:-1] if text[1:-1] == name != "" else text


def node_name(node: onnx.NodeProto) -> str:
    return as_text(node.name or next(filter(None, node.output), ""))


def as_text(name: str | bytes) -> str:
    """Protobuf gives bytes for a name that is not UTF-8."""
    return name if isinstance(name, str) else name.decode(errors="backslashreplace")
