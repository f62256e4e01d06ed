"""A write that the engine did not make at once: checking it, and waiting for it."""

from collections.abc import Callable
from typing import Any, NamedTuple

from alfbuf.engine.interface import (
    BUSY,
    CONVERTED,
    LIMITED,
    LOCK_WAIT_SECONDS,
    MUST_FIT,
    NO_OVERWRITE,
    REFUSED,
    TIME_AXIS,
    Engine,
)
from alfbuf.errors import InvalidValueError, NoSpaceError, StateError
from alfbuf.store.inputs import as_distinct_env_ids
from alfbuf.store.store import Store
from alfbuf.store.tensors import refuse_capture


class Write(NamedTuple):
    """The arguments of `Engine.append`."""

    record: Any
    env_ids: Any
    mode: int
    final: Any = None
    priorities: Any = None
    extents: Any = None


def convert_steps(store: Store, write: Write) -> Write:
    """Checks the ids and the record, whole, and gives leaves ``[envs, time, ...]``."""
    refuse_capture()
    ids = as_distinct_env_ids(write.env_ids, store.envs)
    has_time_axis = write.mode & TIME_AXIS
    outer = (() if type(write.env_ids) is int else (len(ids),)) + ((-1,) if has_time_axis else ())
    leaves = store.record.convert(write.record, outer, store.device)
    steps = leaves[0].shape[len(outer) - 1] if has_time_axis else 1
    if write.mode & NO_OVERWRITE:
        require_room(store, steps)
    if write.mode & MUST_FIT:
        require_fit(store, steps)
    leaves = [leaf.reshape(len(ids), steps, *leaf.shape[len(outer) :]) for leaf in leaves]
    return write._replace(record=leaves, env_ids=ids, mode=write.mode | CONVERTED)


def require_room(store: Store, steps: int) -> None:
    if steps > store.schema.longest:
        raise InvalidValueError(
            f"{steps} steps at once would wait for ever: there is room for {store.schema.longest}"
        )


def too_few_bytes(store: Store, count: int) -> NoSpaceError:
    """For a reader of `count` rows, when a writer has found no room for them."""
    return NoSpaceError(
        f"{count} rows at once would wait for ever: a writer has found no room for them in "
        f"max_bytes={store.schema.max_bytes:,}. Pass a larger max_bytes, or take fewer at once"
    )


def require_fit(store: Store, rows: int) -> None:
    """Raises if that many rows for one env would overwrite their own first ones."""
    if rows > store.schema.longest:
        raise InvalidValueError(
            f"{rows:,} rows do not fit an env that holds {store.schema.longest:,}, so the first "
            f"would be lost: pass a max_length of at least {rows:,}"
        )


def attempts(
    engine: Engine, write: Write, convert: Callable[[Write], Write], is_refused: bool = False
) -> Callable[[bool], int]:
    """What `Engine.retry` calls to make `write`, which is converted if the engine refuses it.

    One that `is_refused` already is converted at once, and not offered again as it is.
    """
    if is_refused:
        write = convert(write)

    def prepare_and_append(is_stopped: bool) -> int:
        engine.prepare_write(write.env_ids, write.mode)
        return engine.append(*_unlimited_if(is_stopped, write))

    def attempt(is_stopped: bool) -> int:
        nonlocal write
        status = engine.append(*_unlimited_if(is_stopped, write))
        if status == REFUSED and not write.mode & CONVERTED:
            write = convert(write)
            status = engine.append(*_unlimited_if(is_stopped, write))
        if status == REFUSED:
            status = engine.store.lock.call(
                lambda: prepare_and_append(is_stopped), LOCK_WAIT_SECONDS, BUSY
            )
        if status != REFUSED:
            return status
        if engine.rate_limiter and write.mode & LIMITED:
            engine.rate_limiter.require_slack(rows=len(write.env_ids) * write.record[0].shape[1])
        raise StateError("the inputs changed while they were being written")

    return attempt


def _unlimited_if(is_stopped: bool, write: Write) -> Write:
    return write._replace(mode=write.mode & ~LIMITED) if is_stopped else write


def with_env_axis(env_ids: Any) -> Any:
    """A caller's `env_ids` for a write whose leaves have an env axis, which an int would deny."""
    return [env_ids] if type(env_ids) is int else env_ids


def check_waiting(blocking: bool, timeout: float | None) -> None:
    if timeout is not None and not blocking:
        raise InvalidValueError("a timeout needs blocking=True: without it, the call never waits")
