import h5py
import pytest

from alfbuf.datasets.importers import source


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    """Pieces of at most three rows, so that small files are cut inside their episodes."""
    monkeypatch.setattr(source, "PIECE_BYTES", 3 * 64)


@pytest.fixture
def saved(tmp_path):
    def save(arrays):
        with h5py.File(tmp_path / "data.h5", "w") as file:
            for key, value in arrays.items():
                if value is not None:
                    file[key] = value
        return tmp_path / "data.h5"

    return save
