/* A batch: bring the views up to date, draw its anchors, and fill its outputs. */
#pragma once

#include "buffer.cuh"

/* Envs are drawn as an env's rows are: from a tree of their masses, one for each view and group. */
typedef struct {
    const Program *program;
    const Cache *caches[1 + MOST_SHARES];
    Levels levels;
    double *trees, *masses;
    unsigned char *all_ones;
    unsigned *arrivals; /* for each node of the trees, how many of its children are done */
    u64 *least_chances; /* for each group */
} Kind;

typedef struct {
    const Buffer *buffer;
    const Kind *kind;
    i64 is_deferred, size; /* the samples of each group */
    const i64 *given;      /* 0, or the env ids and then the positions to read at */
    Pick *picks;
    Span *spans;
    i64 *env_ids, *positions;
    float *probabilities, *weights;
    bool *mask, *is_first, *is_last;
    char *outputs[MOST_POINTERS];
} Sample;

INLINE i64 envs_per_group(const Sample *sample) {
    return sample->buffer->index.envs / sample->kind->program->groups;
}

/* In this view, tree number `which * groups + group` stands where an env would. */
INLINE View view_of_envs(const Sample *sample) {
    const Kind *kind = sample->kind;
    i64 slots = (envs_per_group(sample) + FANOUT - 1) & -FANOUT;
    View view = {&kind->levels, 0,     0,     kind->trees, kind->all_ones,
                 kind->masses,  slots, false, true};
    return view;
}

INLINE void forget(const View *view, i64 env) {
    view->low[env] = view->high[env] = 0;
    const Levels *levels = view->levels;
    for (i64 at = 0; view->has_tree && at < levels->starts[levels->count]; at++)
        *node_of(view, env, 0, at) = 0;
    for (i64 at = 0; view->has_tree && at < levels->starts[1]; at++) *bits_of(view, env, at) = 0;
}

/* The last thread to finish a node's children sums that node, and goes on to its parent. */
INLINE void climb(const Kind *kind, const View *envs, i64 tree, i64 node, i64 width) {
    for (i64 level = 0; level < envs->levels->count; level++) {
        node /= FANOUT;
        unsigned children = least(width - node * FANOUT, FANOUT);
        __threadfence();
        unsigned *arrivals = kind->arrivals + (node_of(envs, tree, level, node) - envs->trees);
        if (atomicInc(arrivals, children - 1) != children - 1) return;
        __threadfence();
        add_up(envs, tree, level, node);
        width = (width + FANOUT - 1) / FANOUT;
    }
}

/* One view for each `blockIdx.y`: that of all valid anchors, and then one for each share. */
KERNEL(survey, Sample) {
    const Buffer *buffer = call.buffer;
    const Program *program = call.kind->program;
    Control *control = buffer->control;
    const Cache *cache = call.kind->caches[blockIdx.y];
    if (is_first_thread() && call.size) control->key = next_call(buffer->generator);
    Rule rule = program->rule;
    if (blockIdx.y) rule.newest = control->settings[program->share_steps[blockIdx.y - 1]];
    Weighting by = {buffer->priorities};
    if (cache->weights) by.alpha = control->settings[0], by.eps = control->settings[1];
    Stamp now = {buffer->signals[LOADS] + 1, rule.newest, by.alpha, by.eps};
    View view = view_of(buffer, cache, &rule), envs = view_of_envs(&call);
    FOR_EACH (env, buffer->index.envs) {
        Stamp old = cache->stamps[env];
        if (old.loads != now.loads || old.newest != now.newest || old.alpha != now.alpha ||
            old.eps != now.eps)
            forget(&view, env), cache->stamps[env] = now;
        catch_up(&view, &buffer->index, &rule, by, env);
        i64 size = envs_per_group(&call), group = quotient(env, size);
        i64 tree = blockIdx.y * program->groups + group;
        call.kind->least_chances[group] = ~0ull;
        *weight_of(&envs, tree, env - group * size) = mass_of(&view, env);
        climb(call.kind, &envs, tree, env - group * size, size);
    }
}

INLINE i64 descend_fully(const View *view, i64 env, double *target) {
    i64 node = 0;
    for (i64 level = view->levels->count - 1; level >= 0; level--)
        node = descend(view, env, level, node, target);
    return node;
}

