"""`save` and `load` with sound files."""

import collections
import os
import pickle
import resource
import tracemalloc

import numpy as np
import pytest
import safetensors
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import alfbuf
from alfbuf import BoundedTensorSpec, DataBuffer, Queue, ReplayBuffer, RingBuffer, TensorSpec, nest
from alfbuf.errors import FormatError, InvalidValueError, UnsupportedError
from alfbuf.formats import file as file_writer
from alfbuf.replay import Episodes, NStep, Prioritized, Recent, SamplesPerInsert, Uniform
from alfbuf.specs import NUMPY_DTYPES
from alfbuf.store.tensors import as_array
from tests.buffers.processes.children import die, in_child
from tests.formats.samples import FLAG, NUMBER, SPEC, contents, every_class, make, write

Point = collections.namedtuple("Point", "x y")


@pytest.fixture
def file(tmp_path):
    return tmp_path / "buffer.safetensors"


@every_class
@pytest.mark.parametrize(("capacity", "kept"), [(2, [4, 5]), (4, [2, 3, 4, 5]), (7, [2, 3, 4, 5])])
def test_any_capacity_keeps_the_newest(engine_name, kind, capacity, kept, file):
    make(kind, range(6)).save(file)
    buffer = alfbuf.load(
        file, **{"capacity" if kind in (DataBuffer, Queue) else "max_length": capacity}
    )
    assert (type(buffer), buffer.data_spec, contents(buffer)) == (kind, SPEC, kept)
    write(buffer, 6)
    assert contents(buffer) == [*kept, 6][-capacity:]
    assert buffer.get_current_position().tolist() == [7]


@every_class
def test_an_empty_buffer(kind, file):
    make(kind).save(str(file))
    assert contents(alfbuf.load(str(file))) == []


@settings(max_examples=40)
@given(
    st.lists(st.tuples(st.integers(0, 2), st.booleans()), max_size=30),
    *(st.integers(1, 6), st.integers(1, 8), st.integers(0, 2)),
)
def test_uneven_envs_keep_episodes_and_priorities(tmp_path_factory, steps, length, other, removed):
    spec = {"x": NUMBER, "terminated": FLAG, "truncated": FLAG}
    buffer = ReplayBuffer(spec, 3, length, episodes="transitions", selector=Prioritized())
    rows = [[], [], []]
    begins = [0, 0, 0]
    for x, (env, ends) in enumerate(steps):
        buffer.add({"x": x, "terminated": ends, "truncated": False}, env, priorities=x + 0.5)
        rows[env].append((len(rows[env]), x, begins[env]))
        begins[env] = len(rows[env]) if ends else begins[env]
    buffer.remove_up_to(removed)
    file = tmp_path_factory.getbasetemp() / "uneven"
    buffer.save(file)
    loaded = alfbuf.load(file, max_length=other)
    kept = [env[-length:][removed:][-other:] for env in rows]
    assert len(loaded) == sum(map(len, kept))
    for env in range(3):
        for position, x, begin in kept[env]:
            assert loaded.get_field("x", env, position) == x
            assert loaded.get_episode_begin_position(position, env) == begin
            assert loaded.state_dict()["state|priorities"][env, position % other] == x + 0.5


def test_every_dtype_comes_back_bit_for_bit(engine_name, file):
    spec = {str(dtype)[6:]: TensorSpec((3,), dtype) for dtype in NUMPY_DTYPES}
    rng = np.random.default_rng(0)
    steps = {"nothing": torch.zeros(5, 0, 2)}
    for name, leaf in spec.items():
        noise = rng.integers(2 if name == "bool" else 256, size=(5, 3 * leaf.dtype.itemsize))
        steps[name] = torch.from_numpy(noise.astype(np.uint8)).view(leaf.dtype)
    buffer = DataBuffer(spec | {"nothing": TensorSpec((0, 2))}, 3)
    buffer.add_batch(steps)
    buffer.save(file)
    fresh = DataBuffer(buffer.data_spec, 3)
    fresh.load_state_dict(buffer.state_dict())
    with safetensors.safe_open(file, "pt") as opened:
        by_the_library = {name: opened.get_tensor(f"data|{name}") for name in steps}
    for name in ("complex64", "complex128"):
        by_the_library[name] = torch.view_as_complex(by_the_library[name])
    for found in (alfbuf.load(file).get_all(), fresh.get_all(), by_the_library):
        for name, leaf in steps.items():
            assert (found[name].dtype, found[name].shape) == (leaf.dtype, leaf[2:].shape)
            assert as_array(found[name]).tobytes() == as_array(leaf[2:]).tobytes()


