"""Installs a wheel, an sdist and a git URL, and trains with each outside the checkout.

The git URL gives the last commit. All go in turn into one new venv, since torch is large.
The sdist is also built with a PATH that has no compiler, and with a compiler that fails.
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

        def run(*command, **changes):
            return subprocess.check_output(
                command, cwd=folder, env=environment | changes, text=True
            )

        run(sys.executable, "-m", "build", "--outdir", folder, ROOT)
        run(sys.executable, "-m", "venv", "venv")
        python = folder / "venv/bin/python"
        alfbuf = folder / "venv/bin/alfbuf"
        install = [python, "-m", "pip", "install", "-q", "--no-compile", *sys.argv[1:]]
        sdist = next(folder.glob("*.tar.gz"))
        # pip would keep the wheel that it builds from an sdist, and use it for the next install.
        uncached = [sdist, "--no-cache-dir"]
        ways = {
            "wheel": ([next(folder.glob("*.whl"))], {}),
            "sdist": (uncached, {}),
            "no compiler": (uncached, {"PATH": str(python.parent), "CC": ""}),
            "git": ([f"git+{ROOT.as_uri()}"], {}),
        }
        for kind, (source, changes) in ways.items():
            run(*install, *source, **changes)
            summary = json.loads(run(alfbuf, "train", "dqn_cartpole", f"--root_dir={kind}"))
            print(f"{kind}: {summary}", flush=True)
            assert summary["reached_target"] and summary["kernels"] == "c"
            run(python, "-m", "pip", "uninstall", "-y", "alfbuf")
        failed = subprocess.run(
            [*install, *uncached], env=environment | {"CC": "false"}, capture_output=True, text=True
        )
        assert failed.returncode and "Failed building wheel" in failed.stderr, failed.stderr
        print("a build that fails, fails the install")


if __name__ == "__main__":
    main()
