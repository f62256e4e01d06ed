/* Tickets, which let long copies go on outside the lock.
 *
 * A writer claims the positions after those that are claimed already, copies, and commits in its
 * turn. When a claim is dropped, as after its writer's death, the envs' `reserved` become -1. The
 * claims behind it then have a gap before them, so their writers drop them too, and begin again.
 */
#include "host.h"

/* Drops the claims of the dead, and sums up the others. */
InFlight survey_leases(const Store *store) {
    InFlight found = {0, NO_PIN};
    for (u64 left = (uint32_t)store->signals[LEASES_IN_USE]; left; left &= left - 1) {
        Lease *lease = &store->leases[__builtin_ctzll(left)];
        if (!mutex_holder(&lease->mutex))
            drop_claim(store, left & -left);
        else
            found.rows += lease->rows, found.pin = least(found.pin, lease->pin);
    }
    return found;
}

/* Whether a living writer has retired rows, and not yet replaced them. */
bool is_overwriting(const Store *store) {
    survey_leases(store);
    for (i64 env = 0; env < store->index.envs; env++) {
        if (!store->claims[env]) continue;
        if (store->reserved[env] > store->index.max_length) return true;
        if (store->bytes.reserved[env] > store->bytes.room) return true;
    }
    return false;
}

bool is_long_copy(const Store *store, i64 bytes) {
    return bytes >= (store->is_shared ? LONG_COPY : VERY_LONG_COPY);
}

/* There is none if all are taken or withheld, or inside frozen(), where the lock cannot be left. */
Claim take_lease(const Store *store, i64 rows, i64 pin) {
    if (store->signals[LEASES_WITHHELD] > 0) return store->signals[LEASES_WITHHELD]--, (Claim){0};
    for (int at = 0; at < LEASES && !lock_is_nested(store->lock); at++) {
        Lease *lease = &store->leases[at];
        if (store->signals[LEASES_IN_USE] >> at & 1 || !mutex_try(&lease->mutex)) continue;
        lease->serial = ++store->signals[NEWEST_CLAIM], lease->rows = rows, lease->pin = pin;
        lease->is_copying = true;
        store->signals[LEASES_IN_USE] |= 1ll << at;
        atomic_signal_fence(
            memory_order_seq_cst); /* a death must not leave claims with no ticket */
        return (Claim){lease, 1ll << at, lease->serial};
    }
    return (Claim){0};
}

/* Takes the lock again. If that fails, or a load has cancelled the claim, the ticket is let go. */
bool finish_copy(const Store *store, Claim claim) {
    claim.lease->is_copying = false;
    bool is_locked = lock_take(store->lock);
    if (is_locked && claim.lease->serial == claim.serial) return true;
    mutex_release(&claim.lease->mutex);
    if (is_locked) lock_release(store->lock);
    return false;
}

void drop_claim(const Store *store, i64 bit) {
    lock_notify(store->lock);
    for (i64 env = 0; env < store->index.envs; env++) {
        if (!(store->claims[env] & bit)) continue;
        store->reserved[env] = -1;
        atomic_signal_fence(memory_order_seq_cst);
        store->claims[env] &= ~bit;
    }
    atomic_signal_fence(memory_order_seq_cst);
    store->signals[LEASES_IN_USE] &= ~bit;
}

void return_lease(const Store *store, Claim claim) {
    atomic_signal_fence(memory_order_seq_cst);
    store->signals[LEASES_IN_USE] &= ~claim.bit;
    mutex_release(&claim.lease->mutex);
}

/* Calls `attempt` with the lock, which it lets go of, until it is not BUSY or patience ends. */
Status while_busy(const Store *store, Status (*attempt)(void *), void *call) {
    for (double began = 0;;) {
        if (!lock_store(store)) return BUSY;
        uint32_t seen = store->lock->version;
        bool is_nested = lock_is_nested(store->lock);
        Status status = attempt(call);
        if (status != BUSY || is_nested) return status;
        if (!began) began = now();
        if (now() - began > LOCK_WAIT_SECONDS) return BUSY;
        lock_wait(store->lock, seen);
    }
}