def test_accelerator_storage(storage_on_tensors, file):
    make(ReplayBuffer, range(6)).save(file)
    assert contents(alfbuf.load(file, max_length=3)) == [3, 4, 5]


SPECS = {
    "bare": NUMBER,
    "containers": {"list": [NUMBER, (NUMBER,)], "empty": {}, "ints": {3: NUMBER, 1: NUMBER}},
    "odd names": {"crc32": NUMBER, "__metadata__": NUMBER, 'é "\n%7C': NUMBER, "../x": NUMBER},
    "ordered": collections.OrderedDict(b=NUMBER, a=NUMBER),
    "bounds": [
        BoundedTensorSpec((2,), torch.float32, [-np.inf, 0.1], np.inf),
        BoundedTensorSpec((), torch.int64, -(2**63), 2**63 - 1),
        BoundedTensorSpec((), torch.uint64, 0, 2**64 - 1),
        BoundedTensorSpec((), torch.bfloat16, -0.1, 0.3),
        BoundedTensorSpec((), torch.bool, False, True),
    ],
}


@pytest.mark.parametrize("spec", SPECS.values(), ids=SPECS)
def test_the_spec_comes_back(spec, file, tmp_path):
    buffer = RingBuffer(spec, 1, name="mine", path=tmp_path / "folder")
    step = nest.map_structure(lambda leaf: leaf.ones((1,)), spec)
    buffer.enqueue(step)
    buffer.save(file)
    for loaded in (alfbuf.load(file), alfbuf.load(tmp_path / "folder")):
        assert (loaded.data_spec, loaded.name) == (spec, "mine")
        assert loaded.enqueue(step)
        assert len(loaded) == 2


def test_namedtuples_get_a_stand_in_or_the_users_class(file):
    spec = {"at": Point(NUMBER, NUMBER)}
    buffer = DataBuffer(spec, 4)
    buffer.add_batch({"at": Point([1], [2])})
    buffer.save(file)
    loaded = pickle.loads(pickle.dumps(alfbuf.load(file)))
    loaded.add_batch({"at": Point([3], [4])})
    assert loaded.get_all()["at"].y.tolist() == [2, 4]
    assert type(alfbuf.load(file, data_spec=spec).get_all()["at"]) is Point


def test_keys_that_a_file_cannot_hold_are_refused(file):
    with pytest.raises(UnsupportedError, match="str and int keys"):
        DataBuffer({(1, 2): NUMBER}, 1).save(file)
    assert not list(file.parent.iterdir())


def test_parts_come_back_or_are_replaced(file):
    spec = {"o": NUMBER, "reward": TensorSpec(()), "done": FLAG}
    buffer = ReplayBuffer(
        *(spec, 1, 8),
        episodes=Episodes("next_step", observation="o", terminated="done", truncated=None),
        selector=Recent(4, 0.25, Prioritized(0.5, 0.1)),
        transforms=[NStep(2, 0.5)],
        limiter=SamplesPerInsert(2, 1, 50),
    )
    buffer.extend({"o": [[1, 2, 3]], "reward": [[1, 1, 1]], "done": [[False] * 3]})
    buffer.save(file)
    assert repr(alfbuf.load(file)) == repr(buffer)
    plain = alfbuf.load(file, selector=Uniform(), transforms=[], limiter=None)
    assert set(plain.get_batch(50)[0]["o"].tolist()) == {1, 2, 3}
    plain.save(file)
    prioritized = alfbuf.load(file, selector=Prioritized())
    assert prioritized.get_batch(5)[1].probabilities.tolist() == pytest.approx([1 / 3] * 5)


