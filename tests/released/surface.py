"""Lists the public surface of the alfbuf that is imported.

`python tests/released/surface.py > FILE` stores it, once for each release. The list of a release
is never made again, since it stands for the programs that were written against it.
"""

import contextlib
import dataclasses
import importlib
import inspect
import io
import json
import re
import sys
from pathlib import Path

import gin

MODULES = [
    "alfbuf",
    *(f"alfbuf.{name}" for name in ("collect", "data", "data.sb3", "distributed", "envs")),
    *(f"alfbuf.{name}" for name in ("errors", "experiments", "experiments.agents", "ipc")),
    *(f"alfbuf.{name}" for name in ("nest", "replay", "specs")),
]

# Members without an underscore that the API page does not show, by package.
INTERNAL = {
    "replay": {
        *("admits_draw", "admits_write", "bounds", "field", "flags", "forgive", "note_starving"),
        *("BUILT_IN", "bars_by_priority", "chances", "check_order", "check_priorities", "draw"),
        *("check_state", "correction", "mass", "note_draw", "note_largest", "set_priorities"),
        "slots",
    },
    "ipc": {"call", "commit", "held", "memory", "notify", "reset", "store", "version"},
}
PROTOCOLS = {
    *("__call__", "__contains__", "__enter__", "__eq__", "__exit__", "__getitem__", "__iter__"),
    *("__len__", "__next__"),
}
KERNELS = ["c", "plain"]


def is_ours(value):
    return getattr(value, "__module__", "").partition(".")[0] == "alfbuf"


def as_text(default):
    """Classes and functions go by their name, as their module may change."""
    return default.__name__ if callable(default) else repr(default)


def parameters(function):
    """Each as ``"name=default"``, after its kind unless that is the usual one. None if unknown."""
    try:
        found = inspect.signature(function).parameters.values()
    except ValueError:
        return None
    return [
        f"{each.kind.name.lower()} {each.name}".removeprefix("positional_or_keyword ")
        + ("" if each.default is each.empty else f"={as_text(each.default)}")
        for each in found
    ]


def member(cls, name):
    """A method's parameters, or whether an attribute can be assigned."""
    if name in getattr(cls, "__dataclass_fields__", ()):
        return "attribute"
    static = inspect.getattr_static(cls, name)
    if isinstance(static, property) and static.fset:
        return "assignable"
    if isinstance(static, classmethod | staticmethod):
        return parameters(getattr(cls, name))
    found = parameters(static) if callable(static) else None
    return "attribute" if found is None else found[1:]


def public_members(cls):
    names = {name for base in cls.__mro__ if is_ours(base) for name in vars(base)}
    names = {name for name in names if not name.startswith("_") or name in PROTOCOLS}
    names -= INTERNAL.get(cls.__module__.split(".")[1], set())
    if cls.__name__ == "RLock":
        names.remove("wait")  # its monitor's; an Event's is public
    if dataclasses.is_dataclass(cls):
        names |= {field.name for field in dataclasses.fields(cls) if field.name[0] != "_"}
    return sorted(names)


def public_bases(cls):
    """Ours by their public name, and other libraries' by their package and name."""
    public = [getattr(module, name) for module in modules() for name in module.__all__]
    return sorted(
        f"{base.__module__.partition('.')[0]}.{base.__name__}"
        for base in cls.__mro__[1:-1]
        if any(base is each for each in public)
        or not (is_ours(base) or base.__module__ in ("abc", "typing"))
    )


def modules():
    return [importlib.import_module(name) for name in MODULES]


def python_names():
    paths = []
    for module in modules():
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}:{name}"
            members = public_members(value) if inspect.isclass(value) else []
            paths += [path, *(f"{path}.{each}" for each in members)]
    names = {path: look_up(path) for path in paths}
    return names | {"alfbuf.replay:Rows": "attribute"}  # which only a buffer makes


def look_up(path):
    """The parameters or the kind of ``"module:name"`` or ``"module:class.member"``."""
    module, _, name = path.partition(":")
    name, _, attribute = name.partition(".")
    value = getattr(importlib.import_module(module), name)
    if attribute:
        return member(value, attribute)
    return parameters(value) if callable(value) else "attribute"


def base_classes():
    return {
        f"{module.__name__}:{name}": public_bases(getattr(module, name))
        for module in modules()
        for name in module.__all__
        if inspect.isclass(getattr(module, name))
    }


def gin_names():
    importlib.import_module("alfbuf.experiments.ray_experience")
    names = {
        name: parameters(entry.wrapped)
        for name, entry in sorted(gin.config._REGISTRY.items())
        if name.startswith(("alfbuf.", "gymnasium.", "torch."))
    }
    # Only a buffer makes Rows, and the parameters of other libraries' classes are their own.
    return {
        k: v if k.startswith("alfbuf.") and k != "alfbuf.Rows" else None for k, v in names.items()
    }


def command(arguments):
    """The exit status, and all that the command printed."""
    from alfbuf.experiments.cli import main

    text = io.StringIO()
    with contextlib.redirect_stdout(text), contextlib.redirect_stderr(text):
        return main(arguments), text.getvalue()


def commands():
    """The flags of each command, as its help gives them."""
    blocks = re.split(r"^  (?=\w)", command(["--help"])[1], flags=re.MULTILINE)[1:]
    return {block.split()[0]: re.findall(r"^ +--(\w+)", block, re.MULTILINE) for block in blocks}


def main():
    import alfbuf

    shipped = Path(importlib.import_module("alfbuf.configs").__file__).parent
    surface = {
        "names": python_names(),
        "bases": base_classes(),
        "gin": gin_names(),
        "commands": commands(),
        "configs": sorted(file.name for file in shipped.glob("*.gin")),
        "kernels": KERNELS,
    }
    print(f"listed {alfbuf.__file__}", file=sys.stderr)
    sections = []
    for title, section in surface.items():  # one line for each name
        text = json.dumps(section)
        if isinstance(section, dict):
            lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in section.items())
            text = "{\n  " + ",\n  ".join(lines) + "\n}"
        sections.append(f'"{title}": {text}')
    print("{\n" + ",\n".join(sections) + "\n}")


if __name__ == "__main__":
    main()
