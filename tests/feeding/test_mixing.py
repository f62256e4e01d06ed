import copy

import numpy as np
import pytest
import torch

from alfbuf import DataBuffer, ReplayBuffer, TensorSpec, errors
from alfbuf.data import BatchDataset, from_arrays, mix, prefetch
from alfbuf.replay import Chunk, EpisodeReturn, Map, Normalize, NStep, Prioritized, Recent, Scaler
from tests.feeding.steps import SPEC, counting
from tests.replay.helpers import assert_frequencies


def prioritized(steps, envs=1, base=0):
    return counting(steps, envs, base, selector=Prioritized(alpha=1, eps=0), seed=0)


def chances(buffer):
    batch, info = buffer.get_batch(500)
    return dict(zip(batch["x"].tolist(), info.probabilities.tolist(), strict=True))


@pytest.mark.parametrize(
    ("shares", "size", "expected"),
    [
        (None, 9, [3, 3, 3]),
        ([1, 2, 5], 16, [2, 4, 10]),
        ([0.1, 0.2, 0.7], 10, [1, 2, 7]),
        ([0.3, 0, 0.7], 10, [3, 0, 7]),
        ([1e308, 1e308, 5e307], 10, [4, 4, 2]),
        ([5e-324, 5e-324, 1e-323], 8, [2, 2, 4]),
        (torch.tensor([1, 2, 5]), np.int8(16), [2, 4, 10]),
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
    first = prioritized(2)
    uniform = counting(2, base=100)
    last = prioritized(1, 2, base=200)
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
        (lambda: counting(1), [1], "2 numbers, of which one"),
        (lambda: counting(1), [0, 0], "2 numbers, of which one"),
        (lambda: counting(1), [1, float("nan")], "finite"),
        (lambda: counting(1), [1, float("inf")], "finite"),
        (lambda: counting(1), 0.5, "2 numbers, of which one"),
        (lambda: counting(1), {1: 0.9, 2: 0.1}, "2 numbers, of which one"),
    ],
)
def test_what_cannot_be_mixed_is_refused(other, shares, message):
    with pytest.raises(errors.InvalidValueError, match=message):
        mix([counting(1), other()], shares)


def test_fifty_datasets_come_as_often_as_their_shares_say():
    """Most shares are under one sample. None is rounded away, and none is off by a whole one."""
    shares = 0.93 ** np.arange(50)
    shares /= shares.sum()
    mixture = mix([counting(2, base=10 * index, seed=index) for index in range(50)], shares)
    draws = []
    for _ in range(600):
        batch, info = mixture.get_batch(20)
        sources = batch["x"].numpy() // 10
        assert len(sources) == 20
        assert (abs(np.bincount(sources, minlength=50) - 20 * shares) < 1).all()
        np.testing.assert_allclose(info.probabilities, shares[sources] / 2, rtol=1e-6)
        draws += batch["x"].tolist()
    assert_frequencies(draws, {10 * at + x: shares[at] for at in range(50) for x in (0, 1)})


def test_equal_shares_that_do_not_divide_a_batch_stay_equal(engine_name):
    mixture = mix([counting(1, base=index, seed=0) for index in range(3)])
    draws = [x for _ in range(300) for x in mixture.get_batch(4)[0]["x"].tolist()]
    assert_frequencies(draws, {0: 1, 1: 1, 2: 1})


def test_the_rounding_is_saved_with_the_buffers():
    first = counting(1, seed=0)
    mixture = mix([first, counting(1, base=1)], [2, 1])
    state = copy.deepcopy(first.state_dict())
    draws = [mixture.get_batch(1)[0]["x"].item() for _ in range(30)]
    first.load_state_dict(state)
    assert [mixture.get_batch(1)[0]["x"].item() for _ in range(30)] == draws


def test_shares_can_be_assigned():
    mixture = mix([counting(1), counting(1, base=1), counting(0)], [1, 3, 0])
    assert mixture.can_sample(8)
    assert mixture.get_batch(8)[0]["x"].sum() == 6
    copied = copy.deepcopy(mixture)
    mixture.shares = [3, 1, 0]
    with pytest.raises(errors.InvalidValueError, match="3 numbers"):
        mixture.shares = [1, 1]
    assert mixture.shares == (0.75, 0.25, 0)
    assert mixture.get_batch(8)[0]["x"].sum() == 2
    assert copied.shares == (0.25, 0.75, 0)
    mixture.shares = [1, 1, 1e-9]
    assert not mixture.can_sample(8)


def test_assigned_shares_reach_workers_that_run():
    mixture = mix([counting(1), counting(1, base=1)], [1, 0])
    options = {"num_workers": 1, "multiprocessing_context": "fork", "timeout": 120}
    batches = iter(BatchDataset(mixture, 4).loader(**options))
    assert next(batches)[0]["x"].sum() == 0
    mixture.shares = [0, 1]
    assert [next(batches)[0]["x"].sum() for _ in range(3)][-1] == 4  # two were asked for ahead


