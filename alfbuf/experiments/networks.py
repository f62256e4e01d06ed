"""Networks that map a batch of observations to `outputs` numbers each."""

import itertools
from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch
from torch import nn

from alfbuf import nest
from alfbuf.errors import ShapeError
from alfbuf.experiments.configurables import configurable
from alfbuf.nest.structure import Nest
from alfbuf.specs import TensorSpec
from alfbuf.store.inputs import as_count

# It is called as ``network(input_spec, outputs)``.
NetworkFactory: TypeAlias = Callable[[Nest, int], nn.Module]


@configurable
class MLP(nn.Module):
    """Flattens and joins all leaves of its input, then applies fully connected layers.

    It maps a nest of ``[B, ...]`` to float32 ``[B, outputs]``.

    Args:
        input_spec: the nested spec of one input.
        outputs: the width of the last layer, which is linear.
        hidden: the widths of the layers before it.
        activation: makes the module that follows each hidden layer.
    """

    def __init__(
        self,
        input_spec: Nest,
        outputs: int,
        hidden: Sequence[int] = (64, 64),
        activation: Callable[[], nn.Module] = nn.ReLU,
    ) -> None:
        super().__init__()
        hidden = [as_count("each width in hidden", width) for width in hidden]
        widths = [sum(spec.numel for spec in nest.flatten(input_spec)), *hidden]
        self.layers = nn.Sequential()
        for in_features, out_features in itertools.pairwise(widths):
            self.layers.extend([nn.Linear(in_features, out_features), activation()])
        self.layers.append(nn.Linear(widths[-1], outputs))

    def forward(self, inputs: Nest) -> torch.Tensor:
        outputs: torch.Tensor = self.layers(_flatten_and_join(inputs))
        return outputs


def _flatten_and_join(inputs: Nest) -> torch.Tensor:
    """Returns all leaves side by side, as float32 ``[B, features]``."""
    if isinstance(inputs, torch.Tensor):
        return inputs.reshape(len(inputs), -1).float()
    return torch.cat([_flatten_and_join(leaf) for leaf in nest.flatten(inputs)], 1)


@configurable
class ConvNet(nn.Module):
    """Convolutions and then an `MLP`, for images ``[channels, height, width]`` in 0..255.

    It maps ``[B, channels, height, width]`` to ``[B, outputs]``, and divides by 255 itself.

    Args:
        input_spec: the spec of one image.
        outputs: the width of the last layer, which is linear.
        convolutions: ``(channels, kernel size, stride)`` for each layer. The default is DQN's.
        hidden: the widths of the fully connected layers that follow.

    Raises:
        ShapeError: if `input_spec` is nested, or does not have three axes.
    """

    def __init__(
        self,
        input_spec: Nest,
        outputs: int,
        convolutions: Sequence[tuple[int, int, int]] = ((32, 8, 4), (64, 4, 2), (64, 3, 1)),
        hidden: Sequence[int] = (512,),
    ) -> None:
        super().__init__()
        if nest.is_nested(input_spec) or input_spec.ndim != 3:
            raise ShapeError(f"ConvNet takes images [channels, height, width], got {input_spec}")
        self.layers = nn.Sequential()
        channels = input_spec.shape[0]
        for filters, kernel_size, stride in convolutions:
            self.layers.extend([nn.Conv2d(channels, filters, kernel_size, stride), nn.ReLU()])
            channels = filters
        features = self.layers(torch.zeros(input_spec.shape))
        self.layers.append(MLP(TensorSpec.from_tensor(features), outputs, hidden))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        outputs: torch.Tensor = self.layers(images / 255)
        return outputs
