// Runs the launches of one call, and hands out their programs to threads.
#define _POSIX_C_SOURCE 200809L
#include <pthread.h>
#include <stdint.h>
#include <time.h>

// The signature of GOMP_parallel.
typedef void Parallel(void (*work)(void *), void *data, unsigned threads, unsigned flags);

typedef struct {
    void (*entry)(const int64_t *arguments, int64_t first, int64_t stop);
    // Positions in a call's table.
    const int64_t *arguments;
    int64_t argument_count, programs, programs_per_turn, useful_threads;
} Launch;

typedef struct {
    const Launch *launches;
    int64_t launch_count, current, next_program, deadline;
    int64_t table[];
} Call;

enum { SLICE_NANOSECONDS = 100000000 };

static int64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * INT64_C(1000000000) + time.tv_nsec;
}

static void work(void *data) {
    Call *call = data;
    const Launch *launch = &call->launches[call->current];
    int64_t arguments[launch->argument_count];
    for (int64_t k = 0; k < launch->argument_count; k++) arguments[k] = call->table[launch->arguments[k]];
    const int64_t turn = launch->programs_per_turn, programs = launch->programs, deadline = call->deadline;
    do {
        const int64_t first = __atomic_fetch_add(&call->next_program, turn, __ATOMIC_RELAXED);
        if (first >= programs) return;
        launch->entry(arguments, first, first + turn < programs ? first + turn : programs);
    } while (now() < deadline);
}

static void *start(void *call) {
    work(call);
    return 0;
}

// If a thread cannot start, the others do its share.
static void in_new_threads(Call *call, int64_t count) {
    pthread_t threads[count];
    int64_t started = 0;
    while (started < count - 1 && !pthread_create(&threads[started], 0, start, call)) started++;
    work(call);
    while (started--) pthread_join(threads[started], 0);
}

// Returns 1 if it has to be called again. It does so several times a second, for Python to see signals.
int run(Call *call, int threads, Parallel *pool) {
    call->deadline = now() + SLICE_NANOSECONDS;
    while (call->current < call->launch_count) {
        const Launch *launch = &call->launches[call->current];
        if (threads < 2 || launch->useful_threads < 2) work(call);
        // A smaller team would make the pool end some of its threads.
        else if (pool) pool(work, call, threads, 0);
        else in_new_threads(call, threads < launch->useful_threads ? threads : launch->useful_threads);
        if (call->next_program >= launch->programs) call->current++, call->next_program = 0;
        if (call->current < call->launch_count && now() >= call->deadline) return 1;
    }
    return 0;
}
