"""Growth and every edit against plain lists. Rows are wide, so that the rings grow often."""

import dataclasses
import tempfile
from pathlib import Path

import numpy as np
import pytest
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

import alfbuf
from alfbuf import CompressedSpec, RaggedSpec, ReplayBuffer, TensorSpec, TextSpec
from alfbuf.replay import Prioritized
from tests.buffers.resuming import copied_by, reopened

FLAG = TensorSpec((), "bool")
SPECS = {
    "wide": TensorSpec((1100,), "int64"),
    "label": TensorSpec((), "int64"),
    "text": TextSpec(),
    "noise": CompressedSpec(TensorSpec((1500,), "uint8"), "lz4"),
    "points": RaggedSpec((), "int64"),
}
NUMBERS = st.integers(0, 40)


def value_of(name, number):
    """0 gives what a field has by default."""
    if name == "text":
        return f"{number:03}" * (37 * number)
    if name == "points":
        return [number] * (number % 7 * 50)
    if name == "noise":
        return (np.random.default_rng(number).integers(0, 256, 1500) * bool(number)).tolist()
    return [number] * 1100 if name == "wide" else number


def as_lists(leaf):
    if isinstance(leaf, alfbuf.Ragged):
        return [part.tolist() for part in leaf.values.split(leaf.lengths.tolist())]
    return leaf if isinstance(leaf, list) else leaf.tolist()


@dataclasses.dataclass
class Row:
    numbers: dict
    priority: float
    begin: int
    is_dropped: bool = False


