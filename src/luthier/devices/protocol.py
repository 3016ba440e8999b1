"""The agent's frames, and the encoding of a message in one. messages.py has the messages' schemas.

A frame is "LTHR", a 16-bit version, a 16-bit kind and a 64-bit length, then that many bytes, all little-endian.
A message is its fields in order: 64-bit integers, 64-bit reals, and strings and tuples that start with their length.
Each request gets one answer or one refusal, and before that a `BUSY` frame about every second.
"""

import struct
from collections.abc import Callable, Iterator
from dataclasses import replace
from enum import IntEnum
from functools import cache
from typing import Any, TypeVar, get_args

import msgspec
from msgspec import inspect

from luthier.devices.jobs import Coldness, Job
from luthier.library.program import Module

MAGIC = b"LTHR"
VERSION = 7
LARGEST_PAYLOAD = 1 << 33  # the agent's limit too
HEADER = struct.Struct("<4sHHQ")

_INTEGER, _REAL = struct.Struct("<q"), struct.Struct("<d")
_PLACES = {"module": -1, "reference": 1}  # the agent wants a job's module first, and a problem's reference last
_type_info: Callable[[type], inspect.Type] = cache(inspect.type_info)

Message = TypeVar("Message")


class Kind(IntEnum):
    HELLO = 1
    BATCH = 2
    MODEL = 3
    PEAK = 4
    ANSWER = 5
    REFUSAL = 6
    BUSY = 7
    READ = 8
    KEEP = 9
    RUN = 10
    GPU = 11


class Garbled(Exception):
    """What came back is not an answer in this protocol."""


def frame(kind: int, payload: bytes = b"") -> bytes:
    return HEADER.pack(MAGIC, VERSION, kind, len(payload)) + payload


def encode(message: object) -> bytes:
    """Return the payload of a message, whose class is its schema."""
    return b"".join(_parts(message, _type_info(type(message))))


def _parts(value: Any, schema: inspect.Type) -> Iterator[bytes]:
    match schema:
        case inspect.FloatType():
            yield _REAL.pack(value)
        case inspect.StrType() | inspect.BytesType():
            data = value.encode(errors="surrogateescape") if isinstance(value, str) else value
            yield from (_INTEGER.pack(len(data)), data)
        case inspect.VarTupleType():
            yield _INTEGER.pack(len(value))
            for item in value:
                yield from _parts(item, schema.item_type)
        case inspect.LiteralType():
            yield _INTEGER.pack(get_args(Coldness).index(value))
        case inspect.UnionType() if value is not None:
            yield from _parts(value, schema.types[0])
        case inspect.StructType() | inspect.DataclassType():
            if isinstance(value, Job):
                labels = value.labels or (0,) * len(value.sizes)
                value = replace(value, module=value.module or Module(b""), labels=labels)
            for field in sorted(schema.fields, key=lambda field: _PLACES.get(field.name, 0)):
                yield from _parts(getattr(value, field.name), field.type)
        case _:  # an integer, a boolean or None
            yield _INTEGER.pack(0 if value is None else value)


class Reader:
    """Takes messages from the front of a payload."""

    def __init__(self, payload: bytes) -> None:
        self._rest = memoryview(payload)

    def read(self, schema: type[Message], **known: object) -> Message:
        """Return the next message, or raise Garbled. `known` has its first fields, if the agent does not send them."""
        try:
            return msgspec.convert(self._value(_type_info(schema), **known), schema)
        except msgspec.ValidationError as error:
            raise Garbled(f"its answer has an impossible value: {error}") from None

    def _value(self, schema: inspect.Type, /, **known: object) -> Any:
        match schema:
            case inspect.FloatType():
                # A coarse clock may not have moved, and a time must be fit to divide by.
                return _REAL.unpack(self._take(8))[0] or schema.ge or 0.0
            case inspect.StrType():
                return self._take(self._count()).decode(errors="replace")
            case inspect.BytesType():
                return self._take(self._count())
            case inspect.VarTupleType():
                return [self._value(schema.item_type) for _ in range(self._count())]
            case inspect.StructType() | inspect.DataclassType():
                return known | {field.name: self._value(field.type) for field in schema.fields[len(known) :]}
        (number,) = _INTEGER.unpack(self._take(8))
        return bool(number) if isinstance(schema, inspect.BoolType) else number

    def _count(self) -> int:
        if (count := int.from_bytes(self._take(8), "little")) > len(self._rest):
            raise Garbled("its answer is cut short")
        return count

    def _take(self, size: int) -> bytes:
        if size > len(self._rest):
            raise Garbled("its answer is cut short")
        taken, self._rest = self._rest[:size], self._rest[size:]
        return bytes(taken)
