/* Drawing anchors. */
#include "batch.h"

/* This many draws go down the trees together, so that their cache misses overlap. */
enum { ABREAST = 64 };

static i64 envs_per_group(const Batch *batch) {
    return batch->store->index.envs / batch->prepared->groups;
}

static double *running_masses(const Batch *batch, i64 view, i64 group) {
    return batch->running_masses +
           (view * batch->prepared->groups + group) * (envs_per_group(batch) + 1);
}

/* Under the lock: brings the views up to date, and finds the groups' masses. */
Status find_anchors(Batch *batch) {
    const PreparedPlan *prepared = batch->prepared;
    if (batch->alpha_and_eps && !prepare_weights(batch->store, batch->alpha_and_eps))
        return REFUSED;
    i64 envs = envs_per_group(batch);
    double least_mass = INFINITY;
    for (i64 at = 0; at <= prepared->shares; at++) {
        AnchorRule rule = prepared->rule;
        if (at) rule.newest = batch->settings[prepared->share_steps[at - 1]];
        AnchorCache view = batch->views[at] =
            current_cache(batch->store, &rule, at ? NULL : batch->alpha_and_eps);
        for (i64 group = 0; group < prepared->groups; group++) {
            double *sums = running_masses(batch, at, group), sum = sums[0] = 0;
            for (i64 env = 0; env < envs; env++)
                sums[env + 1] = sum += mass_of(&view, group * envs + env);
            if (!at)
                prepared->masses[group] = sum, least_mass = sum < least_mass ? sum : least_mass;
        }
    }
    if (!least_mass) return is_overwriting(batch->store) ? BUSY : EMPTY;
    return least_mass < SMALLEST_MASS ? REFUSED : DONE;
}

INLINE void ask_for_children(const AnchorCache *view, i64 env, i64 level, i64 node) {
    if (level)
        __builtin_prefetch(node_of(view, env, level - 1, node * FANOUT));
    else
        __builtin_prefetch(bits_of(view, env, node));
    if (!level && view->weights) __builtin_prefetch(weight_of(view, env, node * FANOUT));
}

/* Takes the picks, whose envs are chosen, down those envs' trees. While one waits for its next
 * level, the others take their steps. */
INLINE void find_in_trees(const AnchorCache *view, const Index *index, AnchorInfo **anchor_infos,
                          double *targets, int count) {
    i64 nodes[ABREAST] = {0};
    const i64 top = view->levels->count - 1;
    for (int at = 0; at < count; at++)
        ask_for_children(view, anchor_infos[at]->env, top, 0);
    for (i64 level = top; level >= 0; level--) {
        for (int at = 0; at < count; at++) {
            const i64 env = anchor_infos[at]->env;
            nodes[at] = descend(view, env, level, nodes[at], &targets[at]);
            if (level) ask_for_children(view, env, level - 1, nodes[at]);
        }
    }
    for (int at = 0; at < count; at++)
        anchor_infos[at]->position = position_at(view, index, anchor_infos[at]->env, nodes[at]);
}

/* Draws `count` picks, at most ABREAST, in proportion to weight. Where each anchor weighs 1, a
 * guess in the env's interval comes first, since it is usually valid and is as fair as the tree. */
VECTORISED static void draw_from(const Batch *batch, i64 which, i64 group,
                                 AnchorInfo **anchor_infos, int count) {
    const AnchorCache view = batch->views[which];
    const Index index = batch->store->index;
    const double *sums = running_masses(batch, which, group);
    i64 size = envs_per_group(batch), left = 0;
    double targets[ABREAST];
    for (int at = 0; at < count; at++) {
        AnchorInfo *anchor_info = anchor_infos[at];
        i64 env = anchor_info->env =
            group * size + choose_env(sums, size, uniform(anchor_info->seed, ANCHOR), &targets[at]);
        if (view.weights) continue;
        anchor_info->position = guess_anchor(&view, env, uniform(anchor_info->seed, GUESS));
        if (view.has_tree)
            __builtin_prefetch(
                bits_of(&view, env, slot_of(&index, anchor_info->position) / FANOUT));
    }
    for (int at = 0; view.has_tree && at < count; at++)
        if (view.weights ||
            !is_anchor(&view, &index, anchor_infos[at]->env, anchor_infos[at]->position))
            anchor_infos[left] = anchor_infos[at], targets[left++] = targets[at];
    if (left) find_in_trees(&view, &index, anchor_infos, targets, left);
}

