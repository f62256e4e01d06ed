/* Leases, which let long copies go on outside the lock.
 *
 * A writer takes a lease, claims the positions after those that are claimed already, copies, and
 * commits in its turn. When a claim is dropped, as it is after its writer's death, `reserved`
 * becomes CLAIM_DROPPED for its envs. The claims that follow it then have a gap before them, so
 * their writers drop them too, and begin again.
 *
 * The caller of each function here holds the lock, except that of `relock_after_copy`.
 */
#include "host.h"

/* Drops the claims of copiers that have died, and returns what the living ones have in flight. */
InFlight reap_and_sum_leases(const Store *store) {
    InFlight in_flight = {.rows = 0, .pin = NO_PIN};
    u64 unvisited = (uint32_t)store->signals[LEASES_IN_USE];
    while (unvisited) {
        int number = __builtin_ctzll(unvisited);
        i64 bit = 1ll << number;
        unvisited &= ~bit;
        Lease *lease = &store->leases[number];
        if (mutex_holder(&lease->mutex)) {
            in_flight.rows += lease->rows;
            in_flight.pin = min64(in_flight.pin, lease->pin);
        } else {
            drop_claim(store, bit);
        }
    }
    return in_flight;
}

/* Returns whether a living writer has evicted rows, and has not yet replaced them. */
bool is_overwriting(const Store *store) {
    reap_and_sum_leases(store);
    for (i64 env = 0; env < store->index.envs; env++) {
        if (!store->claims[env]) continue;
        if (store->reserved[env] > store->index.max_length) return true;
        if (store->bytes.reserved[env] > store->bytes.room) return true;
    }
    return false;
}

/* Returns whether a copy of this size should be made outside the lock. */
bool is_long_copy(const Store *store, i64 bytes) {
    return bytes >= (store->is_shared ? LONG_COPY : VERY_LONG_COPY);
}

/* Takes a free lease, for a writer that adds `rows` or for a queue's reader that copies from the
 * position `pin` on. The claim has no lease if all are in use or withheld, or if the call is inside
 * frozen(), where the lock cannot be released. */
Claim take_lease(const Store *store, i64 rows, i64 pin) {
    if (store->signals[LEASES_WITHHELD] > 0) {
        store->signals[LEASES_WITHHELD]--;
        return (Claim){0};
    }
    if (lock_is_nested(store->lock)) return (Claim){0};
    for (int number = 0; number < LEASES; number++) {
        Lease *lease = &store->leases[number];
        i64 bit = 1ll << number;
        if (store->signals[LEASES_IN_USE] & bit || !mutex_try(&lease->mutex)) continue;
        store->signals[NEWEST_CLAIM]++;
        lease->serial = store->signals[NEWEST_CLAIM];
        lease->rows = rows;
        lease->pin = pin;
        lease->is_copying = true;
        store->signals[LEASES_IN_USE] |= bit;
        /* A death must not leave claims that belong to no lease. */
        atomic_signal_fence(memory_order_seq_cst);
        return (Claim){.lease = lease, .bit = bit, .serial = lease->serial};
    }
    return (Claim){0};
}

/* Takes the lock again after a copy. If that fails, or if Python has cancelled the claim, as a load
 * does, it gives up the lease and returns false without the lock. */
bool relock_after_copy(const Store *store, Claim claim) {
    claim.lease->is_copying = false;
    bool is_locked = lock_take(store->lock);
    if (is_locked && claim.lease->serial == claim.serial) return true;
    mutex_release(&claim.lease->mutex);
    if (is_locked) lock_release(store->lock);
    return false;
}

/* Abandons the positions that the lease with this bit has claimed, and marks the lease as free. */
void drop_claim(const Store *store, i64 bit) {
    lock_notify(store->lock);
    for (i64 env = 0; env < store->index.envs; env++) {
        if (!(store->claims[env] & bit)) continue;
        store->reserved[env] = CLAIM_DROPPED;
        atomic_signal_fence(memory_order_seq_cst);
        store->claims[env] &= ~bit;
    }
    atomic_signal_fence(memory_order_seq_cst);
    store->signals[LEASES_IN_USE] &= ~bit;
}

/* Frees the caller's own lease, once no env's `claims` has its bit. */
void return_lease(const Store *store, Claim claim) {
    atomic_signal_fence(memory_order_seq_cst);
    store->signals[LEASES_IN_USE] &= ~claim.bit;
    mutex_release(&claim.lease->mutex);
}
