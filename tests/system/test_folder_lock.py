import os
import random
import sys

import pytest

from alfbuf.system import files
from tests.buffers.processes.children import in_child
from tests.ctrl_c import interrupt, report_unless_interrupt


def lock_and_unlock(folder):
    with files.locked(folder):
        pass


@pytest.mark.skipif(sys.platform == "win32", reason="it looks at the lock as POSIX does")
def test_no_ctrl_c_leaves_a_folder_locked(tmp_path):
    def interrupts_that_left_it_free():
        sys.unraisablehook = report_unless_interrupt
        rng = random.Random(0)
        descriptor = os.open(tmp_path, os.O_RDONLY)
        hits = 0
        while hits < 500 and files.is_unused(descriptor):
            hits += interrupt(lock_and_unlock, tmp_path, rng.uniform(1e-6, 2e-5))
        return hits, files.is_unused(descriptor)

    assert in_child(interrupts_that_left_it_free) == (500, True)
