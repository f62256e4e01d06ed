"""Direct calls of the C, with unusual inputs. Under `make sanitize`, a stray access is a fault."""

import contextlib
import shutil
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch

from alfbuf import ReplayBuffer, RingBuffer, TensorSpec
from alfbuf.engine import native
from alfbuf.engine.interface import DONE, REFUSED
from alfbuf.engine.native import _host
from alfbuf.errors import AlfbufError
from alfbuf.replay import EpisodeReturn, FrameStack, NStep, Prioritized, Uniform
from tests.conftest import use_engine
from tests.engine.test_structs import compiler_errors
from tests.replay.helpers import STEP

HEADERS = sorted((Path(native.__file__).parent / "rows").glob("*.h"))


@pytest.fixture(autouse=True)
def native_engine():
    with use_engine("c"):
        yield


def step(rng, envs):
    values = {name: rng.random((envs, *spec.shape), np.float32) for name, spec in STEP.items()}
    values = {
        name: value.astype(torch.empty(0, dtype=STEP[name].dtype).numpy().dtype)
        for name, value in values.items()
    }
    return values | {flag: rng.random(envs) < 0.2 for flag in ("terminated", "truncated")}


@pytest.mark.parametrize("selector", [Uniform(), Prioritized()], ids=str)
def test_a_garbled_episode_index_gives_batches_of_stored_rows(selector):
    """A reader without the lock may see any tags and starts."""
    rng = np.random.default_rng(0)
    transforms = [FrameStack("observation", 3), EpisodeReturn(1), NStep(3, 1)]
    buffer = ReplayBuffer(
        STEP, 3, 13, episodes="next_step", selector=selector, transforms=transforms
    )
    state = buffer.internals.store.state
    drawn = 0
    for _ in range(300):
        buffer.add_batch(step(rng, 3))
        for name in ("episode_tags", "episode_starts"):
            limits = np.iinfo(state[name].dtype)
            state[name][rng.integers(3), rng.integers(13)] = rng.choice(
                [limits.min, -1, 7, limits.max]
            )
        for boundary in ("cross", "within", "pad"):
            with contextlib.suppress(AlfbufError):
                _, info = buffer.get_batch(16, 3, boundary=boundary, burn_in=1)
                assert (info.positions < buffer.get_current_position()[info.env_ids]).all()
                drawn += 1
    assert drawn > 300


PAIR = np.ones((2, 3), np.float32)


@pytest.mark.parametrize(
    ("values", "env_ids"),
    [
        (PAIR[:1], None),
        (PAIR[:, :2], None),
        (PAIR.astype(">f4"), None),
        (PAIR.astype(np.int32), None),
        (np.ma.array(PAIR), None),
        (torch.ones(2, 3)._neg_view(), None),
        (torch.ones(2, 3, device="meta"), None),
        (torch.ones(2, 3).to_sparse(), None),
        (torch._efficientzerotensor(4, 3)[2:], None),
        ({"a": PAIR}, None),
        (None, None),
        (PAIR, [0, 0]),
        (PAIR, [0, 2]),
        (PAIR, [-1, 0]),
        (PAIR, [0, 2**70]),
        (PAIR, [False, True]),
        (PAIR, np.array([0.0, 1.0])),
        (PAIR, np.array([[0, 1]])),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_write_that_cannot_be_copied_as_it_is_goes_to_python(values, env_ids):
    ring = RingBuffer(TensorSpec((3,)), 2, 4)
    assert ring.internals.engine.append(values, env_ids, 0, None, None, None) == REFUSED
    assert len(ring) == 0
    assert ring.internals.engine.append(PAIR, [1, 0], 0, None, None, None) == DONE


@pytest.mark.parametrize("kind", [np.asarray, torch.as_tensor])
@pytest.mark.parametrize("as_objects", [False, True])
def test_the_write_of_a_real_run_needs_no_python(kind, as_objects):
    buffer = ReplayBuffer(STEP, 2, 8, episodes="same_step", selector=Prioritized())
    values = step(np.random.default_rng(0), 2) | {
        "reward": np.ones(2),
        "truncated": np.zeros(2, bool),
    }
    values = {
        name: kind(value)
        for name, value in (values | {"terminated": np.array([False, True])}).items()
    }
    final = values["observation"]
    if as_objects:
        final = np.array([None, None])
        final[1] = values["observation"][1]
    assert (
        buffer.internals.engine.append(values, kind([1, 0]), 0, final, kind([1.0, 2.0]), None)
        == DONE
    )
    assert buffer.get_current_position().tolist() == [2, 1]
    assert buffer.internals.engine.update(kind([0]), kind([0]), kind([3.0]), 0) == DONE


@pytest.mark.skipif(not shutil.which("gcc"), reason="there is no compiler")
@pytest.mark.parametrize("header", HEADERS, ids=lambda header: header.name)
def test_a_header_of_rows_needs_no_library(header):
    """It is compiled without standard headers, and any undeclared function is an error."""
    source = f'#define bool _Bool\n#define true 1\n#define false 0\n#include "{header}"'
    assert compiler_errors(source, "-nostdinc", "-Werror=implicit-function-declaration") == ""


def test_the_crc_is_that_of_zlib():
    data = np.random.default_rng(0).bytes(2**20 + 300)
    for size in [*range(300), len(data) - 7]:
        part = data[size % 7 :][:size]
        assert _host.crc32(part, size) == zlib.crc32(part, size)
