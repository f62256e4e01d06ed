"""A PettingZoo parallel env as a vector env, with one env for each agent."""

from collections.abc import Container, Hashable, Mapping
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space, create_empty_array, iterate

from alfbuf.envs.arrays import ALL_ROWS, copy_rows, write_rows
from alfbuf.envs.infos import Info, batch_infos
from alfbuf.envs.spaces import fixed_size_step_spec
from alfbuf.errors import InvalidValueError
from alfbuf.nest.structure import Nest
from alfbuf.system.memory import Array


class AgentsAsEnvs(VectorEnv[Nest, Nest, Array]):
    """Presents each agent of a PettingZoo parallel env (the `game`) as one env of a vector env.

    All agents' episodes begin and end together, since the game resets only as a whole. An agent
    that leaves early keeps its last observation and earns 0. Its `terminated` or `truncated` is
    held back until the last agent has left, so each episode ends exactly once. An agent that joins
    after the reset is refused, because its env would have steps that never happened.
    """

    def __init__(self, game: Any, autoreset_mode: AutoresetMode) -> None:
        if hasattr(game, "agent_iter"):
            raise InvalidValueError(f"{game} takes turns; use PettingZoo's parallel_env")
        self.env = game
        self._autoreset_mode = autoreset_mode
        self._row_of_agent = {agent: row for row, agent in enumerate(game.possible_agents)}
        self.num_envs = len(self._row_of_agent)
        self._set_spaces()
        self.metadata = {**getattr(game, "metadata", {}), "autoreset_mode": autoreset_mode}
        self.render_mode = getattr(game, "render_mode", None)

    def reset(
        self, *, seed: int | list[int | None] | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Nest, Info]:
        """Starts a new game. Of a list of seeds, the game gets the first."""
        if options and "reset_mask" in options:
            raise InvalidValueError("reset_mask must hold all of a game's agents, or none")
        if isinstance(seed, list):
            seed = seed[0]
        observations, infos = self.env.reset(seed=seed, options=options)
        absent = [agent for agent in self._row_of_agent if agent not in self.env.agents]
        if absent:
            raise InvalidValueError(
                f"agents {absent} are not in the game after its reset. Each of possible_agents is "
                "one env, so all must play from the first step"
            )
        self._check_agents(self._row_of_agent, observations)
        self._observations = create_empty_array(self.single_observation_space, self.num_envs)
        self._has_terminated = np.zeros(self.num_envs, bool)
        self._is_game_over = False
        return self._update_observations(observations), self._batch_infos(infos)

    def step(self, actions: Nest) -> tuple[Nest, Array, Array, Array, Info]:
        """Steps the agents that are still playing, or starts a new game if the last one is over."""
        reward = np.zeros(self.num_envs)
        terminated = np.zeros(self.num_envs, bool)
        truncated = np.zeros(self.num_envs, bool)
        if self._is_game_over:
            observation, info = self.reset()
            return observation, reward, terminated, truncated, info

        action_of_row = list(iterate(self.action_space, actions))
        moves = {agent: action_of_row[self._row_of_agent[agent]] for agent in self.env.agents}
        # The game gets a copy of `moves`, since it may change the dict.
        observations, rewards, terminations, _, infos = self.env.step(dict(moves))
        self._check_agents(moves, observations)
        observation = self._update_observations(observations)
        for agent, row in self._row_of_agent.items():
            reward[row] = rewards.get(agent, 0.0)
            if agent in terminations:
                self._has_terminated[row] = terminations[agent]

        self._is_game_over = not self.env.agents
        if self._is_game_over:
            terminated = self._has_terminated
            truncated = ~self._has_terminated
        if self._is_game_over and self._autoreset_mode is AutoresetMode.SAME_STEP:
            final_info = self._final_info(observation, infos)
            observation, info = self.reset()
            return observation, reward, terminated, truncated, final_info | info
        return observation, reward, terminated, truncated, self._batch_infos(infos)

    def render(self) -> tuple[Any, ...]:
        """Returns the game's frame, once for each agent."""
        return (self.env.render(),) * self.num_envs

    def close_extras(self, **_: object) -> None:
        self.env.close()

    def _set_spaces(self) -> None:
        """Takes the first agent's spaces, and raises unless all agents have those."""
        spaces = [
            (self.env.observation_space(agent), self.env.action_space(agent))
            for agent in self._row_of_agent
        ]
        for agent, agent_spaces in zip(self._row_of_agent, spaces, strict=True):
            fixed_size_step_spec(*agent_spaces)  # raises for a space that no array can hold
            if agent_spaces != spaces[0]:
                raise InvalidValueError(
                    f"agent {agent!r} has spaces {agent_spaces}, the first {spaces[0]}"
                )
        self.single_observation_space, self.single_action_space = spaces[0]
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)

    def _check_agents(
        self, expected: Container[Hashable], observations: Container[Hashable]
    ) -> None:
        """Raises unless each agent that is playing was `expected`, and got an observation."""
        for agent in self.env.agents:
            if agent not in expected:
                raise InvalidValueError(
                    f"agent {agent!r} joined a game that had begun, or is not one of its "
                    "possible_agents. An agent may leave early, but not join or come back"
                )
            if agent not in observations:
                raise InvalidValueError(f"agent {agent!r} is in the game, but got no observation")

    def _update_observations(self, observations: Mapping[Hashable, Nest]) -> Nest:
        """Stores the agents' new observations, and returns a copy of every agent's latest one."""
        for agent, row in self._row_of_agent.items():
            if agent in observations:
                write_rows(self._observations, row, observations[agent], "observation")
        return copy_rows(self._observations, ALL_ROWS)

    def _final_info(self, observation: Nest, infos: Mapping[Hashable, Info]) -> Info:
        """Returns the batched ``final_obs`` and ``final_info`` of a game that has just ended."""
        final_observations = iterate(self.observation_space, observation)
        finals = {
            agent: {"final_obs": final, "final_info": infos.get(agent, {})}
            for agent, final in zip(self._row_of_agent, final_observations, strict=True)
        }
        return self._batch_infos(finals)

    def _batch_infos(self, infos: Mapping[Hashable, Info]) -> Info:
        by_row = [(row, infos.get(agent, {})) for agent, row in self._row_of_agent.items()]
        return batch_infos(by_row, self.num_envs)
