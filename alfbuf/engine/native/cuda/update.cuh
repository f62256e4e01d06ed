/* Setting priorities: check them, set them, and sum the trees again a level at a time. */
#pragma once

#include "buffer.cuh"

typedef struct {
    const Buffer *buffer;
    i64 is_deferred, count;
    const i64 *env_ids, *positions;
    const double *priorities;
} Update;

/* The slot of a position that is stored, or else -1. */
INLINE i64 stored_slot(const Index *index, i64 env, i64 position) {
    bool is_stored = (u64)env < (u64)index->envs && *cursor(index, OLDEST, env) <= position &&
                     position < *cursor(index, NEXT, env);
    return is_stored ? slot_of(index, position) : -1;
}

KERNEL(check_update, Update) {
    const Buffer *buffer = call.buffer;
    const Index *index = &buffer->index;
    Control *control = buffer->control;
    begin_check(control);
    FOR_EACH (at, call.count) {
        i64 env = call.env_ids[at], slot = stored_slot(index, env, call.positions[at]);
        if ((u64)env >= (u64)index->envs) refuse(control, call.is_deferred, BAD_ENV, env);
        else if ((u64)call.positions[at] >=
                 (u64)most(*cursor(index, NEXT, env), buffer->horizon[env]))
            refuse(control, call.is_deferred, NEVER_STORED, env);
        else if (!is_priority(control, call.priorities[at]))
            refuse(control, call.is_deferred, BAD_PRIORITY, env);
        if (slot >= 0) atomicMax(&buffer->owners[env * index->max_length + slot], (unsigned)at + 1);
    }
}

/* Of duplicates, the last wins. It clears their word in `owners`, even if the call was refused. */
KERNEL(set_priorities, Update) {
    const Buffer *buffer = call.buffer;
    const Rule any = {};
    bool is_refused = was_refused(buffer->control);
    FOR_EACH (at, call.count) {
        i64 env = call.env_ids[at], slot = stored_slot(&buffer->index, env, call.positions[at]);
        if (slot < 0) continue;
        double priority = call.priorities[at];
        if (!is_refused) raise_largest(buffer, priority);
        unsigned *owner = &buffer->owners[env * buffer->index.max_length + slot], own = at + 1;
        if (atomicCAS(owner, own, 0u) != own || is_refused) continue;
        *(double *)at_slot(&buffer->priorities, env, slot) = priority;
        for (const Cache *cache = buffer->control->weighted; cache; cache = cache->next) {
            View view = view_of(buffer, cache, &any);
            Stamp stamp = cache->stamps[env];
            *weight_of(&view, env, slot) = power(priority + stamp.eps, stamp.alpha);
        }
    }
}

/* Threads that share a node write the same sum to it. */
KERNEL(add_up_level, Update) {
    const Buffer *buffer = call.buffer;
    const Rule any = {};
    FOR_EACH (at, call.count) {
        i64 env = call.env_ids[at], slot = stored_slot(&buffer->index, env, call.positions[at]);
        for (const Cache *cache = buffer->control->weighted; cache && slot >= 0;
             cache = cache->next) {
            View view = view_of(buffer, cache, &any);
            add_up(&view, env, level, slot >> 3 * (level + 1));
        }
    }
}
