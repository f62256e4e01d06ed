import sys

import gymnasium
import minari
import numpy as np
import pytest
import torch
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer

from alfbuf import RaggedSpec, ReplayBuffer, TensorSpec, TextSpec, errors, nest, spec_like
from alfbuf.data import from_minari, mix, to_minari
from alfbuf.envs import step_spec
from alfbuf.replay import NStep
from tests.feeding.steps import counting

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:minari")

FIELDS = ("observations", "actions", "rewards", "terminations", "truncations")
NUMBERS = {"observation_space": spaces.Discrete(99), "action_space": spaces.Discrete(99)}


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    return tmp_path


class Nested(gymnasium.Env):
    observation_space = spaces.Dict(
        image=spaces.Box(0, 255, (32, 32, 3), np.uint8),
        pair=spaces.Tuple([spaces.Discrete(5), spaces.Box(-1, 1, (2,), np.float64)]),
    )
    action_space = spaces.Dict(move=spaces.Box(-1, 1, (2,)), keys=spaces.MultiDiscrete([2, 3]))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        terminated, truncated = self.np_random.random(2) < 0.4
        return self.observation_space.sample(), 0.5, terminated, truncated, {}


def record(env, count=12):
    def stacked(*leaves):
        return np.array(leaves)

    episodes = []
    env.action_space.seed(0)
    for seed in range(count):
        observations = [env.reset(seed=seed)[0]]
        steps = []
        while not (steps and any(steps[-1][2:])):
            action = env.action_space.sample()
            observation, *outcome, _ = env.step(action)
            observations.append(observation)
            steps.append((action, *outcome))
        columns = nest.map_structure(stacked, *observations), *nest.map_structure(stacked, *steps)
        episodes.append(EpisodeBuffer(**dict(zip(FIELDS, columns, strict=True))))
    return minari.create_dataset_from_buffers("test/in-v0", episodes, env=env, jpeg_encoding=False)


def cartpole():
    return gymnasium.make("CartPole-v1", max_episode_steps=18)


def numbers(layout, envs=1, max_length=16):
    spec = step_spec(gymnasium.make("FrozenLake-v1"))
    extra = {"next_observation": spec["observation"]} if layout == "transitions" else {}
    return ReplayBuffer(spec | extra, envs, max_length, episodes=layout)


def row(value, flag="", **more):
    flags = {"terminated": flag == "terminated", "truncated": flag == "truncated"}
    return {"observation": value, "action": value, "reward": value, **flags, **more}


def written(buffer):
    """Each episode's observations and last flag, once its other fields are seen to match."""
    found = []
    for episode in to_minari(buffer, "out-v0", progress=False, **NUMBERS):
        observations = episode.observations.tolist()
        assert episode.actions.tolist() == episode.rewards.tolist() == observations[:-1]
        assert not (episode.terminations[:-1].any() or episode.truncations[:-1].any())
        assert episode.terminations[-1] != episode.truncations[-1]
        found.append((observations, "terminated" if episode.terminations[-1] else "truncated"))
    return found


@pytest.mark.parametrize("make", [cartpole, Nested])
def test_a_round_trip_keeps_every_episode_final_observation_and_flag(make, capsys):
    source = record(make())
    assert {bool(episode.terminations[-1]) for episode in source} == {True, False}
    returned = to_minari(from_minari("test/in-v0"), "test/out-v0", env=make())
    assert capsys.readouterr().err.count("12/12") >= 2
    for result in (returned, minari.load_dataset("test/out-v0")):
        assert (len(result), result.total_steps) == (12, source.total_steps)
        for before, after in zip(source, result, strict=True):
            for field in FIELDS:
                np.testing.assert_equal(getattr(after, field), getattr(before, field))


