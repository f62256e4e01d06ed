"""The ``alfbuf`` command."""

import functools
import importlib.metadata
import json
import logging
import os
import platform
import sys
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import gin
from absl import flags

from alfbuf import engine
from alfbuf.datasets.convert import convert
from alfbuf.errors import AlfbufError, ConfigError
from alfbuf.experiments import plots, run_report, training
from alfbuf.experiments.config import first_line, load_config, shipped_configs, suggest

USAGE = """\
usage: alfbuf COMMAND

  train [CONFIG...]    run or resume an experiment (default: dqn_cartpole)
    --root_dir=DIR       the run folder (default: runs/CONFIG)
    --gin_param=BINDING  such as train.seed=1; may be repeated
  configs              list the configs that ship with alfbuf
  eval DIR             score a run's checkpoint
    --episodes=N         how many greedy episodes (default: 20)
    --video=FILE         also film one episode, such as episode.mp4
    --best               take the agent of the best evaluation, and not the last
    --gin_param=BINDING  such as another setting of the env; may be repeated
  plot DIR...          draw the runs' curves
    --output=FILE        the PNG (default: curves.png in the first DIR)
  inspect PATH         describe a saved buffer's file or folder, or a run's buffer
    --plot               also draw its fields' values, and its episodes' lengths and returns
    --episode=N          also plot that episode, and write its frames as videos
    --output=DIR         where those go (default: here)
  convert FROM TO      make a buffer's folder, or .safetensors file, of a dataset or a saved buffer
    --format=lerobot     write a LeRobot dataset instead; it may need --fps=N, and
                         --task=TEXT or --task_field=FIELD
    --compress=CODEC     store images as h264 (with --crf=N and --block=N), jpeg, png, lz4,
                         zstd or none (default: as the source has them)
    --resize=H,W         from LeRobot: a new size for the frames
    --episodes=0,5       from or to LeRobot: the only episodes to take
    --max_length=N, --max_bytes=N   fixed sizes (default: the buffer grows)
    --exclude=A,B        fields to leave out
    --terminated=FIELD   what marks the last row of an episode that terminated
    --split=NAME, --max_episode_steps=N, --split_on_terminals=BOOL, --tolerance_s=SECONDS,
    --terminals_are_truncations=BOOL, --allow_missing_chunks   for when an error asks for one
  info                 show the kernels in use, and the versions of what is installed
"""

_PACKAGES = (
    *("alfbuf", "torch", "numpy", "gymnasium", "gin-config", "absl-py", "optree", "tqdm"),
    *("ale-py", "matplotlib", "minari", "ray", "stable-baselines3", "tensorboard"),
)


class _IntegerList(flags.ArgumentParser[list[int]]):
    def parse(self, argument: str) -> list[int]:
        return [int(item) for item in argument.split(",")]


_CONVERT_FLAGS: dict[str, Callable[..., object]] = {
    "format": flags.DEFINE_string,
    "fps": flags.DEFINE_float,
    "task": flags.DEFINE_string,
    "task_field": flags.DEFINE_string,
    "compress": flags.DEFINE_string,
    "crf": flags.DEFINE_integer,
    "block": flags.DEFINE_integer,
    "resize": functools.partial(flags.DEFINE, _IntegerList()),
    "episodes": functools.partial(flags.DEFINE, _IntegerList()),
    "max_length": flags.DEFINE_integer,
    "max_bytes": flags.DEFINE_integer,
    "exclude": flags.DEFINE_list,
    "terminated": flags.DEFINE_string,
    "split": flags.DEFINE_string,
    "max_episode_steps": flags.DEFINE_integer,
    "split_on_terminals": flags.DEFINE_boolean,
    "terminals_are_truncations": flags.DEFINE_boolean,
    "tolerance_s": flags.DEFINE_float,
    "allow_missing_chunks": flags.DEFINE_boolean,
}


def _train(configs: list[str], options: flags.FlagValues) -> None:
    if options.root_dir == "":
        raise flags.Error("--root_dir is empty")
    configs = configs or ["dqn_cartpole"]
    load_config(*configs, bindings=options.gin_param)
    try:
        summary = training.train(options.root_dir or Path("runs", Path(configs[-1]).stem))
    except TypeError as error:
        if traceback.extract_tb(error.__traceback__)[-1].filename != gin.config.__file__:
            raise
        raise ConfigError(first_line(error)) from None  # gin lacked a binding for its call
    if summary:
        print(json.dumps(summary))