def test_a_users_code_must_be_given_again(file):
    class Mine(Uniform):
        pass

    make(ReplayBuffer, [1], selector=Mine()).save(file)
    with pytest.raises(InvalidValueError, match=r"Mine.*pass selector="):
        alfbuf.load(file)
    assert type(alfbuf.load(file, selector=Mine()).selector) is Mine


def test_arguments_of_load(file, tmp_path):
    make(DataBuffer, range(4)).save(file)
    assert alfbuf.load(file, allow_multiprocess=True).is_shared
    draws = [alfbuf.load(file, seed=seed).get_batch(30)["type"].tolist() for seed in (1, 1, 2)]
    assert draws[0] == draws[1] != draws[2]
    with pytest.raises(InvalidValueError, match="got \\['max_length'\\]"):
        alfbuf.load(file, max_length=3)
    for spec in (SPEC | {"more": NUMBER}, SPEC | {"type": TensorSpec((2,), torch.int64)}):
        with pytest.raises(FormatError, match=r"fill= with a value for 'more'|'type' of shape"):
            alfbuf.load(file, data_spec=spec)

    alfbuf.load(file, path=tmp_path / "folder")
    with pytest.raises(InvalidValueError, match="holds a buffer already"):
        alfbuf.load(file, path=tmp_path / "folder")
    assert contents(alfbuf.load(tmp_path / "folder")) == [0, 1, 2, 3]


@pytest.mark.filterwarnings("error")
def test_a_load_loses_rows_only_if_a_smaller_size_is_asked_for(file, tmp_path):
    buffer = ReplayBuffer(alfbuf.TextSpec(), 1, 8, max_bytes=40)
    buffer.extend([["ten bytes."] * 4])
    buffer.save(file)
    for sizes in ({}, {"max_bytes": 60}, {"max_length": 3}, {"max_length": 100}):
        with pytest.raises(InvalidValueError, match="pass a max_bytes"):
            alfbuf.load(file, num_environments=2, path=tmp_path / "folder", **sizes)
        assert not os.listdir(tmp_path / "folder")
    assert len(alfbuf.load(file, num_environments=2, max_bytes=80)) == 4
    assert len(alfbuf.load(file, num_environments=2, max_length=2)) == 2
    assert len(alfbuf.load(file, max_bytes=30)) == 3


def test_only_stored_rows_are_written_and_they_are_streamed(file):
    buffer = DataBuffer(TensorSpec((2**20,), torch.uint8), 100)
    rows = np.arange(40, dtype=np.uint8)[:, None].repeat(2**20, 1)
    buffer.add_batch(rows)
    tracemalloc.start()
    try:
        buffer.save(file)
        loaded = alfbuf.load(file)
        halved = alfbuf.load(file, capacity=10)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 16 * 2**20
    assert 0 < file.stat().st_size - rows.nbytes < 2000
    assert np.array_equal(loaded.get_all(), rows)
    assert np.array_equal(halved.get_all(), rows[30:])


def test_a_killed_save_leaves_the_previous_file(engine_name, file):
    buffer = make(ReplayBuffer, [1], allow_multiprocess=True)
    buffer.save(file)
    write(buffer, 2)

    def save():
        as_bytes = file_writer.as_bytes
        calls = iter(range(4, -1, -1))
        file_writer.as_bytes = lambda array: as_bytes(array) if next(calls) else die()
        buffer.save(file)

    with pytest.raises(EOFError):
        in_child(save)
    assert contents(alfbuf.load(file)) == [1]
    assert len([*file.parent.glob("*.partial")]) == 1
    buffer.save(file)
    assert contents(alfbuf.load(file)) == [1, 2]


def test_a_save_that_runs_out_of_room_leaves_only_the_previous_file(file):
    make(RingBuffer, [1]).save(file)

    def save():
        resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))
        make(RingBuffer, [2]).save(file)

    with pytest.raises(OSError, match="too large"):
        in_child(save)
    assert (contents(alfbuf.load(file)), os.listdir(file.parent)) == ([1], [file.name])


def test_saving_through_a_link_keeps_the_link(file, tmp_path):
    (tmp_path / "latest").symlink_to(file)
    make(RingBuffer, [1]).save(tmp_path / "latest")
    assert contents(alfbuf.load(file)) == [1]
