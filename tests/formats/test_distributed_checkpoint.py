"""Several ranks: their checkpoints, and their draws."""

import copy
import io
import itertools
import os
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    set_model_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import alfbuf
from alfbuf import DataBuffer, ReplayBuffer
from alfbuf.errors import FormatError
from alfbuf.replay import Prioritized
from tests.buffers.processes.ranks import on_two_ranks
from tests.faults import REAL, contents, each, isolated
from tests.fixtures import make_bytes

pytestmark = [
    pytest.mark.usefixtures("engine_name"),
    pytest.mark.filterwarnings("ignore:torch.distributed is disabled"),
]


class Agent(torch.nn.Module):
    def __init__(self, buffer):
        super().__init__()
        self.network = torch.nn.Linear(2, 2)
        self.buffer = buffer


def agent(rows=0, **options):
    """A model whose buffer holds `rows` rows, each full of that number."""
    spec = {"observation": {"position": REAL}, "action": REAL}
    buffer = ReplayBuffer(spec, 1, 8, selector=Prioritized(), seed=rows, **options)
    for _ in range(rows):
        buffer.add({"observation": {"position": rows}, "action": rows}, priorities=rows)
    return Agent(buffer)


ROUTES = {
    "state_dict": (torch.nn.Module.state_dict, torch.nn.Module.load_state_dict),
    "get_model_state_dict": (get_model_state_dict, set_model_state_dict),
}


def round_trip(model, other, route, folder, save=dcp.save):
    get_state, set_state = route
    save(get_state(model), checkpoint_id=folder)
    state = get_state(other)
    dcp.load(state, checkpoint_id=folder)
    set_state(other, state)


@each("route", ROUTES)
@pytest.mark.parametrize("shared", [False, True], ids=["private", "shared"])
def test_one_process_saves_and_loads(route, shared, tmp_path):
    model = agent(3, allow_multiprocess=shared)
    other = agent(allow_multiprocess=shared)
    round_trip(model, other, route, tmp_path)
    assert contents(other) == contents(model)


@pytest.mark.parametrize("get_state", [torch.nn.Module.state_dict, get_model_state_dict])
def test_a_load_in_place_restores_the_rows(get_state, tmp_path):
    model = agent(3)
    other = agent(1)
    dcp.save(get_state(model), checkpoint_id=tmp_path)
    dcp.load(get_state(other), checkpoint_id=tmp_path)
    assert rows_of(other) == [3, 3, 3]
    assert contents(other) == contents(model)


def test_neither_a_save_nor_a_refused_load_changes_the_buffer(tmp_path):
    model = agent(1)
    state = model.state_dict()
    model.buffer.add({"observation": {"position": 5}, "action": 5})
    dcp.save(state, checkpoint_id=tmp_path)
    with pytest.raises(dcp.CheckpointException, match="Missing key"):
        dcp.load(state | {"more": torch.zeros(1)}, checkpoint_id=tmp_path)
    assert rows_of(model) == [1, 5]


def test_copies_and_pickles_of_a_state_dict_hold_plain_tensors():
    state = agent(1).state_dict()
    for other in (copy.deepcopy(state), pickle.loads(pickle.dumps(state))):
        assert {type(tensor) for tensor in other.values()} == {torch.Tensor}
        assert other["buffer.data|action"][0, 0] == 1


def test_a_checkpoint_of_version_2_loads_with_a_partial_planner(tmp_path):
    dcp.save(torch.load(make_bytes.home_of(2) / "state_dict.pt"), checkpoint_id=tmp_path)
    buffer = make_bytes.build()
    planner = dcp.DefaultLoadPlanner(allow_partial_load=True)
    dcp.load(buffer.state_dict(), checkpoint_id=tmp_path, planner=planner)
    assert buffer.get_field("words", 0, [6, 8]) == ["étape 6", "étape 8"]


def rows_of(model):
    return model.buffer.gather_all()[0]["action"][0].tolist()


SAVES = {
    "save": dcp.save,
    "async_save": lambda state, checkpoint_id: dcp.async_save(
        state, checkpoint_id=checkpoint_id
    ).result(),
    # The writer copies the tensors in another way than the default does.
    "async_save with a writer": lambda state, checkpoint_id: dcp.async_save(
        state, storage_writer=dcp.FileSystemWriter(checkpoint_id)
    ).result(),
}
WRAPPERS = {
    "bare": lambda model: model,
    "DistributedDataParallel": DistributedDataParallel,
    "fully_shard": lambda model: fully_shard(model, mesh=init_device_mesh("cpu", (2,))),
}


@each("wrap", WRAPPERS)
def test_each_rank_gets_its_own_rows_back(wrap, tmp_path):
    def run(rank):
        for number, (route, save) in enumerate(itertools.product(ROUTES, SAVES)):
            model = agent(rank + 1)
            other = agent(allow_multiprocess=True)
            folder = tmp_path / f"saved{number}"
            round_trip(wrap(model), wrap(other), ROUTES[route], folder, SAVES[save])
            assert rows_of(other) == [rank + 1] * (rank + 1), (route, save)
            assert contents(other.buffer) == contents(model.buffer)
            assert other.buffer.is_shared

    on_two_ranks(run, tmp_path)


def test_fully_shard_finds_no_rows_to_move(tmp_path):
    def run(rank):
        model = agent(rank + 1)
        storage = model.buffer.get_buffer("data|action")
        # What fully_shard does on a GPU, here with a copy in place of the move.
        for module in model.modules():
            for tensor in module.buffers(recurse=False):
                tensor.data = tensor.clone()
        model.buffer.set_field("action", 0, 0, 9)
        return storage[0, 0].item()

    assert on_two_ranks(run, tmp_path) == [9, 9]


