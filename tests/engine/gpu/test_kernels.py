"""The CUDA kernels: that they compile, that they are used, and that they do what torch does."""

import logging
import re
import sys

import numpy as np
import pytest
import torch

from alfbuf import ReplayBuffer, TensorSpec, errors, nest
from alfbuf.data import compilable
from alfbuf.engine.cuda import instructions, structs
from alfbuf.engine.cuda.engine import CudaEngine
from alfbuf.engine.cuda.structs import SOURCE
from alfbuf.engine.device.phases import Effects
from alfbuf.feeding import operators
from alfbuf.replay import Chunk, EpisodeReturn, FrameStack, NStep, Prioritized, Recent, Uniform
from alfbuf.replay.batch_info import INFO_FIELDS
from alfbuf.system import choice, gpu
from tests.engine.gpu.places import KERNEL_KINDS, use_place
from tests.replay.helpers import NUMBER, STEP, assert_frequencies

WIDE_STEP = STEP | {"observation": TensorSpec((12,)), "action": TensorSpec((35,), torch.uint8)}
LAYOUTS = [None, "same_step", "next_step", "no_final", "transitions"]


@pytest.fixture(params=KERNEL_KINDS)
def place(request):
    with use_place(request.param) as found:
        yield found


@pytest.fixture
def launched(monkeypatch):
    """The names of the kernels, as they are launched."""
    names = []
    launch = gpu.Gpu.launch

    def noting(self, launches, *rest):
        names.extend(name for name, _ in launches)
        launch(self, launches, *rest)

    monkeypatch.setattr(gpu.Gpu, "launch", noting)
    return names


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
def test_nvrtc_compiles_every_kernel(architecture):
    cubin = gpu.compile_kernels(SOURCE, architecture)
    assert all(f".text.{name}\0".encode() in cubin for name in SOURCE.kernels)


def test_the_cache_serves_only_whole_files_of_the_same_card_nvrtc_and_sources(cache, monkeypatch):
    cubins = (bytes([number]) * 9 for number in range(9))
    monkeypatch.setattr(gpu, "compile_kernels", lambda *_: next(cubins))
    first = gpu.cached_kernels(SOURCE, "sm_90")
    assert gpu.cached_kernels(SOURCE, "sm_90") == first
    [file] = cache.rglob("*.cubin")
    file.write_bytes(file.read_bytes()[:-1])
    found = [first, gpu.cached_kernels(SOURCE, "sm_90"), gpu.cached_kernels(SOURCE, "sm_80")]
    found.append(gpu.cached_kernels(SOURCE._replace(constants=()), "sm_90"))
    for text in ("one", "another"):
        (cache / "header.cuh").write_text(text)
        found.append(gpu.cached_kernels(SOURCE._replace(file=cache / "kernels.cuh"), "sm_90"))
    major, minor = gpu.nvrtc_version()
    monkeypatch.setattr(gpu, "nvrtc_version", lambda: (major, minor + 1))
    found.append(gpu.cached_kernels(SOURCE, "sm_90"))
    assert len({*found}) == len(found)


def test_an_old_card_gets_the_torch_engine_and_one_line_in_the_log(cache, monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (6, 0))
    load = gpu.load
    with use_place("emulated") as place, caplog.at_level(logging.WARNING, "alfbuf"):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(choice, "KERNELS", "cuda")
            patch.setattr(gpu, "load", lambda _, source: load(torch.device("cuda", 99), source))
            buffers = [ReplayBuffer(NUMBER, 1, 4, device=place.device) for _ in range(2)]
        buffers[0].add(3)
        assert buffers[0].get_batch(1)[0].tolist() == [3]
    assert not any(isinstance(buffer.internals.engine, CudaEngine) for buffer in buffers)
    [line] = caplog.messages
    assert "torch engine" in line and "sm_60" in line


STRUCTS = {
    "Leaf": structs.Leaf._fields,
    "Buffer": structs.Buffer._fields,
    "Effects": Effects._fields,
    "Write": (*structs.Write._fields, "sources"),
    "Update": structs.Update._fields,
    "Share": structs.Share._fields,
    "Instruction": instructions.Instruction._fields,
    "Sample": (*structs.SamplePlan._fields, *structs.SampleCall._fields, *INFO_FIELDS, "outputs"),
}


