"""What a page tells its reader to type, and which of that cannot be run here."""

import ast
import re
import shlex
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from tests.docs.pages import blocks

# Anything but these is never reached for, since a page's addresses are made up.
_DEVICES_HERE = ("local", "qemu")
_COMMANDS_NOT_RUN = {
    "demo": "takes 30 s",
    "check": "takes 1 min",
    "serve": "needs a farm",
    "tracker": "needs a farm",
}
_PROMPT = re.compile(r"(\w*)\$ ")


@dataclass(frozen=True)
class Step:
    language: str
    text: str  # one command, or a whole block of Python or C
    line: int
    machine: str = ""  # the one that a prompt names

    @property
    def words(self):
        return shlex.split(self.text, comments=True)

    @property
    def program(self):
        return self.text.split()[0] if self.language == "sh" else None

    def values(self, *flags):
        words = [part for word in self.words for part in (word.split("=", 1) if word.startswith("--") else [word])]
        return [value for flag, value in pairwise(words) if flag in flags]

    @property
    def obstacle(self):
        """Why this is only parsed, or None if it is run."""
        if self.language == "python":
            return _python_obstacle(self.text)
        if self.program != "luthier":
            return None
        if self.machine or self.values("--tracker"):
            return "needs a farm"
        if self.words[1] in _COMMANDS_NOT_RUN:
            return _COMMANDS_NOT_RUN[self.words[1]]
        for device in self.values("--device"):
            if (kind := device.partition(":")[0]) not in _DEVICES_HERE:
                return f"needs {kind}"
        if self.words[1] == "tune" and not set(self.values("--precision")) <= _precisions_here():
            return "needs 16-bit floats"
        return None


def _precisions_here():
    return {"f32", "bf16"} if "avx512_bf16" in Path("/proc/cpuinfo").read_text() else {"f32"}


def _python_obstacle(text):
    constants = [node.value for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Constant)]
    if ... in constants:
        return "is a sketch"
    if any(isinstance(each, str) and re.match(r"adb\b|ssh:|key:", each) for each in constants):
        return "needs a device"
    return "needs PyTorch on a GPU" if "torch.cuda." in text else None


def steps(text):
    for block in blocks(text):
        if block.language in ("python", "c"):
            yield Step(block.language, block.text, block.line)
        elif block.language == "sh":
            for found in re.finditer(r"(?:.*\\\n)*.*\S.*", block.text):
                line = found[0].replace("\\\n", " ").strip().removesuffix(" &")
                prompt, number = _PROMPT.match(line), block.line + block.text.count("\n", 0, found.start())
                yield Step("sh", line[prompt.end() :], number, prompt[1]) if prompt else Step("sh", line, number)
