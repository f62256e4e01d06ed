"""`train`, which runs or resumes an experiment, and `score`, which evaluates one."""

import dataclasses
import logging
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import torch

from alfbuf import engine
from alfbuf.envs.seeds import derive_seed, seed_process
from alfbuf.errors import ConfigError
from alfbuf.experiments.bindings import (
    config_text,
    operative_config_text,
    unbind_codec,
    unwritable_bindings,
)
from alfbuf.experiments.checkpoints import PROGRESS_KEY, reading_checkpoint
from alfbuf.experiments.comparing import MAY_CHANGE
from alfbuf.experiments.config import bindings_of, without_scope
from alfbuf.experiments.configurables import configurable, require_positive
from alfbuf.experiments.devices import usable_device
from alfbuf.experiments.environments import Env, Evaluator, make_env
from alfbuf.experiments.learners import LEARNER_SEED_STREAM, Learner, OffPolicy
from alfbuf.experiments.recording import record_episode
from alfbuf.experiments.run_files import BEST, CHECKPOINT
from alfbuf.experiments.run_folder import RunFolder
from alfbuf.experiments.session import Progress, Session, read_best_return
from alfbuf.experiments.trained import load_learner
from alfbuf.experiments.wrappers import why_evaluation_differs
from alfbuf.system.choice import why_not_shared
from alfbuf.system.processes import STOP_SIGNALS
from alfbuf.typing import Json

# Evaluations during training use env seeds from 0, and decide when to stop. A run's score uses
# other seeds, so that stopping at a lucky evaluation does not flatter it.
SCORE_SEEDS_FROM = 1_000_000
SCORE_EPISODES = 20

# A wrapper such as `timeout` can deliver one signal twice. Only a later Ctrl-C is a second one.
_SECOND_CTRL_C_SECONDS = 1

_logger = logging.getLogger("alfbuf")


@configurable
def train(
    root_dir: str | Path,
    learner: Callable[[Env], Learner] = OffPolicy,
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
    log_every: int = 1000,
) -> dict[str, Any] | None:
    """Runs the experiment that gin's bindings describe, or resumes it from its checkpoint.

    Args:
        root_dir: the run folder. It is made if it does not exist.
        learner: `OffPolicy` or `OnPolicy`.
        seed: seeds the agent's first weights, the envs and the random choices of training.
        max_steps: training stops once the envs have taken at least this many steps. It finishes a
            rollout, and actors go on during the last evaluation, so there may be more.
        target_return: training also stops when an evaluation's mean return is at least this.
        eval_every: the env steps between evaluations. Each adds a row to metrics.csv.
        eval_episodes: the episodes in each of those evaluations.
        checkpoint_seconds: the training time between checkpoints.
        single_process: whether to act and learn in turn in this process, so that a seed always
            gives the same metrics.
        threads: the threads that torch may use in this process.
        tensorboard: whether to log to TensorBoard too, if it is installed.
        device: where the agent and its batches are. The buffer, the actors and the evaluations use
            the host, and a checkpoint opens on any machine.
        target_success: training also stops when this share of an evaluation's episodes end with
            a true ``info["is_success"]``.
        log_every: the env steps between rows of training.jsonl.

    Returns:
        The dict that it wrote to summary.json, or None if Ctrl-C, SIGTERM or SIGHUP came first.

    Raises:
        ConfigError: if a setting is out of range, or the settings do not fit together.
        StateError: if the folder is in use or holds another experiment, or if a loss or a weight
            is not finite.
        FormatError: if a file that is needed to resume is damaged.
        NoSpaceError: if the disk is full.
        WorkerError: if an actor or an env's worker fails, and is not restarted.
    """
    require_positive("train", max_steps=max_steps, threads=threads, eval_every=eval_every)
    require_positive("train", eval_episodes=eval_episodes, log_every=log_every)
    if seed < 0:
        raise ConfigError(f"train.seed must be at least 0, got {seed}")
    agent_device = usable_device(device)
    schedule = _Schedule(
        max_steps=max_steps,
        target_return=target_return,
        target_success=target_success,
        eval_every=eval_every,
        eval_episodes=eval_episodes,
        log_every=log_every,
        checkpoint_seconds=checkpoint_seconds,
        logs_seconds=not single_process,
    )
    _warn_of_unwritable_bindings()
    torch.set_num_threads(threads)
    seed_process(derive_seed(seed))
    folder = RunFolder(root_dir)
    # A buffer that was saved uncompressed cannot be loaded into one that compresses.
    if folder.began_without_codec() and unbind_codec():
        _logger.warning("this run began with no codec, and goes on with none")
    config = config_text()

    with ExitStack() as stack:
        is_stopped = stack.enter_context(_catching_stop_signals())
        env = stack.enter_context(closing(make_env()))
        _check_wrappers(env, folder)
        stack.enter_context(folder.claim(config))
        evaluator = stack.enter_context(closing(Evaluator()))

        model = learner(env)
        model.move_to(agent_device)
        model.prepare(folder.path, single_process=_must_use_one_process() or single_process)
        progress = Progress(config)
        model.progress = progress
        if (folder / CHECKPOINT).exists():
            best_return = read_best_return(folder)
            _load_checkpoint(model, folder, config)
        else:
            best_return = -math.inf
            _remove_stale_best(folder)
        folder.write_configs(config, operative_config_text())
        _warn_of_unused_bindings(config, exempt=MAY_CHANGE)

        if not (schedule.is_done(progress) or is_stopped()):
            seed_process(derive_seed(seed, model.totals.steps, LEARNER_SEED_STREAM))
            with Session(
                folder,
                model,
                progress,
                max_steps=max_steps,
                best_return=best_return,
                tensorboard=tensorboard,
                is_stopped=is_stopped,
            ) as session:
                model.start(seed)
                _train_until_done(session, schedule, progress, evaluator, is_stopped)

        policy = model.host_policy(greedy=True)
        eval_return = evaluator.mean_return(policy, _score_seeds(SCORE_EPISODES), is_stopped)
        if eval_return is None:
            if (folder / CHECKPOINT).exists():
                _logger.info("saved at %d env steps; the same command resumes", model.totals.steps)
            return None
        scores = {"eval_return": eval_return, **evaluator.success_metrics}
        summary = _summary(scores, model, progress, schedule)
        folder.write_summary(summary)
        return summary


