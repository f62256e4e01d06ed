"""A buffer's episodes in the form that Minari takes: n steps, and n + 1 observations and infos."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from alfbuf import nest
from alfbuf.byte_specs import RaggedSpec, TextSpec
from alfbuf.datasets.importers.minari import INFOS, with_blank_row
from alfbuf.datasets.importers.source import without
from alfbuf.engine.byte_fields import present
from alfbuf.engine.interface import Engine
from alfbuf.engine.reading import read_rows
from alfbuf.errors import InvalidValueError
from alfbuf.nest.structure import Nest
from alfbuf.replay.episodes import Episodes
from alfbuf.replay.listing import Stored, runs_of, stored_episodes
from alfbuf.store.store import Store
from alfbuf.store.tensors import as_array
from alfbuf.system.memory import Array


class Run(NamedTuple):
    """The stored positions of one episode, from `first` up to `stop`."""

    env: int
    first: int
    stop: int
    has_final_row: bool


def episode_runs(store: Store, episodes: Any = None) -> Iterator[Run]:
    """The named episodes, by default all, that are not dropped, env by env. Hold the lock."""
    if episodes is None:
        found = stored_episodes(store, np.arange(store.envs, dtype=np.int64))
    else:
        env_ids, firsts, _ = runs_of(store, episodes)
        found = Stored.holding(store, env_ids, firsts)
        found = found.only(~found.extent.is_dropped)
    columns = found.env_ids, found.firsts, found.extent.stop, found.extent.has_final_row
    return map(Run, *(column.tolist() for column in columns))


class EpisodeReader:
    """Reads episodes as the arguments of Minari's ``EpisodeBuffer``.

    Attributes:
        info_paths: for each dotted key of the infos, the path of the field that it holds.
    """

    def __init__(
        self, engine: Engine, episodes: Episodes, action: str, exclude: Sequence[str]
    ) -> None:
        self._engine = engine
        self._record = engine.store.record
        self._episodes = episodes
        self._action = action
        self._record.part(action)  # a wrong path is named before its field is taken for an info
        self._kept = without(dict.fromkeys(self._record.paths), exclude, {})
        self.info_paths = self._find_info_paths()

    def read(self, run: Run) -> dict[str, Any]:
        """Hold the lock. The infos are flat, by their dotted keys."""
        episodes = self._episodes
        rows = np.arange(run.first, run.stop, dtype=np.int64)
        terminated = self._field(episodes.terminated, run.env, rows)
        observations = self._field(episodes.observation, run.env, rows)
        infos = {key: self._leaf(path, run.env, rows) for key, path in self.info_paths.items()}
        steps = rows[:-1]
        if episodes.stores_next or (terminated[-1] and not run.has_final_row):
            steps = rows
            observations = self._with_final_observation(observations, run.env, rows)
            infos = {key: with_blank_row(values) for key, values in infos.items()}
        terminated = terminated[: len(steps)]
        truncated = np.zeros_like(terminated)
        if episodes.truncated:
            truncated = self._field(episodes.truncated, run.env, steps)
        truncated[-1:] |= ~terminated[-1:]
        return {
            "observations": observations,
            "actions": self._field(self._action, run.env, steps),
            "rewards": self._field(episodes.reward, run.env, steps),
            "terminations": terminated,
            "truncations": truncated,
            "infos": infos,
        }

    def _find_info_paths(self) -> dict[str, str]:
        episodes = self._episodes
        needed = [episodes.observation, self._action, episodes.reward, episodes.terminated]
        needed += [episodes.truncated] if episodes.truncated else []
        needed_paths = {path for field in needed for path in self._record.paths_in(field)}
        following = self._record.paths_in(episodes.next_observation)
        info_paths: dict[str, str] = {}
        for path, spec in zip(self._record.paths, self._record.specs, strict=True):
            if path in needed_paths:
                if path not in self._kept:
                    raise InvalidValueError(f"exclude: every Minari episode needs {path!r}")
                continue
            is_next = episodes.stores_next and path in following
            if is_next or path not in self._kept:
                continue
            if isinstance(spec, RaggedSpec):
                raise InvalidValueError(
                    f"Minari has no place for the ragged field {path!r}: "
                    f"exclude=[{path!r}] leaves it out"
                )
            # What `from_minari` put under "infos" goes back to where it was.
            key = path.removeprefix(f"{INFOS}.")
            if key in info_paths:
                raise InvalidValueError(
                    f"{info_paths[key]!r} and {path!r} would both be the info {key!r}: "
                    "name one of them in exclude="
                )
            info_paths[key] = path
        return info_paths

    def _with_final_observation(self, observations: Nest, env: int, rows: Array) -> Nest:
        episodes = self._episodes
        if episodes.stores_next:
            self._require_unbroken(env, rows)
        # If the observation after a termination never came, the one before it stands in.
        path = episodes.next_observation if episodes.stores_next else episodes.observation
        final = self._field(path, env, rows[-1:])
        return nest.map_structure(lambda *pair: np.concatenate(pair), observations, final)

    def _require_unbroken(self, env: int, rows: Array) -> None:
        """Minari stores a step's next observation only as the observation of the step after it."""
        for path in self._record.part(self._episodes.observation).paths:
            next_path = self._episodes.next_path(path)
            if next_path is None or next_path not in self._kept:
                continue
            stored = self._leaf(next_path, env, rows[:-1])
            following = self._leaf(path, env, rows[1:])
            # NaN differs from itself, and counts as equal here.
            differs = (stored != following) & ((stored == stored) | (following == following))
            if differs.any():
                raise InvalidValueError(
                    f"{next_path!r} at position {rows[np.nonzero(differs)[0][0]]} of env {env} "
                    "differs from the observation after it, and Minari keeps only one of them. "
                    "Set 'truncated' where the steps do not go on, or pass "
                    f"exclude=[{self._episodes.next_observation!r}] to keep the observation"
                )

    def _field(self, path: str, env: int, rows: Array) -> Nest:
        part = self._record.part(path)
        return part.pack([self._leaf(leaf, env, rows) for leaf in part.paths])

    def _leaf(self, path: str, env: int, rows: Array) -> Array:
        index = self._record.indices[path]
        spec = self._record.specs[index]
        (values,) = read_rows(self._engine, [index], np.array(env, np.int64), rows)
        if isinstance(spec, TextSpec):
            return np.array(present(spec, values), object)
        # NumPy has no bfloat16.
        return as_array(values.float() if values.dtype is torch.bfloat16 else values)
