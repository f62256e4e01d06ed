"""`from_rlds` of what the real TensorFlow Datasets writes: `make rlds`."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

from alfbuf.data import from_rlds
from tests.datasets.importers.oracle import begins, column, paths, rows_with


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tfds")
    script = Path(__file__).with_name("write_rlds.py")
    subprocess.run([os.environ["TFDS_PYTHON"], script, folder], check=True)
    return folder


@pytest.mark.timeout(600)
@pytest.mark.parametrize("compress", ["copy", None])
def test_we_read_the_values_that_it_reads(folder, compress):
    buffer = from_rlds(folder / "arm/1.0.0", "train", compress=compress)
    wanted = dict(np.load(folder / "read.npz"))
    is_first, is_last, is_terminal = (wanted.pop(f"is_{x}") for x in ("first", "last", "terminal"))
    assert paths(buffer) == {*wanted, "terminated", "truncated"}
    assert begins(buffer) == np.flatnonzero(is_first).tolist()
    assert rows_with(buffer, "terminated") == (np.flatnonzero(is_terminal) - 1).tolist()
    assert rows_with(buffer, "truncated") == (np.flatnonzero(is_last & ~is_terminal) - 1).tolist()
    for path, values in wanted.items():
        if values.dtype.kind == "S":
            assert column(buffer, path) == [each.decode() for each in values]
            continue
        found = buffer.get_field(path, 0, range(20)).numpy()
        assert found.dtype == values.dtype, path
        if path == "observation.image":  # TensorFlow decodes a JPEG with less precision
            assert np.abs(found.astype(int) - values).max() <= 4
        else:
            assert np.array_equal(found, values.reshape(found.shape)), path
    assert len(from_rlds(folder / "arm/1.0.0", "val")) == 6
