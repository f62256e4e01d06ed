/* Reading the values at one row of a batch, by the rules of device/reading.py. */

/* instructions.py describes the fields. */
struct Instruction {
    i64 operation;
    i64 output;
    i64 output_pitch;
    i64 output_offset;
    i64 bytes;
    const char *column;
    i64 column_pitch;
    i64 limit;
    i64 takes_last;
    const double *gamma;
    i64 is_after_steps;
    i64 shift;
    i64 offset;
    i64 skips_final_row;
};

/* One row of a batch. Padding is all zeros. Without episodes, the last two fields are not set. */
struct LocatedRow {
    bool is_real;
    RingPosition place;
    Episode episode;
    i64 first_stored; /* the position of the episode's first stored row */
};

DEVICE double power(double base, i64 exponent) {
    double result = 1;
    while (exponent) {
        if (exponent % 2) result *= base;
        base *= base;
        exponent /= 2;
    }
    return result;
}

/* Stores `value` as a double or as a float, whichever has that many bytes. */
DEVICE void set_float(char *to, i64 bytes, double value) {
    if (bytes == sizeof(double))
        *(double *)to = value;
    else
        *(float *)to = value;
}

/* Returns the number of steps that the instruction's `Steps` takes from this row on. */
DEVICE i64 steps_taken(const Instruction &instruction, const LocatedRow &here) {
    const i64 stop = instruction.takes_last ? here.episode.last + 1 : here.episode.steps_stop;
    return smaller(stop - here.place.position, instruction.limit);
}

/* Computes the node `Sum`. The lanes of the team take the steps in turn. */
DEVICE double discounted_sum(const Buffer &buffer, const Instruction &instruction,
                             const LocatedRow &here, Team team) {
    const i64 count = steps_taken(instruction, here);
    const double factor = power(*instruction.gamma, team.size);
    double discount = power(*instruction.gamma, team.rank);
    double sum = 0;
    for (i64 step = team.rank; step < count; step += team.size) {
        const i64 row = row_near(buffer, here.place, here.place.position + step);
        const char *reward = instruction.column + row * instruction.column_pitch;
        sum += discount * float_at(reward, instruction.bytes == sizeof(double), 0);
        discount *= factor;
    }
    return team.size > 1 ? warp_sum(sum) : sum;
}

/* Computes the node `Discount`. */
DEVICE double discount_after(const Buffer &buffer, const Instruction &instruction,
                             const LocatedRow &here) {
    const i64 count = steps_taken(instruction, here);
    if (!count) return 0;
    const i64 last_step = row_near(buffer, here.place, here.place.position + count - 1);
    return has_terminated(buffer, last_step) ? 0 : power(*instruction.gamma, count);
}

/* Returns the position that an instruction asks for, which may lie beyond the episode's edges. */
DEVICE i64 wanted_position(const Instruction &instruction, const LocatedRow &here) {
    i64 start = here.place.position;
    const i64 count = instruction.is_after_steps ? steps_taken(instruction, here) : 0;
    if (count) start = smaller(start + count - 1 + instruction.shift, here.episode.last);
    return start + instruction.offset;
}

/* Runs one instruction for row `index` of the batch. Padding gets zeros. */
DEVICE void run_instruction(const Buffer &buffer, const Sample &call,
                            const Instruction &instruction, const LocatedRow &here, i64 index,
                            Team team) {
    char *output_row = call.outputs[instruction.output] + index * instruction.output_pitch;
    char *to = output_row + instruction.output_offset;
    const char *from = nullptr;
    if (here.is_real) {
        if (instruction.operation == SUM || instruction.operation == DISCOUNT) {
            const double value = instruction.operation == SUM
                                     ? discounted_sum(buffer, instruction, here, team)
                                     : discount_after(buffer, instruction, here);
            if (team.rank == 0) set_float(to, instruction.bytes, value);
            return;
        }
        i64 position = here.place.position;
        if (has_episodes(buffer)) {
            const i64 wanted = wanted_position(instruction, here);
            const i64 last =
                instruction.skips_final_row ? here.episode.steps_stop - 1 : here.episode.last;
            if (instruction.operation == IS_PAD) {
                *to = wanted < here.first_stored || wanted > last;
                return;
            }
            position = larger(smaller(wanted, last), here.first_stored);
        }
        from =
            instruction.column + row_near(buffer, here.place, position) * instruction.column_pitch;
    }
    copy(to, from, instruction.bytes, team);
}

/* Finds the row at `offset` from an anchor, by the rules of device/windows.py. */
DEVICE LocatedRow locate(const Buffer &buffer, const Sample &call, RingPosition anchor,
                         i64 offset) {
    const i64 position = anchor.position + offset;
    if (call.pads && offset) {
        const Episode of_anchor = episode_of(buffer, row_near(buffer, anchor, anchor.position));
        if (position < of_anchor.begin || position > of_anchor.last) return {}; /* It is padding. */
    }
    const i64 row = row_near(buffer, anchor, position);
    LocatedRow here = {};
    here.is_real = true;
    here.place.env = anchor.env;
    here.place.position = position;
    here.place.slot = row - anchor.env * buffer.max_length;
    if (has_episodes(buffer)) {
        here.episode = episode_of(buffer, row);
        if (buffer.marks_final_rows && !call.has_final_rows)
            here.episode.steps_stop = here.episode.last + 1;
        here.first_stored = larger(here.episode.begin, oldest(buffer, anchor.env));
    }
    return here;
}

/* Fills row `index` of the batch's outputs and info. The whole warp calls it. Each narrow
 * instruction is run by one lane, and each wide one by all of them. */
DEVICE void read_row(const Buffer &buffer, const Sample &call, const LocatedRow &here, i64 index,
                     bool is_burn_in) {
    if (lane() == 0) {
        const bool is_in_episode = here.is_real && has_episodes(buffer);
        const i64 position = here.place.position;
        const bool is_step = is_in_episode ? position < here.episode.steps_stop : here.is_real;
        call.mask[index] = is_step && !is_burn_in;
        call.is_first[index] = is_in_episode && position == here.episode.begin;
        call.is_last[index] = is_in_episode && position == here.episode.closing;
    }
    for (int number = lane(); number < call.narrow_instructions; number += LANES)
        run_instruction(buffer, call, call.instructions[number], here, index, single_lane());
    for (int number = call.narrow_instructions; number < call.instruction_count; number++)
        run_instruction(buffer, call, call.instructions[number], here, index, whole_warp());
}
