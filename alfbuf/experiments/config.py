"""Finding and reading gin files, with one clear line for each mistake."""

import contextlib
import importlib.util
import sys
import tokenize
from collections.abc import Iterator, Sequence
from importlib.machinery import PathFinder
from pathlib import Path
from typing import TypeAlias

import gin
from gin.config_parser import (
    BindingStatement,
    BlockDeclaration,
    ConfigParser,
    ImportStatement,
    IncludeStatement,
)

from alfbuf.errors import ConfigError
from alfbuf.experiments.configurables import checked_value, find_configurable
from alfbuf.experiments.gin_internals import MACRO_SELECTOR
from alfbuf.experiments.messages import first_line, suggest
from alfbuf.experiments.run_files import CONFIG, OPERATIVE_CONFIG, RUN_INFO
from alfbuf.extras import needs_extra
from alfbuf.replay import GoalEnvReward

_Statement: TypeAlias = BindingStatement | BlockDeclaration | ImportStatement | IncludeStatement

# The extra that installs each module that a shipped config imports.
_EXTRA_OF_MODULE = {"ale_py": "atari", "gymnasium_robotics": "mujoco", "mujoco": "mujoco"}

# Parameters that an earlier release had, each with its upgrade step. A stored run may bind them.
REMOVED_PARAMETERS = {"SAC.autograd": "SAC always uses autograd now, so delete this binding"}

# Every folder that `allow_imports_from` has been given in this process.
_import_folders: set[Path] = set()


def _find_shipped_folder() -> Path:
    """Returns ``alfbuf.configs`` if it is installed, and otherwise the checkout's ``configs/``."""
    spec = importlib.util.find_spec("alfbuf.configs")
    if spec and spec.origin:
        return Path(spec.origin).parent
    return Path(__file__).parents[2] / "configs"


SHIPPED_FOLDER = _find_shipped_folder()


def load_config(*configs: str | Path, bindings: Sequence[str] = ()) -> None:
    """Replaces gin's bindings with those of `configs`, and then `bindings`. Later ones win.

    An ``include`` is looked for beside the file that has it, then in the current folder, and then
    among the shipped configs. The first two folders are added to `sys.path`, so that a config can
    ``import`` modules from them.

    Args:
        *configs: paths of gin files, or names of shipped configs. The ``.gin`` may be left out.
        bindings: lines of gin, such as ``"train.seed = 1"``.

    Raises:
        ConfigError: if a config is missing or has a mistake. The message gives the file, the line
            and the nearest valid name.
        MissingExtraError: if a config imports a simulator whose extra is not installed.
    """
    gin.clear_config()
    allow_imports_from(Path())
    loader = _Loader()
    for config in configs:
        loader.read_file(_find_config(config))
    for binding in bindings:
        loader.read_text(binding.strip(), None)  # A script with CRLF leaves a carriage return.
    loader.check_macros()
    loader.bind_default_goal_env()


def shipped_configs() -> dict[str, str]:
    """Returns the description of each shipped config, by name. That is its first comment.

    A file whose name starts with an underscore is only for other configs to include.
    """
    descriptions = {}
    for file in sorted(SHIPPED_FOLDER.glob("[!_]*.gin")):
        lines = file.read_text(encoding="utf-8").splitlines()
        descriptions[file.stem] = lines[0].removeprefix("# ")
    return descriptions


def allow_imports_from(folder: Path) -> None:
    """Adds `folder` to the end of `sys.path`, and remembers it for `import_folders`."""
    folder = folder.resolve()
    _import_folders.add(folder)
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


def import_folders(config: str) -> list[str]:
    """Returns the folders given to `allow_imports_from` that hold a module which `config` imports.

    A run folder records them, so that another process can load its config.
    """
    packages = {
        statement.module.partition(".")[0]
        for statement in ConfigParser(config, _ReferencesAsText())
        if isinstance(statement, ImportStatement)
    }
    packages.discard("alfbuf")
    return sorted(
        str(folder)
        for folder in _import_folders
        if any(PathFinder.find_spec(package, [str(folder)]) for package in packages)
    )


