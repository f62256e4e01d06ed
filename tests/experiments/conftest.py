import sys
from typing import NamedTuple

import gin
import pytest
import torch

from alfbuf.cli import main


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)
    gin.clear_config()


class Result(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def alfbuf(capsys):
    """The command, in this process."""

    def run(*arguments):
        capsys.readouterr()
        return Result(main(list(map(str, arguments))), *capsys.readouterr())

    return run
