"""Runs benchmark suites, prints their rows, and writes them to benchmarks/results/."""

import argparse
import importlib
import importlib.metadata
import json
import os
import platform
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import psutil
import torch

from alfbuf import kernels
from benchmarks.timing import Row, Run, is_met, number, target_text

RESULTS = Path(__file__).parent / "results"
# Modules with `rows(run)`.
SUITES = ["vectors", "features", "queues", "growth", "files"]
# Modules with a `main()`, which write their own results and have no quick form.
SCRIPTS = ["vector_env", "sb3", "sharded", "learning", "cuda"]
PACKAGES = ["alfbuf", "torch", "numpy", "cpprb", "stable-baselines3", "tianshou", "faster-fifo"]


def machine() -> dict[str, Any]:
    lines = Path("/proc/cpuinfo").read_text(encoding="utf-8").splitlines()
    models = (line.split(":")[1].strip() for line in lines if line.startswith("model name"))
    return {
        "processor": next(models, platform.machine()),
        "cores": len(os.sched_getaffinity(0)),
        "memory_gib": round(psutil.virtual_memory().total / 2**30),
        "system": f"{platform.system()} {platform.machine()}",
        "kernels": kernels.NAME,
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


def run_suite(name: str, run: Run) -> list[Row]:
    began, hardware, rows = time.perf_counter(), machine(), []
    for row in importlib.import_module(f"benchmarks.{name}").rows(run):
        show(row)
        rows.append(row)
    versions = {package: importlib.metadata.version(package) for package in PACKAGES}
    result = {
        "machine": hardware,
        "versions": {"python": platform.python_version(), **versions, **run.versions},
        "quick": run.quick,
        "seconds": round(time.perf_counter() - began),
        "notes": run.notes,
        "rows": rows,
    }
    # Only whole runs replace the results that the docs are made from.
    file = RESULTS / ("quick" if run.quick or run.only else "") / f"{name}.json"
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
    parser.add_argument("--only", default="", metavar="TEXT", help="only rows or groups so named")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites).difference(names):
        parser.error(f"no suite is called {unknown.pop()!r}; there are {', '.join(names)}")
    is_partial = arguments.quick or arguments.only
    if is_partial and (whole := set(arguments.suites).intersection(SCRIPTS)):
        parser.error(f"{whole.pop()} takes neither --quick nor --only")
    torch.set_num_threads(1)
    rows = []
    for name in arguments.suites or (SUITES if is_partial else SUITES + SCRIPTS[:2]):
        if name in SUITES:
            rows += run_suite(name, Run(arguments.quick, arguments.only))
        else:
            subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], check=True)
    for row in rows:
        if is_met(row) is False:
            print(f"Missed its target: {row['name']}")


if __name__ == "__main__":
    main()
