"""A closed network for Ray, which listens on its machine's address and looks outside it.

`run` starts a command in new network and process namespaces, whose only interface is loopback.
When the command ends, the kernel ends every process in them. There, `Cluster` starts a head, and a
second node in namespaces of its own, at the other end of a veth pair. Neither has a default route.
"""

import contextlib
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
HEAD = "10.77.0.1"
WORKER = "10.77.0.2"
ADDRESS = f"{HEAD}:6379"

_OUTSIDE = "ALFBUF_OUTER_NETWORK"
_OUTER_NAMES = "ALFBUF_OUTER_HOST_NAMES"
MANY_NODES = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"
_UNSHARE = ["unshare", "--net", "--uts", "--pid", "--mount-proc", "--fork", "--kill-child"]
_PATH = os.pathsep.join([os.environ.get("PATH", ""), "/usr/sbin", "/sbin"])


def _isolating():
    return _UNSHARE if os.geteuid() == 0 else [*_UNSHARE, "--map-root-user"]


def obstacle():
    """Why the network cannot be made here, or None."""
    for program in ("unshare", "nsenter", "ip"):
        if not shutil.which(program, path=_PATH):
            return f"Ray runs only in a network namespace, and `{program}` is not installed"
    probe = [*_isolating(), "ip", "link", "add", "type", "veth"]
    done = subprocess.run(probe, capture_output=True, text=True, env={"PATH": _PATH})
    if done.returncode:
        return f"Ray runs only in a network namespace, and none can be made: {done.stderr.strip()}"
    return None


def run(arguments, timeout, **options):
    """Runs Python with `arguments` in the closed network, as `subprocess.run` does."""
    # Not under pytest's folder, because the paths of Ray's sockets must be short.
    with tempfile.TemporaryDirectory(prefix="ray") as home:
        # Without this file, Ray asks the cloud's metadata addresses even with statistics off.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        kept = {k: v for k, v in os.environ.items() if k.startswith(("ALFBUF_", "LD_", "LANG"))}
        environment = kept | {
            _OUTSIDE: os.readlink("/proc/self/ns/net"),
            _OUTER_NAMES: os.readlink("/proc/self/ns/uts"),
            "PATH": _PATH,
            "HOME": home,
            "TMPDIR": home,
            "PYTHONPATH": str(ROOT),
            "OMP_NUM_THREADS": "1",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            MANY_NODES: "0",  # Ray then takes loopback for its address, and does not probe for one
            "RAY_memory_monitor_refresh_ms": "0",
            "RAY_worker_niceness": "0",  # or a busy machine starves the shards
            # So that a dead node is found in seconds, and a slow one is not taken for dead.
            "RAY_health_check_initial_delay_ms": "0",
            "RAY_health_check_period_ms": "500",
            "RAY_health_check_timeout_ms": "30000",
        }
        # The shell is process 1, and reaps the orphans.
        shell = ["sh", "-c", 'ip link set lo up && "$@"; exit $?', "sh"]
        command = [*_isolating(), *shell, sys.executable, *arguments]
        return subprocess.run(command, cwd=ROOT, env=environment, timeout=timeout, **options)


def require_closed():
    """Raises unless this process is inside `run`, with no route out."""
    here = os.readlink("/proc/self/ns/net")
    if os.environ.get(_OUTSIDE, here) == here:
        raise RuntimeError("this starts Ray, so it runs only inside tests.distributed.network.run")
    assert {name for _, name in socket.if_nameindex()} <= {"lo", "head"}
    assert "default" not in _ip("route")


def _ip(command, within=None):
    entering = ["nsenter", f"--net=/proc/{within}/ns/net"] if within else []
    arguments = [*entering, "ip", *command.split()]
    return subprocess.run(arguments, check=True, capture_output=True, text=True).stdout


def give_this_machine_an_address():
    """Gives this process an address that is not loopback, and makes that its host's name.

    With no route out, Ray takes the address that the name stands for.
    """
    require_closed()
    assert os.readlink("/proc/self/ns/uts") != os.environ[_OUTER_NAMES]
    _ip(f"address add {HEAD}/32 dev lo")
    socket.sethostname(HEAD)


def wait_until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, f"still waiting after {seconds} s"
        time.sleep(0.1)
    return found


class Cluster(contextlib.AbstractContextManager):
    """Two Ray nodes, which this process has joined on the head."""

    def __init__(self):
        require_closed()
        import ray

        # It says when it has its namespaces, and waits to be told that it has its interface.
        waiting = ["sh", "-c", 'echo && read _ && "$@"; exit $?', "sh", "env", f"{MANY_NODES}=1"]
        worker = [*_UNSHARE, *waiting, *_ray_start(WORKER, f"--address={ADDRESS}")]
        self._worker = subprocess.Popen(worker, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._worker.stdout.readline()
        _ip(f"link add head type veth peer name worker netns {self._worker.pid}")
        for name, address, within in [("head", HEAD, None), ("worker", WORKER, self._worker.pid)]:
            _ip(f"address add {address}/24 dev {name}", within)
            _ip(f"link set {name} up", within)
        _ip("link set lo up", self._worker.pid)
        _ip(f"address add {HEAD}/32 dev lo")  # the pair goes when the second node does
        require_closed()

        head = _ray_start(
            HEAD, "--head", "--port=6379", "--include-dashboard=false", "--no-monitor"
        )
        # In a process namespace too, so that one kill ends all that it starts.
        alone = [part for part in _UNSHARE if part != "--net"]
        self._head = subprocess.Popen([*alone, *head], stdout=subprocess.DEVNULL)
        mark = Path(os.environ["TMPDIR"], "ray", "ray_current_cluster")
        wait_until(lambda: mark.exists() or self._head.poll() is not None)
        assert self._head.poll() is None, "the head did not start"
        self._worker.stdin.write(b"\n")
        self._worker.stdin.flush()
        ray.init(ADDRESS, _node_ip_address=HEAD)
        wait_until(lambda: len(ray.nodes()) == 2)

    def hosts(self):
        """How many shards and actors run on the head, and on the second node, as the OS sees it."""
        networks = []
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error, OSError):
                if "".join(process.cmdline()).startswith("ray::_RayActor"):
                    networks.append(os.readlink(f"/proc/{process.pid}/ns/net"))
        on_head = networks.count(os.readlink("/proc/self/ns/net"))
        return on_head, len(networks) - on_head

    def kill_worker(self):
        """Ends the second node, and all on it, as SIGKILL does."""
        self._worker.kill()
        self._worker.communicate()

    def __exit__(self, *_):
        import ray

        ray.shutdown()
        for node in (self._worker, self._head):
            node.kill()
            node.wait()


def _ray_start(address, *options):
    sizes = ["--num-cpus=1", "--object-store-memory=400000000", "--include-log-monitor=false"]
    start = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block"]
    return [*start, "--disable-usage-stats", f"--node-ip-address={address}", *sizes, *options]
