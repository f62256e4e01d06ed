"""A program that follows the docs of a release keeps working. Additions are allowed."""

import importlib
import json
import os
import subprocess
import sys
from pathlib import Path

import gin
import pytest

from alfbuf.experiments import load_config
from tests.released import surface

RELEASED = json.loads((Path(__file__).parent / "surface_2d45546.json").read_text())

# Deliberate breaks, each with what `breaks` says of it. CHANGELOG.md has their upgrade steps.
SAC_TAKES = [
    *("observation_spec", "action_spec", "network"),
    *("learning_rate", "target_rate", "temperature"),
]
SAC_LOST_AUTOGRAD = f"took {[*SAC_TAKES, 'autograd']} by position, and takes {SAC_TAKES}"
CHANGED_NAMES = {
    "alfbuf:exclude_from_ddp": "is gone",
    "alfbuf.experiments:SAC": SAC_LOST_AUTOGRAD,
    "alfbuf.data:from_lerobot": "the default of compress was None, and is 'copy'",
}
CHANGED_GIN_NAMES = {"alfbuf.SAC": SAC_LOST_AUTOGRAD}
LOST_BASES = {"alfbuf:Ragged": {"builtins.tuple"}}


def parsed(parameters):
    """Each parameter's kind and default, by name and in order."""
    found = {}
    for text in parameters:
        head, _, default = text.partition("=")
        kind, _, name = head.rpartition(" ")
        found[kind if kind.startswith("var_") else name] = kind, default
    return found


def breaks(old, new):
    """Why a use of `old` could fail on `new`, if it could."""
    if old is None or old == "attribute" or old == new:
        return None
    if not (isinstance(old, list) and isinstance(new, list)):
        return f"was {old}, and is {new}"
    old = parsed(old)
    new = parsed(new)
    before, now = ([name for name, (kind, _) in each.items() if not kind] for each in (old, new))
    if now[: len(before)] != before or ("var_positional" in old and now != before):
        return f"took {before} by position, and takes {now}"
    for name, (_, default) in old.items():
        if name not in new:
            return f"lost {name}"
        if default and new[name][1] != default:
            return f"the default of {name} was {default}, and is {new[name][1] or 'gone'}"
    for name, (kind, default) in new.items():
        if name not in old and not default and not kind.startswith("var_"):
            return f"needs {name}"
    return None


@pytest.mark.parametrize(
    ("new", "fault"),
    [
        (["a", "b=1", "keyword_only c=2"], None),
        (["a=0", "b=1", "c=2", "d=3", "var_keyword more"], None),
        (["a", "keyword_only c=2"], "by position"),
        (["b=1", "a", "keyword_only c=2"], "by position"),
        (["x", "b=1", "keyword_only c=2"], "by position"),
        (["a", "keyword_only b=1", "keyword_only c=2"], "by position"),
        (["a", "b=1"], "lost c"),
        (["a", "b=2", "keyword_only c=2"], "default of b"),
        (["a", "b=1", "keyword_only c"], "default of c"),
        (["a", "b=1", "keyword_only c=2", "keyword_only d"], "needs d"),
        ("attribute", "and is attribute"),
    ],
)
def test_what_counts_as_a_break(new, fault):
    found = breaks(["a", "b=1", "keyword_only c=2"], new)
    assert fault in found if fault else found is None


def test_names_and_signatures():
    faults = {}
    for path, old in RELEASED["names"].items():
        module, _, name = path.partition(":")
        try:
            assert name.partition(".")[0] in importlib.import_module(module).__all__
            faults[path] = breaks(old, surface.look_up(path))
        except (AssertionError, AttributeError):
            faults[path] = "is gone"
    assert {path: fault for path, fault in faults.items() if fault} == CHANGED_NAMES


def test_base_classes():
    now = surface.base_classes()
    lost = {path: set(old) - set(now[path]) for path, old in RELEASED["bases"].items()}
    assert {path: bases for path, bases in lost.items() if bases} == LOST_BASES


def test_gin_names_and_their_parameters():
    now = surface.gin_names()
    assert RELEASED["gin"].keys() - now.keys() == set()
    faults = {name: breaks(old, now[name]) for name, old in RELEASED["gin"].items()}
    assert {name: fault for name, fault in faults.items() if fault} == CHANGED_GIN_NAMES


def test_short_gin_names_stay_unambiguous():
    surface.gin_names()
    for name in RELEASED["gin"]:
        assert gin.get_configurable(name.rpartition(".")[2]) is gin.get_configurable(name)


@pytest.mark.parametrize(("name", "flags"), RELEASED["commands"].items())
def test_commands_and_flags(name, flags):
    status, said = surface.command([name, *(f"--{flag}=1" for flag in flags), "--unknown"])
    assert status == 2
    assert f"{name} has no flag --unknown" in said  # it names the first that it does not know


@pytest.mark.parametrize("file", RELEASED["configs"])
def test_shipped_configs(file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    try:
        load_config(file.removesuffix(".gin"))
        assert "=" in gin.config_str()
    finally:
        gin.clear_config()


@pytest.mark.parametrize("value", RELEASED["kernels"])
def test_alfbuf_kernels(value):
    command = [sys.executable, "-m", "alfbuf", "info"]
    environment = os.environ | {"ALFBUF_KERNELS": value}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.stdout.split()[:2] == ["kernels", value], done.stderr
