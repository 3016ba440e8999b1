import shutil

import numpy as np
import onnx
import pytest

import luthier
from tests.frontend.models import Net

OFFSET, WIDTH = 4096, 1024


@pytest.mark.parametrize("rows", [3, pytest.param(540_000, marks=pytest.mark.slow, id="over 2 GB")])
def test_a_library_outlives_the_side_file_that_it_was_built_from(rows, tmp_path, monkeypatch):
    net, sources = Net(), tmp_path / "sources"
    net.MatMul(net.Gather(net.normal(1, 1), net.feed([0, rows - 1])), net.normal(WIDTH, 2))
    case, last = net.case(), net.normal(WIDTH)
    table, projection = case.model.graph.initializer
    table.ClearField("raw_data")
    table.dims[:], table.data_location = (rows, WIDTH), table.EXTERNAL
    table.external_data.add(key="location", value="table.bin")
    table.external_data.add(key="offset", value=str(OFFSET))
    sources.mkdir()
    (sources / "model.onnx").write_bytes(case.model.SerializeToString())
    with (sources / "table.bin").open("wb") as file:
        file.seek(OFFSET + (rows - 1) * last.nbytes)
        file.write(last.tobytes())
    monkeypatch.chdir(tmp_path)
    library = luthier.compile("sources/model.onnx", "model.so").library
    shutil.rmtree(sources)
    with luthier.load(library) as model:
        (result,) = model.run(case.inputs).values()
    library.unlink()
    np.testing.assert_allclose(result, [[0, 0], last @ onnx.numpy_helper.to_array(projection)], rtol=1e-4)
