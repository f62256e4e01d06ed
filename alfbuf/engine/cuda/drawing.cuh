/* Drawing anchors, by the rules of device/anchors.py and device/selection.py.
 *
 * A *pool* is a set of anchors to draw from. Pool 0 has all the valid anchors, and each share of
 * the plan has a further pool of recent ones. A *mass* is a sum of weights.
 *
 * A draw walks down a tree of masses, and chooses one node at each of four levels:
 *
 * 1. A *bucket*, which is every THREADS-th chunk of the group. Each block sums these for itself.
 * 2. A *chunk*, which is up to CHUNK_ROWS consecutive slots of one env.
 * 3. A lane, which has every 32nd slot of that chunk. `sum_chunks` sums the chunks and their lanes.
 * 4. A row.
 *
 * If the intervals have no holes and every row weighs 1, `sum_chunks` does not run. Each env's
 * interval is then a single chunk, from which a row is drawn uniformly.
 */

struct Share {
    const i64 *steps;
    const double *ratio;
};

struct Instruction;

/* This holds `SamplePlan` and `SampleCall` of structs.py, the info's fields, and the outputs. */
struct Sample {
    i64 groups;
    i64 window_behind;
    i64 window_ahead;
    i64 reach_behind;
    i64 reach_ahead;
    i64 is_within;
    i64 must_be_step;
    i64 bars_cut;
    i64 burn_in;
    i64 width;
    i64 pads;
    i64 has_final_rows;
    const double *beta; /* null if all anchors weigh the same */
    const Share *shares;
    i64 share_count;
    const Instruction *instructions;
    i64 narrow_instructions;
    i64 instruction_count;
    i64 size;
    i64 is_deferred;
    i64 may_have_drops;
    i64 chunks_per_env;
    double *chunk_masses;        /* [pools, chunks]; null if `sum_chunks` did not run */
    double *lane_masses;         /* [pools, chunks, LANES] */
    double *exact_probabilities; /* [groups, size] */
    double *least_probabilities; /* [groups] */
    i64 *env_ids;
    i64 *positions;
    float *probabilities;
    float *importance_weights;
    bool *mask;
    bool *is_first;
    bool *is_last;
    char *outputs[MOST_TENSORS];
};

constexpr int MOST_POOLS = 1 + MOST_SHARES;
constexpr double ABOVE_ANY_PROBABILITY = 1e308; /* where the search for a minimum starts */

/* The numbers from `low` up to, but not including, `high`. */
struct Interval {
    i64 low;
    i64 high;
};

/* The masses of one group, which each block keeps in its shared memory. */
struct Masses {
    double of_bucket[MOST_POOLS][THREADS];
    double of_pool[MOST_POOLS];
};

/* Returns the positions between which an env's anchors of this pool lie. */
DEVICE Interval interval_of(const Buffer &buffer, const Sample &call, int pool, i64 env) {
    const i64 next = cursor(buffer, NEXT, env);
    i64 high =
        call.reach_ahead ? larger(next - call.reach_ahead, cursor(buffer, OPEN_FROM, env)) : next;
    i64 low = oldest(buffer, env);
    if (call.reach_behind && low < next) {
        const Episode episode = episode_of(buffer, row_of(buffer, env, low));
        if (episode.begin < low) low = smaller(low + call.reach_behind, episode.last + 1);
    }
    low += call.window_behind;
    if (pool > 0) low = larger(low, next - *call.shares[pool - 1].steps);
    return {low, larger(high - call.window_ahead, low)};
}

/* Says whether the window at `anchor` keeps to the episodes that it may lie in. All its rows must
 * be stored. */
DEVICE bool is_window_allowed(const Buffer &buffer, const Sample &call, RingPosition anchor) {
    const i64 first = anchor.position - call.window_behind;
    const i64 last = anchor.position + call.window_ahead;
    if (call.is_within)
        return buffer.episode_rows[row_near(buffer, anchor, first)] ==
               buffer.episode_rows[row_near(buffer, anchor, last)];
    if (!call.may_have_drops && !call.bars_cut) return true;
    /* An episode is dropped or cut as a whole, so it is enough to look at one row of each. */
    i64 position = first;
    while (position <= last) {
        const i64 row = row_near(buffer, anchor, position);
        if (buffer.marked_positions[row] >= BARRED) return false;
        if (call.bars_cut && is_cut(buffer, row, position)) return false;
        position = larger(episode_entry(buffer, LAST, buffer.episode_rows[row]), position) + 1;
    }
    return true;
}

