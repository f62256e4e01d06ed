"""A PettingZoo parallel env as a vector env, with one env for each agent."""

from collections.abc import Container
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space, create_empty_array, iterate

from alfbuf.envs.arrays import take, write
from alfbuf.envs.infos import batch_infos
from alfbuf.envs.spaces import step_spec_of
from alfbuf.errors import InvalidValueError


class AgentsAsEnvs(VectorEnv[Any, Any, Any]):
    """All agents' episodes begin and end together, since the game resets only as a whole.

    An agent that leaves early keeps its last observation and earns 0. Its `terminated` or
    `truncated` is held back until the last agent has left, so each episode ends exactly once.
    An agent that joins after the reset is refused: its env would have steps that never happened.
    """

    def __init__(self, game: Any, autoreset_mode: AutoresetMode) -> None:
        if hasattr(game, "agent_iter"):
            raise InvalidValueError(f"{game} takes turns; use PettingZoo's parallel_env")
        self.env = game
        self._mode = autoreset_mode
        self._rows = {agent: row for row, agent in enumerate(game.possible_agents)}
        spaces = [(game.observation_space(agent), game.action_space(agent)) for agent in self._rows]
        for agent, own in zip(self._rows, spaces, strict=True):
            step_spec_of(*own)
            if own != spaces[0]:
                raise InvalidValueError(f"agent {agent!r} has spaces {own}, the first {spaces[0]}")
        self.num_envs = len(self._rows)
        self.single_observation_space, self.single_action_space = spaces[0]
        self.observation_space, self.action_space = (
            batch_space(space, self.num_envs) for space in spaces[0]
        )
        self.metadata = {**getattr(game, "metadata", {}), "autoreset_mode": autoreset_mode}
        self.render_mode = getattr(game, "render_mode", None)

    def reset(
        self, *, seed: int | list[int | None] | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        if options and "reset_mask" in options:
            raise InvalidValueError("reset_mask must hold all of a game's agents, or none")
        seed = seed[0] if isinstance(seed, list) else seed
        observations, infos = self.env.reset(seed=seed, options=options)
        if absent := [agent for agent in self._rows if agent not in self.env.agents]:
            raise InvalidValueError(
                f"agents {absent} are not in the game after its reset. Each of possible_agents is "
                "one env, so all must play from the first step"
            )
        self._check_agents(self._rows, observations)
        self._observations = create_empty_array(self.single_observation_space, self.num_envs)
        self._terminated, self._ended = np.zeros(self.num_envs, bool), False
        return self._observe(observations), self._batch_infos(infos)

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        reward = np.zeros(self.num_envs)
        terminated, truncated = np.zeros((2, self.num_envs), bool)
        if self._ended:
            observation, info = self.reset()
            return observation, reward, terminated, truncated, info

        moves = list(iterate(self.action_space, actions))
        playing = {agent: moves[self._rows[agent]] for agent in self.env.agents}
        observations, rewards, terminations, _, infos = self.env.step(dict(playing))
        self._check_agents(playing, observations)
        observation = self._observe(observations)
        for agent, row in self._rows.items():
            reward[row] = rewards.get(agent, 0.0)
            self._terminated[row] = terminations.get(agent, self._terminated[row])
        self._ended = not self.env.agents
        if self._ended:
            terminated = self._terminated
            truncated = ~self._terminated
        if not self._ended or self._mode is not AutoresetMode.SAME_STEP:
            return observation, reward, terminated, truncated, self._batch_infos(infos)

        lasts = zip(self._rows, iterate(self.observation_space, observation), strict=True)
        finals = {name: {"final_obs": o, "final_info": infos.get(name, {})} for name, o in lasts}
        final_info = self._batch_infos(finals)
        observation, info = self.reset()
        return observation, reward, terminated, truncated, final_info | info

    def render(self) -> tuple[Any, ...]:
        return (self.env.render(),) * self.num_envs

    def close_extras(self, **_: Any) -> None:
        self.env.close()

    def _check_agents(self, expected: Container[Any], observations: dict[Any, Any]) -> None:
        for agent in self.env.agents:
            if agent not in expected:
                raise InvalidValueError(
                    f"agent {agent!r} joined a game that had begun, or is not one of its "
                    "possible_agents. An agent may leave early, but not join or come back"
                )
            if agent not in observations:
                raise InvalidValueError(f"agent {agent!r} is in the game, but got no observation")

    def _observe(self, observations: dict[Any, Any]) -> Any:
        for agent, row in self._rows.items():
            if agent in observations:
                write(self._observations, row, observations[agent], "observation")
        return take(self._observations, slice(None))

    def _batch_infos(self, infos: dict[Any, Any]) -> dict[str, Any]:
        by_row = [(row, infos.get(agent, {})) for agent, row in self._rows.items()]
        return batch_infos(by_row, self.num_envs)
