"""The ``alfbuf`` command.

Each command has a function that runs it, and one that adds its parser, with its flags and help.
"""

import argparse
import importlib.metadata
import json
import logging
import os
import platform
import sys
import textwrap
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn, TypeAlias

from absl import flags
from absl.flags import argparse_flags

from alfbuf import engine
from alfbuf.datasets.convert import convert
from alfbuf.errors import AlfbufError, ConfigError
from alfbuf.experiments import plots, run_report, training
from alfbuf.experiments.config import load_config, shipped_configs
from alfbuf.experiments.gin_internals import was_raised_by_gin
from alfbuf.experiments.messages import first_line, suggest

_EXIT_OK = 0
_EXIT_FAILED = 1
_EXIT_WRONG_USAGE = 2
_EXIT_INTERRUPTED = 130  # A shell reports 128 plus the signal's number, here SIGINT's.
_EXIT_BROKEN_PIPE = 141  # The signal here is SIGPIPE.

_DEFAULT_CONFIG = "dqn_cartpole"

# The packages whose versions ``alfbuf info`` shows: first the required ones, then some extras.
_PACKAGES = (
    "alfbuf",
    "torch",
    "numpy",
    "gymnasium",
    "gin-config",
    "absl-py",
    "optree",
    "tqdm",
    "ale-py",
    "matplotlib",
    "minari",
    "ray",
    "stable-baselines3",
    "tensorboard",
)


class _CommandParser(argparse_flags.ArgumentParser):
    """The parser of one command. argparse handles its operands and help, and absl its flags.

    argparse alone would refuse some of absl's forms: ``--flag=false``, ``-flag``, a value that
    starts with a dash, and a flag between two operands. It would also accept abbreviations.

    Args:
        run: runs the command, as ``run(operands, options)``.
        takes: says in words which operands the command takes, for an error message.
        options: the command's flags. They are not absl's global flags, because a user's module may
            define flags of the same names there.
        **settings: arguments for ``argparse.ArgumentParser``.
    """

    def __init__(
        self,
        run: Callable[[argparse.Namespace, flags.FlagValues], None],
        takes: str,
        options: flags.FlagValues,
        **settings: Any,
    ) -> None:
        for name in options:  # absl shows help only for the main module's "key" flags.
            options.register_key_flag_for_module(sys.argv[0], options[name])
        super().__init__(inherited_absl_flags=options, add_help=False, **settings)  # type: ignore[no-untyped-call]
        self.run = run
        self.options = options
        self._takes = takes
        self._name = self.prog.split()[-1]
        self._operands: list[str] = []

    def parse_known_args(
        self, args: Iterable[str] | None = None, namespace: object = None
    ) -> tuple[Any, list[str]]:
        """Sets `options` from the flags in `args`, and returns a namespace of the operands."""
        self._operands = self._parse_flags(args or [])
        only_operands = ["--", *self._operands] if self._operands else []
        operands, surplus = super().parse_known_args(only_operands, namespace)  # type: ignore[no-untyped-call]
        if surplus:
            self.error("too many operands")
        return operands, []

    def error(self, message: str) -> NoReturn:
        """Raises instead of exiting. argparse sees only operands, so their number must be wrong."""
        raise flags.Error(f"{self._name} takes {self._takes}, got {self._operands}")

    def _parse_flags(self, arguments: Iterable[str]) -> list[str]:
        """Sets `options` from the flags among `arguments`, and returns the other arguments."""
        try:
            _, *operands = self.options([self._name, *arguments])
        except flags.UnrecognizedFlagError as error:
            hint = suggest(error.flagname, [f"--{name}" for name in self.options])
            raise flags.Error(f"{self._name} has no flag --{error.flagname}{hint}") from None
        except ValueError as error:  # absl raises this for ``--noflag=value``.
            raise flags.Error(str(error)) from None
        return operands


# What ``add_subparsers`` returns. argparse has no public name for it.
_Commands: TypeAlias = "argparse._SubParsersAction[_CommandParser]"  # noqa: SLF001


def _new_flags() -> flags.FlagValues:
    return flags.FlagValues()  # type: ignore[no-untyped-call]


def _define_gin_param(help_text: str, options: flags.FlagValues) -> None:
    flags.DEFINE_multi_string("gin_param", [], help_text, options)
    # This replaces the ending that absl adds, which speaks of a list of values.
    options["gin_param"].help = f"{help_text}; may be given several times"


def _add_train(commands: _Commands) -> None:
    options = _new_flags()
    flags.DEFINE_string(
        "root_dir", None, "the run folder (default: runs/NAME, after the last CONFIG)", options
    )
    _define_gin_param("a binding, such as train.seed=1, that overrides the configs", options)
    parser = commands.add_parser(
        "train",
        description="Run an experiment, or resume it, and print its summary.",
        run=_train,
        takes="configs",
        options=options,
    )
    parser.add_argument(
        "configs",
        nargs="*",
        metavar="CONFIG",
        help=f"a gin file, or a shipped config; later ones win (default: {_DEFAULT_CONFIG})",
    )


