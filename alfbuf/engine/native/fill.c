/* Filling a batch's spans and outputs, and gathering given rows. Nothing here takes the lock. */
#include "batch.h"

/* Outputs are filled a block of rows at a time, so that a frame which several need is read once. */
enum { ROWS_AHEAD = 32, REWARDS_AHEAD = 5, BLOCK_BYTES = 1 << 19, ABREAST = 64 };

/* A row's tag says where its episode's start is noted, and that says where its last tags are. For
 * an env's newest episode, the cursors say it all.
 * This must be inlined, since GCC drops a call to a function that only prefetches. */
INLINE void ask_for_extents(const Index *index, const Pick *picks, i64 count) {
    Pick older[ABREAST], *end = older;
    for (const Pick *pick = picks; pick < picks + count; pick++) {
        *end = (Pick){pick->env, pick->position};
        end += pick->position < *cursor(index, OPENED_AT, pick->env);
    }
    for (const Pick *pick = older; pick < end; pick++)
        __builtin_prefetch(tag_of(index, pick->env, pick->position));
    for (const Pick *pick = picks; pick < picks + count; pick++)
        for (int which = 0; which < CURSORS; which++)
            __builtin_prefetch(cursor(index, which, pick->env));
    for (const Pick *pick = older; pick < end; pick++) {
        i64 episode = episode_of(index, pick->env, pick->position);
        __builtin_prefetch(start_of(index, pick->env, episode));
        __builtin_prefetch(start_of(index, pick->env, episode + 1));
    }
    for (const Pick *pick = older; pick < end; pick++) {
        i64 stop = bounds_of(index, pick->env, pick->position).stop;
        __builtin_prefetch(tag_of(index, pick->env, stop - 1));
        __builtin_prefetch(tag_of(index, pick->env, stop - 2));
    }
}

VECTORISED void locate_samples(const Batch *batch, const Index index, const i64 *edits, i64 from,
                               i64 to) {
    const Program *program = batch->program;
    const Window window = program->window;
    const Relabelling relabelling = program->relabelling;
    const Pick *picks = batch->picks;
    Span *spans = batch->spans + from * batch->width;
    bool is_step = batch->width == 1;
    BEGIN_RECHECKED_READS;
    for (i64 at = from; at < to; at++, spans += window.burn_in + window.length) {
        if (index.tags.base && (at - from) % ABREAST == 0)
            ask_for_extents(&index, picks + at, least(ABREAST, to - at));
        /* The first call is compiled for single steps, with no loop. */
        if (is_step)
            locate(&index, (Window){1, .final_rows = window.final_rows}, &picks[at],
                   edits[picks[at].env], spans);
        else locate(&index, window, &picks[at], edits[picks[at].env], spans);
        if (relabelling.count)
            choose_goal(relabelling, batch->settings[program->fraction], window, picks[at].seed,
                        spans);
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
bool pieces_fit(const Batch *batch, PyObject *arrays) {
    const Program *program = batch->program;
    for (i64 at = 0; at < program->piece_count; at++) {
        const Piece *piece = &program->pieces[at];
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

static void copy_pieces(const Batch *batch, const Piece *pieces, Place *places, int count) {
    if (batch->store->stretches) unroll_places(batch->store, places, count);
    for (const Piece *piece = pieces; piece < pieces + pieces->alike; piece++) {
        Column column = batch->store->columns[piece->leaf];
        if (piece->operation == SCALE) scale_out(batch, piece, places, count);
        else copy_out(column, batch->outputs[piece->output], places, count);
    }
}

/* Fills some pieces that read at the same places. */
VECTORISED static void fill_copies(const Batch *batch, const Piece *pieces, i64 from, i64 to) {
    const Index index = batch->store->index;
    const Piece piece = *pieces;
    const Span *spans = batch->spans;
    Place places[MOST_PLACES];
    int count = 0;
    for (i64 at = from; at < to; at++) {
        const Span span = spans[at];
        for (i64 frame = 0; frame < piece.count && (span.marks & piece.mask) == piece.wanted;
             frame++) {
            if (count == MOST_PLACES) copy_pieces(batch, pieces, places, count), count = 0;
            i64 slot = span.marks & IS_REAL || piece.reads_padding
                           ? slot_of(&index, position_of_frame(&piece, &span, frame))
                           : -1;
            places[count++] =
                (Place){span.env, slot, at * piece.frames + piece.first_frame + frame};
        }
    }
    copy_pieces(batch, pieces, places, count);
}

static void fill_returns(const Batch *batch, const Piece piece, i64 from, i64 to) {
    const Index index = batch->store->index;
    const Column column = batch->store->columns[piece.leaf];
    const Stretch *stretches = batch->store->stretches;
    const Span *spans = batch->spans;
    char *outputs = batch->outputs[piece.output];
    double gamma = batch->settings[piece.gamma];
    i64 steps_ahead = piece.operation == SUM ? least(piece.limit, REWARDS_AHEAD) : 0;
    for (i64 at = from - ROWS_AHEAD; at < to; at++) {
        const Span *coming = &spans[least(at + ROWS_AHEAD, to - 1)];
        if (stretches)
            __builtin_prefetch(stored_row(batch->store, piece.leaf, coming->env, coming->position));
        for (i64 step = 0; !stretches && step < steps_ahead; step++)
            __builtin_prefetch(row_of(&index, &column, coming->env, coming->position + step));
        if (at < from) continue;
        char *output = outputs + at * frame_bytes(&piece, &column);
        if (piece.operation == DISCOUNT) {
            store_real(output, 0, piece.is_double, discount_of(&piece, &spans[at], gamma));
        } else if (stretches) { /* Each env's stretch serves as its ring. */
            const Stretch own = stretches[spans[at].env];
            Column rewards = column;
            rewards.base = at_slot(&column, 0, own.first);
            sum_rewards(&rewards, row_in(own, spans[at].position), own.count, &piece, &spans[at],
                        gamma, output);
        } else {
            sum_rewards(&column, slot_of(&index, spans[at].position), index.max_length, &piece,
                        &spans[at], gamma, output);
        }
    }
}

void fill_samples(const void *job, int64_t first_sample, int64_t stop_sample) {
    const Batch *batch = job;
    const Program *program = batch->program;
    i64 block = clamp(BLOCK_BYTES / most(program->row_bytes, 1), 1, MOST_PLACES);
    BEGIN_RECHECKED_READS;
    for (i64 from = first_sample * batch->width, to; from < stop_sample * batch->width; from = to) {
        to = least(from + block, stop_sample * batch->width);
        for (const Piece *piece = program->pieces; piece < program->pieces + program->piece_count;
             piece += piece->alike) {
            if (piece->operation == COPY || piece->operation == SCALE)
                fill_copies(batch, piece, from, to);
            else if (piece->operation != IS_PAD) fill_returns(batch, *piece, from, to);
            else
                for (i64 at = from; at < to; at++)
                    mark_padding(piece, &batch->spans[at],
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
