/* An update, by the rules of device/priorities.py. A thread has one priority. */

struct Update {
    i64 total;
    i64 is_deferred;
    const i64 *env_ids;
    const i64 *positions;
    const void *priorities;
    i64 are_doubles;
};

DEVICE double real_at(const void *values, bool are_doubles, i64 index) {
    return are_doubles ? ((const double *)values)[index] : ((const float *)values)[index];
}

DEVICE unsigned faults_of_priority(const Buffer &buffer, double priority) {
    return sqrt(priority) <= *buffer.largest_root ? 0 : 1 << BAD_PRIORITY;
}

struct Weighed {
    double priority, weight;
};

/* Doubles that are not negative have the order of their bits. */
DEVICE void raise_to(double *largest, double value) {
    if (value > *largest) atomicMax((i64 *)largest, __double_as_longlong(value));
}

/* Also notes the largest so far. */
DEVICE Weighed weigh(const Buffer &buffer, double priority) {
    const double weight = pow(priority + *buffer.eps, *buffer.alpha);
    raise_to(&buffer.largest[0], priority);
    raise_to(&buffer.largest[1], weight);
    return {priority, weight};
}

DEVICE void set_priority(const Buffer &buffer, i64 row, Weighed weighed) {
    buffer.priorities[row] = weighed.priority;
    buffer.weights[row] = weighed.weight;
}

/* -1 if the position is not stored. */
DEVICE i64 stored_row(const Buffer &buffer, i64 env, i64 position) {
    if (!has_env(buffer, env)) return -1;
    const bool is_stored = oldest(buffer, env) <= position && position < cursor(buffer, NEXT, env);
    return is_stored ? row_of(buffer, env, position) : -1;
}

/* Of those that claim one row, the last has the least claim. */
DEVICE int claim_of(i64 index) {
    return -1 - index;
}

KERNEL(check_update, Update) {
    const i64 index = thread_in_grid();
    unsigned faults = 0;
    if (index < call.total) {
        const i64 env = call.env_ids[index];
        const i64 position = call.positions[index];
        faults = faults_of_priority(buffer, real_at(call.priorities, call.are_doubles, index));
        if (has_env(buffer, env)) {
            const i64 reached =
                larger(cursor(buffer, NEXT, env), cursor(buffer, FURTHEST_POSITIONS, env));
            if (position < 0 || position >= reached) faults |= 1 << NEVER_STORED;
        } else {
            faults |= 1 << UNKNOWN_ENV;
        }
        const i64 row = stored_row(buffer, env, position);
        if (row >= 0) atomicMin(&buffer.last_writers[row], claim_of(index));
    }
    report(buffer, faults, call.is_deferred);
}

KERNEL(make_update, Update) {
    const i64 index = thread_in_grid();
    if (index >= call.total) return;
    const i64 row = stored_row(buffer, call.env_ids[index], call.positions[index]);
    if (row < 0) return;
    const bool is_last =
        atomicCAS(&buffer.last_writers[row], claim_of(index), 0) == claim_of(index);
    if (buffer.tally->verdict) return;
    const Weighed weighed = weigh(buffer, real_at(call.priorities, call.are_doubles, index));
    if (is_last) set_priority(buffer, row, weighed);
}
