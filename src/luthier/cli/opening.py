"""Opens a library as a device would, within its limits on threads and instructions."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from luthier.cli.output import note
from luthier.devices import Access, Device, open_device
from luthier.devices.elsewhere import ModelElsewhere
from luthier.devices.models import find_variant, named_variants
from luthier.errors import UsageError
from luthier.runtime import Model, describe, load


def open_for(library: Path, specs: Sequence[str] | None, access: Access, threads: int | None) -> Device:
    distinct = dict.fromkeys(specs or ["local"])
    if len(distinct) > 1:
        raise UsageError(f"a run uses one device, and {len(distinct)} are given", "give --device once")
    return open_device(next(iter(distinct)), access, describe(library)["platform"], threads, note)


@contextmanager
def load_on(
    device: Device | None, library: Path, threads: int | None, variant: str | None, cores: str | None
) -> Iterator[Model | ModelElsewhere]:
    """Without a device, the library chooses for itself."""
    description = describe(library)
    named_variants(description, variant, library)
    if device:
        threads = device.target(threads).threads
        variant = str(find_variant(description, variant, device.hardware, library)["name"])
        if not device.link.is_local:
            yield ModelElsewhere(device, library, variant, threads)
            return
    with load(library, threads, variant, cores=cores) as model:
        yield model
