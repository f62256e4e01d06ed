"""Kills, stops and interrupts processes that share buffers, and audits those after each strike.

`python -m tests.crash` is the long form.
"""

import argparse
import contextlib
import os
import random
import signal
import time

import numpy as np
import torch

from alfbuf import CompressedSpec, Queue, ReplayBuffer, RingBuffer, TensorSpec, TextSpec
from alfbuf.replay import Prioritized
from alfbuf.system import choice, lock
from tests import ctrl_c
from tests.buffers.processes.children import PATIENCE, Child, shared_integers, until
from tests.buffers.processes.traffic import move_numbered_items, wake_latencies

ROLES = ("writer", "sampler", "updater", "producer", "consumer", "waiter")
QUEUE_ROLES = ("producer", "consumer")
EACH = 2  # processes in a role; each writer has two envs
ENVS = 2 * EACH
LENGTH = 24
WIDTH = 2048
BATCH = 4
ALPHA = 0.7
PERIOD = 7  # rows of an episode, with its final row
# The kinds of wide field, each with about the bytes that a row takes if they are not fixed.
ROW_BYTES = {"fixed": 0, "lz4": 90, "text": 8 * WIDTH + 32}
MOST_ITEMS = 2**23  # of one producer

INTEGER = TensorSpec((), torch.int64)
FLAG = TensorSpec((), torch.bool)


def wide_spec(kind):
    fixed = TensorSpec((WIDTH,), torch.int64)
    return {"fixed": fixed, "lz4": CompressedSpec(fixed, "lz4"), "text": TextSpec()}[kind]


def wide_values(kind, stamps):
    """Copies of each stamp. Texts differ in length, and are long enough to leave the lock."""
    if kind != "text":
        return stamps[..., None].repeat(WIDTH, -1)
    if stamps.ndim:
        return [wide_values(kind, each) for each in stamps]
    return f"{stamps % 10**8:08}" * (WIDTH + int(stamps) % 5)


def are_equal(found, wanted):
    return found == wanted if isinstance(wanted, list | str) else np.array_equal(found, wanted)


def steps_at(env_ids, positions, kind="fixed"):
    """Every field says where its row belongs, so a torn or misplaced row shows."""
    stamps = positions * ENVS + env_ids
    return {
        "observation": wide_values(kind, stamps),
        "reward": stamps,
        "terminated": stamps // ENVS % PERIOD == PERIOD - 2,
        "truncated": np.zeros(stamps.shape, bool),
    }


def check_steps(batch, env_ids, positions, kind="fixed"):
    for name, wanted in steps_at(env_ids, positions, kind).items():
        assert are_equal(batch[name], wanted), f"a torn record, in {name!r}"


