"""Describing the buffer of a run. It reads the files where they lie, and runs no config."""

import re
import urllib.parse
import zipfile
from pathlib import Path
from typing import Any

from alfbuf.distributed.checkpoints import MANIFEST, shard_files
from alfbuf.errors import InvalidValueError
from alfbuf.experiments.checkpoints import reading_checkpoint
from alfbuf.experiments.run_files import CHECKPOINT, MARK, SHARDS
from alfbuf.experiments.run_folder import RunFolder, printable
from alfbuf.files import drawing, inspection
from alfbuf.files.saved import Saved, SavedState, open_saved
from alfbuf.formats.description import check_version, reading
from alfbuf.formats.state_dict import VERSION, VERSION_KEY
from alfbuf.replay import part
from alfbuf.replay.episodes import LAYOUTS, Episodes
from alfbuf.specs import TensorSpec
from alfbuf.store.record import Record
from alfbuf.store.schema import BYTES_KEY, CURSORS_KEY, DATA, HANDLE, STATE, Schema

_PARTS = ("selector", "transforms", "limiter")


def describe(path: str | Path) -> str:
    """A report on a run folder, on its checkpoint, or on a buffer's own file or folder."""
    source = Path(path).expanduser()
    checkpoint = _checkpoint_of(source)
    return _describe_checkpoint(checkpoint) if checkpoint else inspection.describe(source)


def draw(path: str | Path, overview: bool, episode: int | None, output: str | None) -> list[Path]:
    """Writes pictures of what `describe` reports on, into the folder `output`."""
    source = Path(path).expanduser()
    folder = Path(output or ".").expanduser()
    if not folder.is_dir():
        raise InvalidValueError(f"--output names a folder to draw into, and there is no {folder}")
    stem = folder / source.resolve().stem
    files = []
    if checkpoint := _checkpoint_of(source):
        with reading_checkpoint(checkpoint) as state:
            found = [*map(_saved, _buffers_in(state).values())]
    else:
        with reading(source):
            found = [open_saved(source)]
    if not found:
        raise InvalidValueError(f"{checkpoint} holds no buffer to draw")
    if episode is not None:
        files += drawing.draw_episode(
            found[0], episode, stem.with_name(f"{stem.name}-episode{episode}")
        )
    if overview:
        files.append(stem.with_name(f"{stem.name}-overview.png"))
        drawing.draw_overview(found[0], files[-1])
    return files


def _checkpoint_of(source: Path) -> Path | None:
    if (source / MARK).exists():
        RunFolder(source).require_run()
        return source / CHECKPOINT
    return source if source.name == CHECKPOINT or _is_from_torch(source) else None


def _is_from_torch(file: Path) -> bool:
    if not file.is_file():
        return False
    with file.open("rb") as stream:
        return stream.read(4) == b"PK\x03\x04" and zipfile.is_zipfile(stream)


def _describe_checkpoint(file: Path) -> str:
    with reading_checkpoint(file) as state:
        counts = state["_extra_state"]
        bindings = state["progress._extra_state"]["bindings"]
        reports = [f"a run at {counts['steps']:,} env steps and {counts['updates']:,} updates"]
        for name, own in _buffers_in(state).items():
            reports.append(_describe_buffer(f"{printable(name)} in {file}", own, bindings))
    if (manifest := file.parent / SHARDS / MANIFEST).exists():
        reports += map(inspection.describe, shard_files(manifest))
    if len(reports) == 1:
        reports.append(f"{file} holds no buffer")
    return "\n\n".join(reports)


def _describe_buffer(title: str, state: dict[str, Any], bindings: dict[str, str]) -> str:
    bound = {name: bindings.get(f"OffPolicy.{name}", "None") for name in _PARTS}
    parts = {k: _with_arguments(text, bindings) for k, text in bound.items() if text != "None"}
    saved = _saved(state)
    leaves = enumerate(saved.schema.record.specs)
    unread = [leaf for leaf, spec in leaves if BYTES_KEY in state and spec == HANDLE]
    return inspection.report(saved, title, parts, unread)


def _saved(state: dict[str, Any]) -> Saved:
    """`state` has the keys that docs/formats.md gives for a buffer's state_dict."""
    check_version(int(state[VERSION_KEY]), VERSION, "its buffer")
    rings = {key.removeprefix(DATA): state[key] for key in state if key.startswith(DATA)}
    [(envs, length)] = {each.shape[:2] for each in rings.values()}
    spec = {
        urllib.parse.unquote(key.replace("|", ".")): TensorSpec.from_tensor(each, 2)
        for key, each in rings.items()
    }
    layout = state.get(STATE + "episode_layout")
    episodes = None if layout is None else part.describe(Episodes(LAYOUTS[int(layout)]))
    return SavedState(Schema(Record(spec), envs, length), episodes, state)


def _buffers_in(state: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """The entries of each buffer in a checkpoint, by its name."""
    return {
        prefix.rstrip("."): {
            k.removeprefix(prefix): v for k, v in state.items() if k.startswith(prefix)
        }
        for prefix in [key.removesuffix(CURSORS_KEY) for key in state if key.endswith(CURSORS_KEY)]
    }


def _with_arguments(bound: str, bindings: dict[str, str]) -> str:
    """Writes ``@NStep()`` as ``NStep(n=3)``, if `bindings` say so."""

    def spell(match: re.Match[str]) -> str:
        owner = f"{match[1]}."
        given = [f"{k.removeprefix(owner)}={v}" for k, v in bindings.items() if k.startswith(owner)]
        return f"{match[1]}({', '.join(given)})"

    return re.sub(r"@([\w./]+)\(\)", spell, bound).removeprefix("[").removesuffix("]")
