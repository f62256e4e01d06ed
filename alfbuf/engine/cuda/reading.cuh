/* The values at one row of a batch, by the rules of device/reading.py. instructions.py has the
 * fields. */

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

/* One row of a batch. Without episodes, only the first two are set. */
struct Located {
    bool is_real;
    Place place;
    Episode episode;
    i64 first_stored;
};

DEVICE double power(double base, i64 exponent) {
    double result = 1;
    for (; exponent; exponent /= 2, base *= base)
        if (exponent % 2) result *= base;
    return result;
}

DEVICE void set_real(char *to, i64 bytes, double value) {
    if (bytes == sizeof(double))
        *(double *)to = value;
    else
        *(float *)to = value;
}

DEVICE i64 steps_taken(const Instruction &piece, const Located &here) {
    const i64 stop = piece.takes_last ? here.episode.last + 1 : here.episode.steps_stop;
    return smaller(stop - here.place.position, piece.limit);
}

DEVICE double discounted_sum(const Buffer &buffer, const Instruction &piece, const Located &here,
                             Team team) {
    const i64 count = steps_taken(piece, here);
    const double factor = power(*piece.gamma, team.size);
    double discount = power(*piece.gamma, team.place);
    double sum = 0;
    for (i64 step = team.place; step < count; step += team.size) {
        const i64 row = row_near(buffer, here.place, here.place.position + step);
        const char *reward = piece.column + row * piece.column_pitch;
        sum += discount * real_at(reward, piece.bytes == sizeof(double), 0);
        discount *= factor;
    }
    return team.size > 1 ? warp_sum(sum) : sum;
}

DEVICE double discount_after(const Buffer &buffer, const Instruction &piece, const Located &here) {
    const i64 count = steps_taken(piece, here);
    if (!count) return 0;
    const i64 last_step = row_near(buffer, here.place, here.place.position + count - 1);
    return has_terminated(buffer, last_step) ? 0 : power(*piece.gamma, count);
}

/* Writes the piece for row `index` of the batch. Padding gets zeros. */
DEVICE void fill(const Buffer &buffer, const Sample &call, const Instruction &piece,
                 const Located &here, i64 index, Team team) {
    char *to = call.outputs[piece.output] + index * piece.output_pitch + piece.output_offset;
    const char *from = nullptr;
    if (here.is_real) {
        if (piece.operation == SUM || piece.operation == DISCOUNT) {
            const double value = piece.operation == SUM ? discounted_sum(buffer, piece, here, team)
                                                        : discount_after(buffer, piece, here);
            if (team.place == 0) set_real(to, piece.bytes, value);
            return;
        }
        i64 position = here.place.position;
        if (has_episodes(buffer)) {
            const i64 count = piece.is_after_steps ? steps_taken(piece, here) : 0;
            if (count) position = smaller(position + count - 1 + piece.shift, here.episode.last);
            position += piece.offset;
            const i64 last =
                piece.skips_final_row ? here.episode.steps_stop - 1 : here.episode.last;
            if (piece.operation == IS_PAD) {
                *to = position < here.first_stored || position > last;
                return;
            }
            position = larger(smaller(position, last), here.first_stored);
        }
        from = piece.column + row_near(buffer, here.place, position) * piece.column_pitch;
    }
    copy(to, from, piece.bytes, team);
}

/* The row `offset` on from an anchor, as in device/windows.py. */
DEVICE Located locate(const Buffer &buffer, const Sample &call, Place anchor, i64 offset) {
    const i64 position = anchor.position + offset;
    if (call.pads && offset) {
        const Episode own = episode_of(buffer, row_near(buffer, anchor, anchor.position));
        if (position < own.begin || position > own.last) return {};
    }
    const i64 row = row_near(buffer, anchor, position);
    Located here = {true, {anchor.env, position, row - anchor.env * buffer.max_length}};
    if (has_episodes(buffer)) {
        here.episode = episode_of(buffer, row);
        if (buffer.marks_final_rows && !call.has_final_rows)
            here.episode.steps_stop = here.episode.last + 1;
        here.first_stored = larger(here.episode.begin, oldest(buffer, anchor.env));
    }
    return here;
}

/* For a whole warp. Narrow pieces are written side by side. */
DEVICE void read_row(const Buffer &buffer, const Sample &call, const Located &here, i64 index,
                     bool is_burn_in) {
    if (lane() == 0) {
        const bool is_in_episode = here.is_real && has_episodes(buffer);
        const i64 position = here.place.position;
        const bool is_step = is_in_episode ? position < here.episode.steps_stop : here.is_real;
        call.mask[index] = is_step && !is_burn_in;
        call.is_first[index] = is_in_episode && position == here.episode.begin;
        call.is_last[index] = is_in_episode && position == here.episode.closing;
    }
    for (int piece = lane(); piece < call.narrow_instructions; piece += LANES)
        fill(buffer, call, call.instructions[piece], here, index, alone());
    for (int piece = call.narrow_instructions; piece < call.instruction_count; piece++)
        fill(buffer, call, call.instructions[piece], here, index, whole_warp());
}
