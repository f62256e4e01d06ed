/* Keeping views, and priorities.
 *
 * The stored priorities are the truth. A view is marked unsound while it changes, and so are the
 * weights, so whoever finds them so, after a kill, builds them anew. */
#include "write.h"

typedef struct {
    i64 is_sound, version, last_used, loads;
    i64 has_drops, drops; /* the signal, and the count of the log's entries that it has seen */
    AnchorRule rule;
} Header;

_Static_assert(sizeof(Header) <= CACHE_HEADER * sizeof(i64), "a view's header has room");

/* An update leaves out, and drops, a view that this many draws did not use. */
enum { LONGEST_REST = 256, ENVS_AHEAD = 8 };

static i64 count_drops(const Store *store) {
    return store->drop_log ? store->drop_log->count : 0;
}

static Header *header_of(const Store *store, bool is_weighted, int at) {
    i64 *views = is_weighted ? store->weighted_caches : store->unweighted_caches;
    return (Header *)(views + at * store->cache_words);
}

static AnchorCache view_under(const Store *store, Header *header, bool is_weighted) {
    i64 envs = store->index.envs, *low = (i64 *)header + CACHE_HEADER;
    double *trees = (double *)low + ((2 * envs + FANOUT - 1) & -FANOUT);
    return (AnchorCache){
        .levels = &store->levels,
        .low = low,
        .high = low + envs,
        .trees = trees,
        .bits = (unsigned char *)(trees + envs * store->levels.starts[store->levels.count]),
        .weights = is_weighted ? store->weights : NULL,
        .weights_per_env = (store->index.max_length + FANOUT - 1) & -FANOUT,
        .has_drops = store->signals[HAS_DROPS],
        .has_tree = is_weighted || store->signals[HAS_DROPS] || has_test(&header->rule),
    };
}

static void set_soundness(i64 *is_sound, bool value) {
    atomic_signal_fence(memory_order_seq_cst);
    *is_sound = value;
    atomic_signal_fence(memory_order_seq_cst);
}

static bool is_weighed_by(const Store *store, const double *alpha_and_eps) {
    const Weighing *now = store->weighing;
    return now->is_whole && now->alpha == alpha_and_eps[0] && now->eps == alpha_and_eps[1];
}

/* False if a weight would be too large. */
bool prepare_weights(const Store *store, const double *alpha_and_eps) {
    if (is_weighed_by(store, alpha_and_eps)) return true;
    if (!is_admissible(*store->largest_priority, alpha_and_eps)) return false;
    for (int at = 0; at < WEIGHTED_CACHES; at++)
        set_soundness(&header_of(store, true, at)->is_sound, false);
    *store->weighing = (Weighing){true, alpha_and_eps[0], alpha_and_eps[1]};
    return true;
}

VECTORISED static void catch_up_all(const Store *store, AnchorCache view, AnchorRule rule,
                                    Weighting by) {
    const Index index = store->index;
    for (i64 env = 0; env < index.envs; env++) {
        i64 later = least(env + ENVS_AHEAD, index.envs - 1),
            node = slot_of(&index, view.high[later]) / FANOUT;
        for (i64 level = 0; view.has_tree && level < view.levels->count; level++)
            __builtin_prefetch(node_of(&view, later, level, node >> 3 * level));
        catch_up(&view, &index, &rule, by, env);
    }
}

/* Bars the anchors of the episodes that were dropped after the first `seen`. */
static void bar_logged_drops(const Store *store, const AnchorCache *view, const AnchorRule *rule,
                             i64 seen) {
    for (; seen < count_drops(store); seen++) {
        Drop drop = store->drop_log->newest[seen % LOGGED_DROPS];
        Interval touched = {
            .low = most(drop.begin - rule->ahead, view->low[drop.env]),
            .high = least(drop.stop + rule->behind, view->high[drop.env]),
        };
        bar_episodes(view, &store->index, rule, drop.env, touched);
    }
}

/* Whether a view can be brought up to date, and need not be built anew. */
static bool can_catch_up(const Store *store, const Header *header) {
    return header->is_sound && header->loads == store->signals[LOADS] &&
           header->has_drops == store->signals[HAS_DROPS] &&
           count_drops(store) - header->drops <= LOGGED_DROPS;
}

/* The view with this rule, or else the least recently used, brought up to date. */
AnchorCache current_cache(const Store *store, const AnchorRule *rule, const double *alpha_and_eps) {
    bool is_weighted = alpha_and_eps;
    Header *found = NULL, *oldest = header_of(store, is_weighted, 0);
    i64 latest = 0;
    for (int at = 0; at < (is_weighted ? WEIGHTED_CACHES : UNWEIGHTED_CACHES); at++) {
        Header *each = header_of(store, is_weighted, at);
        if (!each->last_used) { /* nor are those after it, whose pages need not be touched */
            oldest = each;
            break;
        }
        if (!memcmp(&each->rule, rule, sizeof *rule)) found = each;
        if (each->last_used < oldest->last_used) oldest = each;
        latest = most(latest, each->last_used);
    }
    Header *header = found ? found : oldest;
    header->last_used = latest + 1;
    bool is_kept = found && can_catch_up(store, header);
    if (is_kept && header->version == store->lock->version)
        return view_under(store, header, is_weighted);
    set_soundness(&header->is_sound, false);
    header->loads = store->signals[LOADS];
    header->has_drops = store->signals[HAS_DROPS];
    header->rule = *rule;
    AnchorCache view = view_under(store, header, is_weighted);
    if (!is_kept)
        memset(view.low, 0,
               8 * (view.has_tree ? store->cache_words - CACHE_HEADER : 2 * store->index.envs));
    Weighting by = {store->priorities};
    if (is_weighted) by.alpha = alpha_and_eps[0], by.eps = alpha_and_eps[1];
    catch_up_all(store, view, *rule, by);
    if (is_kept) bar_logged_drops(store, &view, rule, header->drops);
    header->drops = count_drops(store);
    header->version = store->lock->version;
    set_soundness(&header->is_sound, true);
    return view;
}

