"""SAC's gradients without autograd, whose bookkeeping costs more than small networks' arithmetic.

`SAC.update` says what is computed, and a test holds this to it.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from alfbuf.experiments.networks import MLP, joined
from alfbuf.nest.structure import Nest

LOG_STD_BOUNDS, TANH_MARGIN = (-10, 2), 1e-6

_relu_backward = torch.ops.aten.threshold_backward.default


class Outcome(NamedTuple):
    """What one batch gave. `errors` are the critics', ``[B, 2]``."""

    critic_loss: torch.Tensor
    actor_loss: torch.Tensor
    entropy: float
    errors: torch.Tensor


def is_plain(network: Any) -> bool:
    """Whether it is an `MLP` with ReLU. gin hands out subclasses that add nothing."""
    if type(network).forward is not MLP.forward:
        return False
    kinds: list[Any] = [nn.Linear, nn.ReLU] * (len(network.layers) // 2) + [nn.Linear]
    return [type(layer).forward for layer in network.layers] == [kind.forward for kind in kinds]


class Layers:
    """The passes through a network that `is_plain`."""

    def __init__(self, network: Any) -> None:
        self._linears: list[nn.Linear] = list(network.layers)[::2]

    def forward(self, inputs: torch.Tensor) -> list[torch.Tensor]:
        """Each layer's input, and then the output."""
        values = [inputs]
        for layer in self._linears:
            if len(values) > 1:
                values[-1].relu_()
            values.append(nn.functional.linear(values[-1], layer.weight, layer.bias))
        return values

    def backward(
        self, values: Sequence[torch.Tensor], slope: torch.Tensor, teaching: int
    ) -> torch.Tensor:
        """Sets the parameters' gradients from the first `teaching` rows.

        Takes the gradient of the output, and gives that of the first layer's output.
        """
        for index, layer in reversed(list(enumerate(self._linears))):
            taught = slope[:teaching]
            layer.weight.grad = taught.T @ values[index][:teaching]
            layer.bias.grad = taught.sum(0)
            if index:
                slope = _relu_backward(slope @ layer.weight, values[index], 0)
        return slope

    def last_inputs(self, count: int) -> torch.Tensor:
        """The first layer's weights for its last `count` inputs."""
        return self._linears[0].weight[:, -count:]


@torch.no_grad()
def set_gradients(agent: Any, batch: Nest, weights: torch.Tensor, temperature: float) -> Outcome:
    """Sets the gradients of the actor and the critics. Each takes two batches in one pass."""
    actor, critics = Layers(agent.actor.network), [Layers(each) for each in agent.critic]
    now, then = joined(batch["observation"]), joined(batch["next_observation"])
    size, radius = len(now), agent.actor.radius

    acted = actor.forward(torch.cat([now, then]))
    mean, free_log_std = acted[-1].chunk(2, 1)
    log_std = free_log_std.clamp(*LOG_STD_BOUNDS)
    noise = torch.randn(mean.shape, device=mean.device)
    deviation = log_std.exp().mul_(noise)
    squashed = (mean + deviation).tanh_()
    tanh_slope = 1 - squashed.square()
    room = tanh_slope + TANH_MARGIN
    surprise = room.log().add_(log_std).addcmul_(noise, noise, value=0.5).sum(1)
    surprise += 0.5 * math.log(2 * math.pi) * mean.shape[1]
    action = torch.addcmul(agent.actor.middle, radius, squashed)

    following = torch.cat([then, action[size:]], 1)
    first, second = (Layers(each).forward(following)[-1] for each in agent.target.network)
    next_value = torch.minimum(first, second)[:, 0].add_(surprise[size:], alpha=temperature)
    target = torch.addcmul(batch["reward"], batch["discount"], next_value)

    # The rows with the stored actions teach the critics. Those with the actor's teach the actor.
    actions = torch.cat([joined(batch["action"]), action[:size]])
    inputs = torch.cat([torch.cat([now, now]), actions], 1)
    judged = [critic.forward(inputs) for critic in critics]
    stored, chosen = torch.cat([values[-1] for values in judged], 1).chunk(2)
    errors, lowest = stored - target[:, None], chosen.amin(1, keepdim=True)
    weighted, is_lowest = errors * weights[:, None], (chosen == lowest).float()
    slopes = torch.cat([weighted.float(), is_lowest / -is_lowest.sum(1, keepdim=True)]) / size
    first, second = (
        critic.backward(values, slope, size)[size:] @ critic.last_inputs(mean.shape[1])
        for critic, values, slope in zip(critics, judged, slopes.chunk(2, 1), strict=True)
    )

    by_mean = first.add_(second).mul_(radius)
    by_mean.addcdiv_(squashed[:size], room[:size], value=2 * temperature / size)
    by_mean *= tanh_slope[:size]
    by_log_std = (by_mean * deviation[:size]).sub_(temperature / size)
    by_log_std *= log_std[:size] == free_log_std[:size]
    actor.backward([each[:size] for each in acted], torch.cat([by_mean, by_log_std], 1), size)

    entropy = surprise[:size].mean().item()
    actor_loss = -lowest.mean() - temperature * entropy
    return Outcome((weighted * errors).mean(), actor_loss, entropy, errors)
