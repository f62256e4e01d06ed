/* An add, by the rules of device/writing.py. Each warp handles one env, one step after another. */

/* What writing one row does. device/phases.py describes the fields, and makes the table. */
struct Effects {
    i64 rows_added;
    i64 episodes_closed;
    i64 phase_change;
    i64 marked_position;
    i64 final_marked_position;
    i64 last;
    i64 steps_stop;
    i64 closing;
    i64 open_from;
};

struct Write {
    i64 envs;
    i64 time;
    const i64 *env_ids;     /* null for all */
    const void *priorities; /* null for the largest so far */
    i64 are_doubles;
    const Effects *effects;
    i64 closes_episodes;
    i64 refuses_endings;
    i64 is_checked;
    i64 is_deferred;
    const char *sources[MOST_TENSORS]; /* the leaves, and then those of the final observation */
};

/* The cursors that a write moves. */
struct WriteCursors {
    i64 next;
    i64 episode;
    i64 phase;
    i64 open_from;
};

DEVICE WriteCursors load_cursors(const Buffer &buffer, i64 env) {
    WriteCursors cursors;
    cursors.next = cursor(buffer, NEXT, env);
    cursors.episode = cursor(buffer, EPISODE, env);
    cursors.phase = cursor(buffer, PHASE, env);
    cursors.open_from = cursor(buffer, OPEN_FROM, env);
    return cursors;
}

DEVICE void store_cursors(const Buffer &buffer, i64 env, WriteCursors cursors) {
    cursor(buffer, NEXT, env) = cursors.next;
    cursor(buffer, EPISODE, env) = cursors.episode;
    cursor(buffer, PHASE, env) = cursors.phase;
    cursor(buffer, OPEN_FROM, env) = cursors.open_from;
}

/* Returns the bits that a step's flags add to its index in the table of effects. */
DEVICE int flag_bits_of(const Buffer &buffer, const Write &call, i64 step) {
    const bool terminated = call.sources[buffer.terminated][step];
    const bool truncated = buffer.truncated >= 0 && call.sources[buffer.truncated][step];
    return (terminated ? TERMINATED : 0) | (truncated ? TRUNCATED : 0);
}

/* Checks the env ids, the flags and the priorities. Each thread handles one step, and one id. */
KERNEL(check_write, Write) {
    const i64 step = thread_in_grid();
    unsigned faults = 0;
    if (call.env_ids && step < call.envs) {
        const i64 env = call.env_ids[step];
        if (has_env(buffer, env)) {
            const bool was_seen = atomicExch(&buffer.is_env_seen[env], 1);
            if (was_seen) faults |= 1 << ENV_TWICE;
        } else {
            faults |= 1 << UNKNOWN_ENV;
        }
    }
    if (step < call.envs * call.time) {
        if (call.refuses_endings && flag_bits_of(buffer, call, step))
            faults |= 1 << NO_FINAL_OBSERVATION;
        if (call.priorities)
            faults |= faults_of_priority(buffer, float_at(call.priorities, call.are_doubles, step));
    }
    report_faults(buffer, faults, call.is_deferred);
}

/* Closes the env's open episode early, as after a load. That cuts it, unless it terminated. */
DEVICE void restart(const Buffer &buffer, i64 env, WriteCursors &cursors, i64 new_phase) {
    if (cursors.open_from < cursors.next) {
        const i64 last = cursors.next - 1;
        const i64 row = row_of(buffer, env, last);
        const bool terminated = has_terminated(buffer, row);
        const bool is_final = buffer.marks_final_rows && !terminated;
        if (is_final) buffer.marked_positions[row] |= FINAL;
        Episode episode;
        episode.begin = cursors.open_from;
        episode.last = last;
        episode.steps_stop = is_final ? last : last + 1;
        episode.closing = last;
        const i64 episode_row = row_of(buffer, env, cursors.episode);
        set_episode(buffer, episode_row, episode);
        if (!terminated) buffer.cut_stops[episode_row] = cursors.next;
        cursors.episode += 1;
    }
    cursors.open_from = cursors.next;
    cursors.phase = new_phase;
    cursor(buffer, PHASE_ON_RESTART, env) = -1;
}

/* Closes the episodes of all envs after a refused write, so that no transition spans the gap. */
DEVICE void close_all_episodes(const Buffer &buffer) {
    for (i64 env = thread_in_grid(); env < buffer.envs; env += (i64)gridDim.x * THREADS) {
        WriteCursors cursors = load_cursors(buffer, env);
        restart(buffer, env, cursors, buffer.phase_after_gap);
        store_cursors(buffer, env, cursors);
    }
}

/* Copies a step, or the final row after it, which is zero but for its observation. The whole warp
 * calls this. Each narrow leaf is copied by one lane, and each wide leaf by all of them. */
