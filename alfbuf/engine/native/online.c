/* Online's share of a batch: the oldest windows that were not given yet. The caller holds the lock.
 * Each env's next window waits in a heap, so the work does not grow with the backlog. */
#include "batch.h"

static bool comes_before(Waiting one, Waiting other) {
    return one.age > other.age || (one.age == other.age && one.env < other.env);
}

static void sift_down(Waiting *heap, i64 count, i64 at) {
    Waiting moved = heap[at];
    for (i64 child; (child = 2 * at + 1) < count; at = child) {
        if (child + 1 < count && comes_before(heap[child + 1], heap[child])) child++;
        if (!comes_before(heap[child], moved)) break;
        heap[at] = heap[child];
    }
    heap[at] = moved;
}

/* The first valid anchor of an env that was not given yet. Its age is 0 if there is none. */
static Waiting first_waiting(const Batch *batch, const AnchorCache *view, i64 env) {
    const Index *index = &batch->store->index;
    i64 position = next_anchor(view, index, env, batch->prepared->first_undrawn[env]);
    i64 age = position < view->high[env] ? *cursor(index, NEXT, env) - position : 0;
    return (Waiting){.age = age, .env = env};
}

static i64 end_of_window(const Batch *batch, const AnchorInfo *anchor_info) {
    Window window = batch->prepared->window;
    i64 end = anchor_info->position + window.length;
    if (!window.pads) return end;
    return least(end,
                 bounds_of(&batch->store->index, anchor_info->env, anchor_info->position).stop);
}

/* Fills a group's first picks, and notes that they are given. Gives their count. */
static i64 take_new_windows(const Batch *batch, i64 group) {
    const Index *index = &batch->store->index;
    const AnchorCache view = current_cache(batch->store, &batch->prepared->rule, NULL);
    i64 envs = index->envs / batch->prepared->groups;
    Waiting *heap = batch->waiting;
    for (i64 at = 0; at < envs; at++)
        heap[at] = first_waiting(batch, &view, group * envs + at);
    for (i64 at = envs / 2 - 1; at >= 0; at--)
        sift_down(heap, envs, at);

    i64 taken = 0;
    for (; taken < batch->size && heap[0].age > 0; taken++) {
        i64 env = heap[0].env;
        i64 at = group * batch->size + taken;
        batch->anchor_infos[at] = (AnchorInfo){
            .env = env,
            .position = *cursor(index, NEXT, env) - heap[0].age,
            .probability = 1,
            .weight = 1,
            .seed = subkey(batch->key, at),
        };
        batch->prepared->first_undrawn[env] = end_of_window(batch, &batch->anchor_infos[at]);
        heap[0] = first_waiting(batch, &view, env);
        sift_down(heap, envs, 0);
    }
    return taken;
}

/* Fills all the picks: each group's new windows, and then draws of the base selector. */
void draw_online(const Batch *batch) {
    for (i64 group = 0; group < batch->prepared->groups; group++) {
        i64 first = group * batch->size;
        draw_anchors(batch, first + take_new_windows(batch, group), first + batch->size, false);
    }
}

/* For an engine that draws the rest itself. The other picks stay as they are. */
int take_new(Engine *self, Scratch *scratch, PyObject *const *arguments) {
    Batch batch;
    if (!open_batch(self, scratch, arguments[0], arguments[1], &batch)) return -1;
    for (i64 group = 0; group < batch.prepared->groups; group++)
        take_new_windows(&batch, group);
    return DONE;
}
