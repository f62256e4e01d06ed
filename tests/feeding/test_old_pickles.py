"""A model that release 0.1.0 pickled with a mix, a BatchDataset and a compilable goes on."""

import pickle
import subprocess
import sys

import pytest
import torch

from alfbuf.data import BatchDataset
from alfbuf.feeding.mixing import Mixture
from tests.feeding.make_old_pickles import FILE

MIXED_WINDOWS = [[1], [1], [1], [2]]


@pytest.fixture(params=["as stored", "pickled again"])
def learner(request):
    loaded = torch.load(FILE, weights_only=False)
    return loaded if request.param == "as stored" else pickle.loads(pickle.dumps(loaded))


def test_a_mix_keeps_its_buffers_and_shares(learner):
    mixture = learner.mixture
    assert type(mixture) is Mixture
    assert mixture.buffers == (learner.online, learner.offline)
    assert mixture.shares == (0.75, 0.25)
    batch, info = mixture.get_batch(4)
    assert batch["x"].tolist() == [1, 1, 1, 2]
    assert info.env_ids[-1] == 2

    mixture.shares = [0, 1]
    assert mixture.get_batch(2)[0]["x"].tolist() == [2, 2]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_dataset_keeps_its_arguments(learner, workers):
    assert type(learner.dataset) is BatchDataset
    loader = learner.dataset.loader(num_workers=workers)
    assert [batch["x"].tolist() for batch, _ in loader] == [MIXED_WINDOWS] * 3


def test_a_compilable_keeps_its_buffer_and_fields(learner):
    assert learner.view.buffer is learner.offline
    batch, _ = learner.view.get_batch(2)
    assert batch["x"].tolist() == [2, 2]
    assert batch.get("y") is None


def test_it_opens_in_a_process_that_has_not_imported_alfbuf():
    program = "import sys, torch; torch.load(sys.argv[1], weights_only=False).mixture.get_batch(4)"
    subprocess.run([sys.executable, "-c", program, FILE], check=True)