def bindings_of(config: str) -> dict[str, str]:
    """Returns the text of each value in the text `config`, by name. It imports and binds nothing.

    For example, ``"NStep.n = 3"`` gives ``{"NStep.n": "3"}``.
    """
    bindings = {}
    for statement in ConfigParser(config, _ReferencesAsText()):
        if isinstance(statement, BindingStatement):
            name = binding_name(statement.scope, statement.selector, statement.arg_name)
            bindings[name] = repr(statement.value)
    return bindings


def binding_name(scope: str, selector: str, parameter: str) -> str:
    """Returns ``"scope/Name.parameter"``, without the parts that are empty.

    The selector's module is left out, because how much of it gin writes depends on what else has
    been imported.
    """
    name = selector.rpartition(".")[2]
    return f"{scope}/{name}.{parameter}".strip("/.")


def without_scope(name: str) -> str:
    """Returns ``"DQN.network"`` for ``"scope/DQN.network"``."""
    return name.rpartition("/")[2]


def _find_config(name: str | Path, folder: Path = Path(), including: Sequence[Path] = ()) -> Path:
    """Returns the file that `name` means: in `folder`, in the current folder, or shipped.

    The files in `including` are being read, and are passed over. So a user's config can include the
    shipped one of the same name.
    """
    places = [SHIPPED_FOLDER] if folder == SHIPPED_FOLDER else [folder, Path(), SHIPPED_FOLDER]
    candidates = [place / f"{name}{suffix}" for place in places for suffix in ("", ".gin")]
    files = [file for file in candidates if file.is_file()]
    for file in files:
        if file.resolve() not in including:
            return file

    if files:
        raise ConfigError(f"{name} includes itself")
    if "=" in str(name):
        raise ConfigError(f"there is no config {str(name)!r}; give a binding as --gin_param={name}")
    valid_names = list(shipped_configs())
    for neighbour in (folder / name).parent.glob("*.gin"):
        valid_names.append(str(Path(name).parent / neighbour.name))
    raise ConfigError(f"there is no config {str(name)!r}{suggest(str(name), valid_names)}")


class _Unquoted(str):
    """A string whose ``repr`` has no quotes."""

    __repr__ = str.__str__


class _ReferencesAsText:
    """A delegate for gin's parser that leaves references and macros as they are written."""

    def configurable_reference(self, name: str, evaluate: bool) -> str:
        return _Unquoted(f"@{name}()" if evaluate else f"@{name}")

    def macro(self, name: str) -> str:
        return _Unquoted(f"%{name}")


