"""Every operation of RingBuffer and DataBuffer, against plain lists."""

import collections
import itertools

import numpy as np
import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from alfbuf import DataBuffer, RingBuffer, TensorSpec, nest
from alfbuf.errors import InvalidValueError, NotEnoughDataError, OutOfRangeError

Pose = collections.namedtuple("Pose", "angle joints")
SPEC = {
    "id": TensorSpec((), torch.int64),
    "pose": Pose(TensorSpec(()), [TensorSpec((3,), torch.int16), TensorSpec((), torch.bool)]),
}


def strided(array):
    return np.stack([array, array], -1)[..., 0]


FORMS = st.sampled_from([np.asarray, torch.tensor, strided, np.ndarray.tolist])
SMALL = st.integers(0, 12)


def record(ids, form=np.asarray):
    """Every field is a function of the id, so the lists need to hold only ids."""
    ids = np.asarray(ids, np.int64)
    joints = [(ids[..., None] + np.arange(3)).astype(np.int16), ids % 3 == 0]
    leaves = {"id": ids, "pose": Pose((ids / 2).astype(np.float32), joints)}
    return nest.map_structure(lambda leaf: form(np.asarray(leaf)) if ids.size else leaf, leaves)


def ids_in(batch):
    wanted = record(batch["id"].numpy())
    nest.assert_same_structure(batch, SPEC)
    for found, leaf in zip(nest.flatten(batch), nest.flatten(wanted), strict=True):
        assert (found.numpy().dtype, found.tolist()) == (leaf.dtype, leaf.tolist())
    return batch["id"].tolist()


