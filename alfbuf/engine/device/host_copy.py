"""Keeping the store's arrays on the host in step with the index on the device.

Saving, loading, listing and dropping episodes work on the store's arrays, as they do for any
buffer. Taking the store's lock *pulls* what the device has done since the last time, and a change
on the host is *pushed* as it is committed. Adds, samples and updates need neither.

The two sides are laid out differently, so each transfer translates. store/index.py describes the
host's side, which is imported as `stored`, and index.py describes the device's.
"""

from typing import NamedTuple

import numpy as np
import torch

from alfbuf.engine.device.calls import Call, Fault, error_for
from alfbuf.engine.device.index import (
    BARRED,
    FINAL,
    LAST_POSITION,
    NOWHERE,
    POSITION_BITS,
    Cursors,
    EpisodeEntries,
    RowEntries,
)
from alfbuf.engine.device.moments import Moments
from alfbuf.engine.device.phases import Phase
from alfbuf.engine.device.state import DeviceState
from alfbuf.engine.device.writing import counts_in_statistics
from alfbuf.errors import UnsupportedError
from alfbuf.store import index as stored
from alfbuf.store import tensors
from alfbuf.store.generator import CALLS, KEY
from alfbuf.store.runtime import LOADS
from alfbuf.store.store import Store
from alfbuf.system.memory import Array

# These are plain ints, as NumPy runs an enum's Python code and drops a KeyboardInterrupt from it.
_CLOSED = Phase.CLOSED.value
_MAYBE_FINAL = Phase.MAYBE_FINAL.value


class _StoredMoments(NamedTuple):
    """Views of the current running statistics in the store.

    Attributes:
        sums: They have the form of `Moments.sums`.
        counted_to: For each env, the position up to which its steps are in those sums.
    """

    sums: Array
    counted_to: Array


