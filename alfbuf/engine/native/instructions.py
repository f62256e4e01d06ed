"""Flattening the nodes of a plan into instructions, which rows/instructions.h carries out."""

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

# The operations and the origins, which rows/instructions.h explains.
COPY, SUM, DISCOUNT, IS_PAD, SCALE = range(5)
FROM_HERE, FROM_STEPS, FROM_GOAL = range(3)


class Instruction(NamedTuple):
    """Fills some frames in each row of one output. It mirrors the C struct of the same name.

    A *frame* is one stored value, or one result that is worked out. A copy reads its frame ``i``
    at ``origin + shift + first + i * stride``, clamped to the rows of the episode.

    Attributes:
        operation: COPY, SUM, DISCOUNT, IS_PAD or SCALE.
        output: the index of the output, among those that the C fills.
        leaf: the index of the stored leaf that is read.
        is_double: whether a result that is worked out is a float64, and not a float32.
        first_number: for SCALE, where the leaf's numbers begin among those of the statistics.
        number_count: for SCALE, how many numbers the leaf has in a row.
        fixed_scale: for SCALE by fixed statistics, the clip, and then the means, the stds and the
            inverses of the stds. It is None for running statistics.
        group_size: how many instructions read at the same rows as this one, itself included.
            `in_groups` sets it.
        flag_mask: the row flags that decide whether the instruction applies to a row.
        wanted_flags: the values that those flags must have.
        reads_padding: whether padding gets its anchor's values, and not zeros.
        frames: how many frames the output has in a row.
        first_frame: the first of those that this instruction fills.
        origin: FROM_HERE, FROM_STEPS or FROM_GOAL.
        shift: the offset from the origin to the row that the frames are read around.
        first: the offset from that row to the first frame.
        stride: the offset from each frame to the next.
        frame_count: how many frames this instruction fills.
        skips_final: whether frames are clamped to the episode's last step, before a final row.
        limit: the most steps that SUM, DISCOUNT and FROM_STEPS cover, as in `plan.Steps`.
        takes_last: whether the episode's last row counts as one of those steps.
        gamma: the number by which the engine looks up the setting that discounts them.
    """

    operation: int = COPY
    output: int = 0
    leaf: int = 0
    is_double: bool = False
    first_number: int = 0
    number_count: int = 0
    fixed_scale: Array | None = None
    group_size: int = 1
    # This field and all those after it decide which rows are read.
    flag_mask: int = 0
    wanted_flags: int = 0
    reads_padding: bool = False
    frames: int = 1
    first_frame: int = 0
    origin: int = FROM_HERE
    shift: int = 0
    first: int = 0
    stride: int = 0
    frame_count: int = 1
    skips_final: bool = False
    limit: int = 0
    takes_last: bool = False
    gamma: int = 0

    @property
    def has_frame_axis(self) -> bool:
        """Whether it reads for a stack or a chunk already, so that it cannot take another."""
        return bool(self.stride or self.first_frame)


class NeedsPythonError(Exception):
    """No instructions can stand for a node, so a `Reading` has to work it out in Python."""


def in_groups(instructions: list[Instruction]) -> list[Instruction]:
    """Puts copies that read at the same rows side by side, and sets each one's `group_size`.

    The C then works out the rows only once for each group.
    """
    first_shared_field = Instruction._fields.index("flag_mask")
    groups: dict[object, list[Instruction]] = collections.defaultdict(list)
    for index, instruction in enumerate(instructions):
        is_copy = instruction.operation in (COPY, SCALE)
        key = instruction[first_shared_field:] if is_copy else index
        groups[key].append(instruction)
    return [
        instruction._replace(group_size=len(group))
        for group in groups.values()
        for instruction in group
    ]


