"""Samples a tiny ring that writers overrun and an editor rewrites, and checks every batch.

`python -m tests.overrun` is the long form. It also measures how far drawing again skews a batch.
"""

import argparse
import contextlib
import itertools
import time

import numpy as np
import torch

from alfbuf import CompressedSpec, ReplayBuffer, TensorSpec, TextSpec
from alfbuf.errors import NotEnoughDataError
from alfbuf.replay import FrameStack, NStep, Prioritized, Transform, Uniform
from tests.buffers.processes.children import Child

ENVS = 2
LENGTH = 16
PERIOD = 7  # the rows of an episode, with its final row
INTEGER = TensorSpec((), torch.int64)
FLAG = TensorSpec((), torch.bool)


class Unchanged(Transform):
    """Sends every field through Python, and checks that no overwritten row gets that far."""

    keeps_flags = True

    def bind(self, read, rows, rng):
        def read_checked(path, offsets):
            values = read(path, offsets)
            if path == "observation":
                stamps = (rows.positions[:, None] + rows.clip(offsets)) * ENVS + rows.env_ids[
                    :, None
                ]
                assert (values.numpy() == stamps[..., None]).all(), "a torn row reached a transform"
            return values

        return read_checked


def text_of(stamp, width):
    """As many bytes as `width` words take, and up to four words more."""
    return f"{stamp % 10**8:08}" * (width + stamp % 5)


def write(buffer, env, width):
    step = {"observation": np.empty(width, np.int64), "edited": np.zeros(width, np.int64)}
    for position in itertools.count():
        step["observation"][:] = position * ENVS + env
        if "text" in buffer.data_spec:
            step["text"] = text_of(position * ENVS + env, width)
        flags = {"terminated": position % PERIOD == PERIOD - 2, "truncated": False}
        buffer.add(step | flags | {"reward": float(position)}, env)


def edit(buffer, width):
    """Gives all the rows of an env one new value, so a window may hold that, and zeros."""
    for version in itertools.count(1):
        time.sleep(0.0002)
        env = version % ENVS
        end = int(buffer.get_current_position()[version % ENVS])
        positions = np.arange(max(end - LENGTH, 0), end)
        buffer.set_field("edited", env, positions, np.full((len(positions), width), version))


def check(batch, info):
    positions = info.positions.numpy()[:, None] + np.arange(batch["reward"].shape[1])
    begins = positions - positions % PERIOD
    steps = np.minimum(begins + PERIOD - 1 - positions, 2)
    for name, newest in {"observation": positions, "next_observation": positions + steps}.items():
        frames = np.maximum(newest[..., None] + [-1, 0], begins[..., None])
        stamps = frames * ENVS + info.env_ids.numpy()[:, None, None]
        assert (batch[name].numpy() == stamps[..., None]).all(), f"a torn sample, in {name!r}"
    if "text" in batch:
        stamps = (positions * ENVS + info.env_ids.numpy()[:, None]).tolist()
        width = batch["edited"].shape[-1]
        texts = [[text_of(stamp, width) for stamp in window] for window in stamps]
        assert batch["text"] == texts, "a torn sample, in 'text'"
    rewards = (steps > 0) * positions + (steps > 1) * (positions + 1)
    assert (batch["reward"].numpy() == rewards).all(), "a torn sample, in 'reward'"
    assert (info.mask.numpy() == (steps > 0)).all(), "a torn sample, in the mask"
    edited = batch["edited"].numpy()
    assert (edited == edited[..., :1]).all(), "a torn sample, in an edited row"
    newest = edited[..., 0].max(axis=1, keepdims=True)
    assert ((edited[..., 0] == newest) | (edited[..., 0] == 0)).all(), "a torn sample: half an edit"


def run(batches, width, selector, through_python=False, codec=None, has_text=False):
    """Raises AssertionError at the first wrong batch. Returns how many rows were written."""
    row = TensorSpec((width,), torch.int64)
    spec = {"observation": row, "edited": row, "reward": TensorSpec((), torch.float64)}
    if codec:  # a decoder that saw torn bytes would raise, or give a wrong row
        spec["observation"] = CompressedSpec(row, codec)
    if has_text:
        spec["text"] = TextSpec()
    buffer = ReplayBuffer(
        spec | {"terminated": FLAG, "truncated": FLAG},
        ENVS,
        LENGTH,
        episodes="next_step",
        selector=selector,
        transforms=[*[Unchanged()] * through_python, FrameStack("observation", 2), NStep(2, 1)],
        allow_multiprocess=True,
        max_bytes=ENVS * LENGTH * (6 * width if has_text else 18),  # too few for all the rows
    )
    with contextlib.ExitStack() as stack:
        jobs = [(write, buffer, env, width) for env in range(ENVS)] + [(edit, buffer, width)]
        others = [stack.enter_context(Child(*job)) for job in jobs]
        for _ in range(batches):
            check(*buffer.get_batch(8, 3, timeout=60))
        for other in others:
            assert not other.is_done(), other.result()
    return int(buffer.get_current_position().sum())


def skew(batches, length=512, width=512, size=256):
    """The total variation between the ages that were drawn and uniform ones, and the bound on it:
    the mean share of the ring that was overwritten during a call.
    """
    buffer = ReplayBuffer(TensorSpec((width,), torch.int64), 1, length, allow_multiprocess=True)
    buffer.extend(np.zeros((1, length, width), np.int64))
    row = np.zeros(width, np.int64)
    cursor = buffer.internals.store.next
    counts = np.zeros(17)
    overwritten = 0.0

    def keep_writing():
        while True:
            buffer.add(row)

    with Child(keep_writing):
        for _ in range(batches):
            with contextlib.suppress(NotEnoughDataError):
                before = int(cursor[0])
                positions = buffer.get_batch(size)[1].positions.numpy()
                overwritten += min(int(cursor[0]) - before, length) / length
                counts += np.bincount(
                    ((positions - before + length) * 16 // length).clip(0, 16), minlength=17
                )
    return abs(counts / counts.sum() - [*[1 / 16] * 16, 0]).sum() / 2, overwritten / batches


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, default=10**6)
    options = parser.parse_args()
    torch.set_num_threads(1)
    # Rows of 1,024 words are written outside the lock, and narrow ones under it.
    cases = [(0.4, 32, Uniform()), (0.4, 32, Prioritized()), (0.1, 1024, Uniform())]
    cases += [(0.1, 32, Uniform(), True), (0.1, 32, Uniform(), False, "lz4")]
    cases += [(0.02, 2048, Uniform(), False, None, True)]
    for share, *case in cases:
        batches = round(share * options.batches)
        rows = run(batches, *case)
        print(f"{batches:,} batches were whole, beside {rows:,} rows written: {case}", flush=True)
    for size in (16, 256):
        found, bound = skew(max(options.batches // 200, 1), size=size)
        print(f"batches of {size}: a skew of {found:.4f}, with {bound:.4f} of the ring overwritten")


if __name__ == "__main__":
    main()
