"""What ``alfbuf inspect`` says and draws. It reads a run's files in place, and runs no config."""

import re
import urllib.parse
import zipfile
from pathlib import Path

from alfbuf.distributed.checkpoints import MANIFEST, shard_files
from alfbuf.errors import InvalidValueError
from alfbuf.experiments.checkpoints import (
    COUNTS_KEY,
    PROGRESS_KEY,
    StateDict,
    entries_under,
    reading_checkpoint,
)
from alfbuf.experiments.messages import printable
from alfbuf.experiments.run_files import CHECKPOINT, RUN_INFO, SHARDS
from alfbuf.experiments.run_folder import RunFolder
from alfbuf.files import drawing, inspection
from alfbuf.files.saved import SavedBuffer, SavedState, open_saved
from alfbuf.formats.description import check_version, reading
from alfbuf.formats.state_dict import VERSION, VERSION_KEY
from alfbuf.replay import part
from alfbuf.replay.episodes import LAYOUTS, Episodes
from alfbuf.specs import TensorSpec
from alfbuf.store.record import Record
from alfbuf.store.schema import BYTES_KEY, CURSORS_KEY, DATA, HANDLE, STATE, Schema

_ZIP_SIGNATURE = b"PK\x03\x04"


def describe(path: str | Path) -> str:
    """Returns a report on a run folder, on its checkpoint, or on a buffer's own file or folder."""
    source = Path(path).expanduser()
    checkpoint = _find_checkpoint(source)
    return _describe_checkpoint(checkpoint) if checkpoint else inspection.describe(source)


def draw(path: str | Path, overview: bool, episode: int | None, output: str | None) -> list[Path]:
    """Draws the buffer that `describe` reports on, and returns the files that it wrote.

    Args:
        path: a run folder, its checkpoint, or a buffer's own file or folder.
        overview: whether to draw the fields' values, and the episodes' lengths and returns.
        episode: the number of an episode to draw, and to write videos of.
        output: the folder for the files. None means the current one.
    """
    source = Path(path).expanduser()
    folder = Path(output or ".").expanduser()
    if not folder.is_dir():
        raise InvalidValueError(f"--output names a folder to draw into, and there is no {folder}")
    stem = folder / source.resolve().stem
    saved = _open_first_buffer(source)
    files = []
    if episode is not None:
        episode_stem = stem.with_name(f"{stem.name}-episode{episode}")
        files += drawing.draw_episode(saved, episode, episode_stem)
    if overview:
        overview_file = stem.with_name(f"{stem.name}-overview.png")
        drawing.draw_overview(saved, overview_file)
        files.append(overview_file)
    return files


def _open_first_buffer(source: Path) -> SavedBuffer:
    checkpoint = _find_checkpoint(source)
    if checkpoint is None:
        with reading(source):
            return open_saved(source)
    with reading_checkpoint(checkpoint) as state:
        buffers = [_as_saved(buffer_state) for buffer_state in _buffers_in(state).values()]
    if not buffers:
        raise InvalidValueError(f"{checkpoint} holds no buffer to draw")
    return buffers[0]


def _find_checkpoint(source: Path) -> Path | None:
    """Returns the run's checkpoint that `source` is or holds, or None if it is something else."""
    if (source / RUN_INFO).exists():
        RunFolder(source).require_run()
        return source / CHECKPOINT
    if source.name == CHECKPOINT or _is_zip_archive(source):  # as ``torch.save`` writes
        return source
    return None


def _is_zip_archive(file: Path) -> bool:
    if not file.is_file():
        return False
    with file.open("rb") as stream:
        return stream.read(len(_ZIP_SIGNATURE)) == _ZIP_SIGNATURE and zipfile.is_zipfile(stream)


def _describe_checkpoint(file: Path) -> str:
    with reading_checkpoint(file) as state:
        counts = state[COUNTS_KEY]
        bindings = state[PROGRESS_KEY]["bindings"]
        heading = f"a run at {counts['steps']:,} env steps and {counts['updates']:,} updates"
        reports = [
            _describe_buffer(f"{printable(name)} in {file}", buffer_state, bindings)
            for name, buffer_state in _buffers_in(state).items()
        ]
    manifest = file.parent / SHARDS / MANIFEST
    if manifest.exists():
        reports += [inspection.describe(shard) for shard in shard_files(manifest)]
    if not reports:
        reports.append(f"{file} holds no buffer")
    return "\n\n".join([heading, *reports])


def _describe_buffer(title: str, state: StateDict, bindings: dict[str, str]) -> str:
    """Reports on a buffer's ``state_dict``. That does not name its parts, but `bindings` do."""
    parts = {}
    for name in ("selector", "transforms", "limiter"):
        value = bindings.get(f"OffPolicy.{name}", "None")
        if value != "None":
            parts[name] = _spell_out_calls(value, bindings)
    saved = _as_saved(state)
    undecodable_leaves = []
    if BYTES_KEY in state:  # A state_dict does not name the codecs of its byte fields either.
        specs = saved.schema.record.specs
        undecodable_leaves = [index for index, spec in enumerate(specs) if spec == HANDLE]
    return inspection.report(saved, title, parts, undecodable_leaves)


def _as_saved(state: StateDict) -> SavedBuffer:
    """Wraps a buffer's ``state_dict`` for a report, with a schema that is worked out from its keys.

    docs/formats.md describes those keys.
    """
    check_version(int(state[VERSION_KEY]), VERSION, "its buffer")
    rings = entries_under(DATA, state)
    # Each ring is [num_envs, max_length, ...]. If they disagree, the unpacking raises.
    [(num_envs, max_length)] = {ring.shape[:2] for ring in rings.values()}
    spec = {}
    for key, ring in rings.items():
        path = urllib.parse.unquote(key.replace("|", "."))
        spec[path] = TensorSpec.from_tensor(ring, 2)
    layout = state.get(STATE + "episode_layout")
    episodes = None if layout is None else part.describe(Episodes(LAYOUTS[int(layout)]))
    return SavedState(Schema(Record(spec), num_envs, max_length), episodes, state)


def _buffers_in(state: StateDict) -> dict[str, StateDict]:
    """Returns the ``state_dict`` of each buffer in a checkpoint, by the buffer's name."""
    prefixes = [key.removesuffix(CURSORS_KEY) for key in state if key.endswith(CURSORS_KEY)]
    return {prefix.rstrip("."): entries_under(prefix, state) for prefix in prefixes}


def _spell_out_calls(value: str, bindings: dict[str, str]) -> str:
    """Turns the text ``[@NStep()]`` into ``NStep(n=3)``, if `bindings` have ``NStep.n = 3``."""

    def spell_out(reference: re.Match[str]) -> str:
        name = reference[1]
        arguments = entries_under(f"{name}.", bindings)
        return f"{name}({', '.join(f'{key}={text}' for key, text in arguments.items())})"

    return re.sub(r"@([\w./]+)\(\)", spell_out, value).removeprefix("[").removesuffix("]")
