"""Runs benchmark suites, prints their rows, and writes them to benchmarks/results/.

With PYTHONPATH set to another checkout, that checkout's alfbuf is measured.
"""

import argparse
import contextlib
import importlib
import importlib.metadata
import json
import os
import platform
import subprocess
import sys
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import psutil
import torch

from benchmarks.timing import Row, Run, is_met, number, target_text

ROOT = Path(__file__).resolve().parent.parent
RESULTS = ROOT / "benchmarks" / "results"
# Modules with `rows(run)`.
SUITES = [
    "vectors",
    "frames",
    "features",
    "costs",
    "cliffs",
    "launches",
    "queues",
    "scaling",
    "growth",
    "files",
    "episodes",
    "compression",
    "datasets",
    "training_sets",
    "advantages",
]
# Modules with a `main()`, which write their own results and have no quick form.
SCRIPTS = ["vector_env", "sb3", "sharded", "learning", "cuda"]
PACKAGES = [
    "alfbuf",
    "torch",
    "numpy",
    "cpprb",
    "stable-baselines3",
    "tianshou",
    "faster-fifo",
    "simplejpeg",
]


def measured_tree() -> Path:
    import alfbuf

    return Path(alfbuf.__file__).resolve().parent.parent


def machine() -> dict[str, Any]:
    from alfbuf import engine

    lines = Path("/proc/cpuinfo").read_text(encoding="utf-8").splitlines()
    models = (line.split(":")[1].strip() for line in lines if line.startswith("model name"))
    return {
        "processor": next(models, platform.machine()),
        "cores": len(os.sched_getaffinity(0)),
        "memory_gib": round(psutil.virtual_memory().total / 2**30),
        "system": f"{platform.system()} {platform.machine()}",
        "kernels": engine.NAME,
        "busy_percent_before": psutil.cpu_percent(0.5),
    }


def show(row: Row) -> None:
    def text(value: dict[str, float]) -> str:
        median, low, high = map(number, value.values())
        return f"{median:>10}" + (f"  ({low} to {high})" if low != high else "")

    verdict = {True: ": met", False: ": MISSED", None: ""}[is_met(row)]
    target = f"   target {target_text(row)}{verdict}" if verdict else ""
    lines = [f"{row['name']}  [{row['unit']}]{target}"]
    lines += [f"  {column:36}{text(value)}" for column, value in row["values"].items()]
    if "ratio" in row:
        lines.append(f"  {row['ratio_of']:36}{text(row['ratio'])}")
    print(*lines, sep="\n", flush=True)


def installed_versions() -> dict[str, str]:
    versions = {}
    for package in PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return versions


def record(name: str, measured: Iterable[Row], run: Run, folder: Path) -> list[Row]:
    """Prints each row as it is measured, and then writes them all to a file in `folder`."""
    began = time.perf_counter()
    hardware = machine()
    rows = []
    for row in measured:
        show(row)
        rows.append(row)
    if not rows:
        return rows
    result = {
        "machine": hardware,
        "versions": {"python": platform.python_version(), **installed_versions(), **run.versions},
        "quick": run.quick,
        "seconds": round(time.perf_counter() - began),
        "notes": run.notes,
        "rows": rows,
    }
    file = folder / f"{name}.json"
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps(result, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")
    print(*run.notes, f"Wrote {os.path.relpath(file)} after {result['seconds']} s.\n", sep="\n")
    return rows


def main() -> None:
    names = [*SUITES, *SCRIPTS, "report"]
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument(
        "suites",
        nargs="*",
        metavar="SUITE",
        help=f"of {', '.join(names)}; by default those up to sb3. report remakes the docs' figures",
    )
    parser.add_argument("--quick", action="store_true", help="small buffers and few rounds")
    parser.add_argument(
        "--only",
        action="append",
        default=[],
        metavar="TEXT",
        help="only rows or groups with this in their name; can be given several times",
    )
    parser.add_argument("--cores", type=int, metavar="N", help="use only so many cores")
    arguments = parser.parse_args()
    if arguments.cores is not None:
        allowed = sorted(os.sched_getaffinity(0))
        if not 1 <= arguments.cores <= len(allowed):
            parser.error(f"--cores must be from 1 to {len(allowed)}, which this process may use")
        os.sched_setaffinity(0, allowed[: arguments.cores])
    # `python -m` puts the current folder first, where its alfbuf would hide that of PYTHONPATH.
    sys.path[:0] = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    if unknown := set(arguments.suites).difference(names):
        parser.error(f"no suite is called {unknown.pop()!r}; there are {', '.join(names)}")
    # Only whole runs of this checkout replace the results that the docs are made from.
    is_partial = arguments.quick or arguments.only or measured_tree() != ROOT
    folder = RESULTS / "quick" if is_partial else RESULTS
    if is_partial and (whole := set(arguments.suites).intersection(SCRIPTS)):
        parser.error(f"{whole.pop()} takes no --quick, --only or other checkout")
    print(f"Measuring the alfbuf in {measured_tree()}.\n", flush=True)
    torch.set_num_threads(1)
    rows = []
    for name in arguments.suites or (SUITES if is_partial else SUITES + SCRIPTS[:2]):
        if name in SUITES:
            run = Run(arguments.quick, arguments.only)
            suite = importlib.import_module(f"benchmarks.{name}")
            rows += record(name, suite.rows(run), run, folder)
        else:
            subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], check=True)
    if arguments.only and not rows:
        parser.error(f"no row or group has {' or '.join(map(repr, arguments.only))} in its name")
    for row in rows:
        if is_met(row) is False:
            print(f"Missed its target: {row['name']}  [{row['unit']}]")


if __name__ == "__main__":
    main()
