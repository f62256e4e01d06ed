"""The files of one run."""

import contextlib
import csv
import errno
import importlib.util
import io
import json
import pickle
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import torch

from alfbuf.errors import AlfbufError, FormatError, NoSpaceError, StateError
from alfbuf.experiments import config as configs
from alfbuf.experiments.bindings import unbind, unwritable, unwritable_by_gin
from alfbuf.experiments.config import RETIRED, bindings_of, first_line, suggest
from alfbuf.experiments.events import EventLog
from alfbuf.experiments.run_files import (
    BEST,
    CHECKPOINT,
    CONFIG,
    EVENTS,
    MARK,
    METRICS,
    OPERATIVE_CONFIG,
    SHARDS,
    SUMMARY,
    TRAINING_LOG,
)
from alfbuf.system import files

# Format 1 had no best.pt and no training log, and its checkpoint held one optimizer of the agent.
FORMAT = 2

_FILES = (CONFIG, OPERATIVE_CONFIG, METRICS, TRAINING_LOG, CHECKPOINT, BEST, SUMMARY)

# Bindings that say how long and how a run goes on, rather than which experiment it is.
MAY_CHANGE = {
    *("train.max_steps", "train.target_return", "train.eval_every", "train.eval_episodes"),
    *("train.checkpoint_seconds", "train.threads", "train.tensorboard", "train.single_process"),
    *("LocalExperience.num_actors", "LocalExperience.max_restarts", "LocalExperience.context"),
    *("OnPolicy.num_workers", "OnPolicy.context", "train.device", "train.target_success"),
    *("RayExperience.address", "RayExperience.actors_per_shard", "RayExperience.max_restarts"),
    *("RayExperience.write_steps", "RayExperience.prefetch", "RayExperience.patience"),
    *("LocalExperience.hang_timeout", "RayExperience.hang_timeout", "RayExperience.resume_empty"),
    "train.log_every",
}
# `Hindsight` asks for this only when it meets a termination, which may be after a checkpoint.
_MAY_BE_ADDED = {"Hindsight.terminated_fn"}

_FROM_PYTHON = "a value bound from Python"

Row = dict[str, float]


