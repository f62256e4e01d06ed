"""Making a buffer from a saved file or a folder."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal

from alfbuf.buffers.data_buffer import DataBuffer
from alfbuf.buffers.queue import Queue
from alfbuf.buffers.ring_buffer import DEFAULT_LENGTH, SAVED_SEED, PathLike, RingBuffer
from alfbuf.byte_specs import block_of
from alfbuf.errors import FormatError, InvalidValueError
from alfbuf.files.adapting import adapted, length_that_fits, rows_for
from alfbuf.formats import folder
from alfbuf.formats.description import bare_schema, reading
from alfbuf.formats.disk import user_path
from alfbuf.formats.file import Archive
from alfbuf.formats.read_only import ReadOnlyPath
from alfbuf.replay.copying import copy_episodes
from alfbuf.replay.part import code_in, describe, rebuild
from alfbuf.replay.replay_buffer import ReplayBuffer
from alfbuf.replay.settings import values_of
from alfbuf.store.inputs import as_count, as_device
from alfbuf.store.read_only import ReadOnlyStore
from alfbuf.store.record import Record
from alfbuf.store.schema import Schema

_OPTIONS = ("data_spec", "fill", "max_bytes", "seed", "output_device", "path", "persistent")
_PARTS = ("selector", "transforms", "limiter")
_PLACES = ("device", "allow_multiprocess")

# Each class that a file may name, with the arguments that `load` takes for it, the size first.
_CLASSES: dict[str, tuple[type[RingBuffer], Sequence[str]]] = {
    "RingBuffer": (RingBuffer, ("max_length", "num_environments", "name", *_PLACES, *_OPTIONS)),
    "DataBuffer": (DataBuffer, ("capacity", "name", *_PLACES, *_OPTIONS)),
    "Queue": (Queue, ("capacity", *_OPTIONS)),
    "ReplayBuffer": (
        ReplayBuffer,
        ("max_length", "num_environments", "name", "sync", *_PARTS, *_PLACES, *_OPTIONS),
    ),
}


def load(
    file: PathLike,
    *,
    read_only: bool = False,
    repair: bool | Literal["keep_values"] = False,
    **arguments: Any,
) -> Any:
    """The buffer that `save` wrote to `file`, or that lives in the folder `file`.

    Loading runs no code from the file. Each env's next row starts a new episode, unless
    `continue_episodes` is called.

    Args:
        read_only: read the rows where they lie, and write nothing. The parts, the priorities and
            the generator are the buffer's own, and it has no limiter. It refuses every write, and
            raises a `StateError` once somebody else has changed stored rows.
        repair: for a folder. True checks every row, and drops the episodes of those that are
            damaged. Without episodes, each env keeps its longest run of whole rows.
            ``"keep_values"`` takes flushed rows as they are, whatever their checksums say.
        **arguments: for the buffer's constructor, in place of the saved ones. A smaller
            `max_length` or `capacity` keeps the newest steps, and None gives a buffer that grows.
            `transforms` that hold your own code must be given again.
            `data_spec` brings back your own namedtuple classes. `seed`
            replaces a file's generator, and is for a folder what it is in the constructor.
            `path` names a new folder to load the file into.
            Another `num_environments`, or a `data_spec` that adds, drops or retypes fields, gives a
            new buffer that has copied the saved one's episodes. `fill` is the value of added
            fields, or a dict of those by path.

    Raises:
        FormatError: if the file is damaged, foreign or too new, or has another spec.
        InvalidValueError: if rows would be lost, and no smaller size was asked for.
    """
    # Read first, since a part takes up the stored values as soon as it serves the buffer.
    given = values_of(arguments.get("selector"), arguments.get("transforms"))
    if not isinstance(read_only, bool):
        raise InvalidValueError(f"read_only must be True or False, got {read_only!r:.80}")
    if read_only and repair:
        raise InvalidValueError("repair= changes the folder, so it cannot go with read_only=True")
    source = user_path(file)
    buffer = _in_place(source, arguments) if read_only else _load(source, repair, arguments)
    if isinstance(buffer, ReplayBuffer):
        buffer.internals.settings.overrule(given)
    return buffer


def _load(source: Path, repair: bool | str, arguments: dict[str, Any]) -> RingBuffer:
    if arguments.get("path") == "":
        raise InvalidValueError("path is empty: name a folder, or pass None")
    if repair not in (False, True, "keep_values"):
        raise InvalidValueError(f'repair must be True, False or "keep_values", got {repair!r:.80}')
    if source.is_dir():
        description = folder.read_description(source)
        needs_copy = _needs_copy(source, description, arguments)
        if "path" in arguments and not needs_copy:
            raise InvalidValueError(f"{source} is a folder, which is opened where it is")
        if repair:
            _constructor_call(source, description, arguments)  # which refuses bad arguments first
            schema = _schema_of_rows(source, description)
            folder.repair_rows(source, schema, keep_values=repair == "keep_values")
        if needs_copy:
            return _at_home(arguments, functools.partial(_copied, source, description))
        return _build(source, description, arguments | {"path": source})
    if repair and source.exists():
        raise InvalidValueError(
            f"{source} is a file, whose one checksum cannot tell which rows are whole: "
            "only a folder takes repair="
        )
    with source.open("rb") as stream:
        archive = Archive(stream)
        if _needs_copy(source, archive.description, arguments):
            return _at_home(arguments, functools.partial(_copied, source, archive.description))
        return _at_home(arguments, functools.partial(_read, source, archive))


def description_of(source: Path) -> dict[str, Any]:
    """What a saved buffer's folder or file says of it."""
    if source.is_dir():
        return folder.read_description(source)
    with source.open("rb") as stream:
        return Archive(stream).description


