import subprocess
import sys
from pathlib import Path

IMPORT = """
import multiprocessing, signal, sys, torch

def settings():
    return (
        multiprocessing.get_start_method(allow_none=True), torch.get_num_threads(),
        torch.get_default_dtype(), torch.get_rng_state().tolist(), signal.getsignal(signal.SIGINT),
    )

before = settings()
import alfbuf
assert settings() == before
heavy = {"gin", "gymnasium", "ray", "torch._dynamo", "alfbuf.data", "alfbuf.engine.device.engine"}
print(sorted(heavy & sys.modules.keys()))
"""


def test_importing_loads_nothing_heavy_and_changes_no_setting():
    done = subprocess.run([sys.executable, "-c", IMPORT], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("[]\n", "")


def test_it_works_on_a_torch_without_the_private_way_to_skip_compiling():
    code = """
import torch, torch._dynamo
del torch._C._dynamo.eval_frame._FrameAction
import alfbuf
items = alfbuf.DataBuffer(alfbuf.TensorSpec(()), 2)
items.add_batch([1, 2])
assert items.get_all().tolist() == [1, 2] and items.current_size == 2
assert items.get_all.__wrapped__
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_top_level_configs_install_as_a_package(tmp_path):
    code = """
import importlib.resources
for file in importlib.resources.files("alfbuf.configs").glob("*.gin"):
    print(file.name)
"""
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True
    )
    installed = set(done.stdout.split())
    assert "dqn_cartpole.gin" in installed, done.stderr
    assert installed == {file.name for file in Path(__file__).parents[1].glob("configs/*.gin")}
