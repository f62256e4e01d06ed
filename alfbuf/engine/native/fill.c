/* Filling a batch's row infos and outputs, and gathering rows that a caller names. Nothing here
 * takes the lock, so what it reads has to be rechecked. */
#include "batch.h"

enum {
    /* Outputs are filled for about this many bytes of the batch at a time. So a frame that several
       outputs need is still in the cache when the second of them reads it. */
    BYTES_AT_ONCE = 1 << 19,
    ROWS_AHEAD = 32,   /* how many rows of the batch ahead rewards are prefetched */
    REWARDS_AHEAD = 5, /* the most rewards that are prefetched for one row */
    INTERLEAVED = 64,  /* how many anchors' episodes are prefetched together */
};

/* Prefetches what `episode_with_ending` will read for up to INTERLEAVED anchors. In an env's newest
 * episode, the cursors are enough. For an older one, each read depends on the one before: the row's
 * tag, then the episode's start and the next one's, and then the episode's last tags. So each of
 * those has a loop of its own.
 *
 * This must be inlined, since GCC drops a call to a function that only prefetches.
 */
INLINE void prefetch_episodes(const Index *index, const AnchorInfo *anchors, i64 count) {
    struct {
        i64 env;
        i64 position;
    } older[INTERLEAVED];
    i64 older_count = 0;
    for (i64 i = 0; i < count; i++) {
        /* Each is copied, and counted only if it is in an older episode, to avoid a branch. */
        older[older_count].env = anchors[i].env;
        older[older_count].position = anchors[i].position;
        older_count += anchors[i].position < *cursor(index, OPENED_AT, anchors[i].env);
    }
    for (i64 i = 0; i < older_count; i++)
        __builtin_prefetch(tag_entry(index, older[i].env, older[i].position));
    for (i64 i = 0; i < count; i++)
        for (int which = 0; which < CURSORS; which++)
            __builtin_prefetch(cursor(index, which, anchors[i].env));
    for (i64 i = 0; i < older_count; i++) {
        i64 episode = episode_of(index, older[i].env, older[i].position);
        __builtin_prefetch(episode_start_entry(index, older[i].env, episode));
        __builtin_prefetch(episode_start_entry(index, older[i].env, episode + 1));
    }
    for (i64 i = 0; i < older_count; i++) {
        i64 stop = episode_bounds(index, older[i].env, older[i].position).stop;
        __builtin_prefetch(tag_entry(index, older[i].env, stop - 1));
        __builtin_prefetch(tag_entry(index, older[i].env, stop - 2));
    }
}

/* Fills the row infos of the samples from `from` up to `to`, and chooses their goals. `index` and
 * `edits` are either the store's own, under the lock, or a snapshot of them. */
VECTORISED void describe_samples(const Batch *batch, const Index index, const i64 *edits, i64 from,
                                 i64 to) {
    const PreparedPlan *prepared = batch->prepared;
    const Window window = prepared->window;
    const Window one_step = {.length = 1, .final_rows = window.final_rows};
    const Relabelling relabelling = prepared->relabelling;
    const AnchorInfo *anchors = batch->anchor_infos;
    const i64 window_rows = batch->window_rows;
    RowInfo *row_infos = batch->row_infos + from * window_rows;
    BEGIN_RECHECKED_READS;
    for (i64 sample = from; sample < to; sample++) {
        const AnchorInfo *anchor = &anchors[sample];
        if (has_episodes(&index) && (sample - from) % INTERLEAVED == 0)
            prefetch_episodes(&index, anchor, min64(INTERLEAVED, to - sample));
        /* With a window that the compiler knows, the first call is compiled without its loop. */
        if (window_rows == 1)
            describe_window(&index, one_step, anchor, edits[anchor->env], row_infos);
        else
            describe_window(&index, window, anchor, edits[anchor->env], row_infos);
        if (relabelling.count)
            choose_goal(relabelling, batch->settings[prepared->fraction_setting], window,
                        anchor->seed, row_infos);
        row_infos += window_rows;
    }
    END_RECHECKED_READS;
}

