"""The native engine on the host: it lays a store and its plans out as the structs of host.h.

Every field of those is one 8-byte word, so a struct is given here as its fields in order.
"""

import contextlib
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from alfbuf.engine.anchors import COUNTING_VIEWS
from alfbuf.engine.interface import Engine, Program
from alfbuf.engine.native import _host
from alfbuf.engine.native.pieces import NeedsPythonError, Piece, flatten, in_runs
from alfbuf.engine.pace import Pace
from alfbuf.engine.plan import MOST_SHARES, Plan, Setting, Weighting
from alfbuf.errors import UnsupportedError
from alfbuf.specs import CARRIERS, TensorSpec
from alfbuf.store.index import CURSORS
from alfbuf.store.live import tree_levels, view_words
from alfbuf.store.schema import JOURNAL_KEYS
from alfbuf.store.store import Store
from alfbuf.system.memory import Array, private_memory

_MOST_LEVELS = 11


class _Words:
    """Packs ints, floats, and arrays or None as pointers. It keeps those arrays alive."""

    def __init__(self) -> None:
        self._kept: list[Array] = []

    def pack(self, *fields: Any) -> Array:
        self._kept += [field for field in fields if isinstance(field, np.ndarray)]
        codes = "".join("d" if isinstance(field, float) else "q" for field in fields)
        values = [
            field.ctypes.data if isinstance(field, np.ndarray) else field or 0 for field in fields
        ]
        return np.frombuffer(struct.pack(codes, *values), np.int64).copy()

    def pack_each(self, structs: Sequence[Sequence[Any]]) -> Array:
        return self.pack(*(field for fields in structs for field in fields))


def _column(ring: Array | None) -> tuple[Any, ...]:
    if ring is None:
        return None, 0, 0, 0
    return ring, *ring.strides[:2], ring[:1, :1].nbytes


def _padded(values: Sequence[int], length: int) -> list[int]:
    return [*values, *[0] * (length - len(values))]


def _row_bytes(spec: TensorSpec) -> int:
    return spec.numel * spec.dtype.itemsize


def _checked(words: Array, size: int) -> Array:
    if words.nbytes != size:
        raise UnsupportedError("the C core was built from other sources: install alfbuf again")
    return words


class HostEngine(_host.Driver, Engine):
    def __init__(self, store: Store, weighting: Weighting | None, pace: Pace | None) -> None:
        Engine.__init__(self, store, weighting, pace)
        self._words, record, endings = _Words(), store.schema.stored, store.schema.endings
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
        levels = tree_levels(store.max_length)
        pack = self._words.pack
        formats = [self._format(spec) for spec in record.specs]
        words = pack(
            *(store.envs, store.max_length, store.cursors),
            *(*_column(state.get("episode_tags")), *_column(state.get("episode_starts"))),
            endings and endings.final_rows,
            *(len(record.specs), sum(map(_row_bytes, record.specs)), bool(store.home)),
            self._words.pack_each([*map(_column, [*store.columns, *map(state.get, extras)])]),
            self._words.pack_each(formats),
            *(len(extras), pack(*extras.values())),
            *((endings.terminated, endings.truncated) if endings else (0, 0)),
            *(
                (record.indices[observation.paths[0]], len(observation.paths))
                if observation
                else (0, 0)
            ),
            endings and endings.adds_final_rows,
            *(*_column(state.get("priorities")), *_column(store.checksums)),
            *(
                state.get("largest_priority"),
                state["generator"],
                *map(store.arrays.get, JOURNAL_KEYS),
            ),
            *map(
                live.get, ["lock", "signals", "horizon", "edits", "claims", "reserved", "tickets"]
            ),
            *(
                (float(pace.ratio), float(pace.tolerance), pace.min_size, pace.drawn, pace.notes)
                if pace
                else [0] * 5
            ),
            *(len(levels) - 1, *_padded(levels, _MOST_LEVELS + 1)),
            *(view_words(store.schema), live.get("views")),
            private_memory(8 * COUNTING_VIEWS * view_words(store.schema)),
            *(
                live.get("weights"),
                live.get("weighting"),
                np.empty((CURSORS + 1, store.envs), np.int64),
            ),
        )
        self.bind(_checked(words, _host.STORE_BYTES).tobytes(), *self._objects)

    def _format(self, spec: TensorSpec) -> tuple[Any, ...]:
        kind = "x" if spec.dtype is torch.bfloat16 else CARRIERS[spec.dtype].kind
        return ord(kind), spec.dtype.itemsize, len(spec.shape), self._words.pack(*spec.shape)

    def prepare(self, plan: Plan) -> Program:
        words, masses, settings = _Words(), np.zeros(plan.groups), []

        def index_of(setting: Setting | None) -> int:
            settings.extend([setting] if setting else [])
            return len(settings) - 1 if setting else -1

        filled: list[int] = []
        pieces: list[Piece] = []
        for index, node in enumerate(plan.outputs):
            whole = Piece(output=len(filled))
            with contextlib.suppress(NeedsPythonError):
                pieces += [*flatten(node, whole, self.store.schema.stored.specs, index_of)]
                filled.append(index)
        shares, goals = plan.choice.shares, plan.relabelling
        program = words.pack(
            *(plan.window.length, plan.window.burn_in, plan.window.boundary == "pad"),
            plan.window.final_rows,
            *plan.rule,
            *(plan.groups, index_of(plan.choice.beta), len(shares)),
            *_padded([index_of(share.steps) for share in shares], MOST_SHARES),
            *_padded([index_of(share.ratio) for share in shares], MOST_SHARES),
            *(
                (len(goals.strategies), words.pack(*goals.strategies), np.array(goals.thresholds))
                if goals
                else [0] * 3
            ),
            *(index_of(goals.fraction if goals else None), len(pieces)),
            sum(_row_bytes(plan.record.specs[index]) for index in filled),
            *(words.pack_each(in_runs(pieces)), masses),
        )
        address = _checked(program, _host.PROGRAM_BYTES).ctypes.data
        return Program(plan, filled, masses, (address, (*settings,), program, words))

    def gather(
        self, leaves: Sequence[int], env_ids: Array, positions: Array, outputs: Any, edits: Any
    ) -> bool:
        env_ids = np.ascontiguousarray(env_ids, np.int64)
        positions = np.ascontiguousarray(positions, np.int64)
        return bool(self.copy_rows([*leaves], env_ids, positions, outputs, edits))
