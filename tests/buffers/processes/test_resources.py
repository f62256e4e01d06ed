import contextlib
import gc
import os
import re
import resource
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch

from alfbuf import DataBuffer, Queue, ReplayBuffer, TensorSpec
from alfbuf.errors import NoSpaceError
from alfbuf.ipc import Event, RLock
from alfbuf.replay import Prioritized
from tests.buffers.processes.children import Child, in_child, shared_integers, until

NUMBER = TensorSpec((), torch.int64)


def held_by_this_process():
    """What its descriptors and shared mappings refer to."""
    gc.collect()
    names = []
    for link in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):  # the listing's own
            names.append(os.readlink(link))
    maps = [line.split(maxsplit=5) for line in Path("/proc/self/maps").read_text().splitlines()]
    return sorted(names + [fields[-1] for fields in maps if fields[1].endswith("s")])


def use_everything(leaves=1, **options):
    spec = [NUMBER] * leaves
    replay = ReplayBuffer(spec, 1, 8, selector=Prioritized(), allow_multiprocess=True, **options)
    items = Queue(spec, 2)
    lock = RLock()
    event = Event()
    replay.add([1] * leaves)
    items.put([leaf[0] for leaf in replay.get_batch(1)[0]])
    with lock:
        event.set()
    return replay, items, lock, event


def test_dropping_a_buffer_frees_its_descriptors_and_mappings(tmp_path):
    def compare():
        gc.freeze()  # so that a collection is quick, and frees only what is made here
        before = held_by_this_process()
        kept = use_everything(path=tmp_path / "folder")
        kept[0].save(tmp_path / "file")
        assert len(held_by_this_process()) > len(before)
        del kept
        assert held_by_this_process() == before

    in_child(compare)


@pytest.mark.parametrize("ending", ["return", "exception", "kill"])
def test_nothing_is_left_when_everyone_has_ended(ending, tmp_path):
    """The kernel frees nameless memory with its last user, so all of it must be nameless."""
    is_ready = shared_integers(1)

    def runtime():
        gc.freeze()
        os.environ["TMPDIR"] = tempfile.tempdir = str(tmp_path)
        os.chdir(tmp_path)
        before = held_by_this_process()
        kept = use_everything()
        for name in set(held_by_this_process()) - set(before):
            assert re.fullmatch(r"(/memfd:alfbuf|/dev/shm/alfbuf-\w+) \(deleted\)", name)
        assert not Path(f"/proc/self/task/{os.getpid()}/children").read_text()
        is_ready[0] = len(kept)
        if ending == "kill":
            signal.pause()
        if ending == "exception":
            raise KeyError

    with Child(runtime) as child:
        until(lambda: is_ready[0] or child.is_done())
        if ending != "kill" or child.is_done():
            with contextlib.suppress(KeyError):
                child.result()
    assert not list(tmp_path.iterdir())


def test_500_leaves_work_with_256_descriptors():
    def runtime():
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        replay, items, *_ = use_everything(500)
        here, there = torch.multiprocessing.Pipe()
        here.send((replay, items, DataBuffer([NUMBER] * 500, 1)))
        other_replay, other_items, _ = there.recv()
        other_replay.add(other_items.get())
        return [leaf.tolist() for leaf in replay.gather_all()[0]]

    assert in_child(runtime) == [[[1, 1]]] * 500


@pytest.mark.parametrize("home", ["private", "shared", "disk"])
def test_too_much_fails_at_construction_with_both_sizes(home, tmp_path):
    options = {"shared": {"allow_multiprocess": True}, "disk": {"path": tmp_path}}.get(home, {})
    with pytest.raises(NoSpaceError) as caught:
        DataBuffer(TensorSpec((10**9,), torch.uint8), 10**8, **options)
    sizes = re.search(r"([\d,]+) bytes .*needed.*, and ([\d,]+) are available", str(caught.value))
    needed, available = (int(size.replace(",", "")) for size in sizes.groups())
    checksums = 8 * 10**8 if home == "disk" else 0
    assert 0 < available < 10**17 <= needed - checksums < 10**17 + 2**16 + 10**4  # with metadata
    assert not list(tmp_path.iterdir())


def test_a_python_without_memfd_create_shares():
    code = "import os; vars(os).pop('memfd_create', 0); import alfbuf.ipc; alfbuf.ipc.Event().set()"
    assert subprocess.run([sys.executable, "-c", code], timeout=120).returncode == 0
