"""`alfbuf.load`, which makes a buffer from a saved file or a folder.

It takes one of four routes:

- With ``read_only=True``, the rows are mapped where they lie (`_open_read_only`).
- If the arguments ask for other fields, envs or room, the saved buffer is loaded as it is, and its
  episodes are copied to a new one (`_copy_reshaped`).
- Otherwise a folder is opened where it is (`_load_folder`),
- and a file is streamed into a new buffer (`_read_file`).

Throughout, `overrides` has the keyword arguments that the user gave for the buffer's constructor.
"""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal

from alfbuf.buffers.ring_buffer import RingBuffer
from alfbuf.byte_specs import block_of
from alfbuf.errors import InvalidValueError
from alfbuf.files.adapting import adapting_fetch, length_that_fits, rows_per_env
from alfbuf.files.construction import construct, constructor_call
from alfbuf.formats import folder
from alfbuf.formats.description import bare_schema, reading
from alfbuf.formats.disk import user_path
from alfbuf.formats.file_reader import FileReader
from alfbuf.formats.read_only import ReadOnlyPath
from alfbuf.formats.repair import repair_folder
from alfbuf.replay.copying import copy_episodes
from alfbuf.replay.part import describe, rebuild
from alfbuf.replay.replay_buffer import ReplayBuffer
from alfbuf.replay.settings import setting_values_in
from alfbuf.store.inputs import as_count, as_device
from alfbuf.store.read_only import ReadOnlyStore
from alfbuf.store.record import Record
from alfbuf.store.schema import Schema
from alfbuf.typing import PathLike

_MAX_SEED = 2**64 - 1

# The state that a reshaped copy takes over as it is, since it does not depend on the rows.
_COPIED_STATE = {"generator", "settings", "metadata"}


def load(
    file: PathLike,
    *,
    read_only: bool = False,
    repair: bool | Literal["keep_values"] = False,
    **arguments: Any,
) -> Any:
    """Loads the buffer that `save` wrote to a file, or opens the one that lives in a folder.

    Loading runs no code from the file. Each env's next row starts a new episode, unless you call
    `continue_episodes` first.

    Args:
        file: the path of the file or the folder. It may begin with ``~``.
        read_only: whether to read the rows where they lie, and write nothing. Such a buffer has its
            own parts, priorities and generator, and no limiter. It refuses every write. Its reads
            raise a `StateError` once somebody else has changed stored rows.
        repair: is only for a folder that nobody has open. True checks every row, and drops each
            episode that has a damaged one. In a buffer without episodes, each env keeps its longest
            run of intact rows. ``"keep_values"`` accepts the flushed rows as they are, whatever
            their checksums say.
        **arguments: are passed to the buffer's constructor in place of the saved ones.

            - A smaller `max_length` or `capacity` keeps the newest steps, and None gives a buffer
              that grows.
            - A `selector` or `transforms` that held your own code must be passed again.
            - The saved `data_spec` with your own namedtuple classes gives batches in those classes.
            - `seed` replaces a file's generator. For a folder, it works as in the constructor.
            - `path` names a new folder to load the file into.
            - Another `num_environments`, or a `data_spec` that adds, drops or retypes fields, gives
              a new buffer with a copy of the saved one's episodes. `fill` is then the value of the
              added fields, or a dict of such values by path.

    Returns:
        A buffer of the class that was saved.

    Raises:
        FormatError: if the file or folder is damaged, is not alfbuf's or is too new, or if it does
            not fit `data_spec`.
        InvalidValueError: if an argument cannot be used, or if rows would be lost although no
            smaller size was asked for.
        StateError: if the folder is to be repaired while it is in use.
        FileNotFoundError: if there is nothing at that path.
    """
    # These are read first, because a part takes on the stored values once it belongs to the buffer.
    given_settings = setting_values_in(arguments.get("selector"), arguments.get("transforms"))
    if not isinstance(read_only, bool):
        raise InvalidValueError(f"read_only must be True or False, got {read_only!r:.80}")
    if read_only and repair:
        raise InvalidValueError("repair= changes the folder, so it cannot go with read_only=True")
    source = user_path(file)
    if read_only:
        buffer = _open_read_only(source, arguments)
    else:
        buffer = _load_writable(source, arguments, repair)
    if isinstance(buffer, ReplayBuffer):
        buffer.internals.settings.override(given_settings)
    return buffer


def description_of(source: Path) -> dict[str, Any]:
    """Returns the description of the buffer in a file or a folder, without reading its rows."""
    if source.is_dir():
        return folder.read_description(source)
    with source.open("rb") as stream:
        return FileReader(stream).description


