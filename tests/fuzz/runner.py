"""Runs numbered inputs in a child, so that a crash or a hang is a finding like any other."""

import random
import re
import resource
import shutil
import signal
import tempfile
import time
import traceback
import warnings
from pathlib import Path

from alfbuf.errors import AlfbufError
from tests.buffers.processes.children import Child
from tests.fuzz.targets import TARGETS

SECONDS = 1  # The most processor time that one call may take.
BYTES = 200 * 10**6  # The most new resident memory that one call may take.
HANG_SECONDS = 20
BATCH = 500


def memory(name):
    return 1024 * int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def attempt(read):
    """Gives "loaded", "refused", or what went wrong."""
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = memory("VmRSS")
    began = time.process_time()
    try:
        read()
        outcome = "loaded"
    except AlfbufError:
        outcome = "refused"
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        return f"{error!r:.200} at {frame.filename}:{frame.lineno}"
    seconds = time.process_time() - began
    taken = memory("VmHWM") - before
    return (
        f"took {seconds:.1f} s and {taken:,} bytes"
        if seconds > SECONDS or taken > BYTES
        else outcome
    )


def run_one(seed, number, targets, home):
    rng = random.Random(f"{seed} {number}")
    [target] = rng.choices([*targets], [*targets.values()])
    shutil.rmtree(home, ignore_errors=True)
    home.mkdir()
    outcomes = [attempt(read) for read in target(home, rng)]
    faults = [outcome for outcome in outcomes if outcome not in ("loaded", "refused")]
    return target.__name__, (faults or outcomes)[-1]


def run_batch(seed, numbers, targets, home):
    # A description may ask for any capacity. These keep that from hurting the machine.
    resource.setrlimit(resource.RLIMIT_AS, (memory("VmSize") + 10 * BYTES,) * 2)
    resource.setrlimit(resource.RLIMIT_FSIZE, (BYTES, BYTES))
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    warnings.simplefilter("ignore")
    results = {}
    for number in numbers:
        signal.alarm(HANG_SECONDS)
        results[number] = run_one(seed, number, targets, home)
    return results


def fuzz(seed, numbers, targets=TARGETS):
    """For each number, its target's name and its outcome."""

    def run(batch):
        try:
            with Child(run_batch, seed, batch, targets, Path(home, "input")) as child:
                return child.result(None)
        except EOFError:
            if len(batch) == 1:
                return {batch[0]: ("any", "crashed or hung")}
            return run(batch[: len(batch) // 2]) | run(batch[len(batch) // 2 :])

    results = {}
    with tempfile.TemporaryDirectory() as home:
        for first in range(0, len(numbers), BATCH):
            results |= run(numbers[first : first + BATCH])
    return results


def faults_in(results):
    return {n: found for n, found in results.items() if found[1] not in ("loaded", "refused")}
