"""Lets pytest run the ordinary tests on another system, skipping those that it cannot serve."""

import multiprocessing
import os
import re

import pytest

SYSTEM = os.environ["SIMULATED_SYSTEM"]

# By a pattern in the test's id.
LINUX_ONLY = {
    "test_cpu_affinity": "processes cannot be pinned",
    "test_damage_is_named_each_time.*cursors": "cursors are recovered, as after a restart",
    "test_rows_are_checked_only_if_pages": "every row is checked, as after a restart",
    r"test_a_folder_whose_writer_was_killed.*False": "every row is checked, as after a restart",
    "test_shared_memory_is_zeroed_reserved_and_shared": "macOS reserves nothing ahead",
    "test_the_holes_of_a_sparse_copy_get_their_space": "macOS reserves nothing ahead",
    "test_compact_gives_the_disk_back_for_good.*fixed": "compact frees no page of a fixed field",
    "test_nothing_takes_back_the_pages": "compact frees no page of a fixed field",
    "test_a_thread_that_ends_passes_the_lock_on": "only the end of a process is noticed",
    "test_a_parent_that_ends_without_close.*raise": "Python's own default here is still fork",
}
POSIX_ONLY = {
    "test_every_program_runs_with_only_the_listed_upgrades": "the programs run as forks",
    "test_a_folder_that_an_older_release_has_open": "the test locks the block as POSIX does",
    "test_prefetching.*test_a_script_exits_without_close": "its script needs sharing",
    "test_read_only.*test_loader_workers": "its workers share the buffer's priorities",
    "test_the_tensors_of_a_shared_buffer_say.*path": "a folder is not shared between processes",
}


def pytest_configure():
    if SYSTEM == "macos":  # it can fork, and most tests are written for that
        multiprocessing.set_start_method("fork")
    else:
        os.fork = lambda: pytest.skip("Windows cannot fork")


def pytest_runtest_setup(item):
    for pattern, reason in (LINUX_ONLY | (POSIX_ONLY if SYSTEM == "windows" else {})).items():
        if re.search(pattern, item.nodeid):
            pytest.skip(reason)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    refusal = "sharing between processes is not supported on Windows"
    if report.failed and SYSTEM == "windows" and _mentions(call.excinfo.value, refusal):
        report.outcome = "skipped"
        report.longrepr = (str(item.path), 0, "it needs sharing")
    return report


def _mentions(error, text):
    causes = [*getattr(error, "exceptions", ()), error.__context__]
    return text in str(error) or any(_mentions(cause, text) for cause in causes if cause)
