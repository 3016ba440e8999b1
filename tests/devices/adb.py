"""Stands in for adb, as its manual describes it. The phone is a folder: see phone.py."""

import os
import shutil
import sys
from pathlib import Path

ROOT = Path(os.environ["PHONE_ROOT"])
TEMPORARY = "/data/local/tmp"


def fail(message):
    sys.exit(f"adb: {message}")


def main(arguments):
    with (ROOT / "commands").open("a") as log:
        print(repr(arguments), file=log)
    phones = dict(line.split("\t") for line in (ROOT / "phones").read_text().splitlines())
    if arguments == ["devices"]:
        print("* daemon started successfully", file=sys.stderr)
        print("List of devices attached", *(f"{serial}\t{state}" for serial, state in phones.items()), "", sep="\n")
        return
    flag, serial, command, *rest = arguments
    assert flag == "-s"
    if phones.get(serial) != "device":
        fail(f"device {phones[serial]}" if serial in phones else f"device '{serial}' not found")
    if command == "push":
        source, destination = rest
        if not destination.startswith(f"{TEMPORARY}/") or (ROOT / "read-only").exists():
            fail(f"error: failed to copy '{source}' to '{destination}': remote Read-only file system")
        shutil.copyfile(source, f"{ROOT}{destination}")
        return
    assert command == "shell" and rest[0] == "-T", "a terminal would change the bytes"
    with (ROOT / "shells").open("a") as log:
        print(os.getpid(), file=log)
    # Like ssh, adb joins its arguments and quotes nothing.
    script = " ".join(rest[1:]).replace(TEMPORARY, f"{ROOT}{TEMPORARY}")
    environment = {"PHONE_ROOT": str(ROOT), "PATH": f"{ROOT}/bin:/usr/bin:/bin", "LD_PRELOAD": f"{ROOT}/emulate.so"}
    os.chdir("/")
    os.execve("/bin/sh", ["sh", "-c", script], environment)


main(sys.argv[1:])
