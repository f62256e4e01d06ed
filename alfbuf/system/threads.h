/* Splitting one job among threads. They end with the job, so a fork never inherits a pool. */
#pragma once

#include "clock.h" /* for Python.h, which has to come before the system's headers */

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { MOST_THREADS = 8 };

typedef struct {
    void (*work)(const void *job, int64_t from, int64_t to);
    const void *job;
    int64_t from, to;
} Share;

static inline void do_share(const Share *share) {
    share->work(share->job, share->from, share->to);
}

#ifdef _WIN32
#include <process.h>

/* Declared here, since windows.h takes many names that the engine uses. */
__declspec(dllimport) unsigned long WaitForSingleObject(void *handle, unsigned long milliseconds);
__declspec(dllimport) int CloseHandle(void *handle);

typedef void *Thread;

static inline unsigned thread_main(void *share) {
    return do_share(share), 0;
}

static inline bool start_thread(Thread *thread, Share *share) {
    return (*thread = (Thread)_beginthreadex(NULL, 0, thread_main, share, 0, NULL));
}

static inline void join_thread(Thread thread) {
    WaitForSingleObject(thread, -1), CloseHandle(thread);
}
#else
#include <pthread.h>

typedef pthread_t Thread;

static inline void *thread_main(void *share) {
    return do_share(share), NULL;
}

static inline bool start_thread(Thread *thread, Share *share) {
    return pthread_create(thread, NULL, thread_main, share) == 0;
}

static inline void join_thread(Thread thread) {
    pthread_join(thread, NULL);
}
#endif

/* Does `whole` in equal parts. This thread does the first, and any whose thread did not start. */
static inline void split_among_threads(Share whole, int count) {
    Share shares[MOST_THREADS];
    Thread threads[MOST_THREADS];
    bool started[MOST_THREADS];
    for (int at = 0; at < count; at++) {
        shares[at] = whole;
        shares[at].from = whole.from + (whole.to - whole.from) * at / count;
        shares[at].to = whole.from + (whole.to - whole.from) * (at + 1) / count;
        started[at] = at && start_thread(&threads[at], &shares[at]);
    }
    for (int at = 0; at < count; at++) {
        if (started[at])
            join_thread(threads[at]);
        else
            do_share(&shares[at]);
    }
}
