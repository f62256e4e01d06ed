"""Advantages and value targets of on-policy rollouts, in plain torch."""

import numpy as np
import torch

from alfbuf.errors import DTypeError, InvalidValueError, ShapeError
from alfbuf.store.inputs import as_fraction, as_number
from alfbuf.typing import TensorLike

_INTEGER_OF_SAME_SIZE = {torch.float32: torch.int32, torch.float64: torch.int64}


@torch.no_grad()
def gae(
    rewards: TensorLike,
    values: TensorLike,
    next_values: TensorLike,
    terminated: TensorLike,
    truncated: TensorLike,
    gamma: float,
    lam: float,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Computes generalized advantage estimates (Schulman et al., 2016), and the critic's targets.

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
        DTypeError: if an argument does not hold numbers.
    """
    gamma = as_fraction("gamma", gamma)
    lam = as_fraction("lam", lam)
    values = _as_values(values)
    errors, continues = _td_errors(rewards, values, next_values, terminated, truncated, gamma)
    advantages = _discounted_sums(errors, gamma * lam, continues)
    return advantages, advantages + values


@torch.no_grad()
def vtrace(
    rewards: TensorLike,
    values: TensorLike,
    next_values: TensorLike,
    terminated: TensorLike,
    truncated: TensorLike,
    log_ratios: TensorLike,
    gamma: float,
    rho_max: float = 1,
    c_max: float = 1,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Computes V-trace (Espeholt et al., 2018), for a rollout that an older policy collected.

    The first six arguments are tensors or arrays ``[envs, T]``. The ends of episodes are treated
    as in `gae`.

    Args:
        rewards: what each step earned.
        values: the value of the observation that each step acted on.
        next_values: the value of the observation that each step reached, as for `gae`.
        terminated: whether the step ended its episode for good.
        truncated: whether the episode was cut off after the step, as by a time limit.
        log_ratios: each action's log-probability under the policy that learns, minus its
            log-probability under the policy that acted.
        gamma: the discount, from 0 to 1.
        rho_max: caps the ratio that weighs a step's own error, and its advantage.
        c_max: caps the ratio with which a step passes later errors back.

    Returns:
        The advantages for the policy gradient, which include the capped ratio, and the critic's
        targets. Both are ``[envs, T]``, with the device and dtype that `gae` would give.

    Raises:
        ShapeError: if the six do not have one shape of two dimensions.
        InvalidValueError: if `gamma` is out of its range, a cap is negative or not finite, or a
            flag is neither 0 nor 1.
        DTypeError: if an argument does not hold numbers.
    """
    gamma = as_fraction("gamma", gamma)
    rho_max = as_number("rho_max", rho_max)
    c_max = as_number("c_max", c_max)
    values = _as_values(values)
    errors, continues = _td_errors(rewards, values, next_values, terminated, truncated, gamma)
    ratios = _tensor_like(values, "log_ratios", log_ratios, values.dtype).exp()
    rho = ratios.clamp(max=rho_max)
    corrections = _discounted_sums(rho * errors, gamma * ratios.clamp(max=c_max), continues)
    next_corrections = torch.where(continues != 0, corrections.roll(-1, 1), 0)
    return rho * (errors + gamma * next_corrections), values + corrections


def _as_tensor(name: str, steps: TensorLike) -> torch.Tensor:
    if isinstance(steps, torch.Tensor):
        return steps
    if isinstance(steps, np.ndarray):
        steps = np.require(
            steps, requirements=["C", "W"]
        )  # torch needs it contiguous and writable.
    try:
        return torch.as_tensor(steps)
    except (TypeError, ValueError, RuntimeError):
        raise DTypeError(f"{name} must be real numbers [envs, T], got {steps!r:.80}") from None


def _as_values(values: TensorLike) -> torch.Tensor:
    """Returns `values` as a tensor ``[envs, T]`` of at least the precision of float32."""
    tensor = _as_tensor("values", values)
    if tensor.ndim != 2:
        raise ShapeError(f"values must be [envs, T], got {list(tensor.shape)}")
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _tensor_like(
    values: torch.Tensor, name: str, steps: TensorLike, dtype: torch.dtype
) -> torch.Tensor:
    """Returns `steps` as a tensor on the device of `values`, whose exact shape it must have."""
    tensor = _as_tensor(name, steps).to(values.device, dtype)
    if tensor.shape != values.shape:
        raise ShapeError(
            f"{name} must be [envs, T] as values is, {list(values.shape)}, got {list(tensor.shape)}"
        )
    return tensor


def _flags_like(values: torch.Tensor, name: str, flags: TensorLike) -> torch.Tensor:
    """Returns `flags` as bools, with the device and shape of `values`.

    The numbers 0 and 1 are accepted too. Any others are most likely an argument out of place.
    """
    given = _as_tensor(name, flags)
    if given.dtype is not torch.bool and not given.is_meta and ((given != 0) & (given != 1)).any():
        raise InvalidValueError(f"{name} must hold only 0 and 1: check the order of the arguments")
    return _tensor_like(values, name, given, torch.bool)


def _td_errors(
    rewards: TensorLike,
    values: torch.Tensor,
    next_values: TensorLike,
    terminated: TensorLike,
    truncated: TensorLike,
    gamma: float,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns each step's TD error, and a bit mask of the steps that the next column continues."""
    rewards = _tensor_like(values, "rewards", rewards, values.dtype)
    next_values = _tensor_like(values, "next_values", next_values, values.dtype)
    bootstraps = _bit_mask_unless(_flags_like(values, "terminated", terminated))
    continues = bootstraps & _bit_mask_unless(_flags_like(values, "truncated", truncated))
    continues[:, -1:] = 0
    errors = _keep_where(next_values, bootstraps, out=values.new_empty(values.shape))
    torch.add(rewards, errors, alpha=gamma, out=errors)
    return errors.sub_(values), continues


def _bit_mask_unless(flags: torch.Tensor) -> torch.Tensor:
    """Returns a mask for `_keep_where`: 0 where `flags` is true, and -1 (all bits) elsewhere."""
    return flags.to(torch.int8).sub_(1)


def _keep_where(numbers: torch.Tensor, mask: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
    """Does ``torch.where(mask != 0, numbers, 0, out=out)``, in half the time on a CPU.

    It takes the bitwise AND of the floats and `mask`, which must hold only 0 and -1. Multiplying
    by 0 would not do, since that lets a NaN or an infinity through.
    """
    integers = _INTEGER_OF_SAME_SIZE[numbers.dtype]
    out.view(integers).copy_(mask).bitwise_and_(numbers.view(integers))
    return out


def _discounted_sums(
    terms: torch.Tensor, decay: float | torch.Tensor, continues: torch.Tensor
) -> torch.Tensor:
    """Returns the sums ``[envs, T]`` that solve ``sums[t] = terms[t] + decay[t] * sums[t + 1]``.

    Where the bit mask `continues` is 0, the sum is just ``terms[t]``. `terms` may be overwritten.

    This is a parallel scan, which takes log2(T) rounds where a loop over time would take T. Before
    a round, each sum covers `offset` steps. The round adds to it the sum that is `offset` steps
    ahead, if that is in the same episode. The envs are laid end to end for this, and stay apart
    because `continues` is 0 in the last column.
    """
    sums = terms.flatten()
    continues = continues.flatten()
    if isinstance(decay, torch.Tensor):
        decay = decay.flatten()
    scratch = torch.empty_like(sums)
    offset = 1
    while offset < terms.shape[1]:
        count = len(sums) - offset
        if isinstance(decay, torch.Tensor):
            ahead = _keep_where(
                sums[offset:] * decay[:count], continues[:count], out=scratch[:count]
            )
            sums[:count].add_(ahead)
            decay = decay[:-offset] * decay[offset:]
        else:
            ahead = _keep_where(sums[offset:], continues[:count], out=scratch[:count])
            sums[:count].add_(ahead, alpha=decay)
            decay = decay * decay
        continues = continues[:-offset] & continues[offset:]
        offset *= 2
    return sums.view(terms.shape)
