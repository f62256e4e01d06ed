"""The training loop."""

import collections
import logging
import math
import signal
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any, Self

import gin
import torch
from torch import nn
from tqdm import tqdm

from alfbuf import engine
from alfbuf.envs.seeds import derive_seed, seed_process
from alfbuf.errors import ConfigError, WorkerError
from alfbuf.experiments.agents.agent import require_finite
from alfbuf.experiments.bindings import config_text, operative_config_text, unwritable, was_called
from alfbuf.experiments.clock import PARTS
from alfbuf.experiments.config import bindings_of, configurable, require_positive
from alfbuf.experiments.devices import on_host, usable_device
from alfbuf.experiments.environments import Env, Evaluator, make_env
from alfbuf.experiments.learners import OffPolicy
from alfbuf.experiments.recording import record
from alfbuf.experiments.run_folder import (
    CHECKPOINT,
    EVENTS,
    MAY_CHANGE,
    METRICS,
    Row,
    RunFolder,
    printable,
    reading,
    writing,
)
from alfbuf.experiments.wrappers import why_evaluation_differs
from alfbuf.system.choice import why_not_shared
from alfbuf.system.processes import STOP_SIGNALS

# Evaluations in training use the seeds from 0, and decide when to stop. The score uses these.
SCORE_SEEDS_FROM, SCORE_EPISODES = 1_000_000, 20

# A score does not depend on these, unless the transforms normalise.
_REPLAY_PARTS = {"OffPolicy.selector", "OffPolicy.transforms", "OffPolicy.limiter"}

_logger = logging.getLogger("alfbuf")


class Progress(nn.Module):
    """The rows of metrics.csv, the time trained and the bindings, as a part of the checkpoint."""

    def __init__(self, config: str) -> None:
        super().__init__()
        self._bindings = bindings_of(config)
        self.rows: list[Row] = []
        self.seconds, self.time = 0.0, dict.fromkeys(PARTS, 0.0)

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


