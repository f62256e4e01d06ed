"""One batch of on-policy experience, and the ways to read it."""

from collections.abc import Callable, Iterator
from multiprocessing import reduction

import numpy as np
import torch

from alfbuf import nest
from alfbuf.collect.episode_stats import EpisodeStats
from alfbuf.envs.arrays import SharedArrays
from alfbuf.errors import InvalidValueError, ShapeError
from alfbuf.nest.structure import Nest, join_path
from alfbuf.store.inputs import as_count


class Rollout:
    """`horizon` steps of every env, in shared memory of its own that nothing overwrites.

    Sending it through multiprocessing does not copy the steps. ``pickle`` and ``deepcopy`` do.
    `RolloutSampler.collect` makes rollouts. If it has no workers, they hold ordinary tensors.

    Args:
        shared: the arrays that hold `steps` and `bootstrap_observation`.
        final_observation: becomes the attribute of that name.
        episodes: becomes the attribute of that name.

    Attributes:
        steps: a dict of tensors ``[envs, horizon, ...]``. A row holds an ``observation``, whether
            it ``is_first`` in its episode, the policy's ``action`` and ``extras`` there, and the
            ``reward``, ``terminated``, ``truncated`` and ``info`` that followed.
        bootstrap_observation: ``[envs, ...]``, what the next rollout starts from.
        final_observation: ``[K, ...]``, the observation that followed each of the K truncated
            steps, in the order of ``steps["truncated"].nonzero()``.
        episodes: the episodes that ended in this rollout.
    """

    def __init__(
        self, shared: SharedArrays, final_observation: Nest, episodes: EpisodeStats
    ) -> None:
        tensors = shared.tensors()
        # The shared arrays and the tensors that view them, by which `_reduce_rollout` knows which
        # tensors need not be copied.
        self._sharing: tuple[SharedArrays | None, list[torch.Tensor]] = (None, [])
        if not shared.is_private:
            self._sharing = (shared, nest.flatten(tensors))
        self.steps: dict[str, Nest] = tensors["steps"]
        self.bootstrap_observation: Nest = tensors["bootstrap_observation"]
        self.final_observation: Nest = final_observation
        self.episodes: EpisodeStats = episodes

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_sharing": (None, [])}

    def flat(self) -> dict[str, Nest]:
        """Returns `steps` as views ``[envs * horizon, ...]``, one env after another.

        Raises:
            ShapeError: if a field that you added to `steps` is not ``[envs, horizon, ...]``.
        """
        flat: dict[str, Nest] = self._flattened("steps", self.steps)
        return flat

    @torch.no_grad()
    def next_values(self, value_fn: Callable[..., torch.Tensor], *inputs: Nest) -> torch.Tensor:
        """Returns the value of the observation that each step reached, for `gae` and `vtrace`.

        At a time limit, that observation is the episode's true last one, and not the first of the
        next episode. After a termination the value is 0, whatever `value_fn` gives. Scale the
        observations inside `value_fn`, since those after the last steps are not in `steps`.

        Args:
            value_fn: is called once, without gradients, on all the observations
                ``[envs * horizon, ...]``. It gives ``[envs * horizon]``, or a column of that size.
            inputs: nests of ``[envs, horizon, ...]``, which are flattened likewise and passed after
                the observations. A recurrent critic gets the state after each step in this way.

        Returns:
            A tensor ``[envs, horizon]``.

        Raises:
            ShapeError: if an input, or the result of `value_fn`, has another shape.
        """
        terminated = self.steps["terminated"]

        def next_observation(
            observation: torch.Tensor, bootstrap: torch.Tensor, final: torch.Tensor
        ) -> torch.Tensor:
            following = torch.cat([observation[:, 1:], bootstrap[:, None]], 1)
            following[self.steps["truncated"]] = final.to(following.dtype)
            return following.flatten(0, 1)

        next_observations = nest.map_structure(
            next_observation,
            self.steps["observation"],
            self.bootstrap_observation,
            self.final_observation,
        )
        values = value_fn(next_observations, *self._flattened("inputs", inputs))
        count = terminated.numel()
        found = list(values.shape) if isinstance(values, torch.Tensor) else type(values).__name__
        if found not in [[count], [count, 1]]:
            raise ShapeError(
                f"value_fn must give a tensor with one value for each of {count} observations, "
                f"got {found}"
            )
        return torch.where(terminated.to(values.device), 0, values.reshape(terminated.shape))

    def minibatches(self, size: int, length: int | None = None) -> Iterator[dict[str, Nest]]:
        """Iterates once over `steps`, in a random order that follows ``torch.manual_seed``.

        Each step comes once. Fields that you have added to `steps`, such as advantages, come too.

        Args:
            size: the steps or sequences in a minibatch. The last one may have fewer.
            length: None gives steps, ``[size, ...]``. A number gives sequences of one env,
                ``[size, length, ...]``. A sequence stops where its episode or the rollout does, so
                a recurrent network needs no reset inside it.

        Returns:
            An iterator of dicts with the fields of `steps`. With `length` there is also ``mask``,
            ``[size, length]``, which is false on the padding that follows a short sequence and
            repeats its last step. If the policy's extras have a ``state``, which is the recurrent
            state before the step, ``first_state`` has that of each sequence's first step,
            ``[size, ...]``.

        Raises:
            ShapeError: if a field of `steps` is not ``[envs, horizon, ...]``.
            InvalidValueError: if `length` is given, and a field of `steps` is named ``mask`` or
                ``first_state``.
        """
        size = as_count("size", size)
        flat = self.flat()
        is_first = self.steps["is_first"]
        if length is None:
            order = torch.randperm(is_first.numel()).to(is_first.device)
            return (_take_rows(flat, rows) for rows in torch.split(order, size))
        clashes = sorted(flat.keys() & {"mask", "first_state"})
        if clashes:
            raise InvalidValueError(f"sequences add the fields {clashes}; rename those in steps")
        rows, mask = _cut_into_sequences(is_first.cpu(), as_count("length", length))
        order = torch.randperm(len(rows))
        rows = rows[order].to(is_first.device)
        mask = mask[order].to(is_first.device)
        batches = zip(torch.split(rows, size), torch.split(mask, size), strict=True)
        return (_take_sequences(flat, batch_rows, batch_mask) for batch_rows, batch_mask in batches)

    def _flattened(self, name: str, steps: Nest) -> Nest:
        """Joins the axes of envs and time in each leaf. `name` is the nest's name in errors.

        A leaf that lacks those axes is refused, since its values would go with the wrong steps.
        """
        shape = self.steps["is_first"].shape
        for path, leaf in nest.flatten_with_path(steps):
            if np.shape(leaf)[:2] != shape:
                raise ShapeError(
                    f"{join_path(name, path)} must begin with [envs, horizon], {list(shape)}, "
                    f"got {list(np.shape(leaf))}"
                )
        return nest.map_structure(lambda leaf: torch.as_tensor(leaf).flatten(0, 1), steps)


