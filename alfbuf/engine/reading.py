"""Working out the nodes of a plan with offsets in NumPy, for outputs that pass through users' code.

device/reading.py and instructions.h say the same.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch

from alfbuf.byte_specs import CompressedSpec, is_object
from alfbuf.caching import cached_property
from alfbuf.engine import interface as words
from alfbuf.engine import plan, randomness
from alfbuf.engine.device.moments import scale_node
from alfbuf.errors import InvalidValueError
from alfbuf.specs import TensorSpec
from alfbuf.store import tensors
from alfbuf.store.inputs import as_values, widen_bfloat16
from alfbuf.store.selection import select
from alfbuf.system.memory import Array

T = TypeVar("T")

HERE = np.zeros((1, 1), np.int64)
HERE.flags.writeable = False
_CHUNK = 2**18  # the most rewards to read at once
SAY_WHAT_TERMINATES = (
    "Pass terminated_fn(achieved, desired) if reaching a goal ends an episode, or "
    'terminated_fn="keep" if endings have nothing to do with goals'
)


class OverrunError(BaseException):
    """A writer changed a row while it was read. Users' ``except Exception`` lets this through."""


def read_rows(
    engine: words.Engine,
    leaves: list[int],
    env_ids: Array,
    positions: Array,
    pinned: bool = False,
    edits: Array | None = None,
) -> list[torch.Tensor]:
    """New tensors ``[*positions.shape, *shape]``. `env_ids` has the first axes of `positions`.

    Hold the lock, or give the `edits` of spans.
    """
    found = read_columns(engine, leaves, env_ids, positions, pinned, edits)
    byte_leaves = engine.store.schema.byte_leaves
    if places := byte_leaves and [at for at, leaf in enumerate(leaves) if leaf in byte_leaves]:
        wanted = [leaves[at] for at in places]
        handles = [tensors.as_array(found[at]) for at in places]
        arrays, values = engine.value_allocator(*wanted).make(positions.shape, pinned)
        if not engine.read_values(wanted, handles, arrays, env_ids, positions, edits):
            raise OverrunError
        for at, value in zip(places, values, strict=True):
            found[at] = value
    return found


def read_columns(
    engine: words.Engine,
    leaves: list[int],
    env_ids: Array,
    positions: Array,
    pinned: bool = False,
    edits: Array | None = None,
) -> list[torch.Tensor]:
    """As `read_rows`, but fields of no fixed size come as their handles."""
    store = engine.store
    if store.on_host:
        arrays, found = engine.allocator(*leaves).make(positions.shape, pinned)
        if not engine.gather(leaves, env_ids, positions, arrays, edits):
            raise OverrunError
        return found
    env_ids = env_ids.reshape(env_ids.shape + (1,) * (positions.ndim - env_ids.ndim))
    rows = np.asarray(env_ids * store.max_length + positions % store.max_length)
    index = tensors.to_device(rows.reshape(-1), store.device)
    found = []
    for leaf in leaves:
        spec = store.record.specs[leaf]
        values = store.columns[leaf].flatten(0, 1)
        found.append(values.index_select(0, index).view(spec.dtype).view(rows.shape + spec.shape))
    if not engine.gather([], env_ids.ravel(), positions, [], edits):
        raise OverrunError
    return found


def read_as_written(
    engine: words.Engine, leaf: int, env_ids: Array, positions: Array, spec: TensorSpec | None
) -> Array:
    """Under the lock: a leaf as a converted write takes it, for a buffer in which it has `spec`.

    An image stays encoded if it can, since encoding it again is slow, and may lose more.
    """
    is_image = isinstance(spec, CompressedSpec) and spec.is_image
    if not is_image or spec != engine.store.record.specs[leaf]:
        return tensors.as_array(read_rows(engine, [leaf], env_ids, positions)[0])
    pieces = np.empty(positions.shape, object)
    handles = tensors.as_array(read_columns(engine, [leaf], env_ids, positions)[0])
    engine.read_values([leaf], [handles], [pieces], env_ids, positions, None)
    return pieces


