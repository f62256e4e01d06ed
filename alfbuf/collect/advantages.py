"""Advantages and value targets of on-policy rollouts, in plain torch."""

import numpy as np
import torch
from numpy.typing import ArrayLike

from alfbuf.errors import DTypeError, InvalidValueError, ShapeError
from alfbuf.store.inputs import as_fraction, as_number

Steps = torch.Tensor | ArrayLike

_INTEGER_OF_SAME_SIZE = {torch.float32: torch.int32, torch.float64: torch.int64}


@torch.no_grad()
def gae(
    rewards: Steps,
    values: Steps,
    next_values: Steps,
    terminated: Steps,
    truncated: Steps,
    gamma: float,
    lam: float,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Generalized advantage estimates (Schulman et al., 2016), and the critic's targets.

    The first five arguments are tensors or arrays ``[envs, T]``. A step that was truncated
    bootstraps from its next value, and one that terminated does not, even if it has both flags.
    Nothing passes from one episode or env into another, not even a NaN or an infinity.

    Args:
        rewards: what each step earned.
        values: the value of the observation that each step acted on.
        next_values: the value of the observation that each step reached, which at a time limit
            is the episode's true last one. `Rollout.next_values` gives them.
        terminated: whether the step ended its episode for good.
        truncated: whether the episode was cut off after the step, as by a time limit.
        gamma: the discount, from 0 to 1.
        lam: from 0, for one-step errors, to 1, for Monte Carlo returns.

    Returns:
        The advantages, and the returns, which are the advantages plus `values`. Both are
        ``[envs, T]`` on the device of `values`, with no gradient. They are float32, or float64 if
        `values` is.

    Raises:
        ShapeError: if the five do not have one shape of two dimensions.
        InvalidValueError: if `gamma` or `lam` is out of its range, or a flag is neither 0 nor 1.
    """
    gamma = as_fraction("gamma", gamma)
    lam = as_fraction("lam", lam)
    values = _as_values(values)
    errors, continues = _one_step_errors(rewards, values, next_values, terminated, truncated, gamma)
    advantages = _sum_ahead(errors, gamma * lam, continues)
    return advantages, advantages + values


@torch.no_grad()
def vtrace(
    rewards: Steps,
    values: Steps,
    next_values: Steps,
    terminated: Steps,
    truncated: Steps,
    log_ratios: Steps,
    gamma: float,
    rho_max: float = 1,
    c_max: float = 1,
) -> tuple[torch.Tensor, torch.Tensor]:
    """V-trace (Espeholt et al., 2018), for a rollout that an older policy collected.

    The arguments that it shares with `gae`, its treatment of endings and its errors are the same.

    Args:
        log_ratios: ``[envs, T]``, each action's log-probability under the policy that learns,
            minus that under the policy that acted.
        rho_max: caps the ratio that weighs a step's own error, and its advantage.
        c_max: caps the ratio with which a step passes later errors back.

    Returns:
        The advantages for the policy gradient, which include the capped ratio, and the critic's
        targets. Both are ``[envs, T]``.
    """
    gamma = as_fraction("gamma", gamma)
    rho_max = as_number("rho_max", rho_max)
    c_max = as_number("c_max", c_max)
    values = _as_values(values)
    errors, continues = _one_step_errors(rewards, values, next_values, terminated, truncated, gamma)
    ratios = _beside(values, "log_ratios", log_ratios, values.dtype).exp()
    rho = ratios.clamp(max=rho_max)
    corrections = _sum_ahead(rho * errors, gamma * ratios.clamp(max=c_max), continues)
    next_corrections = torch.where(continues != 0, corrections.roll(-1, 1), 0)
    return rho * (errors + gamma * next_corrections), values + corrections


def _as_tensor(name: str, steps: Steps) -> torch.Tensor:
    if isinstance(steps, torch.Tensor):
        return steps
    if isinstance(steps, np.ndarray):
        steps = np.require(steps, requirements=["C", "W"])  # which torch needs of an array
    try:
        return torch.as_tensor(steps)
    except (TypeError, ValueError, RuntimeError):
        raise DTypeError(f"{name} must be real numbers [envs, T], got {steps!r:.80}") from None


def _as_values(values: Steps) -> torch.Tensor:
    tensor = _as_tensor("values", values)
    if tensor.ndim != 2:
        raise ShapeError(f"values must be [envs, T], got {[*tensor.shape]}")
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _beside(values: torch.Tensor, name: str, steps: Steps, dtype: torch.dtype) -> torch.Tensor:
    """`steps` on the device of `values`. A shape that would only broadcast is refused."""
    tensor = _as_tensor(name, steps).to(values.device, dtype)
    if tensor.shape != values.shape:
        raise ShapeError(
            f"{name} must be [envs, T] as values is, {[*values.shape]}, got {[*tensor.shape]}"
        )
    return tensor


def _flags_beside(values: torch.Tensor, name: str, flags: Steps) -> torch.Tensor:
    """Numbers serve if they are 0 and 1. Any others are most likely an argument out of place."""
    given = _as_tensor(name, flags)
    if given.dtype is not torch.bool and not given.is_meta and ((given != 0) & (given != 1)).any():
        raise InvalidValueError(f"{name} must hold only 0 and 1: check the order of the arguments")
    return _beside(values, name, given, torch.bool)


def _one_step_errors(
    rewards: Steps,
    values: torch.Tensor,
    next_values: Steps,
    terminated: Steps,
    truncated: Steps,
    gamma: float,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each step's TD error, and a mask of the steps whose episode goes on in the next column."""
    rewards = _beside(values, "rewards", rewards, values.dtype)
    next_values = _beside(values, "next_values", next_values, values.dtype)
    bootstraps = _mask_unless(_flags_beside(values, "terminated", terminated))
    continues = bootstraps & _mask_unless(_flags_beside(values, "truncated", truncated))
    continues[:, -1:] = 0
    errors = _select(next_values, bootstraps, out=values.new_empty(values.shape))
    torch.add(rewards, errors, alpha=gamma, out=errors)
    return errors.sub_(values), continues


def _mask_unless(flags: torch.Tensor) -> torch.Tensor:
    """A mask for `_select`: no bit is set where `flags` is true, and every bit elsewhere."""
    return flags.to(torch.int8).sub_(1)


def _select(numbers: torch.Tensor, mask: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
    """``torch.where(mask != 0, numbers, 0, out=out)``, in half of its time on a CPU.

    Multiplying by 0 would not do, since it lets a NaN or an infinity through.
    """
    integers = _INTEGER_OF_SAME_SIZE[numbers.dtype]
    out.view(integers).copy_(mask).bitwise_and_(numbers.view(integers))
    return out


def _sum_ahead(
    terms: torch.Tensor, decay: float | torch.Tensor, continues: torch.Tensor
) -> torch.Tensor:
    """Solves ``sums[t] = terms[t] + decay[t] * sums[t + 1]``, the last part where `continues`.

    It takes log2(T) rounds, where a loop over time would take T. Before a round, each sum covers
    `reach` steps. It then adds the sum that is `reach` steps ahead, if that is in its episode.
    The envs lie end to end, and `continues` keeps them apart. `terms` may be overwritten.
    """
    sums = terms.flatten()
    continues = continues.flatten()
    if isinstance(decay, torch.Tensor):
        decay = decay.flatten()
    scratch = torch.empty_like(sums)
    reach = 1
    while reach < terms.shape[1]:
        count = len(sums) - reach
        if isinstance(decay, torch.Tensor):
            ahead = _select(sums[reach:] * decay[:count], continues[:count], out=scratch[:count])
            sums[:count].add_(ahead)
            decay = decay[:-reach] * decay[reach:]
        else:
            ahead = _select(sums[reach:], continues[:count], out=scratch[:count])
            sums[:count].add_(ahead, alpha=decay)
            decay = decay * decay
        continues = continues[:-reach] & continues[reach:]
        reach *= 2
    return sums.view(terms.shape)
