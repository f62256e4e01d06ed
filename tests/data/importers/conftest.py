import pytest

from alfbuf.data.importers import source


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    """Pieces of at most three rows, so that small files are cut inside their episodes."""
    monkeypatch.setattr(source, "PIECE_BYTES", 3 * 64)