class _Loader:
    """Reads configs, and gives gin one checked statement at a time.

    gin's own reader takes a byte-order mark for a name, does not look beside a file for what it
    includes, and takes a misspelt macro for a new one. This class is also the delegate of gin's
    parser, which calls `configurable_reference` for each ``@name`` and `macro` for each ``%name``.
    """

    def __init__(self) -> None:
        self._gin_delegate = gin.config.ParserDelegate()
        self._open_files: list[Path] = []  # the file being read, after those that include it
        self._defined_macros: set[str] = set()
        self._used_macros: set[str] = set()
        self._referenced: list[object] = []

    def read_file(self, file: Path) -> None:
        try:
            text = file.read_text(encoding="utf-8-sig")
        except UnicodeDecodeError:
            raise ConfigError(f"{file} is not UTF-8 text; save it as UTF-8") from None
        if file.parent != SHIPPED_FOLDER:
            allow_imports_from(file.parent)
        self._open_files.append(file.resolve())
        self.read_text(text, file)
        self._open_files.pop()

    def read_text(self, text: str, file: Path | None) -> None:
        """Applies the statements in `text`, which came from `file`, or from no file if None."""
        for statement in self._parse(text, file):
            line = statement.location.line_num
            if isinstance(statement, IncludeStatement):
                folder = file.parent if file else Path()
                with _naming_the_place(text, file, line):
                    included = _find_config(statement.filename, folder, self._open_files)
                self.read_file(included)  # Its errors name their own file and line.
            elif isinstance(statement, ImportStatement):
                with _naming_the_place(text, file, line):
                    self._import(statement)
            elif isinstance(statement, BindingStatement):
                with _naming_the_place(text, file, line):
                    self._bind(statement)

    def check_macros(self) -> None:
        """Raises `ConfigError` for a macro that is used but not set, or set but not used."""
        if unset := self._used_macros - self._defined_macros:
            name = min(unset)
            raise ConfigError(f"the macro {name} is not set{suggest(name, self._defined_macros)}")
        if unused := self._defined_macros - self._used_macros:
            name = min(unused)
            raise ConfigError(f"nothing uses the macro {name}{suggest(name, self._used_macros)}")

    def bind_default_goal_env(self) -> None:
        """Binds ``GoalEnvReward.env`` to the experiment's own env, if it is needed and unbound."""
        if GoalEnvReward not in self._referenced:
            return
        try:
            gin.query_parameter("alfbuf.GoalEnvReward.env")
        except ValueError:
            gin.parse_config("alfbuf.GoalEnvReward.env = @alfbuf.make_env()")

    def configurable_reference(self, name: str, evaluate: bool) -> object:
        self._referenced.append(find_configurable(without_scope(name)))
        return self._gin_delegate.configurable_reference(name, evaluate)

    def macro(self, name: str) -> object:
        reference = self._gin_delegate.macro(name)
        if reference.selector == MACRO_SELECTOR:  # Otherwise it is a ``gin.constant``.
            self._used_macros.add(name)
        return reference

    def _parse(self, text: str, file: Path | None) -> Iterator[_Statement]:
        """Yields each statement before it parses the next, which may need what this one imports."""
        parser = None
        try:
            parser = ConfigParser(text, self)
            yield from parser
        except (SyntaxError, ValueError, KeyError, TypeError, tokenize.TokenError) as error:
            line = parser.current_token.start[0] if parser else 1
            with _naming_the_place(text, file, line):
                raise ConfigError(_describe_parse_error(error)) from None

    def _import(self, statement: ImportStatement) -> None:
        if statement.module.startswith("__gin__"):
            raise ConfigError("dynamic registration is not supported; use @gin.configurable")
        if statement.module in _EXTRA_OF_MODULE:
            # gin imports it too, but its error would not name the extra to install.
            with needs_extra(_EXTRA_OF_MODULE[statement.module]):
                importlib.import_module(statement.module)
        try:
            gin.parse_config(statement.format())
        except ModuleNotFoundError as error:
            nearby_modules = [
                module.stem for file in self._open_files for module in file.parent.glob("[!_]*.py")
            ]
            hint = suggest(statement.module, nearby_modules)
            raise ConfigError(f"{first_line(error)}{hint}") from None

    def _bind(self, statement: BindingStatement) -> None:
        scope, selector, parameter, value, _ = statement
        name = binding_name("", selector, parameter)
        if name in REMOVED_PARAMETERS:
            if not self._is_reading_a_stored_config():
                raise ConfigError(f"{name} is gone: {REMOVED_PARAMETERS[name]}")
        elif parameter:
            value = checked_value(selector, parameter, value)
            gin.bind_parameter((scope, selector, parameter), value)
        else:  # ``NAME = value`` sets a macro.
            macro = f"{scope}/{selector}".lstrip("/")
            self._defined_macros.add(macro)
            gin.bind_parameter((macro, MACRO_SELECTOR, "value"), value)

    def _is_reading_a_stored_config(self) -> bool:
        """Returns whether an open file is one that `train` wrote, which nobody should edit."""
        return any(
            file.name in (CONFIG, OPERATIVE_CONFIG) and file.with_name(RUN_INFO).is_file()
            for file in self._open_files
        )


@contextlib.contextmanager
def _naming_the_place(text: str, file: Path | None, line: int) -> Iterator[None]:
    """Turns a `ValueError` into a `ConfigError` that gives the file and line, or quotes `text`."""
    try:
        yield
    except ValueError as error:
        place = f"{file}, line {line}" if file else f"in {text!r}"
        raise ConfigError(f"{place}: {first_line(error)}") from None


def _describe_parse_error(error: Exception) -> str:
    if isinstance(error, tokenize.TokenError):
        return "a bracket or a quote is not closed"
    if isinstance(error, SyntaxError):
        fault = str(error.msg).partition("\n")[0]
        if fault.startswith("malformed node"):  # The rest is the address of a syntax tree.
            fault = "this is not a Python literal"
        return f"{fault} (write name.parameter = value, with text in quotes, and True or False)"
    return first_line(error)
