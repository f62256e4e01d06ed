"""Turning the arguments of `Engine.append` into a `Write`, whose tensors are all on the device."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from alfbuf.engine.device.calls import Call
from alfbuf.engine.device.inputs import Inputs
from alfbuf.engine.device.state import DeviceState
from alfbuf.engine.device.writing import Write
from alfbuf.engine.interface import TIME_AXIS
from alfbuf.errors import ShapeError
from alfbuf.nest.structure import Nest, describe_path
from alfbuf.store import tensors
from alfbuf.store.inputs import as_distinct_env_ids
from alfbuf.store.store import Store
from alfbuf.system.memory import Array
from alfbuf.typing import Integers, Numbers


class ConvertedWrite(NamedTuple):
    """The arguments of an `Engine.append` with the mode CONVERTED, which the host has checked.

    Attributes:
        leaves: The values, ``[envs, time, ...]``.
        env_ids: Distinct env ids, ``[envs]``.
        final_leaves: The leaves of the final observations, ``[envs, ...]``, or None.
        priorities: The priorities, ``[envs, time]``, or None.
    """

    leaves: Sequence[torch.Tensor | Array]
    env_ids: Array
    final_leaves: Sequence[torch.Tensor | Array] | None
    priorities: torch.Tensor | Array | None


class WriteBuilder:
    """Builds the writes of one buffer.

    Attributes:
        own_memory: The addresses of the storages of the buffer's columns.
        observation: The record of a final observation. It means nothing if a write can have none.
        final_leaves: The index in the whole record of each leaf of `observation`.
    """

    def __init__(self, store: Store, state: DeviceState) -> None:
        record = store.record
        endings = store.schema.endings
        self.own_memory = {column.untyped_storage().data_ptr() for column in store.flat_columns}
        self.own_memory.discard(0)  # On "meta", every tensor has the address 0.
        self.observation = record
        if endings and endings.observation is not None:
            self.observation = record.part(endings.observation)
        self.final_leaves = [record.indices[path] for path in self.observation.paths]
        self._store = store
        self._state = state
        self._leaf_names = [describe_path(path) for path in record.paths]

    def can_take(self, final: Nest, priorities: Numbers | None) -> bool:
        """Says whether `from_arguments` can take these two arguments.

        If it cannot, the host has to refuse them, or to pick the final observations out of a list.
        """
        if priorities is not None and not self._state.priorities:
            return False
        if final is None:
            return True
        endings = self._store.schema.endings
        is_list = isinstance(final, list) or getattr(final, "dtype", None) == np.dtype(object)
        return bool(endings and endings.adds_final_rows) and not is_list

    def from_arguments(
        self,
        call: Call,
        record: Nest,
        env_ids: Integers | None,
        mode: int,
        final: Nest,
        priorities: Numbers | None,
    ) -> Write:
        """Builds a write from a user's own arguments. It raises, or adds checks to `call`."""
        store = self._store
        inputs = Inputs(call, store.device, self.own_memory)
        ids = self._checked_env_ids(call, inputs, env_ids)
        envs = store.envs if ids is None else len(ids)
        env_shape = () if type(env_ids) is int else (envs,)

        outer = (*env_shape, -1) if mode & TIME_AXIS else env_shape
        leaves = []
        values = store.record.flatten(record)
        for name, spec, value in zip(self._leaf_names, store.record.specs, values, strict=True):
            leaf = inputs.values(name, value, spec, outer)
            outer = tuple(leaf.shape[: len(outer)])  # The first leaf fixes the length in time.
            leaves.append(_with_one_row_axis(leaf, len(outer)))
        time = outer[-1] if mode & TIME_AXIS else 1

        final_leaves = None
        if final is not None:
            final_leaves = self._final_leaves_of(inputs, final, env_shape)
        flat_priorities = None
        if priorities is not None:
            flat_priorities = inputs.priorities(priorities, env_shape).reshape(-1)
        return Write(leaves, ids, time, final_leaves, flat_priorities)

    def from_converted(
        self, call: Call, converted: ConvertedWrite, envs: slice | Array, time: int
    ) -> Write:
        """Builds a write from the first `time` steps of the entries `envs` of a converted write."""
        inputs = Inputs(call, self._store.device)
        leaves = [
            inputs.upload(leaf[envs, :time], spec.dtype).flatten(0, 1)
            for leaf, spec in zip(converted.leaves, self._store.record.specs, strict=True)
        ]
        final_leaves = None
        if converted.final_leaves is not None and self._store.schema.endings:
            given = zip(
                self.final_leaves, self.observation.specs, converted.final_leaves, strict=True
            )
            final_leaves = {
                index: inputs.upload(leaf[envs], spec.dtype) for index, spec, leaf in given
            }
        priorities = None
        if converted.priorities is not None:
            real = self._state.constants.real
            priorities = inputs.upload(converted.priorities[envs, :time], real).flatten()
        env_ids = self._uploaded_env_ids(inputs, converted.env_ids[envs])
        return Write(leaves, env_ids, time, final_leaves, priorities)

    def _final_leaves_of(
        self, inputs: Inputs, final: Nest, env_shape: tuple[int, ...]
    ) -> dict[int, torch.Tensor]:
        """Converts a user's final observations to `Write.final_leaves`."""
        values = self.observation.flatten(final)
        leaves = {}
        for index, spec, value in zip(
            self.final_leaves, self.observation.specs, values, strict=True
        ):
            leaf = inputs.values("final_observation", value, spec, env_shape)
            leaves[index] = _with_one_row_axis(leaf, len(env_shape))
        return leaves

    def _checked_env_ids(
        self, call: Call, inputs: Inputs, env_ids: Integers | None
    ) -> torch.Tensor | None:
        """Converts a user's env ids to `Write.env_ids`."""
        if env_ids is None:
            return None
        if not inputs.is_on_device(env_ids):
            return self._uploaded_env_ids(inputs, as_distinct_env_ids(env_ids, self._store.envs))
        ids = inputs.integers("env_ids", env_ids)
        if ids.ndim > 1:
            raise ShapeError(f"env_ids: expected one axis, got shape {tuple(ids.shape)}")
        return self._state.writer.check_env_ids(call, ids.reshape(-1))

    def _uploaded_env_ids(self, inputs: Inputs, env_ids: Array) -> torch.Tensor | None:
        """Converts distinct ids on the host to `Write.env_ids`. A range needs no transfer."""
        are_consecutive = len(env_ids) > 0 and (np.diff(env_ids) == 1).all()
        if not are_consecutive:
            return inputs.integers("env_ids", env_ids)
        if len(env_ids) == self._store.envs:
            return None
        return self._state.index.env_ids[env_ids[0] : env_ids[-1] + 1]


def with_final_row(write: Write) -> Write:
    """Returns one env's write with its final observation, if it has one, as one more row."""
    if write.final_leaves is None:
        return write
    leaves = []
    for index, leaf in enumerate(write.leaves):
        steps = tensors.as_signed(leaf)
        if index in write.final_leaves:
            final_row = tensors.as_signed(write.final_leaves[index])
        else:
            final_row = torch.zeros_like(steps[:1])
        leaves.append(torch.cat([steps, final_row]).view(leaf.dtype))
    priorities = write.priorities
    if priorities is not None:
        priorities = torch.cat([priorities, priorities[-1:]])
    return Write(leaves, write.env_ids, write.time + 1, None, priorities)


def _with_one_row_axis(leaf: torch.Tensor, outer_axes: int) -> torch.Tensor:
    """Returns `leaf` with exactly one axis in the place of its first 0, 1 or 2."""
    if outer_axes == 0:
        return leaf[None]
    return leaf if outer_axes == 1 else leaf.flatten(0, 1)
