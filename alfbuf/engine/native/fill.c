/* Filling a batch's spans and outputs, and gathering given rows. Nothing here takes the lock. */
#include "batch.h"

/* Outputs are filled a block of rows at a time, so that a frame which several need is read once. */
enum { ROWS_AHEAD = 32, REWARDS_AHEAD = 5, BLOCK_BYTES = 1 << 19, ABREAST = 64 };

/* A row's tag says where its episode's start is noted, and that says where its last tags are. For
 * an env's newest episode, the cursors say it all.
 * This must be inlined, since GCC drops a call to a function that only prefetches. */
INLINE void ask_for_extents(const Index *index, const AnchorInfo *anchor_infos, i64 count) {
    AnchorInfo older[ABREAST], *end = older;
    for (const AnchorInfo *anchor_info = anchor_infos; anchor_info < anchor_infos + count;
         anchor_info++) {
        *end = (AnchorInfo){anchor_info->env, anchor_info->position};
        end += anchor_info->position < *cursor(index, OPENED_AT, anchor_info->env);
    }
    for (const AnchorInfo *anchor_info = older; anchor_info < end; anchor_info++)
        __builtin_prefetch(tag_of(index, anchor_info->env, anchor_info->position));
    for (const AnchorInfo *anchor_info = anchor_infos; anchor_info < anchor_infos + count;
         anchor_info++)
        for (int which = 0; which < CURSORS; which++)
            __builtin_prefetch(cursor(index, which, anchor_info->env));
    for (const AnchorInfo *anchor_info = older; anchor_info < end; anchor_info++) {
        i64 episode = episode_of(index, anchor_info->env, anchor_info->position);
        __builtin_prefetch(start_of(index, anchor_info->env, episode));
        __builtin_prefetch(start_of(index, anchor_info->env, episode + 1));
    }
    for (const AnchorInfo *anchor_info = older; anchor_info < end; anchor_info++) {
        i64 stop = bounds_of(index, anchor_info->env, anchor_info->position).stop;
        __builtin_prefetch(tag_of(index, anchor_info->env, stop - 1));
        __builtin_prefetch(tag_of(index, anchor_info->env, stop - 2));
    }
}

VECTORISED void locate_samples(const Batch *batch, const Index index, const i64 *edits, i64 from,
                               i64 to) {
    const PreparedPlan *prepared = batch->prepared;
    const Window window = prepared->window;
    const Relabelling relabelling = prepared->relabelling;
    const AnchorInfo *anchor_infos = batch->anchor_infos;
    RowInfo *row_infos = batch->row_infos + from * batch->width;
    bool is_step = batch->width == 1;
    BEGIN_RECHECKED_READS;
    for (i64 at = from; at < to; at++, row_infos += window.burn_in + window.length) {
        if (index.tags.base && (at - from) % ABREAST == 0)
            ask_for_extents(&index, anchor_infos + at, least(ABREAST, to - at));
        /* The first call is compiled for single steps, with no loop. */
        if (is_step)
            locate(&index, (Window){1, .final_rows = window.final_rows}, &anchor_infos[at],
                   edits[anchor_infos[at].env], row_infos);
        else
            locate(&index, window, &anchor_infos[at], edits[anchor_infos[at].env], row_infos);
        if (relabelling.count)
            choose_goal(relabelling, batch->settings[prepared->fraction], window,
                        anchor_infos[at].seed, row_infos);
    }
    END_RECHECKED_READS;
}

/* Sets a ShapeError, and gives false. */
static bool refuse_output(i64 output) {
    PyObject *kind = import_attribute("alfbuf.errors", "ShapeError");
    if (kind)
        PyErr_Format(kind, "output %lld does not have the size of what is read for it", output);
    Py_XDECREF(kind);
    return false;
}

/* Whether one of `arrays` is exactly `count` items of `item_bytes`. If not, an exception is set. */
static bool output_fits(PyObject *arrays, i64 output, i64 count, i64 item_bytes) {
    if (output >= Py_SIZE(arrays)) return refuse_output(output);
    i64 bytes = array_bytes(PySequence_Fast_GET_ITEM(arrays, output));
    i64 needed;
    if (__builtin_mul_overflow(count, item_bytes, &needed)) return refuse_output(output);
    return bytes == needed || refuse_output(output);
}

