/* An update of priorities, by the rules of device/priorities.py. Each thread handles one. */

struct Update {
    i64 total;
    i64 is_deferred;
    const i64 *env_ids;
    const i64 *positions;
    const void *priorities;
    i64 are_doubles;
};

/* Reads one element of an array of floats or of doubles. */
DEVICE double float_at(const void *values, bool are_doubles, i64 index) {
    return are_doubles ? ((const double *)values)[index] : ((const float *)values)[index];
}

/* The root of a negative priority is NaN, so one comparison checks both bounds. */
DEVICE unsigned faults_of_priority(const Buffer &buffer, double priority) {
    return sqrt(priority) <= *buffer.largest_root ? 0 : 1 << BAD_PRIORITY;
}

struct WeightedPriority {
    double priority;
    double weight;
};

/* Does an atomic maximum. Doubles that are not negative have the same order as their bits. */
DEVICE void raise_to(double *largest, double value) {
    if (value > *largest) atomicMax((i64 *)largest, __double_as_longlong(value));
}

/* Computes the weight of a priority, and raises the largest priority and weight so far to them. */
DEVICE WeightedPriority weigh(const Buffer &buffer, double priority) {
    const double weight = pow(priority + *buffer.eps, *buffer.alpha);
    raise_to(&buffer.largest[0], priority);
    raise_to(&buffer.largest[1], weight);
    return {priority, weight};
}

DEVICE void set_priority(const Buffer &buffer, i64 row, WeightedPriority priority_and_weight) {
    buffer.priorities[row] = priority_and_weight.priority;
    buffer.weights[row] = priority_and_weight.weight;
}

/* Returns the row number of a position, or -1 if it is not stored. */
DEVICE i64 stored_row(const Buffer &buffer, i64 env, i64 position) {
    if (!has_env(buffer, env)) return -1;
    const bool is_stored = oldest(buffer, env) <= position && position < cursor(buffer, NEXT, env);
    return is_stored ? row_of(buffer, env, position) : -1;
}

/* If an update names a row twice, the last priority wins. So each thread claims its row with this
 * number, of which `last_writers` keeps the least. */
DEVICE int claim_of(i64 index) {
    return -1 - index;
}

/* Checks the update, and claims its rows. */
KERNEL(check_update, Update) {
    const i64 index = thread_in_grid();
    unsigned faults = 0;
    if (index < call.total) {
        const i64 env = call.env_ids[index];
        const i64 position = call.positions[index];
        faults = faults_of_priority(buffer, float_at(call.priorities, call.are_doubles, index));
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
    report_faults(buffer, faults, call.is_deferred);
}

/* Clears the claims, and sets the priorities unless the check found a fault. */
KERNEL(make_update, Update) {
    const i64 index = thread_in_grid();
    if (index >= call.total) return;
    const i64 row = stored_row(buffer, call.env_ids[index], call.positions[index]);
    if (row < 0) return;
    const int winning_claim = atomicCAS(&buffer.last_writers[row], claim_of(index), 0);
    if (buffer.tally->last_faults) return;
    const WeightedPriority priority_and_weight =
        weigh(buffer, float_at(call.priorities, call.are_doubles, index));
    if (winning_claim == claim_of(index)) set_priority(buffer, row, priority_and_weight);
}