class RunFolder:
    """Reads and writes a run's files. Each is replaced whole, so a kill never leaves half."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self._unchecked: set[str] = set()  # bindings that release 0.1 may have failed to record

    def __truediv__(self, name: str) -> Path:
        return self.path / name

    def require_run(self) -> None:
        """Raises `FormatError` unless the folder holds a run that this version can read."""
        if not (self / MARK).is_file():
            near = [str(mark.parent) for mark in self.path.parent.glob(f"*/{MARK}")]
            near += [str(mark.parent) for mark in self.path.glob(f"*/{MARK}")]
            raise FormatError(f"{self.path} is not a run folder{suggest(str(self.path), near)}")
        with reading(self / MARK):
            found = self._read_mark()["format"]
        if found not in range(1, FORMAT + 1):
            raise FormatError(
                f"{self.path} has run format {found!r}; this alfbuf reads 1 to {FORMAT}"
            )

    @contextlib.contextmanager
    def claim(self, config: str) -> Iterator[None]:
        """Holds the folder for a run of `config`. Refuses one that is live, or another's."""
        if (self / MARK).exists():
            self.require_run()
        else:
            for name in _FILES:
                if (self / name).exists():
                    raise StateError(f"{self.path} is no run folder, yet has a {name}; use another")
        with contextlib.ExitStack() as stack:
            with writing(self.path):
                self.path.mkdir(parents=True, exist_ok=True)
                lock = stack.enter_context(open(self / ".lock", "w"))
            if not files.claim(lock.fileno()):
                raise StateError(f"{self.path} is in use by a run that is still going")
            with writing(self.path):
                self._remove_drafts()
            if any((self / name).exists() for name in (CHECKPOINT, BEST, METRICS)):
                self._require_resumable(config)
            yield

    def keep_storage(self) -> bool:
        """Unbinds a codec if the folder's run began with none, as those of release 0.1 did.

        Returns whether there was one to unbind.
        """
        has_begun = all((self / name).exists() for name in (MARK, CONFIG, CHECKPOINT))
        if not has_begun or "OffPolicy.codec" in self._read_bindings():
            return False
        return unbind("OffPolicy", "codec", "max_bytes")

    def left_out(self) -> set[str]:
        """The run's bindings whose values config.gin does not hold."""
        return self._read_names("left_out", []) - MAY_CHANGE

    def write_configs(self, config: str, operative_config: str) -> None:
        mark = {"format": FORMAT, "import_folders": configs.import_folders(config)}
        mark |= {"left_out": unwritable(), "unchecked": sorted(self._unchecked)}
        self.write_text(MARK, json.dumps(mark) + "\n")
        self.write_text(CONFIG, config)
        self.write_text(OPERATIVE_CONFIG, operative_config)

    def load_config(self, bindings: Sequence[str] = ()) -> None:
        """Replaces gin's bindings with the run's, and then `bindings`."""
        self.require_run()
        with reading(self / MARK):
            folders = self._read_mark()["import_folders"]
            if not isinstance(folders, list):
                raise TypeError("import_folders is no list")
            for folder in folders:
                configs.allow_imports_from(Path(folder))
        configs.load_config(self / CONFIG, bindings=bindings)

    def write_metrics(self, rows: list[Row]) -> None:
        text = io.StringIO()
        columns = dict.fromkeys(["env_steps", *(name for row in rows for name in row)])
        writer = csv.writer(text, lineterminator="\n")
        writer.writerow(_as_heading(str(name)) for name in columns)
        writer.writerows([row.get(name) for name in columns] for row in rows)
        self.write_text(METRICS, text.getvalue())

    def read_metrics(self) -> list[Row]:
        self.require_run()
        with reading(self / METRICS), open(self / METRICS, encoding="utf-8-sig") as file:
            rows = [{k: float(v) for k, v in row.items() if v} for row in csv.DictReader(file)]
            return sorted(filter(None, rows), key=lambda row: row["env_steps"])

    def remove_summary(self) -> None:
        with writing(self / SUMMARY):
            (self / SUMMARY).unlink(missing_ok=True)

    def write_summary(self, summary: dict[str, Any]) -> None:
        self.write_text(SUMMARY, json.dumps(summary, indent=2) + "\n")

    def write_checkpoint(self, state: dict[str, Any], name: str = CHECKPOINT) -> None:
        with self._replacing(name) as file:
            torch.save(state, file)

    def write_text(self, name: str, text: str) -> None:
        with self._replacing(name) as file:
            file.write(text.encode())

    def tensorboard(self, first_step: int) -> EventLog | None:
        """A log that voids what was logged from `first_step` on. None without TensorBoard."""
        if importlib.util.find_spec("tensorboard") is None:
            return None
        with writing(self / EVENTS):
            return EventLog(self / EVENTS, first_step)

    def require_config_of(self, state: dict[str, Any]) -> None:
        """Raises `StateError` if config.gin is another experiment than the checkpoint `state`."""
        held = state["progress._extra_state"]["bindings"]
        given = _without(self._read_bindings(), self._read_names("unchecked", []) - held.keys())
        if difference := _difference(held, given, "in the checkpoint", "there"):
            raise StateError(f"{self / CONFIG} is damaged or was edited: {difference}")

    def require_same(self, held: dict[str, str], config: str) -> None:
        """Raises `StateError` if `config` is another experiment than the bindings `held`."""
        self._require_equal(held, bindings_of(config))

    def _require_resumable(self, config: str) -> None:
        held = self._read_bindings()
        self._unchecked = self._read_names("unchecked", sorted({*unwritable_by_gin()} - {*held}))
        was_left_out = self._read_names("left_out", sorted(self._unchecked & {*unwritable()}))
        self._require_equal(
            held | dict.fromkeys(was_left_out, _FROM_PYTHON),
            bindings_of(config) | dict.fromkeys(unwritable(), _FROM_PYTHON),
        )

    def _require_equal(self, held: dict[str, str], given: dict[str, str]) -> None:
        if difference := _difference(held, _without(given, self._unchecked - held.keys())):
            raise StateError(
                f"{self.path} holds a different experiment: {difference}; use another folder"
            )

    def _read_bindings(self) -> dict[str, str]:
        with reading(self / CONFIG):
            return bindings_of((self / CONFIG).read_text(encoding="utf-8-sig"))

    def _read_names(self, key: str, default: list[str]) -> set[str]:
        """A list in run.json, which release 0.1 did not write."""
        with reading(self / MARK):
            names = self._read_mark().get(key, default)
            if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
                raise TypeError(f"{key} is no list of names")
        return set(names)

    def _read_mark(self) -> Any:
        return json.loads((self / MARK).read_text(encoding="utf-8-sig"))

    def _remove_drafts(self) -> None:
        """Deletes what a killed save left. A draft of a checkpoint may be as large as one."""
        drafts = [self / _draft_of(name) for name in (MARK, *_FILES)]
        for draft in (*drafts, *(self / SHARDS).glob("shard*.partial")):
            draft.unlink(missing_ok=True)

    @contextlib.contextmanager
    def _replacing(self, name: str) -> Iterator[IO[bytes]]:
        draft = self / _draft_of(name)
        with writing(self / name):
            try:
                with open(draft, "wb") as file:
                    yield file
                    file.flush()
                    files.sync(file.fileno())
                files.replace(draft, self / name)
            finally:
                draft.unlink(missing_ok=True)


