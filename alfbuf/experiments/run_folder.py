"""The files of one run."""

import contextlib
import csv
import importlib.util
import io
import json
import os
import pickle
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import torch

from alfbuf.errors import FormatError, StateError
from alfbuf.experiments import config as configs
from alfbuf.experiments.config import bindings_of, first_line, suggest

FORMAT = 1

MARK, CONFIG, OPERATIVE_CONFIG = "run.json", "config.gin", "operative_config.gin"
METRICS, CHECKPOINT, SUMMARY = "metrics.csv", "checkpoint.pt", "summary.json"

# Bindings that say how long and how a run goes on, rather than which experiment it is.
MAY_CHANGE = {
    *("train.max_steps", "train.target_return", "train.eval_every", "train.eval_episodes"),
    *("train.checkpoint_seconds", "train.threads", "train.tensorboard", "train.single_process"),
    *("LocalExperience.num_actors", "LocalExperience.max_restarts", "LocalExperience.context"),
    *("OnPolicy.num_workers", "OnPolicy.context"),
    *("RayExperience.address", "RayExperience.actors_per_shard", "RayExperience.max_restarts"),
    *("RayExperience.write_steps", "RayExperience.prefetch", "RayExperience.patience"),
}

_DAMAGE = (
    *(AttributeError, KeyError, RuntimeError, SyntaxError, TypeError, ValueError),
    *(zipfile.BadZipFile, zlib.error),
)

Row = dict[str, float]


class RunFolder:
    """Reads and writes a run's files. Each is replaced whole, so a kill never leaves half."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()

    def __truediv__(self, name: str) -> Path:
        return self.path / name

    def require_run(self) -> None:
        """Raises `FormatError` unless the folder holds a run that this version can read."""
        if not (self / MARK).is_file():
            near = [str(mark.parent) for mark in self.path.parent.glob(f"*/{MARK}")]
            near += [str(mark.parent) for mark in self.path.glob(f"*/{MARK}")]
            raise FormatError(f"{self.path} is not a run folder{suggest(str(self.path), near)}")
        with _reading(self / MARK):
            found = self._read_mark()["format"]
        if found != FORMAT:
            raise FormatError(f"{self.path} has run format {found!r}; this alfbuf reads {FORMAT}")

    @contextlib.contextmanager
    def claim(self, config: str) -> Iterator[None]:
        """Holds the folder for a run of `config`. Refuses one that is live, or another's."""
        import fcntl  # not on Windows, where the other commands still work

        if (self / MARK).exists():
            self.require_run()
        else:
            for name in (CONFIG, OPERATIVE_CONFIG, METRICS, CHECKPOINT, SUMMARY):
                if (self / name).exists():
                    raise StateError(f"{self.path} is no run folder, yet has a {name}; use another")
        self.path.mkdir(parents=True, exist_ok=True)
        with open(self / ".lock", "w") as lock:
            try:
                fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # forked actors do not inherit it
            except (BlockingIOError, PermissionError):
                raise StateError(f"{self.path} is in use by a run that is still going") from None
            if (self / CHECKPOINT).exists() or (self / METRICS).exists():
                with _reading(self / CONFIG):
                    held = bindings_of((self / CONFIG).read_text(encoding="utf-8-sig"))
                self.require_same(held, config)
            yield

    def write_configs(self, config: str, operative_config: str) -> None:
        mark = {"format": FORMAT, "import_folders": configs.import_folders(config)}
        self._write_text(MARK, json.dumps(mark) + "\n")
        self._write_text(CONFIG, config)
        self._write_text(OPERATIVE_CONFIG, operative_config)

    def load_config(self) -> None:
        """Replaces gin's bindings with the run's."""
        self.require_run()
        with _reading(self / MARK):
            for folder in self._read_mark()["import_folders"]:
                configs.allow_imports_from(Path(folder))
        configs.load_config(self / CONFIG)

    def write_metrics(self, rows: list[Row]) -> None:
        text = io.StringIO()
        columns = dict.fromkeys(["env_steps", *(name for row in rows for name in row)])
        writer = csv.DictWriter(text, columns, lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
        self._write_text(METRICS, text.getvalue())

    def read_metrics(self) -> list[Row]:
        self.require_run()
        with _reading(self / METRICS), open(self / METRICS, encoding="utf-8-sig") as file:
            rows = [{k: float(v) for k, v in row.items() if v} for row in csv.DictReader(file)]
            return sorted(filter(None, rows), key=lambda row: row["env_steps"])

    def write_summary(self, summary: dict[str, Any]) -> None:
        self._write_text(SUMMARY, json.dumps(summary, indent=2) + "\n")

    def write_checkpoint(self, state: dict[str, Any]) -> None:
        with self._replacing(CHECKPOINT) as file:
            torch.save(state, file)

    @contextlib.contextmanager
    def reading_checkpoint(self) -> Iterator[dict[str, Any]]:
        """The mapped checkpoint. If it does not fit what it is loaded into, that is reported."""
        with _reading(self / CHECKPOINT):
            with zipfile.ZipFile(self / CHECKPOINT) as archive:
                if part := archive.testzip():  # torch.load reads no checksums
                    raise ValueError(f"the checksum of {part} is wrong")
            yield torch.load(self / CHECKPOINT, "cpu", weights_only=True, mmap=True)

    def tensorboard(self, first_step: int) -> Any:
        """A writer that voids what was logged from `first_step` on. None without TensorBoard."""
        if importlib.util.find_spec("tensorboard") is None:
            return None
        writer = importlib.import_module("torch.utils.tensorboard").SummaryWriter
        return writer(str((self / "tensorboard").resolve()), purge_step=first_step)

    def require_same(self, held: dict[str, str], config: str) -> None:
        """Raises `StateError` if `config` is another experiment than the bindings `held`."""
        given = bindings_of(config)
        for name in sorted((held.keys() | given.keys()) - MAY_CHANGE):
            there, here = held.get(name, "not set"), given.get(name, "not set")
            if there != here:
                raise StateError(
                    f"{self.path} holds a different experiment: {name} is {there} there, "
                    f"and {here} here; use another folder"
                )

    def _read_mark(self) -> Any:
        return json.loads((self / MARK).read_text(encoding="utf-8-sig"))

    def _write_text(self, name: str, text: str) -> None:
        with self._replacing(name) as file:
            file.write(text.encode())

    @contextlib.contextmanager
    def _replacing(self, name: str) -> Iterator[IO[bytes]]:
        partial = self / f".{name}.partial"
        try:
            with open(partial, "wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(self / name)
        finally:
            partial.unlink(missing_ok=True)


@contextlib.contextmanager
def _reading(file: Path) -> Iterator[None]:
    if not file.is_file():
        raise FormatError(f"{file.parent} has no {file.name}")
    try:
        yield
    except StateError:
        raise
    except (pickle.UnpicklingError, EOFError, OSError) as error:
        raise FormatError(f"cannot read {file}: {first_line(error)}") from None
    except _DAMAGE as error:
        cause = " ".join(str(error).split())[:300]
        raise FormatError(f"{file} is damaged, or is not this run's: {cause}") from None
