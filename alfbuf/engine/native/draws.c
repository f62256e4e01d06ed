/* Drawing anchors, and working out their probabilities and importance weights.
 *
 * A draw first chooses an env in proportion to its mass, and then a row of that env. `share` is
 * always an index into `Batch.caches`: ALL_ANCHORS, or the number of one of the plan's shares.
 */
#include "batch.h"

/* This many draws go down the trees together, so that their cache misses overlap. */
enum { INTERLEAVED = 64 };

static i64 envs_per_group(const Batch *batch) {
    return batch->store->index.envs / batch->prepared->groups;
}

/* Returns, for one cache and one group, the mass before each of the group's envs, and then the
 * total. */
static double *running_masses(const Batch *batch, i64 share, i64 group) {
    return batch->running_masses +
           (share * batch->prepared->groups + group) * (envs_per_group(batch) + 1);
}

static double total_mass(const Batch *batch, i64 share, i64 group) {
    return running_masses(batch, share, group)[envs_per_group(batch)];
}

/* Brings one of the batch's caches up to date, and fills in its running masses. */
static void refresh_cache(Batch *batch, i64 share, const AnchorRule *rule,
                          const Weighting *weighting) {
    const AnchorCache cache = current_cache(batch->store, rule, weighting);
    batch->caches[share] = cache;
    i64 envs = envs_per_group(batch);
    for (i64 group = 0; group < batch->prepared->groups; group++) {
        double *sums = running_masses(batch, share, group);
        double sum = 0;
        sums[0] = 0;
        for (i64 i = 0; i < envs; i++) {
            sum += mass_of(&cache, group * envs + i);
            sums[i + 1] = sum;
        }
    }
}

/* Brings all the batch's caches up to date, and leaves each group's mass in the plan. The caller
 * holds the lock.
 *
 * Returns EMPTY if some group has no valid anchor, or BUSY if that may be only because a writer is
 * in the middle of overwriting. Returns REFUSED if the weights are too large or too small.
 */
Status refresh_anchors(Batch *batch) {
    const PreparedPlan *prepared = batch->prepared;
    if (batch->weighting && !prepare_weights(batch->store, batch->weighting)) return REFUSED;
    refresh_cache(batch, ALL_ANCHORS, &prepared->rule, batch->weighting);
    for (i64 share = 1; share <= prepared->shares; share++) {
        AnchorRule rule = prepared->rule;
        rule.newest = batch->settings[prepared->share_steps_settings[share - 1]];
        refresh_cache(batch, share, &rule, NULL);
    }

    double least_mass = INFINITY;
    for (i64 group = 0; group < prepared->groups; group++) {
        double mass = total_mass(batch, ALL_ANCHORS, group);
        prepared->masses[group] = mass;
        if (mass < least_mass) least_mass = mass;
    }
    if (least_mass == 0) return is_overwriting(batch->store) ? BUSY : EMPTY;
    return least_mass < SMALLEST_MASS ? REFUSED : DONE;
}

INLINE void prefetch_children(const AnchorCache *cache, i64 env, i64 level, i64 node) {
    if (level) {
        __builtin_prefetch(node_of(cache, env, level - 1, node * FANOUT));
    } else {
        __builtin_prefetch(bits_of(cache, env, node));
        if (cache->weights) __builtin_prefetch(weight_of(cache, env, node * FANOUT));
    }
}

/* Sets the positions of some anchors whose envs are chosen, by following each target down its env's
 * tree. They all go one level at a time, so while one waits for memory, the others take their
 * steps. */
INLINE void find_in_trees(const AnchorCache *cache, const Index *index, AnchorInfo **anchors,
                          double *targets, int count) {
    i64 nodes[INTERLEAVED] = {0};
    const i64 top = cache->levels->count - 1;
    for (int i = 0; i < count; i++)
        prefetch_children(cache, anchors[i]->env, top, 0);
    for (i64 level = top; level >= 0; level--) {
        for (int i = 0; i < count; i++) {
            const i64 env = anchors[i]->env;
            nodes[i] = choose_child(cache, env, level, nodes[i], &targets[i]);
            if (level) prefetch_children(cache, env, level - 1, nodes[i]);
        }
    }
    for (int i = 0; i < count; i++)
        anchors[i]->position = position_at(cache, index, anchors[i]->env, nodes[i]);
}

/* Draws the envs and positions of up to INTERLEAVED anchors from one cache, in proportion to their
 * weights. It overwrites the array of pointers.
 *
 * If each anchor weighs 1, it first guesses a position in the env's interval, and uses the tree
 * only if that is not a valid anchor. A guess is usually valid, and is as fair as the tree.
 */
VECTORISED static void draw_from_cache(const Batch *batch, i64 share, i64 group,
                                       AnchorInfo **anchors, int count) {
    const AnchorCache cache = batch->caches[share];
    const Index index = batch->store->index;
    const double *mass_before = running_masses(batch, share, group);
    const i64 envs = envs_per_group(batch);
    double targets[INTERLEAVED];
    for (int i = 0; i < count; i++) {
        AnchorInfo *anchor = anchors[i];
        i64 env = group * envs +
                  choose_env(mass_before, envs, uniform(anchor->seed, RANDOM_ANCHOR), &targets[i]);
        anchor->env = env;
        if (cache.weights) continue;
        anchor->position = guess_anchor(&cache, env, uniform(anchor->seed, RANDOM_GUESS));
        if (cache.has_tree)
            __builtin_prefetch(bits_of(&cache, env, slot_of(&index, anchor->position) / FANOUT));
    }
    if (!cache.has_tree) return;

    int unfinished = 0;
    for (int i = 0; i < count; i++) {
        if (!cache.weights && is_anchor(&cache, &index, anchors[i]->env, anchors[i]->position))
            continue;
        anchors[unfinished] = anchors[i];
        targets[unfinished] = targets[i];
        unfinished++;
    }
    if (unfinished) find_in_trees(&cache, &index, anchors, targets, unfinished);
}

