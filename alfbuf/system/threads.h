/* Splitting one job among threads. They end with the job, so a fork never inherits a pool. */
#pragma once

#include "clock.h" /* for Python.h, which has to come before the system's headers */

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { MAX_THREADS = 8 };

/* A range of a job's items, from `from` up to `to`, and the function that does them. */
typedef struct {
    void (*work)(const void *job, int64_t from, int64_t to);
    const void *job;
    int64_t from;
    int64_t to;
} ThreadTask;

static inline void run_task(const ThreadTask *task) {
    task->work(task->job, task->from, task->to);
}

#ifdef _WIN32
#include <process.h>

/* These are declared here, because windows.h defines many names that the engine uses. */
__declspec(dllimport) unsigned long WaitForSingleObject(void *handle, unsigned long milliseconds);
__declspec(dllimport) int CloseHandle(void *handle);

typedef void *Thread;

static inline unsigned thread_main(void *task) {
    run_task(task);
    return 0;
}

static inline bool start_thread(Thread *thread, ThreadTask *task) {
    *thread = (Thread)_beginthreadex(NULL, 0, thread_main, task, 0, NULL);
    return *thread != NULL;
}

static inline void join_thread(Thread thread) {
    const unsigned long for_ever = -1;
    WaitForSingleObject(thread, for_ever);
    CloseHandle(thread);
}
#else
#include <pthread.h>

typedef pthread_t Thread;

static inline void *thread_main(void *task) {
    run_task(task);
    return NULL;
}

static inline bool start_thread(Thread *thread, ThreadTask *task) {
    return pthread_create(thread, NULL, thread_main, task) == 0;
}

static inline void join_thread(Thread thread) {
    pthread_join(thread, NULL);
}
#endif

/* Does `whole` in `count` equal parts, and returns when all are done. `count` must be from 1 to
 * MAX_THREADS.
 *
 * This thread does the first part, and any part whose own thread could not be started. */
static inline void split_among_threads(ThreadTask whole, int count) {
    ThreadTask tasks[MAX_THREADS];
    Thread threads[MAX_THREADS];
    bool started[MAX_THREADS];
    for (int part = 0; part < count; part++) {
        tasks[part] = whole;
        tasks[part].from = whole.from + (whole.to - whole.from) * part / count;
        tasks[part].to = whole.from + (whole.to - whole.from) * (part + 1) / count;
        started[part] = part > 0 && start_thread(&threads[part], &tasks[part]);
    }
    for (int part = 0; part < count; part++) {
        if (started[part])
            join_thread(threads[part]);
        else
            run_task(&tasks[part]);
    }
}