@pytest.mark.parametrize("name", STRUCTS)
def test_both_languages_declare_the_same_words(name):
    text = "".join(path.read_text() for path in SOURCE.file.parent.glob("*.cuh"))
    [body] = re.findall(rf"struct {name} {{(.*?)\n}};", text, re.DOTALL)
    fields = re.findall(r"^ +(?:i64 |[\w ]+\*)(\w+)[;\[]", body, re.MULTILINE)
    assert tuple(fields) == STRUCTS[name]
    assert len(fields) == len(body.strip().splitlines())


def spec_for(layout):
    more = {"next_observation": WIDE_STEP["observation"]} if layout == "transitions" else {}
    return WIDE_STEP | more


def some_steps(place, rng, spec, outer, endings=0.2):
    def leaf(each):
        shape = (*outer, *each.shape)
        is_flag = each.dtype is torch.bool
        values = rng.random(shape) < endings if is_flag else rng.integers(99, size=shape)
        return torch.tensor(values).to(place.device, each.dtype)

    return nest.map_structure(leaf, spec)


def twins(place, *arguments, **options):
    """One buffer with the kernels, and one without."""
    options |= {"device": place.device, "seed": 0}
    ours = ReplayBuffer(*arguments, **{k: v() if callable(v) else v for k, v in options.items()})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(choice, "KERNELS", None)
        torchs = ReplayBuffer(
            *arguments, **{k: v() if callable(v) else v for k, v in options.items()}
        )
    assert isinstance(ours.internals.engine, CudaEngine)
    assert not isinstance(torchs.internals.engine, CudaEngine)
    return ours, torchs


def tables_of(buffer):
    """Without their spare rows."""
    state = buffer.internals.engine.state
    index = state.index
    episode_rows = index.row_table[1:, : index.size].flatten()
    tables = [*index.cursors, index.by_slot(index.row_table), state.is_fault_free]
    tables += [index.episode_table[:, episode_rows], state.generator.words]
    tables += [column[: index.size] for column in buffer.internals.store.flat_columns]
    if state.priorities:
        tables += [index.by_slot(state.priorities.table), state.priorities.largest]
    return tables


@pytest.mark.parametrize("sync", [True, False])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_after_the_same_calls_the_tables_are_the_torch_engines(place, launched, layout, sync):
    spec = spec_for(layout)
    rng = np.random.default_rng(0)
    buffers = twins(place, spec, 11, 6, episodes=layout, selector=Prioritized, sync=sync)

    def on(values):
        return torch.tensor(values, device=place.device)

    for turn in range(40):
        ids = on(rng.permutation(11)[:9]) if turn % 3 else None
        outer = (11 if ids is None else 9,)
        options = {"priorities": on(rng.random(outer) * turn)} if turn % 2 else {}
        if layout == "same_step":
            options["final_observation"] = some_steps(place, rng, spec["observation"], outer)
        step = some_steps(place, rng, spec, outer)
        strided = step | {"action": step["action"].T.contiguous().T}
        run = some_steps(place, rng, spec, (*outer, 4), 0.2 * (layout != "same_step"))
        env_ids = rng.integers(11, size=300)
        reached = buffers[1].get_current_position().cpu().numpy()[env_ids]
        update = (
            on(env_ids),
            on(np.maximum(reached - rng.integers(9, size=300), 0)),
            on(rng.random(300)),
        )
        before = len(launched)
        for buffer in buffers:
            buffer.add_batch(step, ids, **options)
            if turn % 5 == 0:
                buffer.extend(run, ids)
                buffer.add_batch(strided, ids, **options)  # which may go to torch
            if turn % 3 == 0:
                buffer.get_batch(2)
                buffer.update_priority(*update)
            if turn % 7 == 6:
                buffer.load_state_dict(buffer.state_dict())
            if turn % 11 == 10 and layout:
                buffer.drop_episodes(3, buffer.get_current_position()[3] - 1)
        assert launched[before:].count("make_write") >= 1 + (turn % 5 == 0)
        torch.testing.assert_close(*map(tables_of, buffers), rtol=1e-14, atol=0)


