/* Access to a buffer's tensors, which device/index.py and device/priorities.py describe. */

struct Leaf {
    char *column;
    i64 bytes;
    i64 final_source; /* the index of its final observation among a write's sources, or -1 */
};

/* Collects the faults that the blocks of one launch find, as one bit for each `Fault`. */
struct FaultTally {
    unsigned blocks_done; /* 0 between launches */
    unsigned faults;      /* those found so far; 0 between launches */
    unsigned last_faults; /* the result of the last launch that checked anything */
};

/* A tensor that the buffer lacks is null, and the index of a leaf that it lacks is -1. */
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
    bool *is_fault_free;
    FaultTally *tally;
    int *is_env_seen; /* one for each env; 0 between calls */
    double *priorities;
    double *weights;
    double *largest;
    const double *eps;
    const double *alpha;
    const double *largest_root;
    const double *smallest_mass;
    int *last_writers; /* not negative between calls */
};

/* The `EpisodeEntries` of one episode. */
struct Episode {
    i64 begin;
    i64 last;
    i64 steps_stop;
    i64 closing;
};

/* A position in an env, together with its slot, which is slow to compute. */
struct RingPosition {
    i64 env;
    i64 position;
    i64 slot;
};

DEVICE bool has_episodes(const Buffer &buffer) {
    return buffer.terminated >= 0;
}
DEVICE bool has_env(const Buffer &buffer, i64 env) {
    return 0 <= env && env < buffer.envs;
}

/* `which` is the name of one of the `Cursors` in capitals, such as NEXT. */
DEVICE i64 &cursor(const Buffer &buffer, int which, i64 env) {
    return buffer.cursor_table[which * (buffer.envs + SPARE_ROWS) + env];
}

DEVICE i64 oldest(const Buffer &buffer, i64 env) {
    return larger(cursor(buffer, NEXT, env) - buffer.max_length, cursor(buffer, REMOVED_TO, env));
}

/* Returns the row number of a position. For an episode's number, it is its entry's index. */
DEVICE i64 row_of(const Buffer &buffer, i64 env, i64 number) {
    return env * buffer.max_length + number % buffer.max_length;
}

/* Returns the row number of a position less than a ring away from `known`, with no division. */
DEVICE i64 row_near(const Buffer &buffer, RingPosition known, i64 position) {
    i64 slot = known.slot + position - known.position;
    if (slot < 0) slot += buffer.max_length;
    if (slot >= buffer.max_length) slot -= buffer.max_length;
    return known.env * buffer.max_length + slot;
}

DEVICE i64 &episode_entry(const Buffer &buffer, int which, i64 episode_row) {
    const i64 width = buffer.envs * buffer.max_length + SPARE_ROWS;
    return buffer.episode_table[which * width + episode_row];
}

DEVICE Episode episode_of(const Buffer &buffer, i64 row) {
    const i64 episode_row = buffer.episode_rows[row];
    Episode episode;
    episode.begin = episode_entry(buffer, BEGIN, episode_row);
    episode.last = episode_entry(buffer, LAST, episode_row);
    episode.steps_stop = episode_entry(buffer, STEPS_STOP, episode_row);
    episode.closing = episode_entry(buffer, CLOSING, episode_row);
    return episode;
}

DEVICE void set_episode(const Buffer &buffer, i64 episode_row, Episode episode) {
    episode_entry(buffer, BEGIN, episode_row) = episode.begin;
    episode_entry(buffer, LAST, episode_row) = episode.last;
    episode_entry(buffer, STEPS_STOP, episode_row) = episode.steps_stop;
    episode_entry(buffer, CLOSING, episode_row) = episode.closing;
}

/* Says whether the row, which is at `position`, lies in a cut episode. */
DEVICE bool is_cut(const Buffer &buffer, i64 row, i64 position) {
    return position < buffer.cut_stops[buffer.episode_rows[row]];
}

DEVICE bool has_terminated(const Buffer &buffer, i64 row) {
    return buffer.leaves[buffer.terminated].column[row];
}

/* Hands in the faults that this thread found. Every thread of the launch must call it. The first
 * thread of the last block to arrive publishes them all as `last_faults`, and only it gets true. */
DEVICE bool report_faults(const Buffer &buffer, unsigned faults, bool is_deferred) {
    FaultTally *tally = buffer.tally;
    if (faults) atomicOr(&tally->faults, faults);
    __threadfence();
    __syncthreads();
    if (threadIdx.x != 0) return false;
    const unsigned other_blocks = gridDim.x - 1;
    /* For the last block, this wraps the count round to 0. */
    const unsigned blocks_before = atomicInc(&tally->blocks_done, other_blocks);
    if (blocks_before != other_blocks) return false;
    __threadfence();
    const unsigned all_faults = atomicExch(&tally->faults, 0u);
    tally->last_faults = all_faults;
    if (is_deferred) {
        for (unsigned bits = all_faults; bits; bits &= bits - 1)
            buffer.is_fault_free[__ffs(bits) - 1] = false;
    }
    return true;
}