/* Says whether a slot holds a valid anchor. `marked` is its marked position. */
DEVICE bool is_anchor(const Buffer &buffer, const Sample &call, Interval interval, i64 env,
                      i64 slot, i64 marked) {
    const i64 position = call.must_be_step ? marked : marked & ~FINAL;
    if (position < interval.low || position >= interval.high) return false;
    if (call.bars_cut && is_cut(buffer, env * buffer.max_length + slot, position)) return false;
    return call.window_behind + call.window_ahead == 0 ||
           is_window_allowed(buffer, call, {env, position, slot});
}

DEVICE double weight_of(const Buffer &buffer, const Sample &call, int pool, i64 row) {
    return call.beta && pool == 0 ? buffer.weights[row] : 1;
}

/* Returns the index of a pool's chunk in `chunk_masses`. */
DEVICE i64 chunk_in_pool(const Buffer &buffer, const Sample &call, int pool, i64 chunk) {
    return pool * buffer.envs * call.chunks_per_env + chunk;
}

/* Sums the weights of the valid anchors. Each warp handles one chunk. It also resets the least
 * probabilities for `make_sample`. */
KERNEL(sum_chunks, Sample) {
    constexpr int AT_ONCE = 8; /* This many loads are under way before the first is needed. */
    if (call.beta && thread_in_grid() < call.groups)
        call.least_probabilities[thread_in_grid()] = ABOVE_ANY_PROBABILITY;
    const i64 chunk = warp_in_grid();
    const i64 env = chunk / call.chunks_per_env;
    if (env >= buffer.envs) return;
    const i64 first_slot = chunk % call.chunks_per_env * CHUNK_ROWS;
    const i64 stop = smaller(first_slot + CHUNK_ROWS, buffer.max_length);
    for (int pool = 0; pool <= call.share_count; pool++) {
        const Interval interval = interval_of(buffer, call, pool, env);
        double mass = 0;
        for (i64 slot = first_slot + lane(); slot < stop; slot += AT_ONCE * LANES) {
            i64 marked[AT_ONCE];
            double weights[AT_ONCE];
#pragma unroll
            for (int each = 0; each < AT_ONCE; each++) {
                const i64 row = env * buffer.max_length + smaller(slot + each * LANES, stop - 1);
                marked[each] = buffer.marked_positions[row];
                weights[each] = weight_of(buffer, call, pool, row);
            }
#pragma unroll
            for (int each = 0; each < AT_ONCE; each++) {
                const i64 own_slot = slot + each * LANES;
                if (own_slot < stop &&
                    is_anchor(buffer, call, interval, env, own_slot, marked[each]))
                    mass += weights[each];
            }
        }
        const i64 at = chunk_in_pool(buffer, call, pool, chunk);
        call.lane_masses[at * LANES + lane()] = mass;
        mass = running_sum(mass);
        if (lane() == LANES - 1) call.chunk_masses[at] = mass;
    }
}

DEVICE double mass_of_chunk(const Buffer &buffer, const Sample &call, int pool, i64 chunk) {
    if (call.chunk_masses) return call.chunk_masses[chunk_in_pool(buffer, call, pool, chunk)];
    const Interval interval = interval_of(buffer, call, pool, chunk);
    return interval.high - interval.low;
}

/* Returns the numbers of the chunks that belong to a group. */
DEVICE Interval chunks_of(const Buffer &buffer, const Sample &call, i64 group) {
    const i64 count = buffer.envs / call.groups * call.chunks_per_env;
    return {group * count, (group + 1) * count};
}

