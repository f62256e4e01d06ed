"""Recording a video of a policy's episode."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path

import gin
from torch import nn

from alfbuf.errors import UnsupportedError
from alfbuf.experiments.environments import Env, Evaluator, make_env
from alfbuf.experiments.messages import first_line
from alfbuf.files.video_files import write_video
from alfbuf.system.memory import Array

_RENDER_MODE = "rgb_array"
_DEFAULT_FPS = 30

_OPENGL_HINT = (
    "MuJoCo needs OpenGL: without a display, run `apt install libosmesa6` and set "
    "MUJOCO_GL=osmesa, or with a GPU `apt install libegl1` and MUJOCO_GL=egl"
)


def record_episode(policy: nn.Module, seed: int, file: str | Path) -> None:
    """Films the episode that `policy` plays from `seed`, from the reset to the last step."""
    with closing(_make_rendering_env()) as env:
        fps = env.metadata.get("render_fps") or _DEFAULT_FPS
        write_video(file, _frames(env, policy, seed), fps)


def _frames(env: Env, policy: nn.Module, seed: int) -> Iterator[Array]:
    for _ in Evaluator(lambda: env).play(policy, range(seed, seed + 1)):
        try:
            frame: Array = env.render()  # type: ignore[assignment]
        except Exception as error:  # Each graphics library has errors of its own.
            message = f"cannot render: {first_line(error).rstrip('.')}"
            if hasattr(env.unwrapped, "mujoco_renderer"):
                message += f". {_OPENGL_HINT}"
            raise UnsupportedError(message) from None
        yield frame


def _make_rendering_env() -> Env:
    """Makes the experiment's env, with a ``render_mode`` that gives images if it has none such."""
    env = make_env()
    if env.render_mode == _RENDER_MODE:
        return env
    env.close()
    bindings = gin.get_bindings("alfbuf.make_env")
    offers_mode = _RENDER_MODE in env.metadata.get("render_modes", ())
    if not (_takes_render_mode(bindings["env"]) and offers_mode):
        raise UnsupportedError(
            f"{type(env.unwrapped).__name__} cannot render: a video needs an env that takes "
            f"render_mode={_RENDER_MODE!r}, and lists that in metadata['render_modes']"
        )
    options = bindings.get("options") or {}
    return make_env(options={**options, "render_mode": _RENDER_MODE})


def _takes_render_mode(env: str | Callable[..., Env]) -> bool:
    """Returns whether the value of ``make_env.env`` can be given a ``render_mode``."""
    if isinstance(env, str):
        return True
    return any(
        parameter.name == "render_mode" or parameter.kind is parameter.VAR_KEYWORD
        for parameter in inspect.signature(env).parameters.values()
    )
