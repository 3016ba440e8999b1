"""Takes out of an error's text whatever would identify a person or a machine."""

import getpass
import re
import socket
from collections.abc import Iterable
from contextlib import suppress

_PATH = r"""(?<![\w.])~?/[^\s'",;()]+"""
_ADDRESS = r"\S+@\S+|\b\d{1,3}(?:\.\d{1,3}){3}\b|\b(?:[0-9a-f]{0,4}:){2,7}[0-9a-f]{1,4}\b"
# An ssh alias stands for a host that only ssh's own words name, and a farm's errors name its tracker.
_HOST = r"(?<=\bhost )\S+(?= port)|(?<=\bhostname )[^\s:]+|(?<=Connection to )\S+|(?<![\w.:-])[\w.-]+:\d{2,5}\b"


def anonymous(text: str, devices: Iterable[str], paths: Iterable[object] = ()) -> str:
    """Return the text without paths, addresses, this machine's and user's names, or those within `devices`."""
    for path in sorted(map(str, paths), key=len, reverse=True):  # these may hold spaces, or be relative
        text = re.sub(rf"{re.escape(path)}[^\s'\",;()]*", "<path>", text)
    names = {socket.gethostname()}
    with suppress(OSError, KeyError):  # a container's user may have no name
        names.add(getpass.getuser())
    for kind, _, address in (device.partition(":") for device in devices):
        if kind not in ("local", "qemu"):
            names |= {address, *re.split(r"[@:]", address)}
    text = re.sub(f"{_ADDRESS}|{_HOST}", "<name>", re.sub(_PATH, "<path>", text))
    for name in sorted(filter(None, names), key=len, reverse=True):
        text = re.sub(rf"(?<![\w<]){re.escape(name)}(?!\w)", "<name>", text, flags=re.IGNORECASE)
    return text