def flatten(
    node: plan.Node,
    template: Instruction,
    schema: Schema,
    number_of: Callable[[plan.Setting], int],
) -> Iterator[Instruction]:
    """Yields the instructions that together give the value of a node.

    Args:
        node: the node.
        template: an instruction with the fields that the nodes around this one have decided.
        schema: the schema of the store that is read.
        number_of: returns the number by which the engine will look up a setting.

    Raises:
        NeedsPythonError: if no instructions can stand for the node.
    """
    specs = schema.stored.specs

    def flatten_source(source: plan.Node, instruction: Instruction) -> Iterator[Instruction]:
        return flatten(source, instruction, schema, number_of)

    match node:
        case plan.Column():
            # The C reads only the handles of a byte field, and these two need its values.
            needs_values = template.operation == SCALE or template.reads_padding
            if needs_values and node.leaf in schema.byte_leaves:
                raise NeedsPythonError
            yield template._replace(leaf=node.leaf)
        case plan.Scaled():
            yield from flatten_source(node.source, _for_scaling(node, template, schema))
        case plan.Frames() if not template.has_frame_axis:
            count = len(node.offsets)
            stack = template._replace(frames=count + 1 if node.newest else count)
            older = stack._replace(first=node.offsets.start, stride=1, frame_count=count)
            yield from flatten_source(node.source, older)
            if node.newest:
                yield from flatten_source(node.newest, stack._replace(first_frame=count))
        case plan.Chunked() if template.origin == FROM_HERE and not template.has_frame_axis:
            for instruction in _for_chunk(node, template):
                if node.source is None:
                    yield instruction._replace(operation=IS_PAD)
                else:
                    yield from flatten_source(node.source, instruction)
        case plan.Sum(rewards=plan.Column(leaf)) if not node.steps.may_end_early:
            instruction = _over_steps(node.steps, specs[leaf].dtype, template, number_of)
            yield instruction._replace(operation=SUM, leaf=leaf)
        case plan.Discount() if node.steps.terminated is None:
            instruction = _over_steps(node.steps, node.dtype, template, number_of)
            yield instruction._replace(operation=DISCOUNT)
        case plan.AfterSteps() if not node.steps.may_end_early:
            after = template._replace(origin=FROM_STEPS, shift=node.shift, limit=node.steps.limit)
            yield from flatten_source(node.source, after)
        case plan.Relabelled():
            kept = template._replace(flag_mask=IS_RELABELLED, wanted_flags=0)
            yield from flatten_source(node.stored, kept)
            yield from flatten_source(node.goal, kept._replace(wanted_flags=IS_RELABELLED))
        case plan.AtGoal(source=plan.Column()):
            # The goal is the same in every frame of a stack or a chunk.
            at_goal = template._replace(
                origin=FROM_GOAL, shift=node.shift, first=0, stride=0, skips_final=False
            )
            yield from flatten_source(node.source, at_goal)
        case _:
            raise NeedsPythonError


def can_flatten(node: plan.Node, schema: Schema, reads_padding: bool = False) -> bool:
    """Returns whether instructions can stand for a node."""
    try:
        list(flatten(node, Instruction(reads_padding=reads_padding), schema, lambda _: 0))
    except NeedsPythonError:
        return False
    return True


def _for_scaling(node: plan.Scaled, template: Instruction, schema: Schema) -> Instruction:
    """Returns the template with which the source of a `Scaled` node is read."""
    spec = plan.spec_of(node, schema.stored.specs)
    if spec is None:
        raise NeedsPythonError
    scaling = template._replace(
        operation=SCALE,
        is_double=spec.dtype is torch.float64,
        number_count=node.numbers.stop - node.numbers.start,
    )
    if node.statistics.fixed is None:
        return scaling._replace(first_number=node.numbers.start, fixed_scale=None)
    means, stds = np.array(node.statistics.fixed)[:, node.numbers]
    fixed_scale = np.concatenate([[node.clip or math.inf], means, stds, 1 / stds])
    return scaling._replace(first_number=0, fixed_scale=fixed_scale)


def _for_chunk(node: plan.Chunked, template: Instruction) -> Iterator[Instruction]:
    """Yields a template for each run of a chunk's offsets that rises by a constant stride."""
    offsets = node.offsets
    start = 0
    while start < len(offsets):
        stop = start + 1
        stride = max(offsets[stop] - offsets[start], 1) if stop < len(offsets) else 1
        while stop < len(offsets) and offsets[stop] == offsets[stop - 1] + stride:
            stop += 1
        yield template._replace(
            frames=len(offsets),
            skips_final=not node.takes_last,
            first_frame=start,
            first=offsets[start],
            stride=stride,
            frame_count=stop - start,
        )
        start = stop


def _over_steps(
    steps: plan.Steps,
    dtype: torch.dtype,
    template: Instruction,
    number_of: Callable[[plan.Setting], int],
) -> Instruction:
    """Returns an instruction with the fields that SUM and DISCOUNT have in common.

    The C works those out only from the batch's own row, for every row, and in float32 or float64.
    """
    is_nested = template.origin != FROM_HERE or template.has_frame_axis or template.flag_mask
    if is_nested or dtype not in (torch.float32, torch.float64):
        raise NeedsPythonError
    return template._replace(
        limit=steps.limit,
        takes_last=steps.takes_last,
        gamma=number_of(steps.gamma),
        is_double=dtype is torch.float64,
    )