def test_samples_are_the_datasets_transitions_and_mix_with_online_ones():
    dataset = record(cartpole(), 4).filter_episodes(lambda episode: episode.id != 1)
    expected = {
        (*e.observations[t], e.actions[t], *e.observations[t + 1], 0.5 * (not e.terminations[t]))
        for e in dataset
        for t in range(len(e))
    }
    offline = from_minari(dataset, progress=False, transforms=[NStep(1, 0.5)], seed=0)
    batch, _ = offline.get_batch(2000)
    columns = [batch[key] for key in ("observation", "action", "next_observation", "discount")]
    assert set(map(tuple, torch.column_stack(columns).tolist())) == expected
    online = ReplayBuffer(
        step_spec(cartpole()), 1, episodes="same_step", transforms=[NStep(1, 0.5)]
    )
    assert not mix([offline, online]).can_sample()


def test_a_folder_is_not_filled_twice(home):
    dataset = record(cartpole(), 1)
    size = len(from_minari(dataset, progress=False, path=home / "folder"))
    assert size == dataset.total_steps + 1
    with pytest.raises(errors.InvalidValueError, match="holds steps already"):
        from_minari(dataset, progress=False, path=home / "folder")


def test_a_load_that_fails_leaves_no_part_of_the_dataset_in_the_folder(home):
    buffer = numbers("next_step")
    for value in (1, 300):
        buffer.add_episode(nest.stack_nests([row(value), row(value)]))
    dataset = to_minari(buffer, "out-v0", progress=False, **NUMBERS)
    spec = buffer.data_spec | {"observation": TensorSpec((), torch.uint8)}
    with pytest.raises(errors.DTypeError, match="episode 1"):
        from_minari(dataset, progress=False, path=home / "folder", data_spec=spec)
    assert not list((home / "folder").iterdir())
    first = dataset.filter_episodes(lambda episode: episode.id == 0)
    options = {"path": home / "folder", "data_spec": spec}
    assert len(from_minari(first, progress=False, **options)) == 2


def test_wrapped_cut_and_open_episodes():
    buffer = numbers("same_step", envs=2, max_length=8)
    for value in (1, 2, 3):
        buffer.add(row(value, "terminated" * (value == 3)), final_observation=4)
    buffer.add(row(10, "truncated"), final_observation=11)
    for value in (20, 21, 22):
        buffer.add(row(value))
    for value in (30, 31):
        buffer.add(row(value), 1)
    buffer.end_episodes([1])
    buffer.add(row(40), 1)
    assert written(buffer) == [
        ([2, 3, 4], "terminated"),
        ([10, 11], "truncated"),
        ([20, 21, 22], "truncated"),
        ([30, 31], "truncated"),
    ]


def test_final_rows_flags_mean_nothing_and_a_terminal_reward_is_never_lost():
    buffer = numbers("next_step")
    for step in (row(1, "truncated"), row(2, "terminated"), row(10), row(11, "terminated")):
        buffer.add(step)
    buffer.end_episodes()
    buffer.add(row(20, "terminated"))
    assert written(buffer) == [
        ([1, 2], "truncated"),
        ([10, 11, 11], "terminated"),
        ([20, 20], "terminated"),
    ]


def test_transitions():
    buffer = numbers("transitions")
    for value, flag in [(1, ""), (2, "terminated"), (10, "")]:
        buffer.add(row(value, flag, next_observation=value + 1))
    assert written(buffer) == [([1, 2, 3], "terminated"), ([10, 11], "truncated")]


def test_only_the_named_episodes_are_written():
    buffer = numbers("next_step")
    for first in (10, 20, 30, 40):
        buffer.add_episode(nest.stack_nests([row(first), row(first + 1)]))
    listed = buffer.list_episodes()
    buffer.drop_episodes(listed.select(2))
    chosen = listed.select([3, 2, 1, 1])
    dataset = to_minari(buffer, "out-v0", episodes=chosen, progress=False, **NUMBERS)
    assert [episode.observations.tolist() for episode in dataset] == [[20, 21], [40, 41]]
    assert from_minari(dataset, progress=False).list_episodes().is_cut.tolist() == [False, False]


