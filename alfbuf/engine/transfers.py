"""Batches that go from host memory to a GPU, with each frame crossing the link once."""

import dataclasses
from typing import Any

import numpy as np
import torch

from alfbuf.byte_specs import ByteSpec
from alfbuf.engine import interface as words
from alfbuf.engine.batch_maker import BatchMaker
from alfbuf.engine.interface import Engine
from alfbuf.engine.plan import Column, Computed, Node, Plan, leaves_copied_by
from alfbuf.engine.reading import Reading, read_rows
from alfbuf.specs import TensorSpec
from alfbuf.store.tensors import as_array, as_signed, move_all, to_device
from alfbuf.system.memory import Array

_LARGE_ROW = 2**12  # bytes; smaller rows cost less to send twice than to sort


def frames_of(engine: Engine, plan: Plan) -> dict[int, int]:
    """The outputs that are several rows of one large leaf, each with that leaf."""
    specs = engine.store.record.specs
    found = {}
    for index, node in enumerate(plan.outputs):
        leaf, *others = leaves_copied_by(node) or {-1}
        if others or leaf < 0 or isinstance(specs[leaf], ByteSpec):
            continue
        is_large = specs[leaf].numel * specs[leaf].dtype.itemsize >= _LARGE_ROW
        if is_large and plan.record.specs[index].numel > specs[leaf].numel:
            found[index] = leaf
    return found


class FrameTransfers(BatchMaker):
    """It finds the frames' positions, gathers the distinct ones, and spreads them on `device`."""

    def __init__(
        self,
        engine: Engine,
        plan: Plan,
        frames: dict[int, int],
        device: torch.device,
        **shape: bool,
    ) -> None:
        specs = [*plan.record.specs]
        nodes = [*plan.outputs]
        for index, leaf in frames.items():
            axes = specs[index].shape[: specs[index].ndim - engine.store.record.specs[leaf].ndim]
            specs[index], nodes[index] = TensorSpec(axes, torch.int64), _positions_of(nodes[index])
        changed = plan._replace(record=plan.record._replace(specs=specs), outputs=nodes)
        super().__init__(engine, changed, **shape)
        self.plan = plan
        self._frames = frames
        self._device = device

    def _read_the_rest(
        self, anchor_infos: Array, row_infos: Array, filled: list[torch.Tensor]
    ) -> list[torch.Tensor]:
        leaves = super()._read_the_rest(anchor_infos, row_infos, filled)
        store = self.engine.store
        row_infos = row_infos.reshape(-1, words.ROW_INFO_WORDS)
        for leaf in {*self._frames.values()}:
            own = [index for index, each in self._frames.items() if each == leaf]
            wanted = np.hstack(
                [as_array(leaves[index]).reshape(len(row_infos), -1) for index in own]
            )
            is_padding = wanted == 0
            positions = np.where(is_padding, row_infos[:, words.POSITION, None], wanted - 1)
            rows = row_infos[:, words.ENV, None] * store.max_length + positions % store.max_length
            _, firsts, which = np.unique(rows, return_index=True, return_inverse=True)
            ids, edits = (row_infos[firsts // rows.shape[1], at] for at in (words.ENV, words.EDITS))
            found = read_rows(
                self.engine, [leaf], ids, positions.ravel()[firsts], self._pinned, edits
            )
            self._recheck(row_infos, positions)
            distinct = as_signed(move_all(found, self._device)[0])
            done = 0
            for index in own:
                shape = leaves[index].shape
                columns = np.s_[:, done : (done := done + shape.numel() // len(row_infos))]
                chosen = to_device(which.reshape(rows.shape)[columns].ravel(), self._device)
                values = distinct.index_select(0, chosen)
                if is_padding.any():
                    blank = np.flatnonzero(is_padding[columns])
                    values.index_fill_(0, to_device(blank, self._device), 0)
                leaves[index] = values.view(found[0].dtype).view(shape + values.shape[1:])
        return leaves

    def _recheck(self, row_infos: Array, positions: Array) -> None:
        """Two samples may have read one slot at different positions, so each is checked."""
        ids = row_infos[:, words.ENV].copy()
        edits = row_infos[:, words.EDITS].copy()
        read_rows(self.engine, [], ids, positions, edits=edits)


def _positions_of(node: Any) -> Node:
    """`node`, with 1 more than each row's position in place of its value. 0 is left for padding."""
    if isinstance(node, Column):
        return Computed(_positions)
    parts = [name for name in ("source", "newest") if getattr(node, name, None)]
    changes = {name: _positions_of(getattr(node, name)) for name in parts}
    return dataclasses.replace(node, **changes)  # type: ignore[no-any-return]


def _positions(reading: Reading, offsets: Array) -> torch.Tensor:
    return torch.from_numpy(reading.positions[:, None] + reading.clip(offsets) + 1)
