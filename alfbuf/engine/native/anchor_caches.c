/* Keeping the anchor caches up to date, and updating the priorities that the weighted ones use.
 *
 * A store has a few caches, each for one anchor rule. The weighted caches are shared among
 * processes, and share one array of weights. Each process has its own unweighted caches.
 *
 * The stored priorities are the truth. A cache is marked as invalid while it changes, and so are
 * the weights. Whoever finds one marked like that, after a kill, builds it again. The caller holds
 * the lock for every function that touches a cache.
 */
#include "host.h"

/* The first CACHE_HEADER words of a cache. The arrays of an AnchorCache follow them. */
typedef struct {
    i64 is_valid;
    i64 version;    /* the lock's version when the cache was last brought up to date */
    i64 last_used;  /* a number that grows with each use of any cache; 0 if this one is unused */
    i64 loads;      /* the signal LOADS when it was last brought up to date */
    i64 has_drops;  /* the signal HAS_DROPS at that time */
    i64 seen_drops; /* the count of the drop log at that time */
    AnchorRule rule;
} CacheHeader;

_Static_assert(sizeof(CacheHeader) <= CACHE_HEADER * sizeof(i64), "a cache's header must fit");

enum {
    LONGEST_IDLE = 256, /* an update invalidates a cache that this many draws have not used */
    ENVS_AHEAD = 8,     /* how far ahead a refresh prefetches trees */
};

static i64 count_drops(const Store *store) {
    return store->drop_log ? store->drop_log->count : 0;
}

static CacheHeader *header_of(const Store *store, bool is_weighted, int number) {
    i64 *caches = is_weighted ? store->weighted_caches : store->unweighted_caches;
    return (CacheHeader *)(caches + number * store->cache_words);
}

/* Returns the arrays that follow a header. `cache_words` in store/runtime.py counts their size. */
static AnchorCache cache_behind(const Store *store, CacheHeader *header, bool is_weighted) {
    i64 envs = store->index.envs;
    i64 *low = (i64 *)header + CACHE_HEADER;
    double *trees = (double *)low + round_up(2 * envs, FANOUT);
    return (AnchorCache){
        .levels = &store->levels,
        .low = low,
        .high = low + envs,
        .trees = trees,
        .bits = (unsigned char *)(trees + envs * store->levels.starts[store->levels.count]),
        .weights = is_weighted ? store->weights : NULL,
        .weights_per_env = round_up(store->index.max_length, FANOUT),
        .has_drops = store->signals[HAS_DROPS],
        .has_tree = is_weighted || store->signals[HAS_DROPS] || tests_each_row(&header->rule),
    };
}

/* Marks a cache as valid or invalid, in order with the stores before and after the mark. */
static void set_validity(CacheHeader *header, bool is_valid) {
    atomic_signal_fence(memory_order_seq_cst);
    header->is_valid = is_valid;
    atomic_signal_fence(memory_order_seq_cst);
}

/* Returns whether the shared weights are valid, and were computed with this alpha and eps. */
static bool are_weights_current(const Store *store, const Weighting *weighting) {
    const WeightsState *state = store->weights_state;
    return state->is_valid && state->alpha == weighting->alpha && state->eps == weighting->eps;
}

/* Call this before a weighted cache is used. If the weights are out of date, it invalidates all the
 * weighted caches, each of which then computes the weights that it needs as it is built again.
 * Returns false if a weight would be too large. */
bool prepare_weights(const Store *store, const Weighting *weighting) {
    if (are_weights_current(store, weighting)) return true;
    if (!is_weight_in_range(*store->largest_priority, weighting)) return false;
    for (int number = 0; number < WEIGHTED_CACHES; number++)
        set_validity(header_of(store, true, number), false);
    *store->weights_state =
        (WeightsState){.is_valid = true, .alpha = weighting->alpha, .eps = weighting->eps};
    return true;
}

/* Calls `refresh_env` for each env, and prefetches the tree nodes that later envs will change. */
VECTORISED static void refresh_all_envs(const Store *store, AnchorCache cache, AnchorRule rule,
                                        Weighting weighting) {
    const Index index = store->index;
    const Column priorities = store->priorities;
    for (i64 env = 0; env < index.envs; env++) {
        if (cache.has_tree) {
            i64 later_env = min64(env + ENVS_AHEAD, index.envs - 1);
            i64 node = slot_of(&index, cache.high[later_env]) / FANOUT;
            for (i64 level = 0; level < cache.levels->count; level++)
                __builtin_prefetch(
                    node_of(&cache, later_env, level, node >> (FANOUT_BITS * level)));
        }
        refresh_env(&cache, &index, &rule, &priorities, weighting, env);
    }
}

/* Excludes the anchors of the episodes that have been dropped since the first `seen_drops`. */
static void exclude_logged_drops(const Store *store, const AnchorCache *cache,
                                 const AnchorRule *rule, i64 seen_drops) {
    for (i64 number = seen_drops; number < count_drops(store); number++) {
        DroppedEpisode drop = store->drop_log->newest[number % LOGGED_DROPS];
        Interval affected = {
            .low = max64(drop.begin - rule->window_ahead, cache->low[drop.env]),
            .high = min64(drop.stop + rule->window_behind, cache->high[drop.env]),
        };
        exclude_episodes(cache, &store->index, rule, drop.env, affected);
    }
}

