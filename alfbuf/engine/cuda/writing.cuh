/* An add, by the rules of device/writing.py. A warp has one env, and takes its rows in turn. */

/* device/phases.py makes the table of these. */
struct Effects {
    i64 rows_added;
    i64 episodes_closed;
    i64 phase_change;
    i64 marks;
    i64 final_marks;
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
struct Standing {
    i64 next, episode, phase, open_from;
};

DEVICE Standing standing_of(const Buffer &buffer, i64 env) {
    return {cursor(buffer, NEXT, env), cursor(buffer, EPISODE, env), cursor(buffer, PHASE, env),
            cursor(buffer, OPEN_FROM, env)};
}

DEVICE void set_standing(const Buffer &buffer, i64 env, Standing standing) {
    cursor(buffer, NEXT, env) = standing.next;
    cursor(buffer, EPISODE, env) = standing.episode;
    cursor(buffer, PHASE, env) = standing.phase;
    cursor(buffer, OPEN_FROM, env) = standing.open_from;
}

/* Those bits of its code that a row's flags give. */
DEVICE int flags_of(const Buffer &buffer, const Write &call, i64 step) {
    const bool terminated = call.sources[buffer.terminated][step];
    const bool truncated = buffer.truncated >= 0 && call.sources[buffer.truncated][step];
    return terminated * TERMINATED + truncated * TRUNCATED;
}

/* A thread has one step. */
KERNEL(check_write, Write) {
    const i64 step = thread_in_grid();
    unsigned faults = 0;
    if (call.env_ids && step < call.envs) {
        const i64 env = call.env_ids[step];
        if (!has_env(buffer, env))
            faults |= 1 << UNKNOWN_ENV;
        else if (atomicExch(&buffer.is_named[env], 1))
            faults |= 1 << ENV_TWICE;
    }
    if (step < call.envs * call.time) {
        if (call.refuses_endings && flags_of(buffer, call, step))
            faults |= 1 << NO_FINAL_OBSERVATION;
        if (call.priorities)
            faults |= faults_of_priority(buffer, real_at(call.priorities, call.are_doubles, step));
    }
    report(buffer, faults, call.is_deferred);
}

/* Closes the env's open episode early, as after a load. That cuts it, unless it terminated. */
DEVICE void restart(const Buffer &buffer, i64 env, Standing &standing, i64 new_phase) {
    if (standing.open_from < standing.next) {
        const i64 last = standing.next - 1;
        const i64 row = row_of(buffer, env, last);
        const bool terminated = has_terminated(buffer, row);
        const bool is_final = buffer.marks_final_rows && !terminated;
        if (is_final) buffer.marked_positions[row] |= FINAL;
        const Episode episode = {standing.open_from, last, is_final ? last : last + 1, last};
        const i64 episode_row = row_of(buffer, env, standing.episode);
        set_episode(buffer, episode_row, episode);
        if (!terminated) buffer.cut_stops[episode_row] = standing.next;
        standing.episode += 1;
    }
    standing.open_from = standing.next;
    standing.phase = new_phase;
    cursor(buffer, PHASE_ON_RESTART, env) = -1;
}

/* After a write that was skipped: no transition of any env may span the gap. */
DEVICE void close_all_episodes(const Buffer &buffer) {
    for (i64 env = thread_in_grid(); env < buffer.envs; env += (i64)gridDim.x * THREADS) {
        Standing standing = standing_of(buffer, env);
        restart(buffer, env, standing, buffer.phase_after_gap);
        set_standing(buffer, env, standing);
    }
}

/* A final row is zero but for its observation. Narrow leaves are copied side by side. */
DEVICE void copy_row(const Buffer &buffer, const Write &call, i64 row, i64 step, bool is_final) {
    auto copy_leaf = [&](int index, Team team) {
        const Leaf leaf = buffer.leaves[index];
        const i64 source = is_final ? leaf.final_source : index;
        const char *from = source < 0 ? nullptr : call.sources[source] + step * leaf.bytes;
        copy(leaf.column + row * leaf.bytes, from, leaf.bytes, team);
    };
    for (int index = lane(); index < buffer.leaf_count; index += LANES)
        if (buffer.leaves[index].bytes <= NARROW_BYTES) copy_leaf(index, alone());
    for (int index = 0; index < buffer.leaf_count; index++)
        if (buffer.leaves[index].bytes > NARROW_BYTES) copy_leaf(index, whole_warp());
    __syncwarp(); /* since a later row may have the same slot */
}

/* Enters a step in the tables, with its final row if it brings one, and moves `standing` on. */
DEVICE void enter_step(const Buffer &buffer, const Write &call, i64 env, i64 step, int flags,
                       Standing &standing) {
    const i64 position = standing.next;
    const i64 row = row_of(buffer, env, position);
    Weighed weighed = {};
    if (buffer.priorities) {
        weighed = call.priorities ? weigh(buffer, real_at(call.priorities, call.are_doubles, step))
                                  : Weighed{buffer.largest[0], buffer.largest[1]};
        set_priority(buffer, row, weighed);
    }
    if (!has_episodes(buffer)) {
        if (buffer.marked_positions) buffer.marked_positions[row] = position;
        standing.next += 1;
        return;
    }

    const Effects effects = call.effects[standing.phase + flags];
    const i64 barred = standing.open_from == cursor(buffer, DROPPED_FROM, env) ? BARRED : 0;
    const i64 episode_row = row_of(buffer, env, standing.episode);
    buffer.marked_positions[row] = position + effects.marks + barred;
    buffer.episode_rows[row] = episode_row;
    if (effects.last) {
        const i64 final_row = row_of(buffer, env, position + 1);
        buffer.marked_positions[final_row] = position + effects.final_marks + barred;
        buffer.episode_rows[final_row] = episode_row;
        if (buffer.priorities) set_priority(buffer, final_row, weighed);
    }
    const Episode episode = {standing.open_from, position + effects.last,
                             position + effects.steps_stop, position + effects.closing};
    set_episode(buffer, episode_row, episode);
    standing.next += effects.rows_added;
    standing.episode += effects.episodes_closed;
    standing.phase += effects.phase_change;
    standing.open_from = larger(standing.open_from, position + effects.open_from);
}

/* Only the first lane touches the index. It tells the others where to copy to. */
KERNEL(make_write, Write) {
    const bool is_refused = call.is_checked && buffer.tally->verdict;
    if (is_refused && call.is_deferred && has_episodes(buffer)) close_all_episodes(buffer);
    const i64 index = warp_in_grid();
    if (index >= call.envs) return;
    const i64 env = call.env_ids ? call.env_ids[index] : index;
    const bool leads = lane() == 0;
    if (call.is_checked && leads && has_env(buffer, env)) buffer.is_named[env] = 0;
    if (is_refused) return;

    Standing standing = {};
    if (leads) {
        standing = standing_of(buffer, env);
        const i64 new_phase = cursor(buffer, PHASE_ON_RESTART, env);
        if (new_phase >= 0 && has_episodes(buffer)) restart(buffer, env, standing, new_phase);
    }
    __syncwarp();
    for (i64 time = 0; time < call.time; time++) {
        const i64 step = index * call.time + time;
        const i64 position = __shfl_sync(ALL_LANES, standing.next, 0);
        if (leads) {
            int flags = has_episodes(buffer) ? flags_of(buffer, call, step) : 0;
            if (call.closes_episodes && time == call.time - 1) flags += CLOSES;
            enter_step(buffer, call, env, step, flags, standing);
        }
        const i64 stop = __shfl_sync(ALL_LANES, standing.next, 0);
        for (i64 each = position; each < stop; each++)
            copy_row(buffer, call, row_of(buffer, env, each), step, each > position);
    }
    if (leads) set_standing(buffer, env, standing);
}
