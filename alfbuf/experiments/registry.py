"""Registering with gin the classes whose own modules do not import gin."""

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

_PACKAGES = (alfbuf, alfbuf.replay, alfbuf.data, alfbuf.envs, alfbuf.collect)
_TOY_ENVS = (toy_envs.BitFlip, toy_envs.Catch)
_ACTIVATIONS = (nn.ReLU, nn.Tanh)
_WRAPPERS = (
    gymnasium.wrappers.AtariPreprocessing,
    gymnasium.wrappers.FlattenObservation,
    gymnasium.wrappers.TimeLimit,
)


def register_all() -> None:
    """Lets a config name alfbuf's public classes and a few others. The classes do not change."""
    public = {getattr(package, name) for package in _PACKAGES for name in package.__all__}
    public_classes = [each for each in public if inspect.isclass(each)]
    for own_class in (*public_classes, *_TOY_ENVS):
        gin.external_configurable(own_class, module="alfbuf")
    for activation in _ACTIVATIONS:
        gin.external_configurable(activation, module="torch.nn")
    for wrapper in _WRAPPERS:
        gin.external_configurable(wrapper, module="gymnasium.wrappers")
