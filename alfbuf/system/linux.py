"""The back end for Linux with glibc. linux.c has its mutex and its sleeps."""

from typing import Any

from alfbuf.system import _native


def describe_holder(thread: int) -> str:
    try:
        with open(f"/proc/{thread}/status", encoding="utf-8", errors="replace") as file:
            status = dict(line.rstrip().partition(":\t")[::2] for line in file)
    except OSError:
        return f"thread {thread}"
    return f"process {status['Tgid']}" + (", which is stopped" * (status["State"][0] in "Tt"))


def nameless_file() -> int:
    """The descriptor of an empty file in memory."""
    return _native.nameless_file()


def prepare_to_share() -> None:
    """The kernel needs no help to see a holder's death."""


def write_back(mapped: Any) -> None:
    """Linux's fsync also writes what went through a mapping."""