def score(
    root_dir: str | Path,
    episodes: int = SCORE_EPISODES,
    video: str | Path | None = None,
    best: bool = False,
    bindings: Sequence[str] = (),
) -> dict[str, float]:
    """Plays episodes with a run's greedy policy, and returns their mean return.

    It replaces gin's bindings with the run's. The run folder does not change.

    Args:
        root_dir: the run folder.
        episodes: how many episodes to play. Their env seeds count up from 1,000,000.
        video: a file, such as ``episode.mp4``, that gets the episode of the first seed.
        best: whether to score the agent of the evaluation with the highest return, and not the
            last one.
        bindings: lines of gin to apply after the run's, as in
            ``["make_env.options = {'g': 5.0}"]``. The agent must still fit its saved weights.

    Returns:
        A dict with ``eval_return``, ``episodes``, and the ``env_steps`` that the agent was trained
        for. It also has ``eval_success`` if the env reports ``info["is_success"]``.

    Raises:
        FormatError: if that is no run folder, or its checkpoint is missing or damaged.
        StateError: if config.gin no longer matches the checkpoint.
        ConfigError: if the config or `bindings` cannot be loaded, or do not fit the saved weights.
        UnsupportedError: if `video` is given, and the env cannot render.
    """
    require_positive("score", episodes=episodes)
    learner, env_steps = load_learner(root_dir, best, bindings)
    if video is not None:
        record_episode(learner.policy(greedy=True), SCORE_SEEDS_FROM, video)
    with closing(Evaluator()) as evaluator:
        eval_return = evaluator.mean_return(learner.policy(greedy=True), _score_seeds(episodes))
    assert eval_return is not None  # Nothing could have stopped the evaluation.
    _warn_of_unused_bindings("\n".join(binding.strip() for binding in bindings), exempt=set())
    return {
        "eval_return": eval_return,
        **evaluator.success_metrics,
        "episodes": episodes,
        "env_steps": env_steps,
    }


@dataclasses.dataclass(frozen=True)
class _Schedule:
    """The arguments of `train` that say when to log, evaluate, save and stop."""

    max_steps: int
    target_return: float | None
    target_success: float | None
    eval_every: int
    eval_episodes: int
    log_every: int
    checkpoint_seconds: float
    logs_seconds: bool  # Without that column, a seed can give the same metrics.csv each time.

    def has_reached_target(self, progress: Progress) -> bool:
        reached_return = progress.has_reached("eval_return", self.target_return)
        return reached_return or progress.has_reached("eval_success", self.target_success)

    def is_done(self, progress: Progress) -> bool:
        """Judges by the last evaluation, so that a run always ends with one."""
        is_out_of_steps = progress.steps_at_last_evaluation >= self.max_steps
        return is_out_of_steps or self.has_reached_target(progress)

    def next_evaluation(self, progress: Progress) -> int:
        """Returns the env steps at which the next evaluation is due."""
        whole_periods = progress.steps_at_last_evaluation // self.eval_every
        return min((whole_periods + 1) * self.eval_every, self.max_steps)