class RingMachine(RuleBasedStateMachine):
    @initialize(envs=st.integers(1, 4), max_length=st.integers(1, 7), shared=st.booleans())
    def build(self, envs, max_length, shared):
        self.buffer = self.new_buffer(envs, max_length, shared)
        self.envs = self.buffer.num_environments
        self.max_length = max_length
        self.shared = shared
        self.lists = [[] for _ in range(self.envs)]
        self.ends = [0] * self.envs
        self.serial = itertools.count()
        self.is_stopped = False
        self.outputs = []

    def new_buffer(self, envs, max_length, shared):
        return RingBuffer(SPEC, envs, max_length, allow_multiprocess=shared)

    def some_envs(self, choice):
        """Env ids for the lists, and for the buffer. Each `choice` is another ordered subset."""
        subsets = [
            [*ids]
            for n in range(self.envs)
            for ids in itertools.permutations(range(self.envs), n + 1)
        ]
        if choice % 3 == 0:
            return [*range(self.envs)], None
        ids = subsets[choice // 3 % len(subsets)]
        return ids, (np.array, torch.tensor, list)[choice % 5 % 3](ids)

    def append(self, env, items):
        self.lists[env] = (self.lists[env] + items)[-self.max_length :]
        self.ends[env] += len(items)

    def start(self, env):
        return self.ends[env] - len(self.lists[env])

    def kept(self, output):
        self.outputs.append((output, ids_in(output)))
        return self.outputs[-1][1]

    @rule(choice=st.integers(0, 200), steps=st.none() | SMALL, form=FORMS, blocking=st.booleans())
    def write(self, choice, steps, form, blocking):
        ids, given = self.some_envs(choice)
        count = 1 if steps is None else steps
        items = [[next(self.serial) for _ in range(count)] for _ in ids]
        method = self.buffer.enqueue if steps is None else self.buffer.extend
        batch = record([each[0] for each in items] if steps is None else items, form)
        blocking &= self.shared
        if blocking and count > self.max_length:
            with pytest.raises(InvalidValueError, match="for ever"):
                method(batch, given, True)
            return
        fits = all(len(self.lists[env]) + count <= self.max_length for env in ids)
        is_written = not blocking or (fits and not self.is_stopped)
        assert method(batch, given, blocking, 0 if blocking else None) is is_written
        for env, each in zip(ids, items, strict=True):
            self.append(env, each * is_written)

    @rule(choice=st.integers(0, 200), n=st.integers(1, 3), blocking=st.booleans())
    def dequeue(self, choice, n, blocking):
        ids, given = self.some_envs(choice)
        blocking &= self.shared and n <= self.max_length
        has_data = all(len(self.lists[env]) >= n for env in ids)
        assert self.buffer.has_data(given, n) is has_data
        if blocking and (self.is_stopped or not has_data):
            assert self.buffer.dequeue(given, n, True, 0) is None
        elif has_data:
            found = self.kept(self.buffer.dequeue(given, n, blocking))
            assert found == [[self.lists[env].pop(0) for _ in range(n)] for env in ids]
        else:
            with pytest.raises(NotEnoughDataError):
                self.buffer.dequeue(given, n)

    @rule(choice=st.integers(0, 200), n=st.sampled_from([0, 1, 2, 100, None]))
    def remove(self, choice, n):
        ids, given = self.some_envs(choice)
        has_space = all(len(self.lists[env]) < self.max_length for env in ids)
        assert self.buffer.has_space(given) is has_space
        assert self.buffer.get_earliest_position(given).tolist() == [*map(self.start, ids)]
        self.buffer.clear(given) if n is None else self.buffer.remove_up_to(n, given)
        for env in ids:
            del self.lists[env][:n]

    @rule()
    def stop_or_revive(self):
        self.buffer.revive() if self.is_stopped else self.buffer.stop()
        self.is_stopped = not self.is_stopped

    @rule(picks=st.lists(st.tuples(SMALL, st.integers(0, 8)), min_size=1, max_size=5), form=FORMS)
    def set_field(self, picks, form):
        handles = [(env % self.envs, self.ends[env % self.envs] - 1 - age) for env, age in picks]
        items = [next(self.serial) for _ in handles]
        arguments = None, *zip(*handles, strict=True), record(items, form)
        if min(position for _, position in handles) < 0:
            with pytest.raises(OutOfRangeError):
                self.buffer.set_field(*arguments)
            return
        self.buffer.set_field(*arguments)
        for (env, position), item in zip(handles, items, strict=True):
            if position >= self.start(env):
                self.lists[env][position - self.start(env)] = item

    @rule(env=SMALL, offset=st.integers(-2, 8))
    def get_field(self, env, offset):
        env %= self.envs
        position = self.start(env) + offset
        if 0 <= offset < len(self.lists[env]):
            angle = self.buffer.get_field("pose.angle", env, position)
            assert angle.tolist() == self.lists[env][offset] / 2
            slot = self.buffer.circular(position)
            assert next(self.buffer.buffers())[env, slot] == self.lists[env][offset]
        else:
            with pytest.raises(OutOfRangeError, match=f"position {position} of env {env}"):
                self.buffer.get_field("pose.angle", env, position)

    @invariant()
    def holds_what_the_lists_hold(self):
        assert self.buffer.get_current_position().tolist() == self.ends
        assert len(self.buffer) == self.buffer.total_size == sum(map(len, self.lists))
        ids = [env for env, items in enumerate(self.lists) for _ in items]
        positions = [at for env, end in enumerate(self.ends) for at in range(self.start(env), end)]
        found = ids_in(self.buffer.get_field(None, ids, positions))
        assert found == [*itertools.chain(*self.lists)]

    def teardown(self):
        for output, ids in getattr(self, "outputs", ()):
            assert ids_in(output) == ids, "a later write changed an output"


class DataMachine(RingMachine):
    def new_buffer(self, envs, max_length, shared):
        return DataBuffer(SPEC, max_length, allow_multiprocess=shared, seed=0)

    @rule(count=SMALL, form=FORMS)
    def add_batch(self, count, form):
        items = [next(self.serial) for _ in range(count)]
        self.buffer.add_batch(record(items, form))
        self.append(0, items)

    @rule()
    def get_batch(self):
        if self.lists[0]:
            assert set(self.kept(self.buffer.get_batch(200))) == set(self.lists[0])
        else:
            with pytest.raises(NotEnoughDataError):
                self.buffer.get_batch(1)

    @rule(indices=st.lists(st.integers(-1, 6), max_size=3))
    def get_batch_by_indices(self, indices):
        if all(0 <= index < len(self.lists[0]) for index in indices):
            found = self.kept(self.buffer.get_batch_by_indices(indices))
            assert found == [self.lists[0][index] for index in indices]
        else:
            with pytest.raises(OutOfRangeError):
                self.buffer.get_batch_by_indices(indices)

    @precondition(lambda self: self.lists[0])
    @rule(size=st.integers(1, 4), shuffle=st.booleans())
    def batches(self, size, shuffle):
        *whole, last = map(self.kept, self.buffer.batches(size, shuffle))
        assert all(len(batch) == size for batch in whole) and 1 <= len(last) <= size
        found = [*itertools.chain(*whole, last)]
        assert sorted(found) == sorted(self.lists[0]) if shuffle else found == self.lists[0]

    @invariant()
    def reports_its_size(self):
        buffer = self.buffer
        items = self.lists[0]
        assert ids_in(buffer.get_all()) == items
        assert (buffer.current_size, buffer.current_pos) == (len(items), self.ends[0])
        assert buffer.is_full() is (len(items) == self.max_length)


@pytest.mark.parametrize("machine", [RingMachine, DataMachine])
def test_buffer_agrees_with_plain_lists(engine_name, machine):
    examples = settings.default.max_examples // 4
    run_state_machine_as_test(machine, settings=settings(max_examples=examples))