/* Returns the ratio that one of the plan's shares takes in a group. It is 0 while the share has no
 * valid anchors there. */
static double ratio_of(const Batch *batch, i64 share, i64 group) {
    bool has_anchors = total_mass(batch, share, group) > 0;
    return has_anchors ? batch->settings[batch->prepared->share_ratio_settings[share - 1]] : 0;
}

/* Sets the probability that one draw in a group gives each of these anchors, whichever share the
 * draw falls to. It also sets their importance weights to 1. */
static void set_probabilities(const Batch *batch, i64 group, AnchorInfo *anchors, i64 count) {
    const AnchorCache *all = &batch->caches[ALL_ANCHORS];
    double inverse_mass = 1 / total_mass(batch, ALL_ANCHORS, group);
    for (AnchorInfo *anchor = anchors; anchor < anchors + count; anchor++) {
        double sampling_weight = 1;
        if (all->weights)
            sampling_weight =
                *weight_of(all, anchor->env, slot_of(&batch->store->index, anchor->position));
        anchor->probability = sampling_weight * inverse_mass;
        anchor->weight = 1;
    }
    /* Each share takes its ratio of what the earlier ones leave, so the last is mixed in first. */
    for (i64 share = batch->prepared->shares; share > 0; share--) {
        double ratio = ratio_of(batch, share, group);
        if (ratio == 0) continue;
        double mass = total_mass(batch, share, group);
        for (AnchorInfo *anchor = anchors; anchor < anchors + count; anchor++) {
            bool is_recent = anchor->position >= batch->caches[share].low[anchor->env];
            anchor->probability = mixed_probability(anchor->probability, ratio, mass, is_recent);
        }
    }
}

/* Does the work of `draw_anchors` for up to INTERLEAVED samples, which are all in one group. */
static void draw_in_group(const Batch *batch, i64 group, i64 from, i64 to, bool keeps_valid) {
    const i64 shares = batch->prepared->shares;
    const i64 first_of_group = group * batch->group_size;
    double ratios[MOST_SHARES];
    for (i64 share = 1; share <= shares; share++)
        ratios[share - 1] = ratio_of(batch, share, group);

    AnchorInfo *by_share[1 + MOST_SHARES][INTERLEAVED];
    int counts[1 + MOST_SHARES] = {0};
    for (i64 sample = from; sample < to; sample++) {
        AnchorInfo *anchor = &batch->anchor_infos[sample];
        anchor->seed = subkey(batch->key, sample);
        if (keeps_valid && has_valid_anchor(batch, sample)) continue;
        i64 share = choose_share(ratios, shares, batch->key, group, sample - first_of_group);
        by_share[share][counts[share]++] = anchor;
    }
    for (i64 share = 0; share <= shares; share++)
        draw_from_cache(batch, share, group, by_share[share], counts[share]);
    set_probabilities(batch, group, batch->anchor_infos + from, to - from);
}

/* Fills the AnchorInfos of the samples from `from` up to `to`. With `keeps_valid`, a sample that
 * has a valid anchor already keeps it, and gets only its seed and its probability. */
void draw_anchors(const Batch *batch, i64 from, i64 to, bool keeps_valid) {
    while (from < to) {
        i64 group = from / batch->group_size;
        i64 end_of_group = (group + 1) * batch->group_size;
        i64 stop = min64(min64(from + INTERLEAVED, to), end_of_group);
        draw_in_group(batch, group, from, stop, keeps_valid);
        from = stop;
    }
}

/* Fills in the rest of the AnchorInfos of a batch whose anchors are given, and are all valid: their
 * seeds, their probabilities, and importance weights of 1. */
void describe_given_anchors(const Batch *batch) {
    for (i64 sample = 0; sample < batch->count; sample++)
        batch->anchor_infos[sample].seed = subkey(batch->key, sample);
    for (i64 group = 0; group < batch->prepared->groups; group++)
        set_probabilities(batch, group, batch->anchor_infos + group * batch->group_size,
                          batch->group_size);
}

/* Sets the importance weights of one group's anchors. Each is (N * probability) ** -beta, divided
 * by the largest in the group, so the number N of anchors cancels out. An anchor that was certain
 * to come, as Online's new ones are, needs no correction and gets 1. */
INLINE void set_group_weights(AnchorInfo *anchors, i64 size, double beta) {
    double least_probability = INFINITY;
    for (i64 i = 0; i < size; i++)
        least_probability =
            anchors[i].probability < least_probability ? anchors[i].probability : least_probability;

    /* The powers are worked out in a dense array, so that their loop is vectorised. */
    double dense[INTERLEAVED];
    for (i64 from = 0; from < size; from += INTERLEAVED) {
        i64 count = min64(INTERLEAVED, size - from);
        for (i64 i = 0; i < count; i++)
            dense[i] = anchors[from + i].probability;
        for (i64 i = 0; i < count; i++)
            dense[i] = fast_pow(least_probability / dense[i], beta);
        for (i64 i = 0; i < count; i++)
            anchors[from + i].weight = anchors[from + i].probability < 1 ? dense[i] : 1;
    }
}

/* Sets the importance weights of the whole batch. Without a beta, they stay at 1. */
VECTORISED void set_importance_weights(const Batch *batch) {
    if (batch->prepared->beta_setting == NO_SETTING) return;
    double beta = batch->settings[batch->prepared->beta_setting];
    if (beta == 0) return;
    for (i64 first = 0; first < batch->count; first += batch->group_size)
        set_group_weights(batch->anchor_infos + first, batch->group_size, beta);
}
