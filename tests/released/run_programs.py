"""Runs programs one after another, each as ``python script.py`` in its own folder would run it.

Each argument is a folder with a ``script.py``. The folder gets ``output.txt``, and the exit status
in ``status.txt``. Every program is a fork of this process, so torch is imported only once.
"""

import importlib
import os
import runpy
import sys
from pathlib import Path


def become_program(folder):
    os.chdir(folder)
    with open("output.txt", "w") as output:
        os.dup2(output.fileno(), sys.stdout.fileno())
        os.dup2(output.fileno(), sys.stderr.fileno())
    script = str(folder / "script.py")
    sys.argv = [script]
    sys.path[0] = str(folder)
    runpy.run_path(script, run_name="__main__")
    sys.exit()


def main():
    # alfbuf is left for the programs to import, since the order of their imports could matter.
    for name in ("torch", "torch._dynamo", "gymnasium"):
        importlib.import_module(name)
    for folder in map(Path, sys.argv[1:]):
        child = os.fork()
        if child == 0:
            become_program(folder)
        _, status = os.waitpid(child, 0)
        (folder / "status.txt").write_text(str(os.waitstatus_to_exitcode(status)))


if __name__ == "__main__":
    main()