typedef struct {
    i64 count, *envs, *slots; /* which are positions until `keep_stored` */
    double *priorities, *weights;
} Update;

/* False if a position was never written. */
static bool keep_stored(const Store *store, Update *update) {
    const Index index = store->index;
    i64 kept = 0;
    for (i64 at = 0; at < update->count; at++) {
        i64 env = update->envs[at], position = update->slots[at];
        if ((u64)env >= (u64)index.envs) return false;
        i64 next = *cursor(&index, NEXT, env);
        if ((u64)position >= (u64)most(next, store->furthest_positions[env])) return false;
        update->envs[kept] = env, update->slots[kept] = slot_of(&index, position);
        update->priorities[kept] = update->priorities[at],
        update->weights[kept] = update->weights[at];
        __builtin_prefetch(at_slot(&store->priorities, env, update->slots[kept]), 1);
        kept += *cursor(&index, OLDEST, env) <= position && position < next;
    }
    update->count = kept;
    return true;
}

VECTORISED static void weigh_update(Update update, double alpha, double eps) {
    for (i64 at = 0; at < update.count; at++)
        update.weights[at] = power(update.priorities[at] + eps, alpha);
}

VECTORISED static void add_up_above(AnchorCache view, Update update) {
    for (i64 level = 0; level < view.levels->count; level++)
        for (i64 at = 0; at < update.count; at++)
            add_up(&view, update.envs[at], level, update.slots[at] >> 3 * (level + 1));
}

static void set_weights(const Store *store, Update update) {
    i64 latest = 0;
    AnchorCache any = view_under(store, header_of(store, true, 0), true);
    for (i64 at = 0; at < update.count; at++)
        *weight_of(&any, update.envs[at], update.slots[at]) = update.weights[at];
    for (int at = 0; at < WEIGHTED_CACHES; at++)
        latest = most(latest, header_of(store, true, at)->last_used);
    for (int at = 0; at < WEIGHTED_CACHES; at++) {
        Header *header = header_of(store, true, at);
        if (header->is_sound && latest - header->last_used > LONGEST_REST) header->is_sound = false;
        if (header->is_sound) add_up_above(view_under(store, header, true), update);
    }
}

static void set_priorities(const Store *store, Update update, const double *alpha_and_eps) {
    lock_notify(store->lock); /* an anchor that weighed nothing may end a wait now */
    bool was_weighed = alpha_and_eps && is_weighed_by(store, alpha_and_eps);
    if (alpha_and_eps) store->weighing->is_whole = false;
    double largest = *store->largest_priority;
    for (i64 at = 0; at < update.count; at++)
        largest = update.priorities[at] > largest ? update.priorities[at] : largest;
    *store->largest_priority = largest;
    atomic_signal_fence(memory_order_seq_cst);
    for (i64 at = 0; at < update.count; at++)
        *(double *)at_slot(&store->priorities, update.envs[at], update.slots[at]) =
            update.priorities[at];
    if (!was_weighed) return;
    set_weights(store, update);
    atomic_signal_fence(memory_order_seq_cst);
    store->weighing->is_whole = true;
}

int update(Engine *self, Scratch *scratch, PyObject *const *arguments) {
    const Store *store = &self->store;
    const double *alpha_and_eps =
        Py_SIZE(self->weighting) ? read_settings(scratch, self->weighting) : NULL;
    if (PyErr_Occurred()) return -1;
    Outer outer = {-1, {-1, -1}};
    Update update;
    double largest;
    bool is_open = (update.envs = copy_of_leaf(scratch, arguments[0], &INTEGER, &outer)) &&
                   (update.slots = copy_of_leaf(scratch, arguments[1], &INTEGER, &outer)) &&
                   (update.priorities = copy_of_leaf(scratch, arguments[2], &DOUBLE, &outer));
    update.count = (outer.count > 0 ? outer.sizes[0] : 1) * (outer.count > 1 ? outer.sizes[1] : 1);
    is_open = is_open && (update.weights = scratch_take(scratch, update.count, sizeof(double))) &&
              check_priorities(self, scratch, update.priorities, update.count,
                               PyLong_AsLong(arguments[3]), &largest);
    if (!is_open || store->signals[IS_INHERITED]) return PyErr_Occurred() ? -1 : REFUSED;
    if (alpha_and_eps) weigh_update(update, alpha_and_eps[0], alpha_and_eps[1]);
    if (!lock_store(store)) return BUSY;
    bool is_sound = keep_stored(store, &update);
    if (is_sound) set_priorities(store, update, alpha_and_eps);
    lock_release(store->lock);
    return is_sound ? DONE : REFUSED;
}
