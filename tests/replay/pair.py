"""A real ReplayBuffer beside its model: each operation is made on both."""

import copy
import io
import itertools
import math

import numpy as np
import pytest
import torch

import alfbuf
from alfbuf import ReplayBuffer, TensorSpec, nest
from alfbuf.errors import InvalidValueError, NotEnoughDataError, OutOfRangeError
from tests.replay import model
from tests.replay.model import Model
from tests.replay.model_parts import ACHIEVED, ANY, DESIRED
from tests.replay.parts import real_part

PRIORITIES = (0, 0.5, 1, 2, 3)


def nested(fields):
    result = {}
    for path, value in fields.items():
        head, _, tail = path.partition(".")
        result[head] = result.get(head, {}) | {tail: value} if tail else value
    return result


def stacked(rows):
    return {path: np.array([row[path] for row in rows]) for path in rows[0]}


def flat(batch):
    return {path: leaf.numpy() for path, leaf in nest.flatten_with_path(batch)}


def assert_matches(name, found, wanted):
    wanted = np.asarray(wanted, float)
    assert found.shape == wanted.shape, name
    agrees = (abs(found - wanted) <= 1e-6 * abs(wanted)) | (wanted == ANY)
    if not (agrees | (np.isnan(wanted) & np.isnan(found))).all():
        np.testing.assert_allclose(
            found, np.where(wanted == ANY, found, wanted), 1e-6, err_msg=name
        )


