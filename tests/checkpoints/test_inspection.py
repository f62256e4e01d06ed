import pytest
import torch

from alfbuf import DataBuffer, ReplayBuffer, TensorSpec
from alfbuf.data.inspection import describe
from alfbuf.errors import FormatError
from tests.checkpoints.samples import NUMBER, make
from tests.processes.children import holder


@pytest.fixture(params=["file", "folder"])
def report(request, tmp_path):
    """Describes the buffer that ``build(path=)`` makes, with single spaces."""

    def run(build):
        build(path=tmp_path / "folder").save(tmp_path / "file")
        return [" ".join(line.split()) for line in describe(tmp_path / request.param).splitlines()]

    return run


def test_it_reports_the_stored_rows_only(report):
    def build(path):
        buffer = make(ReplayBuffer, range(8), capacity=6, path=path)
        buffer.remove_up_to(1)
        return buffer

    lines = report(build)
    assert lines[0].startswith("ReplayBuffer in ")
    assert lines[1] == "steps: 5 of 1 x 6 (83.3%); from 5 to 5 an env"
    assert lines[3] == "episodes: 2 stored, whole or in part"
    assert "selector: Prioritized(alpha=1.0, beta=0.4, eps=0.0)" in lines
    assert lines[-4:] == [
        "device.a|b float32 (2,) -7 to 3.5",
        "terminated bool () 0 to 1",
        "truncated bool () 0 to 0",
        "type int64 () 3 to 7",
    ]


def test_odd_values_and_names(report):
    def build(path):
        spec = {"a\x1b[2J": NUMBER, "b": TensorSpec((), "bfloat16"), "c": TensorSpec((0,))}
        buffer = DataBuffer(spec, 4, path=path)
        b = torch.tensor([-1.5, torch.nan, torch.inf])
        buffer.add_batch({"a\x1b[2J": [2**53 + 1, 0, 1], "b": b, "c": torch.zeros(3, 0)})
        return buffer

    assert report(build)[-3:] == [
        r"'a\x1b[2J' int64 () 0 to 9007199254740993",
        "b bfloat16 () -1.5 to inf, and 1 NaN",
        "c float32 (0,) no values",
    ]


def test_an_empty_buffer(report):
    lines = report(lambda path: make(ReplayBuffer, path=path))
    assert (lines[3], lines[-1]) == (
        "episodes: 0 stored, whole or in part",
        "type int64 () no values",
    )


def test_a_folder_in_use_is_read_without_waiting_or_writing(tmp_path):
    buffer = make(ReplayBuffer, [1], path=tmp_path)
    with holder(buffer.frozen()):
        before = (tmp_path / "alfbuf.bin").read_bytes()
        assert f"bytes: {len(before):,}" in describe(tmp_path)
        assert (tmp_path / "alfbuf.bin").read_bytes() == before


@pytest.mark.parametrize("size", [None, 0, 200])
def test_a_damaged_folder(tmp_path, size):
    make(ReplayBuffer, [1], path=tmp_path)
    block = tmp_path / "alfbuf.bin"
    block.unlink() if size is None else block.write_bytes(block.read_bytes()[:size])
    with pytest.raises(FormatError, match="damaged"):
        describe(tmp_path)