def load_rows(source: Path) -> ReplayBuffer:
    """A saved buffer's episodes, read in place, with none of the parts that draw or change them."""
    if not description_of(source).get("episodes"):
        raise InvalidValueError(f"{source} has no episodes: its buffer was made without episodes=")
    buffer: ReplayBuffer = load(source, read_only=True, selector=None, transforms=())
    return buffer


def _in_place(source: Path, arguments: dict[str, Any]) -> RingBuffer:
    description = description_of(source)
    _refuse_for_reading(source, description, arguments)
    no_limiter = {"limiter": None} if description.get("class") == "ReplayBuffer" else {}
    buffer = _build(source, description, arguments | no_limiter | {"path": ReadOnlyPath(source)})
    assert isinstance(buffer.internals.store, ReadOnlyStore)
    buffer.internals.check_state(buffer.internals.store.own_state)
    return _seeded(buffer, arguments)


def _refuse_for_reading(
    source: Path, description: dict[str, Any], arguments: dict[str, Any]
) -> None:
    """Raises for what `read_only` cannot give."""
    if description.get("class") == "Queue":
        raise InvalidValueError(
            f"{source} holds a Queue, whose reads remove items, so it cannot be read_only"
        )
    if arguments.get("limiter") is not None:
        raise InvalidValueError("a read_only buffer gets no rows, so it takes no limiter")
    if as_device("device", arguments.get("device", "cpu")).type != "cpu":
        raise InvalidValueError(
            "read_only=True leaves the rows where they lie: pass output_device= in place of device="
        )
    copying = [name for name in ("path", "fill") if arguments.get(name) is not None]
    for name in ("data_spec", "num_environments", "max_bytes"):
        if name in arguments and _needs_copy(source, description, {name: arguments[name]}):
            copying.append(name)
    length = description.get("max_length")
    copying += [
        name for name in ("max_length", "capacity") if arguments.get(name, length) != length
    ]
    if copying:
        raise InvalidValueError(
            f"this {copying[0]}= needs a copy of the rows, and read_only=True leaves them where "
            "they lie: leave one of the two out"
        )


def _at_home(arguments: dict[str, Any], make: Callable[[dict[str, Any]], RingBuffer]) -> RingBuffer:
    if arguments.get("path") is None:
        return make(arguments)
    with folder.filling(Path(arguments["path"])) as draft:
        buffer = make(arguments | {"path": draft})
        buffer.flush()
    return buffer


def _schema_of_rows(source: Path, description: dict[str, Any]) -> Schema:
    """The arrays of the described buffer's data and episodes, without those of other parts."""
    with reading(source):
        bare = bare_schema(description)
        episodes = rebuild(description.get("episodes"))
        if episodes is None:
            return bare
        return Schema(
            bare.record,
            bare.envs,
            bare.given_sizes[0],
            episodes.entries(),
            episodes.endings(bare.record),
            max_bytes=description.get("max_bytes"),
        )


def _needs_copy(source: Path, description: dict[str, Any], arguments: dict[str, Any]) -> bool:
    with reading(source):
        schema = bare_schema(description)
    record = Record(arguments["data_spec"]) if "data_spec" in arguments else schema.record
    envs = arguments.get("num_environments", schema.envs)
    max_bytes = arguments.get("max_bytes")
    has_other_room = schema.byte_leaves and max_bytes not in (None, schema.given_sizes[1])
    return bool(envs != schema.envs or has_other_room or _kinds(record) != _kinds(schema.record))


def _kinds(record: Record) -> list[Any]:
    codecs = [(getattr(spec, "codec", None), block_of(spec)) for spec in record.specs]
    return [record.shapes(""), codecs]


