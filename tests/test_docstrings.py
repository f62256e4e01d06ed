"""Every public call has a docstring that somebody wrote, and that names each of its arguments."""

import dataclasses
import importlib
import inspect
import re
from typing import NamedTuple

import pytest

PACKAGES = [
    "alfbuf",
    "alfbuf.collect",
    "alfbuf.data",
    "alfbuf.data.sb3",
    "alfbuf.distributed",
    "alfbuf.envs",
    "alfbuf.errors",
    "alfbuf.experiments",
    "alfbuf.ipc",
    "alfbuf.nest",
    "alfbuf.replay",
]


def written_docstring(value):
    """Empty for the text that dataclasses and named tuples make up, such as "Point(x, y)"."""
    text = value.__doc__ or ""
    is_made_up = inspect.isclass(value) and text.startswith(f"{value.__name__}(")
    return "" if is_made_up else text


def arguments_of(value):
    if inspect.isclass(value) and not (inspect.isfunction(value.__init__) or is_tuple(value)):
        return []  # Its constructor is built in, as an exception's is.
    if isinstance(value, property):
        return []
    parameters = inspect.signature(value).parameters.values()
    return [
        each.name
        for each in parameters
        if each.name != "self" and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    ]


def is_tuple(kind):
    return issubclass(kind, tuple)


def faults_of(name, value):
    text = written_docstring(value)
    if not text:
        return [f"{name} has no docstring"]
    faults = [
        f"{name} does not describe {argument}"
        for argument in arguments_of(value)
        if not re.search(rf"`{argument}`|^ *{argument}:", text, re.MULTILINE)
    ]
    if not text.strip().partition("\n")[0].endswith("."):
        faults.append(f"{name} does not begin with a line that ends in a full stop")
    return faults


def public_members(kind):
    """Its own methods and properties. One that overrides another may leave the text to that."""
    for name, member in vars(kind).items():
        if name.startswith("_") or not (inspect.isfunction(member) or isinstance(member, property)):
            continue
        overrides = any(hasattr(base, name) for base in kind.__mro__[1:])
        if member.__doc__ or not overrides:
            yield name, member


def all_faults_of(name, value):
    faults = faults_of(name, value)
    if inspect.isclass(value):
        for member_name, member in public_members(value):
            faults += faults_of(f"{name}.{member_name}", member)
    return faults


@pytest.mark.parametrize("package", PACKAGES)
def test_every_public_call_is_described(package):
    module = importlib.import_module(package)
    faults = []
    for name in module.__all__:
        value = getattr(module, name)
        if inspect.isclass(value) or inspect.isfunction(value):
            faults += all_faults_of(name, value)
    assert not faults, "\n".join(faults)


def test_a_made_up_docstring_does_not_count():
    @dataclasses.dataclass
    class Point:
        x: int

    class Pair(NamedTuple):
        first: int

    assert all_faults_of("Point", Point) == ["Point has no docstring"]
    assert all_faults_of("Pair", Pair) == ["Pair has no docstring"]


def test_an_argument_that_is_left_out_is_found():
    @dataclasses.dataclass
    class Point:
        """A point whose first coordinate is `x`."""

        x: int
        y: int

        def move(self, distance):
            """Moves it."""

    assert all_faults_of("Point", Point) == [
        "Point does not describe y",
        "Point.move does not describe distance",
    ]