/* Fills `masses` for the group that has these chunks. Every thread of the block must call it. */
DEVICE void sum_masses(const Buffer &buffer, const Sample &call, Interval chunks, Masses &masses) {
    for (int pool = 0; pool <= call.share_count; pool++) {
        double mass = 0;
#pragma unroll 4
        for (i64 chunk = chunks.low + threadIdx.x; chunk < chunks.high; chunk += THREADS)
            mass += mass_of_chunk(buffer, call, pool, chunk);
        masses.of_bucket[pool][threadIdx.x] = mass;
    }
    __syncthreads();
    for (int pool = threadIdx.x / LANES; pool <= call.share_count; pool += WARPS) {
        double mass = 0;
        for (int bucket = lane(); bucket < THREADS; bucket += LANES)
            mass += masses.of_bucket[pool][bucket];
        mass = running_sum(mass);
        if (lane() == LANES - 1) masses.of_pool[pool] = mass;
    }
    __syncthreads();
}

/* Returns the ratio of the pool's share, or 0 if the pool is empty. */
DEVICE double ratio_of(const Sample &call, const Masses &masses, int pool) {
    return masses.of_pool[pool] > 0 ? *call.shares[pool - 1].ratio : 0;
}

/* Returns the pool from which a group's anchor number `index` is drawn. Each share in turn takes
 * its ratio of the places that are still free, evenly spaced from a random start. `of_group` must
 * be the same for all the anchors of the group. */
DEVICE int pool_of(const Sample &call, const Masses &masses, i64 index, Random of_group) {
    double free_before = index;
    for (int pool = 1; pool <= call.share_count; pool++) {
        const double ratio = ratio_of(call, masses, pool);
        const double start = of_group.fraction();
        const double taken_before = floor(free_before * ratio + start);
        if (floor((free_before + 1) * ratio + start) > taken_before) return pool;
        free_before -= taken_before;
    }
    return 0;
}

/* Draws one anchor from a pool that has some mass. All lanes call it, and get the same one. */
DEVICE RingPosition draw(const Buffer &buffer, const Sample &call, const Masses &masses,
                         Interval chunks, int pool, Random random) {
    const i64 buckets = smaller(THREADS, chunks.high - chunks.low);
    const i64 bucket =
        choose(0, 1, buckets, random, [&](i64 each) { return masses.of_bucket[pool][each]; });
    const i64 chunk = choose(chunks.low + bucket, THREADS, chunks.high, random,
                             [&](i64 each) { return mass_of_chunk(buffer, call, pool, each); });
    const i64 env = chunk / call.chunks_per_env;
    const Interval interval = interval_of(buffer, call, pool, env);
    if (!call.chunk_masses) {
        const i64 position = interval.low + random.word() % (interval.high - interval.low);
        return {env, position, position % buffer.max_length};
    }

    const double *lane_masses = call.lane_masses + chunk_in_pool(buffer, call, pool, chunk) * LANES;
    const int chosen_lane = choose_lane(lane_masses[lane()], random.fraction());
    const i64 first_row = env * buffer.max_length;
    const i64 first_slot = chunk % call.chunks_per_env * CHUNK_ROWS;
    const i64 stop = smaller(first_slot + CHUNK_ROWS, buffer.max_length);
    const i64 slot = choose(first_slot + chosen_lane, LANES, stop, random, [&](i64 each) {
        const double weight = weight_of(buffer, call, pool, first_row + each);
        const i64 marked = buffer.marked_positions[first_row + each];
        return is_anchor(buffer, call, interval, env, each, marked) ? weight : 0;
    });
    return {env, buffer.marked_positions[first_row + slot] & ~FINAL, slot};
}

/* Returns the probability that one draw gives `anchor`, from any of the pools. */
DEVICE double probability_of(const Buffer &buffer, const Sample &call, const Masses &masses,
                             RingPosition anchor) {
    const i64 row = row_near(buffer, anchor, anchor.position);
    double probability = weight_of(buffer, call, 0, row) / masses.of_pool[0];
    for (int pool = call.share_count; pool > 0; pool--) {
        const bool is_in_pool = anchor.position >= interval_of(buffer, call, pool, anchor.env).low;
        const double ratio = ratio_of(call, masses, pool);
        probability = (1 - ratio) * probability + (is_in_pool ? ratio / masses.of_pool[pool] : 0);
    }
    return probability;
}
