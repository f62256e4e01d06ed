"""Turning a plan's outputs into the instructions that reading.cuh runs.

They are the host engine's instructions, split until each writes a single value.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from alfbuf.engine.cuda.structs import NARROW_BYTES
from alfbuf.engine.device.constants import Constants
from alfbuf.engine.native import instructions as host
from alfbuf.engine.plan import Plan, Setting
from alfbuf.specs import bytes_of
from alfbuf.store.store import Store

_MOST_STEPS_FOR_A_LANE = 16  # A whole warp shares the work of a longer sum.


class Instruction(NamedTuple):
    """Writes some bytes of one output's row: one stored value, or one computed number.

    Attributes:
        operation: The host engine's COPY, SUM, DISCOUNT or IS_PAD.
        output: The index of the output.
        output_pitch: The size in bytes of a whole row of that output.
        output_offset: The byte of that row at which to write.
        bytes: The number of bytes to write.
        column: The address of the stored value in row 0.
        column_pitch: The distance in bytes between two rows of that column.
        limit: The `limit` of the node's `Steps`.
        takes_last: Their `takes_last`.
        gamma: The address of their `gamma`.
        is_after_steps: Whether reading starts from the last of those steps, and not from the row.
        shift: In that case, it starts this many rows after that step.
        offset: It then moves on by this many rows, and stops at the episode's edges.
        skips_final_row: Whether the episode's last step is its edge, and not its last row.
    """

    operation: int
    output: int
    output_pitch: int
    output_offset: int
    bytes: int
    column: int
    column_pitch: int
    limit: int
    takes_last: bool
    gamma: int
    is_after_steps: bool
    shift: int
    offset: int
    skips_final_row: bool

    @property
    def is_wide(self) -> bool:
        """Whether a whole warp runs it. A single lane runs one that is not wide, but *narrow*."""
        is_long_sum = self.operation == host.SUM and self.limit > _MOST_STEPS_FOR_A_LANE
        return is_long_sum or self.bytes > NARROW_BYTES


def instructions_of(plan: Plan, store: Store, constants: Constants) -> list[Instruction] | None:
    """Returns the instructions, narrow ones first, or None if the kernels lack some node."""

    def address_of(setting: Setting) -> int:
        return constants.setting(setting).data_ptr()

    instructions: list[Instruction] = []
    for output, (node, spec) in enumerate(zip(plan.outputs, plan.record.specs, strict=True)):
        if not host.can_flatten(node, store.schema):
            return None
        for whole in host.flatten(node, host.Instruction(output=output), store.schema, address_of):
            if whole.operation == host.SCALE or whole.origin == host.FROM_GOAL:
                return None
            instructions += _split(whole, bytes_of(spec), store)
    return sorted(instructions, key=lambda instruction: instruction.is_wide)


def _split(whole: host.Instruction, output_pitch: int, store: Store) -> Iterator[Instruction]:
    """Yields an instruction for each frame that `whole` copies, or each number that it computes."""
    template = Instruction(
        operation=whole.operation,
        output=whole.output,
        output_pitch=output_pitch,
        output_offset=0,
        bytes=output_pitch // whole.frames,
        column=store.flat_columns[whole.leaf].data_ptr(),
        column_pitch=bytes_of(store.record.specs[whole.leaf]),
        limit=whole.limit,
        takes_last=whole.takes_last,
        gamma=whole.gamma,
        is_after_steps=whole.origin == host.FROM_STEPS,
        shift=whole.shift,
        offset=0,
        skips_final_row=whole.skips_final,
    )
    if whole.operation in (host.SUM, host.DISCOUNT):
        size = (torch.float64 if whole.is_double else torch.float32).itemsize
        for start in range(0, output_pitch, size):
            yield template._replace(output_offset=start, bytes=size, column=template.column + start)
        return
    for frame in range(whole.frame_count):
        start = (whole.first_frame + frame) * template.bytes
        yield template._replace(output_offset=start, offset=whole.first + frame * whole.stride)
