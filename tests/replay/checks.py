"""Comparing all that a real ReplayBuffer gives with its model."""

import itertools
import math

import numpy as np
import pytest

from alfbuf.errors import NotEnoughDataError, OutOfRangeError
from tests.replay.model import Window
from tests.replay.model_parts import DESIRED, Online, normalized
from tests.replay.pair import Operations, assert_matches, flat, stacked


class Pair(Operations):
    def check_contents(self):
        stored = [self.model.stored(env) for env in range(self.envs)]
        ends = [*map(len, self.model.history)]
        assert self.call("get_current_position").tolist() == ends
        starts = [end - len(rows) for end, rows in zip(ends, stored, strict=True)]
        assert self.call("get_earliest_position").tolist() == starts
        batch, info = self.call("gather_all")
        longest = max(map(len, stored))
        assert info.mask.shape == (self.envs, longest)
        if not longest:
            return
        kept = [[None if row.episode.is_dropped else row for row in rows] for rows in stored]
        windows = [rows + [None] * (longest - len(rows)) for rows in kept]
        example = next(row.fields for rows in stored for row in rows)
        zeros = {path: np.zeros_like(value) for path, value in example.items()}
        wanted = stacked([stacked([row.fields if row else zeros for row in w]) for w in windows])
        wanted |= stacked([self.info_flags(rows, 0, as_stored=True) for rows in windows])
        for path, leaf in (flat(batch) | info_flags_of(info)).items():
            assert_matches(path, leaf, wanted[path])
        if self.layout:
            ids = [env for env, rows in enumerate(stored) for _ in rows]
            rows = [row for rows in stored for row in rows]
            row_indices = [row.position for row in rows], ids
            begins = [row.episode.rows[0].position for row in rows]
            assert self.call("get_episode_begin_position", *row_indices).tolist() == begins
            left = [len(row.episode.rows) - 1 - row.index for row in rows]
            assert self.call("steps_to_episode_end", *row_indices).tolist() == left

    def info_flags(self, rows, burn_in, as_stored=False):
        all_steps = as_stored and self.layout == "no_final"
        steps = [r and (all_steps or not r.is_final) for r in rows]
        known = [row if self.layout else None for row in rows]
        return {
            "mask": [at >= burn_in and bool(is_step) for at, is_step in enumerate(steps)],
            "is_first": [bool(r and r.index == 0) for r in known],
            "is_last": [bool(r and r.episode.is_closed and r is r.episode.rows[-1]) for r in known],
        }

    def check_samples(self, window, batch_size):
        """Checks a batch, and then draws until every valid anchor came. Gives their number."""
        chances = self.model.chances(window)
        arguments = window._asdict()
        if not all(chances):
            with pytest.raises(NotEnoughDataError):
                self.call("get_batch", batch_size, **arguments)
            assert not self.call("can_sample", **arguments)
            return 0
        missing = {anchor for group in chances for anchor in group}
        count = len(missing)
        rarest = min(min(group.values()) for group in chances)
        size = math.ceil(3 / rarest)  # an anchor is missed 10 times with a chance under 1e-13
        online = isinstance(self.model.selector, Online) * self.envs * self.max_length
        for draws in [batch_size] + [size + online] * 10:
            batch, info = self.call("get_batch", draws, **arguments)
            missing -= self.check_draws(info, draws, window, chances)
            self.check_batch(batch, info, window)
            if not missing:
                break
        assert not missing, "valid anchors were never drawn"
        assert self.call("can_sample", **arguments)
        return count

    def check_draws(self, info, size, window, chances, selector=None):
        outer = (window.groups, size) if window.groups else (size,)
        selector = selector or self.model.selector
        assert info.env_ids.shape == info.positions.shape == outer
        anchors = anchors_of(info)
        wanted = []
        weights = []
        for at, group in enumerate(np.split(np.arange(self.envs), len(chances))):
            own = anchors[at * size :][:size]
            new = []
            if isinstance(selector, Online):
                new = selector.take(self.model, group.tolist(), window, size)
            assert own[: len(new)] == new
            assert chances[at].keys() >= {*own[len(new) :]}, "an invalid anchor was drawn"
            drawn = np.array([chances[at][anchor] for anchor in own[len(new) :]])
            raw = (len(chances[at]) * drawn) ** -selector.beta
            wanted += [*[1] * len(new), *drawn]
            weights += [*[1] * len(new), *raw / raw.max(initial=0)]
        assert_matches("probabilities", info.probabilities.numpy(), np.reshape(wanted, outer))
        assert_matches("weights", info.importance_weights.numpy(), np.reshape(weights, outer))
        return set(anchors)

    def check_pass(self, random, window):
        """`batches` gives each valid anchor once, and `read` takes those and no others."""
        (valid,) = self.model.anchors(window)
        arguments = window._asdict()
        if (
            window.boundary != "pad"
            and window.burn_in + (window.batch_length or 1) > self.max_length
        ):
            return
        size = random.randint(1, 5)
        shuffle = random.random() < 0.5
        seen = []
        for batch, info in self.call("batches", size, shuffle=shuffle, **arguments):
            assert len(info.positions) == min(size, len(valid) - len(seen))
            self.check_batch(batch, info, window)
            seen += anchors_of(info)
        assert (sorted(seen) if shuffle else seen) == valid
        del arguments["groups"]
        for row_index in self.some_row_indices(random):
            if row_index not in valid:
                with pytest.raises(OutOfRangeError):
                    self.call("read", *row_index, **arguments)
                continue
            batch, info = self.call("read", *row_index, **arguments)
            assert anchors_of(info) == [row_index]
            self.check_batch(batch, info, window)
            some = self.call("read", *row_index, fields=["action", "terminated"], **arguments)[0]
            assert some.keys() - {"negative"} == {"action", "terminated"}
            assert some["action"].equal(batch["action"])

    def some_split(self, random):
        """Some episodes, as `reader` takes them and as the model has them."""
        chosen = [
            (env, episode)
            for env in range(self.envs)
            for episode in self.model.episodes(env)
            if random.random() < 0.6
        ]
        random.shuffle(chosen)
        row_indices = (
            [env for env, _ in chosen],
            [episode.rows[-1].position for _, episode in chosen],
        )
        return row_indices, {episode for _, episode in chosen}

    def anchors_within(self, episodes, window):
        def is_within(anchor):
            return all(
                row.episode in episodes for row in self.model.window_at(*anchor, window) if row
            )

        return [[*filter(is_within, group)] for group in self.model.anchors(window)]

    def check_reader(self, reader, episodes, window):
        """Its draws, its reads and its pass on three ranks keep to those episodes of the model."""
        valid = self.anchors_within(episodes, window)
        arguments = window._asdict()
        selector = self.model.selector
        selector = selector.base if isinstance(selector, Online) else selector
        chances = [selector.chances(self.model, group) for group in valid]
        assert reader.can_sample(**arguments) == all(chances)
        if all(chances):
            batch, info = reader.get_batch(5, **arguments)
            self.check_draws(info, 5, window, chances, selector)
            self.check_batch(batch, info, window)
        else:
            with pytest.raises(NotEnoughDataError):
                reader.get_batch(1, **arguments)
        if not any(self.model.anchors(window)):
            return

        del arguments["groups"]
        valid = [anchor for group in valid for anchor in group]
        for anchor in {*self.model.anchors(window)[0][:4]}:
            if anchor in valid:
                assert reader.read(*anchor, **arguments)[1].probabilities == 1 / len(valid)
            else:
                with pytest.raises(OutOfRangeError, match="reader's episodes"):
                    reader.read(*anchor, **arguments)
        counted = []
        for rank in range(3):
            for _, info in reader.batches(4, rank=rank, world_size=3, **arguments):
                counted += itertools.compress(anchors_of(info), info.importance_weights)
        assert sorted(counted) == valid

    def check_episodes(self, random):
        if self.layout is None:
            return
        listed = []
        whole = {}
        are_cut = []
        for env in range(self.envs):
            for episode in self.model.episodes(env):
                rows = [row for row in episode.rows if row.is_stored]
                steps = [row for row in rows if self.layout == "no_final" or not row.is_final]
                row_index = env, random.choice(episode.rows).position
                if episode.is_dropped:
                    with pytest.raises(OutOfRangeError, match="dropped"):
                        self.call("get_episode", *row_index)
                    continue
                batch, info = self.call("get_episode", *row_index, transformed=False)
                wanted = stacked([row.fields for row in rows]) | self.info_flags(
                    rows, 0, as_stored=True
                )
                for path, leaf in (flat(batch) | info_flags_of(info)).items():
                    assert_matches(path, leaf, wanted[path])
                if steps:
                    total = sum(row.fields["reward"] for row in steps)
                    flags = steps[-1].fields["terminated"], rows[0].index == 0, episode.is_closed
                    listed.append((env, rows[0].position, len(steps), total, *flags))
                    whole |= {listed[-1][:2]: 1} if all(flags[1:]) and not episode.is_cut else {}
                    is_interrupted = env in self.model.was_loaded and not (flags[0] or flags[2])
                    are_cut.append(episode.is_cut or is_interrupted)
        found = zip(*(column.tolist() for column in self.call("list_episodes")), strict=True)
        np.testing.assert_equal([*found], listed)
        assert self.buffer.list_episodes().is_cut.tolist() == are_cut
        if not whole:
            with pytest.raises(NotEnoughDataError):
                self.call("get_episodes", 3)
            return
        batch, info = self.call("get_episodes", 3)
        chances = [normalized(whole)[anchor] for anchor in anchors_of(info)]
        assert_matches("probabilities", info.probabilities.numpy(), chances)
        episodes = [self.model.history[env][at].episode for env, at in anchors_of(info)]
        if not any(episode.rows[0].is_final for episode in episodes):
            self.check_batch(batch, info, Window(max(len(each.rows) for each in episodes), "pad"))

    def check_batch(self, batch, info, window):
        anchors = anchors_of(info)
        outer = tuple(info.positions.shape)
        found = flat(batch) | info_flags_of(info)
        width = window.burn_in + (window.batch_length or 1)
        goals = found[DESIRED].reshape(len(anchors), width, -1)[:, window.burn_in, -1].tolist()
        distinct = {}
        which = [
            distinct.setdefault(key, len(distinct)) for key in zip(anchors, goals, strict=True)
        ]
        cache = {}
        samples = stacked([self.sample_at(*key, window, cache) for key in distinct])
        assert found.keys() == samples.keys()
        time = (width,) if window.batch_length else ()
        for path, values in samples.items():
            assert_matches(
                path, found[path], values[which].reshape(outer + time + values.shape[2:])
            )

    def sample_at(self, row_index, goal, window, cache):
        """What the sample at an anchor must be, given the goal that came with it."""
        anchor = self.model.history[row_index[0]][row_index[1]]
        goal = None if goal < 0 else goal  # as all stored goals are
        assert goal in self.model.goals(anchor), f"the goal at {row_index}"

        def read(row):
            key = row.episode, goal if row.episode is anchor.episode else None
            if key not in cache:
                cache[key] = self.model.transformed(*key)
            return cache[key][row.index]

        rows = self.model.window_at(*row_index, window)
        zeros = None in rows and {path: np.zeros_like(v) for path, v in read(anchor).items()}
        values = stacked([read(row) if row else zeros for row in rows])
        info_flags = self.info_flags(rows, window.burn_in)
        endings = self.model.early_endings(anchor.episode, goal)
        if end := next((row for row in rows if row in endings), None):
            for at, row in enumerate(rows):
                if row and row.episode is end.episode and row.index >= end.index:
                    info_flags["mask"][at] &= row is end
                    info_flags["is_last"][at] = row is end
        return values | info_flags


def anchors_of(info):
    return [*zip(info.env_ids.ravel().tolist(), info.positions.ravel().tolist(), strict=True)]


def info_flags_of(info):
    return {name: getattr(info, name).numpy() for name in ("mask", "is_first", "is_last")}
