"""Ctrl-C at a random moment in every public call that takes a buffer's lock.

A timer's signal raises KeyboardInterrupt as SIGINT does, and can be aimed at microseconds.
After each, all locks must be free, and every stored row must be right.
"""

import contextlib
import copy
import gc
import pickle
import queue
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import alfbuf
from alfbuf import CompressedSpec, DataBuffer, Queue, ReplayBuffer, TensorSpec
from alfbuf.replay import Normalize, NStep, Prioritized, Scaler
from tests.buffers.processes.children import Child

STORAGES = ("private", "shared", "compressed", "folder")
WIDTH = 8
EPISODE = 4
MANY = 1000  # more rows than a growing buffer has at first
FLAG = TensorSpec((), "bool")


def rows_of(numbers):
    """An episode counts from 0, and ends with a final row, so a false transition shows."""
    numbers = np.asarray(numbers)
    return {
        "observation": numbers[..., None].repeat(WIDTH, -1).astype(np.float32),
        "number": numbers,
        "reward": np.ones(numbers.shape, np.float32),
        "terminated": numbers == EPISODE - 2,
        "truncated": np.zeros(numbers.shape, bool),
    }


class Scene:
    """One buffer of each kind, with rows in it."""

    def __init__(self, storage, folder):
        self.folder = folder
        seen = TensorSpec((WIDTH,))
        spec = {
            "observation": CompressedSpec(seen, "lz4") if storage == "compressed" else seen,
            "number": TensorSpec((), "int64"),
            "reward": TensorSpec(()),
            "terminated": FLAG,
            "truncated": FLAG,
        }

        def options(name):
            path = folder / name if storage == "folder" else None
            return {"path": path, "max_bytes": 2**13}

        self.replay, self.source = (
            ReplayBuffer(
                *(spec, 1, 32),
                episodes="next_step",
                selector=Prioritized(),
                transforms=[Normalize("reward"), NStep(1, 0.9)],
                allow_multiprocess=storage != "private",
                **options(name),
            )
            for name in ("replay", "source")
        )
        self.data = DataBuffer(spec, 32, allow_multiprocess=storage != "private", **options("data"))
        self.queue = Queue(spec, 32, **options("queue"))
        self.closed = Queue(spec, 1, max_bytes=2**13)
        self.episode = rows_of(range(EPISODE))
        self.growing = DataBuffer(
            *(spec | {"spare": FLAG}, None),
            allow_multiprocess=storage != "private",
            path=options("growing")["path"],
        )
        self.growing.add_batch(self.episode | {"spare": [True] * EPISODE})
        self.before_growth = self.growing.state_dict()
        self.source.add_episode(self.episode)
        self.source.add_episode(self.episode)
        self.state = copy.deepcopy(self.source.state_dict())
        self.scaler = Scaler(self.replay)
        self.refill()

    def refill(self):
        self.replay.revive()
        self.replay.end_episodes()
        self.position = self.replay.add_episode(self.episode)
        self.data.add_batch(self.episode)
        self.queue.clear()
        self.queue.put_batch(self.episode)
        if "label" in self.growing.data_spec:
            self.growing.remove_field("label")
        if "spare" not in self.growing.data_spec:
            self.growing.add_field("spare", FLAG, True)
        if len(self.growing) > EPISODE:
            self.growing.load_state_dict(self.before_growth)

    def audit(self, name):
        for buffer in (self.replay, self.source, self.data, self.queue, self.closed, self.growing):
            assert not buffer.internals.store.lock.held(), f"{name} left a lock held"
        assert len(self.replay) or name.endswith("clear"), f"{name} emptied the buffer"
        assert len(self.growing) in (EPISODE, EPISODE + MANY), f"{name} lost rows"
        for rows in (self.replay.gather_all()[0], self.data.get_all(), self.growing.get_all()):
            assert (rows["observation"] == rows["number"][..., None]).all(), f"{name} tore a row"
        if self.replay.can_sample():
            batch, _ = self.replay.get_batch(64)
            steps = batch["next_observation"] - batch["observation"]
            assert (steps == 1).all(), f"{name} made a false transition"


def hold(scene):
    with scene.replay.frozen():
        scene.replay.state_dict()


def grow(scene):
    scene.growing.add_batch(rows_of(np.arange(MANY)) | {"spare": np.ones(MANY, bool)})


def replace_and_compact(scene):
    scene.growing.set_field("observation", 0, 1, np.ones(WIDTH))
    scene.growing.compact()