/* Sets a ShapeError for an output, and returns false. */
static bool refuse_output(i64 output) {
    set_alfbuf_error("ShapeError", "output %lld does not have the size of what is read for it",
                     output);
    return false;
}

/* Returns whether `arrays[output]` is contiguous, and has exactly the size of `count` items of
 * `item_bytes`. If not, an exception is set. */
static bool output_fits(PyObject *arrays, i64 output, i64 count, i64 item_bytes) {
    i64 needed;
    bool fits = output < Py_SIZE(arrays) && !__builtin_mul_overflow(count, item_bytes, &needed) &&
                array_bytes(PySequence_Fast_GET_ITEM(arrays, output)) == needed;
    return fits ? true : refuse_output(output);
}

/* Returns whether every instruction stays inside its output. If not, an exception is set. The
 * functions below trust the instructions, so this is checked before anything is drawn. */
bool instructions_fit(const Batch *batch, PyObject *arrays) {
    const PreparedPlan *prepared = batch->prepared;
    for (i64 i = 0; i < prepared->instruction_count; i++) {
        const Instruction *instruction = &prepared->instructions[i];
        if (instruction->first_frame + instruction->frame_count > instruction->frames)
            return refuse_output(instruction->output);
        const Column *column = &batch->store->columns[instruction->leaf];
        i64 row_bytes = instruction->frames * frame_bytes(instruction, column);
        if (!output_fits(arrays, instruction->output, batch->count * batch->window_rows, row_bytes))
            return false;
    }
    return true;
}

/* Replaces the ring slots in `copies` by indices into the store's unrolled columns, whose
 * `env_stride` is 0. A row that those columns lack gets NO_SLOT. */
static void unroll_slots(const Store *store, RowCopy *copies, int count) {
    const Index index = store->index;
    for (RowCopy *copy = copies; copy < copies + count; copy++) {
        const UnrolledRange range = store->unrolled[copy->env];
        i64 offset = copy->slot - slot_of(&index, range.low);
        if (offset < 0) offset += index.max_length;
        bool is_stored = copy->slot != NO_SLOT && offset < range.count;
        copy->slot = is_stored ? range.first + offset : NO_SLOT;
    }
}

/* Makes the same row copies for each instruction of a group, from its leaf to its output. */
static void copy_for_group(const Batch *batch, const Instruction *group, RowCopy *copies,
                           int count) {
    if (batch->store->unrolled) unroll_slots(batch->store, copies, count);
    for (i64 i = 0; i < group->group_size; i++) {
        const Instruction *instruction = &group[i];
        if (instruction->operation == SCALE)
            scale_out(batch, instruction, copies, count);
        else
            copy_out(batch->store->columns[instruction->leaf], batch->outputs[instruction->output],
                     copies, count);
    }
}

/* Carries out a group of COPY and SCALE instructions, for the batch's rows from `from` up to `to`.
 * They all read at the same positions, so those are worked out only once. */
VECTORISED static void fill_copies(const Batch *batch, const Instruction *group, i64 from, i64 to) {
    const Index index = batch->store->index;
    const Instruction instruction = group[0];
    const RowInfo *row_infos = batch->row_infos;
    RowCopy copies[MOST_ROW_COPIES];
    int count = 0;
    for (i64 row = from; row < to; row++) {
        const RowInfo row_info = row_infos[row];
        if ((row_info.flags & instruction.flag_mask) != instruction.wanted_flags) continue;
        for (i64 frame = 0; frame < instruction.frame_count; frame++) {
            if (count == MOST_ROW_COPIES) {
                copy_for_group(batch, group, copies, count);
                count = 0;
            }
            i64 slot = NO_SLOT;
            if (row_info.flags & IS_REAL || instruction.reads_padding)
                slot = slot_of(&index, position_of_frame(&instruction, &row_info, frame));
            copies[count++] = (RowCopy){
                .env = row_info.env,
                .slot = slot,
                .flat_index = row * instruction.frames + instruction.first_frame + frame,
            };
        }
    }
    copy_for_group(batch, group, copies, count);
}

