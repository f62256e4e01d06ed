"""The nodes of a plan as a flat list of pieces, for reading.cuh."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from alfbuf.engine import plan
from alfbuf.engine.cuda.structs import COPY, DISCOUNT, IS_PAD, NARROW_BYTES, SUM
from alfbuf.engine.device.constants import Constants
from alfbuf.specs import TensorSpec
from alfbuf.store.store import Store

_STEPS_FOR_A_LANE = 16


class Piece(NamedTuple):
    """Some bytes of one output's row: one stored value, or one number that is worked out.

    Attributes:
        output_pitch: the bytes of the output's whole row.
        column: the address of the value in row 0.
        limit: with `takes_last` and `gamma`, as in `plan.Steps`.
        is_after_steps: whether it reads `shift` rows on from the last of those steps.
        offset: it then moves on by this many rows, and stops at the episode's edges.
        skips_final_row: whether the episode's last step is its edge.
    """

    operation: int = COPY
    output: int = 0
    output_pitch: int = 0
    output_offset: int = 0
    bytes: int = 0
    column: int = 0
    column_pitch: int = 0
    limit: int = 0
    takes_last: bool = False
    gamma: int = 0
    is_after_steps: bool = False
    shift: int = 0
    offset: int = 0
    skips_final_row: bool = False

    @property
    def is_wide(self) -> bool:
        """Whether it is work for a whole warp."""
        is_long_sum = self.operation == SUM and self.limit > _STEPS_FOR_A_LANE
        return is_long_sum or self.bytes > NARROW_BYTES


class NeedsTorchError(Exception):
    """The kernels cannot work out this node."""


def bytes_of(spec: TensorSpec) -> int:
    return spec.numel * spec.dtype.itemsize


def pieces_of(batch: plan.Plan, store: Store, constants: Constants) -> list[Piece]:
    """The narrow ones come first."""
    pieces = []
    for output, (node, spec) in enumerate(zip(batch.outputs, batch.record.specs, strict=True)):
        done = 0
        for piece in _flatten(node, Piece(), store, constants):
            pieces.append(
                piece._replace(output=output, output_pitch=bytes_of(spec), output_offset=done)
            )
            done += piece.bytes
        assert done == bytes_of(spec)
    return sorted(pieces, key=lambda piece: piece.is_wide)


def _flatten(node: plan.Node, so_far: Piece, store: Store, constants: Constants) -> Iterator[Piece]:
    """The pieces of `node`, in the order of their bytes. `so_far` says where it is read."""
    is_moved = bool(so_far.offset or so_far.skips_final_row)

    def over(steps: plan.Steps) -> Piece:
        if is_moved or so_far.is_after_steps or steps.terminated:
            raise NeedsTorchError
        gamma = constants.setting(steps.gamma).data_ptr()
        return so_far._replace(limit=steps.limit, takes_last=steps.takes_last, gamma=gamma)

    def size_of_real(dtype: torch.dtype) -> int:
        if dtype not in (torch.float32, torch.float64):
            raise NeedsTorchError
        return dtype.itemsize

    match node:
        case plan.Column(leaf):
            size = bytes_of(store.record.specs[leaf])
            column = store.flat_columns[leaf].data_ptr()
            yield so_far._replace(bytes=size, column=column, column_pitch=size)
        case plan.Frames() if not is_moved:
            for offset in node.offsets:
                yield from _flatten(node.source, so_far._replace(offset=offset), store, constants)
            if node.newest:
                yield from _flatten(node.newest, so_far, store, constants)
        case plan.Chunked() if not is_moved:
            for offset in node.offsets:
                frame = so_far._replace(offset=offset, skips_final_row=not node.takes_last)
                if node.source is None:
                    yield frame._replace(operation=IS_PAD, bytes=1)
                else:
                    yield from _flatten(node.source, frame, store, constants)
        case plan.Sum(rewards=plan.Column(leaf)):
            spec = store.record.specs[leaf]
            size = size_of_real(spec.dtype)
            total = over(node.steps)._replace(
                operation=SUM, bytes=size, column_pitch=bytes_of(spec)
            )
            for number in range(spec.numel):
                yield total._replace(column=store.flat_columns[leaf].data_ptr() + number * size)
        case plan.Discount():
            yield over(node.steps)._replace(operation=DISCOUNT, bytes=size_of_real(node.dtype))
        case plan.AfterSteps():
            after = over(node.steps)._replace(is_after_steps=True, shift=node.shift)
            yield from _flatten(node.source, after, store, constants)
        case _:
            raise NeedsTorchError