def _difference(
    held: dict[str, str], given: dict[str, str], there: str = "there", here: str = "here"
) -> str | None:
    """One binding that differs and may not, in words."""
    for name in sorted((held.keys() | given.keys()) - MAY_CHANGE):
        old = held.get(name, "not set")
        new = given.get(name, "not set")
        is_added = name in _MAY_BE_ADDED and held.get(name, "None") == "None"
        is_retired = name.rpartition("/")[2] in RETIRED
        if old != new and not (is_added or is_retired):
            return printable(f"{name} is {old} {there}, and {new} {here}")
    return None


def _without(bindings: dict[str, str], names: set[str]) -> dict[str, str]:
    return {name: value for name, value in bindings.items() if name not in names}


def _draft_of(name: str) -> str:
    return f".{name}.partial"


def printable(text: str) -> str:
    """`text` with Python's escapes in place of line breaks and other control characters."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def _as_heading(name: str) -> str:
    """A spreadsheet runs a cell that starts as a formula does, unless an apostrophe comes first."""
    text = printable(name)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@", "'")) else text


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns a failure to write `path` into one of our errors."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        # After a failed write, torch.save raises an error of its own as it closes the archive.
        cause = error if isinstance(error, OSError) else error.__context__
        if isinstance(error, AlfbufError) or not isinstance(cause, OSError):
            raise
        is_full = cause.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        kind = NoSpaceError if is_full else StateError
        raise kind(f"cannot write {path}: {cause.strerror or cause}") from None


@contextlib.contextmanager
def reading(file: Path) -> Iterator[None]:
    """Turns a failure to read or use `file` into one of our errors."""
    if not file.is_file():
        raise FormatError(f"{file.parent} has no {file.name}")
    try:
        yield
    except (StateError, NoSpaceError):
        raise
    except (pickle.UnpicklingError, EOFError, OSError) as error:
        raise FormatError(f"cannot read {file}: {printable(first_line(error))}") from None
    except Exception as error:  # zipfile, pickle, csv and gin each have many errors of their own
        cause = printable(" ".join(str(error).split())[:300]) or type(error).__name__
        raise FormatError(f"{file} is damaged, or is not this run's: {cause}") from None
