"""FrameStack, the returns and a user's transform, worked by hand; and what is refused."""

import re

import numpy as np
import pytest
import torch

from alfbuf import ReplayBuffer, TensorSpec
from alfbuf.errors import InvalidValueError, NotEnoughDataError, OutOfRangeError, ShapeError
from alfbuf.replay import EpisodeReturn, Episodes, FrameStack, Hindsight, NStep, Transform
from tests.conftest import use_tensor_storage
from tests.replay.helpers import NUMBER, STEP, distinct, episode


@pytest.fixture(autouse=True, params=["host", "tensors"])
def storage(request):
    if request.param == "host":
        yield
    else:
        with use_tensor_storage():
            yield


def replay(*transforms, spec=STEP, max_length=16, episodes="same_step"):
    return ReplayBuffer(spec, 1, max_length, episodes=episodes, transforms=transforms, seed=0)


def drawn(buffer, *names):
    batch, _ = buffer.get_batch(300)
    return distinct(*(batch[name] for name in ("observation", *names)))


def leave_open(buffer, steps):
    buffer.extend({key: [leaf] for key, leaf in steps.items()})


class Clipped(Transform):
    def bind(self, read, rows, rng):
        def read_clipped(path, offsets):
            values = read(path, offsets)
            return values.clamp(-1, 1) if path == "reward" else values

        return read_clipped


class PreviousReward(Transform):
    def reach(self, episodes):
        return 1, 0

    def output_spec(self, spec, episodes):
        return spec | {"previous_reward": spec["reward"]}

    def bind(self, read, rows, rng):
        def read_previous(path, offsets):
            if path != "previous_reward":
                return read(path, offsets)
            is_first = rows.clip(offsets) == rows.first[:, None]
            return read("reward", offsets - 1).masked_fill(torch.from_numpy(is_first), 0)

        return read_previous


class EndsOnLoss(Transform):
    def bind(self, read, rows, rng):
        def read_flag(path, offsets):
            values = read(path, offsets)
            return values | (read("reward", offsets) < 0) if path == "terminated" else values

        return read_flag


def test_frames_repeat_at_an_episodes_start_but_not_where_it_was_cut():
    buffer = replay(FrameStack("observation", 3), max_length=7)
    buffer.add_episode(episode([1, 2, 3, 4, 5]), final_observation=6)
    leave_open(buffer, episode([7, 8], ending=None))
    assert drawn(buffer) == {(2, 3, 4), (3, 4, 5), (7, 7, 7), (7, 7, 8)}
    assert buffer.output_spec["observation"].shape == (3,)
    assert buffer.gather_all()[0]["observation"].tolist() == [[2, 3, 4, 5, 6, 7, 8]]


@pytest.mark.parametrize(("ending", "last"), [("terminated", (0, 0)), ("truncated", (0.25, 0.5))])
def test_n_steps_shorten_at_an_end_but_never_in_an_open_episode(ending, last):
    buffer = replay(NStep(2, 0.5))
    buffer.add_episode(episode([1, 2, 3], [2, 4, 8], ending), final_observation=4)
    leave_open(buffer, episode([5, 6, 7], [16, 32, 64], None))
    assert drawn(buffer, "reward", "next_observation", "discount") == {
        (1, 4, 3, 0.25),
        (2, 8, 4, last[0]),
        (3, 8, 4, last[1]),
        (5, 32, 7, 0.25),
    }


@pytest.mark.parametrize("ending", ["terminated", "truncated"])
@pytest.mark.parametrize("layout", ["next_step", "same_step", "transitions", "no_final"])
def test_n_steps_have_the_flags_of_the_last_step_that_was_summed(engine_name, layout, ending):
    spec = STEP
    steps = episode([1, 2, 3, 4], ending=ending)
    final = None
    if layout == "transitions":
        spec = spec | {"next_observation": NUMBER}
        steps["next_observation"] = [2, 3, 4, 5]
    elif layout != "no_final":
        final = 5
    buffer = replay(NStep(3, 0.5), spec=spec, episodes=layout)
    buffer.add_episode(steps, final_observation=final)
    wanted = {
        "terminated": [False] * 4,
        "truncated": [False] * 4,
        ending: [False, True, True, True],
    }
    if (layout, ending) == ("no_final", "truncated"):  # the last row serves as a final row
        wanted[ending] = [False, False, False, True]
    else:
        singles, _ = buffer.read(0, [0, 1, 2, 3])
        assert {flag: singles[flag].tolist() for flag in wanted} == wanted
    window, _ = buffer.read(0, 0, 6, boundary="pad")
    assert {flag: window[flag].tolist() for flag in wanted} == {
        flag: [*values, False, False] for flag, values in wanted.items()
    }


