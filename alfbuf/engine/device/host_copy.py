"""Keeping the store's arrays on the host in step with the index on the device.

Saving, loading, listing and dropping episodes work on those arrays, in the layout that is stored,
as they do for any buffer. Taking the store's lock *pulls* what the device has done since the last
time, and a change on the host is *pushed* as it is committed. The four hot calls need neither.
"""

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
from alfbuf.engine.device.phases import Phase
from alfbuf.engine.device.state import DeviceState
from alfbuf.engine.device.writing import uncounted_from
from alfbuf.errors import UnsupportedError
from alfbuf.store import index as stored
from alfbuf.store import tensors
from alfbuf.store.runtime import LOADS
from alfbuf.store.store import CALLS, KEY, Store
from alfbuf.system.memory import Array

# As plain numbers: NumPy runs an enum's Python code, and drops a KeyboardInterrupt raised in it.
_CLOSED = Phase.CLOSED.value
_IN_DOUBT = Phase.IN_DOUBT.value


class HostCopy:
    """Use it under the store's lock.

    Attributes:
        was_captured: whether a CUDA graph may be changing the index, unseen by the host.
        may_restart: whether some env's next row has to close its episode first.
        fewest_rows: no env stores fewer.
        changes: counts pushes, and writes to the device.
    """

    def __init__(self, store: Store, state: DeviceState) -> None:
        self.was_captured = False
        self.may_restart = False
        self.fewest_rows = 0
        self.changes = 0
        self._store = store
        self._state = state
        self._index = state.index
        self._faults: set[Fault] = set()
        # Whether the host may be ahead of the device, and in what the device may be ahead.
        self._may_have_changed = True
        self._lacks_cursors = False
        self._lacks_rows = False
        self._lacks_priorities = False
        # What both sides last agreed on.
        self._loads = -1
        self._cursors = store.cursors.copy()
        self._doubts = store.runtime.writers.may_get_final_row.copy()
        self._is_closed = np.ones(store.envs, bool)
        self._generator = np.zeros_like(store.state["generator"])
        self._pulled_to = store.cursors.copy()
        self.push()

    def note_draw(self) -> None:
        self._lacks_cursors = True

    def note_write(self) -> None:
        self._lacks_cursors = True
        self._lacks_rows = True
        self.changes += 1

    def note_update(self) -> None:
        self._lacks_cursors = True
        self._lacks_priorities = True

    def pull(self, wants_rows: bool, is_outermost: bool) -> None:
        """Waits for the device if it is ahead.

        Args:
            wants_rows: False fetches only the cursors and the generator.
            is_outermost: whether this thread has only now taken the lock. Under it, no graph
                should be replayed, and the host may be in the middle of a load.
        """
        self._may_have_changed = True
        if self._store.device.type == "meta":  # which has no values
            return
        if self.was_captured and is_outermost:
            self.note_write()
            self.note_update()
        if self._lacks_cursors:
            self._pull_cursors()
        if wants_rows and self._lacks_rows:
            self._pull_rows()
        if wants_rows and self._lacks_priorities:
            if self._state.priorities:
                priorities = self._index.by_slot(self._state.priorities.table[0])
                self._store.state["priorities"][...] = tensors.as_array(priorities)
                self._pull_largest_priority()
            self._lacks_priorities = False

    def raise_faults(self) -> None:
        """After a pull: raises, once, for the faults of the calls that were deferred."""
        if faults := sorted(self._faults):
            self._faults.clear()
            raise error_for(faults, "an earlier call that read nothing back was skipped, since ")

    def push_if_changed(self, is_captured: bool, is_held: bool) -> None:
        """Before a call on the device. `is_held` says that the caller goes on using the host's."""
        if not self._may_have_changed:
            return
        if not is_captured:
            self.push()
            self._may_have_changed = is_held
        elif self._differs():  # which only Ctrl-C in a push can leave so
            raise UnsupportedError("call check() before you capture the buffer in a CUDA graph")

    def push(self) -> None:
        store = self._store
        if self._differs():
            with torch.inference_mode(False):
                self._push_index()
        words = store.state["generator"]
        if (words != self._generator).any():
            first, second = words[KEY].tolist()
            self._state.generator.go_to(first ^ second, int(words[CALLS]) % 2**64)
            self._generator = words.copy()

    def _differs(self) -> bool:
        store = self._store
        is_same = np.array_equal(store.cursors, self._cursors)
        is_same &= np.array_equal(store.runtime.writers.may_get_final_row, self._doubts)
        return not is_same or store.runtime.signals[LOADS] != self._loads

    def _push_index(self) -> None:
        store = self._store
        if store.next.max() > LAST_POSITION:
            raise UnsupportedError(f"a buffer on {store.device} takes positions up to 2**60")
        restarts = store.cursors[stored.PHASE] & stored.RESTART != 0
        is_closed = store.cursors[stored.PHASE] == stored.CLOSED
        if self.was_captured:  # A graph's add may lack the operations for a restart.
            is_closed |= restarts
        # `continue_episodes` may reopen such an episode, and the device cannot undo a closing.
        is_reopened = self._is_closed & ~is_closed & (store.next == self._cursors[stored.NEXT])
        is_whole = store.runtime.signals[LOADS] != self._loads or is_reopened.any()
        self.changes += 1

        if not is_whole:
            self._close_episodes(is_closed & ~self._is_closed, restarts)
        cursors = self._device_cursors(is_closed, restarts & ~is_closed)
        self._index.cursor_table[:, : store.envs, 0] = self._upload(np.stack(cursors))
        if is_whole:
            self._push_rows()
        elif (store.oldest != self._cursors[stored.OLDEST]).any():
            self._bar_removed_rows()

        self.may_restart = bool((restarts & ~is_closed).any())
        self.fewest_rows = int(store.sizes().min())
        self._is_closed = is_closed
        self._doubts = store.runtime.writers.may_get_final_row.copy()
        self._cursors = store.cursors.copy()
        self._loads = store.runtime.signals[LOADS]

    def _device_cursors(self, is_closed: Array, restarts: Array) -> list[Array]:
        store = self._store
        oldest, end, episode, opened_at, phase = store.cursors
        env_ids = np.arange(store.envs, dtype=np.int64)
        phase_if_closed = np.where(store.runtime.writers.may_get_final_row, _IN_DOUBT, _CLOSED)
        is_dropped = np.zeros(store.envs, bool)
        if store.schema.endings:
            start = store.index.starts[env_ids, episode % store.max_length]
            is_dropped = ~is_closed & (start & ~stored.CUT == opened_at | stored.DROPPED)
        by_name = {
            "next": end,
            "episode": episode + is_closed,
            "phase": np.where(is_closed, phase_if_closed, phase & ~stored.RESTART),
            "open_from": np.where(is_closed, end, opened_at),
            "removed_to": oldest,
            "phase_on_restart": np.where(restarts, phase_if_closed, -1),
            "dropped_from": np.where(is_dropped, opened_at, -1),
            "furthest_positions": store.runtime.furthest_positions,
            "first_row": env_ids * store.max_length,
        }
        return [by_name[name] for name in Cursors._fields]

    def _close_episodes(self, closes: Array, restarts: Array) -> None:
        if self._index.has_episodes and closes.any():
            index = self._store.index
            starts = index.starts[index.newest_entries(np.arange(len(closes), dtype=np.int64))]
            # A start that was not pulled yet is still that of an earlier episode.
            is_marked = starts & ~stored.DROPPED == index.cursors[stored.OPENED_AT] | stored.CUT
            is_whole = ~(is_marked | restarts)
            call = Call((), is_deferred=False, is_captured=False)
            new_phase = self._upload(np.where(closes, _CLOSED, -1)[:, None])
            cursors = self._index.cursors_of(self._index.env_ids)
            self._state.writer.close_episodes(
                call, cursors, new_phase, self._upload(is_whole[:, None]).bool()
            )
            call.commit()

    def _bar_removed_rows(self) -> None:
        index = self._index
        if len(index.row_table):
            marked = index.by_slot(index.row_table[0])
            marked |= (marked & POSITION_BITS < index.cursors.removed_to) * BARRED

    def _push_rows(self) -> None:
        """Makes all the tables from the stored arrays, given the cursors."""
        store = self._store
        index = self._index
        priorities = self._state.priorities
        is_empty = not store.sizes().any()
        if is_empty:
            index.row_table[:1, : index.size] = BARRED
            index.cut_stops.zero_()
        elif len(index.row_table):
            self._push_entries()
        if priorities:
            if not is_empty:
                index.by_slot(priorities.table[0]).copy_(self._reals(store.state["priorities"]))
            priorities.largest[0] = self._reals(store.state["largest_priority"])
            priorities.weigh_all()
        self._pulled_to = store.cursors.copy()
        self._push_moments()

    def _push_entries(self) -> None:
        store = self._store
        index = self._index
        cursors = index.cursors
        length = index.max_length
        slots = torch.arange(length, device=store.device)
        positions = cursors.removed_to + (slots - cursors.removed_to) % length
        is_barred = positions >= cursors.next
        row_table = index.by_slot(index.row_table)
        if not index.has_episodes:
            row_table[0] = positions | is_barred * BARRED
            return

        tags = self._upload(store.index.tags)
        starts = self._upload(store.index.starts)
        newest, opened_at = self._upload(store.cursors[[stored.EPISODE, stored.OPENED_AT], :, None])
        is_newest = slots == newest % length
        begin = torch.where(is_newest, opened_at, starts & stored.START_MASK)
        last = torch.where(is_newest, cursors.next, begin.roll(-1, 1)) - 1
        is_closed = last < cursors.open_from
        ends_in_final_row = is_closed & (tags.gather(1, last % length) & 1 == 0)
        # An episode that awaits a restart may be closed here already, for a graph's sake.
        restarts = self._upload(store.cursors[stored.PHASE, :, None] & stored.RESTART) != 0
        is_cut = (starts & stored.CUT != 0) | (is_newest & restarts & ends_in_final_row)
        index.by_slot(index.cut_stops).copy_(torch.where(is_closed & is_cut, last + 1, 0))
        entries = EpisodeEntries(
            begin=begin,
            last=last,
            steps_stop=last + ~(ends_in_final_row & index.marks_final_rows),
            closing=torch.where(is_closed, last, NOWHERE),
        )
        for table, values in zip(index.by_slot(index.episode_table), entries, strict=True):
            table.copy_(values)

        episodes_since = (newest - (tags >> 1)) & stored.EPISODE_MASK
        episode_slots = (newest - episodes_since) % length
        is_final = positions == entries.steps_stop.gather(1, episode_slots)
        is_barred |= starts.gather(1, episode_slots) >= stored.DROPPED
        marked = positions | is_final * FINAL | is_barred * BARRED
        row_table.copy_(torch.stack(RowEntries(marked, cursors.first_row + episode_slots)))

    def _push_moments(self) -> None:
        """The host counts steps only when it is asked to, so some may be left to count."""
        store = self._store
        moments = self._state.moments
        endings = self._store.schema.endings
        if not (moments and endings):
            return
        slot, sums, counted = (store.state[name] for name in moments.statistics.state_names)
        moments.sums.copy_(self._reals(sums[slot]))
        uncounted = stored.Runs(np.maximum(counted[slot], store.oldest), store.next)
        for env_ids, positions in uncounted.in_chunks(moments.statistics.size):
            rows = self._upload(env_ids * store.max_length + positions % store.max_length)
            leaves = [
                store.flat_columns[leaf][rows].view(store.record.specs[leaf].dtype)
                for leaf in moments.statistics.leaves
            ]
            is_step = self._index.row_table[0][rows] < uncounted_from(endings)
            moments.sums.copy_(moments.with_more(leaves, is_step))
            self._lacks_rows = True

    def _pull_cursors(self) -> None:
        store = self._store
        index = self._index
        state = self._state
        opened_at = index.cursors.open_from
        if index.has_episodes:
            newest = index.cursors.episode - (opened_at == index.cursors.next).long()
            opened_at = index.episodes_at(index.rows_in(index.cursors, newest)).begin
        parts = [state.all_clear, state.generator.words, opened_at, *index.cursors]
        words = tensors.as_array(torch.cat([part.reshape(-1).long() for part in parts]))
        ends = np.cumsum([part.numel() for part in parts])
        all_clear, (_, calls), newest_begins, *rest = np.split(words, ends[:-1])
        self._take_cursors(dict(zip(Cursors._fields, rest, strict=True)), newest_begins)
        if calls != self._generator[CALLS]:
            store.state["generator"][CALLS] = calls
            self._generator[CALLS] = calls
        self.fewest_rows = int(store.sizes().min())
        self._lacks_cursors = False
        if not all_clear.all():
            self._faults |= {fault for fault in Fault if not all_clear[fault]}
            state.all_clear.fill_(True)

    def _take_cursors(self, found: dict[str, Array], opened_at: Array) -> None:
        """Only for envs that have changed, since the host knows more of the others' restarts."""
        store = self._store
        writers = self._store.runtime.writers
        got_rows = found["next"] != self._cursors[stored.NEXT]
        is_closed = found["open_from"] == found["next"]
        is_in_doubt = found["phase"] == _IN_DOUBT
        # A write that is skipped closes episodes, and adds no row.
        was_cut = is_closed & (~self._is_closed | (is_in_doubt != self._doubts))
        moved = got_rows | (was_cut & self._index.has_episodes)
        if not moved.any():
            return
        cursors = store.cursors.copy()
        cursors[stored.NEXT] = found["next"]
        cursors[stored.OLDEST] = np.maximum(found["removed_to"], found["next"] - store.max_length)
        if self._index.has_episodes:
            cursors[stored.EPISODE] = found["episode"] - is_closed
            cursors[stored.OPENED_AT, got_rows] = opened_at[got_rows]
            cursors[stored.PHASE] = np.where(is_closed, stored.CLOSED, found["phase"])
            self._is_closed[moved] = is_closed[moved]
            self._doubts[moved] = is_in_doubt[moved]
            writers.may_get_final_row[moved] = self._doubts[moved]
            writers.last[moved] = writers.own_id
            writers.left_open[moved] = ~is_closed[moved]
        store.lock.notify()
        store.cursors[:, moved] = cursors[:, moved]
        self._cursors[:, moved] = cursors[:, moved]

    def _pull_rows(self) -> None:
        """What is kept of the rows and the episodes that came since the last time."""
        store = self._store
        index = self._index
        priorities = self._state.priorities
        initial_rows = store.initial_rows()
        first = np.maximum(self._pulled_to[stored.NEXT], store.oldest)
        new_rows = stored.Runs(first, store.next).in_chunks(0)
        for env_ids, positions in new_rows if len(index.row_table) or initial_rows else ():
            places = env_ids, positions % store.max_length
            rows = self._upload(env_ids * store.max_length + places[1])
            for name, initial in initial_rows.items():
                store.state[name][places] = initial
            if priorities:
                store.state["priorities"][places] = tensors.as_array(priorities.table[0][rows])
            if index.has_episodes:
                store.index.tags[places] = self._tags_at(
                    rows, store.cursors[stored.EPISODE, env_ids]
                )
        if index.has_episodes:
            self._pull_starts()
        self._pull_largest_priority()
        if moments := self._state.moments:
            slot, sums, counted = (store.state[name] for name in moments.statistics.state_names)
            sums[slot] = tensors.as_array(moments.sums)
            counted[slot] = store.next
        for column in store.flat_columns:  # so that no state_dict holds what was not stored
            column[-1] = 0
        self._pulled_to = store.cursors.copy()
        self._lacks_rows = False

    def _tags_at(self, rows: torch.Tensor, newest: Array) -> Array:
        """`newest` is the number of the newest episode in each row's env."""
        endings = self._store.schema.endings
        assert endings
        entries = RowEntries(*self._index.row_table[:, rows])
        is_step = entries.marked_position & FINAL == 0
        terminated = self._store.flat_columns[endings.terminated][rows] & is_step
        episode_rows, flags = tensors.as_array(
            torch.stack([entries.episode_row, terminated.long()])
        )
        numbers = newest - (newest - episode_rows) % self._store.max_length
        tags: Array = (numbers & stored.EPISODE_MASK) << 1 | flags
        return tags

    def _pull_starts(self) -> None:
        """An episode whose start the host has already may be dropped, and so is left as it is."""
        store = self._store
        starts = self._store.index.starts
        got_rows = store.next > self._pulled_to[stored.NEXT]
        stop = store.cursors[stored.EPISODE] + 1
        was_closed = self._pulled_to[stored.PHASE] == stored.CLOSED
        # A write that is skipped cuts episodes, and adds no row.
        moved = got_rows | (~was_closed & (store.cursors[stored.PHASE] == stored.CLOSED))
        first = np.maximum(self._pulled_to[stored.EPISODE] + was_closed, stop - store.max_length)
        for env_ids, numbers in stored.Runs(np.where(moved, first, stop), stop).in_chunks(0):
            places = env_ids, numbers % store.max_length
            rows = self._upload(env_ids * store.max_length + places[1])
            entries = [self._index.episodes_at(rows).begin, self._index.cut_stops[rows]]
            begins, cut_stops = tensors.as_array(torch.stack(entries))
            is_known = (starts[places] & stored.START_MASK == begins) & (
                begins < self._pulled_to[stored.NEXT, env_ids]
            )
            uncut = np.where(is_known, starts[places] & ~stored.CUT, begins)
            starts[places] = np.where(begins < cut_stops, uncut | stored.CUT, uncut)

    def _pull_largest_priority(self) -> None:
        if priorities := self._state.priorities:
            self._store.state["largest_priority"][...] = tensors.as_array(priorities.largest)[0, 0]

    def _upload(self, values: Array) -> torch.Tensor:
        return tensors.upload(values, torch.int64, self._store.device)

    def _reals(self, values: Array) -> torch.Tensor:
        real = self._state.constants.real
        largest = torch.finfo(real).max
        return tensors.upload(np.clip(values, -largest, largest), real, self._store.device)
