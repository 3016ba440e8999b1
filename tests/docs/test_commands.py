"""Every page's commands and blocks of Python and C. `pytest tests/docs -v -k parsed` lists those that are not run."""

import ast
import re
import shlex
import tomllib
from importlib.util import find_spec

import pytest
import typer

import luthier
from luthier.cli.application import application
from luthier.cli.flags import read_consts, read_shapes
from luthier.options.tuning import TuneOptions
from luthier.target import parse_targets
from luthier.tuning.measure.workers import Workers
from tests.devices.phone import SERIAL, Phone
from tests.docs.pages import CHECKOUT, PAGES, prose
from tests.docs.reader import Reader
from tests.docs.steps import Step, steps
from tests.session.conftest import cache  # noqa: F401 (the pages' sessions must not fill the user's cache)
from tests.template.conftest import _own_registries  # noqa: F401 (the pages register operators and templates)

COMMAND_LINE = typer.main.get_command(application())
TEXTS = {page.name: page.read_text() for page in PAGES}
STEPS = {name: list(steps(text)) for name, text in TEXTS.items()}


def is_run(step):
    return (step.language != "sh" or step.program in ("luthier", "cc")) and not step.obstacle


def cases(wanted):
    return [
        pytest.param(step, id=f"{name}:{step.line} {step.obstacle}")
        for name, page in STEPS.items()
        for step in page
        if wanted(step)
    ]


def subcommand(words):
    command = COMMAND_LINE
    while words and words[0] in getattr(command, "commands", {}):
        command, words = command.commands[words[0]], words[1:]
    return command, words


def flags(command):
    own = {name for parameter in command.params for name in parameter.opts}
    return own.union(*map(flags, getattr(command, "commands", {}).values()))


def parse(step):
    """As far as the real command line gets without a device."""
    command, rest = subcommand(step.words[1:])
    assert not hasattr(command, "commands"), "no such command"
    given = command.make_context("luthier", rest).params
    parse_targets(step.values("--target"), host=given.get("target_host"))
    read_shapes(given.get("shapes"))
    read_consts(given.get("consts"))
    TuneOptions(time=given.get("time"), only=given.get("only"), timeout=given.get("timeout"))
    for device in step.values("--device"):
        assert re.fullmatch(r"(local|adb|qemu)(:\S+)?|(ssh|key):\S+", device)


class SharedWorkers(Workers):
    """One builder process for all the pages, since starting one costs more than all that a run here builds."""

    def close(self):
        pass


@pytest.fixture(scope="module")
def workers():
    yield (shared := SharedWorkers(1))
    Workers.close(shared)


@pytest.fixture
def reader(workers, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("luthier.tuning.measure.builder.Workers", lambda count: workers)
    return Reader()


# The commands of examples.md need the examples' folders, so test_examples.py runs them.
@pytest.mark.parametrize("name", [name for name, page in STEPS.items() if any(map(is_run, page))])
def test_run(name, reader):
    for step in STEPS[name]:
        if step.obstacle:
            reader.pass_over(step)
        elif (name, step.language) != ("examples.md", "sh"):
            print(f"{name}:{step.line}: {step.text}")
            reader.follow(step)


@pytest.mark.parametrize("step", cases(lambda step: step.obstacle))
def test_only_parsed(step):
    if step.language == "sh":
        parse(step)
    else:
        names = [node for node in ast.walk(ast.parse(step.text)) if isinstance(node, ast.Attribute)]
        assert {node.attr for node in names if ast.unparse(node.value) == "luthier"} <= set(dir(luthier))


@pytest.mark.slow
@pytest.mark.parametrize(
    "step", cases(lambda step: step.obstacle == "needs adb" and not re.search("opencl|key:|ssh:", step.text))
)
def test_on_the_stand_in_phone(step, reader, tmp_path, monkeypatch):
    phone = Phone(tmp_path / "phone")
    phone.attach({each.partition(":")[2] or SERIAL: "device" for each in step.values("--device")})
    monkeypatch.setenv("PHONE_ROOT", str(phone.root))
    monkeypatch.setenv("PATH", f"{phone.root}/host", prepend=":")
    if step.words[1] != "tune":
        reader.follow(Step("sh", f"luthier compile model.onnx -o {step.words[2]} --target aarch64-android", 0))
    reader.follow(step)


@pytest.mark.parametrize(
    "line",
    [
        "luthier tunes m.onnx -o m.so --device adb",
        "luthier tune m.onnx --device adb",
        "luthier tune m.onnx -o m.so --device adb --tim 3",
        "luthier tune m.onnx -o m.so --device adb --time soon",
        "luthier tune m.onnx -o m.so --device adb --target vulkan",
        "luthier tune m.onnx -o m.so --device usb",
    ],
)
def test_parsing_finds_mistakes(line):
    (step,) = steps(f"# Page\n\n    {line}\n")
    assert step.obstacle
    with pytest.raises((AssertionError, typer.TyperException, luthier.LuthierError)):
        parse(step)


def test_no_command_is_overlooked():
    for name, text in TEXTS.items():
        found = [step for step in STEPS[name] if step.program == "luthier"]
        assert len(found) == len(re.findall(r"^ *(?:\w*\$ )?luthier [a-z-]", text, re.MULTILINE)), name


@pytest.mark.parametrize("name", TEXTS)
def test_what_the_prose_names_exists(name):
    text = prose(TEXTS[name])
    for mention in re.findall(r"`luthier ([^`]+)`", text):
        command, rest = subcommand(shlex.split(mention))
        assert command is not COMMAND_LINE or rest[0].startswith("-"), mention
        assert {word for word in rest if word.startswith("-")} <= flags(command) | {"--help"}, mention
    for word in set(re.findall(r"`luthier\.(\w+)[`(.]", text)) - {"calibration", "h"}:  # those two are files
        assert hasattr(luthier, word) or find_spec(f"luthier.{word}"), word


@pytest.mark.parametrize("name", TEXTS)
def test_installing_make_and_modules(name):
    """These are not run: they download, or take minutes."""
    text, project = TEXTS[name], tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
    assert not re.search(r"pip install\W+luthier\b(?![-/])", text), "Luthier is installed by its path"
    for extras in re.findall(r"\.\[([\w,]+)\]", text):
        assert set(extras.split(",")) <= set(project["optional-dependencies"])
    for target in re.findall(r"(?:`|^    )make ([\w-]+)", text, re.MULTILINE):
        assert f"\n{target}:" in (CHECKOUT / "Makefile").read_text()
    for module in re.findall(r"python -m ((?:benchmarks|luthier|tests)[\w.]*)", text):
        assert find_spec(module), module


def test_the_manual_and_the_commands_have_the_same_flags():
    documented = set(re.findall(r"--[a-z][a-z-]+", TEXTS["commands.md"]))
    assert documented == {each for each in flags(COMMAND_LINE) if each.startswith("--")} - {"--version"}