def _configs(_: list[str], options: flags.FlagValues) -> None:
    for name, description in shipped_configs().items():
        print(f"{name:<18}{description}")


def _eval(folders: list[str], options: flags.FlagValues) -> None:
    scores = training.score(
        folders[0], options.episodes, options.video, options.best, options.gin_param
    )
    print(json.dumps(scores))


def _plot(folders: list[str], options: flags.FlagValues) -> None:
    print(plots.plot_runs(folders, options.output))


def _inspect(paths: list[str], options: flags.FlagValues) -> None:
    print(run_report.describe(paths[0]))
    if options.plot or options.episode is not None:
        for file in run_report.draw(paths[0], options.plot, options.episode, options.output):
            print(f"wrote {file}")


def _convert(paths: list[str], options: flags.FlagValues) -> None:
    print(convert(paths[0], paths[1], **{name: options[name].value for name in _CONVERT_FLAGS}))


def _info(_: list[str], options: flags.FlagValues) -> None:
    print(f"{'kernels':<18}{engine.NAME}")
    print(f"{'python':<18}{platform.python_version()}")
    for package in _PACKAGES:
        try:
            print(f"{package:<18}{importlib.metadata.version(package)}")
        except importlib.metadata.PackageNotFoundError:
            print(f"{package:<18}not installed")


class _Command(NamedTuple):
    run: Callable[[list[str], flags.FlagValues], None]
    takes: str
    counts: range
    flags: tuple[str, ...] = ()


_COMMANDS = {
    "train": _Command(_train, "configs", range(sys.maxsize), ("root_dir", "gin_param")),
    "configs": _Command(_configs, "no arguments", range(1)),
    "eval": _Command(
        _eval, "one run folder", range(1, 2), ("episodes", "video", "best", "gin_param")
    ),
    "plot": _Command(_plot, "one or more run folders", range(1, sys.maxsize), ("output",)),
    "inspect": _Command(_inspect, "one file or folder", range(1, 2), ("plot", "episode", "output")),
    "convert": _Command(_convert, "a dataset and a target", range(2, 3), (*_CONVERT_FLAGS,)),
    "info": _Command(_info, "no arguments", range(1)),
}


def _run(name: str, arguments: Sequence[str]) -> None:
    if name not in _COMMANDS:
        raise flags.Error(f"there is no command {name!r}{suggest(name, _COMMANDS)}")
    command = _COMMANDS[name]
    # Not absl's global flags, of which a user's module may define the same.
    options = flags.FlagValues()  # type: ignore[no-untyped-call]
    flags.DEFINE_string("root_dir", None, "", options)
    flags.DEFINE_multi_string("gin_param", [], "", options)
    flags.DEFINE_integer("episodes", training.SCORE_EPISODES, "", 1, flag_values=options)
    flags.DEFINE_string("video", None, "", options)
    flags.DEFINE_boolean("best", False, "", options)
    flags.DEFINE_string("output", None, "", options)
    flags.DEFINE_boolean("plot", False, "", options)
    flags.DEFINE_integer("episode", None, "", flag_values=options)
    for flag, define in _CONVERT_FLAGS.items() if name == "convert" else ():
        define(flag, None, "", flag_values=options, allow_override=True)
    for flag in set(options) - set(command.flags):
        delattr(options, flag)
    try:
        _, *operands = options([name, *arguments])
    except flags.UnrecognizedFlagError as error:
        hint = suggest(error.flagname, [f"--{flag}" for flag in command.flags])
        raise flags.Error(f"{name} has no flag --{error.flagname}{hint}") from None
    if len(operands) not in command.counts:
        raise flags.Error(f"{name} takes {command.takes}, got {operands}")
    command.run(operands, options)


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command, and returns the exit status."""
    arguments = sys.argv[1:] if argv is None else argv
    if not arguments or arguments[0] == "help" or {"-h", "--help"} & set(arguments):
        print(USAGE, end="")
        return 0
    logger = logging.getLogger("alfbuf")
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("alfbuf: %(message)s"))
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        _run(arguments[0], arguments[1:])
        sys.stdout.flush()
    except BrokenPipeError:  # a reader such as head has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # for the flush at exit
        return 141
    except (AlfbufError, OSError, flags.Error) as error:
        logger.error(str(error).partition("\n  In call to configurable")[0])  # gin's addition
        return 2 if isinstance(error, flags.Error) else 1
    except KeyboardInterrupt:
        return 130
    finally:
        logger.removeHandler(handler)
    return 0
