import shutil

import pytest
import torch

import alfbuf
from tests.fixtures import make_video
from tests.video.pictures import numbers_in, pictures


@pytest.mark.parametrize("name", ["folder", "buffer.safetensors", "state_dict.pt"])
def test_the_samples_open(tmp_path, name):
    sample = shutil.copytree(make_video.HOME, tmp_path / "copy") / name
    if name == "state_dict.pt":
        buffer = make_video.build()
        buffer.load_state_dict(torch.load(sample, weights_only=True))
    else:
        buffer = alfbuf.load(sample)
    numbers = [*range(*make_video.STORED)]
    rows = buffer.get_field(None, 0, numbers)
    assert numbers_in(rows["observation"]) == numbers
    assert rows["still"].tolist() == pictures(numbers).tolist()