class GrowthMachine(RuleBasedStateMachine):
    home = "private"

    @initialize(
        envs=st.integers(1, 3),
        length=st.sampled_from([None, None, None, 9]),
        names=st.sets(st.sampled_from([*SPECS])),
    )
    def build(self, envs, length, names):
        self.scratch = tempfile.TemporaryDirectory()
        self.path = Path(self.scratch.name, "folder") if self.home == "disk" else None
        self.envs = envs
        self.length = length
        self.names = names | {"wide"}
        self.rows = [[] for _ in range(envs)]
        self.oldest = [0] * envs
        self.buffer = self.new(self.path)
        self.open_second()

    def new(self, path=None):
        spec = {name: SPECS[name] for name in self.names}
        spec |= {"terminated": FLAG, "truncated": FLAG}
        return ReplayBuffer(
            *(spec, self.envs, self.length),
            episodes="transitions",
            selector=Prioritized(1, eps=0),
            allow_multiprocess=self.home == "shared",
            path=path,
        )

    def open_second(self):
        """Another buffer on the same folder, which has to follow what the first does."""
        self.second = alfbuf.load(self.path) if self.path else self.buffer

    def teardown(self):
        if hasattr(self, "scratch"):
            self.scratch.cleanup()

    def kept(self, env):
        stored = range(self.oldest[env], len(self.rows[env]))
        return [position for position in stored if not self.rows[env][position].is_dropped]

    def batch_of(self, numbers, names):
        return {name: [value_of(name, number) for number in numbers] for name in names}

    @rule(
        env=st.integers(0, 2), numbers=st.lists(NUMBERS, min_size=1, max_size=6), by=st.booleans()
    )
    def add_episode(self, env, numbers, by):
        env %= self.envs
        ends = [False] * (len(numbers) - 1) + [True]
        steps = self.batch_of(numbers, self.names) | {"terminated": ends, "truncated": ends}
        writer = self.second if by else self.buffer
        begin = writer.add_episode(steps, env, priorities=[number + 1 for number in numbers])
        assert begin == len(self.rows[env])
        self.rows[env] += [Row(dict.fromkeys(self.names, n), n + 1, begin) for n in numbers]
        if self.length:
            self.oldest[env] = max(self.oldest[env], len(self.rows[env]) - self.length)

    @rule(env=st.integers(0, 2), count=st.integers(1, 8))
    def remove(self, env, count):
        env %= self.envs
        self.buffer.remove_up_to(count, [env])
        self.oldest[env] = min(self.oldest[env] + count, len(self.rows[env]))

    @precondition(lambda self: any(self.rows))
    @rule(data=st.data())
    def set_fields(self, data):
        written = [(env, at) for env in range(self.envs) for at in range(len(self.rows[env]))]
        places = data.draw(st.lists(st.sampled_from(written), min_size=1, max_size=5))
        names = data.draw(st.sets(st.sampled_from(sorted(self.names)), min_size=1))
        numbers = [data.draw(NUMBERS) for _ in places]
        self.buffer.set_fields(*zip(*places, strict=True), self.batch_of(numbers, names))
        for (env, position), number in zip(places, numbers, strict=True):
            self.rows[env][position].numbers |= dict.fromkeys(names, number)

    @rule(name=st.sampled_from([*SPECS]), number=st.sampled_from([0, 3]))
    def add_or_remove_field(self, name, number):
        del self.second
        if name in self.names:
            self.buffer.remove_field(name)
        else:
            self.buffer.add_field(name, SPECS[name], number and value_of(name, number))
            for row in (row for rows in self.rows for row in rows):
                row.numbers[name] = number
        self.names ^= {name}
        if not self.names:
            self.second = None
            self.add_or_remove_field("label", 3)
        self.open_second()

    @rule(env=st.integers(0, 2), choice=st.integers(0, 99))
    def drop(self, env, choice):
        env %= self.envs
        if kept := self.kept(env):
            position = kept[choice % len(kept)]
            self.buffer.drop_episodes(env, position)
            for row in self.rows[env]:
                row.is_dropped |= row.begin == self.rows[env][position].begin

    @rule()
    def compact(self):
        before = self.buffer.bytes_in_use
        self.buffer.compact()
        assert self.buffer.bytes_in_use <= before
        if self.length is None and "noise" not in self.names and not any(self.oldest):
            rows = [self.rows[env][at] for env in range(self.envs) for at in self.kept(env)]
            sizes = {"text": 1, "points": 8}
            assert self.buffer.bytes_in_use == sum(
                sizes[name] * len(value_of(name, row.numbers[name]))
                for row in rows
                for name in self.names & sizes.keys()
            )

    @rule(how=st.sampled_from(["state", "own state", "file", "copy", "pickle"]))
    def resume(self, how):
        if how == "own state":
            state = self.buffer.state_dict()
            self.add_and_forget()
            self.buffer.load_state_dict(state)
            return
        if self.path:
            del self.buffer, self.second
            self.buffer = reopened(self.path, after_restart=how != "copy")
        else:
            self.buffer = copied_by(how, self.buffer, self.new, self.scratch.name)
        self.open_second()

    def add_and_forget(self):
        flags = dict.fromkeys(["terminated", "truncated"], [False] * 9)
        self.buffer.add_episode(self.batch_of(range(30, 39), self.names) | flags)

    @invariant()
    def holds_what_the_lists_hold(self):
        for buffer in {self.buffer, self.second}:
            assert buffer.max_length == self.length
            assert buffer.get_earliest_position().tolist() == self.oldest
            assert buffer.get_current_position().tolist() == [*map(len, self.rows)]
            for env in range(self.envs):
                places = [(env, position) for position in self.kept(env)]
                self.check(buffer.get_field(None, env, np.array(self.kept(env), int)), places)
            self.check_draws(buffer)

    def check(self, batch, places):
        assert batch.keys() == self.names | {"terminated", "truncated"}
        for name in self.names:
            numbers = [self.rows[env][position].numbers[name] for env, position in places]
            assert as_lists(batch[name]) == [value_of(name, number) for number in numbers], name

    def check_draws(self, buffer):
        rows = {(env, at): self.rows[env][at] for env in range(self.envs) for at in self.kept(env)}
        assert buffer.can_sample() == bool(rows)
        if not rows:
            return
        batch, info = buffer.get_batch(4)
        places = [*zip(info.env_ids.tolist(), info.positions.tolist(), strict=True)]
        self.check(batch, places)
        total = sum(row.priority for row in rows.values())
        chances = [rows[place].priority / total for place in places]
        assert info.probabilities.tolist() == pytest.approx(chances)
        begins = buffer.get_episode_begin_position(info.positions, info.env_ids)
        assert begins.tolist() == [rows[place].begin for place in places]


@pytest.mark.parametrize("home", ["private", "shared", "disk"])
def test_it_agrees_with_plain_lists(home):
    machine = type("Machine", (GrowthMachine,), {"home": home})
    examples = settings.default.max_examples // (8 if home == "disk" else 4)
    run_state_machine_as_test(
        machine, settings=settings(max_examples=examples, stateful_step_count=30)
    )
