"""How much memory this process can still get."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path

# For cgroups 2 and 1: the mount, the limit, the use, and the counters of reclaimable file cache.
_CGROUP_FILES = {
    "": ("", "memory.max", "memory.current", ("active_file", "inactive_file")),
    "memory": (
        "memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
}


def available_memory(root: Path = Path("/")) -> int | None:
    """Bytes available on the machine and in every cgroup around this process, if any says."""
    kilobytes = _counters(_read(root / "proc/meminfo")).get("MemAvailable:")
    on_machine = [] if kilobytes is None else [1024 * kilobytes]
    return min([*on_machine, *_cgroup_headrooms(root)], default=None)


def installed_memory() -> int | None:
    """The machine's bytes. None on Windows, which itself refuses what it cannot provide."""
    if not hasattr(os, "sysconf"):
        return None
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def has_addresses_to_spare() -> bool:
    """Whether a mapping costs nothing until its pages are used."""
    if sys.platform == "win32":
        return False
    import resource

    limits = map(resource.getrlimit, [resource.RLIMIT_AS, resource.RLIMIT_DATA])
    return all(soft == resource.RLIM_INFINITY for soft, _ in limits)


def _read(file: Path) -> str:
    """Empty where the system has no such file."""
    try:
        return file.read_text()
    except FileNotFoundError:
        return ""


def _counters(text: str) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, text.splitlines())}


def _cgroup_headrooms(root: Path) -> Iterator[int]:
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controller, group = line.split(":", 2)
        if controller not in _CGROUP_FILES:
            continue
        mount, limit_file, usage_file, cache_names = _CGROUP_FILES[controller]
        own = Path(group.lstrip("/"))
        for folder in (root / "sys/fs/cgroup" / mount / path for path in (own, *own.parents)):
            try:
                limit = (folder / limit_file).read_text().strip()
                usage = int((folder / usage_file).read_text())
                counters = _counters((folder / "memory.stat").read_text())
            except OSError:  # a container sees only some of the groups around it
                continue
            if limit != "max":
                cache = sum(counters.get(name, 0) for name in cache_names)
                yield max(int(limit) - usage + cache, 0)
