"""Batches that go from host memory to a GPU, with each distinct frame sent only once.

Stacks of frames overlap, so a batch holds many frames several times. The engine therefore reads
only the positions of the frames. The distinct ones are sent, and the GPU builds the stacks.
"""

import dataclasses

import numpy as np
import torch

from alfbuf.byte_specs import ByteSpec
from alfbuf.engine.batch_maker import BatchMaker
from alfbuf.engine.interface import EDITS, ENV, POSITION, ROW_INFO_WORDS, Engine
from alfbuf.engine.plan import (
    NOT_A_COPY,
    AfterSteps,
    AtGoal,
    Chunked,
    Column,
    Computed,
    Frames,
    Node,
    Plan,
    leaves_copied_by,
)
from alfbuf.engine.reading import Reading, read_rows
from alfbuf.specs import TensorSpec, bytes_of
from alfbuf.store.tensors import as_array, as_signed, move_all, to_device
from alfbuf.system.memory import Array

_LARGE_ROW_BYTES = 2**12  # Smaller rows cost less to send twice than to sort.


def find_frame_outputs(engine: Engine, plan: Plan) -> dict[int, int]:
    """Finds the outputs that stack several rows of one large leaf, and maps each to that leaf."""
    frames = {}
    for index, node in enumerate(plan.outputs):
        leaves = leaves_copied_by(node)
        if len(leaves) != 1 or NOT_A_COPY in leaves:
            continue
        (leaf,) = leaves
        stored = engine.store.record.specs[leaf]
        if isinstance(stored, ByteSpec):
            continue
        is_large = bytes_of(stored) >= _LARGE_ROW_BYTES
        if is_large and plan.record.specs[index].numel > stored.numel:
            frames[index] = leaf
    return frames


class FrameTransfers(BatchMaker):
    """Makes batches whose stacks of frames are put together on `device`.

    `frames` is the result of `find_frame_outputs`. `BatchMaker` describes the other arguments.
    """

    def __init__(
        self,
        engine: Engine,
        plan: Plan,
        frames: dict[int, int],
        device: torch.device,
        *,
        is_grouped: bool,
        has_time_axis: bool,
        pinned: bool,
    ) -> None:
        specs = list(plan.record.specs)
        nodes = list(plan.outputs)
        for index, leaf in frames.items():
            added_axes = specs[index].ndim - engine.store.record.specs[leaf].ndim
            specs[index] = TensorSpec(specs[index].shape[:added_axes], torch.int64)
            nodes[index] = _reading_positions(nodes[index])
        of_positions = plan._replace(record=plan.record._replace(specs=specs), outputs=nodes)
        super().__init__(
            engine, of_positions, is_grouped=is_grouped, has_time_axis=has_time_axis, pinned=pinned
        )
        self.plan = plan
        self._device = device
        self._outputs_by_leaf: dict[int, list[int]] = {}
        for index, leaf in frames.items():
            self._outputs_by_leaf.setdefault(leaf, []).append(index)

    def _finish(
        self, anchor_infos: Array, row_infos: Array, filled: list[torch.Tensor]
    ) -> list[torch.Tensor]:
        leaves = super()._finish(anchor_infos, row_infos, filled)
        row_infos = row_infos.reshape(-1, ROW_INFO_WORDS)
        for leaf, outputs in self._outputs_by_leaf.items():
            stacks = self._stack_frames(leaf, [leaves[index] for index in outputs], row_infos)
            for index, stack in zip(outputs, stacks, strict=True):
                leaves[index] = stack
        return leaves

    def _stack_frames(
        self, leaf: int, outputs: list[torch.Tensor], row_infos: Array
    ) -> list[torch.Tensor]:
        """Turns outputs that hold positions plus 1 into the frames of `leaf`, on the device."""
        row_count = len(row_infos)
        position_codes = np.hstack([as_array(output).reshape(row_count, -1) for output in outputs])
        is_padding = position_codes == 0
        positions = np.where(is_padding, row_infos[:, POSITION, None], position_codes - 1)
        distinct, frame_indices = self._send_distinct_frames(leaf, row_infos, positions)
        indexable = as_signed(distinct)

        stacks = []
        start = 0
        for output in outputs:
            stop = start + output.numel() // row_count
            chosen = to_device(frame_indices[:, start:stop].ravel(), self._device)
            frames = indexable.index_select(0, chosen)
            if is_padding.any():
                padding = np.flatnonzero(is_padding[:, start:stop])
                frames.index_fill_(0, to_device(padding, self._device), 0)
            stacks.append(frames.view(distinct.dtype).view(output.shape + frames.shape[1:]))
            start = stop
        return stacks

    def _send_distinct_frames(
        self, leaf: int, row_infos: Array, positions: Array
    ) -> tuple[torch.Tensor, Array]:
        """Sends each frame at `positions`, ``[N, k]``, to the device once.

        Returns:
            The distinct frames, and for each position the index of its frame among them.
        """
        max_length = self.engine.store.max_length
        env_ids = row_infos[:, ENV].copy()
        edits = row_infos[:, EDITS].copy()
        slots = env_ids[:, None] * max_length + positions % max_length
        _, first_uses, frame_indices = np.unique(slots, return_index=True, return_inverse=True)
        users = first_uses // positions.shape[1]
        distinct_positions = positions.ravel()[first_uses]
        frames = read_rows(
            self.engine, [leaf], env_ids[users], distinct_positions, self._pinned, edits[users]
        )
        # Two samples may name one slot by different positions, so each is checked for an overrun.
        read_rows(self.engine, [], env_ids, positions, edits=edits)
        return move_all(frames, self._device)[0], frame_indices.reshape(positions.shape)


def _reading_positions(node: Node) -> Node:
    """Returns `node` with each stored value replaced by its row's position plus 1.

    That leaves 0 for padding. The node must only copy values.
    """
    match node:
        case Column():
            return Computed(_positions_plus_one)
        case Frames():
            newest = _reading_positions(node.newest) if node.newest else None
            return Frames(_reading_positions(node.source), node.offsets, newest)
        case Chunked() | AfterSteps() | AtGoal() if node.source:
            return dataclasses.replace(node, source=_reading_positions(node.source))
    return node


def _positions_plus_one(reading: Reading, offsets: Array) -> torch.Tensor:
    return torch.from_numpy(reading.positions[:, None] + reading.clip(offsets) + 1)
