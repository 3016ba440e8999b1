import pytest

from luthier.frontend import custom
from luthier.te.uses import USES


@pytest.fixture(autouse=True)
def _own_registries():
    registries = (USES, custom.CUSTOM_CONVERTERS)
    before = [dict(each) for each in registries]
    yield
    for registry, content in zip(registries, before, strict=True):
        registry.clear()
        registry.update(content)