def load_rows(source: Path) -> ReplayBuffer:
    """Opens a saved buffer's episodes read-only, without its selector and its transforms.

    Raises:
        InvalidValueError: if the buffer was made without episodes.
    """
    if not description_of(source).get("episodes"):
        raise InvalidValueError(f"{source} has no episodes: its buffer was made without episodes=")
    buffer: ReplayBuffer = load(source, read_only=True, selector=None, transforms=())
    return buffer


def _load_writable(
    source: Path, overrides: dict[str, Any], repair: bool | str = False
) -> RingBuffer:
    if overrides.get("path") == "":
        raise InvalidValueError("path is empty: name a folder, or pass None")
    if repair not in (False, True, "keep_values"):
        raise InvalidValueError(f'repair must be True, False or "keep_values", got {repair!r:.80}')
    if source.is_dir():
        return _load_folder(source, overrides, repair)
    if repair and source.exists():
        raise InvalidValueError(
            f"{source} is a file, whose one checksum cannot tell which rows are whole: "
            "only a folder takes repair="
        )
    with source.open("rb") as stream:
        reader = FileReader(stream)
        if _needs_copy(source, reader.description, overrides):
            make = functools.partial(_copy_reshaped, source, reader.description)
        else:
            make = functools.partial(_read_file, source, reader)
        return _make_all_or_nothing(make, overrides)


def _load_folder(source: Path, overrides: dict[str, Any], repair: bool | str) -> RingBuffer:
    description = folder.read_description(source)
    needs_copy = _needs_copy(source, description, overrides)
    if "path" in overrides and not needs_copy:
        raise InvalidValueError(f"{source} is a folder, which is opened where it is")
    if repair:
        constructor_call(source, description, overrides)  # Refuse bad arguments before any change.
        schema = _schema_with_episodes(source, description)
        repair_folder(source, schema, keep_values=repair == "keep_values")
    if needs_copy:
        return _make_all_or_nothing(
            functools.partial(_copy_reshaped, source, description), overrides
        )
    return construct(source, description, overrides | {"path": source})


def _read_file(source: Path, reader: FileReader, overrides: dict[str, Any]) -> RingBuffer:
    """Makes a new buffer, and streams the file's rows and state into it."""
    buffer = construct(source, reader.description, overrides)
    reader.read_into(buffer.internals.store, buffer.internals.check_state)
    limiter = overrides.get("limiter")
    rate_limiter = buffer.internals.engine.rate_limiter
    if limiter and rate_limiter and describe(limiter) != reader.description.get("limiter"):
        rate_limiter.rebalance(int(buffer.internals.store.next.sum()))
    _apply_seed(buffer, overrides)
    return buffer


def _open_read_only(source: Path, overrides: dict[str, Any]) -> RingBuffer:
    description = description_of(source)
    _check_read_only_arguments(source, description, overrides)
    overrides = overrides | {"path": ReadOnlyPath(source)}
    if description.get("class") == "ReplayBuffer":
        overrides["limiter"] = None
    buffer = construct(source, description, overrides)
    assert isinstance(buffer.internals.store, ReadOnlyStore)
    buffer.internals.check_state(buffer.internals.store.own_state)
    _apply_seed(buffer, overrides)
    return buffer


def _check_read_only_arguments(
    source: Path, description: Mapping[str, Any], overrides: Mapping[str, Any]
) -> None:
    """Raises an `InvalidValueError` for anything that a read-only buffer cannot give."""
    if description.get("class") == "Queue":
        raise InvalidValueError(
            f"{source} holds a Queue, whose reads remove items, so it cannot be read_only"
        )
    if overrides.get("limiter") is not None:
        raise InvalidValueError("a read_only buffer gets no rows, so it takes no limiter")
    if as_device("device", overrides.get("device", "cpu")).type != "cpu":
        raise InvalidValueError(
            "read_only=True leaves the rows where they lie: pass output_device= in place of device="
        )
    need_a_copy = [name for name in ("path", "fill") if overrides.get(name) is not None]
    for name in ("data_spec", "num_environments", "max_bytes"):
        if name in overrides and _needs_copy(source, description, {name: overrides[name]}):
            need_a_copy.append(name)
    for name in ("max_length", "capacity"):
        if name in overrides and overrides[name] != description.get("max_length"):
            need_a_copy.append(name)
    if need_a_copy:
        raise InvalidValueError(
            f"this {need_a_copy[0]}= needs a copy of the rows, and read_only=True leaves them "
            "where they lie: leave one of the two out"
        )


def _make_all_or_nothing(
    make: Callable[[dict[str, Any]], RingBuffer], overrides: dict[str, Any]
) -> RingBuffer:
    """Returns ``make(overrides)``. If `path` names a folder, that gets the whole buffer or none."""
    if overrides.get("path") is None:
        return make(overrides)
    with folder.filling(Path(overrides["path"])) as staging:
        buffer = make(overrides | {"path": staging})
        buffer.flush()
    return buffer