class HostCopy:
    """Pulls and pushes the index. Hold the store's lock to use it.

    Attributes:
        was_captured: Whether a CUDA graph exists, which may change the index unseen by the host.
        may_restart: Whether some env may have a `phase_on_restart` on the device.
        fewest_rows: A lower bound on the number of rows in each env. It may exceed `max_length`
            if every ring is full.
        changes: A count that rises whenever the index on the device changes.
    """

    def __init__(self, store: Store, state: DeviceState) -> None:
        self.was_captured = False
        self.may_restart = False
        self.fewest_rows = 0
        self.changes = 0
        self._store = store
        self._state = state
        self._index = state.index
        self._unraised_faults: set[Fault] = set()

        # These say which side may be ahead of the other, and in what.
        self._host_may_be_ahead = True
        self._lacks_cursors = False
        self._lacks_rows = False
        self._lacks_priorities = False

        # These are the values on which both sides last agreed.
        self._agreed_loads = -1
        self._agreed_cursors = store.cursors.copy()
        self._agreed_may_get_final_row = store.runtime.writers.may_get_final_row.copy()
        self._agreed_is_closed = np.ones(store.envs, bool)
        self._agreed_generator = np.zeros_like(store.state["generator"])
        # The host has the entries of all rows and episodes up to these cursors.
        self._rows_pulled_to = store.cursors.copy()
        self.push()

    def note_draw(self) -> None:
        """Notes that the device has drawn, which moves the generator and may leave a fault."""
        self._lacks_cursors = True

    def note_rows_for_all_envs(self, count: int) -> None:
        """Notes that a write has surely given every env `count` rows, and so ended any restart."""
        self.fewest_rows += count
        self.may_restart = False

    def note_write(self) -> None:
        """Notes that the device has added rows."""
        self._lacks_cursors = True
        self._lacks_rows = True
        self.changes += 1

    def note_update(self) -> None:
        """Notes that the device has changed priorities."""
        self._lacks_cursors = True
        self._lacks_priorities = True

    def raise_faults(self) -> None:
        """Raises, once, for the faults of deferred calls that earlier pulls have found."""
        if faults := sorted(self._unraised_faults):
            self._unraised_faults.clear()
            raise error_for(faults, "an earlier call that read nothing back was skipped, since ")

    # From the device to the host

    def pull(self, wants_rows: bool, is_outermost: bool) -> None:
        """Brings the host's arrays up to date. It waits for the device only if that is ahead.

        Args:
            wants_rows: With False, it fetches only the cursors, the generator and the faults.
            is_outermost: Whether this thread has only now taken the lock. Only then does it allow
                for replays of a graph. None should happen under the lock, and by then the host
                may be in the middle of a load.
        """
        self._host_may_be_ahead = True
        if self._store.device.type == "meta":  # Its tensors have no values.
            return
        if self.was_captured and is_outermost:
            self.note_write()
            self.note_update()
        if self._lacks_cursors:
            self._pull_cursors()
        if wants_rows and self._lacks_rows:
            self._pull_new_rows()
        if wants_rows and self._lacks_priorities:
            self._pull_all_priorities()

    def _pull_cursors(self) -> None:
        """Fetches the cursors, the generator and the faults, in one transfer."""
        store = self._store
        index = self._index
        state = self._state
        parts = [state.is_fault_free, state.generator.words, self._newest_begins(), *index.cursors]
        joined = tensors.as_array(torch.cat([part.reshape(-1).long() for part in parts]))
        boundaries = np.cumsum([part.numel() for part in parts])[:-1]
        is_fault_free, generator, newest_begins, *cursors = np.split(joined, boundaries)

        self._adopt_cursors(dict(zip(Cursors._fields, cursors, strict=True)), newest_begins)
        _, calls = generator
        if calls != self._agreed_generator[CALLS]:
            store.state["generator"][CALLS] = calls
            self._agreed_generator[CALLS] = calls
        self.fewest_rows = int(store.sizes().min())
        self._lacks_cursors = False
        if not is_fault_free.all():
            self._unraised_faults |= {fault for fault in Fault if not is_fault_free[fault]}
            state.is_fault_free.fill_(True)

    def _newest_begins(self) -> torch.Tensor:
        """Returns the position at which the episode of each env's newest row began."""
        index = self._index
        cursors = index.cursors
        if not index.has_episodes:
            return cursors.open_from
        is_closed = cursors.open_from == cursors.next
        newest_episodes = cursors.episode - is_closed.long()
        return index.episodes_at(index.rows_in(cursors, newest_episodes)).begin

    def _adopt_cursors(self, pulled: dict[str, Array], newest_begins: Array) -> None:
        """Translates the device's `Cursors`, given by name, to the store's.

        Envs that the device has not changed are left alone, since the host knows more about their
        pending restarts.
        """
        store = self._store
        writers = store.runtime.writers
        got_rows = pulled["next"] != self._agreed_cursors[stored.NEXT]
        is_closed = pulled["open_from"] == pulled["next"]
        may_get_final_row = pulled["phase"] == _MAYBE_FINAL
        has_changed = got_rows
        if self._index.has_episodes:  # A refused write closes episodes, and adds no row.
            has_new_phase = may_get_final_row != self._agreed_may_get_final_row
            has_changed = got_rows | (is_closed & (~self._agreed_is_closed | has_new_phase))
        if not has_changed.any():
            return

        cursors = store.cursors.copy()
        cursors[stored.NEXT] = pulled["next"]
        cursors[stored.OLDEST] = np.maximum(pulled["removed_to"], pulled["next"] - store.max_length)
        if self._index.has_episodes:
            # The device counts the episode of the next row, and the host that of the newest row.
            cursors[stored.EPISODE] = pulled["episode"] - is_closed
            cursors[stored.OPENED_AT, got_rows] = newest_begins[got_rows]
            cursors[stored.PHASE] = np.where(is_closed, stored.CLOSED, pulled["phase"])
            self._agreed_is_closed[has_changed] = is_closed[has_changed]
            self._agreed_may_get_final_row[has_changed] = may_get_final_row[has_changed]
            writers.may_get_final_row[has_changed] = may_get_final_row[has_changed]
            writers.last[has_changed] = writers.own_id
            writers.left_open[has_changed] = ~is_closed[has_changed]
        store.lock.notify()
        store.cursors[:, has_changed] = cursors[:, has_changed]
        self._agreed_cursors[:, has_changed] = cursors[:, has_changed]

    def _pull_new_rows(self) -> None:
        """Fetches what the index holds about the rows and episodes that are new to the host."""
        store = self._store
        self._pull_row_entries()
        if self._index.has_episodes:
            self._pull_episode_starts()
        self._pull_largest_priority()
        if moments := self._state.moments:
            stored_moments = self._stored_moments(moments)
            stored_moments.sums[...] = tensors.as_array(moments.sums)
            stored_moments.counted_to[...] = store.next
        for column in store.flat_columns:
            column[-1] = 0  # This clears the trash row, so that no state_dict holds refused values.
        self._rows_pulled_to = store.cursors.copy()
        self._lacks_rows = False

    def _pull_row_entries(self) -> None:
        """Sets the tags, the priorities and any other state of the rows that are new."""
        store = self._store
        priorities = self._state.priorities
        initial_rows = store.initial_rows()
        if not (self._index.has_row_table or initial_rows):
            return
        first_new = np.maximum(self._rows_pulled_to[stored.NEXT], store.oldest)
        for env_ids, positions in stored.Runs(first_new, store.next).in_chunks(0):
            slots = positions % store.max_length
            rows = self._upload_integers(env_ids * store.max_length + slots)
            for name, initial in initial_rows.items():
                store.state[name][env_ids, slots] = initial
            if priorities:
                pulled = tensors.as_array(priorities.priorities[rows])
                store.state["priorities"][env_ids, slots] = pulled
            if self._index.has_episodes:
                newest_episodes = store.cursors[stored.EPISODE, env_ids]
                store.index.tags[env_ids, slots] = self._tags_at(rows, newest_episodes)

    def _tags_at(self, rows: torch.Tensor, newest_episodes: Array) -> Array:
        """Returns the host's tags for `rows`, given the number of their envs' newest episodes."""
        endings = self._store.schema.endings
        assert endings
        entries = RowEntries(*self._index.row_table[:, rows])
        is_step = (entries.marked_position & FINAL) == 0
        terminated = self._store.flat_columns[endings.terminated][rows] & is_step
        stacked = torch.stack([entries.episode_row, terminated.long()])
        episode_rows, terminated_bits = tensors.as_array(stacked)
        episodes_since = (newest_episodes - episode_rows) % self._store.max_length
        episode_numbers = newest_episodes - episodes_since
        tags: Array = ((episode_numbers & stored.EPISODE_MASK) << 1) | terminated_bits
        return tags

    def _pull_episode_starts(self) -> None:
        """Sets the host's starts of the episodes that are new, or were open at the last pull."""
        store = self._store
        starts = store.index.starts
        pulled_to = self._rows_pulled_to
        got_rows = store.next > pulled_to[stored.NEXT]
        was_closed = pulled_to[stored.PHASE] == stored.CLOSED
        is_closed = store.cursors[stored.PHASE] == stored.CLOSED
        has_changed = got_rows | (~was_closed & is_closed)  # A refused write cuts, and adds no row.
        stop = store.cursors[stored.EPISODE] + 1
        first = np.maximum(pulled_to[stored.EPISODE] + was_closed, stop - store.max_length)
        changed_episodes = stored.Runs(np.where(has_changed, first, stop), stop)

        for env_ids, episode_numbers in changed_episodes.in_chunks(0):
            slots = episode_numbers % store.max_length
            rows = self._upload_integers(env_ids * store.max_length + slots)
            entries = [self._index.episodes_at(rows).begin, self._index.cut_stops[rows]]
            begins, cut_stops = tensors.as_array(torch.stack(entries))
            # A start that the host has already may carry the bit DROPPED, which must stay.
            old_starts = starts[env_ids, slots]
            has_same_begin = (old_starts & stored.START_MASK) == begins
            is_known = has_same_begin & (begins < pulled_to[stored.NEXT, env_ids])
            uncut = np.where(is_known, old_starts & ~stored.CUT, begins)
            starts[env_ids, slots] = np.where(begins < cut_stops, uncut | stored.CUT, uncut)

    def _pull_all_priorities(self) -> None:
        if priorities := self._state.priorities:
            by_slot = self._index.by_slot(priorities.priorities)
            self._store.state["priorities"][...] = tensors.as_array(by_slot)
            self._pull_largest_priority()
        self._lacks_priorities = False

    def _pull_largest_priority(self) -> None:
        if priorities := self._state.priorities:
            self._store.state["largest_priority"][...] = tensors.as_array(priorities.largest)[0, 0]

    # From the host to the device

    def push_if_changed(self, is_captured: bool, is_held: bool) -> None:
        """Pushes before a call on the device, if somebody has used the host's arrays meanwhile.

        Args:
            is_captured: Whether a CUDA graph is recording the call. No push can be recorded.
            is_held: Whether the caller holds the lock, and so may go on changing the host's arrays.
        """
        if not self._host_may_be_ahead:
            return
        if not is_captured:
            self.push()
            self._host_may_be_ahead = is_held
        elif self._host_index_changed():  # Only Ctrl-C during a push can leave a change unsent.
            raise UnsupportedError("call check() before you capture the buffer in a CUDA graph")

    def push(self) -> None:
        """Sends the device whatever has changed in the host's index or generator."""
        if self._host_index_changed():
            with torch.inference_mode(False):
                self._push_index()
        generator = self._store.state["generator"]
        if (generator != self._agreed_generator).any():
            first_word, second_word = generator[KEY].tolist()
            calls = int(generator[CALLS]) % 2**64
            self._state.generator.set_state(first_word ^ second_word, calls)
            self._agreed_generator = generator.copy()

    def _host_index_changed(self) -> bool:
        store = self._store
        may_get_final_row = store.runtime.writers.may_get_final_row
        return (
            not np.array_equal(store.cursors, self._agreed_cursors)
            or not np.array_equal(may_get_final_row, self._agreed_may_get_final_row)
            or store.runtime.signals[LOADS] != self._agreed_loads
        )

    def _push_index(self) -> None:
        """Sends the cursors, and rebuilds the other tables if the change is too large to patch."""
        store = self._store
        if store.next.max() > LAST_POSITION:
            raise UnsupportedError(f"a buffer on {store.device} takes positions up to 2**60")
        restarts = (store.cursors[stored.PHASE] & stored.RESTART) != 0
        is_closed = store.cursors[stored.PHASE] == stored.CLOSED
        if self.was_captured:  # A graph's add may lack the operations for a restart, so close now.
            is_closed |= restarts
        pending_restarts = restarts & ~is_closed
        # `continue_episodes` may reopen such an episode, and the device cannot undo a closing.
        has_same_rows = store.next == self._agreed_cursors[stored.NEXT]
        is_reopened = self._agreed_is_closed & ~is_closed & has_same_rows
        was_loaded = store.runtime.signals[LOADS] != self._agreed_loads
        self.changes += 1

        if was_loaded or is_reopened.any():
            self._push_cursors(is_closed, pending_restarts)
            self._rebuild_tables()
        else:
            self._close_episodes(is_closed & ~self._agreed_is_closed, restarts)
            self._push_cursors(is_closed, pending_restarts)
            if (store.oldest != self._agreed_cursors[stored.OLDEST]).any():
                self._bar_removed_rows()

        self.may_restart = bool(pending_restarts.any())
        self.fewest_rows = int(store.sizes().min())
        self._agreed_is_closed = is_closed
        self._agreed_may_get_final_row = store.runtime.writers.may_get_final_row.copy()
        self._agreed_cursors = store.cursors.copy()
        self._agreed_loads = store.runtime.signals[LOADS]

    def _push_cursors(self, is_closed: Array, pending_restarts: Array) -> None:
        """Translates the store's cursors to the device's `Cursors`, and sends them."""
        store = self._store
        episode = store.cursors[stored.EPISODE]
        opened_at = store.cursors[stored.OPENED_AT]
        phase_if_open = store.cursors[stored.PHASE] & ~stored.RESTART
        phase_if_closed = np.where(store.runtime.writers.may_get_final_row, _MAYBE_FINAL, _CLOSED)
        env_ids = np.arange(store.envs, dtype=np.int64)
        is_dropped = np.zeros(store.envs, bool)
        if store.schema.endings:
            start = store.index.starts[env_ids, episode % store.max_length]
            is_dropped = ~is_closed & ((start & ~stored.CUT) == (opened_at | stored.DROPPED))
        by_name = {
            "next": store.cursors[stored.NEXT],
            "episode": episode + is_closed,
            "phase": np.where(is_closed, phase_if_closed, phase_if_open),
            "open_from": np.where(is_closed, store.cursors[stored.NEXT], opened_at),
            "removed_to": store.cursors[stored.OLDEST],
            "phase_on_restart": np.where(pending_restarts, phase_if_closed, -1),
            "dropped_from": np.where(is_dropped, opened_at, -1),
            "furthest_positions": store.runtime.furthest_positions,
            "first_row": env_ids * store.max_length,
        }
        table = np.stack([by_name[name] for name in Cursors._fields])
        self._index.cursor_table[:, : store.envs, 0] = self._upload_integers(table)

    def _close_episodes(self, closes: Array, restarts: Array) -> None:
        """Closes on the device the episodes that the host has closed, in the envs of `closes`."""
        if not (self._index.has_episodes and closes.any()):
            return
        index = self._store.index
        starts = index.starts[index.newest_entries(np.arange(len(closes), dtype=np.int64))]
        # A start that was not pulled yet is still that of an earlier episode, so its position is
        # compared too.
        is_cut = (starts & ~stored.DROPPED) == (index.cursors[stored.OPENED_AT] | stored.CUT)
        is_whole = self._upload_integers(~(is_cut | restarts)[:, None]).bool()
        new_phase = self._upload_integers(np.where(closes, _CLOSED, -1)[:, None])
        cursors = self._index.cursors_of(self._index.env_ids)
        call = Call((), is_deferred=False, is_captured=False)
        self._state.writer.close_episodes(call, cursors, new_phase, is_whole)
        call.commit()

    def _bar_removed_rows(self) -> None:
        index = self._index
        if index.has_row_table:
            marked_positions = index.by_slot(index.marked_positions)
            is_removed = (marked_positions & POSITION_BITS) < index.cursors.removed_to
            marked_positions |= is_removed * BARRED

    def _rebuild_tables(self) -> None:
        """Makes every table anew from the store's arrays. The cursors must be on the device."""
        store = self._store
        index = self._index
        priorities = self._state.priorities
        is_empty = not store.sizes().any()
        if is_empty:
            index.row_table[:1, : index.size] = BARRED
            index.cut_stops.zero_()
        elif index.has_row_table:
            self._rebuild_entries()
        if priorities:
            if not is_empty:
                uploaded = self._upload_floats(store.state["priorities"])
                index.by_slot(priorities.priorities).copy_(uploaded)
            priorities.largest[0] = self._upload_floats(store.state["largest_priority"])
            priorities.weigh_all()
        self._rows_pulled_to = store.cursors.copy()
        self._push_moments()

    def _rebuild_entries(self) -> None:
        """Fills the row table and, if there are episodes, the episode table."""
        store = self._store
        index = self._index
        cursors = index.cursors
        length = index.max_length
        slots = torch.arange(length, device=store.device)
        positions = cursors.removed_to + (slots - cursors.removed_to) % length
        is_barred = positions >= cursors.next
        if not index.has_episodes:
            index.by_slot(index.marked_positions).copy_(positions | (is_barred * BARRED))
            return

        tags = self._upload_integers(store.index.tags)
        starts = self._upload_integers(store.index.starts)
        newest_episode = self._upload_integers(store.cursors[stored.EPISODE, :, None])
        episodes = self._rebuild_episodes(tags, starts, is_newest=slots == newest_episode % length)

        episodes_since = (newest_episode - (tags >> 1)) & stored.EPISODE_MASK
        episode_slots = (newest_episode - episodes_since) % length
        is_final = positions == episodes.steps_stop.gather(1, episode_slots)
        is_barred |= starts.gather(1, episode_slots) >= stored.DROPPED
        entries = RowEntries(
            marked_position=positions | (is_final * FINAL) | (is_barred * BARRED),
            episode_row=cursors.first_row + episode_slots,
        )
        index.by_slot(index.row_table).copy_(torch.stack(entries))

    def _rebuild_episodes(
        self, tags: torch.Tensor, starts: torch.Tensor, is_newest: torch.Tensor
    ) -> EpisodeEntries:
        """Fills the episode table and the cut stops, and returns the entries of the former.

        `tags` and `starts` are the store's. `is_newest` marks the entry of each env's newest
        episode. These and the results are all ``[envs, max_length]``.
        """
        store = self._store
        index = self._index
        cursors = index.cursors
        opened_at = self._upload_integers(store.cursors[stored.OPENED_AT, :, None])
        begin = torch.where(is_newest, opened_at, starts & stored.START_MASK)
        last = torch.where(is_newest, cursors.next, begin.roll(-1, 1)) - 1
        is_closed = last < cursors.open_from
        last_row_terminated = (tags.gather(1, last % index.max_length) & 1) == 1
        ends_in_final_row = is_closed & ~last_row_terminated

        # For a graph's sake, an episode whose restart is pending on the host may be closed here.
        restarts = self._upload_integers(store.cursors[stored.PHASE, :, None] & stored.RESTART) != 0
        is_cut = ((starts & stored.CUT) != 0) | (is_newest & restarts & ends_in_final_row)
        index.by_slot(index.cut_stops).copy_(torch.where(is_closed & is_cut, last + 1, 0))

        episodes = EpisodeEntries(
            begin=begin,
            last=last,
            steps_stop=torch.where(ends_in_final_row & index.marks_final_rows, last, last + 1),
            closing=torch.where(is_closed, last, NOWHERE),
        )
        for table, values in zip(index.by_slot(index.episode_table), episodes, strict=True):
            table.copy_(values)
        return episodes

    def _push_moments(self) -> None:
        """Sends the running statistics, and counts the steps that the host had not counted yet."""
        store = self._store
        moments = self._state.moments
        endings = store.schema.endings
        if not (moments and endings):
            return
        stored_moments = self._stored_moments(moments)
        moments.sums.copy_(self._upload_floats(stored_moments.sums))
        uncounted = stored.Runs(np.maximum(stored_moments.counted_to, store.oldest), store.next)
        for env_ids, positions in uncounted.in_chunks(moments.statistics.size):
            rows = self._upload_integers(env_ids * store.max_length + positions % store.max_length)
            leaves = [
                store.flat_columns[leaf][rows].view(store.record.specs[leaf].dtype)
                for leaf in moments.statistics.leaves
            ]
            is_counted = counts_in_statistics(self._index.marked_positions[rows], endings)
            moments.sums.copy_(moments.sums_with(leaves, is_counted))
            self._lacks_rows = True  # The next pull of the rows brings the new sums to the host.

    # For both directions

    def _stored_moments(self, moments: Moments) -> _StoredMoments:
        """Returns the current one of the two versions of the statistics that the store keeps."""
        arrays = [self._store.state[name] for name in moments.statistics.state_names]
        current, sums, counted_to = arrays
        return _StoredMoments(sums[int(current)], counted_to[int(current)])

    def _upload_integers(self, values: Array) -> torch.Tensor:
        return tensors.upload(values, torch.int64, self._store.device)

    def _upload_floats(self, values: Array) -> torch.Tensor:
        """Uploads `values` in the device's widest float, clamped to what that can hold."""
        real = self._state.constants.real
        largest = torch.finfo(real).max
        return tensors.upload(np.clip(values, -largest, largest), real, self._store.device)