/* Returns whether a cache can be brought up to date, and need not be built again from nothing. */
static bool can_refresh(const Store *store, const CacheHeader *header) {
    return header->is_valid && header->loads == store->signals[LOADS] &&
           header->has_drops == store->signals[HAS_DROPS] &&
           count_drops(store) - header->seen_drops <= LOGGED_DROPS;
}

/* Returns the header of the cache that has this rule, or else of the least recently used one, and
 * marks it as the most recently used. `has_rule` says which of the two it is. */
static CacheHeader *choose_cache(const Store *store, const AnchorRule *rule, bool is_weighted,
                                 bool *has_rule) {
    int count = is_weighted ? WEIGHTED_CACHES : UNWEIGHTED_CACHES;
    CacheHeader *matching = NULL;
    CacheHeader *least_recent = header_of(store, is_weighted, 0);
    i64 latest_use = 0;
    for (int number = 0; number < count; number++) {
        CacheHeader *header = header_of(store, is_weighted, number);
        if (!header->last_used) {
            /* The caches after this one are unused too, so their pages need not be touched. */
            least_recent = header;
            break;
        }
        if (!memcmp(&header->rule, rule, sizeof *rule)) matching = header;
        if (header->last_used < least_recent->last_used) least_recent = header;
        latest_use = max64(latest_use, header->last_used);
    }
    CacheHeader *chosen = matching ? matching : least_recent;
    chosen->last_used = latest_use + 1;
    *has_rule = matching != NULL;
    return chosen;
}

/* Returns an up-to-date cache of the valid anchors for a rule. If `weighting` is NULL, each anchor
 * weighs 1. */
AnchorCache current_cache(const Store *store, const AnchorRule *rule, const Weighting *weighting) {
    bool is_weighted = weighting != NULL;
    bool has_rule;
    CacheHeader *header = choose_cache(store, rule, is_weighted, &has_rule);
    bool is_reused = has_rule && can_refresh(store, header);
    if (is_reused && header->version == store->lock->version)
        return cache_behind(store, header, is_weighted);

    set_validity(header, false);
    header->loads = store->signals[LOADS];
    header->has_drops = store->signals[HAS_DROPS];
    header->rule = *rule;
    AnchorCache cache = cache_behind(store, header, is_weighted);
    if (!is_reused) {
        i64 used_words = cache.has_tree ? store->cache_words - CACHE_HEADER : 2 * store->index.envs;
        memset(cache.low, 0, used_words * sizeof(i64));
    }
    refresh_all_envs(store, cache, *rule, is_weighted ? *weighting : (Weighting){0});
    if (is_reused) exclude_logged_drops(store, &cache, rule, header->seen_drops);
    header->seen_drops = count_drops(store);
    header->version = store->lock->version;
    set_validity(header, true);
    return cache;
}

/* Returns whether the store has priorities, and these ones are finite, not negative, and small
 * enough for their weights. Sets `largest` to the largest of them. The weights of CONVERTED
 * priorities are not checked, since Python has done that. */
bool check_priorities(Binding *binding, Scratch *scratch, const double *priorities, i64 count,
                      long mode, double *largest) {
    bool are_valid = binding->store.priorities.base != NULL;
    double largest_so_far = 0;
    for (i64 i = 0; i < count; i++) {
        are_valid &= (priorities[i] >= 0) & (priorities[i] < INFINITY);
        largest_so_far = priorities[i] > largest_so_far ? priorities[i] : largest_so_far;
    }
    *largest = largest_so_far;
    if (!are_valid || mode & CONVERTED || !has_weighting(binding)) return are_valid;
    const Weighting *weighting = read_weighting(binding, scratch);
    return weighting && is_weight_in_range(largest_so_far, weighting);
}

/* New priorities for `count` rows. All the arrays are the call's own copies. */
typedef struct {
    i64 count;
    i64 *envs;
    union {
        i64 *positions; /* until `keep_stored_rows` turns them into slots */
        i64 *slots;
    };
    double *priorities;
    double *weights;
} Update;

/* Fills an update from the arguments, which must have one shape. Returns false if Python has to
 * look at them. */
static bool parse_update(Binding *binding, Scratch *scratch, PyObject *env_ids, PyObject *positions,
                         PyObject *priorities, long mode, Update *update) {
    LeadingAxes leading = {.count = UNKNOWN, .sizes = {UNKNOWN, UNKNOWN}};
    update->envs = read_leaf_copy(scratch, env_ids, &INT64_FORMAT, &leading);
    if (!update->envs) return false;
    update->positions = read_leaf_copy(scratch, positions, &INT64_FORMAT, &leading);
    if (!update->positions) return false;
    update->priorities = read_leaf_copy(scratch, priorities, &FLOAT64_FORMAT, &leading);
    if (!update->priorities) return false;
    update->count = count_leading_rows(&leading);
    update->weights = scratch_alloc(scratch, update->count, sizeof(double));
    if (!update->weights) return false;
    double largest;
    return check_priorities(binding, scratch, update->priorities, update->count, mode, &largest);
}

