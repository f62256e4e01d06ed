"""Files that `load` and `describe` must refuse."""

import json
import struct
import tracemalloc
import zlib

import numpy as np
import pytest
import safetensors.torch
import torch

import alfbuf
from alfbuf import Queue, ReplayBuffer
from alfbuf.errors import FormatError
from alfbuf.files.inspection import describe
from alfbuf.replay import FrameStack
from alfbuf.store.store import Store
from tests.formats.samples import NUMBER, contents, make, write


@pytest.fixture
def file(tmp_path):
    make(ReplayBuffer, range(6)).save(tmp_path / "file")
    return tmp_path / "file"


def rewrite(file, edit):
    """Lets `edit` change the header, the description and the data, and mends the checksums."""
    raw = file.read_bytes()
    end = 8 + int.from_bytes(raw[:8], "little")
    entries = json.loads(raw[8:end])
    data = bytearray(raw[end:-8])
    description = json.loads(entries["__metadata__"]["buffer"])
    edit(entries, description, data)
    entries["__metadata__"]["buffer"] = json.dumps(description)
    text = json.dumps(entries).encode()
    header = len(text).to_bytes(8, "little") + text
    file.write_bytes(header + data + struct.pack("<II", zlib.crc32(header), zlib.crc32(data)))


def overwrite(key, values):
    def edit(entries, description, data):
        data[slice(*entries[key]["data_offsets"])] = np.array(values).tobytes()

    return edit


def claim(**changes):
    return lambda entries, description, data: description.update(changes)


def entry(key, **changes):
    return lambda entries, description, data: entries[key].update(changes)


def test_a_file_rewritten_as_the_docs_describe_it_loads(file):
    rewrite(file, overwrite("state|priorities", [0.0, 1.0, 0.0, 0.0]))
    assert alfbuf.load(file).get_batch(9)[0]["type"].tolist() == [3] * 9


def test_any_changed_byte_is_noticed(file):
    raw = file.read_bytes()
    with file.open("r+b", buffering=0) as stream:
        for place, byte in enumerate(raw):
            stream.seek(place)
            stream.write(bytes([byte ^ 1 << place % 8]))
            with pytest.raises(FormatError):
                alfbuf.load(file)
            stream.seek(place)
            stream.write(bytes([byte]))
    assert contents(alfbuf.load(file)) == [2, 3, 4, 5]


@pytest.mark.parametrize("read", [alfbuf.load, describe])
def test_a_file_of_any_other_length(file, read):
    raw = file.read_bytes()
    for length in [*range(9, len(raw), 37), len(raw) - 1, len(raw) + 1]:
        file.write_bytes((raw + b"\0")[:length])
        with pytest.raises(FormatError, match="truncated"):
            read(file)


FOREIGN = {
    "empty": lambda file: file.write_bytes(b""),
    "text": lambda file: file.write_text("step,reward\n1,2\n"),
    "torch": lambda file: torch.save(make(ReplayBuffer).state_dict(), file),
    "safetensors": lambda file: safetensors.torch.save_file({"x": torch.ones(1)}, file),
}


@pytest.mark.parametrize("read", [alfbuf.load, describe])
@pytest.mark.parametrize("save", FOREIGN.values(), ids=FOREIGN)
def test_a_foreign_file(file, save, read):
    save(file)
    with pytest.raises(FormatError, match="not a file that alfbuf saved"):
        read(file)


NONSENSE = {
    "newer": (entry("__metadata__", version="99"), "version 99.*newer release"),
    "cursors": (overwrite("state|cursors", [7, 6, 2, 3, 0]), "cursors of env 0"),
    "more rows than there are": (overwrite("state|cursors", [3, 6, 2, 3, 0]), "does not fit"),
    "priorities": (overwrite("state|priorities", [1, -1.0, 1, 1]), "priorities must be"),
    "episodes": (overwrite("state|episode_starts", [50, 50, 50]), "episode index"),
    "layout": (overwrite("state|episode_layout", [0]), "episode layout"),
    "overlap": (entry("data|truncated", data_offsets=[0, 4]), "do not fill"),
    "class": (claim(**{"class": "os.system"}), "os.system"),
    "part": (claim(selector={"part": "Popen", "with": {}}), "Popen"),
    "spec": (claim(data_spec={"type": "set", "items": []}), "set"),
    "envs": (claim(num_environments=10**12), "cursors of 1000000000000 envs"),
    "length": (claim(max_length=10**18), "max_length"),
    "shape": (entry("data|type", shape=[10**18]), "does not fit"),
}