def _schema_with_episodes(source: Path, description: Mapping[str, Any]) -> Schema:
    """Returns the schema of the described buffer's data and episodes, without its other parts."""
    with reading(source):
        bare = bare_schema(description)
        episodes = rebuild(description.get("episodes"))
        if episodes is None:
            return bare
        return Schema(
            bare.record,
            bare.envs,
            description["max_length"],
            episodes.entries(),
            episodes.endings(bare.record),
            max_bytes=description.get("max_bytes"),
        )


def _needs_copy(source: Path, description: Mapping[str, Any], overrides: Mapping[str, Any]) -> bool:
    """Returns whether the overrides ask for other envs, fields or room than were saved."""
    with reading(source):
        schema = bare_schema(description)
    record = Record(overrides["data_spec"]) if "data_spec" in overrides else schema.record
    _, saved_max_bytes = schema.given_sizes
    return bool(
        overrides.get("num_environments", schema.envs) != schema.envs
        or (schema.byte_leaves and overrides.get("max_bytes") not in (None, saved_max_bytes))
        or record.shapes("") != schema.record.shapes("")
        or _codecs_of(record) != _codecs_of(schema.record)
    )


def _codecs_of(record: Record) -> list[tuple[str | None, int]]:
    """Returns each leaf's codec, and the length of its blocks if it is a video."""
    return [(getattr(spec, "codec", None), block_of(spec)) for spec in record.specs]


def _copy_reshaped(
    source: Path, description: Mapping[str, Any], overrides: dict[str, Any]
) -> RingBuffer:
    """Loads the saved buffer as it is, and copies its episodes to a new one with the overrides."""
    old = _load_for_copying(source, description, overrides)
    record = Record(overrides.get("data_spec", old.data_spec))
    fetch = adapting_fetch(source, old, record, overrides.get("fill"))
    is_length_given = "max_length" in overrides or "capacity" in overrides
    with old.frozen():
        if "num_environments" in overrides and not is_length_given:
            envs = as_count("num_environments", overrides["num_environments"])
            overrides = overrides | {"max_length": length_that_fits(old, envs)}
        new = construct(source, description, overrides)
        asks_fewer_bytes = _has_less_room(overrides.get("max_bytes"), old)
        asks_fewer_rows = is_length_given and _has_fewer_slots(new, old)
        copy_episodes(old, new, fetch, must_fit=not (asks_fewer_bytes or asks_fewer_rows))
        offered_rows = rows_per_env(old, new.num_environments)
        expected_rows = offered_rows.clip(max=new.internals.store.schema.longest).sum()
    if len(new) < expected_rows and not asks_fewer_bytes:
        raise InvalidValueError(
            f"only {len(new):,} of {expected_rows:,} rows fit their envs' bytes: pass a max_bytes "
            f"above {new.max_bytes:,}"
        )
    old_state = old.internals.store.state
    with new.internals.store.lock:
        for name in old_state.keys() & _COPIED_STATE:
            new.internals.store.state[name][...] = old_state[name]
        new.internals.store.restart_episodes()
    _apply_seed(new, overrides)
    return new


def _load_for_copying(
    source: Path, description: Mapping[str, Any], overrides: Mapping[str, Any]
) -> RingBuffer:
    """Loads the saved buffer with no transforms, and with any selector that the user gave.

    The saved selector and transforms may need code that a file does not hold.
    """
    parts: dict[str, Any] = {}
    if description["class"] == "ReplayBuffer":
        parts["transforms"] = ()
        if "selector" in overrides:
            parts["selector"] = overrides["selector"]
    return _load_writable(source, parts)


def _has_less_room(max_bytes: int | None, old: RingBuffer) -> bool:
    """Returns whether `max_bytes` is less than that of `old`, or than it uses if its room grows."""
    _, old_max_bytes = old.internals.store.schema.given_sizes
    old_room = old.max_bytes if old_max_bytes else old.bytes_in_use
    return bool(max_bytes and max_bytes < old_room)


def _has_fewer_slots(new: RingBuffer, old: RingBuffer) -> bool:
    """Returns whether `new` can hold fewer rows than `old`, in each env or in all together."""
    if new.max_length is None:
        return False
    old_length = old.max_length or int(old.internals.store.sizes().max())
    has_fewer_in_all = new.num_environments * new.max_length < old.num_environments * old_length
    return has_fewer_in_all or new.max_length < old_length


def _apply_seed(buffer: RingBuffer, overrides: Mapping[str, Any]) -> None:
    """Replaces the generator that was loaded, if the user gave a seed."""
    if overrides.get("seed") is not None:
        with buffer.internals.store.lock:
            buffer.internals.store.seed(as_count("seed", overrides["seed"], 0, _MAX_SEED))