def test_one_ranks_state_dict_loads_on_any_rank_and_in_one_process(tmp_path):
    def save(rank):
        torch.save(agent(rank + 1).state_dict(), tmp_path / f"{rank}.pt")

    def load(rank):
        plain = agent()
        full = agent()
        plain.load_state_dict(torch.load(tmp_path / f"{1 - rank}.pt"))
        options = StateDictOptions(full_state_dict=True)
        set_model_state_dict(full, torch.load(tmp_path / f"{1 - rank}.pt"), options=options)
        return rows_of(plain), rows_of(full)

    on_two_ranks(save, tmp_path)
    assert on_two_ranks(load, tmp_path) == [([2, 2], [2, 2]), ([1], [1])]
    alone = agent()
    alone.load_state_dict(torch.load(tmp_path / "1.pt"))
    assert rows_of(alone) == [2, 2]


def test_of_a_merged_checkpoint_the_other_ranks_rows_are_not_lost_in_silence(tmp_path):
    def save(rank):
        dcp.save(agent(rank + 1).state_dict(), checkpoint_id=tmp_path / "saved")

    def load(rank):
        model = agent()
        model.load_state_dict(torch.load(tmp_path / "merged.pt"))
        in_place = agent()
        dcp.load(in_place.state_dict(), checkpoint_id=tmp_path / "saved")
        return rows_of(model), rows_of(in_place)

    on_two_ranks(save, tmp_path)
    dcp_to_torch_save(tmp_path / "saved", tmp_path / "merged.pt")
    assert on_two_ranks(load, tmp_path) == [([1], [1]), ([2, 2], [2, 2])]
    alone = agent(3)
    merged = torch.load(tmp_path / "merged.pt")
    with pytest.raises(FormatError, match=r"ranks \[0, 1\].*'buffer.rank1\|'"):
        alone.load_state_dict(merged)
    assert rows_of(alone) == [3, 3, 3]
    alone.load_state_dict({key: merged[key] for key in merged if "rank1|" not in key})
    assert rows_of(alone) == [1]


def test_ranks_still_save_files_of_their_own_and_models_without_their_buffers(tmp_path):
    def run(rank):
        model = agent(rank + 1)
        other = agent()
        file = io.BytesIO()
        torch.save(model.state_dict(), file)
        other.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
        assert contents(other) == contents(model)
        model = agent(rank + 1, persistent=False)
        other = agent(persistent=False)
        torch.nn.init.constant_(model.network.weight, 5)
        round_trip(model, other, ROUTES["get_model_state_dict"], tmp_path / "saved")
        return other.network.weight[0, 0].item(), len(other.buffer)

    assert on_two_ranks(run, tmp_path) == [(5, 0), (5, 0)]


def numbers(**options):
    buffer = DataBuffer(REAL, 1000, seed=7, **options)
    buffer.add_batch(torch.arange(1000.0))
    return buffer


def from_state_dict(file):
    buffer = DataBuffer(REAL, 1000)
    buffer.load_state_dict(torch.load(file))
    return buffer


STARTS = {
    "one file": lambda folder, rank: alfbuf.load(folder / "file"),
    "one file and one seed": lambda folder, rank: alfbuf.load(folder / "file", seed=7),
    "one state_dict": lambda folder, rank: from_state_dict(folder / "state.pt"),
    "copies of one folder": lambda folder, rank: alfbuf.load(folder / f"folder{rank}"),
    "one seed": lambda folder, rank: numbers(),
}


@each("start", STARTS)
def test_ranks_that_start_alike_draw_different_batches_and_each_resumes(start, tmp_path):
    numbers().save(tmp_path / "file")
    torch.save(numbers().state_dict(), tmp_path / "state.pt")
    for rank in range(2):
        isolated(lambda path=tmp_path / f"folder{rank}": numbers(path=path).flush())

    def run(rank):
        buffer = start(tmp_path, rank)
        first = buffer.get_batch(8).tolist()
        buffer.save(tmp_path / f"file{rank}")
        torch.save(buffer.state_dict(), tmp_path / f"state{rank}.pt")
        return first, buffer.get_batch(8).tolist()

    def resume(rank):
        buffers = (
            alfbuf.load(tmp_path / f"file{rank}"),
            from_state_dict(tmp_path / f"state{rank}.pt"),
        )
        buffers = [buffer.share_memory() if is_folder else buffer for buffer in buffers]
        return [buffer.get_batch(8).tolist() for buffer in buffers]

    (first_of_0, next_of_0), (first_of_1, next_of_1) = on_two_ranks(run, tmp_path)
    is_folder = start is STARTS["copies of one folder"]  # and so is served by a host engine
    alone = numbers(allow_multiprocess=is_folder)
    assert first_of_0 == alone.get_batch(8).tolist() != first_of_1
    assert on_two_ranks(resume, tmp_path) == [[next_of_0] * 2, [next_of_1] * 2]
    assert resume(1) == [next_of_1] * 2


def test_ranks_that_torchrun_announced_differ_before_they_form_a_group():
    def run(rank):
        os.environ.update(RANK=str(rank), WORLD_SIZE="2")
        return numbers().get_batch(8).tolist()

    assert isolated(run, 0) == numbers().get_batch(8).tolist() != isolated(run, 1)
