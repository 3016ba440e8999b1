"""Reads a model's file, and identifies the common files that are not ONNX models."""

from pathlib import Path

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]

from luthier.errors import ModelError
from luthier.frontend.lifting import Lifted, lift_tensors
from luthier.frontend.wording import plain

EXPORT_AGAIN = "export the model again, and check it with onnx.checker.check_model"
_FETCH_AGAIN = "download or export the model again"
_EXPORT_FROM_TORCH = "load it in PyTorch and export it with torch.onnx.export"
_LARGEST_FILE = 2**31 - 1


def read_onnx(path: Path) -> tuple[onnx.ModelProto, Lifted]:
    """Return the model, and its large tensors' bytes, which only a `TensorReader` can put back."""
    name = plain(str(path))
    try:
        with path.open("rb") as file:
            head = file.read(1024)
            if known := _other_format(head):
                raise ModelError(f"{name} is {known[0]}, not an ONNX model", known[1])
            if (size := path.stat().st_size) > _LARGEST_FILE:
                raise ModelError(f"{name} is over 2 GB, which no ONNX file can be", "save it with external data")
            content, lifted = lift_tensors(file, size)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise ModelError(f"cannot read {name}: {reason}", "give the path of an .onnx file") from None
    try:
        model: onnx.ModelProto = onnx.ModelProto.FromString(content)
    except DecodeError:
        model = onnx.ModelProto()
    if model.HasField("graph"):
        return model, lifted
    if head.startswith(b"\x08"):  # the IR version, with which every model starts
        raise ModelError(f"{name} is a truncated or damaged ONNX model ({size:,} bytes)", _FETCH_AGAIN)
    raise ModelError(f"{name} is not an ONNX model", "export or convert the model to ONNX")


def _other_format(head: bytes) -> tuple[str, str] | None:
    """Return the name of a known format that starts with these bytes, and a hint on what to do with it."""
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if not head:
        return "an empty file", _FETCH_AGAIN
    if text.startswith(b"version https://git-lfs"):
        return "a Git LFS pointer", "run `git lfs pull` in its repository to fetch the real file"
    if text.startswith((b"<!doctype html", b"<html", b"<head", b"<body")):
        return "an HTML page", "download the raw file, not the page that shows it"
    if head.startswith(b"PK\x03\x04"):
        if b".pkl" in head or b"/data/" in head:
            return "a PyTorch checkpoint", _EXPORT_FROM_TORCH
        return "a zip archive", "unpack it, and give the .onnx file inside"
    if head.startswith((b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")):
        return "a Python pickle, such as a PyTorch checkpoint", _EXPORT_FROM_TORCH
    if head.startswith(b"\x1f\x8b"):
        return "a gzip archive", "unpack it, and give the .onnx file inside"
    if head.startswith(b"\x89HDF"):
        return "an HDF5 file, such as a Keras model", "convert it with tf2onnx"
    if head[4:8] == b"TFL3":
        return "a TensorFlow Lite model", "convert it with tf2onnx"
    if head[4:8] == b"ORTM":
        return "a model in ONNX Runtime's own format", "give the .onnx file that it was made from"
    if head[5:10] == b'\0\0\0{"':
        return "a safetensors file, which holds weights alone", _EXPORT_FROM_TORCH
    return None
