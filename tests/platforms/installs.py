"""Installs a wheel, an sdist and a git URL, and trains with each outside the checkout.

The git URL gives the last commit. All go in turn into one new venv, since torch is large.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.platforms.commands import ROOT


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

        def run(*command):
            return subprocess.check_output(command, cwd=folder, env=environment, text=True)

        run(sys.executable, "-m", "build", "--outdir", folder, ROOT)
        run(sys.executable, "-m", "venv", "venv")
        python, alfbuf = folder / "venv/bin/python", folder / "venv/bin/alfbuf"
        sources = {
            "wheel": next(folder.glob("*.whl")),
            "sdist": next(folder.glob("*.tar.gz")),
            "git": f"git+{ROOT.as_uri()}",
        }
        for kind, source in sources.items():
            run(python, "-m", "pip", "install", "-q", "--no-compile", source, *sys.argv[1:])
            summary = json.loads(run(alfbuf, "train", "dqn_cartpole", f"--root_dir={kind}"))
            print(f"{kind}: {summary}", flush=True)
            assert summary["reached_target"] and summary["kernels"] == "c"
            run(python, "-m", "pip", "uninstall", "-y", "alfbuf")


if __name__ == "__main__":
    main()
