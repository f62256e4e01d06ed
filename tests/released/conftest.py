import shutil
from pathlib import Path

import pytest

from tests.distributed.conftest import remotes  # noqa: F401
from tests.experiments.conftest import alfbuf, isolated  # noqa: F401


@pytest.fixture
def copy_of(tmp_path):
    """Copies a fixture, since opening a folder writes to it."""
    return lambda name: shutil.copytree(Path(__file__).parent / "version_1" / name, tmp_path / name)