class Operations:
    """Operations take a `random.Random`, and choose their own arguments with it.

    Attributes:
        call: ``call(method, *args, **kwargs)`` runs a method of the buffer, here or elsewhere.
        end_rate: the chance that a step has a flag set.
    """

    def __init__(self, envs, max_length, layout, selector, transforms, end_rate=0.25, **options):
        self.codec = options.pop("codec", None)
        self.goal_dtype = options.pop("goal_dtype", torch.float64)
        self.model = Model(envs, max_length, layout, selector, transforms)
        self.envs = envs
        self.max_length = max_length
        self.layout = layout
        self.end_rate = end_rate
        self.options = options
        self.has_priorities = "Prioritized" in repr(selector)
        self.serial = itertools.count(1)
        self.checkpoint = None
        self.buffer = self.new_buffer()

    def new_buffer(self):
        goal = TensorSpec((), self.goal_dtype)
        flag = TensorSpec((), torch.bool)
        seen = {"achieved_goal": goal, "desired_goal": goal, "frame": TensorSpec((2,), torch.int32)}
        if self.codec:
            seen = {name: alfbuf.CompressedSpec(leaf, self.codec) for name, leaf in seen.items()}
        spec = {"observation": seen, "action": TensorSpec((), torch.int64)}
        spec |= {"reward": TensorSpec(()), "terminated": flag, "truncated": flag}
        if self.layout == "transitions":
            spec["next_observation"] = seen
        return ReplayBuffer(
            *(spec, self.envs, self.max_length),
            episodes=self.layout,
            selector=real_part(self.model.selector),
            transforms=[*map(real_part, self.model.transforms)],
            **{"seed": 0} | self.options,
        )

    def call(self, method, *args, **kwargs):
        return getattr(self.buffer, method)(*args, **kwargs)

    def observation(self):
        """No two are alike, so a value from the wrong row is always noticed."""
        serial = next(self.serial)
        return {ACHIEVED: serial, DESIRED: -serial, "observation.frame": [serial, 2 * serial]}

    def step(self, random, end_rate=None):
        ends = random.random() < (self.end_rate if end_rate is None else end_rate)
        flags = random.choice([(True, False), (False, True), (True, True)]) if ends else [False] * 2
        fields = self.observation() | dict(zip(("terminated", "truncated"), flags, strict=True))
        fields |= {"action": next(self.serial), "reward": random.randrange(1, 100)}
        if self.layout == "transitions":
            fields |= {f"next_{path}": value for path, value in self.observation().items()}
        return fields

    def next_step(self, random, env):
        """As `step`, with nonsense where the row will be a final row."""
        fields = self.step(random)
        history = self.model.history[env]
        is_open = history and not history[-1].episode.is_closed and env not in self.model.was_loaded
        if self.layout == "next_step" and is_open and model.is_flagged(history[-1].fields):
            return self.step(random, 0.5) | {"reward": math.nan}
        return fields

    def append_final_row(self, env, observation, priority):
        zeros = {"action": 0, "reward": 0, "terminated": False, "truncated": False}
        self.model.append(env, observation | zeros, priority)

    def some_envs(self, random):
        """Env ids for the model, and for the buffer."""
        if random.random() < 0.4:
            return [*range(self.envs)], None
        ids = random.sample(range(self.envs), random.randint(1, self.envs))
        return ids, random.choice([list, np.array, torch.tensor])(ids)

    def some_priorities(self, random, count):
        if self.has_priorities and random.random() < 0.5:
            given = random.choices(PRIORITIES, k=count)
            return given, given
        return [None] * count, None

    def some_row_indices(self, random):
        """Stored and recently evicted positions, with duplicates."""
        row_indices = [
            (env, row.position)
            for env, history in enumerate(self.model.history)
            for row in history[-self.max_length - 2 :]
        ]
        return random.choices(row_indices, k=random.randint(1, 6)) if row_indices else []

    def add_batch(self, random):
        ids, given_ids = self.some_envs(random)
        steps = [self.next_step(random, env) for env in ids]
        priorities, given = self.some_priorities(random, len(ids))
        finals = [self.observation() for _ in ids]
        final = None
        ends = [self.layout == "same_step" and model.is_flagged(step) for step in steps]
        if self.layout == "same_step" and random.random() < 0.5:
            final = nested(stacked(finals))["observation"]
        elif any(ends):
            each = [nested(fields)["observation"] for fields in finals]
            final = np.where(ends, np.array(each), None)
        batch = nested(stacked(steps))
        if random.random() < 0.7:  # the dtypes that need no conversion
            batch = nest.map_structure(
                lambda leaf, spec: torch.tensor(leaf).to(spec.dtype), batch, self.buffer.data_spec
            )
        self.call("add_batch", batch, given_ids, final_observation=final, priorities=given)
        for index, env in enumerate(ids):
            self.model.append(env, steps[index], priorities[index])
            if ends[index]:
                self.append_final_row(env, finals[index], priorities[index])

    def add(self, random):
        env = random.randrange(self.envs)
        (priority,) = self.some_priorities(random, 1)[0]
        step = self.next_step(random, env)
        final = self.observation()
        given = nested(final)["observation"] if self.layout == "same_step" else None
        self.call("add", nested(step), env, final_observation=given, priorities=priority)
        self.model.append(env, step, priority)
        if given and model.is_flagged(step):
            self.append_final_row(env, final, priority)

    def extend(self, random):
        ids, given_ids = self.some_envs(random)
        count = random.choice([1, 2, 3, self.max_length + 2])
        rate = 0 if self.layout == "same_step" else None
        steps = [[self.step(random, rate) for _ in range(count)] for _ in ids]
        if count == 1 and random.random() < 0.5:
            assert self.call("enqueue", nested(stacked([each[0] for each in steps])), given_ids)
        else:
            assert self.call("extend", nested(stacked([*map(stacked, steps)])), given_ids)
        for env, each in zip(ids, steps, strict=True):
            for step in each:
                self.model.append(env, step)

    def add_episode(self, random):
        if self.layout is None:
            return
        env = random.randrange(self.envs)
        count = random.choice([1, 1, 2, 3, 4, self.max_length + 2])
        steps = [self.step(random, 0) for _ in range(count - 1)] + [self.step(random, 0.7)]
        final = None
        ends = model.is_flagged(steps[-1])
        needs_final = self.layout == "same_step" or (ends and not steps[-1]["terminated"])
        if self.layout == "next_step" and ends and random.random() < 0.5:
            steps.append(self.step(random, 0.5) | {"reward": math.nan})
        elif self.layout in ("next_step", "same_step") and (random.random() < 0.6 or needs_final):
            final = self.observation()
        priorities, given = self.some_priorities(random, len(steps))
        observation = final and nested(final)["observation"]
        batch = nested(stacked(steps))
        options = {"final_observation": observation, "priorities": given}
        if len(steps) + bool(final) > self.max_length:
            with pytest.raises(InvalidValueError, match="do not fit"):
                self.call("add_episode", batch, env, **options)
            return
        first = self.call("add_episode", batch, env, **options)
        may_get_final_row = self.model.in_doubt | ({env} & self.model.awaiting_final_rows())
        self.model.in_doubt = set()
        assert first == len(self.model.history[env])
        self.model.end_episode(env)
        for step, priority in zip(steps, priorities, strict=True):
            self.model.append(env, step, priority)
        if final:
            self.append_final_row(env, final, priorities[-1])
        self.model.end_episode(env, cut=False)
        self.model.in_doubt = may_get_final_row

    def end_episodes(self, random):
        ids, given_ids = self.some_envs(random)
        cut = random.choice([None, None, True, False])
        self.call("end_episodes", given_ids, cut=cut)
        for env in ids:
            self.model.end_episode(env, cut is not False)
            self.model.in_doubt.discard(env)

    def remove(self, random):
        ids, given_ids = self.some_envs(random)
        count = random.randint(1, 2)
        how = random.choice(["clear", "remove_up_to", "dequeue"])
        if how == "dequeue" and any(len(self.model.stored(env)) < count for env in ids):
            with pytest.raises(NotEnoughDataError):
                self.call("dequeue", given_ids, count)
            return
        oldest = [row for env in ids for row in self.model.stored(env)[:count]]
        if how == "dequeue" and any(row.episode.is_dropped for row in oldest):
            with pytest.raises(OutOfRangeError, match="dropped"):
                self.call("dequeue", given_ids, count)
            return
        arguments = {"env_ids": given_ids} | ({} if how == "clear" else {"n": count})
        found = self.call(how, **arguments)
        removed = [self.model.remove(env, arguments.get("n", self.max_length)) for env in ids]
        if how == "dequeue":
            wanted = stacked([stacked([row.fields for row in rows]) for rows in removed])
            for path, leaf in flat(found).items():
                assert_matches(path, leaf, wanted[path])

    def update_priority(self, random):
        if self.has_priorities and (row_indices := self.some_row_indices(random)):
            priorities = random.choices(PRIORITIES, k=len(row_indices))
            self.call("update_priority", *zip(*row_indices, strict=True), priorities)
            for row_index, priority in zip(row_indices, priorities, strict=True):
                self.model.set_priority(*row_index, priority)

    def set_field(self, random):
        if row_indices := self.some_row_indices(random):
            path = random.choice(["action", "reward", "observation.frame"][: 3 - bool(self.codec)])
            values = [self.step(random)[path] for _ in row_indices]
            self.call("set_field", path, *zip(*row_indices, strict=True), values)
            for (env, position), value in zip(row_indices, values, strict=True):
                if (row := self.model.history[env][position]).is_stored:
                    row.fields[path] = value

    def drop_episodes(self, random):
        if self.layout and (row_indices := self.some_row_indices(random)[:1]):
            self.call("drop_episodes", *zip(*row_indices, strict=True))
            for env, position in row_indices:
                episode = self.model.history[env][position].episode
                episode.is_dropped |= episode in self.model.episodes(env) or not episode.is_closed

    def drop_selected(self, random):
        if not self.layout:
            return
        listed = self.buffer.list_episodes()
        if count := len(listed.begins):
            index = random.randrange(-count, count)
            self.call("drop_episodes", listed.select(index))
            env = listed.env_ids[index].item()
            position = listed.begins[index].item()
            self.model.history[env][position].episode.is_dropped = True

    def take_checkpoint(self, random):
        stream = io.BytesIO()
        torch.save(self.buffer.state_dict(), stream)
        self.checkpoint = stream.getvalue(), copy.deepcopy(self.model)

    def roll_back(self, random):
        """Loads an older state into the buffer, whose caches then know of another future."""
        if self.checkpoint:
            state = torch.load(io.BytesIO(self.checkpoint[0]), weights_only=True)
            self.call("load_state_dict", state, assign=random.random() < 0.5)
            may_get_final_row = self.model.in_doubt | self.model.awaiting_final_rows()
            self.model = copy.deepcopy(self.checkpoint[1])
            self.model.in_doubt = may_get_final_row
            self.after_load(random)

    def resume(self, random, folder):
        """Goes on with another buffer, made from this one."""
        how = "folder" if "path" in self.options else random.choice(["state", "file", "copy"])
        if how != "copy":  # only the buffer that saw a cut remembers it
            self.model.in_doubt = set()
        if how == "state":
            state = self.buffer.state_dict()
            self.buffer = self.new_buffer()
            self.buffer.load_state_dict(state)
        elif how == "copy":
            self.buffer = copy.deepcopy(self.buffer)
        elif how == "file":
            self.buffer.save(folder / "saved")
            places = {k: v for k, v in self.options.items() if k in ("device", "sync")}
            transforms = [*map(real_part, self.model.transforms)]
            self.buffer = alfbuf.load(folder / "saved", transforms=transforms, **places)
        else:
            del self.buffer
            self.buffer = self.new_buffer()
        self.after_load(random)

    def after_load(self, random):
        self.model.was_loaded = set(range(self.envs))
        self.model.in_doubt |= self.model.awaiting_final_rows()
        if random.random() < 0.5:
            self.call("continue_episodes")
            self.model.was_loaded.clear()
            self.model.in_doubt.clear()
