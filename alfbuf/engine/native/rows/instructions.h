/* What one row of a batch holds. instructions.py flattens the nodes of a plan into instructions,
 * and engine/reading.py evaluates the same nodes in Python.
 *
 * One row of an output is a sequence of *frames*. A frame is one stored value, or one result that
 * is worked out. A plain field has one frame in a row, and a frame stack has several.
 */
#pragma once

#include "power.h"
#include "row_infos.h"

/* The operations. */
enum {
    COPY,     /* copies stored values */
    SUM,      /* sums discounted rewards over some steps */
    DISCOUNT, /* gives the discount after those steps */
    IS_PAD,   /* says for each frame whether it lies beyond the episode's edge */
    SCALE,    /* copies stored values, and normalises them */
};

/* The origins, from which a copy counts its offsets. */
enum {
    FROM_HERE,  /* the batch's row itself */
    FROM_STEPS, /* the last of the steps that `steps_taken` counts */
    FROM_GOAL,  /* the step that gives the row its goal */
};

/* Fills some frames in each row of one output. It mirrors `Instruction` in instructions.py, which
 * explains each field. */
typedef struct {
    i64 operation;
    i64 output;
    i64 leaf;
    i64 is_double;
    i64 first_number;
    i64 number_count;
    double *fixed_scale;
    i64 group_size;
    i64 flag_mask;
    i64 wanted_flags;
    i64 reads_padding;
    i64 frames;
    i64 first_frame;
    i64 origin;
    i64 shift;
    i64 first;
    i64 stride;
    i64 frame_count;
    i64 skips_final;
    i64 limit;
    i64 takes_last;
    i64 gamma;
} Instruction;

/* Returns the size of the floats that an instruction works out. */
INLINE i64 float_bytes(const Instruction *instruction) {
    return instruction->is_double ? sizeof(double) : sizeof(float);
}

/* Returns the size of one frame of an instruction's output, given the column of its leaf. */
INLINE i64 frame_bytes(const Instruction *instruction, const Column *column) {
    if (instruction->operation == IS_PAD) return sizeof(bool);
    if (instruction->operation == SCALE)
        return instruction->number_count * float_bytes(instruction);
    if (instruction->operation == DISCOUNT) return float_bytes(instruction);
    return column->row_bytes;
}

/* Returns how many steps an n-step sum covers from a row: `limit`, or fewer at the episode's end.
 */
INLINE i64 steps_taken(const Instruction *instruction, const RowInfo *row_info) {
    i64 available = instruction->takes_last ? row_info->to_last + 1 : row_info->steps_left;
    return min64(available, instruction->limit);
}

/* Returns the largest offset from a row that an instruction may read at. */
INLINE i64 last_offset(const Instruction *instruction, const RowInfo *row_info) {
    return instruction->skips_final ? row_info->steps_left - 1 : row_info->to_last;
}

/* Carries out IS_PAD for one row of the batch. On a row that is padding itself, all frames are
 * false. */
INLINE void mark_padding(const Instruction *instruction, const RowInfo *row_info, char *output) {
    for (i64 frame = 0; frame < instruction->frame_count; frame++) {
        i64 offset = instruction->first + frame * instruction->stride;
        bool is_outside =
            offset < row_info->to_first || offset > last_offset(instruction, row_info);
        output[instruction->first_frame + frame] = row_info->flags & IS_REAL && is_outside;
    }
}

/* Returns the position that one frame is copied from. It is clamped to the row's episode. */
INLINE i64 position_of_frame(const Instruction *instruction, const RowInfo *row_info, i64 frame) {
    i64 start = instruction->shift;
    if (instruction->origin == FROM_GOAL) start += row_info->to_goal;
    /* A final row has no steps, so the row itself serves as the origin. */
    if (instruction->origin == FROM_STEPS)
        start = max64(start + steps_taken(instruction, row_info) - 1, 0);
    start = clamp(start, row_info->to_first, row_info->to_last);
    i64 offset = start + instruction->first + frame * instruction->stride;
    return row_info->position +
           max64(min64(offset, last_offset(instruction, row_info)), row_info->to_first);
}

INLINE double load_float(const char *values, i64 i, bool is_double) {
    return is_double ? ((const double *)values)[i] : ((const float *)values)[i];
}

INLINE void store_float(char *values, i64 i, bool is_double, double value) {
    if (is_double)
        ((double *)values)[i] = value;
    else
        ((float *)values)[i] = value;
}

/* Carries out SUM for one row of the batch, separately for each number of the reward. The row's own
 * reward is at `first_slot`, in a ring of `slots`. Padding gets zeros. A final row's reward, which
 * may be NaN, is never read. */
INLINE void sum_rewards(const Column *rewards, i64 first_slot, i64 slots,
                        const Instruction *instruction, const RowInfo *row_info, double gamma,
                        char *output) {
    i64 steps = row_info->flags & IS_REAL ? steps_taken(instruction, row_info) : 0;
    bool is_double = instruction->is_double;
    i64 numbers =
        is_double ? rewards->row_bytes / sizeof(double) : rewards->row_bytes / sizeof(float);
    for (i64 number = 0; number < numbers; number++) {
        double sum = 0;
        double discount = 1;
        i64 slot = first_slot;
        for (i64 step = 0; step < steps; step++) {
            sum += discount * load_float(at_slot(rewards, row_info->env, slot), number, is_double);
            discount *= gamma;
            slot = slot + 1 < slots ? slot + 1 : 0;
        }
        store_float(output, number, is_double, sum);
    }
}

/* Returns gamma ** steps for one row of the batch. It is 0 on padding, on a final row, and if the
 * steps end in a termination. */
INLINE double discount_of(const Instruction *instruction, const RowInfo *row_info, double gamma) {
    i64 steps = steps_taken(instruction, row_info);
    bool has_terminated = row_info->flags & ENDS_TERMINATED && steps == row_info->steps_left;
    return row_info->flags & IS_REAL && steps && !has_terminated ? integer_pow(gamma, steps) : 0;
}
