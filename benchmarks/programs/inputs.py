"""What the programs work on: a page, a folder of files and recordings, all made from one paragraph."""

import csv
import inspect
import io
import json
import pickle
import plistlib
import re
import shutil
import sqlite3
import ssl
import textwrap
from collections.abc import Sequence
from contextlib import closing
from email.message import EmailMessage
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

PARAGRAPH = (
    "A violin begins as two wedges of spruce and maple. "
    "The maker joins them, draws the outline, and carves the arch with gouges that grow smaller as the week goes on. "
    "Then comes the slow part. "
    "She holds each plate to her ear, taps it with a knuckle, and takes away a shaving wherever the note is too high. "
    "Nobody can put the wood back. "
    "When the body is closed and the varnish has dried, a small post is stood inside, under one foot of the bridge, "
    "and moving it by the width of a hair changes the voice of the whole instrument."
)
SENTENCES = re.split(r"(?<=\.) ", PARAGRAPH)
_PRICES = ("Invoice 2041", "Spruce top: 85.00", "Maple back and ribs: 240.50", "Strings: 62.25", "Total: 387.75")
SPEECH_RATE = 16_000
_RECORDING_SECONDS = (20, 45, 8, 120, 70)


def page_lines() -> list[str]:
    return ["The Workshop", *(line for sentence in SENTENCES for line in textwrap.wrap(sentence, 56)), *_PRICES]


def page() -> Image.Image:
    """A5 at 150 dots to the inch, in the font that Pillow carries."""
    image = Image.new("RGB", (874, 1240), "white")
    for number, line in enumerate(page_lines()):
        font = ImageFont.load_default(26 if number else 40)
        ImageDraw.Draw(image).text((80, 100 + 56 * number), line, "black", font, "ls")
    return image


def write_files(folder: Path) -> None:
    """Write some forty files of text, code, data, images and archives."""
    random, words = np.random.default_rng(0), re.findall(r"\w+", PARAGRAPH)
    rows = [{"word": word, "length": len(word), "weight": round(random.random(), 3)} for word in words]
    message = EmailMessage()
    message["From"], message["To"], message["Subject"] = "maker@example.com", "player@example.com", "Your violin"
    message.set_content(PARAGRAPH)
    csv.writer(table := io.StringIO()).writerows([rows[0], *(row.values() for row in rows)])

    def each(line: str) -> str:
        return "".join(line.format(**row) + "\n" for row in rows)

    texts = {
        "txt": PARAGRAPH,
        "md": "# Notes\n\n" + "".join(f"## Step\n\n- **{line}** See [the plan](plan.md).\n\n" for line in SENTENCES),
        "html": f"<!DOCTYPE html>\n<html><body><ul>\n{each('<li>{word}</li>')}</ul></body></html>\n",
        "xml": f"<?xml version='1.0'?>\n<words>\n{each('<word length={length!r}>{word}</word>')}</words>\n",
        "json": json.dumps(rows, indent=2),
        "jsonl": "\n".join(map(json.dumps, rows)),
        "csv": table.getvalue(),
        "yaml": each("- word: {word}\n  weight: {weight}"),
        "toml": each('[[words]]\nword = "{word}"\nweight = {weight}\n'),
        "ini": each("[{word}]\nlength={length}"),
        "sql": each("INSERT INTO words (word, weight) VALUES ('{word}', {weight});"),
        "css": each(".{word} {{ margin: {length}px; opacity: {weight}; }}"),
        "js": each("export const {word} = (x) => console.log(x * {weight});"),
        "c": "#include <stdio.h>\n" + each('static void {word}(int x) {{ printf("%d", x + {length}); }}'),
        "sh": "#!/bin/sh\nset -e\n" + each('if [ -f "$HOME/{word}" ]; then echo {length}; fi'),
        "py": inspect.getsource(write_files),
        "pem": ssl.DER_cert_to_PEM_cert(random.bytes(900)),
        "eml": message.as_string(),
    }
    (text_folder := folder / "text").mkdir(parents=True)
    for suffix, text in texts.items():
        (text_folder / f"words.{suffix}").write_text(text)
    for kind in ("zip", "tar", "gztar", "bztar", "xztar"):
        shutil.make_archive(str(folder / "words"), kind, text_folder)
    image = page().reduce(4)
    for suffix in ("png", "jpg", "gif", "bmp", "tiff", "webp", "ico", "pdf", "tga"):
        image.save(folder / f"page.{suffix}")
    np.save(folder / "numbers.npy", random.random(500))
    np.savez(folder / "numbers.npz", random.random(500))
    (folder / "words.pickle").write_bytes(pickle.dumps(rows))
    (folder / "words.plist").write_bytes(plistlib.dumps(rows, fmt=plistlib.FMT_BINARY))
    (folder / "noise.bin").write_bytes(random.bytes(5000))
    with closing(sqlite3.connect(folder / "words.sqlite")) as database:
        database.executescript("CREATE TABLE words (word, weight);" + texts["sql"])


def recordings(sentences: Sequence[NDArray[np.float32]], rate: int) -> list[NDArray[np.float32]]:
    """Return recordings of several lengths, in which the spoken sentences alternate with pauses, over faint noise."""
    random, made = np.random.default_rng(0), []
    for seconds in _RECORDING_SECONDS:
        parts: list[NDArray[np.floating]] = []
        while sum(map(len, parts)) < seconds * rate:
            parts += [np.zeros(int(random.uniform(0.5, 5) * rate)), sentences[random.integers(len(sentences))] / 2]
        whole, times = np.concatenate(parts), np.arange(seconds * SPEECH_RATE) * (rate / SPEECH_RATE)
        made.append(np.float32(np.interp(times, np.arange(len(whole)), whole) + random.normal(0, 0.002, len(times))))
    return made
