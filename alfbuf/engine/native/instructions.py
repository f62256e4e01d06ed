"""Flattening the nodes of a plan to pieces, which rows/instructions.h explains."""

import collections
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch

from alfbuf.engine import plan
from alfbuf.engine.interface import IS_RELABELLED
from alfbuf.store.schema import Schema
from alfbuf.system.memory import Array

COPY, SUM, DISCOUNT, IS_PAD, SCALE = range(5)
FROM_HERE, FROM_STEPS, FROM_GOAL = range(3)


class Instruction(NamedTuple):
    operation: int = COPY
    output: int = 0
    leaf: int = 0
    is_double: bool = False
    first_number: int = 0
    number_count: int = 0
    fixed: Array | None = None
    alike: int = 1
    mask: int = 0
    wanted: int = 0
    reads_padding: bool = False
    frames: int = 1
    first_frame: int = 0
    origin: int = FROM_HERE
    shift: int = 0
    first: int = 0
    stride: int = 0
    taken: int = 1
    skips_final: bool = False
    limit: int = 0
    takes_last: bool = False
    gamma: int = 0


class NeedsPythonError(Exception):
    """The node is one that only a `Reading` can work out."""


def in_runs(instructions: list[Instruction]) -> list[Instruction]:
    """Puts copies that read at the same places side by side, so that those are worked out once."""
    runs = collections.defaultdict(list)
    for index, piece in enumerate(instructions):
        places = piece[Instruction._fields.index("mask") :]
        runs[places if piece.operation in (COPY, SCALE) else index].append(piece)
    return [piece._replace(alike=len(run)) for run in runs.values() for piece in run]


def _even_runs(offsets: tuple[int, ...]) -> Iterator[tuple[int, range]]:
    """Splits `offsets` into ranges that rise, each with the index at which it begins."""
    at = 0
    while at < len(offsets):
        step = max(offsets[min(at + 1, len(offsets) - 1)] - offsets[at], 1)
        count = 1
        while offsets[at + count : at + count + 1] == (offsets[at] + count * step,):
            count += 1
        yield at, range(offsets[at], offsets[at] + count * step, step)
        at += count


def _fixed_scale(node: plan.Scaled) -> Array | None:
    if node.statistics.fixed is None:
        return None
    means, stds = np.array(node.statistics.fixed)[:, node.numbers]
    return np.concatenate([[node.clip or math.inf], means, stds, 1 / stds])


def flatten(
    node: plan.Node, so_far: Instruction, schema: Schema, index_of: Callable[[plan.Setting], int]
) -> Iterator[Instruction]:
    """The pieces of `node`.

    Args:
        so_far: what the nodes round it have settled.
        index_of: gives a setting its place among those that the engine looks up.
    """

    specs = schema.stored.specs

    def inner(source: plan.Node, **settled: int | Array | None) -> Iterator[Instruction]:
        return flatten(source, so_far._replace(**settled), schema, index_of)  # type: ignore[arg-type]

    def over(steps: plan.Steps, operation: int, dtype: torch.dtype) -> Instruction:
        is_moved = so_far.origin != FROM_HERE or so_far.stride or so_far.first_frame or so_far.mask
        needs_flags = steps.terminated if operation == DISCOUNT else steps.may_end_early
        if is_moved or needs_flags or dtype not in (torch.float32, torch.float64):
            raise NeedsPythonError
        gamma = index_of(steps.gamma)
        is_double = dtype is torch.float64
        return so_far._replace(
            operation=operation,
            limit=steps.limit,
            takes_last=steps.takes_last,
            gamma=gamma,
            is_double=is_double,
        )

    match node:
        case plan.Column():
            needs_values = so_far.operation == SCALE or so_far.reads_padding
            if needs_values and node.leaf in schema.byte_leaves:
                raise NeedsPythonError
            yield so_far._replace(leaf=node.leaf)
        case plan.Scaled() if spec := plan.spec_of(node, specs):
            yield from inner(
                node.source,
                operation=SCALE,
                is_double=spec.dtype is torch.float64,
                first_number=0 if node.statistics.fixed else node.numbers.start,
                number_count=node.numbers.stop - node.numbers.start,
                fixed=_fixed_scale(node),
            )
        case plan.Frames() if not (so_far.stride or so_far.first_frame):
            count = len(node.offsets)
            frames = count + bool(node.newest)
            yield from inner(
                node.source, frames=frames, first=node.offsets.start, stride=1, taken=count
            )
            if node.newest:
                yield from inner(node.newest, frames=frames, first_frame=count)
        case plan.Chunked() if (
            so_far.origin == FROM_HERE and not so_far.stride + so_far.first_frame
        ):
            whole = so_far._replace(frames=len(node.offsets), skips_final=not node.takes_last)
            for at, run in _even_runs(node.offsets):
                part = whole._replace(
                    first_frame=at, first=run.start, stride=run.step, taken=len(run)
                )
                if node.source is None:
                    yield part._replace(operation=IS_PAD)
                else:
                    yield from flatten(node.source, part, schema, index_of)
        case plan.Sum(rewards=plan.Column(leaf)):
            yield over(node.steps, SUM, specs[leaf].dtype)._replace(leaf=leaf)
        case plan.Discount():
            yield over(node.steps, DISCOUNT, node.dtype)
        case plan.AfterSteps() if not node.steps.may_end_early:
            yield from inner(
                node.source, origin=FROM_STEPS, shift=node.shift, limit=node.steps.limit
            )
        case plan.Relabelled():
            yield from inner(node.stored, mask=IS_RELABELLED, wanted=0)
            yield from inner(node.goal, mask=IS_RELABELLED, wanted=IS_RELABELLED)
        case plan.AtGoal(source=plan.Column()):  # which is the same in each frame
            yield from inner(
                node.source, origin=FROM_GOAL, shift=node.shift, first=0, stride=0, skips_final=0
            )
        case _:
            raise NeedsPythonError


def can_flatten(node: plan.Node, schema: Schema, reads_padding: bool = False) -> bool:
    try:
        list(flatten(node, Instruction(reads_padding=reads_padding), schema, lambda _: 0))
    except NeedsPythonError:
        return False
    return True
