import pytest

from tests.deployment.models import SHAPES, detector, detector_inputs, write_cases
from tests.deployment.sanitizers import compile_keeping_parts


@pytest.fixture(scope="session")
def deployed(tmp_path_factory):
    """A folder with libdet.so for every x86-64 CPU, its header, and cases.bin."""
    folder, model = tmp_path_factory.mktemp("deployed"), detector().model
    compile_keeping_parts(model, folder, targets=["x86-64"], shapes=SHAPES, threads=2)
    for place in (folder, folder / "separate"):
        write_cases(place / "cases.bin", model, detector_inputs(6))
    return folder
