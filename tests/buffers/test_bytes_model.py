"""Text and ragged fields against plain lists, with so few bytes that they wrap and run out."""

import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)

from alfbuf import Ragged, RaggedSpec, RingBuffer, TextSpec
from alfbuf.errors import InvalidValueError, NotEnoughDataError
from tests.buffers.resuming import copied_by, reopened

SPEC = {"text": TextSpec(), "items": RaggedSpec((2,), torch.int16)}
ANY_TEXT = st.text(st.characters(exclude_categories=()), max_size=5)
PAIRS = st.lists(st.lists(st.integers(-99, 99), min_size=2, max_size=2), max_size=3)
ROWS = st.tuples(ANY_TEXT | st.just(""), PAIRS)
ENVS = 2


def size_of(row):
    return len(row[0].encode("utf-8", "surrogatepass")) + 4 * len(row[1])


def rows_of(batch):
    texts = batch["text"]
    items = batch["items"]
    assert items.lengths.shape == (len(texts),)
    parts = items.values.split(items.lengths.tolist())
    return [(text, part.tolist()) for text, part in zip(texts, parts, strict=True)]


class BytesMachine(RuleBasedStateMachine):
    @initialize(length=st.integers(1, 6), room=st.integers(1, 50), on_disk=st.booleans())
    def build(self, length, room, on_disk):
        self.home = tempfile.TemporaryDirectory()
        self.length = length
        self.room = room
        self.rows = [[] for _ in range(ENVS)]
        self.path = Path(self.home.name, "folder") if on_disk else None
        self.buffer = self.new(self.path)

    def new(self, path=None):
        options = {"max_bytes": ENVS * self.room, "allow_multiprocess": True, "path": path}
        return RingBuffer(SPEC, ENVS, self.length, **options)

    def teardown(self):
        if hasattr(self, "home"):
            self.home.cleanup()

    def fits(self, rows):
        return len(rows) <= self.length and sum(map(size_of, rows)) <= self.room

    @rule(
        ids=st.sampled_from([[0], [1], [1, 0]]),
        rows=st.lists(st.tuples(ROWS, ROWS), min_size=1, max_size=4),
        blocking=st.booleans(),
        is_packed=st.booleans(),
    )
    def extend(self, ids, rows, blocking, is_packed):
        each = [[pair[env] for pair in rows] for env in ids]
        items = [[row[1] for row in own] for own in each]
        if is_packed:
            values = torch.tensor([pair for own in items for row in own for pair in row])
            lengths = torch.tensor([[*map(len, own)] for own in items])
            items = Ragged(values.reshape(-1, 2), lengths)
        batch = {"text": [[row[0] for row in own] for own in each], "items": items}
        units = each if blocking else [[row] for own in each for row in own]
        if not all(map(self.fits, units)):
            with pytest.raises(InvalidValueError, match=r"never fit|for ever"):
                self.buffer.extend(batch, ids, blocking, 0 if blocking else None)
            return
        new = {env: self.rows[env] + own for env, own in zip(ids, each, strict=True)}
        is_written = not blocking or all(map(self.fits, new.values()))
        assert self.buffer.extend(batch, ids, blocking, 0 if blocking else None) == is_written
        for env, own in new.items() if is_written else ():
            self.rows[env] = next(own[at:] for at in range(len(own)) if self.fits(own[at:]))

    @rule(env=st.integers(0, ENVS - 1))
    def dequeue(self, env):
        if not self.rows[env]:
            with pytest.raises(NotEnoughDataError):
                self.buffer.dequeue([env])
            return
        batch = self.buffer.dequeue([env])
        text, items = self.rows[env].pop(0)
        assert (batch["text"], batch["items"].padded()[0, 0].tolist()) == ([[text]], items)

    @rule(how=st.sampled_from(["state", "file", "copy"]))
    def resume(self, how):
        if self.path:
            self.buffer.flush()
            del self.buffer
            self.buffer = reopened(self.path, after_restart=True)
        else:
            self.buffer = copied_by(how, self.buffer, self.new, self.home.name)

    @invariant()
    def holds_the_same_rows(self):
        bounds = self.buffer.get_earliest_position(), self.buffer.get_current_position()
        for env, (low, high) in enumerate(zip(*bounds, strict=True)):
            assert rows_of(self.buffer.get_field(None, env, range(low, high))) == self.rows[env]
        assert self.buffer.bytes_in_use == sum(size_of(row) for own in self.rows for row in own)


def test_it_agrees_with_plain_lists():
    examples = settings.default.max_examples // 5
    run_state_machine_as_test(
        BytesMachine, settings=settings(max_examples=examples, stateful_step_count=25)
    )