/* Carries out a SUM for the batch's rows from `from` up to `to`. */
static void fill_sums(const Batch *batch, const Instruction instruction, i64 from, i64 to) {
    const Index index = batch->store->index;
    const Column column = batch->store->columns[instruction.leaf];
    const UnrolledRange *unrolled = batch->store->unrolled;
    const RowInfo *row_infos = batch->row_infos;
    char *outputs = batch->outputs[instruction.output];
    double gamma = batch->settings[instruction.gamma];
    i64 steps_ahead = min64(instruction.limit, REWARDS_AHEAD);
    /* The first ROWS_AHEAD rounds only prefetch. */
    for (i64 row = from - ROWS_AHEAD; row < to; row++) {
        const RowInfo *later = &row_infos[min64(row + ROWS_AHEAD, to - 1)];
        if (unrolled) {
            __builtin_prefetch(
                stored_row(batch->store, instruction.leaf, later->env, later->position));
        } else {
            for (i64 step = 0; step < steps_ahead; step++)
                __builtin_prefetch(row_of(&index, &column, later->env, later->position + step));
        }
        if (row < from) continue;

        const RowInfo *row_info = &row_infos[row];
        char *output = outputs + row * column.row_bytes;
        if (unrolled) {
            /* The env's range of the unrolled column serves as its ring. */
            const UnrolledRange range = unrolled[row_info->env];
            Column rewards = column;
            rewards.base = at_slot(&column, 0, range.first);
            sum_rewards(&rewards, nearest_item(range, row_info->position), range.count,
                        &instruction, row_info, gamma, output);
        } else {
            sum_rewards(&column, slot_of(&index, row_info->position), index.max_length,
                        &instruction, row_info, gamma, output);
        }
    }
}

/* Carries out a DISCOUNT for the batch's rows from `from` up to `to`. */
static void fill_discounts(const Batch *batch, const Instruction instruction, i64 from, i64 to) {
    const RowInfo *row_infos = batch->row_infos;
    char *outputs = batch->outputs[instruction.output];
    double gamma = batch->settings[instruction.gamma];
    for (i64 row = from; row < to; row++)
        store_float(outputs, row, instruction.is_double,
                    discount_of(&instruction, &row_infos[row], gamma));
}

/* Carries out an IS_PAD for the batch's rows from `from` up to `to`. */
static void fill_padding_flags(const Batch *batch, const Instruction instruction, i64 from,
                               i64 to) {
    char *outputs = batch->outputs[instruction.output];
    for (i64 row = from; row < to; row++)
        mark_padding(&instruction, &batch->row_infos[row], outputs + row * instruction.frames);
}

/* Carries out all the plan's instructions for the batch's rows from `from` up to `to`. */
static void fill_rows(const Batch *batch, i64 from, i64 to) {
    const PreparedPlan *prepared = batch->prepared;
    for (i64 i = 0; i < prepared->instruction_count; i += prepared->instructions[i].group_size) {
        const Instruction *instruction = &prepared->instructions[i];
        if (instruction->operation == SUM)
            fill_sums(batch, *instruction, from, to);
        else if (instruction->operation == DISCOUNT)
            fill_discounts(batch, *instruction, from, to);
        else if (instruction->operation == IS_PAD)
            fill_padding_flags(batch, *instruction, from, to);
        else
            fill_copies(batch, instruction, from, to);
    }
}

