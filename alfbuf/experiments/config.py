"""Reading gin files, with one clear line for each mistake."""

import contextlib
import difflib
import importlib.util
import inspect
import sys
import tokenize
import typing
from collections.abc import Callable, Iterable, Iterator, Sequence
from importlib.machinery import PathFinder
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, TypeVar

import gin
from gin import config_parser
from torch import nn

from alfbuf.errors import ConfigError
from alfbuf.experiments.run_files import CONFIG, MARK, OPERATIVE_CONFIG
from alfbuf.extras import needs_extra
from alfbuf.replay import GoalEnvReward

T = TypeVar("T")


def _shipped_folder() -> Path:
    """An install has it as ``alfbuf.configs``. In a checkout it lies beside the package."""
    spec = importlib.util.find_spec("alfbuf.configs")
    return (
        Path(spec.origin).parent if spec and spec.origin else Path(__file__).parents[2] / "configs"
    )


SHIPPED = _shipped_folder()

# The annotations that a bound value is checked against.
_KINDS: dict[Any, str] = {
    bool: "True or False",
    int: "a whole number",
    float: "a number",
    str: "text in quotes",
    NoneType: "None",
    Sequence: "a list",
    Callable: "a @reference",
}

# The extra that brings each module that a shipped config imports.
_EXTRAS = {"ale_py": "atari", "gymnasium_robotics": "mujoco", "mujoco": "mujoco"}

# The upgrade step for each parameter that a release had. A stored run may still bind it.
RETIRED = {"SAC.autograd": "SAC always uses autograd now, so delete this binding"}

_import_folders: set[Path] = set()


def configurable(target: T) -> T:
    """``gin.configurable``, with the target's type kept and the name ``alfbuf.<its name>``."""
    wrapped: T = gin.configurable(module="alfbuf")(target)
    return wrapped


def suggest(name: str, names: Iterable[str]) -> str:
    """The end of a message that offers the nearest of `names`, if there are any."""
    by_lowered = {valid.lower(): valid for valid in names}
    nearest = difflib.get_close_matches(name.lower(), by_lowered, n=1, cutoff=0)
    return f"; the nearest is {by_lowered[nearest[0]]!r}" if nearest else ""


def require_positive(owner: str, **values: int) -> None:
    for name, value in values.items():
        if value < 1:
            raise ConfigError(f"{owner}.{name} must be at least 1, got {value}")


def shipped_configs() -> dict[str, str]:
    """The first line of each runnable config in the package, by name."""
    return {
        file.stem: file.read_text(encoding="utf-8").splitlines()[0].removeprefix("# ")
        for file in sorted(SHIPPED.glob("[!_]*.gin"))
    }


def find_config(name: str | Path, folder: Path = Path(), skip: Sequence[Path] = ()) -> Path:
    """The file that `name` means, with or without ``.gin``: in `folder`, or else shipped."""
    places = [SHIPPED] if folder == SHIPPED else [folder, Path(), SHIPPED]
    files = [place / f"{name}{suffix}" for place in places for suffix in ("", ".gin")]
    files = [file for file in files if file.is_file()]
    for file in files:
        if file.resolve() not in skip:
            return file
    if files:
        raise ConfigError(f"{name} includes itself")
    if "=" in str(name):
        raise ConfigError(f"there is no config {str(name)!r}; give a binding as --gin_param={name}")
    beside = (folder / name).parent.glob("*.gin")
    names = [*shipped_configs(), *(str(Path(name).parent / file.name) for file in beside)]
    raise ConfigError(f"there is no config {str(name)!r}{suggest(str(name), names)}")


def load_config(*configs: str | Path, bindings: Sequence[str] = ()) -> None:
    """Replaces gin's bindings with those of `configs`, then `bindings`. Later ones win.

    A config is a path, or the name of a shipped one. An ``include`` is looked for beside the file
    that has it, in the current folder, then among the shipped configs. The first two folders are
    added to `sys.path`, for ``import``.

    Raises:
        ConfigError: names the file, the line and the nearest valid name.
    """
    gin.clear_config()
    allow_imports_from(Path())
    loader = _Loader()
    for config in configs:
        loader.read_file(find_config(config))
    for binding in bindings:
        loader.read(binding.strip(), None)  # a script with CRLF leaves a carriage return
    loader.check_macros()
    loader.give_goal_rewards_an_env()


def allow_imports_from(folder: Path) -> None:
    _import_folders.add(folder.resolve())
    if str(folder.resolve()) not in sys.path:
        sys.path.append(str(folder.resolve()))


