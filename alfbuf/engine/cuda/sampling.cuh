/* The kernels that make a batch, by the rules of device/sampling.py. */

/* Draws the anchors, and reads their rows. Every group has the same number of blocks, and each warp
 * handles one row of the batch at a time. So that warps need not communicate, every row of a window
 * draws the window's anchor for itself, from the same random numbers. */
KERNEL(make_sample, Sample) {
    __shared__ Masses masses;
    const int blocks_per_group = gridDim.x / call.groups;
    const i64 group = blockIdx.x / blocks_per_group;
    const Interval chunks = chunks_of(buffer, call, group);
    const u64 seed = buffer.generator[0];
    sum_masses(buffer, call, chunks, masses);
    const double mass = masses.of_pool[0];
    const bool has_anchors = mass > 0 && (!call.beta || mass >= *buffer.smallest_mass);
    const unsigned faults = (!has_anchors && threadIdx.x == 0) ? 1 << NO_ANCHOR : 0;
    const bool is_last_to_report = report_faults(buffer, faults, call.is_deferred);
    if (is_last_to_report) {
        /* By now every block has read the seed, so the generator can advance. */
        buffer.generator[0] = seed * (u64)CALL_MULTIPLIER;
        buffer.generator[1] += 1;
    }

    double least_probability = ABOVE_ANY_PROBABILITY;
    const int first_row = blockIdx.x % blocks_per_group * WARPS + threadIdx.x / LANES;
    for (i64 row = first_row; row < call.size * call.width; row += blocks_per_group * WARPS) {
        const i64 in_group = row / call.width;
        const i64 index = group * call.size + in_group;
        const i64 offset = row % call.width - call.burn_in;
        RingPosition anchor = {};
        anchor.position = -1; /* The info says this if there is no anchor. */
        LocatedRow here = {};
        if (has_anchors) {
            const int pool = pool_of(call, masses, in_group, Random(seed, ~group));
            anchor = draw(buffer, call, masses, chunks, pool, Random(seed, index));
            here = locate(buffer, call, anchor, offset);
        }
        if (offset == 0 && lane() == 0) {
            const double probability =
                has_anchors ? probability_of(buffer, call, masses, anchor) : 0;
            call.env_ids[index] = anchor.env;
            call.positions[index] = anchor.position;
            call.probabilities[index] = probability;
            call.importance_weights[index] = has_anchors;
            if (call.beta) call.exact_probabilities[index] = probability;
            least_probability = fmin(least_probability, probability);
        }
        read_row(buffer, call, here, group * call.size * call.width + row, offset < 0);
    }
    /* Doubles that are not negative have the same order as their bits. */
    if (call.beta && least_probability < call.least_probabilities[group])
        atomicMin((i64 *)&call.least_probabilities[group], __double_as_longlong(least_probability));
}

/* Computes the importance weights, in which a group's least likely anchor weighs 1. Each thread
 * handles one anchor. */
KERNEL(weigh_sample, Sample) {
    const i64 index = thread_in_grid();
    if (index >= call.groups * call.size || call.exact_probabilities[index] == 0) return;
    const double ratio =
        call.least_probabilities[index / call.size] / call.exact_probabilities[index];
    call.importance_weights[index] = pow(ratio, *call.beta);
}
