import gc
import multiprocessing
import pickle
import random
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from alfbuf import Queue, RingBuffer, TensorSpec
from alfbuf.errors import UnsupportedError
from alfbuf.ipc import locks
from tests.buffers.processes.children import (
    PATIENCE,
    Child,
    holder,
    in_child,
    shared_integers,
    until,
)


def test_the_lock_is_recursive():
    lock = locks.RLock()
    with lock:
        assert lock.acquire()
        lock.release()
        assert not in_child(lock.acquire, False)
    assert in_child(lock.acquire, False)


def test_only_the_holder_can_release():
    lock = locks.RLock()
    with pytest.raises(AssertionError, match="does not hold"):
        lock.release()
    with lock, ThreadPoolExecutor(1) as pool, pytest.raises(AssertionError, match="does not hold"):
        pool.submit(lock.release).result()


def test_processes_and_threads_exclude_each_other():
    lock = locks.RLock()
    counter = shared_integers(1)

    def count():
        for _ in range(100):
            with lock:
                seen = int(counter[0])
                time.sleep(0)
                counter[0] = seen + 1

    with Child(count) as first, Child(count) as second, ThreadPoolExecutor(2) as pool:
        for runner in [pool.submit(count), pool.submit(count), first, second]:
            runner.result()
    assert counter[0] == 400


def test_acquire_times_out():
    lock = locks.RLock()
    with holder(lock):
        began = time.monotonic()
        assert not lock.acquire(timeout=0.05)
        assert time.monotonic() - began >= 0.05
        assert not lock.acquire(block=False)
        assert not lock.acquire(timeout=-1)


def test_a_killed_holder_passes_the_lock_to_a_waiter():
    lock = locks.RLock()
    with holder(lock) as first, Child(lock.acquire) as second:
        second.await_sleep()
        first.kill()
        assert second.result()
    assert lock.acquire(timeout=PATIENCE)
    lock.release()


def test_a_holder_that_dropped_the_lock_object_still_passes_it_on():
    kept = [locks.RLock()]

    def take_and_forget():
        kept.pop().acquire()
        gc.collect()

    in_child(take_and_forget)
    assert in_child(kept[0].acquire, True, 5)


def test_a_thread_that_ends_passes_the_lock_on():
    lock = locks.RLock()
    thread = threading.Thread(target=lock.acquire)
    thread.start()
    thread.join()
    assert lock.acquire(timeout=PATIENCE)
    lock.release()


def test_ctrl_c_ends_a_wait_for_the_lock():
    lock = locks.RLock()
    with holder(lock), Child(lock.acquire) as waiter:
        waiter.await_sleep()
        waiter.interrupt()
        with pytest.raises(KeyboardInterrupt):
            waiter.result()


def test_ctrl_c_never_leaks_the_lock():
    lock = locks.RLock()
    turns, leaks = shared_integers(2, 1)

    def spin():
        while True:
            try:
                turns[0] += 1
                while True:
                    with lock:
                        pass
            except KeyboardInterrupt:
                leaks[0] += lock.held()

    rng = random.Random(0)
    with Child(spin) as child:
        for turn in range(1, 101):
            until(lambda turn=turn: turns[0] == turn)
            time.sleep(rng.uniform(0, 0.0003))
            child.interrupt()
        until(lambda: turns[0] == 101)
    assert leaks[0] == 0


def test_an_event_sets_clears_and_times_out():
    event = locks.Event()
    assert not event.is_set()
    assert event.wait(0.01) is False
    for _ in range(2):
        event.set()
        assert event.is_set()
        assert event.wait() is True
    for _ in range(2):
        event.clear()
        assert not event.is_set()
        assert event.wait(0) is False


def test_a_brief_set_wakes_every_waiter_though_one_was_killed():
    event = locks.Event()
    with Child(event.wait) as first, Child(event.wait) as second, Child(event.wait) as third:
        for waiter in (first, second, third):
            waiter.await_sleep()
        second.kill()
        event.set()
        event.clear()
        assert first.result() is third.result() is True


def test_ctrl_c_ends_a_wait_for_an_event():
    with Child(locks.Event().wait) as waiter:
        waiter.await_sleep()
        waiter.interrupt()
        with pytest.raises(KeyboardInterrupt):
            waiter.result()


def test_a_buffer_locks_and_waits_on_these_classes():
    items = Queue(TensorSpec(()), 1)
    stopped = items.internals.store.stopped
    closed = items.internals.store.closed
    assert (type(items.frozen()), type(stopped)) == (locks.RLock, locks.Event)
    with Child(stopped.wait) as first, Child(closed.wait) as second:
        first.await_sleep()
        items.stop()
        items.revive()
        assert first.result() and not stopped.is_set()
        second.await_sleep()
        items.close()
        assert second.result()


def test_a_buffers_lock_is_not_sent_alone():
    with pytest.raises(UnsupportedError, match="send the buffer"):
        pickle.dumps(RingBuffer(TensorSpec(()), 1).frozen())


def test_a_lock_that_was_acquired_and_released_is_freed():
    lock = locks.RLock()
    assert lock.when(lambda: True, 1).acquire()
    lock.release()
    reference = weakref.ref(lock)
    del lock
    assert reference() is None


def test_a_lock_that_waits_for_its_moment_is_free_meanwhile():
    lock = locks.RLock()
    is_ready = shared_integers(1)
    with Child(lock.when(lambda: is_ready[0], PATIENCE).acquire) as choosy:
        choosy.await_sleep()
        with lock:
            is_ready[0] = True
        assert choosy.result(PATIENCE / 2)
    with lock.when(lambda: False, 0.01):
        assert lock.held()


def test_an_error_in_a_hook_leaves_the_lock_free_and_the_repair_still_due():
    def fail(*arguments):
        raise ZeroDivisionError

    lock = locks.RLock()
    lock.set_mid_change(True)
    repairing = locks.RLock.over(lock.memory, repair=fail)
    refreshing = locks.RLock.over(lock.memory, refresh=fail)
    for failing in (repairing, repairing, refreshing, lock.when(fail, 1)):
        with pytest.raises(ZeroDivisionError), failing:
            pass
        assert not lock.held()


@pytest.mark.parametrize(("kind", "method"), [(locks.RLock, "acquire"), (locks.Event, "set")])
def test_a_subclass_that_skips_init_gets_an_error(kind, method):
    with pytest.raises(RuntimeError, match="__init__ was not called"):
        getattr(kind.__new__(kind), method)()


class NamedLock(locks.RLock):
    def __init__(self, name):
        super().__init__()
        self.name = name


class NamedEvent(locks.Event):
    def __init__(self, name):
        super().__init__()
        self.name = name


def test_a_subclass_travels_with_its_attributes():
    lock = NamedLock("a")
    event = NamedEvent("b")
    sender, receiver = multiprocessing.Pipe()
    sender.send((lock, event))
    other_lock, other_event = receiver.recv()
    assert (other_lock.name, other_event.name) == ("a", "b")
    other_event.set()
    assert event.is_set()
