import dataclasses
import itertools
import multiprocessing
import os

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict import TensorDict

import alfbuf
from alfbuf import CompressedSpec, ReplayBuffer, TensorSpec
from alfbuf.errors import AlfbufError, FormatError
from alfbuf.replay import FrameStack, Hindsight, Normalize, NStep, Scaler

FLAG = TensorSpec((), torch.bool)
REST = {"reward": TensorSpec(()), "terminated": FLAG, "truncated": FLAG}
SPEC = {"observation": TensorSpec((2,), torch.float64), **REST}
GOALS = {"observation": dict.fromkeys(("achieved_goal", "desired_goal"), TensorSpec(())), **REST}


def make(*transforms, spec=SPEC, layout="same_step", envs=1, size=64, **options):
    if layout == "transitions":
        spec = spec | {"next_observation": spec["observation"]}
    transforms = transforms or (Normalize(), NStep(1, 0.9))
    return ReplayBuffer(spec, envs, size, episodes=layout, transforms=transforms, **options)


def write(buffer, observations, env=0):
    """One episode, which is truncated. The last observation is the final one."""
    count = len(observations) - 1
    layout = buffer.episodes.layout
    steps = {"observation": observations[:-1], "reward": np.ones(count)}
    steps |= {"terminated": np.zeros(count, bool), "truncated": np.arange(count) == count - 1}
    if layout == "transitions":
        buffer.add_episode(steps | {"next_observation": observations[1:]}, env)
    else:
        final = observations[-1] if buffer.episodes.has_final_rows else None
        buffer.add_episode(steps, env, final_observation=final)


def statistics(buffer, path="observation"):
    return [each.tolist() for each in Scaler(buffer).statistics(path)]


@pytest.mark.parametrize("layout", ["same_step", "next_step", "transitions", "no_final"])
@settings(max_examples=8)
@given(lengths=st.lists(st.integers(2, 6), min_size=1, max_size=8), seed=st.integers(0, 99))
def test_batches_are_scaled_by_all_the_steps_written_so_far(layout, lengths, seed):
    rng = np.random.default_rng(seed)
    buffer = make(Normalize(clip=1.5), NStep(1, 0.9), layout=layout, envs=2, size=8, seed=seed)
    written = []
    rows = {0: [], 1: []}
    for length in lengths:
        env = int(rng.integers(2))
        episode = rng.normal([1e6, -3], [2, 50], (length + 1, 2))
        write(buffer, episode, env)
        written += list(episode[:-1])
        rows[env] += itertools.pairwise(episode)
        rows[env] += [None] * buffer.episodes.has_final_rows
        batch, info = buffer.get_batch(6)
        raw = np.array(
            [rows[e][p] for e, p in zip(info.env_ids.tolist(), info.positions, strict=True)]
        )
        expected = (raw - np.mean(written, 0)) / np.maximum(np.std(written, 0), 0.01)
        found = np.stack([batch["observation"], batch["next_observation"]], 1)
        np.testing.assert_allclose(found, expected.clip(-1.5, 1.5), atol=1e-6)
        assert np.array_equal(
            buffer.get_field("observation", info.env_ids, info.positions), raw[:, 0]
        )
        by_module = Scaler(buffer)({"observation": raw[:, 0], "next_observation": raw[:, 1]})
        torch.testing.assert_close(by_module, {key: batch[key] for key in by_module})


def test_counting_leaves_out_what_is_not_finite():
    buffer = make()
    assert statistics(buffer) == [[0, 0], [1, 1]]
    write(buffer, np.array([[1, 7], [np.nan, 7], [5, np.inf], [1, 1e300], [5, 7], [99, 99]]))
    assert statistics(buffer) == [[3, 7], [2, 0.01]]


