/* What one row of a batch holds. A plan's nodes are flattened to pieces by instructions.py, and
 * reading.py says the same of the nodes. */
#pragma once

#include "power.h"
#include "row_infos.h"

enum { COPY, SUM, DISCOUNT, IS_PAD, SCALE };
enum { FROM_HERE, FROM_STEPS, FROM_GOAL };

/* A part of one output's row. It is on the spans whose marks, masked by `mask`, equal `wanted`. */
typedef struct {
    i64 operation, output, leaf, is_double;
    i64 first_number, number_count; /* SCALE is a COPY that these numbers of the statistics scale */
    double *fixed; /* or, in their place: a clip, and then the means, stds and inverses of those */
    i64 alike;     /* how many pieces, from this one on, agree in all the fields below */
    i64 mask, wanted;
    i64 reads_padding;        /* whether padding gets its anchor's values, and not zeros */
    i64 frames, first_frame;  /* how many the output has in a row, and where the piece's begin */
    i64 origin, shift;        /* COPY starts `shift` rows on from the origin, */
    i64 first, stride, count; /* and takes `count` frames, at offsets from there. */
    i64 skips_final;          /* whether those stop before a final row */
    i64 limit, takes_last, gamma; /* As in Steps; `gamma` is the index of a setting. */
} Instruction;

/* The size of one frame of the piece's output, given the column of its leaf. */
INLINE i64 frame_bytes(const Instruction *piece, const Column *column) {
    if (piece->operation == IS_PAD) return 1;
    if (piece->operation == SCALE) return piece->number_count * (4 << piece->is_double);
    return piece->operation == DISCOUNT ? 4 << piece->is_double : column->row_bytes;
}

INLINE i64 steps_taken(const Instruction *piece, const RowInfo *row_info) {
    return least(piece->takes_last ? row_info->to_last + 1 : row_info->steps_left, piece->limit);
}

INLINE i64 last_offset(const Instruction *piece, const RowInfo *row_info) {
    return piece->skips_final ? row_info->steps_left - 1 : row_info->to_last;
}

INLINE void mark_padding(const Instruction *piece, const RowInfo *row_info, char *row) {
    for (i64 frame = 0, offset = piece->first; frame < piece->count; offset += piece->stride)
        row[piece->first_frame + frame++] =
            row_info->marks & IS_REAL &&
            (offset < row_info->to_first || offset > last_offset(piece, row_info));
}

/* Offsets stop at the edges of the row's episode. */
INLINE i64 position_of_frame(const Instruction *piece, const RowInfo *row_info, i64 frame) {
    i64 start = piece->shift;
    if (piece->origin == FROM_GOAL) start += row_info->to_goal;
    /* A final row has no last step, and stands in for it. */
    if (piece->origin == FROM_STEPS) start = most(start + steps_taken(piece, row_info) - 1, 0);
    start = clamp(start, row_info->to_first, row_info->to_last);
    i64 offset = start + piece->first + frame * piece->stride;
    return row_info->position +
           most(least(offset, last_offset(piece, row_info)), row_info->to_first);
}

INLINE double load_real(const char *values, i64 at, bool is_double) {
    return is_double ? ((const double *)values)[at] : ((const float *)values)[at];
}

INLINE void store_real(char *values, i64 at, bool is_double, double value) {
    if (is_double)
        ((double *)values)[at] = value;
    else
        ((float *)values)[at] = value;
}

/* Padding gets zeros. A final row's reward, which may be NaN, is never read. The span's own reward
 * is at `first_slot`, among the `slots` that its env has. */
INLINE void sum_rewards(const Column *rewards, i64 first_slot, i64 slots, const Instruction *piece,
                        const RowInfo *row_info, double gamma, char *output) {
    i64 steps = row_info->marks & IS_REAL ? steps_taken(piece, row_info) : 0;
    for (i64 at = 0; at < rewards->row_bytes >> (2 + piece->is_double); at++) {
        double sum = 0, weight = 1;
        for (i64 step = 0, slot = first_slot; step < steps; step++) {
            sum += weight * load_real(at_slot(rewards, row_info->env, slot), at, piece->is_double);
            weight *= gamma, slot = slot + 1 < slots ? slot + 1 : 0;
        }
        store_real(output, at, piece->is_double, sum);
    }
}

INLINE double discount_of(const Instruction *piece, const RowInfo *row_info, double gamma) {
    i64 steps = steps_taken(piece, row_info);
    bool has_terminated = row_info->marks & ENDS_TERMINATED && steps == row_info->steps_left;
    return row_info->marks & IS_REAL && steps && !has_terminated ? whole_power(gamma, steps) : 0;
}
