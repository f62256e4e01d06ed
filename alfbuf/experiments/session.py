"""One stretch of training: its progress bar, metrics and checkpoints."""

import logging
import math
import time
from collections.abc import Callable
from typing import Any, Self

from torch import nn
from tqdm import tqdm

from alfbuf.errors import WorkerError
from alfbuf.experiments.agents.agent import require_finite
from alfbuf.experiments.checkpoints import EXPERIENCE, reading_checkpoint
from alfbuf.experiments.clock import PARTS
from alfbuf.experiments.config import bindings_of
from alfbuf.experiments.devices import on_host
from alfbuf.experiments.environments import Evaluator
from alfbuf.experiments.run_files import BEST, EVENTS, METRICS
from alfbuf.experiments.run_folder import Row, RunFolder, printable, writing
from alfbuf.experiments.training_log import Means, TrainingLog

_logger = logging.getLogger("alfbuf")


class Progress(nn.Module):
    """The rows of metrics.csv, the time trained and the bindings, as a part of the checkpoint."""

    def __init__(self, config: str) -> None:
        super().__init__()
        self._bindings = bindings_of(config)
        self.rows: list[Row] = []
        self.seconds = 0.0
        self.time = dict.fromkeys(PARTS, 0.0)

    @property
    def last_steps(self) -> int:
        return int(self.rows[-1]["env_steps"]) if self.rows else 0

    def last(self, name: str) -> float:
        return self.rows[-1].get(name, -math.inf) if self.rows else -math.inf

    def get_extra_state(self) -> dict[str, Any]:
        times = {"seconds": self.seconds, "time": self.time}
        return {"rows": self.rows, **times, "bindings": self._bindings}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.rows, self.seconds = state["rows"], state["seconds"]
        self.time = {part: state.get("time", {}).get(part, 0.0) for part in PARTS}


def best_return(folder: RunFolder) -> float:
    """The evaluation that won best.pt its place. After a kill, it may postdate the checkpoint."""
    if not (folder / BEST).exists():
        return -math.inf
    with reading_checkpoint(folder / BEST) as state:
        return float(state["progress._extra_state"]["rows"][-1]["eval_return"])


class Session:
    """Steps a learner, and records it. Leaving the block ends its actors, and saves.

    Args:
        model: a `Learner`, with its `Progress` as ``progress``.
        best: the return that an evaluation must reach to replace best.pt.
    """

    def __init__(
        self,
        folder: RunFolder,
        model: Any,
        max_steps: int,
        best: float,
        tensorboard: bool,
        is_stopped: Callable[[], bool],
    ) -> None:
        self._folder = folder
        self._model = model
        self._max_steps = max_steps
        self._best = best
        self._is_stopped = is_stopped
        self._progress: Progress = model.progress
        self._earlier_time = self._progress.time
        self._since_evaluation = Means(model.totals)
        self._since_log = Means(model.totals)
        steps = model.totals.steps
        folder.remove_summary()
        if (folder / METRICS).exists():
            folder.write_metrics(self._progress.rows)  # drops the rows after the checkpoint
        self._log = TrainingLog(folder, steps)
        self._events = folder.tensorboard(steps + 1) if tensorboard else None
        self._bar = tqdm(total=max_steps, initial=steps, unit="step", mininterval=1)
        self._saved_at = time.monotonic()
        self._began_at = self._saved_at - self._progress.seconds

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        self._bar.close()
        self._model.close()
        if (
            error is None
            and self._model.totals.steps >= self._max_steps
            and not self._model.updates
        ):
            _logger.warning(
                "the run made no update: it ended before the limiter's min_size, or before the "
                "buffer held a whole sample"
            )
        is_lost = isinstance(error, WorkerError)  # any other error may have cut an update short
        is_signalled = is_lost and self._is_stopped()  # the signal hit the workers too
        try:
            if error is None or is_signalled or (is_lost and self._model.updates):
                self._save()
        finally:
            self._model.release()
        return is_signalled

    def step(self) -> int:
        """One step of the learner. Returns the env steps so far."""
        with self._model.clock.timing("learner"):
            metrics = {str(name): float(value) for name, value in self._model.step().items()}
        self._since_evaluation.add(metrics)
        self._since_log.add(metrics)
        steps: int = self._model.totals.steps
        self._bar.update(min(steps, self._max_steps) - self._bar.n)
        return steps

    def log_every(self, env_steps: int) -> None:
        """Adds a row to the training log, if the run has passed a multiple of `env_steps`."""
        if self._model.totals.steps // env_steps > self._since_log.since.steps // env_steps:
            row = _joined(self._counts(), self._since_log.take(self._model.totals))
            self._log.add(row)
            self._add_event("training/", row)

    def evaluate(self, evaluator: Evaluator, episodes: int, is_timed: bool) -> None:
        """Adds a row to metrics.csv, and keeps the agent if none has done better."""
        measured = self._counts()
        means = self._since_evaluation.take(self._model.totals)
        with self._model.clock.timing("evaluation"):
            policy = self._model.host_policy(True)
            eval_return = evaluator.mean_return(policy, range(episodes), self._is_stopped)
        if eval_return is None:
            return
        measured |= {"eval_return": eval_return, **evaluator.successes}
        if is_timed:
            measured["seconds"] = round(time.monotonic() - self._began_at, 2)
        row = _joined(measured, means)
        self._progress.rows.append(row)
        self._folder.write_metrics(self._progress.rows)
        self._bar.set_postfix(eval_return=eval_return, refresh=False)
        self._add_event("", row)
        if eval_return >= self._best:
            self._save_best()
            self._best = eval_return

    def save_every(self, seconds: float) -> None:
        if time.monotonic() - self._saved_at >= seconds:
            self._save()

    def _counts(self) -> Row:
        model = self._model
        return {"env_steps": model.totals.steps, "updates": model.updates, **model.gauges()}

    def _add_event(self, prefix: str, row: Row) -> None:
        if self._events:
            tagged = {prefix + printable(name): value for name, value in row.items()}
            with writing(self._folder / EVENTS):
                self._events.add(tagged, int(row["env_steps"]))

    def _save(self) -> None:
        self._prepare_to_save()
        with self._model.clock.timing("checkpoints"), self._model.frozen():
            self._folder.write_checkpoint(on_host(self._model.state_dict()))
        self._saved_at = time.monotonic()

    def _save_best(self) -> None:
        """As `_save`, without the buffer. So it is quick, and the actors need not stop."""
        self._prepare_to_save()
        with self._model.clock.timing("checkpoints"):
            state = {"_extra_state": self._model.get_extra_state()}
            for name, part in self._model.named_children():
                if name != EXPERIENCE:
                    state |= part.state_dict(prefix=f"{name}.")
            self._folder.write_checkpoint(on_host(state), BEST)

    def _prepare_to_save(self) -> None:
        for name, weight in self._model.agent.named_parameters():
            require_finite(f"the weight {name}", weight)
        self._progress.seconds = time.monotonic() - self._began_at
        spent = self._model.seconds
        self._progress.time = {part: self._earlier_time[part] + spent[part] for part in PARTS}


def _joined(measured: Row, means: Row) -> Row:
    """What the loop measured comes first, and no metric of the agent can replace it."""
    return measured | means | measured