def test_a_failed_write_leaves_no_dataset_and_spares_an_old_one(home):
    buffer = numbers("next_step")
    with pytest.raises(errors.NotEnoughDataError):
        written(buffer)
    buffer.add_episode(nest.stack_nests([row(1), row(2)]))
    with pytest.raises(errors.InvalidValueError, match="pass env="):
        to_minari(buffer, "out-v0")
    with pytest.raises(errors.ShapeError, match="'observation'"):
        to_minari(buffer, "out-v0", env=cartpole())
    with pytest.raises(errors.FieldError, match="move"):
        to_minari(buffer, "out-v0", action="move", **NUMBERS)
    with pytest.raises(errors.DTypeError, match="'reward'"):
        to_minari(buffer, "out-v0", action="reward", **NUMBERS)
    with pytest.raises(errors.InvalidValueError, match="name-v0"):
        to_minari(buffer, "unversioned", **NUMBERS)
    with pytest.raises(errors.InvalidValueError, match="no spaces and"):
        to_minari(buffer, "no spaces-v0", **NUMBERS)
    with pytest.raises(errors.InvalidValueError, match="two or more characters"):
        to_minari(buffer, "x/out-v0", **NUMBERS)
    with pytest.raises(errors.InvalidValueError, match="episodes="):
        to_minari(counting(2), "out-v0")
    with pytest.raises(errors.InvalidValueError, match=r"pass reader\.buffer"):
        to_minari(buffer.reader(), "out-v0", **NUMBERS)
    assert not list(home.iterdir())
    assert written(buffer) == [([1, 2], "truncated")]
    with pytest.raises(errors.InvalidValueError, match="exists already"):
        written(buffer)
    assert len(minari.load_dataset("out-v0")) == 1


def test_what_cannot_be_loaded_is_named():
    text = NUMBERS | {"observation_space": spaces.Dict(mission=spaces.Text(5))}
    with pytest.raises(errors.InvalidValueError, match=r"'observation\.mission'"):
        from_minari(minari.create_dataset_from_buffers("text-v0", [], **text))
    spec = step_spec(cartpole()) | {"action": TensorSpec((2,))}
    with pytest.raises(errors.ShapeError, match="episode 0 of test/in-v0: field 'action'"):
        from_minari(record(cartpole(), 1), progress=False, data_spec=spec)
    with pytest.raises(FileNotFoundError, match=r"download_dataset\('absent-v0'\)"):
        from_minari("absent-v0")


def test_a_missing_extra_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "minari", None)
    for call in (lambda: from_minari("in-v0"), lambda: to_minari(numbers("next_step"), "out-v0")):
        with pytest.raises(errors.MissingExtraError, match=r'pip install "\.\[minari\]"'):
            call()


def one_step_of(observation):
    step = row(1, "terminated") | observation
    buffer = ReplayBuffer(spec_like(step), 1, episodes="next_step")
    buffer.add(step)
    buffer.add(step)
    return buffer


@pytest.mark.parametrize("key", ["arm/angle", "/angle", "."])
def test_a_key_that_hdf5_reads_as_a_path_is_refused_there_and_kept_by_arrow(key, home):
    buffer = one_step_of({"observation": {"robot": {key: 7}}})
    space = spaces.Dict(robot=spaces.Dict({key: spaces.Discrete(9)}))
    options = NUMBERS | {"observation_space": space, "progress": False}
    with pytest.raises(errors.InvalidValueError, match=f"key '{key}'.*arrow"):
        to_minari(buffer, "out-v0", **options)
    assert not (home / "out-v0").exists()
    to_minari(buffer, "out-v0", data_format="arrow", **options)
    rows, _ = from_minari("out-v0", progress=False).gather_all()
    assert rows["observation"]["robot"][key].tolist() == [[7, 7]]


