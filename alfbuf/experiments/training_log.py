"""What training measures between evaluations, and the file training.jsonl that holds it."""

import collections
import contextlib
import json
import math
import statistics
from collections.abc import Mapping

from alfbuf.collect.acting import Totals
from alfbuf.experiments.file_errors import writing
from alfbuf.experiments.run_files import TRAINING_LOG
from alfbuf.experiments.run_folder import MetricRow, RunFolder


class MetricWindow:
    """Collects the agent's metrics over a stretch of training, to report their means.

    Attributes:
        start: the run's totals when the stretch began.
    """

    def __init__(self, start: Totals) -> None:
        self.start = start
        self._values: dict[str, list[float]] = collections.defaultdict(list)

    def add(self, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items():
            self._values[name].append(value)

    def take_means(self, totals: Totals) -> MetricRow:
        """Returns the means of the stretch that ends at `totals`, and begins the next stretch.

        If any episodes ended in it, their mean return is there too, as ``train_return``.
        """
        means = {}
        episodes = totals.episodes - self.start.episodes
        if episodes:
            means["train_return"] = (totals.return_sum - self.start.return_sum) / episodes
        for name, values in self._values.items():
            means[name] = statistics.fmean(values)
        self.start = totals
        self._values.clear()
        return means


class TrainingLog:
    """A file with one JSON object a line. Rows are appended, so each costs little.

    Opening it drops the rows after `env_steps`, which a resumed run is about to make again.
    """

    def __init__(self, folder: RunFolder, env_steps: int) -> None:
        self._file = folder / TRAINING_LOG
        with writing(self._file):
            lines = self._file.read_bytes().splitlines() if self._file.exists() else []
        kept_rows = []
        for line in lines:
            with contextlib.suppress(ValueError, KeyError, TypeError):  # A kill can cut a line.
                row = json.loads(line)
                if row["env_steps"] <= env_steps:
                    kept_rows.append(row)
        folder.write_text(TRAINING_LOG, "".join(_as_line(row) for row in kept_rows))

    def add(self, row: MetricRow) -> None:
        with writing(self._file), open(self._file, "ab") as file:
            file.write(_as_line(row).encode())


def _as_line(row: Mapping[str, float | None]) -> str:
    """Returns `row` as a line of JSON, with null in place of NaN and infinity, which JSON lacks."""
    values = dict(row)
    for name, value in row.items():
        if value is not None and not math.isfinite(value):
            values[name] = None
    return json.dumps(values) + "\n"
