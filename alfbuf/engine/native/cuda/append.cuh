/* A write: check it, copy its rows, and commit. No reader runs meanwhile, so none is retired. */
#pragma once

#include "buffer.cuh"

typedef struct {
    const Buffer *buffer;
    i64 is_deferred, is_checked, needs_finals, count, steps, is_whole_episode, has_finals;
    const i64 *env_ids;                /* 0 for all envs */
    const double *priorities;          /* [count, steps], or 0 */
    const bool *is_lossy;              /* 0, or whether converting the inputs changed a value */
    const char *leaves[MOST_POINTERS]; /* [count, steps, ...], and then the final observation's */
} Write;

INLINE i64 env_of(const Write *write, i64 part) {
    return write->env_ids ? write->env_ids[part] : part;
}

INLINE bool has_flag(const Write *write, i64 leaf, i64 step) {
    return leaf >= 0 && write->leaves[leaf][step];
}

INLINE bool ends_episode(const Write *write, i64 step) {
    const Buffer *buffer = write->buffer;
    return has_flag(write, buffer->terminated, step) || has_flag(write, buffer->truncated, step);
}

/* A part's steps, and its final row if it gets one. */
INLINE i64 length_of(const Write *write, i64 part) {
    i64 last = (part + 1) * write->steps - 1;
    return write->steps +
           (write->has_finals && (write->is_whole_episode || ends_episode(write, last)));
}

KERNEL(check_write, Write) {
    const Buffer *buffer = call.buffer;
    Control *control = buffer->control;
    begin_check(control);
    if (call.is_lossy && *call.is_lossy) return refuse(control, call.is_deferred, LOSSY_VALUE, 0);
    FOR_EACH (step, call.count * call.steps) {
        i64 part = quotient(step, call.steps), env = env_of(&call, part);
        if ((u64)env >= (u64)buffer->index.envs) refuse(control, call.is_deferred, BAD_ENV, env);
        else if (call.env_ids && step == part * call.steps &&
                 atomicExch(&buffer->last_writes[env], control->serial) == control->serial)
            refuse(control, call.is_deferred, ENV_TWICE, env);
        else if (call.priorities && !is_priority(control, call.priorities[step]))
            refuse(control, call.is_deferred, BAD_PRIORITY, env);
        else if (call.needs_finals && ends_episode(&call, step))
            refuse(control, call.is_deferred, NO_FINAL_OBSERVATION, env);
    }
}

/* One leaf for each `blockIdx.y`. A final row is zero but for its observation. */
KERNEL(copy_write, Write) {
    const Buffer *buffer = call.buffer;
    if (call.is_checked && was_refused(buffer->control)) return;
    const Column column = buffer->columns[blockIdx.y];
    u64 observation = blockIdx.y - buffer->first_observation;
    bool is_seen = call.has_finals && observation < (u64)buffer->observations;
    const char *steps = call.leaves[blockIdx.y];
    const char *finals = is_seen ? call.leaves[buffer->leaves + observation] : 0;
    int shift = unit_shift(&column, steps, finals);
    i64 units = column.row_bytes >> shift, rows = call.steps + call.has_finals;
    FOR_EACH (number, call.count * rows * units) {
        i64 flat = quotient(number, units), part = quotient(flat, rows), row = flat - part * rows;
        i64 env = env_of(&call, part), length = length_of(&call, part);
        if (row >= length || row < length - buffer->index.max_length) continue;
        const char *from = row < call.steps ? steps + (part * call.steps + row) * column.row_bytes
                           : finals         ? finals + part * column.row_bytes
                                            : 0;
        char *to = row_of(&buffer->index, &column, env, *cursor(&buffer->index, NEXT, env) + row);
        copy_unit(to, from, number - flat * units, shift);
    }
    if (call.priorities && !blockIdx.y)
        FOR_EACH (step, call.count * call.steps) raise_largest(buffer, call.priorities[step]);
}

KERNEL(commit_write, Write) {
    const Buffer *buffer = call.buffer;
    const Index *index = &buffer->index;
    if (call.is_checked && was_refused(buffer->control)) return;
    FOR_EACH (part, call.count) {
        i64 env = env_of(&call, part), length = length_of(&call, part);
        i64 base = *cursor(index, NEXT, env);
        i64 oldest = most(*cursor(index, OLDEST, env), base + length - index->max_length);
        Progress at = progress_of(index, env);
        bool remains_in_doubt = call.is_whole_episode && begin_whole_episode(index, &at);
        for (i64 row = 0; row < length; row++) {
            i64 step = part * call.steps + least(row, call.steps - 1);
            if (buffer->priorities.base)
                *(double *)row_of(index, &buffer->priorities, env, base + row) =
                    call.priorities ? call.priorities[step] : *buffer->largest_priority;
            if (index->tags.base)
                tag_row(index, env, base + row,
                        row < call.steps && has_flag(&call, buffer->terminated, step),
                        row < call.steps && has_flag(&call, buffer->truncated, step),
                        oldest >= base, &at);
        }
        *cursor(index, OLDEST, env) = oldest, *cursor(index, NEXT, env) = base + length;
        *cursor(index, EPISODE, env) = at.episode, *cursor(index, OPENED_AT, env) = at.opened_at;
        if (call.is_whole_episode) end_whole_episode(&at, remains_in_doubt);
        *cursor(index, PHASE, env) = at.phase;
        if (index->doubts) index->doubts[env] = at.is_in_doubt;
    }
}
