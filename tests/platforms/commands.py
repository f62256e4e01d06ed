"""Running commands on a simulated system."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def environment(system):
    """Every Python that starts in it, and each of its children, simulates `system`."""
    paths = [Path(__file__).with_name("startup"), ROOT, os.environ.get("PYTHONPATH")]
    inherited = {name: value for name, value in os.environ.items() if name != "ALFBUF_SYSTEM"}
    return inherited | {
        "SIMULATED_SYSTEM": system,
        "PYTHONPATH": os.pathsep.join(str(path) for path in paths if path),
        "PYTEST_PLUGINS": "tests.platforms.plugin",
    }


def python_on(system, *arguments, folder=ROOT):
    """What it printed, once it has ended well."""
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=environment(system),
        cwd=folder,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stdout
    return done.stdout