@pytest.mark.parametrize(
    "dtype", [torch.int8, torch.float16, torch.bfloat16, torch.float32, torch.float64]
)
def test_vector_rewards_are_summed_without_overflow(dtype):
    buffer = replay(EpisodeReturn(1), NStep(2, 1), spec=STEP | {"reward": TensorSpec((2,), dtype)})
    buffer.add_episode(episode([1, 2], [[127, -1], [126, 3]]), final_observation=3)
    assert drawn(buffer, "reward", "discounted_return") == {
        (1, (253, 2), (253, 2)),
        (2, (126, 3), (126, 3)),
    }
    wanted = torch.float64 if dtype is torch.float64 else torch.float32
    assert buffer.get_batch(1)[0]["reward"].dtype is wanted


def test_a_return_waits_for_its_episode_to_close():
    buffer = replay(EpisodeReturn(0.5))
    leave_open(buffer, episode([1, 2], [1, 2], None))
    with pytest.raises(NotEnoughDataError, match="episode's close"):
        buffer.get_batch(1)
    step = {"observation": 3, "reward": 4, "terminated": False, "truncated": True}
    buffer.add(step, final_observation=4)
    leave_open(buffer, episode([5], [100], None))
    assert drawn(buffer, "reward", "discounted_return") == {(1, 1, 3), (2, 2, 4), (3, 4, 4)}


@pytest.mark.parametrize("ends_on_loss", [False, True])
def test_returns_over_more_rewards_than_are_read_at_once(ends_on_loss):
    rewards = np.random.default_rng(0).random(3000)
    rewards[[700, 2500]] = -1
    returns = np.zeros(3000)
    following = 0
    for at in reversed(range(3000)):
        goes_on = not (ends_on_loss and rewards[at] < 0)
        returns[at] = following = rewards[at] + 0.999 * following * goes_on
    buffer = replay(*[EndsOnLoss()] * ends_on_loss, EpisodeReturn(0.999), max_length=4000)
    buffer.add_episode(episode(range(3000), rewards.tolist()), final_observation=0)
    batch, _ = buffer.get_batch(512)
    np.testing.assert_allclose(batch["discounted_return"], returns[batch["observation"]], 1e-4)


def test_later_transforms_read_through_a_users():
    buffer = replay(PreviousReward(), Clipped(), FrameStack("previous_reward", 2), NStep(2, 0.5))
    buffer.add_episode(episode([1, 2, 3], [5, -7, 0.5]), final_observation=4)
    assert drawn(buffer, "reward", "previous_reward") == {
        (1, 0.5, (0, 0)),
        (2, -0.75, (0, 5)),
        (3, 0.5, (5, -7)),
    }


def test_n_steps_stop_where_a_users_transform_terminates():
    buffer = replay(EndsOnLoss(), NStep(3, 0.5))
    buffer.add_episode(episode([1, 2, 3], [4, -2, 8], "truncated"), final_observation=4)
    assert drawn(buffer, "reward", "next_observation", "discount") == {
        (1, 3, 3, 0),
        (2, -2, 3, 0),
        (3, 8, 4, 0.5),
    }


def test_a_window_ends_where_a_users_transform_terminates():
    buffer = replay(EndsOnLoss())
    buffer.add_episode(episode([1, 2, 3], [4, -2, 8], "truncated"), final_observation=4)
    _, info = buffer.read(0, 0, 4)
    assert info.mask.tolist() == [True, True, False, False]
    assert info.is_last.tolist() == [False, True, False, False]


