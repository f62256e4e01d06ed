"""Every example runs, and so do the Python blocks of every page, joined in order."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def code_of(file):
    text = file.read_text(encoding="utf-8")
    return text if file.suffix == ".py" else "\n".join(BLOCK.findall(text))


FILES = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*.py")]
FOR_GPUS = ["gpu_simulator.py", "one_graph.py", "resets_in_place.py"]


def run(file, folder, **variables):
    (folder / "script.py").write_text(code_of(file), encoding="utf-8")
    done = subprocess.run(
        [sys.executable, "script.py"],
        cwd=folder,
        env=os.environ | variables,
        capture_output=True,
        text=True,
        timeout=170,
    )
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("file", sorted(filter(code_of, FILES)), ids=lambda file: file.name)
def test_it_runs(file, tmp_path):
    run(file, tmp_path)


@pytest.mark.parametrize("name", FOR_GPUS)
def test_it_runs_on_the_engine_that_a_gpu_would_use(name, tmp_path):
    run(ROOT / "examples" / name, tmp_path, ALFBUF_KERNELS="plain", OMP_NUM_THREADS="1")
