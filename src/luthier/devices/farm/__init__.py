"""Devices shared through a tracker, which is a Dask scheduler under mutual TLS."""

from importlib.util import find_spec

from luthier.errors import ToolchainError, extra_hint

if _missing := [name for name in ("distributed", "cryptography") if find_spec(name) is None]:
    raise ToolchainError(f"the farm needs {' and '.join(_missing)}", extra_hint("farm"))