/* Sets the env, position and chance of a group's pick. Gives the kind of fault, or 0. */
INLINE int pick_anchor(const Sample *sample, i64 at, i64 group, Pick *pick) {
    const Buffer *buffer = sample->buffer;
    const Program *program = sample->kind->program;
    const Cache *const *caches = sample->kind->caches;
    const Index *index = &buffer->index;
    const double *settings = buffer->control->settings;
    View envs = view_of_envs(sample), all = view_of(buffer, caches[0], &program->rule);
    double masses[1 + MOST_SHARES], ratios[MOST_SHARES];
    for (i64 which = 0; which <= program->shares; which++) {
        masses[which] = mass_of(&envs, which * program->groups + group);
        if (which)
            ratios[which - 1] = masses[which] ? settings[program->share_ratios[which - 1]] : 0;
    }
    if (!masses[0]) return NO_ANCHOR;
    if (masses[0] < SMALLEST_MASS ||
        (all.weights && !is_admissible(*buffer->largest_priority, settings)))
        return BAD_WEIGHTS;
    if (sample->given) {
        pick->env = sample->given[at], pick->position = sample->given[sample->size + at];
        if (!is_anchor(&all, index, pick->env, pick->position)) return NOT_AN_ANCHOR;
    } else {
        u64 key = buffer->control->key;
        i64 which = share_of(ratios, program->shares, key, group, at - group * sample->size);
        View view = view_of(buffer, caches[which], &program->rule);
        double target = uniform(pick->seed, ANCHOR) * masses[which];
        i64 env = pick->env = group * envs_per_group(sample) +
                              descend_fully(&envs, which * program->groups + group, &target);
        pick->position = guess_anchor(&view, env, uniform(pick->seed, GUESS));
        if (view.weights || !is_anchor(&view, index, env, pick->position))
            pick->position = position_at(&view, index, env, descend_fully(&view, env, &target));
    }
    double weight = all.weights ? *weight_of(&all, pick->env, slot_of(index, pick->position)) : 1;
    pick->chance = weight / masses[0];
    for (i64 which = program->shares; which > 0; which--)
        pick->chance = mixed_chance(pick->chance, ratios[which - 1], masses[which],
                                    pick->position >= caches[which]->low[pick->env]);
    return 0;
}

/* A sample that cannot be drawn is all padding, at the position -1. */
KERNEL(draw, Sample) {
    const Buffer *buffer = call.buffer;
    const Program *program = call.kind->program;
    const Window window = program->window;
    i64 width = window.burn_in + window.length;
    FOR_EACH (at, program->groups * call.size) {
        i64 group = quotient(at, call.size);
        Pick pick = {0, 0, 0, 1, subkey(buffer->control->key, at)};
        Span *spans = call.spans + at * width;
        if (int fault = pick_anchor(&call, at, group, &pick)) {
            note_fault(buffer->control, call.is_deferred, fault, group);
            pick.env = 0, pick.position = -1, pick.chance = 0;
            for (i64 row = 0; row < width; row++) spans[row] = Span{};
        } else {
            locate(&buffer->index, window, &pick, buffer->edits[pick.env], spans);
            if (program->relabelling.count)
                choose_goal(program->relabelling, buffer->control->settings[program->fraction],
                            window, pick.seed, spans);
            Real chance = {pick.chance};
            if (program->beta >= 0 && chance.bits < call.kind->least_chances[group])
                atomicMin(&call.kind->least_chances[group], chance.bits);
        }
        call.picks[at] = pick;
    }
}

INLINE void fill_info(const Sample *sample, i64 samples, i64 rows) {
    const Program *program = sample->kind->program;
    double beta = program->beta < 0 ? 0 : sample->buffer->control->settings[program->beta];
    FOR_EACH (at, samples) {
        Pick pick = sample->picks[at];
        Real least_chance;
        least_chance.bits = sample->kind->least_chances[quotient(at, sample->size)];
        sample->env_ids[at] = pick.env, sample->positions[at] = pick.position;
        sample->probabilities[at] = pick.chance;
        sample->weights[at] = !pick.chance ? 0
                              : beta       ? power(least_chance.real / pick.chance, beta)
                                           : 1;
    }
    FOR_EACH (at, rows) {
        i64 marks = sample->spans[at].marks;
        sample->mask[at] = marks & IS_LEARNED;
        sample->is_first[at] = marks & IS_FIRST, sample->is_last[at] = marks & IS_LAST;
    }
}

INLINE void fill_copies(const Sample *sample, const Piece *piece, i64 rows) {
    const Index *index = &sample->buffer->index;
    const Column column = sample->buffer->columns[piece->leaf];
    char *output = sample->outputs[piece->output];
    int shift = unit_shift(&column, output, 0);
    i64 units = column.row_bytes >> shift;
    FOR_EACH (number, rows * piece->count * units) {
        i64 flat = quotient(number, units), at = quotient(flat, piece->count);
        i64 frame = flat - at * piece->count;
        const Span span = sample->spans[at];
        if ((span.marks & piece->mask) != piece->wanted) continue;
        const char *from = row_of(index, &column, span.env, position_of_frame(piece, &span, frame));
        char *to = output + (at * piece->frames + piece->first_frame + frame) * column.row_bytes;
        copy_unit(to, span.marks & IS_REAL ? from : 0, number - flat * units, shift);
    }
}

/* One piece for each `blockIdx.y`, and then the info. */
KERNEL(fill, Sample) {
    const Buffer *buffer = call.buffer;
    const Program *program = call.kind->program;
    i64 samples = program->groups * call.size;
    i64 rows = samples * (program->window.burn_in + program->window.length);
    if (blockIdx.y == program->piece_count) return fill_info(&call, samples, rows);
    const Piece piece = program->pieces[blockIdx.y];
    if (piece.operation == COPY) return fill_copies(&call, &piece, rows);
    const Column *rewards = &buffer->columns[piece.leaf];
    char *output = call.outputs[piece.output];
    double gamma = buffer->control->settings[piece.gamma];
    FOR_EACH (at, rows) {
        const Span *span = &call.spans[at];
        if (piece.operation == IS_PAD) mark_padding(&piece, span, output + at * piece.frames);
        else if (piece.operation == SUM)
            sum_rewards(&buffer->index, rewards, &piece, span, gamma,
                        output + at * rewards->row_bytes);
        else store_real(output, at, piece.is_double, discount_of(&piece, span, gamma));
    }
}