/* Removes from an update the rows that are no longer stored, and finds the slots of the others.
 * Returns false if an env does not exist, or if a position was never written. */
static bool keep_stored_rows(const Store *store, Update *update) {
    const Index index = store->index;
    i64 kept = 0;
    for (i64 i = 0; i < update->count; i++) {
        i64 env = update->envs[i];
        i64 position = update->positions[i];
        if (!is_in_range(env, index.envs)) return false;
        i64 next = *cursor(&index, NEXT, env);
        if (!is_in_range(position, max64(next, store->furthest_positions[env]))) return false;
        /* Every row is copied, and only a stored one is counted, so that this needs no branch. */
        update->envs[kept] = env;
        update->slots[kept] = slot_of(&index, position);
        update->priorities[kept] = update->priorities[i];
        update->weights[kept] = update->weights[i];
        __builtin_prefetch(at_slot(&store->priorities, env, update->slots[kept]), 1);
        bool is_stored = *cursor(&index, OLDEST, env) <= position && position < next;
        kept += is_stored;
    }
    update->count = kept;
    return true;
}

VECTORISED static void compute_update_weights(Update update, Weighting weighting) {
    for (i64 i = 0; i < update.count; i++)
        update.weights[i] = fast_pow(update.priorities[i] + weighting.eps, weighting.alpha);
}

/* Sums again every node of a cache's trees that lies above an updated row, from the bottom up. */
VECTORISED static void resum_ancestors(AnchorCache cache, Update update) {
    for (i64 level = 0; level < cache.levels->count; level++)
        for (i64 i = 0; i < update.count; i++)
            resum_node(&cache, update.envs[i], level,
                       update.slots[i] >> (FANOUT_BITS * (level + 1)));
}

/* Stores an update's weights, and corrects the trees of the weighted caches. A cache that has long
 * been idle is invalidated instead, so that updates stop paying for it. */
static void store_weights(const Store *store, Update update) {
    AnchorCache any_cache = cache_behind(store, header_of(store, true, 0), true);
    for (i64 i = 0; i < update.count; i++)
        *weight_of(&any_cache, update.envs[i], update.slots[i]) = update.weights[i];

    i64 latest_use = 0;
    for (int number = 0; number < WEIGHTED_CACHES; number++)
        latest_use = max64(latest_use, header_of(store, true, number)->last_used);
    for (int number = 0; number < WEIGHTED_CACHES; number++) {
        CacheHeader *header = header_of(store, true, number);
        if (!header->is_valid) continue;
        if (latest_use - header->last_used > LONGEST_IDLE)
            header->is_valid = false;
        else
            resum_ancestors(cache_behind(store, header, true), update);
    }
}

/* Stores an update's priorities. If the shared weights were current, it updates them too. They are
 * marked as invalid meanwhile, in case this process dies. */
static void store_priorities(const Store *store, Update update, const Weighting *weighting) {
    lock_notify(store->lock); /* An anchor that weighed nothing may now end somebody's wait. */
    bool were_weights_current = weighting && are_weights_current(store, weighting);
    if (weighting) store->weights_state->is_valid = false;
    double largest = *store->largest_priority;
    for (i64 i = 0; i < update.count; i++)
        largest = update.priorities[i] > largest ? update.priorities[i] : largest;
    *store->largest_priority = largest;
    atomic_signal_fence(memory_order_seq_cst);
    for (i64 i = 0; i < update.count; i++)
        *(double *)at_slot(&store->priorities, update.envs[i], update.slots[i]) =
            update.priorities[i];
    if (!were_weights_current) return;
    store_weights(store, update);
    atomic_signal_fence(memory_order_seq_cst);
    store->weights_state->is_valid = true;
}

/* Sets the priorities of those of the given rows that are still stored. It takes the lock. */
int call_update(Binding *binding, Scratch *scratch, PyObject *env_ids, PyObject *positions,
                PyObject *priorities, PyObject *mode) {
    const Store *store = &binding->store;
    long mode_bits = PyLong_AsLong(mode);
    const Weighting *weighting = has_weighting(binding) ? read_weighting(binding, scratch) : NULL;
    if (PyErr_Occurred()) return RAISED;
    Update update;
    bool is_parsed =
        parse_update(binding, scratch, env_ids, positions, priorities, mode_bits, &update);
    if (!is_parsed || store->signals[IS_INHERITED]) return PyErr_Occurred() ? RAISED : REFUSED;
    if (weighting) compute_update_weights(update, *weighting);

    if (!lock_store(store)) return BUSY;
    bool are_rows_known = keep_stored_rows(store, &update);
    if (are_rows_known) store_priorities(store, update, weighting);
    lock_release(store->lock);
    return are_rows_known ? DONE : REFUSED;
}