def refuse_terminated(engine: words.Engine, row_infos: Array) -> None:
    """Raises if an episode that terminated got a new goal."""
    if engine.driver.relabels_terminated(row_infos):
        both = words.IS_RELABELLED | words.ENDS_TERMINATED
        row_info = row_infos[row_infos[..., words.ROW_FLAGS] & both == both][0]
        raise InvalidValueError(
            f"Hindsight gave a new goal to the episode at position {row_info[words.POSITION]} of env "
            f"{row_info[words.ENV]}, which terminated, perhaps by reaching its old goal. "
            + SAY_WHAT_TERMINATES
        )


class Reading:
    """The N rows of one batch: its anchors, or all the rows of its windows, one after another.

    Attributes:
        spans: ``[N, ROW_INFO_WORDS]``.
        first: ``[N]``, the offset of the first stored row of each row's episode.
        last: that of its last.
        steps: the stored steps from each row on.
        reads_handles: whether compressed leaves come as handles, as text and ragged ones always do.
    """

    def __init__(
        self,
        engine: words.Engine,
        window: plan.Window,
        anchor_infos: Array,
        row_infos: Array,
        pinned: bool,
    ) -> None:
        self.engine = engine
        self.window = window
        self._pinned = pinned
        self.anchor_infos = anchor_infos.reshape(-1, words.ANCHOR_INFO_WORDS)
        self.row_infos = row_infos.reshape(-1, words.ROW_INFO_WORDS)
        columns = self.row_infos.T.copy()
        self.env_ids, self.positions, self.first, self.last, self.steps = columns[: words.ROW_FLAGS]
        self._marks, self._to_goal, self._edits = columns[words.ROW_FLAGS :]
        self._here, self._first, self._last = columns[words.POSITION : words.STEPS_LEFT, :, None]
        self._known: dict[Any, Any] = {}
        self.reads_handles = False

    @property
    def is_relabelled(self) -> Array:
        return self.marked(words.IS_RELABELLED)

    def checked(self, name: str, result: Any, spec: TensorSpec, count: int) -> torch.Tensor:
        """What a user's function gave, as a tensor ``[count, *spec.shape]`` beside the rows."""
        device = self.engine.store.device
        values = as_values(name, result, spec, (count,), device)
        if isinstance(values, np.ndarray):
            values = tensors.as_tensor(
                values if values.flags.writeable else values.copy(), spec.dtype
            )
        return values if tensors.is_host(device) else tensors.to_device(values, device)

    def numbers(self, values: Sequence[int]) -> Array:
        if isinstance(values, range):
            return np.arange(values.start, values.stop, values.step, dtype=np.int64)
        return np.array(values, np.int64)

    def _rows(self, leaf: int, positions: Array) -> torch.Tensor:
        is_handle = self.reads_handles or is_object(self.engine.store.record.specs[leaf])
        read = read_columns if is_handle else read_rows
        return read(self.engine, [leaf], self.env_ids, positions, self._pinned, self._edits)[0]

    @cached_property
    def rng(self) -> np.random.Generator:
        return randomness.numpy_generator(self.anchor_infos[0, words.SEED])

    def marked(self, bit: int) -> Array:
        return self._marks & bit != 0  # type: ignore[no-any-return]

    def choose_goals(self, rule: plan.Relabelling) -> None:
        """For a relabelling that is not in the plan."""
        driver = self.engine.driver
        goals_only = plan.Plan(select(driver.store.record), [], self.window, relabelling=rule)
        driver.choose_goals(driver.prepare(goals_only), self.anchor_infos, self.row_infos)
        self._marks, self._to_goal = self.row_infos.T[[words.ROW_FLAGS, words.TO_GOAL]]
        if rule.refuses_terminated:
            refuse_terminated(self.engine, self.row_infos)

    def end_episodes_at(self, terminated: plan.Node) -> None:
        """Where this flag is set before an episode's last step, ends it there in `row_infos`.

        That row is marked as the last, and the episode's later rows in its window as neither last
        nor to be learned from.
        """
        was_last_step = (self.steps == 1) & self.marked(words.IS_CLOSED | words.ENDS_TERMINATED)
        is_step = self.marked(words.IS_REAL) & (self.steps > 0)
        ends = tensors.as_array(self.kept(terminated))[:, 0] & is_step & ~was_last_step
        marks = self._marks | ends * words.IS_LAST
        if (width := self.window.burn_in + self.window.length) > 1:
            rows = self.numbers(range(len(ends)))
            episode_starts = rows - np.minimum(-self.first, rows % width)
            ends_before = (ends * 1).cumsum(0) - ends * 1
            is_over = ends_before > ends_before[episode_starts]
            marks = marks & ~(is_over * (words.IS_LEARNED | words.IS_LAST))
        self.row_infos[:, words.ROW_FLAGS] = marks

    def objects(self, leaf: int, offsets: Array) -> Array:
        """The bytes of a stored text or ragged leaf, as an array of objects ``[N, k]``."""
        positions = self._here + self.clip(offsets)
        found = read_rows(self.engine, [leaf], self.env_ids, positions, edits=self._edits)
        return tensors.as_array(found[0])

    def once(self, key: Any, make: Callable[[], T]) -> T:
        """What `make` gave the first time that this batch was asked for `key`."""
        if key not in self._known:
            self._known[key] = make()
        return self._known[key]  # type: ignore[no-any-return]

    def kept(self, node: plan.Node) -> torch.Tensor:
        """The value of `node` at the rows themselves, which is shared and must not be changed."""
        return self.once(node, lambda: self.value(node, HERE))

    def close(self) -> None:
        """Drops what `once` keeps. That refers back to this, and so would keep the store open."""
        self._known.clear()

    def clip(self, offsets: Array) -> Array:
        """`offsets` as ``[N, k]``, stopped at the edges of each row's episode."""
        clipped: Array = np.maximum(offsets, self._first, order="C")
        np.minimum(clipped, self._last, out=clipped)
        return clipped

    def value(self, node: plan.Node, offsets: Array) -> torch.Tensor:
        """A new tensor ``[N, k, *shape]``: `node` at the offsets ``[N, k]`` or ``[1, k]``."""
        match node:
            case plan.Column():
                rows = self._here if offsets is HERE else self._here + self.clip(offsets)
                return self._rows(node.leaf, rows)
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
                count, terminated = self._follow(node.steps, HERE)
                powers = node.steps.gamma.value**count
                discount = np.where(terminated | (count == 0), 0, powers)[:, None]
                return self._as_real(discount, node.dtype)
            case plan.AfterSteps():
                return self._after_steps(node)
            case plan.AtGoal():
                return self.value(node.source, self._to_goal[:, None] + node.shift)
            case plan.Relabelled():
                goals = self.kept(node.goal)
                stored = self.value(node.stored, offsets)
                return tensors.assign(stored, self.marked(words.IS_RELABELLED), goals)

    def _scaled(self, node: plan.Scaled, values: torch.Tensor) -> torch.Tensor:
        statistics = self.once(plan.Scaled, lambda: self.engine.scale_by(node.statistics))
        if not self.engine.store.on_host:
            return scale_node(node, values, statistics)
        mean, std = (each.numpy()[node.numbers].reshape(values.shape[2:]) for each in statistics)
        numbers = tensors.as_array(values)
        scaled = widen_bfloat16(numbers) if values.dtype is torch.bfloat16 else numbers
        scaled = (scaled - mean) / std
        if node.clip is not None:
            scaled.clip(-node.clip, node.clip, out=scaled)
        return self._as_real(scaled, values.dtype)

    def _after_steps(self, node: plan.AfterSteps) -> torch.Tensor:
        count, terminated = self._follow(node.steps, HERE)
        if node.source is node.steps.terminated:  # known by now, and a user's code is slow
            own = tensors.as_array(self.kept(node.source))[:, 0]
            flags = np.where(count > 0, terminated, own)
            return tensors.to_device(flags[:, None], self.engine.store.device)
        if node.shift:
            return self.value(node.source, count[:, None] + (node.shift - 1))
        return self.value(node.source, (count - (count > 0) * 1)[:, None])

    def _frames(self, node: plan.Frames, offsets: Array) -> torch.Tensor:
        parts = [self.value(node.newest, offsets)[:, :, None]] if node.newest else []
        if node.offsets:
            nearby = (offsets[:, :, None] + self.numbers(node.offsets)).reshape(len(offsets), -1)
            frames = self.value(node.source, nearby)
            parts.insert(0, torch.unflatten(frames, 1, (-1, len(node.offsets))))
        return tensors.concatenate(parts, 2)

    def _chunked(self, node: plan.Chunked, offsets: Array) -> torch.Tensor:
        wanted = offsets[:, :, None] + self.numbers(node.offsets)
        first = self.first
        last = self.last if node.takes_last else self.steps - 1
        if node.source is None:
            is_clamped = (wanted < first[:, None, None]) | (wanted > last[:, None, None])
            return tensors.to_device(is_clamped, self.engine.store.device)
        values = self.value(node.source, np.minimum(wanted.reshape(len(last), -1), last[:, None]))
        return torch.unflatten(values, 1, (-1, len(node.offsets)))

    def _follow(self, steps: plan.Steps, start: Array) -> tuple[Array, Array]:
        """How many steps there are from the offsets ``[N, 1]`` on, and if the last terminated."""
        if start is HERE and steps in self._known:
            return self._known[steps]  # type: ignore[no-any-return]
        left = self.last + 1 if steps.takes_last else self.steps
        left = left if start is HERE else left - start[:, 0]
        count = np.minimum(left, steps.limit)
        if steps.terminated is None:
            terminated = self.marked(words.ENDS_TERMINATED) & (count == left)
        else:
            terminated = count < 0
            for ahead in self._chunks(count):
                at = self._from(start, ahead)
                read = (
                    self.kept(steps.terminated) if at is HERE else self.value(steps.terminated, at)
                )
                flags = tensors.as_array(read) & (ahead < count[:, None])
                first = ahead[0, 0] + (flags * 1).argmax(1)
                has_flag = flags.any(1)
                count = np.where(has_flag, first + 1, count)
                terminated = terminated | has_flag
        if start is HERE:
            self._known[steps] = count, terminated
        return count, terminated

    def _sum(self, node: plan.Sum, start: Array) -> torch.Tensor:
        """Unused rewards are replaced and not scaled, since a final row's may be NaN."""
        count = self._follow(node.steps, start)[0][:, None]
        total: Any = 0
        for chunk in self._chunks(count):
            rewards = self.value(node.rewards, self._from(start, chunk))
            rewards = tensors.assign(rewards, chunk >= count, None)
            weights = node.steps.gamma.value ** chunk[0]
            if tensors.is_host(rewards.device):
                values = tensors.as_array(rewards)
                values = widen_bfloat16(values) if rewards.dtype is torch.bfloat16 else values
                total += values.transpose(0, *range(2, values.ndim), 1).dot(weights)
            else:
                scale = self._as_real(weights, rewards.dtype)
                total += (rewards * scale.view(-1, *[1] * (rewards.ndim - 2))).sum(1)
        return self._as_real(total[:, None], rewards.dtype)

    @staticmethod
    def _from(start: Array, ahead: Array) -> Array:
        return start if ahead is HERE else ahead if start is HERE else start + ahead

    def _chunks(self, counts: Array) -> list[Array]:
        """The numbers below the largest of `counts`, and at least 0, as runs ``[1, k]``."""
        longest = max(int(counts.item(counts.argmax())), 1)
        width = max(_CHUNK // len(counts), 1)
        runs = (range(at, min(at + width, longest)) for at in range(0, longest, width))
        return [HERE] if longest == 1 else [self.numbers(run)[None] for run in runs]

    def _as_real(self, values: Any, dtype: torch.dtype) -> torch.Tensor:
        """A tensor on the store's device: float64 if `dtype` is, and else float32."""
        is_wide = dtype is torch.float64
        if isinstance(values, torch.Tensor):
            return values.to(torch.float64 if is_wide else torch.float32)
        values = values.astype(np.float64 if is_wide else np.float32)
        return tensors.to_device(values, self.engine.store.device)
