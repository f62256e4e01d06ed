"""Laying things out as the structs of rows/. Every field of those is one 8-byte word, so a struct
is given here as its fields in order.
"""

import contextlib
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from alfbuf.engine.native.pieces import NeedsPythonError, Piece, flatten, in_runs
from alfbuf.engine.plan import MOST_SHARES, Plan
from alfbuf.specs import TensorSpec
from alfbuf.store.live import tree_levels
from alfbuf.store.store import Store
from alfbuf.system.memory import Array

_MOST_LEVELS = 11


class Words:
    """Packs ints, floats, and arrays or None as pointers. It keeps those arrays alive.

    Args:
        place: gives each packed array in the memory where it is needed.
    """

    def __init__(self, place: Callable[[Array], Array] = np.copy) -> None:
        self._kept: list[Array] = []
        self._place = place

    def pack(self, *fields: Any) -> Array:
        self._kept += [field for field in fields if isinstance(field, np.ndarray)]
        codes = "".join("d" if isinstance(field, float) else "q" for field in fields)
        values = [
            field.ctypes.data if isinstance(field, np.ndarray) else field or 0 for field in fields
        ]
        return self._place(np.frombuffer(struct.pack(codes, *values), np.int64))

    def pack_each(self, structs: Sequence[Sequence[Any]]) -> Array:
        return self.pack(*(field for fields in structs for field in fields))


def column_words(ring: Array | None) -> tuple[Any, ...]:
    if ring is None:
        return None, 0, 0, 0
    return ring, *ring.strides[:2], ring[:1, :1].nbytes


def padded(values: Sequence[int], length: int) -> list[int]:
    return [*values, *[0] * (length - len(values))]


def row_bytes(spec: TensorSpec) -> int:
    return spec.numel * spec.dtype.itemsize


def index_words(store: Store) -> tuple[Any, ...]:
    rings = [column_words(store.state.get(f"episode_{name}")) for name in ("tags", "starts")]
    endings = store.schema.endings
    return (
        store.envs,
        store.max_length,
        store.cursors,
        *rings[0],
        *rings[1],
        endings and endings.final_rows,
        store.live.writers.doubts if endings and endings.takes_final_rows else None,
    )


def ending_words(store: Store) -> tuple[Any, ...]:
    """The flags' leaves, the observation's first leaf and their count, and `adds_final_rows`."""
    endings, record = store.schema.endings, store.record
    if endings is None:
        return (0,) * 5
    paths = [] if endings.observation is None else record.part(endings.observation).paths
    first = record.indices[paths[0]] if paths else 0
    return endings.terminated, endings.truncated, first, len(paths), endings.adds_final_rows


def level_words(length: int) -> list[int]:
    levels = tree_levels(length)
    return [len(levels) - 1, *padded(levels, _MOST_LEVELS + 1)]


def program_words(
    words: Words, plan: Plan, store: Store, index_of: Callable[[Any], int], masses: Array
) -> tuple[Array, list[int]]:
    """The struct of program.h, and the outputs that it fills.

    Args:
        index_of: gives a setting its place among those that the driver looks up, and None -1.
    """
    specs = store.schema.stored.specs
    filled: list[int] = []
    pieces: list[Piece] = []
    for index, node in enumerate(plan.outputs):
        whole = Piece(output=len(filled))
        with contextlib.suppress(NeedsPythonError):
            pieces += [*flatten(node, whole, specs, index_of)]
            filled.append(index)
    shares, goals = plan.choice.shares, plan.relabelling
    program = words.pack(
        *(plan.window.length, plan.window.burn_in, plan.window.boundary == "pad"),
        plan.window.final_rows,
        *plan.rule,
        *(plan.groups, index_of(plan.choice.beta), len(shares)),
        *padded([index_of(share.steps) for share in shares], MOST_SHARES),
        *padded([index_of(share.ratio) for share in shares], MOST_SHARES),
        *(
            (
                len(goals.strategies),
                words.pack(*goals.strategies),
                words.pack(*map(float, goals.thresholds)),
            )
            if goals
            else [0] * 3
        ),
        *(index_of(goals.fraction if goals else None), len(pieces)),
        sum(row_bytes(plan.record.specs[index]) for index in filled),
        *(words.pack_each(in_runs(pieces)), masses),
        store.state[plan.choice.first_undrawn] if plan.choice.first_undrawn else None,
    )
    return program, filled
