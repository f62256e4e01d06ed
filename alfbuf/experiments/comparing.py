"""Deciding whether two sets of bindings describe the same experiment."""

from collections.abc import Mapping

from alfbuf.experiments.config import REMOVED_PARAMETERS, without_scope
from alfbuf.experiments.messages import printable

# These say how long a run goes on and on what resources, so they may differ when it resumes.
MAY_CHANGE = {
    "train.checkpoint_seconds",
    "train.device",
    "train.eval_episodes",
    "train.eval_every",
    "train.log_every",
    "train.max_steps",
    "train.single_process",
    "train.target_return",
    "train.target_success",
    "train.tensorboard",
    "train.threads",
    "LocalExperience.context",
    "LocalExperience.hang_timeout",
    "LocalExperience.max_restarts",
    "LocalExperience.num_actors",
    "OnPolicy.context",
    "OnPolicy.num_workers",
    "RayExperience.actors_per_shard",
    "RayExperience.address",
    "RayExperience.hang_timeout",
    "RayExperience.max_restarts",
    "RayExperience.patience",
    "RayExperience.prefetch",
    "RayExperience.resume_empty",
    "RayExperience.write_steps",
}

# These may be given where they were missing or None. `Hindsight` asks for its `terminated_fn` only
# when it meets a termination, which may be after a checkpoint.
_MAY_BE_ADDED = {"Hindsight.terminated_fn"}


def describe_difference(
    stored: Mapping[str, str],
    given: Mapping[str, str],
    *,
    unchecked: set[str],
    stored_place: str = "there",
    given_place: str = "here",
) -> str | None:
    """Describes one binding that makes `given` another experiment than `stored`, or returns None.

    Args:
        stored: the text of each value that a run has recorded, by name.
        given: the bindings to compare with those.
        unchecked: names that the run may have failed to record. `stored` is allowed to lack them.
        stored_place: the words that say in the message where `stored` came from.
        given_place: the words that say where `given` came from.
    """
    for name in sorted((stored.keys() | given.keys()) - MAY_CHANGE):
        if name in unchecked and name not in stored:
            continue
        if name in _MAY_BE_ADDED and stored.get(name, "None") == "None":
            continue
        if without_scope(name) in REMOVED_PARAMETERS:
            continue
        old = stored.get(name, "not set")
        new = given.get(name, "not set")
        if old != new:
            return printable(f"{name} is {old} {stored_place}, and {new} {given_place}")
    return None
