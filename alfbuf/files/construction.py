"""Makes a buffer of a stored buffer's class, with the arguments that its description gives."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from alfbuf.buffers.data_buffer import DataBuffer
from alfbuf.buffers.queue import Queue
from alfbuf.buffers.ring_buffer import DEFAULT_LENGTH, SAVED_SEED, RingBuffer
from alfbuf.errors import FormatError, InvalidValueError
from alfbuf.formats.description import PART_NAMES, bare_schema, reading
from alfbuf.replay.part import rebuild, user_code_in
from alfbuf.replay.replay_buffer import ReplayBuffer

_COMMON = ("data_spec", "fill", "max_bytes", "seed", "output_device", "path", "persistent")
_PLACEMENT = ("device", "allow_multiprocess")


class _BufferClass(NamedTuple):
    """A class that a description may name, and the keyword arguments that `load` takes for it."""

    constructor: type[RingBuffer]
    argument_names: tuple[str, ...]


_CLASSES = {
    "RingBuffer": _BufferClass(
        RingBuffer, ("max_length", "num_environments", "name", *_PLACEMENT, *_COMMON)
    ),
    "DataBuffer": _BufferClass(DataBuffer, ("capacity", "name", *_PLACEMENT, *_COMMON)),
    "Queue": _BufferClass(Queue, ("capacity", *_COMMON)),
    "ReplayBuffer": _BufferClass(
        ReplayBuffer,
        ("max_length", "num_environments", "name", "sync", *PART_NAMES, *_PLACEMENT, *_COMMON),
    ),
}


def construct(
    source: Path, description: Mapping[str, Any], overrides: Mapping[str, object]
) -> RingBuffer:
    """Makes the described buffer, with `overrides` in place of its saved constructor arguments.

    The buffer is empty, unless the override `path` names a folder that has rows.

    Args:
        source: the file or folder that the description is from, for error messages.
    """
    call = constructor_call(source, description, overrides)
    # If none of the user's values is in play, whatever the constructor refuses is the file's fault.
    given = {name for name, value in overrides.items() if value is not None} - {"path", "fill"}
    with contextlib.nullcontext() if given else reading(source):
        return call()


def constructor_call(
    source: Path, description: Mapping[str, Any], overrides: Mapping[str, object]
) -> Callable[[], RingBuffer]:
    """Checks the arguments of `construct`, and returns the call that makes the buffer.

    Raises:
        InvalidValueError: if the class does not take an override, or if a part that held the user's
            own code is not overridden.
        FormatError: if the description is damaged.
    """
    with reading(source):
        buffer_class = _CLASSES[description["class"]]
        arguments = _saved_arguments(buffer_class, description)
        missing_code: dict[str, list[str]] = {}
        if buffer_class.constructor is ReplayBuffer:
            saved_parts, missing_code = _saved_parts(description, overrides)
            arguments |= saved_parts
        _check_episode_arguments(source, description)
    unknown = sorted(overrides.keys() - set(buffer_class.argument_names))
    if unknown:
        raise InvalidValueError(
            f"load takes {list(buffer_class.argument_names)} for a "
            f"{buffer_class.constructor.__name__}, got {unknown}"
        )
    if missing_code:
        name = next(iter(missing_code))
        raise InvalidValueError(
            f"{source} was saved with your own code, {missing_code[name]}, which a file does not "
            f"hold: pass {name}= to load"
        )
    for name, value in overrides.items():
        keeps_saved_value = value is None and name in ("max_bytes", "seed")
        if name != "fill" and not keeps_saved_value:  # `fill` is for `load` itself.
            arguments[name] = value
    return functools.partial(buffer_class.constructor, **arguments)


def _saved_arguments(buffer_class: _BufferClass, description: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the constructor arguments that a description gives, other than the parts."""
    schema = bare_schema(description)
    max_length, max_bytes = schema.given_sizes
    arguments: dict[str, Any] = {"data_spec": schema.record.spec, "seed": SAVED_SEED}
    if "capacity" in buffer_class.argument_names:
        arguments["capacity"] = max_length
    else:
        arguments["num_environments"] = schema.envs
        # The constructor knows its default by identity. A file does not say whether the user chose
        # the length, so one that equals the default is taken to be the default.
        arguments["max_length"] = DEFAULT_LENGTH if max_length == DEFAULT_LENGTH else max_length
    if schema.byte_leaves:
        arguments["max_bytes"] = max_bytes
    if "name" in buffer_class.argument_names:
        arguments["name"] = description["name"]
    return arguments


def _saved_parts(
    description: Mapping[str, Any], overrides: Mapping[str, object]
) -> tuple[dict[str, object], dict[str, list[str]]]:
    """Rebuilds those parts of a `ReplayBuffer` that are not overridden.

    Returns:
        Two dicts by the name of the part's argument. The first has the rebuilt parts. For each part
        that cannot be rebuilt, the second has the names of the user's own code that it held.
    """
    parts: dict[str, object] = {}
    missing_code = {}
    for name in ("episodes", *PART_NAMES):
        if name in overrides:
            continue
        code_names = user_code_in(description[name])
        if code_names:
            missing_code[name] = code_names
        else:
            parts[name] = rebuild(description[name])
    return parts, missing_code


def _check_episode_arguments(source: Path, description: Mapping[str, Any]) -> None:
    """Raises unless each saved argument of `Episodes`, a layout or a path, is a string or None."""
    episodes = description.get("episodes") or {}
    for name, value in episodes.get("with", {}).items():
        if not isinstance(value, str | None):
            raise FormatError(f"{source} is damaged: its {name} is {value!r:.80}, not a string")
