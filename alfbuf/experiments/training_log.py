"""What training measures between evaluations."""

import collections
import contextlib
import json
import math
import statistics
from collections.abc import Mapping

from alfbuf.collect.acting import Totals
from alfbuf.experiments.run_files import TRAINING_LOG
from alfbuf.experiments.run_folder import Row, RunFolder, writing


class Means:
    """The means of the agent's metrics, and of the episodes' returns, since they were last taken.

    Attributes:
        since: the run's totals at that time.
    """

    def __init__(self, since: Totals) -> None:
        self.since = since
        self._metrics: dict[str, list[float]] = collections.defaultdict(list)

    def add(self, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items():
            self._metrics[name].append(value)

    def take(self, totals: Totals) -> Row:
        row = {}
        if ended := totals.episodes - self.since.episodes:
            row["train_return"] = (totals.return_sum - self.since.return_sum) / ended
        for name, values in self._metrics.items():
            row.setdefault(name, statistics.fmean(values))
        self.since = totals
        self._metrics.clear()
        return row


class TrainingLog:
    """A file with one JSON object a line. It grows at its end, so a row costs little.

    Opening it drops the rows after `env_steps`, which a resumed run is about to make again.
    """

    def __init__(self, folder: RunFolder, env_steps: int) -> None:
        self._file = folder / TRAINING_LOG
        kept = []
        with writing(self._file):
            lines = self._file.read_bytes().splitlines() if self._file.exists() else []
        for line in lines:
            with contextlib.suppress(ValueError, KeyError, TypeError):  # a kill can cut a line
                if (row := json.loads(line))["env_steps"] <= env_steps:
                    kept.append(row)
        folder.write_text(TRAINING_LOG, "".join(map(_as_line, kept)))

    def add(self, row: Row) -> None:
        with writing(self._file), open(self._file, "ab") as file:
            file.write(_as_line(row).encode())


def _as_line(row: Row) -> str:
    """JSON has no NaN or infinity, so those are null."""
    finite = {name: it if it is None or math.isfinite(it) else None for name, it in row.items()}
    return json.dumps(finite) + "\n"
