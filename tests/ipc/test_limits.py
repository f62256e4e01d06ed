import pytest

from alfbuf.system.available import available_memory

MACHINE = {"proc/meminfo": "MemTotal: 900 kB\nMemAvailable: 100 kB\nHugePages_Total: 0\n"}


def version_2(group, limit, usage):
    return {
        f"sys/fs/cgroup/{group}/memory.max": f"{limit}\n",
        f"sys/fs/cgroup/{group}/memory.current": f"{usage}\n",
        f"sys/fs/cgroup/{group}/memory.stat": "shmem 500\nactive_file 10\ninactive_file 20\n",
    }


VERSION_1 = {
    "proc/self/cgroup": "5:cpu,cpuacct:/docker/a\n4:memory:/docker/a\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "5000\n",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": "3000\n",
    "sys/fs/cgroup/memory/memory.stat": "total_active_file 1\ntotal_inactive_file 2\n",
}
IN_JOB = MACHINE | {"proc/self/cgroup": "0::/job/step\n"}

CASES = {
    "no /proc": ({}, None),
    "no cgroups": (MACHINE, 102_400),
    "no limit": (IN_JOB | version_2("job/step", "max", 5), 102_400),
    "a limit above the machine's": (IN_JOB | version_2("job/step", 10**9, 5), 102_400),
    "file cache can be reclaimed": (IN_JOB | version_2("job/step", 5000, 1000), 4030),
    "a tighter parent": (
        IN_JOB | version_2("job/step", 5000, 1000) | version_2("job", 5000, 4000),
        1030,
    ),
    "a container's own root": (IN_JOB | version_2(".", 2000, 1000), 1030),
    "over the limit": (IN_JOB | version_2("job", 1000, 2000), 0),
    "version 1": (MACHINE | VERSION_1, 2003),
}


@pytest.mark.parametrize(("files", "available"), CASES.values(), ids=CASES)
def test_the_tightest_limit_counts(tmp_path, files, available):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert available_memory(tmp_path) == available
