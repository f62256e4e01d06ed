"""The programs in the manual of release 2d45546 still run.

Each file in ``manual_2d45546`` holds the Python blocks of one page, joined in order, and is never
edited. A program that a deliberate change breaks gets its upgrade step in `UPGRADES`.
"""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
PAGES = {file.stem: file.read_text() for file in sorted(HERE.glob("manual_2d45546/*.py"))}

# For each page, its (old text, new text) pairs. CHANGELOG.md gives users the same steps.
UPGRADES = {
    # A buffer refuses a layout that contradicts the vector env whose spec it has. The actors here
    # fill theirs from other envs, so its spec comes from one of those.
    "online": [("step_spec(envs), 8, 10_000", "step_spec(make_env()), 8, 10_000")],
}

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="the programs run as forks")


def upgraded(page):
    program = PAGES[page]
    for old, new in UPGRADES.get(page, []):
        assert program.count(old) == 1, f"{page} must have {old!r} once"
        program = program.replace(old, new)
    return program


def failures_of(programs, root):
    """Runs the programs, which are given by name. Returns the output of each one that failed."""
    for name, program in programs.items():
        (root / name).mkdir()
        (root / name / "script.py").write_text(program)
    command = [sys.executable, HERE / "run_programs.py", *(root / name for name in programs)]
    with subprocess.Popen(command, start_new_session=True) as runner:
        try:
            assert runner.wait(timeout=400) == 0
        finally:
            if runner.returncode is None:
                os.killpg(runner.pid, signal.SIGKILL)
    return {
        name: (root / name / "output.txt").read_text()
        for name in programs
        if (root / name / "status.txt").read_text() != "0"
    }


@pytest.mark.timeout(420)
def test_every_program_runs_with_only_the_listed_upgrades(tmp_path):
    assert len(PAGES) == 17
    programs = {page: upgraded(page) for page in PAGES}
    # These have to fail. One shows that a failure is seen, the rest that each upgrade is needed.
    broken = {"broken": "assert __name__ != '__main__'"}
    broken |= {f"{page}_as_released": PAGES[page] for page in UPGRADES}

    failures = failures_of(programs | broken, tmp_path)

    reports = [f"{page}:\n{failures[page]}" for page in programs if page in failures]
    assert not reports, "\n".join(reports)
    assert failures.keys() == broken.keys()