def import_folders(text: str) -> list[str]:
    """The folders, of those that `load_config` added, from which a config's text imports."""
    names = [
        statement.module.partition(".")[0]
        for statement in config_parser.ConfigParser(text, _AsText())
        if isinstance(statement, config_parser.ImportStatement)
    ]
    return sorted(
        str(folder)
        for folder in _import_folders
        if any(PathFinder.find_spec(name, [str(folder)]) for name in set(names) - {"alfbuf"})
    )


def bindings_of(text: str) -> dict[str, str]:
    """Each binding in the text of a config, as text. Nothing is imported or bound."""
    bindings = {}
    for statement in config_parser.ConfigParser(text, _AsText()):
        if isinstance(statement, config_parser.BindingStatement):
            scope, selector, parameter, value, _ = statement
            bindings[binding_name(scope, selector, parameter)] = repr(value)
    return bindings


def binding_name(scope: str, selector: str, parameter: str) -> str:
    name = selector.rpartition(".")[2]  # gin's short names depend on what is imported
    return f"{scope}/{name}.{parameter}".strip("/.")


class _Source(str):
    __repr__ = str.__str__


class _AsText:
    def configurable_reference(self, name: str, evaluate: bool) -> str:
        return _Source(f"@{name}{'()' * evaluate}")

    def macro(self, name: str) -> str:
        return _Source(f"%{name}")


class _Loader:
    """Feeds gin one statement at a time.

    gin's own reader takes a byte-order mark for a name, does not look beside a file for what it
    includes, and takes a misspelt macro for a new one.
    """

    def __init__(self) -> None:
        self._values = gin.config.ParserDelegate()
        self._open_files: list[Path] = []
        self._defined_macros: set[str] = set()
        self._used_macros: set[str] = set()
        self._referenced: list[Any] = []

    def read_file(self, file: Path) -> None:
        try:
            text = file.read_text(encoding="utf-8-sig")
        except UnicodeDecodeError:
            raise ConfigError(f"{file} is not UTF-8 text; save it as UTF-8") from None
        if file.parent != SHIPPED:
            allow_imports_from(file.parent)
        self._open_files.append(file.resolve())
        self.read(text, file)
        self._open_files.pop()

    def read(self, text: str, file: Path | None) -> None:
        for line, statement in self._statements(text, file):
            if isinstance(statement, config_parser.IncludeStatement):
                with _located(text, file, line):
                    folder = file.parent if file else Path()
                    included = find_config(statement.filename, folder, self._open_files)
                self.read_file(included)
            else:
                with _located(text, file, line):
                    self._apply(statement)

    def check_macros(self) -> None:
        for name in sorted(self._used_macros - self._defined_macros):
            raise ConfigError(f"the macro {name} is not set{suggest(name, self._defined_macros)}")
        for name in sorted(self._defined_macros - self._used_macros):
            raise ConfigError(f"nothing uses the macro {name}{suggest(name, self._used_macros)}")

    def give_goal_rewards_an_env(self) -> None:
        """Makes the experiment's own env the default of ``GoalEnvReward.env``."""
        if GoalEnvReward in self._referenced:
            try:
                gin.query_parameter("alfbuf.GoalEnvReward.env")
            except ValueError:
                gin.parse_config("alfbuf.GoalEnvReward.env = @alfbuf.make_env()")

    def configurable_reference(self, name: str, evaluate: bool) -> Any:
        self._referenced.append(_look_up(name.rpartition("/")[2]))
        return self._values.configurable_reference(name, evaluate)

    def macro(self, name: str) -> Any:
        reference = self._values.macro(name)
        if reference.selector == "gin.macro":  # and not a constant
            self._used_macros.add(name)
        return reference

    def _statements(self, text: str, file: Path | None) -> Iterator[tuple[int, Any]]:
        parser = None
        try:
            parser = config_parser.ConfigParser(text, self)
            for statement in parser:
                yield statement.location.line_num, statement
        except (SyntaxError, ValueError, KeyError, TypeError, tokenize.TokenError) as error:
            with _located(text, file, parser.current_token.start[0] if parser else 1):
                raise ConfigError(_parse_fault(error)) from None

    def _apply(self, statement: Any) -> None:
        if isinstance(statement, config_parser.ImportStatement):
            if statement.module.startswith("__gin__"):
                raise ConfigError("dynamic registration is not supported; use @gin.configurable")
            if extra := _EXTRAS.get(statement.module):
                with needs_extra(extra):
                    importlib.import_module(statement.module)
            try:
                gin.parse_config(statement.format())
            except ModuleNotFoundError as error:
                own = [file.stem for path in self._open_files for file in path.parent.glob("*.py")]
                hint = suggest(statement.module, [name for name in own if name[0] != "_"])
                raise ConfigError(f"{first_line(error)}{hint}") from None
        elif isinstance(statement, config_parser.BindingStatement):
            scope, selector, parameter, value, _ = statement
            if (name := binding_name("", selector, parameter)) in RETIRED:
                if not self._is_in_a_stored_config():
                    raise ConfigError(f"{name} is gone: {RETIRED[name]}")
            elif parameter:
                value = _checked_value(selector, parameter, value)
                gin.bind_parameter((scope, selector, parameter), value)
            else:
                name = f"{scope}/{selector}".lstrip("/")
                self._defined_macros.add(name)
                gin.bind_parameter((name, "gin.macro", "value"), value)

    def _is_in_a_stored_config(self) -> bool:
        """Whether the statement is in a file that `train` wrote, which nobody should edit."""
        return any(
            file.name in (CONFIG, OPERATIVE_CONFIG) and file.with_name(MARK).is_file()
            for file in self._open_files
        )


