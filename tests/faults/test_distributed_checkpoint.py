"""torch.distributed.checkpoint takes a plain tensor for the same on all ranks, and keeps one."""

import io
import os

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict

from alfbuf import ReplayBuffer
from alfbuf.errors import AlfbufError
from alfbuf.replay import Prioritized
from tests.faults.helpers import REAL, contents, each, outcome
from tests.processes.children import Child

pytestmark = [
    pytest.mark.usefixtures("twin"),
    pytest.mark.filterwarnings("ignore:torch.distributed is disabled"),
]


def agent(rows=0, **options):
    """A model whose buffer holds `rows` rows, each full of that number."""
    spec = {"observation": {"position": REAL}, "action": REAL}
    buffer = ReplayBuffer(spec, 1, 8, selector=Prioritized(), seed=rows, **options)
    for _ in range(rows):
        buffer.add({"observation": {"position": rows}, "action": rows}, priorities=rows)
    return torch.nn.ModuleDict({"network": torch.nn.Linear(1, 1), "buffer": buffer})


def on_two_ranks(function, folder):
    def run(rank):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
        result = function(rank)
        dist.barrier()
        return result

    with Child(run, 0) as first, Child(run, 1) as second:
        return [outcome(first), outcome(second)]


ROUTES = {
    "state_dict": (torch.nn.Module.state_dict, torch.nn.Module.load_state_dict),
    "get_model_state_dict": (get_model_state_dict, set_model_state_dict),
}


def round_trip(model, other, route, folder):
    get_state, set_state = route
    dcp.save(get_state(model), checkpoint_id=folder)
    state = get_state(other)
    dcp.load(state, checkpoint_id=folder)
    set_state(other, state)


@each("route", ROUTES)
@pytest.mark.parametrize("shared", [False, True], ids=["private", "shared"])
def test_one_process_saves_and_loads(route, shared, tmp_path):
    model, other = agent(3, allow_multiprocess=shared), agent(allow_multiprocess=shared)
    round_trip(model, other, route, tmp_path)
    assert contents(other) == contents(model)


@each("route", ROUTES)
def test_each_rank_gets_its_own_rows_back_or_the_save_is_refused(route, tmp_path):
    def run(rank):
        model, other = agent(rank + 1), agent()
        try:
            round_trip(model, other, route, tmp_path / "saved")
        except dcp.CheckpointException as failure:
            assert all(isinstance(error, AlfbufError) for error, _ in failure.failures.values())
        except AlfbufError:
            pass
        else:
            assert contents(other["buffer"]) == contents(model["buffer"])
            return "loaded"
        assert not (tmp_path / "saved" / ".metadata").exists(), "it was refused only at the load"
        return "refused"

    assert on_two_ranks(run, tmp_path) in (["loaded"] * 2, ["refused"] * 2)


def test_ranks_still_save_files_of_their_own_and_models_without_their_buffers(tmp_path):
    def run(rank):
        model, other, file = agent(rank + 1), agent(), io.BytesIO()
        torch.save(model.state_dict(), file)
        other.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
        assert contents(other) == contents(model)
        model, other = agent(rank + 1, persistent=False), agent(persistent=False)
        torch.nn.init.constant_(model["network"].weight, 5)
        round_trip(model, other, ROUTES["get_model_state_dict"], tmp_path / "saved")
        return other["network"].weight.item(), len(other["buffer"])

    assert on_two_ranks(run, tmp_path) == [(5, 0), (5, 0)]
