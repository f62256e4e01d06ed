"""The rules of style that ruff has no check for."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
FOLDERS = ["alfbuf", "benchmarks", "examples", "tests"]
RELEASED_PROGRAMS = ROOT / "tests" / "released" / "manual_2d45546"


def packed_lines(source):
    """The numbers of the lines that make several assignments, where each could have its own."""
    assignments = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Assign)]
    return sorted(node.lineno for node in assignments if is_packed(node))


def is_packed(assignment):
    targets = assignment.targets[0]
    values = assignment.value
    if not (isinstance(targets, ast.Tuple) and isinstance(values, ast.Tuple)):
        return False
    is_swap = set(map(ast.unparse, targets.elts)) == set(map(ast.unparse, values.elts))
    return not is_swap


def test_a_packed_line_is_found():
    assert packed_lines("a, b = 1, 2\na, b = b, a\na, b = pair\na.x, b = b, 0") == [1, 4]


@pytest.mark.parametrize("folder", FOLDERS)
def test_each_assignment_has_its_own_line(folder):
    packed = [
        f"{file.relative_to(ROOT)}:{line}"
        for file in sorted((ROOT / folder).rglob("*.py"))
        if file.parent != RELEASED_PROGRAMS
        for line in packed_lines(file.read_text(encoding="utf-8"))
    ]
    assert not packed, "\n".join(packed)