def _train(operands: argparse.Namespace, options: flags.FlagValues) -> None:
    if options.root_dir == "":
        raise flags.Error("--root_dir is empty")
    configs = operands.configs or [_DEFAULT_CONFIG]
    root_dir = options.root_dir or Path("runs", Path(configs[-1]).stem)
    load_config(*configs, bindings=options.gin_param)
    try:
        summary = training.train(root_dir)
    except TypeError as error:
        if was_raised_by_gin(error):  # The config lacks a binding for a required parameter.
            raise ConfigError(first_line(error)) from None
        raise
    if summary:
        print(json.dumps(summary))


def _add_configs(commands: _Commands) -> None:
    commands.add_parser(
        "configs",
        description="List the configs that ship with alfbuf.",
        run=_configs,
        takes="no arguments",
        options=_new_flags(),
    )


def _configs(operands: argparse.Namespace, options: flags.FlagValues) -> None:
    _print_table(shipped_configs())


def _add_eval(commands: _Commands) -> None:
    options = _new_flags()
    flags.DEFINE_integer(
        "episodes",
        training.SCORE_EPISODES,
        f"how many episodes to play (default: {training.SCORE_EPISODES})",
        lower_bound=1,
        flag_values=options,
    )
    flags.DEFINE_string("video", None, "also film one episode, into this .mp4 or .webm", options)
    flags.DEFINE_boolean(
        "best", False, "take the agent of the best evaluation, and not the last one", options
    )
    _define_gin_param("a binding for this score alone, such as another setting of the env", options)
    parser = commands.add_parser(
        "eval",
        description="Score the greedy policy of a run's checkpoint.",
        run=_eval,
        takes="one run folder",
        options=options,
    )
    parser.add_argument("folder", metavar="DIR", help="the run folder")


def _eval(operands: argparse.Namespace, options: flags.FlagValues) -> None:
    scores = training.score(
        operands.folder, options.episodes, options.video, options.best, options.gin_param
    )
    print(json.dumps(scores))


def _add_plot(commands: _Commands) -> None:
    options = _new_flags()
    flags.DEFINE_string(
        "output", None, "the PNG to write (default: curves.png in the first DIR)", options
    )
    parser = commands.add_parser(
        "plot",
        description="Draw the returns, buffer fill and replay ratio of runs.",
        run=_plot,
        takes="one or more run folders",
        options=options,
    )
    parser.add_argument("folders", nargs="+", metavar="DIR", help="a run folder")


def _plot(operands: argparse.Namespace, options: flags.FlagValues) -> None:
    print(plots.plot_runs(operands.folders, options.output))


def _add_inspect(commands: _Commands) -> None:
    options = _new_flags()
    flags.DEFINE_boolean(
        "plot",
        False,
        "also draw the fields' values, and the episodes' lengths and returns",
        options,
    )
    flags.DEFINE_integer(
        "episode",
        None,
        "also plot the episode of this number, and write its frames as videos",
        flag_values=options,
    )
    flags.DEFINE_string(
        "output", None, "the folder for the plots and videos (default: the current one)", options
    )
    parser = commands.add_parser(
        "inspect",
        description="Describe a saved buffer, or the buffer of a run.",
        run=_inspect,
        takes="one file or folder",
        options=options,
    )
    parser.add_argument(
        "path", metavar="PATH", help="a buffer's file or folder, a run folder, or its checkpoint"
    )


def _inspect(operands: argparse.Namespace, options: flags.FlagValues) -> None:
    print(run_report.describe(operands.path))
    if options.plot or options.episode is not None:
        for file in run_report.draw(operands.path, options.plot, options.episode, options.output):
            print(f"wrote {file}")


class _IntegerListParser(flags.ArgumentParser[list[int]]):
    def parse(self, argument: str) -> list[int]:
        return [int(item) for item in argument.split(",")]


def _convert_flags() -> flags.FlagValues:
    """Returns a flag for each option of `convert`. A flag that is not given stays None."""
    options = _new_flags()
    text = flags.DEFINE_string
    integer = flags.DEFINE_integer
    number = flags.DEFINE_float
    switch = flags.DEFINE_boolean

    def integers(name: str, default: None, help: str, flag_values: flags.FlagValues) -> None:
        flags.DEFINE(_IntegerListParser(), name, default, help, flag_values)

    table: list[tuple[Callable[..., object], str, str]] = [
        (text, "format", "alfbuf (the default), or lerobot to write a LeRobot dataset"),
        (number, "fps", "to LeRobot: the steps in a second"),
        (text, "task", "to LeRobot: the text of the task, for all steps"),
        (text, "task_field", "to LeRobot: the text field that has each step's task"),
        (
            text,
            "compress",
            "store images as h264, jpeg, png, lz4, zstd or none (default: as the source has them)",
        ),
        (integer, "crf", "for h264: the constant rate factor; a lower one keeps more detail"),
        (integer, "block", "for h264: the frames from one key frame to the next"),
        (integers, "resize", "from LeRobot: a new size for the frames, as HEIGHT,WIDTH"),
        (integers, "episodes", "from or to LeRobot: the only episodes to take, such as 0,5"),
        (integer, "max_length", "a fixed number of rows (default: the buffer grows)"),
        (integer, "max_bytes", "fixed room for compressed images and text (default: it grows)"),
        (flags.DEFINE_list, "exclude", "the fields to leave out, such as a,b"),
        (text, "terminated", "the field that marks the last row of an episode that terminated"),
        (text, "split", "from RLDS or robomimic: the split or the mask to take"),
        (integer, "max_episode_steps", "from D4RL: the time limit, for a file without timeouts"),
        (switch, "split_on_terminals", "from D4RL: whether every terminal row ends an episode"),
        (
            switch,
            "terminals_are_truncations",
            "from D4RL: whether terminals marks only where a recording stopped",
        ),
        (number, "tolerance_s", "from LeRobot: the most seconds between a row and its frame"),
        (switch, "allow_missing_chunks", "from zarr: read a missing chunk as the fill value"),
    ]
    for define, name, help_text in table:
        define(name, None, help_text, flag_values=options)
    return options


