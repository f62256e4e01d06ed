"""One process, with only what Windows offers. `make windows` runs far more."""

import ast
import re
from pathlib import Path

import pytest

import alfbuf
from tests.platforms.commands import python_on


@pytest.mark.timeout(600)
def test_single_process_tests_pass():
    report = python_on(
        "windows", "-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/platforms/on_windows.py"
    )
    assert re.search(r"\d+ passed in", report), report


def test_every_range_of_indices_names_its_dtype():
    """With NumPy 1.26 on Windows it would have 32 bits, and overflow only in a large buffer."""
    root = Path(alfbuf.__file__).parent
    bare = [
        f"{file.relative_to(root)}:{node.lineno}"
        for file in root.rglob("*.py")
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.Call)
        and ast.unparse(node.func) == "np.arange"
        and "dtype" not in [keyword.arg for keyword in node.keywords]
    ]
    assert not bare
