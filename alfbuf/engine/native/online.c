/* The selector Online's part of a batch: the oldest windows that have not been given yet. The
 * caller holds the lock. Each env's next window waits in a heap, so the work does not grow with the
 * backlog. */
#include "batch.h"

/* Orders the heap: older anchors come first, and among equals the lower env does. */
static bool comes_before(UndrawnAnchor one, UndrawnAnchor other) {
    return one.age > other.age || (one.age == other.age && one.env < other.env);
}

/* Moves an entry down a binary heap of `count` entries, until neither child comes before it. */
static void sift_down(UndrawnAnchor *heap, i64 count, i64 node) {
    UndrawnAnchor moved = heap[node];
    while (2 * node + 1 < count) {
        i64 child = 2 * node + 1;
        if (child + 1 < count && comes_before(heap[child + 1], heap[child])) child++;
        if (!comes_before(heap[child], moved)) break;
        heap[node] = heap[child];
        node = child;
    }
    heap[node] = moved;
}

/* Returns an env's first valid anchor that has not been given yet. Its age is 0 if there is none.
 */
static UndrawnAnchor first_undrawn_anchor(const Batch *batch, const AnchorCache *cache, i64 env) {
    const Index *index = &batch->store->index;
    i64 position = next_anchor(cache, index, env, batch->prepared->first_undrawn[env]);
    i64 age = position < cache->high[env] ? *cursor(index, NEXT, env) - position : 0;
    return (UndrawnAnchor){.age = age, .env = env};
}

/* Returns the position after the last row of an anchor's window that is not padding. */
static i64 end_of_window(const Batch *batch, const AnchorInfo *anchor) {
    Window window = batch->prepared->window;
    i64 end = anchor->position + window.length;
    if (!window.pads) return end;
    return min64(end, episode_bounds(&batch->store->index, anchor->env, anchor->position).stop);
}

/* Gives a group's first samples its oldest windows that have not been given yet, and records that
 * they now have been. Returns how many there were. */
static i64 take_new_windows(const Batch *batch, i64 group) {
    const Index *index = &batch->store->index;
    const AnchorCache cache = current_cache(batch->store, &batch->prepared->rule, NULL);
    i64 envs = index->envs / batch->prepared->groups;
    UndrawnAnchor *heap = batch->undrawn_heap;
    for (i64 i = 0; i < envs; i++)
        heap[i] = first_undrawn_anchor(batch, &cache, group * envs + i);
    for (i64 node = envs / 2 - 1; node >= 0; node--)
        sift_down(heap, envs, node);

    i64 count = 0;
    while (count < batch->group_size && heap[0].age > 0) {
        i64 env = heap[0].env;
        i64 sample = group * batch->group_size + count;
        batch->anchor_infos[sample] = (AnchorInfo){
            .env = env,
            .position = *cursor(index, NEXT, env) - heap[0].age,
            .probability = 1,
            .weight = 1,
            .seed = subkey(batch->key, sample),
        };
        batch->prepared->first_undrawn[env] = end_of_window(batch, &batch->anchor_infos[sample]);
        heap[0] = first_undrawn_anchor(batch, &cache, env);
        sift_down(heap, envs, 0);
        count++;
    }
    return count;
}

/* Fills all the batch's AnchorInfos. Each group gets its new windows first, and then draws of the
 * base selector. */
void draw_online(const Batch *batch) {
    for (i64 group = 0; group < batch->prepared->groups; group++) {
        i64 first = group * batch->group_size;
        i64 new_windows = take_new_windows(batch, group);
        draw_anchors(batch, first + new_windows, first + batch->group_size, false);
    }
}

/* Fills in only the new windows, for the device engine, which draws the other samples itself. */
int call_take_new(Binding *binding, Scratch *scratch, PyObject *prepared, PyObject *anchor_infos) {
    Batch batch;
    if (!init_batch(binding, scratch, prepared, anchor_infos, &batch)) return RAISED;
    for (i64 group = 0; group < batch.prepared->groups; group++)
        take_new_windows(&batch, group);
    return DONE;
}
