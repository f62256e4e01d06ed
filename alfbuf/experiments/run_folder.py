"""The files of one run."""

import contextlib
import csv
import difflib
import importlib.util
import io
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeAlias

import torch

from alfbuf.errors import FormatError, StateError
from alfbuf.experiments.bindings import bindings_that_gin_omits, unwritable_bindings
from alfbuf.experiments.comparing import MAY_CHANGE, describe_difference
from alfbuf.experiments.config import allow_imports_from, bindings_of, import_folders, load_config
from alfbuf.experiments.events import EventLog
from alfbuf.experiments.file_errors import reading, writing
from alfbuf.experiments.messages import printable, suggest
from alfbuf.experiments.run_files import (
    BEST,
    CHECKPOINT,
    CONFIG,
    EVENTS,
    LOCK,
    METRICS,
    OPERATIVE_CONFIG,
    RUN_INFO,
    SHARDS,
    SUMMARY,
    TRAINING_LOG,
)
from alfbuf.formats.disk import replacing
from alfbuf.system import files
from alfbuf.typing import Json

# Format 1 had no best.pt and no training log, and its checkpoint held one optimizer of the agent.
FORMAT = 2

# The files that a run writes, apart from run.json.
_RUN_FILES = (CONFIG, OPERATIVE_CONFIG, METRICS, TRAINING_LOG, CHECKPOINT, BEST, SUMMARY)

# When bindings are compared, this stands for a value that has no text.
_FROM_PYTHON = "a value bound from Python"

# One row of metrics.csv or training.jsonl, by column.
MetricRow: TypeAlias = dict[str, float]


