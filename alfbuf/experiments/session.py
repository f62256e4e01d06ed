"""The training that one call of `train` does, with its progress bar, metrics and checkpoints."""

import logging
import math
import time
from collections.abc import Callable
from typing import Self, SupportsFloat

import torch
from torch import nn
from tqdm import tqdm

from alfbuf.errors import InvalidValueError, WorkerError
from alfbuf.experiments.agents.agent import Metrics, require_finite
from alfbuf.experiments.checkpoints import (
    COUNTS_KEY,
    EXPERIENCE,
    PROGRESS_KEY,
    StateDict,
    reading_checkpoint,
)
from alfbuf.experiments.clock import ACTIVITIES
from alfbuf.experiments.config import bindings_of
from alfbuf.experiments.devices import on_host
from alfbuf.experiments.environments import Evaluator
from alfbuf.experiments.file_errors import writing
from alfbuf.experiments.learners import Learner
from alfbuf.experiments.messages import printable
from alfbuf.experiments.run_files import BEST, EVENTS, METRICS, SUMMARY
from alfbuf.experiments.run_folder import MetricRow, RunFolder
from alfbuf.experiments.training_log import MetricWindow, TrainingLog

# The columns that the run itself measures. No metric of the agent may take one of these names.
_RESERVED_METRICS = {
    "env_steps",
    "updates",
    "seconds",
    "eval_return",
    "eval_success",
    "train_return",
    "buffer_fill",
    "replay_ratio",
}

_logger = logging.getLogger("alfbuf")


class Progress(nn.Module):
    """A run's history. It is a submodule of the learner, so that the checkpoint holds it.

    The checkpoint also gets the bindings of `config`, to tell later if config.gin was edited.

    Attributes:
        rows: the rows of metrics.csv, one for each evaluation.
        seconds: the time that the run had trained when it was last saved.
        seconds_by_activity: how that time was spent, for each of `ACTIVITIES`.
    """

    def __init__(self, config: str) -> None:
        super().__init__()
        self._bindings = bindings_of(config)
        self.rows: list[MetricRow] = []
        self.seconds = 0.0
        self.seconds_by_activity = dict.fromkeys(ACTIVITIES, 0.0)

    @property
    def steps_at_last_evaluation(self) -> int:
        return int(self.rows[-1]["env_steps"]) if self.rows else 0

    def has_reached(self, metric: str, target: float | None) -> bool:
        """Returns whether there is a `target`, and the last evaluation's `metric` reached it."""
        last_row = self.rows[-1] if self.rows else {}
        return target is not None and last_row.get(metric, -math.inf) >= target

    def get_extra_state(self) -> StateDict:
        return {
            "rows": self.rows,
            "seconds": self.seconds,
            "time": self.seconds_by_activity,
            "bindings": self._bindings,
        }

    def set_extra_state(self, state: StateDict) -> None:
        self.rows = state["rows"]
        self.seconds = state["seconds"]
        stored_times = state.get("time", {})
        self.seconds_by_activity = {name: stored_times.get(name, 0.0) for name in ACTIVITIES}


def read_best_return(folder: RunFolder) -> float:
    """Returns the ``eval_return`` of the agent in best.pt, or minus infinity if there is none.

    After a kill, best.pt may be newer than the checkpoint, whose rows then lack this return.
    """
    if not (folder / BEST).exists():
        return -math.inf
    with reading_checkpoint(folder / BEST) as state:
        return float(state[PROGRESS_KEY]["rows"][-1]["eval_return"])


def _as_float(name: str, value: SupportsFloat) -> float:
    """Returns the value of the agent's metric `name`, or raises if it is not one number."""
    if isinstance(value, torch.Tensor):
        value = value.detach()  # torch warns if a tensor that needs a gradient becomes a float.
    try:
        return float(value)
    except (TypeError, ValueError, RuntimeError) as error:
        shape = tuple(getattr(value, "shape", ()))
        got = f"the shape {shape}: return its mean" if shape else type(value).__name__
        raise InvalidValueError(
            f"the agent's metric {name!r} must be one number, got {got}"
        ) from error