CALLS = {
    "RingBuffer.enqueue": lambda it: it.replay.enqueue(rows_of([0])),
    "RingBuffer.extend": lambda it: it.replay.extend(rows_of([range(EPISODE)])),
    "RingBuffer.dequeue": lambda it: it.data.dequeue(),
    "RingBuffer.has_space": lambda it: it.replay.has_space(),
    "RingBuffer.has_data": lambda it: it.replay.has_data(),
    "RingBuffer.remove_up_to": lambda it: it.replay.remove_up_to(1),
    "RingBuffer.clear": lambda it: it.replay.clear(),
    "RingBuffer.stop": lambda it: it.replay.stop(),
    "RingBuffer.revive": lambda it: it.replay.revive(),
    "RingBuffer.get_earliest_position": lambda it: it.replay.get_earliest_position(),
    "RingBuffer.get_current_position": lambda it: it.replay.get_current_position(),
    "RingBuffer.get_field": lambda it: it.replay.get_field(None, 0, it.position),
    "RingBuffer.set_field": lambda it: it.replay.set_field("reward", 0, it.position, 2),
    "RingBuffer.set_fields": lambda it: it.replay.set_fields(
        0, it.position, {"reward": 2, "observation": np.zeros(WIDTH)}
    ),
    "RingBuffer.add_field": lambda it: it.growing.add_field("label", FLAG, True),
    "RingBuffer.remove_field": lambda it: it.growing.remove_field("spare"),
    "RingBuffer.compact": replace_and_compact,
    "RingBuffer.nbytes": lambda it: it.growing.nbytes,
    "RingBuffer.max_bytes": lambda it: it.growing.max_bytes,
    "RingBuffer.circular": lambda it: it.growing.circular(3),
    "growth": grow,
    "RingBuffer.frozen": hold,
    "RingBuffer.save": lambda it: it.replay.save(it.folder / "saved"),
    "RingBuffer.flush": lambda it: it.replay.flush(),
    "RingBuffer.total_size": lambda it: len(it.replay),
    "RingBuffer.bytes_in_use": lambda it: it.replay.bytes_in_use,
    "RingBuffer.compression_ratio": lambda it: it.replay.compression_ratio,
    "RingBuffer.metadata": lambda it: it.replay.metadata.update(position=it.position),
    "RingBuffer.state_dict": lambda it: it.replay.state_dict(),
    "RingBuffer.load_state_dict": lambda it: it.replay.load_state_dict(it.state),
    "RingBuffer.share_memory": lambda it: copy.deepcopy(it.replay).share_memory(),
    "deepcopy": lambda it: copy.deepcopy(it.replay),
    "pickle": lambda it: pickle.dumps(it.replay),
    "ReplayBuffer.add": lambda it: it.replay.add(rows_of(0)),
    "ReplayBuffer.add_batch": lambda it: it.replay.add_batch(rows_of([0])),
    "ReplayBuffer.add_episode": lambda it: it.replay.add_episode(it.episode),
    "ReplayBuffer.copy_from": lambda it: it.replay.copy_from(it.source),
    "ReplayBuffer.get_batch": lambda it: it.replay.get_batch(4),
    "ReplayBuffer.read": lambda it: it.replay.read(0, it.position),
    "ReplayBuffer.batches": lambda it: [*it.replay.batches(16)],
    "ReplayBuffer.reader": lambda it: it.replay.reader((0, it.position)).get_batch(4),
    "RingBuffer.statistics": lambda it: it.replay.statistics("terminated"),
    "Pass.state_dict": lambda it: it.replay.batches(16).load_state_dict(
        it.replay.batches(4).state_dict()
    ),
    "ReplayBuffer.can_sample": lambda it: it.replay.can_sample(),
    "ReplayBuffer.update_priority": lambda it: it.replay.update_priority(0, it.position, 2),
    "ReplayBuffer.check": lambda it: it.replay.check(),
    "ReplayBuffer.gather_all": lambda it: it.replay.gather_all(),
    "ReplayBuffer.list_episodes": lambda it: it.replay.list_episodes(),
    "ReplayBuffer.get_episode": lambda it: it.replay.get_episode(0, it.position),
    "ReplayBuffer.get_episodes": lambda it: it.replay.get_episodes(2),
    "ReplayBuffer.drop_episodes": lambda it: it.replay.drop_episodes(0, it.position),
    "ReplayBuffer.end_episodes": lambda it: it.replay.end_episodes(),
    "ReplayBuffer.continue_episodes": lambda it: it.replay.continue_episodes(),
    "ReplayBuffer.get_episode_begin_position": lambda it: it.replay.get_episode_begin_position(
        it.position, 0
    ),
    "ReplayBuffer.steps_to_episode_end": lambda it: it.replay.steps_to_episode_end(it.position, 0),
    "Scaler.refresh": lambda it: it.scaler.refresh(it.replay),
    "DataBuffer.add_batch": lambda it: it.data.add_batch(it.episode),
    "DataBuffer.get_batch": lambda it: it.data.get_batch(4),
    "DataBuffer.get_batch_by_indices": lambda it: it.data.get_batch_by_indices([0]),
    "DataBuffer.get_all": lambda it: it.data.get_all(),
    "DataBuffer.batches": lambda it: [*it.data.batches(16)],
    "DataBuffer.current_size": lambda it: it.data.current_size,
    "DataBuffer.current_pos": lambda it: it.data.current_pos,
    "DataBuffer.is_full": lambda it: it.data.is_full(),
    "Queue.put": lambda it: it.queue.put(rows_of(0)),
    "Queue.put_nowait": lambda it: it.queue.put_nowait(rows_of(0)),
    "Queue.put_batch": lambda it: it.queue.put_batch(it.episode),
    "Queue.get": lambda it: it.queue.get(),
    "Queue.get_nowait": lambda it: it.queue.get_nowait(),
    "Queue.get_batch": lambda it: it.queue.get_batch(2),
    "Queue.get_batch, waiting": lambda it: wait_in_vain(it.queue),
    "Queue.qsize": lambda it: it.queue.qsize(),
    "Queue.empty": lambda it: it.queue.empty(),
    "Queue.full": lambda it: it.queue.full(),
    "Queue.close": lambda it: it.closed.close(),
    "load": lambda it: alfbuf.load(saved(it)),
}