def test_each_call_has_few_launches_and_an_add_has_few_frames(place, launched):
    def kernels_of(call, *arguments, **options):
        launched.clear()
        call(*arguments, **options)
        return launched

    rng = np.random.default_rng(0)
    options = {"device": place.device, "sync": False}
    spec = spec_for("transitions")
    step = some_steps(place, rng, spec, (2,))
    plain = ReplayBuffer(spec, 2, 8, episodes="transitions", transforms=[NStep(3, 0.9)], **options)
    weighted = ReplayBuffer(spec, 2, 8, selector=Prioritized(), **options)
    ids = torch.arange(2, device=place.device)
    priorities = torch.ones(2, device=place.device)
    with place.reading_nothing_back():
        for _ in range(4):
            assert kernels_of(plain.add_batch, step) == ["make_write"]
        assert kernels_of(plain.add, nest.map_structure(lambda x: x[0], step), 1) == ["make_write"]
        assert kernels_of(plain.get_batch, 4) == ["make_sample"]
        assert kernels_of(plain.get_batch, 4, 2, boundary="within") == ["sum_chunks", "make_sample"]
        found = kernels_of(weighted.add_batch, step, ids, priorities=priorities)
        assert found == ["check_write", "make_write"]
        assert kernels_of(weighted.get_batch, 4) == ["sum_chunks", "make_sample", "weigh_sample"]
        found = kernels_of(weighted.update_priority, ids, ids * 0, priorities)
        assert found == ["check_update", "make_update"]
    assert kernels_of(plain.add_batch, nest.map_structure(lambda x: x.tolist(), step), [1, 0])

    files = []
    sys.setprofile(
        lambda frame, event, _: event == "call" and files.append(frame.f_code.co_filename)
    )
    try:
        plain.add_batch(step)
    finally:
        sys.setprofile(None)
    assert 0 < sum(file.startswith(str(SOURCE.file.parents[2])) for file in files) <= 16


READINGS = {
    "frames": lambda: [FrameStack("observation", 3), Chunk("action", [-1, 0, 3]), NStep(3, 0.9)],
    "long sums": lambda: [EpisodeReturn(0.99), Chunk("reward", [*range(40)])],
}


@pytest.mark.parametrize("reading", READINGS)
@pytest.mark.parametrize("layout", LAYOUTS[1:])
def test_a_batch_is_what_torch_reads_at_its_anchors(place, launched, layout, reading):
    spec = spec_for(layout)
    rng = np.random.default_rng(0)
    options = {"episodes": layout, "transforms": READINGS[reading](), "device": place.device}
    buffer = ReplayBuffer(spec, 3, 150, **options)
    for _ in range(200):
        final = some_steps(place, rng, spec["observation"], (3,)) if layout == "same_step" else None
        buffer.add_batch(some_steps(place, rng, spec, (3,), 0.01), final_observation=final)
    for window in ({}, {"batch_length": 3, "burn_in": 2, "boundary": "pad"}):
        launched.clear()
        batch, info = buffer.get_batch(100, **window)
        assert "make_sample" in launched
        wanted, wanted_info = buffer.read(info.env_ids, info.positions, **window)
        torch.testing.assert_close(batch, wanted)
        for name in INFO_FIELDS:
            torch.testing.assert_close(getattr(info, name), getattr(wanted_info, name))


