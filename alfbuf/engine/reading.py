"""Reading stored rows from Python, and computing the nodes of a plan with NumPy.

The host needs this for the outputs that pass through users' code. device/reading.py and
native/rows/instructions.h compute the same nodes.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from alfbuf.byte_specs import CompressedSpec, is_ragged_or_text
from alfbuf.caching import Memo, cached_property
from alfbuf.engine import interface, plan, randomness
from alfbuf.engine.device.moments import scale_node
from alfbuf.engine.interface import Engine
from alfbuf.errors import InvalidValueError
from alfbuf.specs import TensorSpec
from alfbuf.store import tensors
from alfbuf.store.inputs import as_values, widen_bfloat16
from alfbuf.store.selection import select
from alfbuf.system.memory import Array

T = TypeVar("T")

# The offsets that name the batch's own rows. Code recognises this very array, and takes a shortcut.
HERE = np.zeros((1, 1), np.int64)
HERE.flags.writeable = False

SAY_WHAT_TERMINATES = (
    "Pass terminated_fn(achieved, desired) if reaching a goal ends an episode, or "
    'terminated_fn="keep" if endings have nothing to do with goals'
)

_REWARDS_AT_ONCE = 2**18


class OverrunError(BaseException):
    """A writer changed a row while it was being read.

    It is no `Exception`, so that an ``except Exception`` in a user's transform lets it through.
    """


def read_rows(
    engine: Engine,
    leaves: list[int],
    env_ids: Array,
    positions: Array,
    pinned: bool = False,
    edits: Array | None = None,
) -> list[torch.Tensor]:
    """Copies stored rows, and decodes their byte fields.

    Args:
        engine: The buffer's engine.
        leaves: The indices of the leaves to read.
        env_ids: The env ids. Their shape is that of the first axes of `positions`.
        positions: The positions, in any shape.
        pinned: Whether results on the host lie in pinned memory.
        edits: The EDITS of the rows' infos. With None, the caller must hold the store's lock.

    Returns:
        One new tensor ``[*positions.shape, *spec.shape]`` for each leaf, on the store's device.

    Raises:
        OverrunError: A writer evicted or edited one of the rows.
    """
    outputs = read_columns(engine, leaves, env_ids, positions, pinned, edits)
    all_byte_leaves = engine.store.schema.byte_leaves
    if not all_byte_leaves:
        return outputs
    byte_outputs = [index for index, leaf in enumerate(leaves) if leaf in all_byte_leaves]
    if not byte_outputs:
        return outputs
    byte_leaves = [leaves[index] for index in byte_outputs]
    handles = [tensors.as_array(outputs[index]) for index in byte_outputs]
    arrays, values = engine.value_allocator(*byte_leaves).make(positions.shape, pinned)
    if not engine.read_values(byte_leaves, handles, arrays, env_ids, positions, edits):
        raise OverrunError
    for index, value in zip(byte_outputs, values, strict=True):
        outputs[index] = value
    return outputs


def read_columns(
    engine: Engine,
    leaves: list[int],
    env_ids: Array,
    positions: Array,
    pinned: bool = False,
    edits: Array | None = None,
) -> list[torch.Tensor]:
    """Copies stored rows as `read_rows` does, but gives the handles of byte fields."""
    store = engine.store
    if store.on_host:
        arrays, outputs = engine.allocator(*leaves).make(positions.shape, pinned)
        if not engine.gather(leaves, env_ids, positions, arrays, edits):
            raise OverrunError
        return outputs
    env_ids = env_ids.reshape(env_ids.shape + (1,) * (positions.ndim - env_ids.ndim))
    rows = np.asarray(env_ids * store.max_length + positions % store.max_length)
    rows_on_device = tensors.to_device(rows.reshape(-1), store.device)
    outputs = []
    for leaf in leaves:
        spec = store.record.specs[leaf]
        values = store.columns[leaf].flatten(0, 1).index_select(0, rows_on_device)
        outputs.append(values.view(spec.dtype).view(rows.shape + spec.shape))
    are_intact = engine.gather([], env_ids.ravel(), positions, [], edits)
    if not are_intact:
        raise OverrunError
    return outputs


def read_as_written(
    engine: Engine, leaf: int, env_ids: Array, positions: Array, spec: TensorSpec | None
) -> Array:
    """Reads a leaf in the form that a converted write to another buffer takes.

    `spec` is the leaf's spec in that buffer. An image whose spec is the same there stays encoded,
    since encoding it again is slow and may lose detail. The caller must hold the store's lock.
    """
    is_image = isinstance(spec, CompressedSpec) and spec.is_image
    if not is_image or spec != engine.store.record.specs[leaf]:
        return tensors.as_array(read_rows(engine, [leaf], env_ids, positions)[0])
    encoded = np.empty(positions.shape, object)
    handles = tensors.as_array(read_columns(engine, [leaf], env_ids, positions)[0])
    engine.read_values([leaf], [handles], [encoded], env_ids, positions, None)
    return encoded


def refuse_terminated(engine: Engine, row_infos: Array) -> None:
    """Raises if a row of an episode that terminated got a new goal."""
    if not engine.native_engine.relabels_terminated(row_infos):
        return
    both_flags = interface.IS_RELABELLED | interface.ENDS_TERMINATED
    has_both = (row_infos[..., interface.ROW_FLAGS] & both_flags) == both_flags
    row_info = row_infos[has_both][0]
    raise InvalidValueError(
        f"Hindsight gave a new goal to the episode at position {row_info[interface.POSITION]} of "
        f"env {row_info[interface.ENV]}, which terminated, perhaps by reaching its old goal. "
        + SAY_WHAT_TERMINATES
    )


class _StepsTaken(NamedTuple):
    """For each row, the number of steps that a `Steps` takes, and whether the last terminated."""

    counts: Array
    terminated: Array


class Reading:
    """Computes the values of nodes for one batch.

    It sees the batch as N rows: the anchors, or all the rows of their windows, one window after
    another. It holds no lock. Instead, it checks each read before any user's code sees the values,
    and raises `OverrunError` if a writer got in the way.

    Attributes:
        anchor_infos: ``[anchors, ANCHOR_INFO_WORDS]``.
        row_infos: ``[N, ROW_INFO_WORDS]``.
        env_ids: The env id of each row, ``[N]``.
        positions: The position of each row, ``[N]``.
        first: The offset of the first stored row of each row's episode, ``[N]``.
        last: The offset of the last stored row of each row's episode, ``[N]``.
        steps: The number of the episode's stored steps from each row on, ``[N]``.
        reads_handles: Whether compressed leaves come as handles. Text and ragged ones always do.
    """

    def __init__(
        self,
        engine: Engine,
        window: plan.Window,
        anchor_infos: Array,
        row_infos: Array,
        pinned: bool,
    ) -> None:
        self.engine = engine
        self.window = window
        self.anchor_infos = anchor_infos.reshape(-1, interface.ANCHOR_INFO_WORDS)
        self.row_infos = row_infos.reshape(-1, interface.ROW_INFO_WORDS)
        self.reads_handles = False
        self._pinned = pinned
        self.memo = Memo()

        words = self.row_infos.T.copy()
        self.env_ids = words[interface.ENV]
        self.positions = words[interface.POSITION]
        self.first = words[interface.TO_FIRST]
        self.last = words[interface.TO_LAST]
        self.steps = words[interface.STEPS_LEFT]
        self._flags: Array = words[interface.ROW_FLAGS]
        self._to_goal = words[interface.TO_GOAL]
        self._edits = words[interface.EDITS]
        # These are [N, 1], to broadcast against offsets.
        self._position_column = self.positions[:, None]
        self._first_column = self.first[:, None]
        self._last_column = self.last[:, None]

    @cached_property
    def rng(self) -> np.random.Generator:
        """The generator for users' code. The batch's first anchor seeds it."""
        return randomness.numpy_generator(self.anchor_infos[0, interface.SEED])

    @property
    def is_relabelled(self) -> Array:
        """Which rows get a new goal, ``[N]``."""
        return self.has_flag(interface.IS_RELABELLED)

    def has_flag(self, bits: int) -> Array:
        """Says which rows ``[N]`` have any of these bits of ROW_FLAGS."""
        has_flag: Array = (self._flags & bits) != 0
        return has_flag

    def clip(self, offsets: Array) -> Array:
        """Returns `offsets` as ``[N, k]``, clamped to the edges of each row's episode."""
        clipped: Array = np.maximum(offsets, self._first_column, order="C")
        np.minimum(clipped, self._last_column, out=clipped)
        return clipped

    def kept(self, node: plan.Node) -> torch.Tensor:
        """Returns the value of `node` at the rows themselves. It is cached, so do not change it."""
        return self.memo.once(node, lambda: self.value(node, HERE))

    def close(self) -> None:
        """Empties the cache, which refers back to this object and would keep the store open."""
        self.memo.clear()

    def checked(self, name: str, result: object, spec: TensorSpec, count: int) -> torch.Tensor:
        """Converts what a user's function returned to a tensor ``[count, *spec.shape]``.

        The tensor is on the store's device. `name` is what an error calls the result.
        """
        device = self.engine.store.device
        values = as_values(name, result, spec, (count,), device)
        if isinstance(values, np.ndarray):
            writeable = values if values.flags.writeable else values.copy()
            values = tensors.as_tensor(writeable, spec.dtype)
        return values if tensors.is_host(device) else tensors.to_device(values, device)

    def objects(self, leaf: int, offsets: Array) -> Array:
        """Returns the stored bytes of a text or ragged leaf, as an array of objects ``[N, k]``."""
        positions = self._position_column + self.clip(offsets)
        (values,) = read_rows(self.engine, [leaf], self.env_ids, positions, edits=self._edits)
        return tensors.as_array(values)

    def choose_goals(self, relabelling: plan.Relabelling) -> None:
        """Chooses the rows' new goals, for a relabelling that the engine's plan did not have."""
        native_engine = self.engine.native_engine
        record = select(native_engine.store.record)
        goals_only = plan.Plan(record, outputs=[], window=self.window, relabelling=relabelling)
        native_engine.choose_goals(
            native_engine.prepare(goals_only), self.anchor_infos, self.row_infos
        )
        self._flags = self.row_infos[:, interface.ROW_FLAGS].copy()
        self._to_goal = self.row_infos[:, interface.TO_GOAL].copy()
        if relabelling.refuses_terminated:
            refuse_terminated(self.engine, self.row_infos)

    def end_episodes_at(self, terminated: plan.Node) -> None:
        """Updates `row_infos` for episodes that the node `terminated` ends before their last step.

        The row at which the node is true gets IS_LAST. The episode's later rows in that window
        lose IS_LAST and IS_LEARNED.
        """
        has_ended = self.has_flag(interface.IS_CLOSED | interface.ENDS_TERMINATED)
        was_last_step = (self.steps == 1) & has_ended
        is_step = self.has_flag(interface.IS_REAL) & (self.steps > 0)
        ends_early = tensors.as_array(self.kept(terminated))[:, 0] & is_step & ~was_last_step
        flags = np.where(ends_early, self._flags | interface.IS_LAST, self._flags)
        width = self.window.width
        if width > 1:
            rows = np.arange(len(ends_early), dtype=np.int64)
            episode_starts = rows - np.minimum(-self.first, rows % width)
            ends_before = ends_early.cumsum() - ends_early
            is_after_end = ends_before > ends_before[episode_starts]
            flags[is_after_end] &= ~(interface.IS_LEARNED | interface.IS_LAST)
        self.row_infos[:, interface.ROW_FLAGS] = flags

    def value(self, node: plan.Node, offsets: Array) -> torch.Tensor:
        """Returns a new tensor ``[N, k, *shape]`` with the values of `node` at some offsets.

        `offsets` is ``[N, k]``, or ``[1, k]`` if it is the same for all rows.
        """
        match node:
            case plan.Column():
                return self._column(node.leaf, offsets)
            case plan.Computed():
                return node.function(self, offsets)
            case plan.Scaled():
                return self._scaled(node, self.value(node.source, offsets))
            case plan.Frames():
                return self._frames(node, self.clip(offsets))
            case plan.Chunked():
                return self._chunked(node, self.clip(offsets))
            case plan.Sum():
                starts = [HERE] if offsets is HERE else self.clip(offsets).T[..., None]
                return tensors.concatenate([self._sum(node, start) for start in starts], 1)
            case plan.Discount():
                return self._discount(node)
            case plan.AfterSteps():
                return self._after_steps(node)
            case plan.AtGoal():
                return self.value(node.source, self._to_goal[:, None] + node.shift)
            case plan.Relabelled():
                goals = self.kept(node.goal)
                stored = self.value(node.stored, offsets)
                return tensors.assign(stored, self.is_relabelled, goals)

    def _column(self, leaf: int, offsets: Array) -> torch.Tensor:
        positions = self._position_column
        if offsets is not HERE:
            positions = positions + self.clip(offsets)
        wants_handles = self.reads_handles or is_ragged_or_text(
            self.engine.store.record.specs[leaf]
        )
        read = read_columns if wants_handles else read_rows
        return read(self.engine, [leaf], self.env_ids, positions, self._pinned, self._edits)[0]

    def _scaled(self, node: plan.Scaled, values: torch.Tensor) -> torch.Tensor:
        # A whole batch is scaled by the statistics of one moment.
        mean_and_std = self.memo.once(
            plan.Scaled, lambda: self.engine.statistics_to_scale_by(node.statistics)
        )
        if not self.engine.store.on_host:
            return scale_node(node, values, mean_and_std)
        all_means, all_stds = mean_and_std
        mean = all_means.numpy()[node.numbers].reshape(values.shape[2:])
        std = all_stds.numpy()[node.numbers].reshape(values.shape[2:])
        scaled = (_as_numbers(values) - mean) / std
        if node.clip is not None:
            scaled.clip(-node.clip, node.clip, out=scaled)
        return self._as_real_tensor(scaled, values.dtype)

    def _frames(self, node: plan.Frames, offsets: Array) -> torch.Tensor:
        parts = []
        if node.newest:
            parts.append(self.value(node.newest, offsets)[:, :, None])
        if node.offsets:
            nearby = offsets[:, :, None] + _as_int64(node.offsets)
            frames = self.value(node.source, nearby.reshape(len(offsets), -1))
            parts.insert(0, torch.unflatten(frames, 1, (-1, len(node.offsets))))
        return tensors.concatenate(parts, 2)

    def _chunked(self, node: plan.Chunked, offsets: Array) -> torch.Tensor:
        wanted = offsets[:, :, None] + _as_int64(node.offsets)
        last_step = self.last if node.takes_last else self.steps - 1
        if node.source is None:
            is_clamped = (wanted < self.first[:, None, None]) | (wanted > last_step[:, None, None])
            return tensors.to_device(is_clamped, self.engine.store.device)
        clamped = np.minimum(wanted.reshape(len(last_step), -1), last_step[:, None])
        return torch.unflatten(self.value(node.source, clamped), 1, (-1, len(node.offsets)))

    def _sum(self, node: plan.Sum, start: Array) -> torch.Tensor:
        """Returns the sums ``[N, 1, *shape]`` from the offsets `start`, ``[N, 1]``, on."""
        counts = self._steps_taken(node.steps, start).counts[:, None]
        total: Any = 0  # It becomes an array on the host, and a tensor on a device.
        for ahead in _offsets_in_chunks(counts):
            rewards = self.value(node.rewards, _add_offsets(start, ahead))
            # Unused rewards are replaced and not multiplied by 0, since a final row's may be NaN.
            rewards = tensors.assign(rewards, ahead >= counts, None)
            discounts = node.steps.gamma.value ** ahead[0]
            if tensors.is_host(rewards.device):
                values = _as_numbers(rewards)
                steps_last = values.transpose(0, *range(2, values.ndim), 1)
                total += steps_last.dot(discounts)
            else:
                factors = self._as_real_tensor(discounts, rewards.dtype)
                reward_axes = (1,) * (rewards.ndim - 2)
                total += (rewards * factors.view(-1, *reward_axes)).sum(1)
        return self._as_real_tensor(total[:, None], rewards.dtype)

    def _discount(self, node: plan.Discount) -> torch.Tensor:
        counts, terminated = self._steps_taken(node.steps, HERE)
        discounts = np.where(terminated | (counts == 0), 0, node.steps.gamma.value**counts)
        return self._as_real_tensor(discounts[:, None], node.dtype)

    def _after_steps(self, node: plan.AfterSteps) -> torch.Tensor:
        counts, terminated = self._steps_taken(node.steps, HERE)
        if node.source is node.steps.terminated:  # It is known by now, and a user's code is slow.
            own_flags = tensors.as_array(self.kept(node.source))[:, 0]
            flags = np.where(counts > 0, terminated, own_flags)
            return tensors.to_device(flags[:, None], self.engine.store.device)
        if node.shift:
            return self.value(node.source, counts[:, None] + (node.shift - 1))
        return self.value(node.source, np.maximum(counts - 1, 0)[:, None])

    def _steps_taken(self, steps: plan.Steps, start: Array) -> _StepsTaken:
        """Counts the steps from the offsets `start`, ``[N, 1]``, on."""
        if start is HERE:
            return self.memo.once(steps, lambda: self._count_steps(steps, HERE))
        return self._count_steps(steps, start)

    def _count_steps(self, steps: plan.Steps, start: Array) -> _StepsTaken:
        steps_left = self.last + 1 if steps.takes_last else self.steps
        if start is not HERE:
            steps_left = steps_left - start[:, 0]
        counts = np.minimum(steps_left, steps.limit)
        if steps.terminated is None:
            reaches_end = counts == steps_left
            return _StepsTaken(counts, self.has_flag(interface.ENDS_TERMINATED) & reaches_end)

        terminated = np.zeros(len(counts), bool)
        for ahead in _offsets_in_chunks(counts):
            offsets = _add_offsets(start, ahead)
            if offsets is HERE:
                all_flags = self.kept(steps.terminated)
            else:
                all_flags = self.value(steps.terminated, offsets)
            flags = tensors.as_array(all_flags) & (ahead < counts[:, None])
            first_flagged = ahead[0, 0] + flags.argmax(1)
            has_flag = flags.any(1)
            counts = np.where(has_flag, first_flagged + 1, counts)
            terminated = terminated | has_flag
        return _StepsTaken(counts, terminated)

    def _as_real_tensor(self, values: torch.Tensor | Array, dtype: torch.dtype) -> torch.Tensor:
        """Returns `values` on the store's device, as ``plan.real_dtype(dtype)``."""
        if isinstance(values, torch.Tensor):
            return values.to(plan.real_dtype(dtype))
        floats = values.astype(np.float64 if dtype is torch.float64 else np.float32)
        return tensors.to_device(floats, self.engine.store.device)


