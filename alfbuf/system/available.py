"""How much memory this process can still get."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

# With this flag of mmap, Linux does not count a mapping as used memory until its pages are used.
# Python's mmap module lacks the name before 3.13.
MAP_NORESERVE = 0x4000 if sys.platform == "linux" else 0


class _CgroupFiles(NamedTuple):
    """Where one version of cgroups reports memory."""

    mount: str  # the folder under /sys/fs/cgroup
    limit: str
    usage: str
    cache_counters: tuple[str, ...]  # the lines of memory.stat that count reclaimable file cache


# The keys are the controllers as /proc/self/cgroup names them: "" in version 2, "memory" in 1.
_CGROUP_FILES = {
    "": _CgroupFiles(
        mount="",
        limit="memory.max",
        usage="memory.current",
        cache_counters=("active_file", "inactive_file"),
    ),
    "memory": _CgroupFiles(
        mount="memory",
        limit="memory.limit_in_bytes",
        usage="memory.usage_in_bytes",
        cache_counters=("total_active_file", "total_inactive_file"),
    ),
}


def available_memory(root: Path = Path("/")) -> int | None:
    """Returns the bytes that are available both on the machine and in each cgroup of this process.

    It is None if the system gives no figure. `root` is the folder that holds proc and sys.
    """
    headrooms = list(_cgroup_headrooms(root))
    kilobytes = _counters(_read(root / "proc/meminfo")).get("MemAvailable:")
    if kilobytes is not None:
        headrooms.append(1024 * kilobytes)
    return min(headrooms, default=None)


def installed_memory() -> int | None:
    """Returns the bytes of memory that the machine has, or None on Windows."""
    if not hasattr(os, "sysconf"):
        return None
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def has_addresses_to_spare() -> bool:
    """Whether a mapping costs nothing until its pages are used."""
    if sys.platform == "win32":
        return False
    import resource

    limits = [resource.getrlimit(resource.RLIMIT_AS), resource.getrlimit(resource.RLIMIT_DATA)]
    return all(soft == resource.RLIM_INFINITY for soft, _ in limits)


def _read(file: Path) -> str:
    """Returns a file's text, or "" if the system has no such file."""
    try:
        return file.read_text()
    except FileNotFoundError:
        return ""


def _counters(text: str) -> dict[str, int]:
    """Parses lines that each begin with a name and a number."""
    counters = {}
    for line in text.splitlines():
        name, value, *_ = line.split()
        counters[name] = int(value)
    return counters


def _cgroup_headrooms(root: Path) -> Iterator[int]:
    """Yields the bytes left under each limit of this process's cgroups and their parents."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controller, group = line.split(":", 2)
        if controller not in _CGROUP_FILES:
            continue
        files = _CGROUP_FILES[controller]
        own_group = Path(group.lstrip("/"))
        for path in (own_group, *own_group.parents):
            folder = root / "sys/fs/cgroup" / files.mount / path
            try:
                limit = (folder / files.limit).read_text().strip()
                usage = int((folder / files.usage).read_text())
                counters = _counters((folder / "memory.stat").read_text())
            except OSError:  # A container sees only some of the groups around it.
                continue
            if limit != "max":
                cache = sum(counters.get(name, 0) for name in files.cache_counters)
                yield max(int(limit) - usage + cache, 0)
