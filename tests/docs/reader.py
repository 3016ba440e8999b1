"""Follows a page in the current folder, as a reader would who has a small model and little time."""

import ast
import json
import re
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx

import luthier
from luthier.cli.flags import read_shapes
from luthier.options.dims import as_dims
from tests.cli.commands import succeeds
from tests.deployment.programs import WARNINGS, output_of
from tests.docs.models import (
    IMAGE_AXES,
    decoder_model,
    encoder_model,
    image_model,
    merged_model,
    model_with_dims,
    model_with_inputs,
)
from tests.docs.pages import CHECKOUT
from tests.docs.steps import steps
from tests.emulation import opencl, program
from tests.gpu.cuda_stand_in import need_nvrtc
from tests.graph.quantised_models import quantise
from tests.records.test_autotvm import line as autotvm_line

TRIALS = 1
# What a fragment of C may take for granted.
_SURROUNDINGS = """
#include "libfragment.h"
typedef struct AAsset AAsset;
enum { AASSET_MODE_BUFFER };
void *env, *assets, *AAssetManager_fromJava(void *, void *);
AAsset *AAssetManager_open(void *, const char *, int);
const void *AAsset_getBuffer(AAsset *);
int64_t AAsset_getLength64(AAsset *);
const char *app_cache;
"""


def with_few_trials(text):
    """The block's code, with a budget in trials on each call that tunes."""
    tree = ast.parse(text)
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2] in ("tune", "tune_tasks"):
            others = [each for each in node.keywords if each.arg != "trials"]
            node.keywords = [*others, ast.keyword("trials", ast.Constant(TRIALS))]
    return compile(ast.fix_missing_locations(tree), "<block>", "exec")


def supply_model(name, shapes=None, dims=()):
    if Path(name).exists():
        return
    if name == "decoder.onnx":
        case = decoder_model()
    elif name == "onnx/model.onnx":
        Path("onnx").mkdir()
        case = encoder_model()
    elif name == "decoder_model_merged.onnx":
        case = merged_model()
    elif shapes and set(shapes) - {"", "x"}:
        case = model_with_inputs({key: each[0] for key, each in shapes.items()})
    elif set(dims) - set(IMAGE_AXES):
        case = model_with_dims(dims)
    else:
        case = image_model(int("retrained" in name), dims)
    if "int8" in name:
        quantise(case, name)
    else:
        onnx.save(case.model, name)


@cache
def earlier_records():
    with TemporaryDirectory() as folder:
        return luthier.tune(image_model().model, Path(folder, "model.so"), trials=TRIALS).records.read_bytes()


class Reader:
    def __init__(self):
        self._unmade = set()  # the words of the commands that could not be run
        self.image = image_model().inputs["x"]
        # What a fragment of Python may take for granted.
        self.names = {"luthier": luthier, "numpy": np, "np": np, "image": self.image, "model": image_model().model}
        self.names |= {"n": 4, "x": luthier.te.placeholder((4,))}

    def pass_over(self, step):
        self._unmade |= set(step.text.split())

    def follow(self, step):
        if step.language == "python":
            self._python(step.text)
        elif step.language == "c":
            self._c(step.text)
        elif step.program == "luthier":
            self._luthier(step)
        elif step.program == "cc":
            self._cc(step)

    def _luthier(self, step):
        words, targets = step.words[1:], " ".join(step.values("--target"))
        if "opencl" in targets:
            opencl()
        if "cuda" in targets:
            need_nvrtc()
        for name in words:
            if name not in step.values("-o", "--output"):
                self._supply(name, step)
        # The last of two values counts, and the page's own --time is still read.
        succeeds(*words, *{"tune": ["--trials", TRIALS], "bench": ["--repeat", 2]}.get(words[0], []))
        for name in step.values("-o", "--output"):
            assert Path(name).stat().st_size

    def _supply(self, name, step):
        suffix = Path(name).suffix
        if suffix == ".onnx":
            supply_model(name, read_shapes(step.values("--shape")), as_dims(step.values("--dim"), "--dim"))
        elif name in step.values("--input") and not Path(name).exists():
            np.savez(name, x=self.image) if suffix == ".npz" else np.save(name, self.image)
        elif suffix == ".log":
            Path(name).write_text(json.dumps(autotvm_line()))
        elif suffix == ".so" and self._is_owed(name):
            luthier.compile(image_model().model, name, weights="separate" if step.values("--for") else "embed")
        elif suffix == ".jsonl" and step.words[1] != "tune" and self._is_owed(name):
            Path(name).write_bytes(earlier_records())

    def _is_owed(self, name):
        """A page may begin with a library or records that it never made. After that, an unknown name is a mistake."""
        is_first = not any(Path().glob(f"*{Path(name).suffix}"))
        return is_first or (name in self._unmade and not Path(name).exists())

    def _python(self, text):
        for name in re.findall(r'"([\w./]+\.onnx)"', text):
            supply_model(name)
        exec(with_few_trials(text), self.names)

    def _c(self, text):
        if "int main(" in text:
            Path("main.c").write_text(text)
            for stem in re.findall(r'#include "(\w+)\.h"', text):
                if not Path(f"{stem}.h").exists():
                    luthier.compile(image_model().model, f"{stem}.so")
            self._check_c("main.c")
        else:
            if not Path("libfragment.h").exists():
                luthier.compile(image_model().model, "libfragment.so")
            Path("fragment.c").write_text(f"{_SURROUNDINGS}void *fragment(void) {{\n{text}return NULL;\n}}\n")
            self._check_c("fragment.c", "-Wno-unused")

    def _check_c(self, *arguments):
        output_of([program("cc"), *WARNINGS, "-std=c99", "-pedantic", "-fsyntax-only", *arguments], ".")

    def _cc(self, step):
        """Links and runs. A page with no program of its own gets that of the C interface."""
        if not Path("main.c").exists():
            page = (CHECKOUT / "docs" / "c-interface.md").read_text()
            self._c(next(each.text for each in steps(page) if each.language == "c"))
        program("cc")
        output_of(step.words, ".")
        assert output_of([f"./{step.values('-o')[0]}"], ".")