class Session:
    """Steps a learner, and records what happens. Leaving its block ends the actors, and saves.

    Making one removes the summary, and the metrics that a killed run logged after its checkpoint.

    Args:
        folder: the run folder, which the caller has claimed.
        learner: the learner, with any checkpoint loaded.
        progress: the run's history, which is also ``learner.progress``.
        max_steps: the env steps at which the progress bar is full.
        best_return: the return that an evaluation must reach to replace best.pt.
        tensorboard: whether to log there too, if it is installed.
        is_stopped: tells whether a signal has asked the run to stop.
    """

    def __init__(
        self,
        folder: RunFolder,
        learner: Learner,
        progress: Progress,
        *,
        max_steps: int,
        best_return: float,
        tensorboard: bool,
        is_stopped: Callable[[], bool],
    ) -> None:
        self._folder = folder
        self._learner = learner
        self._progress = progress
        self._max_steps = max_steps
        self._best_return = best_return
        self._is_stopped = is_stopped
        self._earlier_seconds_by_activity = progress.seconds_by_activity
        self._since_evaluation = MetricWindow(learner.totals)
        self._since_log = MetricWindow(learner.totals)
        self._ignored_metrics: set[str] = set()

        steps = learner.totals.steps
        folder.remove(SUMMARY)
        if (folder / METRICS).exists():
            folder.write_metrics(progress.rows)
        self._training_log = TrainingLog(folder, steps)
        self._events = folder.open_tensorboard(steps + 1) if tensorboard else None
        self._bar = tqdm(total=max_steps, initial=steps, unit="step", mininterval=1)
        self._saved_at = time.monotonic()
        # This is when the run would have begun, had it never been stopped.
        self._began_at = self._saved_at - progress.seconds

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_class: object, error: BaseException | None, traceback: object) -> bool:
        """Saves unless the error may have cut an update short.

        A signal to the whole process group ends the workers too. That is an ordinary stop, so the
        `WorkerError` that it causes is suppressed.
        """
        learner = self._learner
        self._bar.close()
        learner.close()
        if error is None and learner.totals.steps >= self._max_steps and not learner.updates:
            _logger.warning(
                "the run made no update: it ended before the limiter's min_size, or before the "
                "buffer held a whole sample"
            )
        lost_a_worker = isinstance(error, WorkerError)
        signal_ended_a_worker = lost_a_worker and self._is_stopped()
        try:
            if error is None or signal_ended_a_worker or (lost_a_worker and learner.updates):
                self._save_checkpoint()
        finally:
            learner.release()
        return signal_ended_a_worker

    def step(self) -> int:
        """Takes one step of the learner, and returns the run's env steps so far."""
        with self._learner.clock.timing("learner"):
            metrics = self._as_loggable(self._learner.step())
        self._since_evaluation.add(metrics)
        self._since_log.add(metrics)
        steps = self._learner.totals.steps
        self._bar.update(min(steps, self._max_steps) - self._bar.n)
        return steps

    def log_if_due(self, log_every: int) -> None:
        """Adds a row to training.jsonl if the env steps have passed a multiple of `log_every`."""
        if self._learner.totals.steps // log_every > self._since_log.start.steps // log_every:
            row = self._current_metrics() | self._since_log.take_means(self._learner.totals)
            self._training_log.add(row)
            self._log_to_tensorboard(row, prefix="training/")

    def evaluate(self, evaluator: Evaluator, episodes: int, with_seconds: bool) -> None:
        """Scores the greedy policy, adds a row to metrics.csv, and saves best.pt if none beat it.

        If a signal cuts the evaluation short, nothing is recorded.
        """
        row = self._current_metrics()
        means = self._since_evaluation.take_means(self._learner.totals)
        with self._learner.clock.timing("evaluation"):
            policy = self._learner.host_policy(greedy=True)
            eval_return = evaluator.mean_return(policy, range(episodes), self._is_stopped)
        if eval_return is None:
            return
        row["eval_return"] = eval_return
        row |= evaluator.success_metrics
        if with_seconds:
            row["seconds"] = round(time.monotonic() - self._began_at, 2)
        row |= means

        self._progress.rows.append(row)
        self._folder.write_metrics(self._progress.rows)
        self._bar.set_postfix(eval_return=eval_return, refresh=False)
        self._log_to_tensorboard(row, prefix="")
        if eval_return >= self._best_return:
            self._save_best()
            self._best_return = eval_return

    def save_if_due(self, checkpoint_seconds: float) -> None:
        """Writes checkpoint.pt if `checkpoint_seconds` have passed since it was last written."""
        if time.monotonic() - self._saved_at >= checkpoint_seconds:
            self._save_checkpoint()

    def _as_loggable(self, agent_metrics: Metrics) -> Metrics:
        """Returns the metrics as floats by name. A reserved name is dropped, with one warning."""
        metrics = {}
        for key, value in agent_metrics.items():
            name = str(key)
            if name not in _RESERVED_METRICS:
                metrics[name] = _as_float(name, value)
            elif name not in self._ignored_metrics:
                self._ignored_metrics.add(name)
                _logger.warning(
                    "the agent's metric %r is not logged, because the run has a column of that "
                    "name: rename it",
                    name,
                )
        return metrics

    def _current_metrics(self) -> MetricRow:
        learner = self._learner
        counts: MetricRow = {"env_steps": learner.totals.steps, "updates": learner.updates}
        return counts | learner.status_metrics()

    def _log_to_tensorboard(self, row: MetricRow, prefix: str) -> None:
        if self._events:
            scalars = {prefix + printable(name): value for name, value in row.items()}
            with writing(self._folder / EVENTS):
                self._events.add(scalars, int(row["env_steps"]))

    def _save_checkpoint(self) -> None:
        self._require_finite_weights()
        self._record_times()
        with self._learner.clock.timing("checkpoints"), self._learner.frozen():
            self._folder.write_checkpoint(on_host(self._learner.state_dict()))
        self._saved_at = time.monotonic()

    def _save_best(self) -> None:
        """Writes best.pt. It has no buffer, so this is quick and the actors need not stop."""
        self._require_finite_weights()
        self._record_times()
        with self._learner.clock.timing("checkpoints"):
            state = {COUNTS_KEY: self._learner.get_extra_state()}
            for name, child in self._learner.named_children():
                if name != EXPERIENCE:
                    state |= child.state_dict(prefix=f"{name}.")
            self._folder.write_checkpoint(on_host(state), BEST)

    def _require_finite_weights(self) -> None:
        for name, weight in self._learner.agent.named_parameters():
            require_finite(f"the weight {name}", weight)

    def _record_times(self) -> None:
        """Brings the times in `Progress` up to date, by adding this session's to the earlier."""
        self._progress.seconds = time.monotonic() - self._began_at
        earlier = self._earlier_seconds_by_activity
        spent = self._learner.seconds_by_activity
        self._progress.seconds_by_activity = {
            name: earlier[name] + spent[name] for name in ACTIVITIES
        }