class Arena:
    """The buffers, what each role does with them, and a ledger of what was acknowledged."""

    def __init__(self, kind):
        self.kind = kind
        wide = wide_spec(kind)
        row_bytes = ROW_BYTES[kind]
        # There are bytes for about half of the rows.
        room = {"max_bytes": ENVS * LENGTH * row_bytes // 2} if row_bytes else {}
        self.fewest_rows = LENGTH // 4 - BATCH if room else LENGTH - BATCH
        spec = {"observation": wide, "reward": INTEGER}
        self.replay = ReplayBuffer(
            spec | {"terminated": FLAG, "truncated": FLAG},
            *(ENVS, LENGTH),
            episodes="next_step",
            selector=Prioritized(alpha=ALPHA, eps=0),
            allow_multiprocess=True,
            **room,
        )
        self.replay.extend(steps_at(np.arange(ENVS)[:, None], np.arange(LENGTH), kind))
        self.queue = Queue(
            {"number": INTEGER, "copies": wide}, 16, max_bytes=12 * row_bytes or None
        )
        self.mailbox = RingBuffer(INTEGER, EACH, 1, allow_multiprocess=True)
        self.written, self.numbered, self.taking = shared_integers(3, EACH)
        self.last_taken = shared_integers(EACH, EACH)
        self.sent, self.received = shared_integers(2, MOST_ITEMS * EACH, dtype=np.uint8)
        self.may_be_lost = 0

    def buffer_of(self, role):
        others = {"producer": self.queue, "consumer": self.queue, "waiter": self.mailbox}
        return others.get(role, self.replay)

    def writer(self, index, rng):
        env_ids = np.array([index, index + EACH])
        end = int(self.replay.get_current_position()[index])
        count = rng.randint(1, BATCH)
        if count == 1:
            priorities = [rng.uniform(0.1, 9)] * 2
            self.replay.add_batch(steps_at(env_ids, end, self.kind), env_ids, priorities=priorities)
        else:
            steps = steps_at(env_ids[:, None], end + np.arange(count), self.kind)
            self.replay.extend(steps, env_ids)
        self.written[index] = end + count

    def sampler(self, index, rng):
        batch, info = self.replay.get_batch(BATCH)
        check_steps(batch, info.env_ids.numpy(), info.positions.numpy(), self.kind)

    def updater(self, index, rng):
        # Only a few, or the next update would mend what a strike had left stale.
        ages = rng.choices(range(1, LENGTH), k=ENVS)
        positions = self.replay.get_current_position().numpy() - ages
        priorities = [rng.uniform(0.1, 9) for _ in ages]
        self.replay.update_priority(np.arange(ENVS), positions, priorities)

    def producer(self, index, rng):
        first = int(self.numbered[index])
        count = rng.randint(1, BATCH)
        self.numbered[index] += count
        numbers = (first + 1 + np.arange(count)) * EACH + index
        items = {"number": numbers, "copies": wide_values(self.kind, numbers)}
        if count == 1:
            self.queue.put({name: leaf[0] for name, leaf in items.items()})
        else:
            self.queue.put_batch(items)
        self.sent[numbers] = 1

    def consumer(self, index, rng):
        count = self.taking[index] = rng.randint(1, BATCH)
        self.receive(index, self.queue.get() if count == 1 else self.queue.get_batch(count))
        self.taking[index] = 0

    def waiter(self, index, rng):
        self.mailbox.dequeue([index], blocking=True)

    def receive(self, consumer, items):
        numbers = items["number"].numpy()
        assert are_equal(items["copies"], wide_values(self.kind, numbers)), "a torn item"
        for number in numbers.reshape(-1).tolist():
            assert number > self.last_taken[consumer, number % EACH], "an item out of order"
            self.last_taken[consumer, number % EACH] = number
            self.received[number] += 1

    def audit(self, patience):
        for buffer in (self.queue, self.mailbox, self.replay):
            assert buffer.internals.store.lock.acquire(timeout=patience), "a lock hangs"
            buffer.internals.store.lock.release()
        with self.replay.frozen():
            self._audit_replay()

    def _audit_replay(self):
        start = self.replay.get_earliest_position().numpy()
        end = self.replay.get_current_position().numpy()
        assert (end[:EACH] >= self.written).all(), "an acknowledged write is missing"
        assert (end[:EACH] == end[EACH:]).all(), "a write reached only some of its envs"
        assert (end - start >= self.fewest_rows).all(), "a write cost more than it was overwriting"
        env_ids = np.arange(ENVS).repeat(end - start)
        positions = np.concatenate([*map(np.arange, start, end)])
        check_steps(self.replay.get_field(None, env_ids, positions), env_ids, positions, self.kind)
        begins = self.replay.get_episode_begin_position(positions, env_ids).numpy()
        assert (begins == positions - positions % PERIOD).all(), "the episode index is wrong"

        weights = self.replay.state_dict()["state|priorities"].numpy() ** ALPHA
        is_step = positions % PERIOD != PERIOD - 1
        total = weights[env_ids, positions % LENGTH][is_step].sum()
        _, info = self.replay.get_batch(16)
        wanted = weights[info.env_ids.numpy(), info.positions.numpy() % LENGTH] / total
        assert np.allclose(info.probabilities, wanted, 1e-5, 0), "probabilities are stale"

    def settle(self):
        """Once every worker is dead: accounts for each item."""
        while not self.queue.empty():
            self.receive(0, self.queue.get())
        assert self.received.max() <= 1, "an item came twice"
        lost = np.count_nonzero(self.sent > self.received)
        assert lost <= self.may_be_lost, "acknowledged items are missing"


class Worker:
    """Plays a role for ever. After Ctrl-C it lives on, idle, so that a leaked lock would show."""

    def __init__(self, arena, role, index, patience):
        self.arena = arena
        self.role = role
        self.index = index
        self._patience = patience
        self._rounds, self._is_idle = shared_integers(2, 1)
        self._mutex = arena.buffer_of(role).frozen().memory
        self.child = None

    def start(self, seed):
        self.child = Child(self._play, random.Random(seed))

    def _play(self, rng):
        act = getattr(self.arena, self.role)
        if self.role == "writer":  # it carries on where the killed one stopped
            self.arena.replay.continue_episodes([self.index, self.index + EACH])
        while True:
            try:
                while True:
                    act(self.index, rng)
                    self._rounds[0] += 1
                    os.sched_yield()
            except KeyboardInterrupt:
                self._is_idle[0] = 1
            until(lambda: not self._is_idle[0])

    def await_progress(self):
        before = self._rounds[0]

        def has_moved():
            if self.role == "waiter" and not self.arena.mailbox.has_data([self.index]):
                self.arena.mailbox.enqueue([0], [self.index])
            return self._rounds[0] > before

        self._await(has_moved)

    def holds_lock(self):
        return lock.holder_of(self._mutex) == self.child.pid

    def is_copying(self):
        return (
            self.child.pid
            in self.arena.buffer_of(self.role).internals.store.runtime.copying_threads()
        )

    def stop_in_a_copy(self):
        """Stops it, if some tries catch it in a copy outside the lock. Says whether one did."""
        for _ in range(200):
            os.kill(self.child.pid, signal.SIGSTOP)
            until(self.child.is_stopped)
            if self.is_copying() and not self.holds_lock():
                return True
            os.kill(self.child.pid, signal.SIGCONT)
            time.sleep(0.0002)
        return False

    def strike(self, kind):
        if kind == signal.SIGKILL:
            self.child.kill()
            self._raise_its_error()
            self.child.__exit__()
            self.child = None
        else:
            self.child.interrupt()
            self._await(lambda: self._is_idle[0])
        if self.role == "consumer":
            self.arena.may_be_lost += int(self.arena.taking[self.index])
            self.arena.taking[self.index] = 0

    def resume(self, seed):
        self._is_idle[0] = 0
        if self.child is None:
            self.start(seed)
        self.await_progress()

    def _await(self, condition):
        until(lambda: condition() or self._raise_its_error(), self._patience)

    def _raise_its_error(self):
        if self.child.is_done():
            with contextlib.suppress(EOFError):  # killed, with nothing to report
                self.child.result()


def choose_victim(workers, rng):
    """Most moments are harmless, so half of the strikes look for someone inside a lock."""
    for _ in range(rng.choice([0, 20])):
        if holders := [worker for worker in workers if worker.holds_lock()]:
            return rng.choice(holders)
        time.sleep(0.0001)
    return rng.choice(workers)


def stop_and_check(victim, workers, arena, patience):
    """While a copier is stopped, the lock is free, and all who do not need its env go on."""
    if not victim.stop_in_a_copy():
        return False
    arena.audit(patience)
    for other in workers:
        if other is not victim and (victim.role == "writer" or other.role not in QUEUE_ROLES):
            other.await_progress()
    return True


def run(kills, interrupts, seed, roles=ROLES, patience=PATIENCE, stops=0, field="fixed"):
    """Raises AssertionError at the first broken guarantee. Returns what happened, as counts."""
    rng = random.Random(seed)
    arena = Arena(field)
    on_holders = 0
    in_copies = 0
    workers = [Worker(arena, role, index, patience) for role in roles for index in range(EACH)]
    kinds = [signal.SIGKILL] * kills + [signal.SIGINT] * interrupts + [signal.SIGSTOP] * stops
    rng.shuffle(kinds)
    try:
        for worker in workers:
            worker.start(rng.random())
        for worker in workers:
            worker.await_progress()
        for kind in kinds:
            time.sleep(rng.uniform(0, 0.002))
            if kind == signal.SIGSTOP:
                victim = rng.choice(
                    [each for each in workers if each.role in ("writer", *QUEUE_ROLES)]
                )
                in_copies += stop_and_check(victim, workers, arena, patience)
                if rng.random() < 0.5:
                    os.kill(victim.child.pid, signal.SIGCONT)
                    victim.await_progress()
                    continue
                kind = signal.SIGKILL
            else:
                victim = choose_victim(workers, rng)
            on_holders += bool(victim.holds_lock())
            victim.strike(kind)
            arena.audit(patience)
            rng.choice([other for other in workers if other is not victim]).await_progress()
            victim.resume(rng.random())
        for worker in workers:
            worker.await_progress()
        for worker in workers:
            worker.strike(signal.SIGKILL)
    finally:
        for worker in workers:
            if worker.child:
                worker.child.__exit__()
    arena.audit(patience)
    arena.settle()
    return {
        "strikes at a lock's holder": on_holders,
        "strikes during a copy outside the lock": in_copies,
        "rows written": int(arena.replay.get_current_position().sum()),
        "items moved": int(arena.received.sum()),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--strikes", type=int, default=1000, help="of each signal")
    parser.add_argument("--items", type=int, default=10**6, help="to move through a queue")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    torch.set_num_threads(1)
    print(f"back end: {choice.NAME}", flush=True)

    median, slow = np.percentile(wake_latencies(500), [50, 99]) * 1000
    print(f"a waiter wakes in {median:.3f} ms (median), {slow:.3f} ms (99th percentile)")

    began = time.monotonic()
    move_numbered_items(options.items, timeout=1800)
    took = time.monotonic() - began
    print(f"4 x 4: {options.items:,} items, each once and in order, in {took:.0f} s", flush=True)

    for field in ROW_BYTES:
        began = time.monotonic()
        strikes = options.strikes if field == "fixed" else options.strikes // 2
        stops = 0 if field == "lz4" else strikes  # whose rows are too short to leave the lock
        counts = run(strikes, strikes, options.seed, stops=stops, field=field)
        took = time.monotonic() - began
        print(f"{field} rows: {strikes:,} strikes of each kind broke nothing, in {took:.0f} s")
        print(", ".join(f"{count:,} {name}" for name, count in counts.items()), flush=True)

    count = ctrl_c.run(options.strikes // 2, options.seed)
    print(f"{count:,} interrupts, over every public call that takes the lock, broke nothing")


if __name__ == "__main__":
    main()