def test_a_record_is_written_in_the_containers_of_the_space():
    buffer = one_step_of({"observation": {"arm.angle": 7, "pair": [1, 2]}})
    digit = spaces.Discrete(9)
    space = spaces.Dict(arm=spaces.Dict(angle=digit), pair=spaces.Tuple([digit, digit]))
    options = NUMBERS | {"observation_space": space, "progress": False}
    (episode,) = to_minari(buffer, "out-v0", **options)
    expected = {"arm": {"angle": [7, 7]}, "pair": ([1, 1], [2, 2])}
    np.testing.assert_equal(episode.observations, expected)


@pytest.mark.parametrize("data_format", ["hdf5", "arrow", "parquet"])
@pytest.mark.parametrize("layout", ["next_step", "transitions"])
def test_other_fields_become_infos_and_come_back(layout, data_format):
    more = {"arm": {"pose": TensorSpec((2,))}, "task": TextSpec(), "weight": TensorSpec(())}
    buffer = ReplayBuffer(numbers(layout).data_spec | more, 1, episodes=layout, max_bytes=1000)
    is_final_a_row = layout == "next_step"
    for value in (1, 2, 3) if is_final_a_row else (1, 2):
        step = row(value, "terminated" * (value == 2))
        step |= {"arm": {"pose": [value, -value]}, "task": "é" * value, "weight": value / 2}
        buffer.add(step if is_final_a_row else step | {"next_observation": value + 1})
    last = 3 if is_final_a_row else 0
    expected = {"arm": {"pose": [[1, -1], [2, -2], [last, -last]]}, "weight": [0.5, 1, last / 2]}
    options = NUMBERS | {"data_format": data_format, "progress": False}

    dataset = to_minari(buffer, "out-v0", **options)
    infos = dict(dataset[0].infos)
    del infos["task"]
    np.testing.assert_equal(infos, expected)

    again = from_minari(dataset, progress=False)
    assert again.get_field("infos.task", 0, range(3)) == ["é", "éé", "é" * last]
    assert again.data_spec["infos"]["weight"].dtype is torch.float32
    (episode,) = to_minari(again, "again-v0", exclude=["infos.task"], **options)
    np.testing.assert_equal(episode.infos, expected)


def test_a_field_that_minari_cannot_hold_has_to_be_excluded(home):
    spec = numbers("next_step").data_spec | {"points": RaggedSpec(())}
    buffer = ReplayBuffer(spec, 1, episodes="next_step", max_bytes=1000)
    buffer.add(row(1, "terminated", points=[1.0, 2.0]))
    with pytest.raises(errors.InvalidValueError, match=r"exclude=\['points'\]"):
        written(buffer)
    with pytest.raises(errors.InvalidValueError, match="needs 'reward'"):
        to_minari(buffer, "out-v0", exclude=["points", "reward"], **NUMBERS)
    assert not list(home.iterdir())
    (episode,) = to_minari(buffer, "out-v0", exclude=["points"], progress=False, **NUMBERS)
    assert not episode.infos


def test_transitions_that_do_not_follow_on_are_not_joined_unasked(home):
    buffer = numbers("transitions")
    for value in (1, 2, 10):
        buffer.add(row(value, next_observation=value + 1))
    with pytest.raises(errors.InvalidValueError, match="'next_observation' at position 1 of env 0"):
        written(buffer)
    assert not list(home.iterdir())
    options = NUMBERS | {"exclude": ["next_observation"], "progress": False}
    assert to_minari(buffer, "out-v0", **options)[0].observations.tolist() == [1, 2, 10, 11]


def test_a_space_does_not_round_a_field_in_silence():
    buffer = one_step_of({"observation": np.array([0.1])})
    options = NUMBERS | {"observation_space": spaces.Box(0, 1, (1,)), "progress": False}
    with pytest.raises(errors.DTypeError, match=r"'observation'.*float64"):
        to_minari(buffer, "out-v0", data_format="arrow", **options)
    assert to_minari(buffer, "out-v0", **options)[0].observations.tolist() == [[0.1], [0.1]]