@pytest.mark.parametrize(("edit", "cause"), NONSENSE.values(), ids=NONSENSE)
def test_nonsense_under_sound_checksums(file, edit, cause):
    rewrite(file, edit)
    with pytest.raises(FormatError, match=cause):
        alfbuf.load(file)


@pytest.mark.parametrize("what", ["header", "field", "bounded field"])
def test_an_absurd_size_is_refused_with_no_allocation(file, what):
    def widen(entries, description, data):
        field = description["data_spec"]["items"][description["data_spec"]["keys"].index("type")]
        field |= {"shape": [10**7, 10**7]} | (
            {"minimum": 0, "maximum": 1} if "bounded" in what else {}
        )

    if what == "header":
        file.write_bytes((2**62).to_bytes(8, "little") + file.read_bytes()[8:])
    else:
        rewrite(file, widen)
    tracemalloc.start()
    try:
        with pytest.raises(FormatError, match=r"claims a header|does not fit"):
            alfbuf.load(file)
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


def test_a_failed_load_into_a_folder_leaves_no_trace(file, tmp_path):
    rewrite(file, overwrite("state|priorities", [np.nan] * 4))
    with pytest.raises(FormatError, match="priorities"):
        alfbuf.load(file, path=tmp_path / "folder")
    assert not list((tmp_path / "folder").glob("*"))


def test_a_file_is_not_loaded_over_a_folders_buffer(file, tmp_path):
    buffer = make(ReplayBuffer, path=tmp_path / "folder")
    with pytest.raises(ValueError, match="holds a buffer already"):
        alfbuf.load(file, path=tmp_path / "folder")
    write(buffer, 1)
    assert contents(alfbuf.load(tmp_path / "folder")) == [1]


@pytest.mark.parametrize("read", [alfbuf.load, describe])
@pytest.mark.parametrize("bounds", [{}, {"minimum": 0, "maximum": 1}], ids=["plain", "bounded"])
def test_a_shape_that_the_file_does_not_hold_is_refused_before_it_is_allocated(
    tmp_path, monkeypatch, read, bounds
):
    def widen(entries, description, data):
        description["data_spec"] |= {"shape": [2**27]} | bounds

    items = Queue(NUMBER, 1)  # whose memory is reserved at once
    items.put(1)
    items.save(tmp_path / "file")
    rewrite(tmp_path / "file", widen)
    monkeypatch.setattr(Store, "new", lambda *arguments: pytest.fail("it allocated a store"))
    with pytest.raises(FormatError, match="does not fit"):
        read(tmp_path / "file")


@pytest.mark.parametrize("path", [1.5, ["type"], {"part": "Uniform", "with": {}}], ids=str)
@pytest.mark.parametrize("role", ["observation", "terminated", "next_observation", None])
def test_a_path_that_is_no_string(tmp_path, role, path):
    def edit(entries, description, data):
        if role:
            description["episodes"]["with"][role] = path
        else:
            settings = description["transforms"][0]["with"]
            settings[next(iter(settings))] = path

    make(ReplayBuffer, episodes="next_step", transforms=[FrameStack("type", 2)]).save(
        tmp_path / "file"
    )
    rewrite(tmp_path / "file", edit)
    with pytest.raises(FormatError):
        alfbuf.load(tmp_path / "file")


@pytest.mark.parametrize("read_only", [False, True])
def test_a_torch_checkpoint_is_pointed_to_load_state_dict(tmp_path, read_only):
    torch.save(make(ReplayBuffer).state_dict(), tmp_path / "buffer.pt")
    with pytest.raises(FormatError, match=r"not a file that alfbuf saved.*load_state_dict"):
        alfbuf.load(tmp_path / "buffer.pt", read_only=read_only)