@pytest.mark.parametrize("selector", [Uniform, Prioritized])
def test_draws_are_fair_over_many_envs_and_come_again_with_the_seed(place, selector):
    def drawn():
        buffer = ReplayBuffer(
            NUMBER, 9000, 3, selector=Recent(1, 0.5, selector()), device=place.device, seed=1
        )
        for first in (0, 2, 4):
            ids = torch.tensor([7, 7 + 256, 7 + 256 * 33, 8999][first // 2 :], device=place.device)
            buffer.add_batch(ids * 10 + first, ids)
        monkeypatch.setattr("alfbuf.engine.cuda.batch_maker._MOST_BLOCKS", 3)
        return [buffer.get_batch(1000) for _ in range(2)]

    with pytest.MonkeyPatch.context() as monkeypatch:
        (first, info), (second, _) = drawn()
        assert first.tolist() == drawn()[0][0].tolist() != second.tolist()
    expected = dict.fromkeys([70, 2630, 2632, 84550, 84552, 84554, 89990, 89992, 89994], 0.5 / 9)
    for newest in (70, 2632, 84554, 89994):
        expected[newest] += 0.5 / 4
    assert_frequencies(first.tolist() + second.tolist(), expected)
    assert info.probabilities.tolist() == pytest.approx([expected[each] for each in first.tolist()])


def test_rings_of_several_chunks_are_drawn_from_by_priority(place):
    buffer = ReplayBuffer(NUMBER, 2, 2100, selector=Prioritized(1, 0.5, 0), device=place.device)
    numbers = torch.arange(4200, device=place.device).view(2, 2100)
    buffer.extend(numbers)
    chosen = {0: 1, 1023: 2, 1024: 3, 1056: 4, 2099: 5, 2100 + 2048: 6}
    priorities = torch.zeros(4200, device=place.device)
    priorities[[*chosen]] = torch.tensor([*chosen.values()], device=place.device).float()
    buffer.update_priority(numbers // 2100, numbers % 2100, priorities.view(2, 2100))
    batch, info = buffer.get_batch(2000)
    assert_frequencies(batch.tolist(), chosen)
    torch.testing.assert_close(info.importance_weights, priorities[batch] ** -0.5)


ODD_TENSORS = {
    "a view of the buffer": lambda buffer, values: buffer.internals.store.flat_columns[0][:2],
    "negated lazily": lambda buffer, values: torch._neg_view(values),
    "with a gradient": lambda buffer, values: values.requires_grad_() * 2,
    "zeros with no memory": lambda _, values: torch._efficientzerotensor(2, device=values.device),
    "expanded": lambda buffer, values: values[:1].expand(2),
}


@pytest.mark.parametrize("kind", ODD_TENSORS)
def test_odd_tensors_are_stored_by_their_values(place, kind):
    buffer = ReplayBuffer(TensorSpec(()), 2, 2, device=place.device)
    values = torch.tensor([1.0, 2.0], device=place.device)
    buffer.add_batch(values)
    odd = ODD_TENSORS[kind](buffer, values)
    wanted = [float(each) for each in odd.detach() + torch.zeros_like(values)]
    buffer.add_batch(odd)
    assert buffer.read([0, 1], 1)[0].tolist() == wanted


def test_a_tensor_whose_memory_was_freed_is_refused(place):
    buffer = ReplayBuffer(TensorSpec(()), 2, 2, device=place.device)
    values = torch.ones(2, device=place.device)
    values.untyped_storage().resize_(0)
    with pytest.raises(errors.DTypeError, match="no values in memory"):
        buffer.add_batch(values)


def test_a_record_with_other_keys_is_refused_and_one_spelled_otherwise_is_stored(place):
    buffer = ReplayBuffer({"b": {"y": NUMBER, "x": NUMBER}, "a": NUMBER}, 1, 2, device=place.device)
    a, x, y = torch.arange(3, device=place.device)[:, None]
    for wrong in ({"a": a, "b": {"x": x, "z": y}}, {"a": a, "b": {"x": x, "y": y}, "c": a}):
        with pytest.raises(errors.StructureError):
            buffer.add_batch(wrong)
    buffer.add_batch({"a": a, "b": {"x": x, "y": y}})
    buffer.add_batch({"b.y": y, "b.x": x, "a": a})
    stored = nest.map_structure(torch.Tensor.tolist, buffer.read(0, [0, 1])[0])
    assert stored == {"a": [0, 0], "b": {"x": [1, 1], "y": [2, 2]}}


def test_a_compiled_call_uses_the_kernels_only_if_it_has_nothing_to_upload(place, launched):
    buffer = ReplayBuffer(NUMBER, 1, 1, selector=Prioritized(), device=place.device, sync=False)
    buffer.add(3)
    view = compilable(buffer)
    for length, is_rehearsed in ((None, True), (1, False)):
        launched.clear()
        window = length, "cross", 0, None
        operators._run(
            operators._get_batch, None, view._buffer_number, view._format_json, 5, *window
        )
        assert ("make_sample" in launched) == is_rehearsed