@pytest.mark.parametrize("fields", [None, ["discount"]])
def test_a_transform_that_changes_the_flag_that_it_says_it_keeps_is_named(fields):
    class Careless(EndsOnLoss):
        keeps_flags = True

    buffer = replay(Careless(), NStep(3, 0.5))
    buffer.add_episode(episode([1, 2, 3], [4, -2, 8], "truncated"), final_observation=4)
    with pytest.raises(InvalidValueError, match=r"Careless changed 'terminated'.*keeps_flags"):
        buffer.get_batch(100, fields=fields)


class Shifted(Transform):
    def __init__(self, shift, reach):
        self.shift = shift
        self.declared = reach

    def reach(self, episodes):
        return self.declared

    def bind(self, read, rows, rng):
        return lambda path, at: read(path, at + self.shift * (path == "reward"))


@pytest.mark.parametrize("later", [[], [NStep(2, 1)], [FrameStack("reward", 2)]], ids=repr)
@pytest.mark.parametrize(
    ("shift", "declared", "needed"),
    [(1, (0, 0), (0, 1)), (3, (5, 2), (5, 3)), (-2, (1, 9), (2, 9))],
)
def test_a_read_beyond_the_reach_raises_and_names_the_reach_that_works(
    later, shift, declared, needed
):
    short, enough = (replay(Shifted(shift, reach), *later) for reach in (declared, needed))
    unshifted = replay(*later)
    for buffer in (short, enough, unshifted):
        leave_open(buffer, episode(range(15), [2.0**at for at in range(15)], None))
    with pytest.raises(OutOfRangeError, match=re.escape(f"must give at least {needed}")):
        short.read(0, 3)
    assert enough.read(0, 3)[0]["reward"].equal(unshifted.read(0, 3 + shift)[0]["reward"])


@pytest.mark.parametrize("spoil", [torch.Tensor.half, lambda values: values[:1]])
def test_a_transform_that_breaks_its_spec_is_named_though_a_later_one_would_hide_it(spoil):
    class Spoiled(Transform):
        def bind(self, read, rows, rng):
            return lambda path, at: spoil(read(path, at)) if path == "reward" else read(path, at)

    buffer = replay(Spoiled(), NStep(1, 1))
    buffer.add_episode(episode([1, 2], [2049, 1]), final_observation=3)
    with pytest.raises(ShapeError, match=r"'reward'.*Spoiled promises"):
        buffer.get_batch(8)


def test_a_users_transform_may_give_expanded_tensors():
    class AliveBonus(Transform):
        def bind(self, read, rows, rng):
            def read_bonus(path, offsets):
                values = read(path, offsets)
                return torch.ones(()).expand(values.shape) if path == "reward" else values

            return read_bonus

    summed = replay(AliveBonus(), NStep(2, 1))
    padded = replay(AliveBonus())
    for buffer in (summed, padded):
        buffer.add_episode(episode([1, 2]), final_observation=3)
    assert drawn(summed, "reward") == {(1, 2), (2, 1)}
    assert distinct(padded.get_batch(50, 3, boundary="pad")[0]["reward"]) == {(1, 1, 1), (1, 1, 0)}


def test_a_transform_that_breaks_its_spec_is_named_and_the_buffer_goes_on():
    class Widened(Transform):
        dtype = torch.float64

        def bind(self, read, rows, rng):
            return lambda path, at: read(path, at).to(self.dtype if path == "reward" else None)

    buffer = replay(transform := Widened())
    buffer.add_episode(episode([1], [2]), final_observation=2)
    with pytest.raises(InvalidValueError, match=r"'reward'.*float32.*float64"):
        buffer.get_batch(1)
    transform.dtype = torch.float32
    assert drawn(buffer, "reward") == {(1, 2)}


GOALS = STEP | {"observation": {"achieved_goal": NUMBER, "desired_goal": NUMBER}}
HINDSIGHT = Hindsight(torch.eq)
ONE_STEP = NStep(1, 0.5)


