"""Lifts large tensors' bytes out of a model's file, so that protobuf never holds them and they are in memory once."""

import os
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

# Tensors' bytes, by the token that stands in their `raw_data`.
Lifted = dict[bytes, NDArray[np.uint8]]

FEWEST_LIFTED = 1 << 14  # bytes

# The fields that lead to a tensor's bytes: by the kind of message and the field's number, the kind that it holds.
_FIELDS = {
    "model": {7: "graph"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph"},
    "tensor": {9: "raw_data"},
}
_VARINT, _DELIMITED = 0, 2  # wire types
_FIXED_BYTES = {1: 8, 5: 4}  # by wire type
_DEEPEST, _LONGEST_LENGTH = 100, 5  # as in protobuf's parser
# The scan is far slower than that parser, so it leaves the rest of a message to it after so many fields.
_MOST_GRAPH_FIELDS, _MOST_FIELDS = 1 << 20, 1 << 10


def lift_tensors(file: BinaryIO, size: int) -> tuple[bytes, Lifted]:
    """Return a model's message with a token for each large tensor's bytes, and those bytes."""
    lifted: Lifted = {}

    def copied(start: int, end: int) -> bytes:
        file.seek(start)
        return file.read(end - start)

    def rewritten(kind: str, start: int, end: int, depth: int) -> bytes:
        if kind == "raw_data":
            file.seek(start)
            lifted[token := os.urandom(16)] = np.fromfile(file, np.uint8, end - start)
            return token
        most = _MOST_GRAPH_FIELDS if kind == "graph" else _MOST_FIELDS
        try:
            fields = list(_large_fields(file, start, end, most)) if depth < _DEEPEST else []
        except ValueError:  # protobuf's parser decides whether it is damaged
            fields = []
        pieces = []
        for number, length_at, first, last in fields:
            if inner := _FIELDS[kind].get(number):
                content = rewritten(inner, first, last, depth + 1)
                pieces += [copied(start, length_at), _encoded(len(content)), content]
                start = last
        return b"".join([*pieces, copied(start, end)])

    return rewritten("model", 0, size, 0), lifted


def _large_fields(file: BinaryIO, start: int, end: int, most: int) -> Iterator[tuple[int, int, int, int]]:
    """Yield the large ones of a message's first fields: the number, where the length is, and the content's two ends."""
    for _ in range(most):
        if start == end:
            return
        file.seek(start)
        number, wire_type = divmod(_varint(file), 8)
        if number == 0:  # as in the zeros that an interrupted download leaves
            raise ValueError("a field has no number")
        length_at = file.tell()
        if wire_type in (_VARINT, _DELIMITED):
            length = _varint(file) * (wire_type == _DELIMITED)
        elif (length := _FIXED_BYTES.get(wire_type, 0)) == 0:
            raise ValueError("a field has an unknown type")
        if (start := file.tell() + length) > end:
            raise ValueError("a field runs past its message")
        if length >= FEWEST_LIFTED:
            if start - length - length_at > _LONGEST_LENGTH:  # written anew, it would hide the damage
                raise ValueError("a length has too many bytes")
            yield number, length_at, start - length, start


def _varint(file: BinaryIO) -> int:
    number = 0
    for shift in range(0, 64, 7):
        (byte,) = file.read(1)  # a ValueError at the file's end
        number |= (byte & 0x7F) << shift
        if byte < 0x80:
            return number
    raise ValueError("a number has no end")


def _encoded(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _encoded(number >> 7)
