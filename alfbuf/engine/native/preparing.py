"""Describing a store and its plans to the C, by filling the structs of structs.py."""

import math
from typing import NamedTuple

import numpy as np
import torch

from alfbuf.byte_specs import CompressedSpec, RaggedSpec, TextSpec, block_of
from alfbuf.engine.native import _host, structs
from alfbuf.engine.native.instructions import Instruction, can_flatten, flatten, in_groups
from alfbuf.engine.native.structs import Packer
from alfbuf.engine.plan import Plan, Relabelling, Setting, Statistics, find_running_scaled
from alfbuf.engine.rate_limiter import RateLimiter
from alfbuf.errors import UnsupportedError
from alfbuf.specs import NUMPY_DTYPES, TensorSpec, bytes_of
from alfbuf.store.runtime import UNWEIGHTED_CACHES, cache_words, tree_levels
from alfbuf.store.schema import (
    BYTE_ENDS_KEY,
    BYTE_STARTS_KEY,
    BYTES_KEY,
    JOURNAL_KEYS,
    Schema,
    handle_spec_for,
    reference_key,
)
from alfbuf.store.store import Store
from alfbuf.store.unrolled import Unrolled
from alfbuf.system.memory import Array, private_memory


class NativePlan(NamedTuple):
    """The `code` of a `PreparedPlan` on the host. The C reads the first two fields by index.

    Attributes:
        address: the address of `struct`.
        settings: the settings that the C looks up at each call.
        struct: the packed C struct PreparedPlan.
        packer: keeps alive what that struct points to.
    """

    address: int
    settings: tuple[Setting, ...]
    struct: Array
    packer: Packer


def pack_store(store: Store, rate_limiter: RateLimiter | None, packer: Packer) -> Array:
    """Returns the C struct Store, which points to the store's arrays as they are now.

    If the store's rows lie on a device, the struct has the host's copy of the index and no rows.
    """
    schema = store.schema
    endings = schema.endings
    runtime = store.runtime.arrays
    writers = store.runtime.writers
    rings = store.columns if store.on_host else [None] * len(store.columns)
    initial_rows = store.initial_rows()
    selector_rings = [store.state[name] for name in initial_rows]
    columns = [_column(ring) for ring in [*rings, *selector_rings]]
    formats = [_leaf_format(spec) for spec in store.record.specs]
    observation_leaves = leaves_of_observation(store)
    journal_length, journal_indices, journal_values = JOURNAL_KEYS
    level_starts = tree_levels(store.max_length)
    struct = structs.Store(
        index=_index(store),
        bytes=_byte_ring(store, packer),
        capacity=store.capacity if store.can_grow else None,
        grows=schema.grows,
        is_shared=store.is_shared,
        leaf_count=len(schema.stored.specs),
        row_bytes=sum(bytes_of(spec) for spec in schema.stored.specs),
        columns=packer.pack(structs.Column, columns),
        unrolled=_unrolled_ranges(rings[0]),
        formats=packer.pack(structs.LeafFormat, formats),
        selector_ring_count=len(initial_rows),
        initial_rows=packer.pointers(list(initial_rows.values())),
        checksums=_column(store.checksums),
        salts=np.array(store.allocation.salts, np.int64),
        terminated_leaf=endings.terminated if endings else 0,
        truncated_leaf=endings.truncated if endings else 0,
        first_observation_leaf=observation_leaves.start,
        observation_leaf_count=len(observation_leaves),
        adds_final_rows=endings is not None and endings.adds_final_rows,
        journal_length=store.arrays[journal_length],
        journal_indices=store.arrays[journal_indices],
        journal_values=store.arrays[journal_values],
        lock=runtime["lock"],
        signals=runtime["signals"],
        furthest_positions=store.runtime.furthest_positions,
        edits=runtime["edits"],
        claims=runtime["claims"],
        reserved=runtime["reserved"],
        leases=runtime["leases"],
        writers=structs.Writers(
            own_id=writers.own_id, last=writers.last, left_open=writers.left_open
        ),
        is_clean=store.is_clean,
        rate_limiter=_rate_limiter(rate_limiter),
        generator=store.state["generator"],
        priorities=_column(store.state.get("priorities")),
        largest_priority=store.state.get("largest_priority"),
        levels=structs.Levels(count=len(level_starts) - 1, starts=level_starts),
        cache_words=cache_words(schema),
        weighted_caches=runtime.get("anchor_caches"),
        unweighted_caches=private_memory(8 * UNWEIGHTED_CACHES * cache_words(schema)),
        weights=runtime.get("weights"),
        weights_state=runtime.get("weighting"),
        drop_log=runtime.get("drop_log"),
        cursors_snapshot=np.empty(store.cursors.shape, np.int64),
        edits_snapshot=np.empty(store.envs, np.int64),
    )
    return _require_size(packer.pack(structs.Store, [struct]), _host.STORE_BYTES)


