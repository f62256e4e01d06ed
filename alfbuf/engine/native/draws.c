/* Drawing anchors. */
#include "batch.h"

/* This many draws go down the trees together, so that their cache misses overlap. */
enum { ABREAST = 64 };

static i64 envs_per_group(const Batch *batch) {
    return batch->store->index.envs / batch->program->groups;
}

static double *running_masses(const Batch *batch, i64 view, i64 group) {
    return batch->running_masses +
           (view * batch->program->groups + group) * (envs_per_group(batch) + 1);
}

/* Under the lock: brings the views up to date, and finds the groups' masses. */
Status find_anchors(Batch *batch) {
    const Program *program = batch->program;
    if (batch->alpha_and_eps && !prepare_weights(batch->store, batch->alpha_and_eps))
        return REFUSED;
    i64 envs = envs_per_group(batch);
    double least_mass = INFINITY;
    for (i64 at = 0; at <= program->shares; at++) {
        Rule rule = program->rule;
        if (at) rule.newest = batch->settings[program->share_steps[at - 1]];
        View view = batch->views[at] =
            current_view(batch->store, &rule, at ? NULL : batch->alpha_and_eps);
        for (i64 group = 0; group < program->groups; group++) {
            double *sums = running_masses(batch, at, group), sum = sums[0] = 0;
            for (i64 env = 0; env < envs; env++)
                sums[env + 1] = sum += mass_of(&view, group * envs + env);
            if (!at) program->masses[group] = sum, least_mass = sum < least_mass ? sum : least_mass;
        }
    }
    if (!least_mass) return is_overwriting(batch->store) ? BUSY : EMPTY;
    return least_mass < SMALLEST_MASS ? REFUSED : DONE;
}

INLINE void ask_for_children(const View *view, i64 env, i64 level, i64 node) {
    if (level) __builtin_prefetch(node_of(view, env, level - 1, node * FANOUT));
    else __builtin_prefetch(bits_of(view, env, node));
    if (!level && view->weights) __builtin_prefetch(weight_of(view, env, node * FANOUT));
}

/* Takes the picks, whose envs are chosen, down those envs' trees. While one waits for its next
 * level, the others take their steps. */
INLINE void find_in_trees(const View *view, const Index *index, Pick **picks, double *targets,
                          int count) {
    i64 nodes[ABREAST] = {0};
    const i64 top = view->levels->count - 1;
    for (int at = 0; at < count; at++) ask_for_children(view, picks[at]->env, top, 0);
    for (i64 level = top; level >= 0; level--) {
        for (int at = 0; at < count; at++) {
            const i64 env = picks[at]->env;
            nodes[at] = descend(view, env, level, nodes[at], &targets[at]);
            if (level) ask_for_children(view, env, level - 1, nodes[at]);
        }
    }
    for (int at = 0; at < count; at++)
        picks[at]->position = position_at(view, index, picks[at]->env, nodes[at]);
}

/* Draws `count` picks, at most ABREAST, in proportion to weight. Where each anchor weighs 1, a
 * guess in the env's interval comes first, since it is usually valid and is as fair as the tree. */
VECTORISED static void draw_from(const Batch *batch, i64 which, i64 group, Pick **picks,
                                 int count) {
    const View view = batch->views[which];
    const Index index = batch->store->index;
    const double *sums = running_masses(batch, which, group);
    i64 size = envs_per_group(batch), left = 0;
    double targets[ABREAST];
    for (int at = 0; at < count; at++) {
        Pick *pick = picks[at];
        i64 env = pick->env =
            group * size + choose_env(sums, size, uniform(pick->seed, ANCHOR), &targets[at]);
        if (view.weights) continue;
        pick->position = guess_anchor(&view, env, uniform(pick->seed, GUESS));
        if (view.has_tree)
            __builtin_prefetch(bits_of(&view, env, slot_of(&index, pick->position) / FANOUT));
    }
    for (int at = 0; view.has_tree && at < count; at++)
        if (view.weights || !is_anchor(&view, &index, picks[at]->env, picks[at]->position))
            picks[left] = picks[at], targets[left++] = targets[at];
    if (left) find_in_trees(&view, &index, picks, targets, left);
}

