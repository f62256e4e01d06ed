"""Tells gin of the classes that do not import it themselves."""

import inspect

import gin
import gymnasium
from torch import nn

import alfbuf
import alfbuf.collect
import alfbuf.data
import alfbuf.envs
import alfbuf.replay
from alfbuf.experiments import toy_envs


def register_all() -> None:
    """Registers each under its own name, leaving the class itself unchanged."""
    public = {
        getattr(package, name)
        for package in (alfbuf, alfbuf.replay, alfbuf.data, alfbuf.envs, alfbuf.collect)
        for name in package.__all__
    }
    for each in (*filter(inspect.isclass, public), *_TOYS):
        gin.external_configurable(each, module="alfbuf")
    for each in (nn.ReLU, nn.Tanh):
        gin.external_configurable(each, module="torch.nn")
    for each in _WRAPPERS:
        gin.external_configurable(each, module="gymnasium.wrappers")


_TOYS = (toy_envs.BitFlip, toy_envs.Catch)
_WRAPPERS = (
    gymnasium.wrappers.AtariPreprocessing,
    gymnasium.wrappers.FlattenObservation,
    gymnasium.wrappers.TimeLimit,
)