class RunFolder:
    """Reads and writes a run's files. Each is replaced whole, so a kill never leaves half of one.

    ``folder / name`` gives the path of a file. run.json has these keys, of which release 0.1 wrote
    only the first two:

    - ``format``: the version of the folder's layout.
    - ``import_folders``: the folders from which the config imports modules.
    - ``left_out``: the bindings whose values config.gin cannot hold, such as lambdas.
    - ``unchecked``: the bindings that release 0.1 may have failed to record when it began the run.
      Their absence from the run's records does not make a config another experiment.
    """

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self._unchecked: set[str] = set()  # `claim` finds these, and `write_configs` stores them.

    def __truediv__(self, name: str) -> Path:
        return self.path / name

    def require_run(self) -> None:
        """Raises `FormatError` unless the folder holds a run that this version can read."""
        if self.path.is_file():
            raise FormatError(
                f"{self.path} is a file, and not a run folder: name the folder that `alfbuf train` "
                "wrote, which is its --root_dir, or else runs/NAME"
            )
        if not (self / RUN_INFO).is_file():
            hint = suggest(str(self.path), self._runs_that_may_be_meant())
            raise FormatError(f"{self.path} is not a run folder{hint}")
        with reading(self / RUN_INFO):
            version = self._read_info()["format"]
        if version not in range(1, FORMAT + 1):
            raise FormatError(
                f"{self.path} has run format {version!r}; this alfbuf reads 1 to {FORMAT}"
            )

    @contextlib.contextmanager
    def claim(self, config: str) -> Iterator[None]:
        """Makes the folder if need be, and locks it for a run of `config` until the block ends.

        Raises:
            StateError: if a run is still going in the folder, if it holds another experiment, or if
                it is no run folder and has a file that a run would overwrite.
        """
        if (self / RUN_INFO).exists():
            self.require_run()
        else:
            for name in _RUN_FILES:
                if (self / name).exists():
                    raise StateError(f"{self.path} is no run folder, yet has a {name}; use another")
        with contextlib.ExitStack() as stack:
            with writing(self.path):
                self.path.mkdir(parents=True, exist_ok=True)
                lock = stack.enter_context(open(self / LOCK, "w"))
            if not files.try_lock(lock.fileno()):
                raise StateError(f"{self.path} is in use by a run that is still going")
            with writing(self.path):
                self._remove_drafts()
            has_results = any((self / name).exists() for name in (CHECKPOINT, BEST, METRICS))
            if has_results:
                self._require_config_file_matches(config)
            yield

    def began_without_codec(self) -> bool:
        """Returns whether the folder has a checkpoint, and no ``OffPolicy.codec`` is recorded."""
        has_begun = all((self / name).exists() for name in (RUN_INFO, CONFIG, CHECKPOINT))
        return has_begun and "OffPolicy.codec" not in self._read_bindings()

    def unrecorded_bindings(self) -> set[str]:
        """Returns the names of the experiment's bindings whose values config.gin does not hold."""
        return self._read_names("left_out", default=set()) - MAY_CHANGE

    def write_configs(self, config: str, operative_config: str) -> None:
        """Writes run.json, config.gin and operative_config.gin."""
        info = {
            "format": FORMAT,
            "import_folders": import_folders(config),
            "left_out": unwritable_bindings(),
            "unchecked": sorted(self._unchecked),
        }
        self.write_text(RUN_INFO, json.dumps(info) + "\n")
        self.write_text(CONFIG, config)
        self.write_text(OPERATIVE_CONFIG, operative_config)

    def load_config(self, bindings: Sequence[str] = ()) -> None:
        """Replaces gin's bindings with the run's, and then applies `bindings`."""
        self.require_run()
        with reading(self / RUN_INFO):
            folders = self._read_info()["import_folders"]
            if not isinstance(folders, list):
                raise TypeError("import_folders is no list")
            for folder in folders:
                allow_imports_from(Path(folder))
        load_config(self / CONFIG, bindings=bindings)

    def write_metrics(self, rows: list[MetricRow]) -> None:
        """Writes metrics.csv anew. A row that lacks a column gets an empty cell."""
        columns = dict.fromkeys(["env_steps"])  # A dict keeps the order in which names first come.
        for row in rows:
            columns |= dict.fromkeys(row)
        text = io.StringIO()
        writer = csv.writer(text, lineterminator="\n")
        writer.writerow(_as_heading(str(name)) for name in columns)
        for row in rows:
            writer.writerow(row.get(name) for name in columns)
        self.write_text(METRICS, text.getvalue())

    def read_metrics(self) -> list[MetricRow]:
        """Returns the rows of metrics.csv in order of env steps, without their empty cells."""
        self.require_run()
        with reading(self / METRICS), open(self / METRICS, encoding="utf-8-sig") as file:
            rows = []
            for cells in csv.DictReader(file):
                row = {name: float(cell) for name, cell in cells.items() if cell}
                if row:
                    rows.append(row)
            return sorted(rows, key=lambda row: row["env_steps"])

    def write_summary(self, summary: Mapping[str, Json]) -> None:
        self.write_text(SUMMARY, json.dumps(summary, indent=2) + "\n")

    def write_checkpoint(self, state: Mapping[str, object], name: str = CHECKPOINT) -> None:
        with writing(self / name), replacing(self / name) as stream:
            torch.save(state, stream)

    def write_text(self, name: str, text: str) -> None:
        with writing(self / name), replacing(self / name) as stream:
            stream.write(text.encode())

    def remove(self, name: str) -> None:
        """Deletes a file of the run, if it is there."""
        with writing(self / name):
            (self / name).unlink(missing_ok=True)

    def open_tensorboard(self, first_step: int) -> EventLog | None:
        """Starts an `EventLog` from `first_step`. Returns None if TensorBoard is not installed."""
        if importlib.util.find_spec("tensorboard") is None:
            return None
        with writing(self / EVENTS):
            return EventLog(self / EVENTS, first_step)

    def require_config_file_intact(self, checkpoint_bindings: Mapping[str, str]) -> None:
        """Raises `StateError` if config.gin is not the experiment that a checkpoint recorded."""
        difference = describe_difference(
            checkpoint_bindings,
            self._read_bindings(),
            unchecked=self._read_names("unchecked", default=set()),
            stored_place="in the checkpoint",
            given_place="there",
        )
        if difference:
            raise StateError(f"{self / CONFIG} is damaged or was edited: {difference}")

    def require_same_experiment(self, stored: Mapping[str, str], given: Mapping[str, str]) -> None:
        """Raises `StateError` if the `given` bindings may not resume a run of the `stored` ones.

        The caller must have claimed the folder.
        """
        difference = describe_difference(stored, given, unchecked=self._unchecked)
        if difference:
            raise StateError(
                f"{self.path} holds a different experiment: {difference}; use another folder"
            )

    def _runs_that_may_be_meant(self) -> list[str]:
        """Returns the run folders inside this path, and those beside it with a similar name."""
        inside = [file.parent for file in self.path.glob(f"*/{RUN_INFO}")]
        names_beside = [file.parent.name for file in self.path.parent.glob(f"*/{RUN_INFO}")]
        similar_names = difflib.get_close_matches(self.path.name, names_beside)
        beside = [self.path.parent / name for name in similar_names]
        return [str(folder) for folder in (*inside, *beside)]

    def _require_config_file_matches(self, config: str) -> None:
        """Raises `StateError` if `config`, which gin now holds, differs from config.gin.

        Values that have no text cannot be compared, but the same names must have them.
        """
        stored = self._read_bindings()
        unwritable_now = set(unwritable_bindings())
        # The defaults are for a folder of release 0.1, which did not say what it had left out.
        maybe_omitted = set(bindings_that_gin_omits()) - stored.keys()
        self._unchecked = self._read_names("unchecked", default=maybe_omitted)
        unwritable_then = self._read_names("left_out", default=self._unchecked & unwritable_now)
        self.require_same_experiment(
            stored | dict.fromkeys(unwritable_then, _FROM_PYTHON),
            bindings_of(config) | dict.fromkeys(unwritable_now, _FROM_PYTHON),
        )

    def _read_bindings(self) -> dict[str, str]:
        with reading(self / CONFIG):
            return bindings_of((self / CONFIG).read_text(encoding="utf-8-sig"))

    def _read_names(self, key: str, default: set[str]) -> set[str]:
        """Returns the names that run.json lists under `key`, or `default` if it has no such key."""
        with reading(self / RUN_INFO):
            names = self._read_info().get(key, list(default))
            if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
                raise TypeError(f"{key} is no list of names")
        return set(names)

    def _read_info(self) -> dict[str, object]:
        """Returns run.json unchecked, so the caller must use it inside `reading`."""
        info: dict[str, object] = json.loads((self / RUN_INFO).read_text(encoding="utf-8-sig"))
        return info

    def _remove_drafts(self) -> None:
        """Deletes the drafts of killed saves that `replacing` would not delete by itself.

        Those are the shards' drafts, and the ones that release 0.1 named ``.<file>.partial``. The
        draft of a checkpoint may be as large as the checkpoint.
        """
        drafts = [self / f".{name}.partial" for name in (RUN_INFO, *_RUN_FILES)]
        drafts.extend((self / SHARDS).glob("shard*.partial"))
        for draft in drafts:
            draft.unlink(missing_ok=True)


def _as_heading(name: str) -> str:
    """Returns a metric's name in a form that a spreadsheet shows as text, and does not run."""
    text = printable(name)
    if text.lstrip().startswith(("=", "+", "-", "@", "'")):
        return f"'{text}"
    return text
