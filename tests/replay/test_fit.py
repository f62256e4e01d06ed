"""A write that would overwrite its own first rows is refused."""

import numpy as np
import pytest

import alfbuf
from alfbuf import ReplayBuffer, RingBuffer, TensorSpec, TextSpec
from alfbuf.errors import InvalidValueError
from tests.faults import STEP, contents, steps

pytestmark = pytest.mark.usefixtures("engine_name")


def test_an_episode_longer_than_the_default_ring():
    buffer = ReplayBuffer(STEP, 1, episodes="no_final")
    with pytest.raises(InvalidValueError, match="max_length of at least 3,000"):
        buffer.add_episode(steps(np.arange(3000.0)))
    assert not len(buffer)


def test_an_episodes_final_row_counts():
    buffer = ReplayBuffer(STEP, 1, 4, episodes="same_step")
    buffer.add_episode(steps([0, 1, 2]), final_observation=3)
    with pytest.raises(InvalidValueError, match="max_length of at least 5"):
        buffer.add_episode(steps([4, 5, 6, 7]), final_observation=8)
    assert buffer.gather_all()[0]["observation"].tolist() == [[0, 1, 2, 3]]


def test_extend_keeps_the_last_steps_only_of_a_length_that_was_chosen():
    values = np.arange(1025, dtype=np.float32)[None]
    with pytest.raises(InvalidValueError, match="max_length of at least 1,025"):
        RingBuffer(TensorSpec(()), 1).extend(values)
    chosen = RingBuffer(TensorSpec(()), 1, 1024)
    chosen.extend(values)
    assert chosen.dequeue().item() == 1


@pytest.mark.parametrize("layout", ["no_final", None])
def test_a_copy_of_more_rows_than_there_is_room_for(layout):
    source, small, exact = (ReplayBuffer(STEP, 1, n, episodes=layout) for n in (200, 100, 200))
    for _ in range(10):
        source.extend({name: [leaf] for name, leaf in steps(range(20), terminated=True).items()})
    before = contents(small)
    with pytest.raises(InvalidValueError, match="max_length of at least 200"):
        small.copy_from(source)
    assert contents(small) == before
    exact.copy_from(source)
    assert len(exact) == 200


def with_text(max_bytes, *texts):
    spec = STEP | {"text": TextSpec()}
    buffer = ReplayBuffer(spec, 1, 100, episodes="no_final", max_bytes=max_bytes)
    for text in texts:
        buffer.add_episode(steps([0]) | {"text": [text]})
    return buffer


def test_an_episode_or_a_copy_of_more_bytes_than_there_is_room_for():
    buffer = with_text(25, "kept")
    with pytest.raises(InvalidValueError, match="30 bytes"):
        buffer.add_episode(steps([0, 1, 2]) | {"text": ["x" * 10] * 3})
    with pytest.raises(InvalidValueError, match="max_bytes of at least 30"):
        buffer.copy_from(with_text(100, *["x" * 10] * 3))
    assert buffer.gather_all()[0]["text"] == [["kept"]]


def test_the_default_room_grows_for_a_copy():
    large = "x" * 6_000_000
    buffer = with_text(None, large)
    buffer.copy_from(with_text(None, "small", large, large))
    assert len(buffer) == 4 and buffer.bytes_in_use == 3 * len(large) + len("small")


def test_a_merge_into_the_default_length_keeps_both_buffers_rows_or_raises():
    first, second = (ReplayBuffer(STEP, 1, episodes="no_final") for _ in range(2))
    for buffer in (first, second):
        buffer.add_episode(steps(np.arange(800.0)))
    with pytest.raises(InvalidValueError, match="max_length of at least 1,600"):
        first.copy_from(second)
    assert len(first) == 800


def test_a_loaded_buffer_still_has_the_default_length(tmp_path):
    RingBuffer(TensorSpec(()), 1).save(tmp_path / "file")
    with pytest.raises(InvalidValueError, match="max_length of at least 3,000"):
        alfbuf.load(tmp_path / "file").extend(np.zeros((1, 3000)))
