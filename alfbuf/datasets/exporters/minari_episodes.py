"""A buffer's episodes in the form that Minari takes: n steps, and n + 1 observations and infos."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from alfbuf import nest
from alfbuf.byte_specs import RaggedSpec
from alfbuf.datasets.exporters.episodes import Rows, StoredEpisode
from alfbuf.datasets.minari_format import INFOS, with_blank_row
from alfbuf.datasets.paths import drop_excluded
from alfbuf.engine.interface import Engine
from alfbuf.errors import InvalidValueError
from alfbuf.nest.structure import Nest
from alfbuf.replay.episodes import Episodes
from alfbuf.system.memory import Array


class MinariEpisode(NamedTuple):
    """An episode of n steps, under Minari's names.

    Attributes:
        observations: a nest with leaves ``[n + 1, ...]``.
        actions: a nest with leaves ``[n, ...]``.
        rewards: ``[n]``, as are `terminations` and `truncations`.
        infos: arrays ``[n + 1, ...]``, by their dotted keys.
    """

    observations: Nest
    actions: Nest
    rewards: Array
    terminations: Array
    truncations: Array
    infos: dict[str, Array]


class EpisodeReader:
    """Reads a buffer's episodes, in any layout, as `MinariEpisode`.

    Args:
        engine: the buffer's.
        layout: the buffer's `episodes`.
        action: the path of the field that holds the action.
        exclude: the paths of the fields that are not to become infos.

    Attributes:
        info_paths: for each dotted key of the infos, the path of the leaf that it holds.
    """

    def __init__(
        self, engine: Engine, layout: Episodes, action: str, exclude: Sequence[str]
    ) -> None:
        self._engine = engine
        self._record = engine.store.record
        self._layout = layout
        self._action = action
        self._record.part(action)  # raises for a wrong path, before the action is taken for an info
        self._kept_paths = set(drop_excluded(dict.fromkeys(self._record.paths), exclude))
        self.info_paths = self._find_info_paths()

    def read(self, episode: StoredEpisode) -> MinariEpisode:
        """Reads one episode, which may have no step. The caller must hold the buffer's lock."""
        layout = self._layout
        rows = episode.rows(self._engine)
        terminated = rows.read_field(layout.terminated)
        observations = rows.read_field(layout.observation)
        infos = {key: rows.read_leaf(path) for key, path in self.info_paths.items()}

        # As a rule, the last row gives only the final observation. It is a step too if it has its
        # next observation, or if it terminated, so that no learner needs that observation.
        if layout.stores_next or (terminated[-1] and not episode.has_final_row):
            steps = rows
            observations = self._with_final_observation(observations, rows)
            infos = {key: with_blank_row(values) for key, values in infos.items()}
        else:
            steps = rows.select(slice(-1))

        terminated = terminated[: steps.length]
        truncated = np.zeros_like(terminated)
        if layout.truncated:
            truncated = steps.read_field(layout.truncated)
        truncated[-1:] |= ~terminated[-1:]
        return MinariEpisode(
            observations=observations,
            actions=steps.read_field(self._action),
            rewards=steps.read_field(layout.reward),
            terminations=terminated,
            truncations=truncated,
            infos=infos,
        )

    def _find_info_paths(self) -> dict[str, str]:
        """Returns `info_paths`: every kept leaf that Minari has no other place for."""
        layout = self._layout
        needed = [layout.observation, self._action, layout.reward, layout.terminated]
        if layout.truncated:
            needed.append(layout.truncated)
        needed_paths = {path for field in needed for path in self._record.paths_in(field)}
        next_observation_paths = self._record.paths_in(layout.next_observation)
        info_paths: dict[str, str] = {}
        for path, spec in zip(self._record.paths, self._record.specs, strict=True):
            if path in needed_paths:
                if path not in self._kept_paths:
                    raise InvalidValueError(f"exclude: every Minari episode needs {path!r}")
                continue
            is_next_observation = layout.stores_next and path in next_observation_paths
            if is_next_observation or path not in self._kept_paths:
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

    def _with_final_observation(self, observations: Nest, rows: Rows) -> Nest:
        """Returns the observations of `rows`, and after them the one that follows the last row."""
        last_row = rows.select(slice(-1, None))
        if self._layout.stores_next:
            self._require_consecutive(rows)
            final = last_row.read_field(self._layout.next_observation)
        else:
            # The observation after the termination never came, so the one before it stands in.
            final = last_row.read_field(self._layout.observation)
        return nest.map_structure(lambda *pair: np.concatenate(pair), observations, final)

    def _require_consecutive(self, rows: Rows) -> None:
        """Raises unless each step's next observation is the observation of the step after it.

        Minari stores only the second of those. An excluded next observation is not compared.
        """
        for path in self._record.part(self._layout.observation).paths:
            next_path = self._layout.next_path(path)
            if next_path is None or next_path not in self._kept_paths:
                continue
            stored = rows.select(slice(-1)).read_leaf(next_path)
            following = rows.select(slice(1, None)).read_leaf(path)
            both_nan = (stored != stored) & (following != following)  # np.isnan takes no text
            differs = (stored != following) & ~both_nan
            if differs.any():
                position = rows.positions[np.nonzero(differs)[0][0]]
                raise InvalidValueError(
                    f"{next_path!r} at position {position} of env {rows.env} "
                    "differs from the observation after it, and Minari keeps only one of them. "
                    "Set 'truncated' where the steps do not go on, or pass "
                    f"exclude=[{self._layout.next_observation!r}] to keep the observation"
                )