def test_a_goal_that_was_reached_still_equals_the_one_that_was_set():
    hindsight = Hindsight(lambda achieved, desired: achieved + 100 * desired, "final", 1)
    buffer = make(hindsight, Normalize(), NStep(1, 0.9), spec=GOALS, layout="next_step")
    goals = {"achieved_goal": [1, 1, 2], "desired_goal": [5, 5, 5]}
    flags = {"terminated": [False] * 3, "truncated": [False, True, False]}
    buffer.add_episode({"observation": goals, "reward": [0, 0, 0], **flags})
    batch, info = buffer.get_batch(16)
    assert (batch["observation"]["desired_goal"] == (2 - 3) / 2).all()
    assert torch.equal(batch["next_observation"]["achieved_goal"], info.positions / 2 - 1)
    assert torch.equal(batch["reward"], 201.0 + info.positions)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_integers_become_floats_in_stacks_and_padding_stays_zero(device):
    spec = SPEC | {"observation": TensorSpec((), torch.uint8)}
    buffer = make(Normalize(), FrameStack("observation", 2), spec=spec, device=device)
    write(buffer, np.array([2, 6, 0]))
    batch, info = buffer.get_batch(32, 4, boundary="pad")
    windows = batch["observation"][info.positions == 0]
    assert windows.dtype is torch.float32
    assert windows[0].tolist() == [[-1, -1], [-1, 1], [1, -2], [0, 0]]


def test_a_scaler_is_frozen_until_it_is_refreshed():
    buffer = make()
    write(buffer, np.array([[0, 0], [2, 4], [0, 0]]))
    scaler = Scaler(buffer)
    write(buffer, np.array([[4, 8], [0, 0]]))
    buffer.get_batch(1)
    assert scaler({"observation": torch.tensor([3, 3])})["observation"].tolist() == [2, 0.5]
    scaler.refresh(buffer)
    assert scaler.statistics("next_observation")[0].tolist() == pytest.approx([2, 4])
    for wrong, words in [
        (torch.zeros(2), "nest with"),
        ({"observation": torch.zeros(2, 1)}, "2, 1"),
    ]:
        with pytest.raises(AlfbufError, match=words):
            scaler(wrong)


def test_the_statistics_outlive_their_rows_in_every_stored_form(tmp_path):
    buffer = make(size=3, path=tmp_path / "folder")
    write(buffer, np.array([[0, 0], [0, 0], [9, 9]]))
    buffer.get_batch(1)
    write(buffer, np.array([[2, 4], [2, 4], [9, 9]]))
    buffer.save(tmp_path / "file")
    buffer.flush()
    copy = make(size=3)
    copy.load_state_dict(buffer.state_dict())
    del buffer
    for each in (copy, alfbuf.load(tmp_path / "file"), alfbuf.load(tmp_path / "folder")):
        assert statistics(each) == [[1, 2], [1, 2]]
    other = alfbuf.load(tmp_path / "file", transforms=[Normalize(["observation", "reward"])])
    assert statistics(other)[0] == [2, 4]


REAL_DTYPES = [
    "bool",
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    *("float16", "bfloat16", "float32", "float64"),
]


@pytest.mark.parametrize(
    ("dtype", "size", "is_compressed"),
    [(dtype, 5, False) for dtype in REAL_DTYPES]
    + [("float32", size, False) for size in (0, 1, 2, 3, 4, 17, 64, 65, 600)]
    + [("uint8", 300, True)],
)
def test_every_dtype_and_size_is_counted_and_scaled(dtype, size, is_compressed):
    numbers = np.random.default_rng(0).normal(0, 40, (12, size))
    numbers = numbers > 0 if dtype == "bool" else abs(numbers) if "uint" in dtype else numbers
    values = torch.tensor(numbers).to(getattr(torch, dtype))
    leaf = TensorSpec((size,), dtype)
    spec = SPEC | {"observation": CompressedSpec(leaf) if is_compressed else leaf}
    buffer = make(Normalize(clip=1.2), spec=spec, layout="no_final")
    write(buffer, torch.cat([values, values[:1]]))
    exact = values.double().numpy()
    wanted = ((exact - exact.mean(0)) / np.maximum(exact.std(0), 0.01)).clip(-1.2, 1.2)
    batch, _ = buffer.read(0, 0, 14, boundary="pad")
    np.testing.assert_allclose(batch["observation"][:12], wanted, rtol=1e-6, atol=1e-12)
    assert not batch["observation"][12:].any()


def test_every_float16_is_read_as_it_is():
    values = np.arange(2**16, dtype=np.uint16).view(np.float16)
    spec = SPEC | {"observation": TensorSpec((2**16,), "float16")}
    buffer = make(Normalize(), spec=spec, layout="no_final", size=2)
    write(buffer, np.stack([values, values]))
    assert statistics(buffer)[0] == np.where(np.isfinite(values), values, 0).tolist()


