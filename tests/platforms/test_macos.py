"""The portable back end, with Linux's own calls taken away. `make portable` runs far more."""

import os
import re
import subprocess
import sys

import pytest

from alfbuf import RingBuffer, TensorSpec
from alfbuf.system import choice
from tests.platforms.commands import python_on

# One or two for each thing that the back end does in its own way.
QUICK = [
    "tests/platforms/on_macos.py",
    "tests/ipc/test_locks.py",
    "tests/buffers/processes/test_crash.py::test_kills_and_interrupts_break_nothing",
    "tests/buffers/processes/test_crash.py::test_a_process_struck_between_its_claim_and_its_commit_"
    "costs_only_that_call[['writer']]",
    "tests/buffers/processes/test_stuck_holder.py::test_a_queue_times_out_and_names_the_holder",
    "tests/envs/test_vector.py::test_it_matches_under_vector_wrappers",
]


@pytest.mark.timeout(600)
def test_process_and_crash_tests_pass():
    report = python_on("macos", "-m", "pytest", "-q", "-p", "no:cacheprovider", *QUICK)
    assert re.search(r"\d+ passed, 1 skipped", report), report


@pytest.mark.skipif(choice.NAME != "linux", reason="it needs both back ends")
def test_linux_can_choose_it_and_then_cannot_join_a_folder_of_the_other(tmp_path):
    buffer = RingBuffer(TensorSpec(()), 1, path=tmp_path)
    command = [sys.executable, "-c", "import alfbuf, sys; alfbuf.load(sys.argv[1])", tmp_path]
    environment = os.environ | {"ALFBUF_SYSTEM": "portable"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert "under another ALFBUF_SYSTEM" in done.stderr
    assert len(buffer) == 0
