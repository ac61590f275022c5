#define _GNU_SOURCE
#include "pool.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <time.h>
#include <unistd.h>

/* Waking a thread takes about this long, so a shorter wait is spent spinning. Helpers do that only
 * while batches follow one another that closely, and otherwise leave their cores to the learner. */
#define SPIN_NS 100000

static struct {
    pthread_mutex_t mutex;
    pthread_cond_t offered, finished;
    void (*work)(void *);
    void *job;
    int helpers;
    atomic_int seats, working;
    bool taken, hurried;
    int64_t finished_at;
} pool = {.mutex = PTHREAD_MUTEX_INITIALIZER,
          .offered = PTHREAD_COND_INITIALIZER,
          .finished = PTHREAD_COND_INITIALIZER};

static int64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (int64_t)time.tv_sec * 1000000000 + time.tv_nsec;
}

static void relax(void) {
#ifdef __x86_64__
    __builtin_ia32_pause();
#endif
}

/* The mutex is held for a few instructions, and sleeping on it would cost a wake. */
static void lock(void) {
    for (int tries = 0; tries < 64; tries++, relax())
        if (!pthread_mutex_trylock(&pool.mutex)) return;
    pthread_mutex_lock(&pool.mutex);
}

static void *help(void *unused) {
    (void)unused;
    while (true) {
        lock();
        while (!pool.seats) pthread_cond_wait(&pool.offered, &pool.mutex);
        pool.seats--;
        pool.working++;
        const bool hurried = pool.hurried;
        pthread_mutex_unlock(&pool.mutex);
        pool.work(pool.job);
        lock();
        pool.seats = 0; /* the job has no rows left */
        if (!--pool.working) pthread_cond_signal(&pool.finished);
        pthread_mutex_unlock(&pool.mutex);
        for (int64_t end = now() + SPIN_NS; hurried && !pool.seats && now() < end;) relax();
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
    for (pthread_t thread; pool.helpers < count && !pthread_create(&thread, NULL, help, NULL);
         pool.helpers++)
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
    lock();
    const bool free = !pool.taken;
    if (free) {
        if (pool.helpers < seats) start_helpers(seats);
        pool.work = work;
        pool.job = job;
        pool.seats = seats;
        pool.taken = true;
        pool.hurried = now() - pool.finished_at < SPIN_NS;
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
    for (int64_t end = now() + SPIN_NS; pool.working && now() < end;) relax();
    lock();
    pool.seats = 0;
    while (pool.working) pthread_cond_wait(&pool.finished, &pool.mutex);
    pool.taken = false;
    pool.finished_at = now();
    pthread_mutex_unlock(&pool.mutex);
}