/* The fills below trust the pieces, so each is held against its output before anything is drawn. */
bool instructions_fit(const Batch *batch, PyObject *arrays) {
    const PreparedPlan *prepared = batch->prepared;
    for (i64 at = 0; at < prepared->instruction_count; at++) {
        const Instruction *piece = &prepared->instructions[at];
        if (piece->first_frame + piece->count > piece->frames) return refuse_output(piece->output);
        i64 row_bytes = piece->frames * frame_bytes(piece, &batch->store->columns[piece->leaf]);
        if (!output_fits(arrays, piece->output, batch->count * batch->width, row_bytes))
            return false;
    }
    return true;
}

/* Gives places in rings the slots that they have in unrolled columns, whose `env_stride` is 0. A
 * row that those lack reads as zeros. */
static void unroll_places(const Store *store, Place *places, int count) {
    const Index index = store->index;
    for (Place *place = places; place < places + count; place++) {
        const Stretch stretch = store->stretches[place->env];
        i64 row = place->slot - slot_of(&index, stretch.low);
        if (row < 0) row += index.max_length;
        place->slot = place->slot >= 0 && row < stretch.count ? stretch.first + row : -1;
    }
}

static void copy_instructions(const Batch *batch, const Instruction *instructions, Place *places,
                              int count) {
    if (batch->store->stretches) unroll_places(batch->store, places, count);
    for (const Instruction *piece = instructions; piece < instructions + instructions->alike;
         piece++) {
        Column column = batch->store->columns[piece->leaf];
        if (piece->operation == SCALE)
            scale_out(batch, piece, places, count);
        else
            copy_out(column, batch->outputs[piece->output], places, count);
    }
}

/* Fills some pieces that read at the same places. */
VECTORISED static void fill_copies(const Batch *batch, const Instruction *instructions, i64 from,
                                   i64 to) {
    const Index index = batch->store->index;
    const Instruction piece = *instructions;
    const RowInfo *row_infos = batch->row_infos;
    Place places[MOST_PLACES];
    int count = 0;
    for (i64 at = from; at < to; at++) {
        const RowInfo row_info = row_infos[at];
        for (i64 frame = 0; frame < piece.count && (row_info.marks & piece.mask) == piece.wanted;
             frame++) {
            if (count == MOST_PLACES)
                copy_instructions(batch, instructions, places, count), count = 0;
            i64 slot = row_info.marks & IS_REAL || piece.reads_padding
                           ? slot_of(&index, position_of_frame(&piece, &row_info, frame))
                           : -1;
            places[count++] =
                (Place){row_info.env, slot, at * piece.frames + piece.first_frame + frame};
        }
    }
    copy_instructions(batch, instructions, places, count);
}

static void fill_returns(const Batch *batch, const Instruction piece, i64 from, i64 to) {
    const Index index = batch->store->index;
    const Column column = batch->store->columns[piece.leaf];
    const Stretch *stretches = batch->store->stretches;
    const RowInfo *row_infos = batch->row_infos;
    char *outputs = batch->outputs[piece.output];
    double gamma = batch->settings[piece.gamma];
    i64 steps_ahead = piece.operation == SUM ? least(piece.limit, REWARDS_AHEAD) : 0;
    for (i64 at = from - ROWS_AHEAD; at < to; at++) {
        const RowInfo *coming = &row_infos[least(at + ROWS_AHEAD, to - 1)];
        if (stretches)
            __builtin_prefetch(stored_row(batch->store, piece.leaf, coming->env, coming->position));
        for (i64 step = 0; !stretches && step < steps_ahead; step++)
            __builtin_prefetch(row_of(&index, &column, coming->env, coming->position + step));
        if (at < from) continue;
        char *output = outputs + at * frame_bytes(&piece, &column);
        if (piece.operation == DISCOUNT) {
            store_real(output, 0, piece.is_double, discount_of(&piece, &row_infos[at], gamma));
        } else if (stretches) { /* Each env's stretch serves as its ring. */
            const Stretch own = stretches[row_infos[at].env];
            Column rewards = column;
            rewards.base = at_slot(&column, 0, own.first);
            sum_rewards(&rewards, row_in(own, row_infos[at].position), own.count, &piece,
                        &row_infos[at], gamma, output);
        } else {
            sum_rewards(&column, slot_of(&index, row_infos[at].position), index.max_length, &piece,
                        &row_infos[at], gamma, output);
        }
    }
}

