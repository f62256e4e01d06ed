"""The training loop."""

import logging
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import torch

from alfbuf import engine
from alfbuf.envs.seeds import derive_seed, seed_process
from alfbuf.errors import ConfigError
from alfbuf.experiments.bindings import config_text, operative_config_text, unwritable
from alfbuf.experiments.checkpoints import reading_checkpoint
from alfbuf.experiments.config import bindings_of, configurable, require_positive
from alfbuf.experiments.devices import usable_device
from alfbuf.experiments.environments import Env, Evaluator, make_env
from alfbuf.experiments.learners import OffPolicy
from alfbuf.experiments.recording import record
from alfbuf.experiments.run_files import CHECKPOINT
from alfbuf.experiments.run_folder import MAY_CHANGE, RunFolder
from alfbuf.experiments.session import Progress, Session, best_return
from alfbuf.experiments.trained import load_learner
from alfbuf.experiments.wrappers import why_evaluation_differs
from alfbuf.system.choice import why_not_shared
from alfbuf.system.processes import STOP_SIGNALS

# Evaluations in training use the seeds from 0, and decide when to stop. The score uses these.
SCORE_SEEDS_FROM = 1_000_000
SCORE_EPISODES = 20

_logger = logging.getLogger("alfbuf")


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
    log_every: int = 1000,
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
        log_every: the env steps from one row of training.jsonl to the next.

    Returns:
        What it wrote to summary.json, or None if Ctrl-C, SIGTERM or SIGHUP ended it first.
    """
    require_positive("train", max_steps=max_steps, threads=threads)
    require_positive(
        "train", eval_every=eval_every, eval_episodes=eval_episodes, log_every=log_every
    )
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
        best = best_return(folder)
        if (folder / CHECKPOINT).exists():
            with reading_checkpoint(folder / CHECKPOINT) as state:
                # The checkpoint's own record, since config.gin may have been edited.
                folder.require_same(state["progress._extra_state"]["bindings"], config)
                model.load_state_dict(state)
            del state  # or its file would stay on the disk when it is replaced
            _logger.info("resuming %s from %d env steps", folder.path, model.totals.steps)
        folder.write_configs(config, operative_config_text())
        _warn_of_idle_bindings(config, exempt=MAY_CHANGE)

        def has_reached_target() -> bool:
            targets = {"eval_return": target_return, "eval_success": target_success}
            return any(
                goal is not None and progress.last(name) >= goal for name, goal in targets.items()
            )

        def is_done() -> bool:
            return has_reached_target() or progress.last_steps >= max_steps

        if not (is_done() or is_stopped()):
            seed_process(derive_seed(seed, model.totals.steps, 1))
            with Session(folder, model, max_steps, best, tensorboard, is_stopped) as session:
                model.start(seed)
                while not (is_done() or is_stopped()):
                    due = min((progress.last_steps // eval_every + 1) * eval_every, max_steps)
                    steps = session.step()
                    session.log_every(log_every)
                    if steps >= due:
                        session.evaluate(evaluator, eval_episodes, is_timed=not single_process)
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
    root_dir: str | Path,
    episodes: int = SCORE_EPISODES,
    video: str | Path | None = None,
    best: bool = False,
    bindings: Sequence[str] = (),
) -> dict[str, Any]:
    """The mean return of a checkpoint's greedy policy. Replaces gin's bindings with the run's.

    Args:
        video: a file, such as ``episode.mp4``, that gets the episode of the first seed.
        best: scores the agent of the evaluation with the highest return, and not the last one.
        bindings: are applied after the run's, as in ``["make_env.options = {'g': 5.0}"]``. The
            agent must still fit its saved weights. The run folder does not change.
    """
    require_positive("score", episodes=episodes)
    model, env_steps = load_learner(root_dir, best, bindings)
    if video is not None:
        record(model.policy(True), SCORE_SEEDS_FROM, video)
    with closing(Evaluator()) as evaluator:
        eval_return = evaluator.mean_return(model.policy(True), _score_seeds(episodes))
    _warn_of_idle_bindings("\n".join(map(str.strip, bindings)), exempt=set())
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


def _warn_of_idle_bindings(config: str, exempt: set[str]) -> None:
    used = bindings_of(operative_config_text()).keys() | exempt
    unscoped = {name.rpartition("/")[2] for name in used}
    if idle := sorted(bindings_of(config).keys() - used - unscoped):
        _logger.warning("nothing has used %s", ", ".join(idle))