@configurable
def train(
    root_dir: str | Path,
    learner: Callable[..., Any] = OffPolicy,
    seed: int = 0,
    max_steps: int = 1_000_000,
    target_return: float | None = None,
    eval_every: int = 5000,
    eval_episodes: int = 20,
    checkpoint_seconds: float = 60.0,
    single_process: bool = False,
    threads: int = 1,
    tensorboard: bool = True,
    device: str = "cpu",
    target_success: float | None = None,
) -> dict[str, Any] | None:
    """Runs the experiment that gin holds, or resumes it.

    Args:
        root_dir: the run folder.
        learner: `OffPolicy` or `OnPolicy`.
        max_steps: training stops after this many env steps,
        target_return: or when an evaluation gives at least this.
        eval_every: the env steps from one evaluation, and row of metrics, to the next.
        checkpoint_seconds: the training time from one checkpoint to the next.
        single_process: act and learn in turn, so that a seed always gives the same metrics.
        threads: for torch in this process.
        tensorboard: whether to log there too, if it is installed.
        device: of the agent and its batches. The buffer, actors and evaluations use the host,
            and a checkpoint opens on any machine.
        target_success: stops training when this share of an evaluation's episodes end with
            ``info["is_success"]``.

    Returns:
        What it wrote to summary.json, or None if Ctrl-C, SIGTERM or SIGHUP ended it first.
    """
    require_positive("train", max_steps=max_steps, threads=threads)
    require_positive("train", eval_every=eval_every, eval_episodes=eval_episodes)
    if seed < 0:
        raise ConfigError(f"train.seed must be at least 0, got {seed}")
    place = usable_device(device)
    if names := unwritable():
        _logger.warning(
            "config.gin cannot hold the value of %s: bind a literal, a @reference or a "
            "gin.constant, or the run folder will not be enough to score or resume the run",
            ", ".join(names),
        )
    torch.set_num_threads(threads)
    seed_process(derive_seed(seed))
    folder = RunFolder(root_dir)
    if folder.keep_storage():
        _logger.warning("this run began with no codec, and goes on with none")
    config = config_text()
    with (
        _catching_signals() as is_stopped,
        closing(make_env()) as env,
        _claiming(folder, config, env),
        closing(Evaluator()) as evaluator,
    ):
        model = learner(env)
        model.move_to(place)
        if obstacle := why_not_shared():
            _logger.warning("collecting in this one process, since %s", obstacle)
        model.prepare(folder.path, single_process or bool(obstacle))
        progress = model.progress = Progress(config)
        if (folder / CHECKPOINT).exists():
            with folder.reading_checkpoint() as state:
                # The checkpoint's own record, since config.gin may have been edited.
                folder.require_same(state["progress._extra_state"]["bindings"], config)
                model.load_state_dict(state)
            del state  # or its file would stay on the disk when it is replaced
            _logger.info("resuming %s from %d env steps", folder.path, model.totals.steps)
        folder.write_configs(config, operative_config_text())
        _warn_of_idle_bindings(config)

        def has_reached_target() -> bool:
            targets = {"eval_return": target_return, "eval_success": target_success}
            return any(
                goal is not None and progress.last(name) >= goal for name, goal in targets.items()
            )

        def is_done() -> bool:
            return has_reached_target() or progress.last_steps >= max_steps

        if not (is_done() or is_stopped()):
            seed_process(derive_seed(seed, model.totals.steps, 1))
            with _Session(folder, model, max_steps, tensorboard, is_stopped) as session:
                model.start(seed)
                while not (is_done() or is_stopped()):
                    due = min((progress.last_steps // eval_every + 1) * eval_every, max_steps)
                    if session.step() >= due:
                        session.log(evaluator, eval_episodes, is_timed=not single_process)
                        if target_success is not None and not (evaluator.successes or is_stopped()):
                            raise ConfigError(
                                "train.target_success needs an env whose info has 'is_success'"
                            )
                    session.save_every(checkpoint_seconds)
        eval_return = evaluator.mean_return(
            model.host_policy(True), _score_seeds(SCORE_EPISODES), is_stopped
        )
        if eval_return is None:
            if (folder / CHECKPOINT).exists():
                _logger.info("saved at %d env steps; the same command resumes", model.totals.steps)
            return None
        summary = {
            "eval_return": eval_return,
            **evaluator.successes,
            "env_steps": model.totals.steps,
            "seconds": round(progress.seconds, 2),
            "time": {part: round(seconds, 2) for part, seconds in progress.time.items()},
            "updates": model.updates,
            "reached_target": has_reached_target(),
            "kernels": engine.NAME,
        }
        folder.write_summary(summary)
        return summary


def score(
    root_dir: str | Path, episodes: int = SCORE_EPISODES, video: str | Path | None = None
) -> dict[str, Any]:
    """The mean return of a checkpoint's greedy policy. Replaces gin's bindings with the run's.

    Args:
        video: a file, such as ``episode.mp4``, that gets the episode of the first seed.
    """
    require_positive("score", episodes=episodes)
    folder = RunFolder(root_dir)
    folder.require_run()
    with folder.reading_checkpoint() as state:
        folder.require_config_of(state)
    folder.load_config()
    with closing(make_env()) as env, closing(Evaluator()) as evaluator:
        model = gin.get_bindings("alfbuf.train").get("learner", OffPolicy)(env)
        needless = _REPLAY_PARTS - ({"OffPolicy.transforms"} if "scaler.mean" in state else set())
        if lost := sorted(filter(was_called, folder.left_out() - needless)):
            raise ConfigError(
                f"{folder.path} cannot be scored: its config.gin lacks the value of "
                f"{printable(', '.join(lost))}, which was bound from Python"
            )
        with reading(folder / CHECKPOINT):
            for name, part in model.named_children():  # the agent, and any scaler
                own = {k.partition(".")[2]: v for k, v in state.items() if k.startswith(f"{name}.")}
                part.load_state_dict(own)
            env_steps = state["_extra_state"]["steps"]
        if video is not None:
            record(model.policy(True), SCORE_SEEDS_FROM, video)
        eval_return = evaluator.mean_return(model.policy(True), _score_seeds(episodes))
    scores = {"eval_return": eval_return, **evaluator.successes}
    return {**scores, "episodes": episodes, "env_steps": env_steps}


def _claiming(folder: RunFolder, config: str, env: Env) -> AbstractContextManager[None]:
    """`RunFolder.claim`, unless a new run would be scored on other numbers than it trains on."""
    if reason := why_evaluation_differs(env):
        if not (folder / CHECKPOINT).exists():
            raise ConfigError(reason)
        # A stored run cannot change its env, and must still resume.
        _logger.warning("this run goes on as it began, but a new one would be refused: %s", reason)
    return folder.claim(config)


def _score_seeds(episodes: int) -> range:
    return range(SCORE_SEEDS_FROM, SCORE_SEEDS_FROM + episodes)


class _Session:
    """One stretch of training: its progress bar, metrics and checkpoints."""

    def __init__(
        self,
        folder: RunFolder,
        model: Any,
        max_steps: int,
        tensorboard: bool,
        is_stopped: Callable[[], bool],
    ) -> None:
        self._folder, self._model, self._is_stopped = folder, model, is_stopped
        self._progress: Progress = model.progress
        self._earlier_time = self._progress.time
        self._logged, self._max_steps = model.totals, max_steps
        self._metrics: dict[str, list[float]] = collections.defaultdict(list)
        folder.remove_summary()
        if (folder / METRICS).exists():
            folder.write_metrics(self._progress.rows)  # drops the rows after the checkpoint
        self._writer = folder.tensorboard(self._progress.last_steps + 1) if tensorboard else None
        self._bar = tqdm(total=max_steps, initial=model.totals.steps, unit="step", mininterval=1)
        self._saved_at = time.monotonic()
        self._began_at = self._saved_at - self._progress.seconds

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        self._bar.close()
        self._model.close()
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
            metrics = self._model.step()
        for name, value in metrics.items():
            self._metrics[str(name)].append(float(value))
        steps: int = self._model.totals.steps
        self._bar.update(min(steps, self._max_steps) - self._bar.n)
        return steps

    def log(self, evaluator: Evaluator, episodes: int, is_timed: bool) -> None:
        """Evaluates, and adds a row of metrics: the means since the row before."""
        model, totals = self._model, self._model.totals
        row = {"env_steps": totals.steps, "updates": model.updates, **model.gauges()}
        with model.clock.timing("evaluation"):
            policy = model.host_policy(True)
            eval_return = evaluator.mean_return(policy, range(episodes), self._is_stopped)
        if eval_return is None:
            return
        row |= {"eval_return": eval_return, **evaluator.successes}
        if ended := totals.episodes - self._logged.episodes:
            row["train_return"] = (totals.return_sum - self._logged.return_sum) / ended
        if is_timed:
            row["seconds"] = round(time.monotonic() - self._began_at, 2)
        row = row | {name: statistics.fmean(values) for name, values in self._metrics.items()} | row
        self._logged = totals
        self._metrics.clear()
        self._progress.rows.append(row)
        self._folder.write_metrics(self._progress.rows)
        self._bar.set_postfix(eval_return=eval_return, refresh=False)
        if self._writer:
            with writing(self._folder / EVENTS):
                self._writer.add({printable(name): row[name] for name in row}, totals.steps)

    def save_every(self, seconds: float) -> None:
        if time.monotonic() - self._saved_at >= seconds:
            self._save()

    def _save(self) -> None:
        for name, weight in self._model.agent.named_parameters():
            require_finite(f"the weight {name}", weight)
        self._progress.seconds = time.monotonic() - self._began_at
        spent = self._model.seconds
        self._progress.time = {part: self._earlier_time[part] + spent[part] for part in PARTS}
        with self._model.clock.timing("checkpoints"), self._model.frozen():
            self._folder.write_checkpoint(on_host(self._model.state_dict()))
        self._saved_at = time.monotonic()


@contextmanager
def _catching_signals() -> Iterator[Callable[[], bool]]:
    """Gives a test for whether a signal to stop has come. Another Ctrl-C then acts at once."""
    caught_at: list[float] = []

    def catch(number: int, frame: object) -> None:
        caught_at.append(time.monotonic())
        # A wrapper, such as timeout, can deliver one signal twice.
        if number == signal.SIGINT and caught_at[-1] - caught_at[0] > 1:
            raise KeyboardInterrupt

    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in STOP_SIGNALS:
                if number.name == "SIGHUP" and signal.getsignal(number) == signal.SIG_IGN:
                    continue  # under nohup
                stack.callback(signal.signal, number, signal.signal(number, catch))
        yield lambda: bool(caught_at)


def _warn_of_idle_bindings(config: str) -> None:
    used = bindings_of(operative_config_text()).keys() | MAY_CHANGE
    unscoped = {name.rpartition("/")[2] for name in used}
    if idle := sorted(bindings_of(config).keys() - used - unscoped):
        _logger.warning("nothing has used %s", ", ".join(idle))