@contextlib.contextmanager
def _located(text: str, file: Path | None, line: int) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        place = f"{file}, line {line}" if file else f"in {text!r}"
        raise ConfigError(f"{place}: {first_line(error)}") from None


def first_line(error: BaseException) -> str:
    """gin adds lines of its own to any error that passes through it."""
    return str(error).partition("\n")[0]


def _parse_fault(error: Exception) -> str:
    if isinstance(error, tokenize.TokenError):
        return "a bracket or a quote is not closed"
    if isinstance(error, SyntaxError):
        fault = str(error.msg).partition("\n")[0]
        if fault.startswith("malformed node"):  # the rest is the address of a syntax tree
            fault = "this is not a Python literal"
        return f"{fault} (write name.parameter = value, with text in quotes, and True or False)"
    return first_line(error)


def _look_up(selector: str) -> Any:
    registry = gin.config._REGISTRY  # gin has no public list of its names
    matches = registry.matching_selectors(selector)
    if len(matches) > 1:
        raise ConfigError(f"{selector!r} could be any of {sorted(matches)}")
    if not matches:
        names = [registry.minimal_selector(name) for name, _ in registry.items()]
        raise ConfigError(f"nothing named {selector!r} is configurable{suggest(selector, names)}")
    return registry[matches[0]].wrapped


def _check_brackets(selector: str, parameter: str, reference: Any) -> None:
    """A parameter that takes a callable may want a class itself, or an instance of it."""
    kind = reference.configurable.wrapped
    home = _look_up(selector).__module__
    if not inspect.isclass(kind):
        return
    takes = f"{selector}.{parameter} takes @{reference.scoped_selector}"
    is_function = any("__call__" in vars(base) for base in kind.__mro__)
    if issubclass(kind, nn.Module) and home.startswith("alfbuf.experiments"):
        is_function = False  # the learners and agents build their modules themselves
    if reference.evaluate and not is_function:
        raise ConfigError(f"{takes} without ()")
    if is_function and not reference.evaluate and home.startswith("alfbuf.replay"):
        raise ConfigError(f"{takes}(), with the brackets")


def _checked_value(selector: str, parameter: str, value: Any) -> Any:
    parameters = inspect.signature(_look_up(selector)).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    if parameter not in parameters and not takes_any:
        hint = suggest(parameter, parameters)
        raise ConfigError(f"{selector} has no parameter {parameter!r}{hint}")
    if parameter not in parameters:
        return value
    annotation = parameters[parameter].annotation
    is_union = typing.get_origin(annotation) in (UnionType, typing.Union)
    kinds = typing.get_args(annotation) if is_union else (annotation,)
    origins = [typing.get_origin(kind) or kind for kind in kinds]
    if isinstance(value, gin.config.ConfigurableReference):
        if {*origins} - {NoneType, typing.Literal} == {Callable}:
            _check_brackets(selector, parameter, value)
        return value
    if type(value) in kinds or (type(value) is int and float in kinds):
        return value
    if isinstance(value, list | tuple) and Sequence in origins:
        return value
    if type(value) is float and int in kinds and value.is_integer():  # such as 1e6
        return int(value)
    if all(origin in _KINDS for origin in origins):
        wanted = " or ".join(_KINDS[origin] for origin in origins)
        raise ConfigError(f"{selector}.{parameter} takes {wanted}, got {value!r}")
    return value
