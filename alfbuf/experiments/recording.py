"""A video of a policy's episode."""

import inspect
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import gin
from torch import nn

from alfbuf.errors import UnsupportedError
from alfbuf.experiments.config import first_line
from alfbuf.experiments.environments import Env, Evaluator, make_env
from alfbuf.files.video_files import write_video

_MODE = "rgb_array"
_USUAL_FPS = 30

_OPENGL = (
    "MuJoCo needs OpenGL: without a display, run `apt install libosmesa6` and set "
    "MUJOCO_GL=osmesa, or with a GPU `apt install libegl1` and MUJOCO_GL=egl"
)


def record(policy: nn.Module, seed: int, file: str | Path) -> None:
    """Writes the episode that `policy` plays from `seed`: its start, and a frame for each step."""
    with closing(_rendering_env()) as env:
        fps = env.metadata.get("render_fps") or _USUAL_FPS
        write_video(file, _frames(env, policy, seed), fps)


def _frames(env: Env, policy: nn.Module, seed: int) -> Iterator[Any]:
    for _ in Evaluator(lambda: env).play(policy, range(seed, seed + 1)):
        try:
            frame = env.render()
        except Exception as error:  # each graphics library has errors of its own
            is_mujoco = hasattr(env.unwrapped, "mujoco_renderer")
            hint = f". {_OPENGL}" if is_mujoco else ""
            raise UnsupportedError(
                f"cannot render: {first_line(error).rstrip('.')}{hint}"
            ) from None
        yield frame


def _rendering_env() -> Env:
    env = make_env()
    if env.render_mode == _MODE:
        return env
    env.close()
    bound = gin.get_bindings("alfbuf.make_env")
    takes_mode = isinstance(bound["env"], str) or any(
        each.name == "render_mode" or each.kind is each.VAR_KEYWORD
        for each in inspect.signature(bound["env"]).parameters.values()
    )
    if not (takes_mode and _MODE in env.metadata.get("render_modes", ())):
        raise UnsupportedError(
            f"{type(env.unwrapped).__name__} cannot render: a video needs an env that takes "
            f"render_mode={_MODE!r}, and lists that in metadata['render_modes']"
        )
    return make_env(options={**(bound.get("options") or {}), "render_mode": _MODE})
