/* Splitting one job among threads. They end with the job, so a fork never inherits a pool. */
#pragma once

#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>

enum { MOST_THREADS = 8 };

typedef struct {
    void (*work)(const void *job, int64_t from, int64_t to);
    const void *job;
    int64_t from, to;
} Share;

static inline void *do_share(void *share) {
    const Share *self = share;
    self->work(self->job, self->from, self->to);
    return NULL;
}

/* Does `whole` in equal parts. This thread does the first, and any whose thread did not start. */
static inline void split_among_threads(Share whole, int count) {
    Share shares[MOST_THREADS];
    pthread_t threads[MOST_THREADS];
    bool started[MOST_THREADS];
    for (int at = 0; at < count; at++) {
        shares[at] = whole;
        shares[at].from = whole.from + (whole.to - whole.from) * at / count;
        shares[at].to = whole.from + (whole.to - whole.from) * (at + 1) / count;
        started[at] = at && pthread_create(&threads[at], NULL, do_share, &shares[at]) == 0;
    }
    for (int at = 0; at < count; at++) {
        if (started[at]) pthread_join(threads[at], NULL);
        else do_share(&shares[at]);
    }
}
