"""Lists the documented surface of the alfbuf that is imported.

`python tests/released/surface.py DOCS > FILE` stores it, once for each release, where DOCS is that
release's ``docs`` folder. The list of a release is never made again, since it stands for the
programs that were written against it.
"""

import contextlib
import dataclasses
import importlib
import inspect
import io
import json
import re
import sys
import tempfile
from pathlib import Path

import gin

MODULES = [
    "alfbuf",
    *(f"alfbuf.{name}" for name in ("collect", "data", "data.sb3", "distributed", "envs")),
    *(f"alfbuf.{name}" for name in ("errors", "experiments", "ipc", "nest", "replay")),
]

# Members that the manual or a docstring tells users of, though the API page has no entry for them.
NAMED_IN_PROSE = {
    "BoundedTensorSpec": {"minimum", "maximum"},
    "Online": {"beta"},
    "Recent": {"beta"},
    "RLock": {"acquire", "release"},
    "SB3ReplayBuffer": {"add", "reset", "sample"},
    "TensorSpec": {"shape", "dtype"},
}
# Only a buffer makes these, so their constructors are not for users.
MADE_BY_A_BUFFER = ("Anchors", "Rows")
PROTOCOLS = {
    *("__call__", "__contains__", "__enter__", "__eq__", "__exit__", "__getitem__", "__iter__"),
    *("__len__", "__next__"),
}
KERNELS = ["c", "plain"]


def is_ours(value):
    return getattr(value, "__module__", "").partition(".")[0] == "alfbuf"


def as_text(default):
    """Classes, functions and modules go by their name, as the place that they are in may change."""
    return default.__name__ if callable(default) or inspect.ismodule(default) else repr(default)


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


def shown_on_api_page(docs):
    """The dotted name of each entry that Sphinx puts on the page."""
    from sphinx.application import Sphinx

    with tempfile.TemporaryDirectory() as output:
        app = Sphinx(docs, docs, output, output, "dummy", status=None)
        app.build()
    return set(app.env.domains["py"].objects)


def documented_members(cls, shown):
    """Those that the page shows for the class or a base, as an entry or in its docstring."""
    bases = [base for base in cls.__mro__ if is_ours(base)]
    members = {name for base in bases for name in vars(base)}
    members |= set(getattr(cls, "__dataclass_fields__", ()))
    entries = {tuple(name.split(".")[-2:]) for name in shown if "." in name}
    documented = set(PROTOCOLS)
    for base in bases:
        documented |= NAMED_IN_PROSE.get(base.__name__, set())
        documented |= {name for owner, name in entries if owner == base.__name__}
    for base in bases:
        if any(name == base.__name__ for _, name in entries):
            documented |= set(re.findall(r"^ {4}(\w+): ", inspect.getdoc(base) or "", re.M))
    if dataclasses.is_dataclass(cls):
        documented |= set(inspect.signature(cls).parameters)
    return sorted(members & documented)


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


def python_names(shown):
    names = {}
    for module in modules():
        for name in module.__all__:
            if f"{module.__name__}.{name}" not in shown:
                continue
            value = getattr(module, name)
            path = f"{module.__name__}:{name}"
            names[path] = "attribute" if name in MADE_BY_A_BUFFER else look_up(path)
            for each in documented_members(value, shown) if inspect.isclass(value) else []:
                names[f"{path}.{each}"] = look_up(f"{path}.{each}")
    return names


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
    for name in names:
        package, _, short_name = name.rpartition(".")
        # The parameters of other libraries' classes are their own.
        if package != "alfbuf" or short_name in MADE_BY_A_BUFFER:
            names[name] = None
    return names


def command(arguments):
    """The exit status, and all that the command printed."""
    from alfbuf.cli import main

    text = io.StringIO()
    with contextlib.redirect_stdout(text), contextlib.redirect_stderr(text):
        return main(arguments), text.getvalue()


def commands():
    """The flags of each command, as its help gives them."""
    blocks = re.split(r"^  (?=\w)", command(["--help"])[1], flags=re.MULTILINE)[1:]
    return {block.split()[0]: re.findall(r"--(\w+)", block) for block in blocks}


def main():
    import alfbuf

    shipped = Path(importlib.import_module("alfbuf.configs").__file__).parent
    surface = {
        "names": python_names(shown_on_api_page(sys.argv[1])),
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
