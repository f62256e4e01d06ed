"""The pieces that the host engine makes of a plan, cut smaller for reading.cuh."""

from collections.abc import Iterator
from typing import NamedTuple

from alfbuf.engine import plan
from alfbuf.engine.cuda.structs import NARROW_BYTES
from alfbuf.engine.device.constants import Constants
from alfbuf.engine.native import instructions as host
from alfbuf.engine.native.words import row_bytes
from alfbuf.store.store import Store

_STEPS_FOR_A_LANE = 16


class Instruction(NamedTuple):
    """Some bytes of one output's row: one stored value, or one number that is worked out.

    Attributes:
        output_pitch: the bytes of the output's whole row.
        column: the address of the value in row 0.
        limit: with `takes_last` and `gamma`, as in `plan.Steps`.
        is_after_steps: whether it reads `shift` rows on from the last of those steps.
        offset: it then moves on by this many rows, and stops at the episode's edges.
        skips_final_row: whether the episode's last step is its edge.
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
        """Whether it is work for a whole warp."""
        is_long_sum = self.operation == host.SUM and self.limit > _STEPS_FOR_A_LANE
        return is_long_sum or self.bytes > NARROW_BYTES


def instructions_of(
    batch: plan.Plan, store: Store, constants: Constants
) -> list[Instruction] | None:
    """The narrow ones come first. None if the kernels cannot work out some node."""

    def address_of(setting: plan.Setting) -> int:
        return constants.setting(setting).data_ptr()

    instructions: list[Instruction] = []
    for output, (node, spec) in enumerate(zip(batch.outputs, batch.record.specs, strict=True)):
        if not host.can_flatten(node, store.schema):
            return None
        for run in host.flatten(node, host.Instruction(output=output), store.schema, address_of):
            if run.operation == host.SCALE or run.origin == host.FROM_GOAL:
                return None
            instructions += _split(run, row_bytes(spec), store)
    return sorted(instructions, key=lambda piece: piece.is_wide)


def _split(run: host.Instruction, output_pitch: int, store: Store) -> Iterator[Instruction]:
    """A piece for each frame of one of the host's, or for each number that it works out."""
    piece = Instruction(
        operation=run.operation,
        output=run.output,
        output_pitch=output_pitch,
        output_offset=0,
        bytes=output_pitch // run.frames,
        column=store.flat_columns[run.leaf].data_ptr(),
        column_pitch=row_bytes(store.record.specs[run.leaf]),
        limit=run.limit,
        takes_last=run.takes_last,
        gamma=run.gamma,
        is_after_steps=run.origin == host.FROM_STEPS,
        shift=run.shift,
        offset=0,
        skips_final_row=run.skips_final,
    )
    if run.operation in (host.SUM, host.DISCOUNT):
        size = 8 if run.is_double else 4
        for start in range(0, output_pitch, size):
            yield piece._replace(output_offset=start, bytes=size, column=piece.column + start)
        return
    for frame in range(run.taken):
        start = (run.first_frame + frame) * piece.bytes
        yield piece._replace(output_offset=start, offset=run.first + frame * run.stride)