def _copied(source: Path, description: dict[str, Any], arguments: dict[str, Any]) -> RingBuffer:
    """A buffer of another shape, filled from the saved one."""
    parts = {"transforms": (), **{k: arguments[k] for k in ("selector",) if k in arguments}}
    old = _load(source, False, parts if description["class"] == "ReplayBuffer" else {})
    record = Record(arguments.get("data_spec", old.data_spec))
    fetch = adapted(source, old, record, arguments.get("fill"))
    has_length = "max_length" in arguments or "capacity" in arguments
    with old.frozen():
        if "num_environments" in arguments and not has_length:
            envs = as_count("num_environments", arguments["num_environments"])
            arguments = arguments | {"max_length": length_that_fits(old, envs)}
        buffer = _build(source, description, arguments)
        old_room = old.max_bytes if old.internals.store.schema.given_sizes[1] else old.bytes_in_use
        asks_fewer_bytes = (arguments.get("max_bytes") or old_room) < old_room
        asks_fewer_rows = has_length and _is_shorter(buffer, old)
        copy_episodes(old, buffer, fetch, must_fit=not (asks_fewer_bytes or asks_fewer_rows))
        rows = (
            rows_for(old, buffer.num_environments)
            .clip(max=buffer.internals.store.schema.longest)
            .sum()
        )
    if len(buffer) < rows and not asks_fewer_bytes:
        raise InvalidValueError(
            f"only {len(buffer):,} of {rows:,} rows fit their envs' bytes: pass a max_bytes above "
            f"{buffer.max_bytes:,}"
        )
    with buffer.internals.store.lock:
        for name in old.internals.store.state.keys() & {"generator", "settings", "metadata"}:
            buffer.internals.store.state[name][...] = old.internals.store.state[name]
        buffer.internals.store.restart_episodes()
    return _seeded(buffer, arguments)


def _is_shorter(new: RingBuffer, old: RingBuffer) -> bool:
    """Whether `new` has room for fewer rows, in each env or in all together."""
    if new.max_length is None:
        return False
    old_length = old.max_length or int(old.internals.store.sizes().max())
    in_all = new.num_environments * new.max_length < old.num_environments * old_length
    return in_all or new.max_length < old_length


def _read(source: Path, archive: Archive, arguments: dict[str, Any]) -> RingBuffer:
    buffer = _build(source, archive.description, arguments)
    archive.read_into(buffer.internals.store, buffer.internals.check_state)
    limiter = arguments.get("limiter")
    rate_limiter = buffer.internals.engine.rate_limiter
    if limiter and rate_limiter and describe(limiter) != archive.description.get("limiter"):
        rate_limiter.rebalance(int(buffer.internals.store.next.sum()))
    return _seeded(buffer, arguments)


def _seeded(buffer: RingBuffer, arguments: dict[str, Any]) -> RingBuffer:
    if arguments.get("seed") is not None:
        with buffer.internals.store.lock:
            buffer.internals.store.seed(as_count("seed", arguments["seed"], 0, 2**64 - 1))
    return buffer


def _build(source: Path, description: dict[str, Any], arguments: dict[str, Any]) -> RingBuffer:
    construct = _constructor_call(source, description, arguments)
    # With none of the caller's values in play, whatever the constructor refuses is the file's.
    given = {name for name, value in arguments.items() if value is not None} - {"path", "fill"}
    with contextlib.nullcontext() if given else reading(source):
        return construct()


def _constructor_call(
    source: Path, description: dict[str, Any], arguments: dict[str, Any]
) -> Callable[[], RingBuffer]:
    """The call that makes the described buffer, with `arguments` in place of the saved ones."""
    with reading(source):
        kind, names = _CLASSES[description["class"]]
        schema = bare_schema(description)
        stored = schema.record
        max_length, max_bytes = schema.given_sizes
        saved = {"data_spec": stored.spec, "seed": SAVED_SEED, names[0]: max_length}
        if saved.get("max_length") == DEFAULT_LENGTH:  # a file does not say who chose it
            saved["max_length"] = DEFAULT_LENGTH
        if schema.byte_leaves:
            saved["max_bytes"] = max_bytes
        if "name" in names:
            saved["name"] = description["name"]
        if "capacity" not in names:
            saved["num_environments"] = schema.envs
        parts = [name for name in ("episodes", *_PARTS) if kind is ReplayBuffer]
        code = {name: code_in(description[name]) for name in parts if name not in arguments}
        saved |= {name: rebuild(description[name]) for name in code if not code[name]}
        for role, path in (description.get("episodes") or {}).get("with", {}).items():
            if not isinstance(path, str | None):
                raise FormatError(f"{source} is damaged: its {role} is {path!r:.80}, not a string")
    if unknown := sorted(arguments.keys() - {*names}):
        raise InvalidValueError(f"load takes {[*names]} for a {kind.__name__}, got {unknown}")
    for name, left_out in code.items():
        if left_out:
            raise InvalidValueError(
                f"{source} was saved with your own code, {left_out}, which a file does not hold: "
                f"pass {name}= to load"
            )
    arguments = {name: value for name, value in arguments.items() if name != "fill"}
    for name in ("max_bytes", "seed"):
        if arguments.get(name, 0) is None:
            del arguments[name]
    return functools.partial(kind, **saved | arguments)
