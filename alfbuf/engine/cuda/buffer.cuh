/* A buffer's tensors, as device/index.py and device/priorities.py describe them. */

struct Leaf {
    char *column;
    i64 bytes;
    i64 final_source; /* where a write's sources have its final observation, or -1 */
};

/* The first two are 0 between calls. */
struct Tally {
    unsigned blocks_done;
    unsigned faults;
    unsigned verdict; /* the faults of the last call that was checked, a bit for each */
};

/* What a buffer lacks is null, or -1 if it is a leaf's index. */
struct Buffer {
    i64 envs;
    i64 max_length;
    i64 marks_final_rows;
    i64 phase_after_gap;
    const Leaf *leaves;
    i64 leaf_count;
    i64 terminated;
    i64 truncated;
    i64 *cursor_table;
    i64 *marked_positions;
    i64 *episode_rows;
    i64 *episode_table;
    i64 *cut_stops;
    u64 *generator;
    bool *all_clear;
    Tally *tally;
    int *is_named; /* for each env; 0 between calls */
    double *priorities;
    double *weights;
    double *largest;
    const double *eps;
    const double *alpha;
    const double *largest_root;
    const double *smallest_mass;
    int *last_writers; /* not negative between calls */
};

struct Episode {
    i64 begin, last, steps_stop, closing;
};

/* A position of an env, and its slot. */
struct Place {
    i64 env, position, slot;
};

DEVICE bool has_episodes(const Buffer &buffer) {
    return buffer.terminated >= 0;
}
DEVICE bool has_env(const Buffer &buffer, i64 env) {
    return 0 <= env && env < buffer.envs;
}

DEVICE i64 &cursor(const Buffer &buffer, int which, i64 env) {
    return buffer.cursor_table[which * (buffer.envs + SPARE_ROWS) + env];
}

DEVICE i64 oldest(const Buffer &buffer, i64 env) {
    return larger(cursor(buffer, NEXT, env) - buffer.max_length, cursor(buffer, REMOVED_TO, env));
}

DEVICE i64 row_of(const Buffer &buffer, i64 env, i64 number) {
    return env * buffer.max_length + number % buffer.max_length;
}

/* The row of a position that is less than a ring away from `place`. It needs no division. */
DEVICE i64 row_near(const Buffer &buffer, Place place, i64 position) {
    i64 slot = place.slot + position - place.position;
    if (slot < 0) slot += buffer.max_length;
    if (slot >= buffer.max_length) slot -= buffer.max_length;
    return place.env * buffer.max_length + slot;
}

DEVICE i64 &episode_entry(const Buffer &buffer, int which, i64 episode_row) {
    return buffer
        .episode_table[which * (buffer.envs * buffer.max_length + SPARE_ROWS) + episode_row];
}

DEVICE Episode episode_of(const Buffer &buffer, i64 row) {
    const i64 at = buffer.episode_rows[row];
    return {episode_entry(buffer, BEGIN, at), episode_entry(buffer, LAST, at),
            episode_entry(buffer, STEPS_STOP, at), episode_entry(buffer, CLOSING, at)};
}

DEVICE void set_episode(const Buffer &buffer, i64 episode_row, Episode episode) {
    episode_entry(buffer, BEGIN, episode_row) = episode.begin;
    episode_entry(buffer, LAST, episode_row) = episode.last;
    episode_entry(buffer, STEPS_STOP, episode_row) = episode.steps_stop;
    episode_entry(buffer, CLOSING, episode_row) = episode.closing;
}

DEVICE bool is_cut(const Buffer &buffer, i64 row, i64 position) {
    return position < buffer.cut_stops[buffer.episode_rows[row]];
}

DEVICE bool has_terminated(const Buffer &buffer, i64 row) {
    return buffer.leaves[buffer.terminated].column[row];
}

/* Every thread of a launch hands in the faults that it found. The last to do so joins them into
 * the verdict, and only it gets true. */
DEVICE bool report(const Buffer &buffer, unsigned faults, bool is_deferred) {
    Tally *tally = buffer.tally;
    if (faults) atomicOr(&tally->faults, faults);
    __threadfence();
    __syncthreads();
    const unsigned last_block = gridDim.x - 1;
    if (threadIdx.x || atomicInc(&tally->blocks_done, last_block) != last_block) return false;
    __threadfence();
    unsigned verdict = atomicExch(&tally->faults, 0u);
    tally->verdict = verdict;
    for (; is_deferred && verdict; verdict &= verdict - 1)
        buffer.all_clear[__ffs(verdict) - 1] = false;
    return true;
}