def test_readers_of_one_buffer_mix_with_its_normalize_and_its_priorities():
    arrays = {"observation": np.float32([0, 0, 4, 4])}
    selector = Prioritized(alpha=1, eps=0)
    buffer = from_arrays(
        arrays,
        episodes="no_final",
        episode_ends=[2, 4],
        transforms=[Normalize()],
        selector=selector,
    )
    first, second = (buffer.list_episodes().select(index) for index in (0, 1))
    mixture = mix([buffer.reader(first), buffer.reader(second, selector=selector)], [1, 3])
    batch, info = mixture.get_batch(40)
    assert batch["observation"].tolist() == [-1] * 10 + [1] * 30
    mixture.update_priority(info.env_ids, info.positions, 2.0 * info.positions)
    info = buffer.get_batch(500)[1]
    found = dict(zip(info.positions.tolist(), info.probabilities.tolist(), strict=True))
    assert found == pytest.approx({0: 1 / 12, 1: 1 / 12, 2: 4 / 12, 3: 6 / 12})


def test_buffers_mix_if_their_fixed_statistics_are_the_same():
    def scaled_by(*observations):
        return Normalize(statistics=episode(observations).statistics())

    mixture = mix([episode([6], scaled_by(0, 4)), episode([6, 6], scaled_by(0, 4))])
    assert mixture.get_batch(4)[0]["observation"].tolist() == [2] * 4
    for other in ([scaled_by(0, 8)], []):
        with pytest.raises(errors.InvalidValueError, match="the same Normalize"):
            mix([episode([6], scaled_by(0, 4)), episode([6], *other)])


@pytest.mark.parametrize("groups", [None, 2])
@pytest.mark.parametrize("share", [0.5, 0.25])
def test_each_buffer_has_its_share_of_the_weighted_loss(groups, share):
    skewed = counting(4, 2, selector=Prioritized(alpha=1, beta=1, eps=0), seed=0)
    priorities = torch.tensor([[1.0, 10, 20, 50], [1, 2, 3, 4]])
    skewed.update_priority([[0], [1]], [range(4)], priorities)
    mixture = mix([skewed, counting(4, 2)], [share, 1 - share])
    with prefetch(mixture, 400, groups=groups) as batches:
        infos = [next(batches)[1], mixture.get_batch(400, groups=groups)[1]]
    size = int(400 * share)
    for info in infos:
        weights = info.importance_weights
        np.testing.assert_allclose(weights[..., :size].sum(-1) / weights.sum(-1), share, rtol=1e-5)
        np.testing.assert_allclose(weights.amax(-1), 1)
        # Within the prioritized part, a weight still undoes its step's priority.
        undone = (
            weights[..., :size] * priorities[info.env_ids[..., :size], info.positions[..., :size]]
        )
        np.testing.assert_allclose(undone / undone[..., :1], 1, rtol=1e-5)


def episode(observations, *transforms):
    arrays = {"observation": np.float32(observations), "reward": np.ones(len(observations))}
    return from_arrays(
        arrays, episodes="no_final", episode_ends=[len(observations)], transforms=transforms
    )


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ([Normalize()], [Normalize()], r"buffer 0 has Normalize.*Map\(scaler\)"),
        ([], [Normalize()], "buffer 1 has Normalize"),
        ([NStep(1, 0.9)], [NStep(1, 0.5)], "gamma of NStep is 0.9 in buffer 0 and 0.5 in buffer 1"),
        ([EpisodeReturn(0.9)], [EpisodeReturn(0.5)], "gamma of EpisodeReturn"),
        (
            [Chunk("reward", [0, 1])],
            [Chunk("reward", [-1, 0])],
            r"'reward' is \[0, 1\] in buffer 0",
        ),
    ],
)
def test_a_field_cannot_have_two_meanings(first, second, message):
    with pytest.raises(errors.InvalidValueError, match=message):
        mix([episode([0, 2], *first), episode([2, 8], *second)])


def test_one_scaler_gives_a_value_one_scaling_in_every_buffer():
    scaler = Scaler(episode([0, 4], Normalize()))
    batch, _ = mix([episode([6], Map(scaler)), episode([6, 6], Map(scaler))]).get_batch(4)
    assert batch["observation"].tolist() == [2] * 4


def test_two_scalers_or_one_on_a_single_buffer_are_refused():
    first, second = (Scaler(episode([0, top], Normalize())) for top in (4, 400))
    for other in ([Map(second)], []):
        with pytest.raises(errors.InvalidValueError, match="one Scaler for all"):
            mix([episode([6], Map(first)), episode([6], *other)])


def test_n_may_differ_and_gamma_may_not_come_to():
    second = NStep(2, 0.5)
    mixture = mix([episode([0, 1], NStep(1, 0.5)), episode([0, 1, 2], second)])
    batch, info = mixture.get_batch(200)
    assert set(batch["discount"][info.positions == 0].tolist()) == {0.5, 0.25}
    second.gamma = 0.9
    with pytest.raises(errors.InvalidValueError, match="gamma of NStep"):
        mixture.get_batch(2)
