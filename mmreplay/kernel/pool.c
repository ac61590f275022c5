#define _GNU_SOURCE
#include "pool.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <unistd.h>

#define SPINS 20000 /* about the time that a helper needs to finish its last rows */

static struct {
    pthread_mutex_t mutex;
    pthread_cond_t offered, finished;
    void (*work)(void *);
    void *job;
    int helpers, seats;
    atomic_int working;
    bool taken;
} pool = {.mutex = PTHREAD_MUTEX_INITIALIZER, .offered = PTHREAD_COND_INITIALIZER, .finished = PTHREAD_COND_INITIALIZER};

static void *help(void *unused) {
    (void)unused;
    pthread_mutex_lock(&pool.mutex);
    while (true) {
        while (!pool.seats) pthread_cond_wait(&pool.offered, &pool.mutex);
        pool.seats--;
        pool.working++;
        pthread_mutex_unlock(&pool.mutex);
        pool.work(pool.job);
        pthread_mutex_lock(&pool.mutex);
        if (!--pool.working) pthread_cond_signal(&pool.finished);
    }
    return NULL;
}

/* A forked child has none of the threads, and starts its own when it needs them. */
static void forget_helpers(void) {
    pthread_mutex_init(&pool.mutex, NULL);
    pthread_cond_init(&pool.offered, NULL);
    pthread_cond_init(&pool.finished, NULL);
    pool.helpers = pool.seats = pool.working = 0;
    pool.taken = false;
}

static void watch_forks(void) { pthread_atfork(NULL, NULL, forget_helpers); }

static void start_helpers(int count) {
    sigset_t all, before;
    sigfillset(&all); /* signals belong to the interpreter's threads */
    pthread_sigmask(SIG_SETMASK, &all, &before);
    for (pthread_t thread; pool.helpers < count && !pthread_create(&thread, NULL, help, NULL); pool.helpers++)
        pthread_detach(thread);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

static int usable_cores(void) {
#ifdef CPU_COUNT
    cpu_set_t cores;
    if (!sched_getaffinity(0, sizeof cores, &cores)) return CPU_COUNT(&cores);
#endif
    return (int)sysconf(_SC_NPROCESSORS_ONLN);
}

static bool offer(void (*work)(void *), void *job, int seats) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_forks);
    pthread_mutex_lock(&pool.mutex);
    const bool free = !pool.taken;
    if (free) {
        if (pool.helpers < seats) start_helpers(seats);
        pool.work = work;
        pool.job = job;
        pool.seats = seats;
        pool.taken = true;
    }
    pthread_mutex_unlock(&pool.mutex);
    while (free && seats--) pthread_cond_signal(&pool.offered);
    return free;
}

void mm_share(void (*work)(void *), void *job, int threads) {
    const int cores = threads > 1 ? usable_cores() : 1;
    if (threads > cores) threads = cores;
    const bool shared = threads > 1 && offer(work, job, threads - 1);
    work(job);
    if (!shared) return;
    for (int spin = 0; spin < SPINS && pool.working; spin++) continue;
    pthread_mutex_lock(&pool.mutex);
    pool.seats = 0;
    while (pool.working) pthread_cond_wait(&pool.finished, &pool.mutex);
    pool.taken = false;
    pthread_mutex_unlock(&pool.mutex);
}