/* The share of the batch that comes from a view; 0 while that has no anchors. */
static double ratio_of(const Batch *batch, i64 which, i64 group) {
    bool has_anchors = running_masses(batch, which, group)[envs_per_group(batch)] > 0;
    return has_anchors ? batch->settings[batch->program->share_ratios[which - 1]] : 0;
}

static void set_chances(const Batch *batch, i64 group, Pick *picks, i64 count) {
    const View *all = &batch->views[0];
    i64 envs = envs_per_group(batch);
    double scale = 1 / running_masses(batch, 0, group)[envs];
    for (Pick *pick = picks; pick < picks + count; pick++) {
        i64 slot = all->weights ? slot_of(&batch->store->index, pick->position) : 0;
        pick->chance = (all->weights ? *weight_of(all, pick->env, slot) : 1) * scale,
        pick->weight = 1;
    }
    for (i64 which = batch->program->shares; which > 0; which--) {
        double ratio = ratio_of(batch, which, group),
               mass = running_masses(batch, which, group)[envs];
        for (Pick *pick = picks; ratio && pick < picks + count; pick++) {
            bool is_recent = pick->position >= batch->views[which].low[pick->env];
            pick->chance = mixed_chance(pick->chance, ratio, mass, is_recent);
        }
    }
}

/* Fills the picks from `from` up to `to`, except for any valid anchors that it `keeps`. */
void draw_anchors(const Batch *batch, i64 from, i64 to, bool keeps_valid) {
    for (i64 stop; from < to; from = stop) {
        i64 group = from / batch->size, first = group * batch->size;
        stop = least(least(from + ABREAST, to), first + batch->size);
        Pick *wanted[1 + MOST_SHARES][ABREAST];
        int counts[1 + MOST_SHARES] = {0};
        double ratios[MOST_SHARES];
        for (i64 which = 1; which <= batch->program->shares; which++)
            ratios[which - 1] = ratio_of(batch, which, group);
        for (i64 at = from; at < stop; at++) {
            Pick *pick = &batch->picks[at];
            pick->seed = subkey(batch->key, at);
            if (keeps_valid &&
                is_anchor(&batch->views[0], &batch->store->index, pick->env, pick->position))
                continue;
            i64 which = share_of(ratios, batch->program->shares, batch->key, group, at - first);
            wanted[which][counts[which]++] = pick;
        }
        for (i64 which = 0; which <= batch->program->shares; which++)
            draw_from(batch, which, group, wanted[which], counts[which]);
        set_chances(batch, group, batch->picks + from, stop - from);
    }
}

/* As `draw_anchors`, for picks that are all known to be valid. */
void keep_anchors(const Batch *batch) {
    for (i64 at = 0; at < batch->count; at++) batch->picks[at].seed = subkey(batch->key, at);
    for (i64 group = 0; group < batch->program->groups; group++)
        set_chances(batch, group, batch->picks + group * batch->size, batch->size);
}

/* N cancels out, and the largest weight of a group is that of its least likely anchor. An anchor
 * that was certain to come, as Online's new ones are, needs no correction. */
VECTORISED void set_importance_weights(const Batch *batch) {
    double beta = batch->program->beta < 0 ? 0 : batch->settings[batch->program->beta];
    for (Pick *picks = batch->picks; beta && picks < batch->picks + batch->count;
         picks += batch->size) {
        double least_chance = INFINITY, ratios[ABREAST];
        for (i64 at = 0; at < batch->size; at++)
            least_chance = picks[at].chance < least_chance ? picks[at].chance : least_chance;
        for (i64 from = 0; from < batch->size; from += ABREAST) {
            i64 count = least(ABREAST, batch->size - from);
            for (i64 at = 0; at < count; at++) ratios[at] = picks[from + at].chance;
            for (i64 at = 0; at < count; at++) ratios[at] = power(least_chance / ratios[at], beta);
            for (i64 at = 0; at < count; at++)
                picks[from + at].weight = picks[from + at].chance < 1 ? ratios[at] : 1;
        }
    }
}