def test_a_write_that_is_counted_in_several_turns_gives_the_same_statistics():
    values = np.random.default_rng(0).normal(5, 3, (2, 301, 4000)).astype(np.float32)
    buffer = make(spec=SPEC | {"observation": TensorSpec((4000,))}, envs=2, size=301)
    for env in range(2):
        write(buffer, values[env], env)
    steps = values[:, :-1].reshape(-1, 4000).astype(float)
    np.testing.assert_allclose(statistics(buffer), [steps.mean(0), steps.std(0)], rtol=1e-11)


@pytest.mark.parametrize(("part", "value"), [("slot", 2), ("sums", np.nan), ("counted", -1)])
def test_damaged_statistics_are_refused(part, value):
    state = make().state_dict()
    next(state[key] for key in state if key.endswith(f"_{part}")).fill_(value)
    with pytest.raises(FormatError, match="Normalize"):
        make().load_state_dict(state)


def count_and_die(buffer):
    write(buffer, np.array([[0, 0], [0, 0], [9, 9]]))
    buffer.get_batch(1)
    write(buffer, np.array([[2, 4], [2, 4], [9, 9]]))
    # It dies as it decodes the rewards, by when it has counted the observations.
    buffer.internals.engine.decoded_rows = lambda *_: os._exit(7)
    buffer.get_batch(1)


def test_processes_share_the_statistics_and_one_may_die_while_it_counts():
    spec = SPEC | {"reward": CompressedSpec(TensorSpec(()))}
    buffer = make(Normalize(["observation", "reward"]), spec=spec, size=3, allow_multiprocess=True)
    process = multiprocessing.get_context("fork").Process(target=count_and_die, args=(buffer,))
    process.start()
    process.join(60)
    assert process.exitcode == 7
    assert statistics(buffer) == [[1, 2], [1, 2]]


@pytest.mark.parametrize(
    ("transforms", "words"),
    [
        (lambda: [Normalize([])], "list of paths"),
        (lambda: [Normalize(min_std=0)], "more than 0"),
        (lambda: [Normalize("observaton")], "observaton"),
        (lambda: [Normalize("terminated")], "flag"),
        (lambda: [Normalize("next_observation")], "name only that"),
        (lambda: [Normalize(), Normalize("reward")], "once"),
        (lambda: [Normalize(), Hindsight(max)], "list Hindsight before Normalize"),
        (lambda: [FrameStack("reward", 2), Normalize()], "list Normalize before FrameStack"),
    ],
)
def test_what_would_be_wrong_is_refused(transforms, words):
    with pytest.raises(AlfbufError, match=words):
        make(*transforms(), spec=GOALS, layout="transitions")


def test_a_scaler_takes_the_records_that_a_buffer_takes():
    buffer = make()
    seen = torch.tensor([[3, 3]])
    write(buffer, np.array([[0, 0], [2, 4], [0, 0]]))
    step = dataclasses.make_dataclass("Step", ["observation"])
    for record in (TensorDict({"observation": seen}, [1]), step(seen)):
        assert Scaler(buffer)(record)["observation"].tolist() == [[2, 0.5]]


def test_a_folder_and_a_file_gain_statistics(tmp_path):
    write(make(NStep(1, 0.9), path=tmp_path / "folder"), np.array([[0, 0], [2, 4], [0, 0]]))
    alfbuf.load(tmp_path / "folder").save(tmp_path / "file")
    for path in tmp_path / "file", tmp_path / "folder":
        assert statistics(alfbuf.load(path, transforms=[Normalize()])) == [[1, 2], [1, 2]]


@pytest.mark.parametrize("layout", ["next_step", "same_step", "no_final"])
@pytest.mark.parametrize(
    "other",
    [TensorSpec((3,)), TensorSpec((2, 1)), TensorSpec((2,), torch.complex64), alfbuf.TextSpec()],
)
def test_a_field_that_only_has_the_name_of_the_next_observation_is_refused(layout, other):
    with pytest.raises(AlfbufError, match="scale 'next_observation' as the next value"):
        make(Normalize(), spec=SPEC | {"next_observation": other}, layout=layout)