def leaves_of_observation(store: Store) -> range:
    """Returns the indices of the leaves that a final observation fills. There may be none."""
    endings = store.schema.endings
    if endings is None or endings.observation is None:
        return range(0)
    paths = store.record.part(endings.observation).paths
    first = store.record.indices[paths[0]] if paths else 0
    return range(first, first + len(paths))


def _require_size(struct: Array, size_in_c: int) -> Array:
    """Returns a packed struct, or raises if the C was compiled with another size for it."""
    if struct.nbytes != size_in_c:
        raise UnsupportedError("the C core was built from other sources: install alfbuf again")
    return struct


def _column(ring: Array | Unrolled | None) -> structs.Column:
    if ring is None:
        return structs.Column()
    if isinstance(ring, Unrolled):
        size = ring.items[:1].nbytes
        return structs.Column(base=ring.items, env_stride=0, slot_stride=size, row_bytes=size)
    env_stride, slot_stride = ring.strides[:2]
    return structs.Column(
        base=ring, env_stride=env_stride, slot_stride=slot_stride, row_bytes=ring[:1, :1].nbytes
    )


def _unrolled_ranges(ring: Array | Unrolled | None) -> Array | None:
    """Returns the C struct UnrolledRange for each env, or None unless the ring is unrolled."""
    if not isinstance(ring, Unrolled):
        return None
    ranges = np.empty(len(ring.firsts), structs.dtype_of(structs.UnrolledRange))
    ranges["first"] = ring.firsts
    ranges["low"] = ring.lows
    ranges["count"] = ring.counts
    return ranges


def _kind_of(dtype: torch.dtype) -> int:
    """Returns the code of NumPy's letter for the kind of a dtype, such as "f"."""
    return structs.BFLOAT16_KIND if dtype is torch.bfloat16 else ord(NUMPY_DTYPES[dtype].kind)


def _leaf_format(spec: TensorSpec) -> structs.LeafFormat:
    shape = tuple(spec.shape)
    if block_of(spec):
        storage = structs.VIDEO
        shape = handle_spec_for(spec).shape[:1]
    elif isinstance(spec, CompressedSpec):
        storage = structs.COMPRESSED
    elif isinstance(spec, RaggedSpec):
        storage = structs.RAGGED
        shape = spec.item_shape
    elif isinstance(spec, TextSpec):
        storage = structs.TEXT
    else:
        storage = structs.FIXED
    return structs.LeafFormat(
        kind=_kind_of(spec.dtype),
        itemsize=spec.dtype.itemsize,
        ndim=len(shape),
        shape=np.array(shape, np.int64),
        storage=storage,
    )


def _index(store: Store) -> structs.Index:
    endings = store.schema.endings
    takes_final_rows = endings is not None and endings.takes_final_rows
    return structs.Index(
        envs=store.envs,
        max_length=store.max_length,
        cursors=store.cursors,
        tags=_column(store.state.get("episode_tags")),
        starts=_column(store.state.get("episode_starts")),
        final_rows=endings is not None and endings.final_rows,
        may_get_final_row=store.runtime.writers.may_get_final_row if takes_final_rows else None,
    )


def _byte_ring(store: Store, packer: Packer) -> structs.ByteRing:
    schema = store.schema
    ring = store.arrays.get(BYTES_KEY)
    references = [store.arrays.get(reference_key(leaf)) for leaf in range(len(store.columns))]
    return structs.ByteRing(
        memory=_column(ring).base,
        room=store.bytes.room if store.bytes else 0,
        segment_bytes=store.bytes.segment_bytes if store.bytes else 0,
        grows=schema.room_grows,
        leaf_count=len(schema.byte_leaves),
        leaves=np.array(list(schema.byte_leaves), np.int64),
        references=packer.pointers(references),
        stalls=store.runtime.arrays["stalls"],
        starts=_column(store.arrays.get(BYTE_STARTS_KEY)),
        ends=store.arrays.get(BYTE_ENDS_KEY),
        reserved=store.runtime.arrays["reserved_bytes"],
        unrolled=_unrolled_ranges(ring),
    )


def _rate_limiter(rate_limiter: RateLimiter | None) -> structs.RateLimiter:
    if rate_limiter is None:
        return structs.RateLimiter()
    return structs.RateLimiter(
        ratio=rate_limiter.ratio,
        tolerance=rate_limiter.tolerance,
        min_size=rate_limiter.min_size,
        drawn=rate_limiter.drawn,
        notes=rate_limiter.notes,
    )