def _take_rows(flat: Nest, rows: torch.Tensor) -> Nest:
    return nest.map_structure(lambda leaf: leaf[rows], flat)


def _cut_into_sequences(is_first: torch.Tensor, length: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Divides the steps into sequences of at most `length`, each within one episode of one env.

    Args:
        is_first: ``[envs, horizon]``, true where an episode begins.

    Returns:
        Each sequence's indices into the flat steps, and a mask that is false on padding. Both are
        ``[sequences, length]``. The padding repeats the index of the sequence's last step.
    """
    time = torch.arange(is_first.shape[1])
    episode_began_at = torch.where(is_first, time, 0).cummax(1).values
    begins_sequence = (time - episode_began_at) % length == 0
    starts = begins_sequence.flatten().nonzero()
    stops = torch.cat([starts[1:], torch.tensor([[is_first.numel()]])])
    rows = starts + torch.arange(length)
    return rows.minimum(stops - 1), rows < stops


def _take_sequences(
    flat: dict[str, Nest], rows: torch.Tensor, mask: torch.Tensor
) -> dict[str, Nest]:
    """Returns the minibatch of these sequences, with ``mask`` and perhaps ``first_state``."""
    batch: dict[str, Nest] = _take_rows(flat, rows) | {"mask": mask}
    if isinstance(flat["extras"], dict) and "state" in flat["extras"]:
        batch["first_state"] = _take_rows(flat["extras"]["state"], rows[:, 0])
    return batch


class _ViewIndex(int):
    """Stands in a pickle for the tensor that has this index among the views of shared memory."""


def _reduce_rollout(rollout: Rollout) -> tuple[Callable[..., Rollout], tuple[object, ...]]:
    """Pickles a rollout for multiprocessing, which passes its shared memory on without a copy.

    Tensors that the user has added or replaced are not in that memory, and are sent as usual.
    """
    shared, views = vars(rollout)["_sharing"]
    index_of_view = {id(view): _ViewIndex(index) for index, view in enumerate(views)}
    state = rollout.__getstate__()
    state = nest.map_structure(lambda leaf: index_of_view.get(id(leaf), leaf), state)
    return _rebuild_rollout, (shared, state)


def _rebuild_rollout(shared: SharedArrays | None, state: dict[str, Nest]) -> Rollout:
    """Undoes `_reduce_rollout`, in the process that receives the rollout."""
    views = nest.flatten(shared.tensors()) if shared else []
    state = nest.map_structure(
        lambda leaf: views[leaf] if type(leaf) is _ViewIndex else leaf, state
    )
    rollout = Rollout.__new__(Rollout)
    vars(rollout).update(state, _sharing=(shared, views))
    return rollout


reduction.register(Rollout, _reduce_rollout)
