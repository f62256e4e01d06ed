"""Making a buffer from a saved file or a folder."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from alfbuf.buffers import folder
from alfbuf.buffers.archive import Archive, reading
from alfbuf.buffers.data_buffer import DataBuffer
from alfbuf.buffers.description import decode_spec
from alfbuf.buffers.inputs import as_count, as_length
from alfbuf.buffers.queue import Queue
from alfbuf.buffers.record import Record
from alfbuf.buffers.ring_buffer import PathLike, RingBuffer
from alfbuf.errors import FormatError, InvalidValueError
from alfbuf.replay.part import code_in, describe, rebuild
from alfbuf.replay.replay_buffer import ReplayBuffer

_OPTIONS = ("data_spec", "seed", "output_device", "path", "persistent")
_PARTS = ("selector", "transforms", "limiter")
_PLACES = ("device", "allow_multiprocess")

# Each class that a file may name, with the arguments that `load` takes for it, the size first.
_CLASSES: dict[str, tuple[type[RingBuffer], Sequence[str]]] = {
    "RingBuffer": (RingBuffer, ("max_length", "name", *_PLACES, *_OPTIONS)),
    "DataBuffer": (DataBuffer, ("capacity", "name", *_PLACES, *_OPTIONS)),
    "Queue": (Queue, ("capacity", *_OPTIONS)),
    "ReplayBuffer": (ReplayBuffer, ("max_length", "name", *_PARTS, *_PLACES, *_OPTIONS)),
}


def load(file: PathLike, **arguments: Any) -> Any:
    """The buffer that `save` wrote to `file`, or that lives in the folder `file`.

    Loading runs no code from the file. Each env's next row starts a new episode, unless
    `continue_episodes` is called.

    Args:
        **arguments: for the buffer's constructor, in place of the saved ones. A smaller
            `max_length` or `capacity` keeps the newest steps. `transforms` that hold your own code
            must be given again. `data_spec` brings back your own namedtuple classes. `seed`
            replaces the saved generator. `path` names a new folder to load the file into.

    Raises:
        FormatError: if the file is damaged, foreign or too new, or has another spec.
    """
    source = Path(file)
    if source.is_dir():
        if "path" in arguments:
            raise InvalidValueError(f"{source} is a folder, which is opened where it is")
        buffer = _build(source, folder.read_manifest(source)["buffer"], arguments | {"path": file})
    else:
        buffer = _read(source, arguments)
    if arguments.get("seed") is not None:
        with buffer._ring.monitor:
            buffer._ring.seed(as_count("seed", arguments["seed"], 0, 2**64 - 1))
    return buffer


def _read(source: Path, arguments: dict[str, Any]) -> RingBuffer:
    home = arguments.get("path")
    if home is not None and Path(home, folder.MANIFEST).exists():
        raise InvalidValueError(f"{home} holds a buffer already: load into a new folder")
    with source.open("rb") as stream:
        archive = Archive(stream)
        buffer = _build(source, archive.description, arguments)
        try:
            archive.read_into(buffer._ring, buffer._check_state)
        except BaseException:
            if home is not None:
                folder.remove(Path(home))
            raise
    limiter = arguments.get("limiter")
    if limiter and describe(limiter) != archive.description.get("limiter"):
        limiter.forgive(buffer._ring.state)
    return buffer


def _build(source: Path, description: dict[str, Any], arguments: dict[str, Any]) -> RingBuffer:
    with reading(source):
        kind, names = _CLASSES[description["class"]]
        saved = {"data_spec": decode_spec(description["data_spec"]), "seed": 0}
        stored = Record(saved["data_spec"])
        saved[names[0]] = as_length("max_length", description["max_length"])
        if "name" in names:
            saved["name"] = description["name"]
        if "capacity" not in names:
            saved["num_environments"] = as_count("envs", description["num_environments"])
        parts = [name for name in ("episodes", *_PARTS) if kind is ReplayBuffer]
        code = {name: code_in(description[name]) for name in parts if name not in arguments}
        saved |= {name: rebuild(description[name]) for name in code if not code[name]}
    if unknown := sorted(arguments.keys() - {*names}):
        raise InvalidValueError(f"load takes {[*names]} for a {kind.__name__}, got {unknown}")
    for name, left_out in code.items():
        if left_out:
            raise InvalidValueError(
                f"{source} was saved with your own code, {left_out}, which a file does not hold: "
                f"pass {name}= to load"
            )
    if "data_spec" in arguments and Record(arguments["data_spec"]).paths != stored.paths:
        given = Record(arguments["data_spec"]).paths
        raise FormatError(f"{source} has the fields {stored.paths}, and data_spec has {given}")
    return kind(**saved | arguments)