def _add_convert(commands: _Commands) -> None:
    parser = commands.add_parser(
        "convert",
        description="Make a buffer, or a LeRobot dataset, of a dataset or a saved buffer.",
        run=_convert,
        takes="a dataset and a target",
        options=_convert_flags(),
    )
    parser.add_argument("source", metavar="FROM", help="a dataset, or a buffer's file or folder")
    parser.add_argument("target", metavar="TO", help="a new folder, or a new .safetensors file")


def _convert(operands: argparse.Namespace, options: flags.FlagValues) -> None:
    print(convert(operands.source, operands.target, **options.flag_values_dict()))


def _add_info(commands: _Commands) -> None:
    commands.add_parser(
        "info",
        description="Show the kernels in use, and the versions of what is installed.",
        run=_info,
        takes="no arguments",
        options=_new_flags(),
    )


def _info(operands: argparse.Namespace, options: flags.FlagValues) -> None:
    rows = {"kernels": engine.NAME, "python": platform.python_version()}
    for package in _PACKAGES:
        try:
            rows[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            rows[package] = "not installed"
    _print_table(rows)


def _print_table(rows: Mapping[str, str]) -> None:
    """Prints names and their values as two columns."""
    width = max((len(name) for name in rows), default=0)
    for name, value in rows.items():
        print(f"{name:<{width}}  {value}")


def _make_parsers() -> tuple[argparse.ArgumentParser, dict[str, _CommandParser]]:
    """Returns the parser of the whole command line, and its subparsers by command."""
    parser = argparse_flags.ArgumentParser(  # type: ignore[no-untyped-call]
        prog="alfbuf",
        usage="alfbuf COMMAND ...",
        description="`alfbuf help COMMAND` explains a command's operands and flags.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        inherited_absl_flags=None,
        add_help=False,
    )
    commands = parser.add_subparsers(
        prog="alfbuf", dest="command", parser_class=_CommandParser, help=argparse.SUPPRESS
    )
    _add_train(commands)
    _add_configs(commands)
    _add_eval(commands)
    _add_plot(commands)
    _add_inspect(commands)
    _add_convert(commands)
    _add_info(commands)
    parser.epilog = _list_commands(commands.choices)
    return parser, commands.choices


def _list_commands(commands: dict[str, _CommandParser]) -> str:
    """Returns the part of the main help that gives each command's purpose and its flags' names."""
    lines = ["commands:"]
    for name, command in commands.items():
        lines.append(f"  {name:<10}{command.description}")
        flag_names = " ".join(f"--{flag}" for flag in command.options)
        lines += [" " * 12 + line for line in textwrap.wrap(flag_names, width=68)]
    return "\n".join(lines)


def _run(arguments: Sequence[str]) -> None:
    parser, commands = _make_parsers()
    if not arguments or arguments[0] == "help" or "-h" in arguments or "--help" in arguments:
        named = [commands[word] for word in arguments[:2] if word in commands]
        print((named[0] if named else parser).format_help(), end="")
        return
    name = arguments[0]
    if name not in commands:
        raise flags.Error(f"there is no command {name!r}{suggest(name, commands)}")
    operands = parser.parse_args(arguments)
    command = commands[name]
    command.run(operands, command.options)


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command in `argv`, by default ``sys.argv[1:]``, and returns the exit status."""
    logger = logging.getLogger("alfbuf")
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("alfbuf: %(message)s"))
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        _run(sys.argv[1:] if argv is None else argv)
        sys.stdout.flush()
    except BrokenPipeError:  # A reader such as `head` has had enough.
        # Python flushes stdout again as it exits, which must not fail too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _EXIT_BROKEN_PIPE
    except (AlfbufError, OSError, flags.Error) as error:
        message, _, _ = str(error).partition("\n  In call to configurable")  # gin adds the rest.
        logger.error(message)
        return _EXIT_WRONG_USAGE if isinstance(error, flags.Error) else _EXIT_FAILED
    except KeyboardInterrupt:
        return _EXIT_INTERRUPTED
    finally:
        logger.removeHandler(handler)
    return _EXIT_OK
