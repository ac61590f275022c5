#define _GNU_SOURCE
#include "pool.h"

#include <limits.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <time.h>
#include <unistd.h>

/* Waking a thread takes about this long, so a shorter wait is spent spinning. Helpers do that only
 * while batches follow one another that closely, and otherwise leave their cores to the learner. */
#define SPIN_NS 100000
#define LATE_NS 1000000
#define RECOUNT_NS 1000000000
#define MAX_HELPERS 64

static struct {
    pthread_mutex_t mutex;
    pthread_cond_t offered, finished;
    mm_job *_Atomic jobs; /* those with free seats, oldest first */
    pthread_t helpers[MAX_HELPERS];
    int n_helpers;
    int avoided_core;
    unsigned process; /* counts the forks that led to this one */
    bool hurried;
    int64_t finished_at;
} pool = {.mutex = PTHREAD_MUTEX_INITIALIZER,
          .offered = PTHREAD_COND_INITIALIZER,
          .finished = PTHREAD_COND_INITIALIZER};

static atomic_int core_limit = INT_MAX;

int64_t mm_now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (int64_t)time.tv_sec * 1000000000 + time.tv_nsec;
}

static void relax(void) {
#ifdef __x86_64__
    __builtin_ia32_pause();
#endif
}

void mm_lock_briefly(pthread_mutex_t *mutex) {
    if (!pthread_mutex_trylock(mutex)) return;
    for (const int64_t end = mm_now() + SPIN_NS / 2; mm_now() < end; relax())
        if (!pthread_mutex_trylock(mutex)) return;
    pthread_mutex_lock(mutex);
}

static void lock(void) { mm_lock_briefly(&pool.mutex); }

static void unlock(void) { pthread_mutex_unlock(&pool.mutex); }

static void withdraw(mm_job *job) {
    if (!job->seats) return;
    job->seats = 0;
    mm_job *before = pool.jobs;
    if (before == job) {
        pool.jobs = job->next;
        return;
    }
    while (before->next != job) before = before->next;
    before->next = job->next;
}

/* It is called with the mutex, and returns without it. */
static void take_part(mm_job *job) {
    __atomic_add_fetch(&job->working, 1, __ATOMIC_RELAXED);
    unlock();
    job->work(job);
    lock();
    withdraw(job);
    job->is_claimed = true;
    if (!__atomic_sub_fetch(&job->working, 1, __ATOMIC_RELAXED))
        pthread_cond_broadcast(&pool.finished);
    unlock();
}

static void *help(void *unused) {
    (void)unused;
    while (true) {
        lock();
        while (!pool.jobs) pthread_cond_wait(&pool.offered, &pool.mutex);
        mm_job *job = pool.jobs;
        if (job->seats > 1)
            job->seats--;
        else
            withdraw(job);
        const bool hurried = pool.hurried;
        take_part(job);
        for (int64_t end = mm_now() + SPIN_NS; hurried && !pool.jobs && mm_now() < end;) relax();
    }
    return NULL;
}

/* A forked child has none of the threads, and starts its own when it needs them. */
static void forget_helpers(void) {
    pthread_mutex_init(&pool.mutex, NULL);
    pthread_cond_init(&pool.offered, NULL);
    pthread_cond_init(&pool.finished, NULL);
    pool.jobs = NULL;
    pool.n_helpers = 0;
    pool.process++;
}

static void watch_forks(void) { pthread_atfork(NULL, NULL, forget_helpers); }

static void start_helpers(int count) {
    sigset_t all, before;
    sigfillset(&all); /* signals belong to the interpreter's threads */
    pthread_sigmask(SIG_SETMASK, &all, &before);
    while (pool.n_helpers < count && pool.n_helpers < MAX_HELPERS &&
           !pthread_create(pool.helpers + pool.n_helpers, NULL, help, NULL))
        pool.n_helpers++;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pool.avoided_core = -1;
}

/* Lets the helpers use all the caller's cores but one, or all of them if `avoided` is -1. */
static void place_helpers(int avoided) {
#ifdef CPU_COUNT
    cpu_set_t cores;
    if (avoided == pool.avoided_core || sched_getaffinity(0, sizeof cores, &cores)) return;
    pool.avoided_core = avoided;
    if (CPU_COUNT(&cores) < 2) return;
    if (avoided >= 0) CPU_CLR(avoided, &cores);
    for (int k = 0; k < pool.n_helpers; k++)
        pthread_setaffinity_np(pool.helpers[k], sizeof cores, &cores);
#else
    (void)avoided;
#endif
}

/* Where no core is idle, as just after a learner's step, Linux wakes a helper on the caller's own.
 * The two would then take turns. */
static void keep_helpers_off_this_core(void) {
#ifdef CPU_COUNT
    place_helpers(sched_getcpu());
#endif
}

/* A helper that is late may have lost its core to another thread, so it is given the caller's. */
static void wait_for_helpers(const mm_job *job) {
    struct timespec limit;
    clock_gettime(CLOCK_REALTIME, &limit);
    limit.tv_sec += (limit.tv_nsec + LATE_NS) / 1000000000;
    limit.tv_nsec = (limit.tv_nsec + LATE_NS) % 1000000000;
    while (job->working && !pthread_cond_timedwait(&pool.finished, &pool.mutex, &limit)) continue;
    if (job->working) place_helpers(-1);
    while (job->working) pthread_cond_wait(&pool.finished, &pool.mutex);
}

static int count_cores(void) {
#ifdef CPU_COUNT
    cpu_set_t cores;
    if (!sched_getaffinity(0, sizeof cores, &cores)) return CPU_COUNT(&cores);
#endif
    return (int)sysconf(_SC_NPROCESSORS_ONLN);
}

int mm_usable_cores(void) {
    static _Thread_local int64_t counted_until; /* A system call costs more than a small batch. */
    static _Thread_local int cores;
    if (mm_now() >= counted_until) {
        cores = count_cores();
        counted_until = mm_now() + RECOUNT_NS;
    }
    const int limit = core_limit;
    return cores < limit ? cores : limit;
}

void mm_limit_cores(int cores) { core_limit = cores; }

void mm_offer(mm_job *job, int helpers) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_forks);
    job->next = NULL;
    job->working = 0;
    job->is_claimed = false;
    job->seats = helpers;
    job->process = pool.process;
    if (!helpers) return;
    lock();
    if (pool.n_helpers < helpers) start_helpers(helpers);
    keep_helpers_off_this_core();
    mm_job *last = pool.jobs;
    while (last && last->next) last = last->next;
    if (last)
        last->next = job;
    else
        pool.jobs = job;
    pool.hurried = mm_now() - pool.finished_at < SPIN_NS;
    unlock();
    while (helpers--) pthread_cond_signal(&pool.offered);
}

void mm_adopt(mm_job *job) {
    if (job->process == pool.process) return;
    job->process = pool.process;
    if (job->is_claimed && !job->working) return;
    job->seats = job->working = 0;
    job->is_claimed = false;
    job->restart(job);
}

void mm_complete(mm_job *job) {
    lock();
    mm_adopt(job);
    if (job->is_claimed && !job->working) {
        unlock();
        return;
    }
    take_part(job);
    const int64_t end = mm_now() + SPIN_NS;
    while (__atomic_load_n(&job->working, __ATOMIC_RELAXED) && mm_now() < end) relax();
    lock();
    if (job->working) wait_for_helpers(job);
    pool.finished_at = mm_now();
    unlock();
}
