"""The native engine on the host: it lays a store and its plans out as the structs of host.h."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from alfbuf.engine.interface import Engine, Program
from alfbuf.engine.native import _host
from alfbuf.engine.native.words import (
    Words,
    column_words,
    ending_words,
    index_words,
    level_words,
    program_words,
    row_bytes,
)
from alfbuf.engine.pace import Pace
from alfbuf.engine.plan import Plan, Setting, Weighting
from alfbuf.errors import UnsupportedError
from alfbuf.specs import CARRIERS, TensorSpec
from alfbuf.store.index import CURSORS
from alfbuf.store.live import COUNTING_VIEWS, view_words
from alfbuf.store.schema import JOURNAL_KEYS
from alfbuf.store.store import Store
from alfbuf.system.memory import Array, private_memory


def _checked(words: Array, size: int) -> Array:
    if words.nbytes != size:
        raise UnsupportedError("the C core was built from other sources: install alfbuf again")
    return words


class HostEngine(_host.Driver, Engine):
    """For a store whose rows lie on a device, it has the host's copy of the index and no rows."""

    cut = staticmethod(_host.cut)
    spread = staticmethod(_host.spread)

    def __init__(self, store: Store, weighting: Weighting | None, pace: Pace | None) -> None:
        Engine.__init__(self, store, weighting, pace)
        self._words, record, endings = Words(), store.schema.stored, store.schema.endings
        observation = (
            record.part(endings.observation)
            if endings and endings.observation is not None
            else None
        )
        self._objects = (
            record.outline(),
            observation and observation.outline(),
            (*(weighting or ()),),
        )
        state, live, extras = store.state, store.live.arrays, store.initial_rows()
        pack = self._words.pack
        columns = store.columns if store.on_host else [None] * len(store.columns)
        formats = [self._format(spec) for spec in record.specs]
        words = pack(
            *index_words(store),
            *(len(record.specs), sum(map(row_bytes, record.specs)), bool(store.home)),
            self._words.pack_each([*map(column_words, [*columns, *map(state.get, extras)])]),
            self._words.pack_each(formats),
            *(len(extras), pack(*extras.values())),
            *ending_words(store),
            *(*column_words(state.get("priorities")), *column_words(store.checksums)),
            *(
                state.get("largest_priority"),
                state["generator"],
                *map(store.arrays.get, JOURNAL_KEYS),
            ),
            *map(
                live.get, ["lock", "signals", "horizon", "edits", "claims", "reserved", "tickets"]
            ),
            *(store.live.writers.own_id, store.live.writers.last, store.live.writers.left_open),
            store.untouched,
            *(
                (float(pace.ratio), float(pace.tolerance), pace.min_size, pace.drawn, pace.notes)
                if pace
                else [0] * 5
            ),
            *level_words(store.max_length),
            *(view_words(store.schema), live.get("views")),
            private_memory(8 * COUNTING_VIEWS * view_words(store.schema)),
            *(
                live.get("weights"),
                live.get("weighting"),
                live.get("drop_log"),
                np.empty((CURSORS + 1, store.envs), np.int64),
            ),
        )
        self.bind(_checked(words, _host.STORE_BYTES).tobytes(), *self._objects)

    @property
    def driver(self) -> "HostEngine":
        return self

    def _format(self, spec: TensorSpec) -> tuple[Any, ...]:
        kind = "x" if spec.dtype is torch.bfloat16 else CARRIERS[spec.dtype].kind
        return ord(kind), spec.dtype.itemsize, len(spec.shape), self._words.pack(*spec.shape)

    def prepare(self, plan: Plan) -> Program:
        words, masses, settings = Words(), np.zeros(plan.groups), []

        def index_of(setting: Setting | None) -> int:
            settings.extend([setting] if setting else [])
            return len(settings) - 1 if setting else -1

        program, filled = program_words(words, plan, self.store, index_of, masses)
        address = _checked(program, _host.PROGRAM_BYTES).ctypes.data
        return Program(plan, filled, masses, (address, (*settings,), program, words))

    def gather(
        self, leaves: Sequence[int], env_ids: Array, positions: Array, outputs: Any, edits: Any
    ) -> bool:
        env_ids = np.ascontiguousarray(env_ids, np.int64)
        positions = np.ascontiguousarray(positions, np.int64)
        return bool(self.copy_rows([*leaves], env_ids, positions, outputs, edits))