/* The share of the batch that comes from a view; 0 while that has no anchors. */
static double ratio_of(const Batch *batch, i64 which, i64 group) {
    bool has_anchors = running_masses(batch, which, group)[envs_per_group(batch)] > 0;
    return has_anchors ? batch->settings[batch->prepared->share_ratios[which - 1]] : 0;
}

static void set_probabilities(const Batch *batch, i64 group, AnchorInfo *anchor_infos, i64 count) {
    const AnchorCache *all = &batch->views[0];
    i64 envs = envs_per_group(batch);
    double scale = 1 / running_masses(batch, 0, group)[envs];
    for (AnchorInfo *anchor_info = anchor_infos; anchor_info < anchor_infos + count;
         anchor_info++) {
        i64 slot = all->weights ? slot_of(&batch->store->index, anchor_info->position) : 0;
        anchor_info->probability =
            (all->weights ? *weight_of(all, anchor_info->env, slot) : 1) * scale,
        anchor_info->weight = 1;
    }
    for (i64 which = batch->prepared->shares; which > 0; which--) {
        double ratio = ratio_of(batch, which, group),
               mass = running_masses(batch, which, group)[envs];
        for (AnchorInfo *anchor_info = anchor_infos; ratio && anchor_info < anchor_infos + count;
             anchor_info++) {
            bool is_recent = anchor_info->position >= batch->views[which].low[anchor_info->env];
            anchor_info->probability =
                mixed_probability(anchor_info->probability, ratio, mass, is_recent);
        }
    }
}

/* Fills the picks from `from` up to `to`, except for any valid anchors that it `keeps`. */
void draw_anchors(const Batch *batch, i64 from, i64 to, bool keeps_valid) {
    for (i64 stop; from < to; from = stop) {
        i64 group = from / batch->size, first = group * batch->size;
        stop = least(least(from + ABREAST, to), first + batch->size);
        AnchorInfo *wanted[1 + MOST_SHARES][ABREAST];
        int counts[1 + MOST_SHARES] = {0};
        double ratios[MOST_SHARES];
        for (i64 which = 1; which <= batch->prepared->shares; which++)
            ratios[which - 1] = ratio_of(batch, which, group);
        for (i64 at = from; at < stop; at++) {
            AnchorInfo *anchor_info = &batch->anchor_infos[at];
            anchor_info->seed = subkey(batch->key, at);
            if (keeps_valid && is_anchor(&batch->views[0], &batch->store->index, anchor_info->env,
                                         anchor_info->position))
                continue;
            i64 which = share_of(ratios, batch->prepared->shares, batch->key, group, at - first);
            wanted[which][counts[which]++] = anchor_info;
        }
        for (i64 which = 0; which <= batch->prepared->shares; which++)
            draw_from(batch, which, group, wanted[which], counts[which]);
        set_probabilities(batch, group, batch->anchor_infos + from, stop - from);
    }
}

/* As `draw_anchors`, for picks that are all known to be valid. */
void keep_anchors(const Batch *batch) {
    for (i64 at = 0; at < batch->count; at++)
        batch->anchor_infos[at].seed = subkey(batch->key, at);
    for (i64 group = 0; group < batch->prepared->groups; group++)
        set_probabilities(batch, group, batch->anchor_infos + group * batch->size, batch->size);
}

/* N cancels out, and the largest weight of a group is that of its least likely anchor. An anchor
 * that was certain to come, as Online's new ones are, needs no correction. */
VECTORISED void set_importance_weights(const Batch *batch) {
    double beta = batch->prepared->beta < 0 ? 0 : batch->settings[batch->prepared->beta];
    for (AnchorInfo *anchor_infos = batch->anchor_infos;
         beta && anchor_infos < batch->anchor_infos + batch->count; anchor_infos += batch->size) {
        double least_probability = INFINITY, ratios[ABREAST];
        for (i64 at = 0; at < batch->size; at++)
            least_probability = anchor_infos[at].probability < least_probability
                                    ? anchor_infos[at].probability
                                    : least_probability;
        for (i64 from = 0; from < batch->size; from += ABREAST) {
            i64 count = least(ABREAST, batch->size - from);
            for (i64 at = 0; at < count; at++)
                ratios[at] = anchor_infos[from + at].probability;
            for (i64 at = 0; at < count; at++)
                ratios[at] = power(least_probability / ratios[at], beta);
            for (i64 at = 0; at < count; at++)
                anchor_infos[from + at].weight =
                    anchor_infos[from + at].probability < 1 ? ratios[at] : 1;
        }
    }
}
