import json
import os
import subprocess
import sys
from pathlib import Path

import av
import gin
import gymnasium
import numpy as np
import pytest

from tests.experiments.runs import assert_refused, params, shrunk


@gin.configurable
class Dimmer(gymnasium.Env):
    """A lamp that gets brighter at each step. It succeeds from even seeds."""

    observation_space = gymnasium.spaces.Box(0, 1, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, render_mode=None, steps=3):
        self.metadata = {"render_modes": ["rgb_array"], "render_fps": 5}
        self.render_mode = render_mode
        self._steps = steps

    def reset(self, *, seed=None, options=None):
        self._step = 0
        self._wins = seed is not None and seed % 2 == 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self._step += 1
        ends = self._step == self._steps
        return np.zeros(1, np.float32), 1.0, ends, False, {"is_success": self._wins == ends}

    def render(self):
        assert self.render_mode == "rgb_array"
        return np.full((31, 48, 3), (40 * self._step, 0, 200), np.uint8)


@pytest.fixture
def trained(alfbuf):
    def train(name, *bindings):
        flags = params("train.max_steps=100", "train.single_process=True", *bindings)
        result = alfbuf("train", name, "--root_dir=run", *shrunk(name), *flags)
        assert result.status == 0, result.err
        return json.loads(result.out)

    return train


@pytest.mark.parametrize("file", ["a:b é.mp4", "episode.WEBM"])
def test_a_video_has_the_start_and_each_step_and_changes_no_score(alfbuf, trained, file):
    trained("dqn_cartpole", "make_env.env=@Dimmer", "make_env.options={'steps': 4}")
    assert alfbuf("eval", "run", f"--video={file}") == alfbuf("eval", "run")
    with open(file, "rb") as stream, av.open(stream) as video:
        assert video.streams.video[0].guessed_rate == 5
        frames = np.stack([frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)])
    assert frames.shape == (5, 32, 48, 3)
    np.testing.assert_allclose(frames.mean((1, 2)), [(40 * n, 0, 200) for n in range(5)], atol=6)


def test_what_stands_in_the_way_of_a_video_is_named(alfbuf, trained, monkeypatch):
    trained("dqn_cartpole", "make_env.env=@Dimmer")
    assert_refused(alfbuf("eval", "run", "--video=a.doc"), ".mp4")
    assert_refused(alfbuf("eval", "run", "--video=lost/a.mp4"), "lost")
    monkeypatch.setitem(sys.modules, "av", None)
    assert_refused(alfbuf("eval", "run", "--video=a.mp4"), 'pip install ".[video]"')
    assert os.listdir() == ["run"]


def test_an_env_that_cannot_render_says_so(alfbuf, trained):
    trained("dqn_pixels")
    assert_refused(alfbuf("eval", "run", "--video=a.mp4"), "Catch cannot render", "rgb_array")


def test_mujoco_without_opengl_says_what_to_install(trained):
    trained("sac_halfcheetah")
    Path("a.mp4").write_text("an earlier video")
    headless = {k: v for k, v in os.environ.items() if not k.endswith("DISPLAY")}
    command = [sys.executable, "-m", "alfbuf", "eval", "run", "--video=a.mp4"]
    # MuJoCo reads the variable as it is imported, and GLFW can do nothing without a display.
    done = subprocess.run(command, env=headless | {"MUJOCO_GL": "glfw"}, capture_output=True)
    assert done.returncode == 1
    assert b"libosmesa6" in done.stderr.splitlines()[-1]
    assert b"Traceback" not in done.stderr
    assert Path("a.mp4").read_text() == "an earlier video"


def test_success_is_that_of_each_episodes_last_step(alfbuf, trained):
    bindings = "make_env.env=@Dimmer", "train.eval_episodes=3", "train.max_steps=900"
    summary = trained("dqn_cartpole", *bindings, "train.target_success=0.6")
    assert (summary["env_steps"], summary["reached_target"]) == (100, True)
    assert summary["eval_success"] == 0.5
    assert json.loads(alfbuf("eval", "run", "--episodes=5").out)["eval_success"] == 3 / 5


def test_a_target_of_success_needs_an_env_that_reports_it(alfbuf):
    result = alfbuf("train", *shrunk("dqn_cartpole"), *params("train.target_success=1"))
    assert result.status == 1
    assert "'is_success'" in result.err.splitlines()[-1]
