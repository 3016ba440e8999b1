"""One architecture under several operating systems."""

import pytest

from luthier.errors import UsageError
from luthier.records.entries import Machine
from luthier.target import architecture, for_platform, parse_target, parse_targets


@pytest.mark.parametrize(
    ("text", "platform", "levels"),
    [
        ("x86-64-windows", "windows", "432"),
        ("x86-64-windows -num-cores=3", "windows", "432"),
        ("x86-64-windows -mattr=-avx512f", "windows", "32"),
        ("llvm -mtriple=x86_64-w64-mingw32", "windows", "432"),
        ("x86-64-windows -mcpu=x86-64-v3", "windows", "3"),
        ("x86-64-v4 -mtriple=x86_64-windows-gnu", "windows", "4"),
        ("llvm -mtriple=x86_64-pc-windows-msvc -mcpu=core-avx2", "windows", "3"),
        ("llvm -mtriple=x86_64-pc-windows-msvc -mattr=+avx2", "windows", "3"),
        ("x86-64-android", "android", "432"),
        ("llvm -mtriple=x86_64-linux-android24 -mcpu=haswell", "android", "32"),
        ("x86-64-android -mcpu=nehalem", "android", "2"),
    ],
)
def test_variants(text, platform, levels):
    expected = [(f"x86-64-{platform}", f"x86-64-v{level}") for level in levels]
    assert [(target.platform, target.name) for target in parse_targets([text])] == expected


def test_variants_of_one_name_on_two_platforms_are_refused():
    with pytest.raises(UsageError, match="both x86-64-linux and x86-64-windows"):
        parse_targets(["x86-64", "x86-64-windows"])


def test_a_twin_differs_only_in_its_platform():
    linux, windows = parse_targets(["x86-64"], 3), parse_targets(["x86-64-windows"], 3)
    assert tuple(for_platform(target, "x86-64-windows") for target in linux) == windows
    assert tuple(for_platform(target, "x86-64-linux") for target in windows) == linux
    assert for_platform(parse_target("armv7-linux"), "armv7-android") == parse_target("armv7-android")
    with pytest.raises(UsageError, match="cannot run on aarch64-linux"):
        for_platform(linux[0], "aarch64-linux")


def test_records_hold_under_every_operating_system():
    assert [architecture(name) for name in ("x86-64-windows", "armv7-linux")] == ["x86-64", "armv7"]
    machine = Machine.of(parse_target("x86-64-v3", 2), "a PC")
    assert machine.matches(parse_target("x86-64-windows -mcpu=haswell", 2))
    assert not machine.matches(parse_target("x86-64-windows -mcpu=haswell", 1))
    assert not machine.matches(parse_target("x86-64-windows -mcpu=nehalem", 2))
    assert not machine._replace(platform="aarch64-linux").matches(parse_target("x86-64-v3", 2))
