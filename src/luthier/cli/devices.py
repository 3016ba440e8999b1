"""`luthier devices`."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

from typer import Exit, Option

from luthier.api.tuning import access_of
from luthier.cli import flags
from luthier.cli.output import gpu_limits_text, note, print_json, show, show_table
from luthier.errors import DeviceError, LuthierError
from luthier.target.gpus import APIS

if TYPE_CHECKING:
    from luthier.devices import Access, Device


def devices(
    named: Annotated[
        list[str] | None,
        Option("--device", metavar="DEVICE", help="Check this one. Repeatable. Default: this machine and adb's."),
    ] = None,
    cores: flags.Cores = None,
    tracker: flags.Tracker = None,
    credentials: flags.Credentials = None,
    as_json: flags.Json = False,
) -> None:
    """List and check devices, or a tracker's keys and queues.

    A device is checked by starting the agent on it. The status is 3 if one that was named cannot be used.
    """
    access = access_of({"cores": cores, "tracker": tracker, "credentials": credentials})
    keys = _keys(access) if tracker else None
    if os.environ.get("LUTHIER_TRACKER") and not tracker and not named:
        try:
            keys = _keys(access)
        except LuthierError as error:
            note(str(error))
    checked = [_check(spec, access) for spec in dict.fromkeys(named or ([] if tracker else _attached()))]
    if as_json:
        print_json({"devices": checked} | ({} if keys is None else {"keys": keys}))
    else:
        for report in checked:
            _show_device(report)
        if keys is not None:
            _show_keys(keys)
    if named and any("error" in report for report in checked):
        raise Exit(DeviceError.exit_status)


def _attached() -> list[str]:
    from luthier.devices.transports.adb import attached_phones, find_adb

    try:
        phones = attached_phones(adb) if (adb := find_adb()) else []
    except DeviceError as error:
        note(str(error))
        phones = []
    return ["local", *(f"adb:{serial}" for serial, _ in phones)]


def _check(spec: str, access: Access) -> dict[str, Any]:
    from luthier.devices import open_device

    try:
        with open_device(spec, access, note=note) as device:
            return {"device": device.link.name, **facts_of(device)}
    except DeviceError as error:
        return {"device": spec, "error": error.message, "hint": error.hint}


def facts_of(device: Device) -> dict[str, Any]:
    return {**device.hardware.summary(), **{api: _gpus(device, api) for api in APIS}}


def _gpus(device: Device, api: str) -> list[dict[str, Any]]:
    return [
        {"index": index, "error": gpu.message}
        if isinstance(gpu, DeviceError)
        else {**asdict(gpu), "family": gpu.family.name}
        for index, gpu in enumerate(device.list_gpus(api))
    ]


def _gpu_text(gpu: Mapping[str, Any]) -> str:
    if "error" in gpu:
        return str(gpu["error"])
    kind = f"sm_{gpu['architecture']}" if gpu["architecture"] else f"family {gpu['family']}"
    limits = gpu_limits_text(gpu["most_threads"], gpu["shared_bytes"], gpu["image_extent"])
    if 0 < gpu["kernel_threads"] < gpu["most_threads"]:
        limits += f"; a kernel gets work-groups of {gpu['kernel_threads']:,} at most"
    limits += f"; {gpu['units']} compute units" * bool(gpu["units"])
    limits += "; float16" * bool(gpu["has_half"])
    return f"{gpu['name']} ({kind}, driver {gpu['driver']}): {limits}"


def _keys(access: Access) -> list[dict[str, Any]]:
    from luthier.devices.farm.connection import Connection, Tracker

    with closing(Connection(Tracker.of(access.tracker, access.credentials))) as connection:
        census = connection.census()
    rows: dict[str, dict[str, Any]] = {}
    for offer, jobs in sorted(census.offers, key=lambda offered: (offered[0].key, offered[0].device)):
        empty = {"free": 0, "busy": 0, "queued": census.unassigned[offer.resource], "devices": []}
        row = rows.setdefault(offer.resource, {"key": offer.key, **offer.hardware.summary(), **empty})
        row["busy" if jobs else "free"] += 1
        row["queued"] += max(0, jobs - 1)
        row["devices"].append(offer.device)
    return list(rows.values())


def _show_device(device: Mapping[str, Any]) -> None:
    if "error" in device:
        show(f"{device['device']}: {device['error']}\n  hint: {device['hint']}")
        return
    show(f"{device['device']}: ready, as {device['target']}" + ", with meaningless times" * device["emulated"])
    show("\n".join(fact_lines(device)))


def fact_lines(device: Mapping[str, Any]) -> list[str]:
    lines = {
        "cores": device["hardware"],
        "of": device["all_cores"] if device["all_cores"] != device["hardware"] else "",
        "caches": ", ".join(f"{name} {size >> 10:,} KiB" for name, size in device["caches"].items()),
        "features": " ".join(device["features"]),
        "GPUs": ", ".join(device["gpus"]),
    }
    lines |= {f"{api} {gpu['index']}": _gpu_text(gpu) for api in APIS for gpu in device[api]}
    return [f"  {name:8} {text}" for name, text in lines.items() if text]


def _show_keys(keys: Sequence[Mapping[str, Any]]) -> None:
    columns = ("key", "hardware", "target", ">free", ">busy", ">queued")
    if keys:
        show_table(columns, ([key[name.lstrip(">")] for name in columns] for key in keys))
    else:
        show("the tracker has no devices; offer one with `luthier serve --device D --key NAME`")