@pytest.mark.parametrize(
    ("transforms", "options", "message"),
    [
        ([ONE_STEP], {"episodes": None}, "NStep.*episodes="),
        ([], {"episodes": "autoreset"}, "next_step.*autoreset"),
        ([], {"episodes": Episodes("next_step", terminated="done")}, "done.*terminated="),
        ([], {"spec": STEP | {"truncated": NUMBER}}, "truncated.*bool"),
        ([NStep], {}, "expected a Transform"),
        ([ONE_STEP, FrameStack("observation", 2)], {}, "FrameStack before NStep"),
        ([ONE_STEP, Clipped()], {}, "Clipped before NStep"),
        ([ONE_STEP, ONE_STEP], {}, "must be the last"),
        ([ONE_STEP], {"episodes": "transitions"}, "next_observation"),
        ([ONE_STEP], {"spec": STEP | {"discount": NUMBER}}, "discount.*already"),
        ([ONE_STEP], {"spec": STEP | {"next_observation": NUMBER}}, "next_observation.*already"),
        ([ONE_STEP], {"spec": STEP | {"reward": [NUMBER]}}, "reward.*one tensor"),
        (
            [ONE_STEP],
            {"spec": GOALS | {"next_observation": NUMBER}, "episodes": "transitions"},
            "same spec",
        ),
        ([FrameStack("pixels", 2)], {}, "pixels"),
        ([FrameStack("terminated", 2)], {}, "cannot stack the flag"),
        (
            [FrameStack("next_observation", 2)],
            {"spec": STEP | {"next_observation": NUMBER}, "episodes": "transitions"},
            "along with the observation",
        ),
        (
            [FrameStack("now", 2)],
            {
                "spec": STEP | {"now": {"seen": NUMBER}, "next_observation": NUMBER},
                "episodes": Episodes("transitions", observation="now.seen"),
            },
            "unstacked",
        ),
        *(
            (
                [FrameStack(field, 2)],
                {"spec": STEP | {"next_observation": NUMBER}, "episodes": layout},
                "cannot stack the stored 'next_observation'",
            )
            for field in ("observation", "next_observation")
            for layout in ("next_step", "same_step")
        ),
        ([HINDSIGHT], {}, "desired_goal"),
        ([HINDSIGHT], {"spec": GOALS | {"next_observation": GOALS["observation"]}}, "old goal"),
        ([HINDSIGHT], {"spec": GOALS, "episodes": "transitions"}, "next_observation"),
        ([HINDSIGHT, HINDSIGHT], {"spec": GOALS}, "once"),
        ([ONE_STEP, HINDSIGHT], {"spec": GOALS}, "Hindsight before NStep"),
        ([EpisodeReturn(1), HINDSIGHT], {"spec": GOALS}, "Hindsight before EpisodeReturn"),
        ([FrameStack("observation", 2), HINDSIGHT], {"spec": GOALS}, "Hindsight before FrameStack"),
        (
            [Hindsight(torch.eq, achieved_goal="goal")],
            {"spec": GOALS | {"goal": NUMBER}},
            "must be in the observation",
        ),
        ([Hindsight(torch.eq, desired_goal="reward")], {"spec": GOALS}, "same spec"),
    ],
)
def test_a_refused_combination_says_why_at_construction(transforms, options, message):
    with pytest.raises(InvalidValueError, match=message):
        replay(*transforms, **options)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: NStep(0, 0.5), "n must"),
        (lambda: NStep(1, 1.5), "gamma"),
        (lambda: EpisodeReturn(-1), "gamma"),
        (lambda: FrameStack("observation", 0), "size"),
        (lambda: Hindsight(None), "reward_fn"),
        (lambda: Hindsight(torch.eq, terminated_fn=True), "terminated_fn"),
        (lambda: Hindsight(torch.eq, terminated_fn="drop"), "terminated_fn.*keep"),
        (lambda: Hindsight(torch.eq, "past"), "future.*past"),
        (lambda: Hindsight(torch.eq, {"future": 0}), "more than 0"),
        (lambda: Hindsight(torch.eq, {"future": -1}), "weight"),
        (lambda: Hindsight(torch.eq, fraction=4), "fraction"),
    ],
)
def test_bad_settings_are_named(build, message):
    with pytest.raises(InvalidValueError, match=message):
        build()