DEVICE void copy_row(const Buffer &buffer, const Write &call, i64 row, i64 step, bool is_final) {
    auto copy_leaf = [&](int index, Team team) {
        const Leaf leaf = buffer.leaves[index];
        const i64 source = is_final ? leaf.final_source : index;
        const char *from = source < 0 ? nullptr : call.sources[source] + step * leaf.bytes;
        copy(leaf.column + row * leaf.bytes, from, leaf.bytes, team);
    };
    for (int index = lane(); index < buffer.leaf_count; index += LANES)
        if (buffer.leaves[index].bytes <= NARROW_BYTES) copy_leaf(index, single_lane());
    for (int index = 0; index < buffer.leaf_count; index++)
        if (buffer.leaves[index].bytes > NARROW_BYTES) copy_leaf(index, whole_warp());
    __syncwarp(); /* A later row of this write may have the same slot. */
}

/* Enters a step in the index, with its final row if it brings one, and moves `cursors` past them.
 * `flags` holds the bits of the step's code, without the phase. */
DEVICE void index_step(const Buffer &buffer, const Write &call, i64 env, i64 step, int flags,
                       WriteCursors &cursors) {
    const i64 position = cursors.next;
    const i64 row = row_of(buffer, env, position);
    WeightedPriority priority_and_weight = {};
    if (buffer.priorities) {
        if (call.priorities) {
            priority_and_weight = weigh(buffer, float_at(call.priorities, call.are_doubles, step));
        } else {
            priority_and_weight.priority = buffer.largest[0];
            priority_and_weight.weight = buffer.largest[1];
        }
        set_priority(buffer, row, priority_and_weight);
    }
    if (!has_episodes(buffer)) {
        if (buffer.marked_positions) buffer.marked_positions[row] = position;
        cursors.next += 1;
        return;
    }

    const Effects effects = call.effects[cursors.phase + flags];
    const i64 barred = cursors.open_from == cursor(buffer, DROPPED_FROM, env) ? BARRED : 0;
    const i64 episode_row = row_of(buffer, env, cursors.episode);
    buffer.marked_positions[row] = position + effects.marked_position + barred;
    buffer.episode_rows[row] = episode_row;
    const bool brings_final_row = effects.last;
    if (brings_final_row) {
        const i64 final_row = row_of(buffer, env, position + 1);
        buffer.marked_positions[final_row] = position + effects.final_marked_position + barred;
        buffer.episode_rows[final_row] = episode_row;
        if (buffer.priorities) set_priority(buffer, final_row, priority_and_weight);
    }
    Episode episode;
    episode.begin = cursors.open_from;
    episode.last = position + effects.last;
    episode.steps_stop = position + effects.steps_stop;
    episode.closing = position + effects.closing;
    set_episode(buffer, episode_row, episode);
    cursors.next += effects.rows_added;
    cursors.episode += effects.episodes_closed;
    cursors.phase += effects.phase_change;
    cursors.open_from = larger(cursors.open_from, position + effects.open_from);
}

/* Makes the write, unless the check found a fault. Only the first lane of a warp changes the index,
 * and it tells the other lanes where to copy to. */
KERNEL(make_write, Write) {
    const bool is_refused = call.is_checked && buffer.tally->last_faults;
    if (is_refused && call.is_deferred && has_episodes(buffer)) close_all_episodes(buffer);
    const i64 index = warp_in_grid();
    if (index >= call.envs) return;
    const i64 env = call.env_ids ? call.env_ids[index] : index;
    const bool is_first_lane = lane() == 0;
    if (call.is_checked && is_first_lane && has_env(buffer, env)) buffer.is_env_seen[env] = 0;
    if (is_refused) return;

    WriteCursors cursors = {};
    if (is_first_lane) {
        cursors = load_cursors(buffer, env);
        const i64 new_phase = cursor(buffer, PHASE_ON_RESTART, env);
        if (new_phase >= 0 && has_episodes(buffer)) restart(buffer, env, cursors, new_phase);
    }
    __syncwarp();
    for (i64 time = 0; time < call.time; time++) {
        const i64 step = index * call.time + time;
        const i64 position = __shfl_sync(ALL_LANES, cursors.next, 0);
        if (is_first_lane) {
            int flags = has_episodes(buffer) ? flag_bits_of(buffer, call, step) : 0;
            if (call.closes_episodes && time == call.time - 1) flags += CLOSES;
            index_step(buffer, call, env, step, flags, cursors);
        }
        const i64 stop = __shfl_sync(ALL_LANES, cursors.next, 0);
        for (i64 target = position; target < stop; target++) {
            const bool is_final = target > position;
            copy_row(buffer, call, row_of(buffer, env, target), step, is_final);
        }
    }
    if (is_first_lane) store_cursors(buffer, env, cursors);
}