/* Fills the outputs for some samples of a Batch, whose row infos are filled. It needs no GIL. */
void fill_samples(const void *job, int64_t first_sample, int64_t stop_sample) {
    const Batch *batch = job;
    i64 rows_at_once =
        clamp(BYTES_AT_ONCE / max64(batch->prepared->row_bytes, 1), 1, MOST_ROW_COPIES);
    i64 stop_row = stop_sample * batch->window_rows;
    BEGIN_RECHECKED_READS;
    for (i64 row = first_sample * batch->window_rows; row < stop_row; row += rows_at_once)
        fill_rows(batch, row, min64(row + rows_at_once, stop_row));
    END_RECHECKED_READS;
}

/* A copy of some leaves, at rows that the caller names, with one output for each leaf. */
typedef struct {
    const Store *store;
    const i64 *leaves;
    i64 leaf_count;
    GivenRows rows;
    char **outputs;
} Gather;

/* Copies the rows of a Gather from `from` up to `to`, counted through all its envs. */
static void gather_rows(const void *job, int64_t from, int64_t to) {
    const Gather *gather = job;
    const Store *store = gather->store;
    const Index index = store->index;
    const GivenRows rows = gather->rows;
    RowCopy copies[MOST_ROW_COPIES];
    /* These two are counted along, which saves a division for each row. */
    i64 env_index = from / rows.rows_per_env;
    i64 left_in_env = rows.rows_per_env - from % rows.rows_per_env;
    BEGIN_RECHECKED_READS;
    for (i64 first = from; first < to; first += MOST_ROW_COPIES) {
        int count = min64(to - first, MOST_ROW_COPIES);
        for (int i = 0; i < count; i++) {
            i64 position = rows.positions[first + i];
            copies[i] = (RowCopy){
                .env = rows.envs[env_index],
                .slot = position < 0 ? NO_SLOT : slot_of(&index, position),
                .flat_index = first + i,
            };
            left_in_env--;
            if (!left_in_env) {
                env_index++;
                left_in_env = rows.rows_per_env;
            }
        }
        if (store->unrolled) unroll_slots(store, copies, count);
        for (i64 i = 0; i < gather->leaf_count; i++)
            copy_out(store->columns[gather->leaves[i]], gather->outputs[i], copies, count);
    }
    END_RECHECKED_READS;
}

/* Copies some leaves at the given rows. Returns whether the copies passed the recheck, which is
 * made only if `edits` is not None. */
int call_copy_rows(Binding *binding, Scratch *scratch, PyObject *leaf_list, PyObject *env_ids,
                   PyObject *positions, PyObject *outputs, PyObject *edits) {
    const Store *store = &binding->store;
    LeadingAxes leaf_axis = {.count = 1, .sizes = {UNKNOWN}};
    const i64 *leaves = read_leaf_copy(scratch, leaf_list, &INT64_FORMAT, &leaf_axis);
    i64 env_count = array_size(env_ids);
    i64 row_count = array_size(positions);
    i64 *envs = scratch_alloc(scratch, env_count, sizeof(i64));
    char **output_data = output_pointers(scratch, outputs);
    if (!leaves || !envs || !output_data) return RAISED;
    if (!row_count) return true;

    /* The ids are copied, so that no other thread can change them after they are checked. */
    memcpy(envs, array_data(env_ids), env_count * sizeof(i64));
    if (!are_envs(&store->index, envs, env_count)) {
        PyErr_SetString(PyExc_IndexError, "no such env");
        return RAISED;
    }
    Gather gather = {
        .store = store,
        .leaves = leaves,
        .leaf_count = leaf_axis.sizes[0],
        .rows = {.envs = envs,
                 .positions = array_data(positions),
                 .env_count = env_count,
                 .rows_per_env = row_count / env_count},
        .outputs = output_data,
    };
    i64 bytes = 0;
    for (i64 i = 0; i < gather.leaf_count; i++) {
        i64 row_bytes = store->columns[leaves[i]].row_bytes;
        if (!output_fits(outputs, i, row_count, row_bytes)) return RAISED;
        bytes += row_count * row_bytes;
    }
    run_job(gather_rows, &gather, row_count, bytes);
    return edits == Py_None || are_intact(store, gather.rows, array_data(edits));
}
