import pytest
import torch

from alfbuf import DataBuffer, ReplayBuffer, TensorSpec, errors
from alfbuf.data import mix
from alfbuf.replay import Prioritized, Recent
from tests.data.steps import SPEC, counting


def prioritized(steps, envs=1, base=0):
    return counting(steps, envs, base, selector=Prioritized(alpha=1, eps=0), seed=0)


def chances(buffer):
    batch, info = buffer.get_batch(500)
    return dict(zip(batch["x"].tolist(), info.probabilities.tolist(), strict=True))


@pytest.mark.parametrize(
    ("shares", "size", "expected"),
    [
        (None, 9, [3, 3, 3]),
        (None, 10, [4, 3, 3]),
        ([1, 2, 5], 16, [2, 4, 10]),
        ([0.1, 0.2, 0.7], 10, [1, 2, 7]),
        ([0.26, 0.29, 0.45], 10, [3, 3, 4]),
    ],
)
def test_every_batch_has_the_same_shares(shares, size, expected):
    mixture = mix([counting(5, base=1000 * index) for index in range(3)], shares)
    for _ in range(3):
        assert torch.bincount(mixture.get_batch(size)[0]["x"] // 1000).tolist() == expected


def test_info_numbers_the_envs_on_and_includes_the_share():
    batch, info = mix([counting(5, 2), counting(2, 3, base=200)], [1, 3]).get_batch(400)
    assert torch.equal(batch["x"], 100 * info.env_ids + info.positions)
    assert set(info.env_ids.tolist()) == {0, 1, 2, 3, 4}
    assert info.probabilities.tolist() == pytest.approx([0.25 / 10] * 100 + [0.75 / 6] * 300)


def test_windows_and_groups():
    mixture = mix([counting(6, 2), counting(6, 2, base=200)])
    batch, info = mixture.get_batch(4, 2, burn_in=1, groups=2)
    assert info.env_ids.tolist() == [[0, 0, 2, 2], [1, 1, 3, 3]]
    anchors = 100 * info.env_ids + info.positions
    assert torch.equal(batch["x"], anchors[..., None] + torch.tensor([-1, 0, 1]))
    assert info.mask.tolist() == [[[False, True, True]] * 4] * 2


def test_priorities_go_back_to_their_own_buffer_and_skip_a_uniform_one():
    first, uniform, last = prioritized(2), counting(2, base=100), prioritized(1, 2, base=200)
    mixture = mix([first, uniform, last])
    batch, info = mixture.get_batch(90)
    wanted = {0: 1.0, 1: 3.0, 100: 9.0, 101: 9.0, 200: 4.0, 300: 1.0}
    mixture.update_priority(info.env_ids, info.positions, [wanted[x] for x in batch["x"].tolist()])
    assert chances(first) == pytest.approx({0: 0.25, 1: 0.75})
    assert chances(last) == pytest.approx({200: 0.8, 300: 0.2})
    mixture.update_priority([0], [0], [3.0])
    assert chances(first) == pytest.approx({0: 0.5, 1: 0.5})


@pytest.mark.parametrize(
    "update",
    [([0, 1], [0, 0], [5.0, -1.0]), ([0, 1], [0, 7], [5.0, 5.0]), ([0, 2], [0, 0], [5.0, 5.0])],
)
def test_a_bad_update_changes_no_buffer(update):
    first = prioritized(2)
    with pytest.raises(errors.InvalidValueError):
        mix([first, prioritized(2)]).update_priority(*update)
    assert chances(first) == {0: 0.5, 1: 0.5}


def test_priorities_reach_a_prioritized_base_of_recent():
    recent = counting(2, base=100, selector=Recent(1, 0, Prioritized(alpha=1, eps=0)), seed=0)
    mix([prioritized(2), recent]).update_priority([1, 1], [0, 1], [1.0, 3.0])
    assert chances(recent) == pytest.approx({100: 0.25, 101: 0.75})


def test_priorities_need_some_prioritized_buffer():
    with pytest.raises(errors.UnsupportedError, match="Prioritized"):
        mix([counting(2), counting(2)]).update_priority([1], [0], [1.0])


def test_an_empty_buffer_is_not_made_up_for():
    online = counting(0)
    mixture = mix([counting(4), online])
    assert not mixture.can_sample()
    with pytest.raises(errors.NotEnoughDataError):
        mixture.get_batch(2)
    online.add({"x": 1})
    assert mixture.can_sample(2)
    assert not mixture.can_sample(2, 2)


@pytest.mark.parametrize(
    ("other", "shares", "message"),
    [
        (lambda: ReplayBuffer({"y": SPEC["x"]}, 1), None, "'[xy]'"),
        (lambda: ReplayBuffer({"x": TensorSpec(())}, 1), None, "'x'.*int64.*float32.*buffer 1"),
        (lambda: counting(1, output_device="meta"), None, "output_device"),
        (lambda: DataBuffer(SPEC, 4), None, "got a DataBuffer"),
        (lambda: counting(1), [1], "2 positive numbers"),
        (lambda: counting(1), [1, 0], "2 positive numbers"),
        (lambda: counting(1), [1, float("nan")], "finite"),
    ],
)
def test_what_cannot_be_mixed_is_refused(other, shares, message):
    with pytest.raises(errors.InvalidValueError, match=message):
        mix([counting(1), other()], shares)


def test_a_share_is_never_rounded_away_in_silence():
    with pytest.raises(errors.InvalidValueError, match="too small to hold buffer 1"):
        mix([counting(1), counting(1)], [99, 1]).get_batch(8)