# Public names that only read what never changes.
WITHOUT_LOCK = {
    *("data_spec", "device", "output_device", "is_shared", "num_environments"),
    *("max_length", "episodes", "selector", "transforms", "limiter"),
    "output_spec",
}


def wait_in_vain(items):
    with contextlib.suppress(queue.Empty):
        items.get_batch(32, timeout=0.001)


def saved(scene):
    """A folder that is open already, or else a file."""
    if (scene.folder / "source").exists():
        return scene.folder / "source"
    if not (scene.folder / "file").exists():
        scene.source.save(scene.folder / "file")
    return scene.folder / "file"


def interrupt(call, scene, delay):
    """Whether the signal came before the call returned."""
    is_armed = False
    has_returned = False

    # On a busy machine a handler can run after the timer was stopped, and would strike the audit.
    def raise_once(number, frame):
        nonlocal is_armed
        if is_armed:
            is_armed = False
            raise KeyboardInterrupt

    signal.signal(signal.SIGALRM, raise_once)
    with contextlib.suppress(KeyboardInterrupt):
        is_armed = True
        signal.setitimer(signal.ITIMER_REAL, delay)
        call(scene)
        has_returned = True
        is_armed = False
    signal.setitimer(signal.ITIMER_REAL, 0)
    return not has_returned


def report_unless_interrupt(unraisable):
    """Python drops an interrupt that strikes in a finalizer. It then does not count as a hit."""
    if unraisable.exc_type is not KeyboardInterrupt:
        sys.__unraisablehook__(unraisable)


def strike(storage, names, strikes, seed):
    gc.disable()  # so that the signals strike in the calls, and not in the collector
    sys.unraisablehook = report_unless_interrupt
    rng = random.Random(seed)
    hits = 0
    with tempfile.TemporaryDirectory() as folder:
        scene = Scene(storage, Path(folder))
        for name in names:
            durations = []
            for _ in range(3):
                began = time.perf_counter()
                CALLS[name](scene)
                durations.append(time.perf_counter() - began)
                scene.refill()
            goal = hits + strikes
            while hits < goal:
                hits += interrupt(CALLS[name], scene, rng.uniform(1e-6, min(durations) + 5e-6))
                scene.audit(name)
                scene.refill()
                gc.collect(0)
    return hits


def run(strikes, seed, storages=STORAGES, names=None):
    """Interrupts each call that often in each storage. Returns the number of interrupts."""
    hits = 0
    for storage in storages:
        with Child(strike, storage, names or [*CALLS], strikes, seed) as child:
            hits += child.result(timeout=120 + 2 * strikes)
    return hits
