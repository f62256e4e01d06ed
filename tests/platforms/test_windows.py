"""One process, with only what Windows offers. `make windows` runs far more."""

import ast
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import alfbuf
from tests.platforms.commands import environment, python_on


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


WITHOUT_C = """
import alfbuf
spec = alfbuf.TensorSpec(())
buffer = alfbuf.ReplayBuffer(spec, 1, selector=alfbuf.replay.Prioritized())
buffer.add(3.0)
buffer.save("file")
print(alfbuf.engine.NAME, alfbuf.load("file").get_batch(2)[0].tolist())
for options in [{"allow_multiprocess": True}, {"path": "folder"}]:
    try:
        alfbuf.RingBuffer(spec, 1, **options)
    except alfbuf.errors.UnsupportedError as error:
        print(error)
"""


def test_off_linux_an_install_without_the_c_core_serves_one_process(tmp_path):
    ignored = shutil.ignore_patterns("*.so")
    shutil.copytree(Path(alfbuf.__file__).parent, tmp_path / "alfbuf", ignore=ignored)
    first, *errors = subprocess.check_output(
        [sys.executable, "-c", WITHOUT_C],
        env=environment("macos") | {"ALFBUF_KERNELS": ""},
        cwd=tmp_path,
        text=True,
    ).splitlines()
    assert first == "plain [3.0, 3.0]"
    assert ["needs the C core" in error for error in errors] == [True, True]