void fill_samples(const void *job, int64_t first_sample, int64_t stop_sample) {
    const Batch *batch = job;
    const PreparedPlan *prepared = batch->prepared;
    i64 block = clamp(BLOCK_BYTES / most(prepared->row_bytes, 1), 1, MOST_PLACES);
    BEGIN_RECHECKED_READS;
    for (i64 from = first_sample * batch->width, to; from < stop_sample * batch->width; from = to) {
        to = least(from + block, stop_sample * batch->width);
        for (const Instruction *piece = prepared->instructions;
             piece < prepared->instructions + prepared->instruction_count; piece += piece->alike) {
            if (piece->operation == COPY || piece->operation == SCALE)
                fill_copies(batch, piece, from, to);
            else if (piece->operation != IS_PAD)
                fill_returns(batch, *piece, from, to);
            else
                for (i64 at = from; at < to; at++)
                    mark_padding(piece, &batch->row_infos[at],
                                 batch->outputs[piece->output] + at * piece->frames);
        }
    }
    END_RECHECKED_READS;
}

/* Some leaves at `width` positions in each of `count` envs. */
typedef struct {
    const Store *store;
    const i64 *leaves, *envs, *positions;
    i64 leaf_count, width;
    char **outputs;
} Gather;

static void gather_rows(const void *job, int64_t from, int64_t to) {
    const Gather *self = job;
    const Index index = self->store->index;
    Place places[MOST_PLACES];
    BEGIN_RECHECKED_READS;
    for (i64 env = from / self->width, left = self->width - from % self->width; from < to;) {
        int count = 0;
        for (; count < MOST_PLACES && from < to; from++) {
            i64 position = self->positions[from];
            i64 slot = position < 0 ? -1 : slot_of(&index, position);
            places[count++] = (Place){self->envs[env], slot, from};
            if (!--left) env++, left = self->width;
        }
        if (self->store->stretches) unroll_places(self->store, places, count);
        for (i64 at = 0; at < self->leaf_count; at++)
            copy_out(self->store->columns[self->leaves[at]], self->outputs[at], places, count);
    }
    END_RECHECKED_READS;
}

/* Gives whether the copies are intact. */
int gather(Engine *self, Scratch *scratch, PyObject *const *arguments) {
    const Store *store = &self->store;
    Outer leaves = {1, {-1}};
    Gather job = {store, copy_of_leaf(scratch, arguments[0], &INTEGER, &leaves)};
    i64 count = array_size(arguments[1]), rows = array_size(arguments[2]), bytes = 0;
    i64 *envs = scratch_take(scratch, count, sizeof(i64));
    if (!job.leaves || !envs || !(job.outputs = open_outputs(scratch, arguments[3]))) return -1;
    if (!rows) return true;
    job.envs = memcpy(envs, array_data(arguments[1]), count * sizeof(i64));
    job.positions = array_data(arguments[2]), job.leaf_count = leaves.sizes[0],
    job.width = rows / count;
    for (i64 at = 0; at < count; at++)
        if ((u64)envs[at] >= (u64)store->index.envs)
            return PyErr_SetString(PyExc_IndexError, "no such env"), -1;
    for (i64 at = 0; at < job.leaf_count; at++) {
        i64 row_bytes = store->columns[job.leaves[at]].row_bytes;
        if (!output_fits(arguments[3], at, rows, row_bytes)) return -1;
        bytes += rows * row_bytes;
    }
    run_in_parts(gather_rows, &job, rows, bytes);
    if (arguments[4] == Py_None) return true;
    return are_intact(store, envs, job.positions, array_data(arguments[4]), count, job.width);
}
