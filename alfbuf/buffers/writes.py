"""The slow way of a write: converting its inputs, wording its errors, and waiting for room.

A buffer first hands a write's arguments to `Engine.append` as they are. Only if that does not
return DONE does the write come here.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from alfbuf.engine.interface import (
    BUSY,
    CONVERTED,
    DONE,
    ENDED,
    LIMITED,
    LOCK_WAIT_SECONDS,
    MUST_FIT,
    NO_OVERWRITE,
    REFUSED,
    TIME_AXIS,
    Engine,
)
from alfbuf.errors import InvalidValueError, NoSpaceError, StateError
from alfbuf.nest.structure import Nest
from alfbuf.store.inputs import as_distinct_env_ids, as_timeout
from alfbuf.store.store import Store
from alfbuf.store.tensors import refuse_capture
from alfbuf.system.memory import Array
from alfbuf.typing import Integers

_ANY_LENGTH = -1


class Write(NamedTuple):
    """The arguments of `Engine.append`, which describes them.

    They are as the caller gave them, until they are converted and `mode` has the bit CONVERTED.
    """

    record: Nest
    env_ids: Any
    mode: int
    final: Nest = None
    priorities: Nest = None
    extents: Array | None = None


def convert_steps(store: Store, write: Write) -> Write:
    """Checks a write's env ids and all its fields, and converts them to what the engine reads.

    Returns:
        The write with an array of ids, and with a list of leaves ``[envs, time, ...]``.
    """
    refuse_capture()
    env_ids = as_distinct_env_ids(write.env_ids, store.envs)
    has_env_axis = type(write.env_ids) is not int
    has_time_axis = write.mode & TIME_AXIS
    leading_shape: tuple[int, ...] = ()
    if has_env_axis:
        leading_shape += (len(env_ids),)
    if has_time_axis:
        leading_shape += (_ANY_LENGTH,)
    leading_axes = len(leading_shape)

    leaves = store.record.convert(write.record, leading_shape, store.device)
    steps = leaves[0].shape[leading_axes - 1] if has_time_axis else 1
    if write.mode & NO_OVERWRITE:
        require_room(store, steps)
    if write.mode & MUST_FIT:
        require_fit(store, steps)
    leaves = [leaf.reshape(len(env_ids), steps, *leaf.shape[leading_axes:]) for leaf in leaves]
    return write._replace(record=leaves, env_ids=env_ids, mode=write.mode | CONVERTED)


def require_room(store: Store, steps: int) -> None:
    """Raises if a call would wait for more steps, or for room for more, than an env can hold."""
    if steps > store.schema.longest:
        raise InvalidValueError(
            f"{steps} steps at once would wait for ever: there is room for {store.schema.longest}"
        )


def too_few_bytes(store: Store, count: int) -> NoSpaceError:
    """Makes the error for a reader who waits for `count` rows that do not fit `max_bytes`."""
    return NoSpaceError(
        f"{count} rows at once would wait for ever: a writer has found no room for them in "
        f"max_bytes={store.schema.max_bytes:,}. Pass a larger max_bytes, or take fewer at once"
    )


def require_fit(store: Store, rows: int) -> None:
    """Raises if a write of that many rows to one env would overwrite its own first rows."""
    if rows > store.schema.longest:
        raise InvalidValueError(
            f"{rows:,} rows do not fit an env that holds {store.schema.longest:,}, so the first "
            f"would be lost: pass a max_length of at least {rows:,}"
        )


def make_attempt(
    engine: Engine, write: Write, convert: Callable[[Write], Write], is_refused: bool = False
) -> Callable[[bool], int]:
    """Returns the function that `Engine.retry` calls for each try at a write.

    Args:
        convert: checks and converts the write, or raises. It is called at most once, when the
            engine has refused the inputs as they are.
        is_refused: whether the engine has refused them already.
    """
    if is_refused:
        write = convert(write)

    def append(is_stopped: bool) -> int:
        if is_stopped:  # A stopped buffer's limiter holds nobody back.
            return engine.append(*write._replace(mode=write.mode & ~LIMITED))
        return engine.append(*write)

    def prepare_and_append(is_stopped: bool) -> int:
        engine.prepare_write(write.env_ids, write.mode)
        return append(is_stopped)

    def attempt(is_stopped: bool) -> int:
        nonlocal write
        status = append(is_stopped)
        if status == REFUSED and not write.mode & CONVERTED:
            write = convert(write)
            status = append(is_stopped)
        if status == REFUSED:
            # The inputs are good, so the buffer's state is in the way. Python mends that or raises.
            lock = engine.store.lock
            status = lock.call(lambda: prepare_and_append(is_stopped), LOCK_WAIT_SECONDS, BUSY)
        if status != REFUSED:
            return status
        if engine.rate_limiter and write.mode & LIMITED:
            engine.rate_limiter.require_enough_tolerance(
                rows=len(write.env_ids) * write.record[0].shape[1]
            )
        raise StateError("the inputs changed while they were being written")

    return attempt


def wait_until_done(
    engine: Engine, attempt: Callable[[bool], int], timeout: float | None, waits_for: int
) -> bool:
    """Repeats the attempt of a call with ``blocking=True``, and returns whether it succeeded.

    It waits while the attempt's status is `waits_for`. After `stop`, no attempt is made at all.
    """
    engine.store.runtime.refuse_if_read_only()
    engine.require_shared()

    def attempt_unless_stopped(is_stopped: bool) -> int:
        return ENDED if is_stopped else attempt(False)

    status, _ = engine.retry(attempt_unless_stopped, as_timeout(timeout), (waits_for,))
    return status == DONE


def with_env_axis(env_ids: Integers | None) -> Integers | None:
    """Puts a single id in a list. To the engine, a bare int means that leaves have no env axis."""
    return [env_ids] if type(env_ids) is int else env_ids


def check_waiting(blocking: bool, timeout: float | None) -> None:
    """Raises if a call has a timeout, but does not block."""
    if timeout is not None and not blocking:
        raise InvalidValueError("a timeout needs blocking=True: without it, the call never waits")