def pack_moments(store: Store, statistics: Statistics, packer: Packer) -> Array:
    """Returns the C struct Moments, which points to the state of some running statistics."""
    leaves = []
    for leaf, numbers in zip(statistics.leaves, statistics.numbers, strict=True):
        dtype = store.record.specs[leaf].dtype
        counted_leaf = structs.CountedLeaf(
            leaf=leaf,
            kind=_kind_of(dtype),
            itemsize=dtype.itemsize,
            is_compressed=leaf in store.schema.byte_leaves,
            first_number=numbers.start,
            number_count=numbers.stop - numbers.start,
        )
        leaves.append(counted_leaf)
    current_copy, sums, counted_to = (store.state[name] for name in statistics.state_names)
    struct = structs.Moments(
        size=statistics.size,
        leaf_count=len(leaves),
        leaves=packer.pack(structs.CountedLeaf, leaves),
        min_std=statistics.min_std,
        is_range=statistics.is_range,
        current_copy=current_copy,
        sums=sums,
        counted_to=counted_to,
    )
    return packer.pack(structs.Moments, [struct])


def outputs_to_fill(plan: Plan, schema: Schema) -> list[int]:
    """Returns the indices of the plan's outputs that the C can fill. Python works out the rest.

    Running statistics may change at any time, and one batch must be scaled by one state of them.
    So the C fills either all the outputs that they scale, or none.
    """
    flat = [index for index, node in enumerate(plan.outputs) if can_flatten(node, schema)]
    scaled = {index for index, node in enumerate(plan.outputs) if find_running_scaled(node)}
    if scaled.issubset(flat):
        return flat
    return [index for index in flat if index not in scaled]


def pack_plan(
    plan: Plan, store: Store, filled: list[int], first_argument: int, masses: Array
) -> NativePlan:
    """Returns a plan in the form that the C takes.

    Args:
        plan: the plan.
        store: the store that it reads.
        filled: the indices of the outputs that the C is to fill, from `outputs_to_fill`.
        first_argument: the outputs from this index on are arguments for a user's function. On
            padding they get the anchor's values, and not zeros.
        masses: float64 ``[groups]``, in which each call leaves the groups' masses.
    """
    packer = Packer()
    settings: list[Setting] = []

    def add_setting(setting: Setting | None) -> int:
        """Adds a setting to those that each call looks up, and returns its index among them."""
        if setting is None:
            return structs.NO_SETTING
        settings.append(setting)
        return len(settings) - 1

    instructions: list[Instruction] = []
    scaled = None
    for output, index in enumerate(filled):
        template = Instruction(output=output, reads_padding=index >= first_argument)
        instructions += flatten(plan.outputs[index], template, store.schema, add_setting)
        scaled = scaled or find_running_scaled(plan.outputs[index])

    draw_rule = plan.draw_rule
    struct = structs.PreparedPlan(
        window=structs.Window(
            length=plan.window.length,
            burn_in=plan.window.burn_in,
            pads=plan.window.boundary == "pad",
            final_rows=plan.window.final_rows,
        ),
        rule=plan.rule,
        groups=plan.groups,
        beta_setting=add_setting(draw_rule.beta),
        shares=len(draw_rule.shares),
        share_steps_settings=[add_setting(share.steps) for share in draw_rule.shares],
        share_ratio_settings=[add_setting(share.ratio) for share in draw_rule.shares],
        relabelling=_relabelling(plan.relabelling),
        fraction_setting=add_setting(plan.relabelling.fraction if plan.relabelling else None),
        instruction_count=len(instructions),
        row_bytes=sum(bytes_of(plan.record.specs[index]) for index in filled),
        instructions=packer.pack(Instruction, in_groups(instructions)),
        masses=masses,
        first_undrawn=store.state[draw_rule.first_undrawn] if draw_rule.first_undrawn else None,
        moments=pack_moments(store, scaled.statistics, packer) if scaled else None,
        clip=scaled.clip if scaled and scaled.clip else math.inf,
    )
    packed = _require_size(packer.pack(structs.PreparedPlan, [struct]), _host.PREPARED_PLAN_BYTES)
    return NativePlan(
        address=packed.ctypes.data, settings=tuple(settings), struct=packed, packer=packer
    )


def _relabelling(relabelling: Relabelling | None) -> structs.Relabelling:
    if relabelling is None:
        return structs.Relabelling()
    return structs.Relabelling(
        count=len(relabelling.strategies),
        strategies=np.array(relabelling.strategies, np.int64),
        thresholds=np.array(relabelling.thresholds, np.float64),
    )