def _as_int64(values: Sequence[int]) -> Array:
    if isinstance(values, range):
        return np.arange(values.start, values.stop, values.step, dtype=np.int64)
    return np.array(values, np.int64)


def _as_numbers(values: torch.Tensor) -> Array:
    """Returns a host tensor as an array that NumPy can compute with, even if it is bfloat16."""
    array = tensors.as_array(values)
    return widen_bfloat16(array) if values.dtype is torch.bfloat16 else array


def _add_offsets(start: Array, ahead: Array) -> Array:
    """Returns ``start + ahead``. If both are HERE, so is the result."""
    if ahead is HERE:
        return start
    if start is HERE:
        return ahead
    total: Array = start + ahead
    return total


def _offsets_in_chunks(counts: Array) -> list[Array]:
    """Splits the offsets from 0 up to the largest of `counts` into chunks ``[1, k]``.

    The offset 0 is always there. Reading one chunk for all rows takes a bounded amount of memory.
    """
    longest = int(counts.item(counts.argmax()))  # This is quicker than `max`.
    if longest <= 1:
        return [HERE]
    width = max(_REWARDS_AT_ONCE // len(counts), 1)
    return [
        np.arange(first, min(first + width, longest), dtype=np.int64)[None]
        for first in range(0, longest, width)
    ]
