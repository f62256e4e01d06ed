"""Two cameras against plain lists, in rings that wrap inside a block and run out of bytes."""

import tempfile
from pathlib import Path

import numpy as np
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
from alfbuf import RingBuffer, TextSpec
from tests.buffers.resuming import copied_by, reopened
from tests.video.pictures import numbers_in, pictures, video

SPEC = {"left": video(4), "right": video(3), "text": TextSpec()}
ENVS = 2


class VideoMachine(RuleBasedStateMachine):
    """`rows` has each env's newest rows. With a limit of bytes, the buffer may hold fewer."""

    @initialize(
        length=st.sampled_from([1, 2, 3, 5, 9, None]),
        room=st.sampled_from([None, 2600, 4000]),
        on_disk=st.booleans(),
    )
    def build(self, length, room, on_disk):
        self.home = tempfile.TemporaryDirectory()
        self.length = length
        self.max_bytes = room and ENVS * room
        self.rows = [[] for _ in range(ENVS)]
        self.count = 0
        self.first_read = {}
        self.path = Path(self.home.name, "folder") if on_disk else None
        self.buffer = self.new(self.path)

    def new(self, path=None):
        return RingBuffer(SPEC, ENVS, self.length, max_bytes=self.max_bytes, path=path)

    def teardown(self):
        if hasattr(self, "home"):
            self.home.cleanup()

    def fresh_numbers(self, *shape):
        first = self.count + 1
        self.count += int(np.prod(shape))
        return np.arange(first, self.count + 1).reshape(shape)

    @rule(ids=st.sampled_from([[0], [1], [1, 0]]), steps=st.sampled_from([1, 1, 1, 2, 3, 7, 30]))
    def extend(self, ids, steps):
        left, right = self.fresh_numbers(2, len(ids), steps)
        texts = [[str(number) for number in own] for own in left]
        self.buffer.extend({"left": pictures(left), "right": pictures(right), "text": texts}, ids)
        for at, env in enumerate(ids):
            self.rows[env] += map(list, zip(left[at], right[at], texts[at], strict=True))
            self.rows[env] = self.rows[env][-self.length :] if self.length else self.rows[env]
            assert self.stored(env), "the newest row is always kept"

    @rule(env=st.integers(0, ENVS - 1))
    def dequeue(self, env):
        if self.rows[env]:
            batch = self.buffer.dequeue([env])
            assert numbers_in(batch["left"]) == [[self.rows[env].pop(0)[0]]]

    @precondition(lambda self: not self.max_bytes)
    @rule(env=st.integers(0, ENVS - 1), which=st.integers(0, 40))
    def edit(self, env, which):
        if self.rows[env]:
            which %= len(self.rows[env])
            self.rows[env][which][0] = number = self.fresh_numbers(1)[0]
            self.buffer.set_field("left", env, self.stored(env)[which], pictures(number))

    @rule()
    def compact(self):
        self.buffer.compact()

    @rule(how=st.sampled_from(["state", "file", "copy", "pickle"]))
    def resume(self, how):
        if self.path:
            self.buffer.flush()
            del self.buffer
            self.buffer = reopened(self.path, after_restart=True)
            return
        self.buffer = copied_by(how, self.buffer, self.new, self.home.name)
        if how == "file":
            self.check(alfbuf.load(Path(self.home.name, "file"), read_only=True))

    def stored(self, env):
        first = self.buffer.get_earliest_position()[env]
        return range(first, self.buffer.get_current_position()[env])

    def check(self, buffer):
        for env, rows in enumerate(self.rows):
            batch = buffer.get_field(None, env, self.stored(env))
            found = zip(
                numbers_in(batch["left"]), numbers_in(batch["right"]), batch["text"], strict=True
            )
            assert [*map(list, found)] == rows
            for (number, _, _), frame in zip(rows, batch["left"], strict=True):
                assert frame.equal(self.first_read.setdefault(number, frame))

    @invariant()
    def holds_the_same_rows(self):
        for env, rows in enumerate(self.rows):
            if self.max_bytes:
                del rows[: len(rows) - len(self.stored(env))]
        self.check(self.buffer)
        self.buffer.internals.store.bytes.check()


def test_it_agrees_with_plain_lists():
    examples = settings.default.max_examples // 8
    run_state_machine_as_test(
        VideoMachine, settings=settings(max_examples=examples, stateful_step_count=25)
    )
