"""Laying things out as the structs of rows/. Every field of those is one 8-byte word, so a struct
is given here as its fields in order.
"""

import math
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from alfbuf.engine.native.instructions import Instruction, can_flatten, flatten, in_runs
from alfbuf.engine.plan import MOST_SHARES, Plan, Statistics, scaled_in
from alfbuf.specs import CARRIERS, TensorSpec
from alfbuf.store.runtime import tree_levels
from alfbuf.store.schema import Schema
from alfbuf.store.store import Store
from alfbuf.store.unrolled import Unrolled
from alfbuf.system.memory import Array

_MOST_LEVELS = 11


class Words:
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


def column_words(ring: Array | Unrolled | None) -> tuple[Any, ...]:
    if ring is None:
        return None, 0, 0, 0
    if isinstance(ring, Unrolled):
        size = ring.items[:1].nbytes
        return ring.items, 0, size, size
    return ring, *ring.strides[:2], ring[:1, :1].nbytes


def stretches_of(ring: Array | Unrolled | None) -> Array | None:
    """The struct Stretch for each env, if the ring is unrolled."""
    if not isinstance(ring, Unrolled):
        return None
    return np.stack([ring.firsts, ring.lows, ring.counts], axis=1)


def padded(values: Sequence[int], length: int) -> list[int]:
    return [*values, *[0] * (length - len(values))]


def row_bytes(spec: TensorSpec) -> int:
    return spec.numel * spec.dtype.itemsize


def kind_of(dtype: torch.dtype) -> int:
    """NumPy's letter, or 'x' for bfloat16."""
    return ord("x" if dtype is torch.bfloat16 else CARRIERS[dtype].kind)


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
        store.runtime.writers.may_get_final_row if endings and endings.takes_final_rows else None,
    )


def ending_words(store: Store) -> tuple[Any, ...]:
    """The flags' leaves, the observation's first leaf and their count, and `adds_final_rows`."""
    endings = store.schema.endings
    record = store.record
    if endings is None:
        return (0,) * 5
    paths = [] if endings.observation is None else record.part(endings.observation).paths
    first = record.indices[paths[0]] if paths else 0
    return endings.terminated, endings.truncated, first, len(paths), endings.adds_final_rows


def level_words(length: int) -> list[int]:
    levels = tree_levels(length)
    return [len(levels) - 1, *padded(levels, _MOST_LEVELS + 1)]


def moments_words(words: Words, store: Store, statistics: Statistics) -> Array:
    """The struct Moments of prepared_plan.h."""
    leaves = []
    for leaf, numbers in zip(statistics.leaves, statistics.numbers, strict=True):
        dtype = store.record.specs[leaf].dtype
        is_compressed = leaf in store.schema.byte_leaves
        count = numbers.stop - numbers.start
        leaves.append((leaf, kind_of(dtype), dtype.itemsize, is_compressed, numbers.start, count))
    arrays = [store.state[name] for name in statistics.state_names]
    return words.pack(
        statistics.size,
        len(leaves),
        words.pack_each(leaves),
        float(statistics.min_std),
        statistics.is_range,
        *arrays,
    )


def _outputs_to_fill(plan: Plan, schema: Schema) -> list[int]:
    """One batch is scaled by one set of statistics, so the C scales all of it or none."""
    filled = [index for index, node in enumerate(plan.outputs) if can_flatten(node, schema)]
    scaled = {index for index, node in enumerate(plan.outputs) if scaled_in(node)}
    return filled if scaled.issubset(filled) else [at for at in filled if at not in scaled]


def program_words(
    words: Words,
    plan: Plan,
    store: Store,
    index_of: Callable[[Any], int],
    masses: Array,
    first_argument: int,
) -> tuple[Array, list[int]]:
    """The struct of prepared_plan.h, and the outputs that it fills.

    Args:
        index_of: gives a setting its place among those that the driver looks up, and None -1.
        first_argument: the outputs from this one on are for a user's function, and so get no zeros.
    """
    filled = _outputs_to_fill(plan, store.schema)
    instructions: list[Instruction] = []
    scaled = None
    for output, index in enumerate(filled):
        whole = Instruction(output=output, reads_padding=index >= first_argument)
        instructions += flatten(plan.outputs[index], whole, store.schema, index_of)
        scaled = scaled or scaled_in(plan.outputs[index])
    shares = plan.choice.shares
    goals = plan.relabelling
    prepared = words.pack(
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
        *(index_of(goals.fraction if goals else None), len(instructions)),
        sum(row_bytes(plan.record.specs[index]) for index in filled),
        *(words.pack_each(in_runs(instructions)), masses),
        store.state[plan.choice.first_undrawn] if plan.choice.first_undrawn else None,
        moments_words(words, store, scaled.statistics) if scaled else None,
        float(scaled.clip) if scaled and scaled.clip else math.inf,
    )
    return prepared, filled