def _train_until_done(
    session: Session,
    schedule: _Schedule,
    progress: Progress,
    evaluator: Evaluator,
    is_stopped: Callable[[], bool],
) -> None:
    while not (schedule.is_done(progress) or is_stopped()):
        steps = session.step()
        session.log_if_due(schedule.log_every)
        if steps >= schedule.next_evaluation(progress):
            session.evaluate(evaluator, schedule.eval_episodes, schedule.logs_seconds)
            needs_success = schedule.target_success is not None
            if needs_success and not evaluator.success_metrics and not is_stopped():
                raise ConfigError("train.target_success needs an env whose info has 'is_success'")
        session.save_if_due(schedule.checkpoint_seconds)


def _summary(
    scores: dict[str, float], learner: Learner, progress: Progress, schedule: _Schedule
) -> dict[str, Json]:
    times = {name: round(seconds, 2) for name, seconds in progress.seconds_by_activity.items()}
    return {
        **scores,
        "env_steps": learner.totals.steps,
        "seconds": round(progress.seconds, 2),
        "time": times,
        "updates": learner.updates,
        "reached_target": schedule.has_reached_target(progress),
        "kernels": engine.NAME,
    }


def _load_checkpoint(learner: Learner, folder: RunFolder, config: str) -> None:
    """Loads checkpoint.pt, unless it is of another experiment than `config`.

    No reference to the mapped file is kept. One would hold its disk space after it was replaced.
    """
    with reading_checkpoint(folder / CHECKPOINT) as state:
        # `claim` has compared `config` only with config.gin, which may have been edited.
        folder.require_same_experiment(state[PROGRESS_KEY]["bindings"], bindings_of(config))
        learner.load_state_dict(state)
    _logger.info("resuming %s from %d env steps", folder.path, learner.totals.steps)


def _remove_stale_best(folder: RunFolder) -> None:
    """Deletes the best.pt of an attempt that left no checkpoint, since this run starts over."""
    if (folder / BEST).exists():
        folder.remove(BEST)
        _logger.info(
            "%s has no checkpoint, so the run starts over without its %s", folder.path, BEST
        )


def _check_wrappers(env: Env, folder: RunFolder) -> None:
    """Refuses a new run whose wrappers would make evaluations see other numbers than training."""
    reason = why_evaluation_differs(env)
    if reason is None:
        return
    if not (folder / CHECKPOINT).exists():
        raise ConfigError(reason)
    # A stored run cannot change its env, and must still resume.
    _logger.warning("this run goes on as it began, but a new one would be refused: %s", reason)


def _must_use_one_process() -> bool:
    """Returns True, with a warning, if this machine cannot share memory between processes."""
    obstacle = why_not_shared()
    if obstacle:
        _logger.warning("collecting in this one process, since %s", obstacle)
    return bool(obstacle)


def _score_seeds(episodes: int) -> range:
    return range(SCORE_SEEDS_FROM, SCORE_SEEDS_FROM + episodes)


@contextmanager
def _catching_stop_signals() -> Iterator[Callable[[], bool]]:
    """Gives the block a function that tells whether Ctrl-C, SIGTERM or SIGHUP has come.

    A second Ctrl-C raises `KeyboardInterrupt` at once. Only the main thread can catch signals.
    """
    caught_at: list[float] = []

    def catch(number: int, frame: object) -> None:
        caught_at.append(time.monotonic())
        if number == signal.SIGINT and caught_at[-1] - caught_at[0] > _SECOND_CTRL_C_SECONDS:
            raise KeyboardInterrupt

    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in STOP_SIGNALS:
                if number.name == "SIGHUP" and signal.getsignal(number) == signal.SIG_IGN:
                    continue  # The run was started with nohup.
                earlier_handler = signal.signal(number, catch)
                stack.callback(signal.signal, number, earlier_handler)
        yield lambda: bool(caught_at)


def _warn_of_unwritable_bindings() -> None:
    names = unwritable_bindings()
    if names:
        _logger.warning(
            "config.gin cannot hold the value of %s: bind a literal, a @reference or a "
            "gin.constant, or the run folder will not be enough to score or resume the run",
            ", ".join(names),
        )


def _warn_of_unused_bindings(config: str, exempt: set[str]) -> None:
    """Names the bindings in `config` that no call has used so far, apart from those in `exempt`."""
    used = bindings_of(operative_config_text()).keys() | exempt
    used |= {without_scope(name) for name in used}  # A call in a scope uses unscoped bindings too.
    unused = sorted(bindings_of(config).keys() - used)
    if unused:
        _logger.warning("nothing has used %s", ", ".join(unused))
