/* What all jobs have in common that read a log. */
#include "log.h"

#define THREAD_BYTES (256 << 10) /* output that is worth waking one more thread for */
#define LATER_BYTES (32 << 10)   /* and a first one, if the caller has other things to do */
#define SLOW_NS 400000           /* A quicker job has hardly waited for a disk, and need not ask. */

void mm_begin(mm_decoding_job *j, const mm_log *log, size_t rows, size_t row_size, bool later) {
    size_t threads = rows * row_size / THREAD_BYTES;
    if (threads > rows) threads = rows;
    if (threads > (size_t)log->threads) threads = (size_t)log->threads;
    if (threads > 1) {
        const size_t cores = (size_t)mm_usable_cores();
        if (threads > cores) threads = cores;
    }
    const size_t helpers =
        threads > 1 ? threads - 1 : later && (log->cold || rows * row_size >= LATER_BYTES);
    j->log = *log;
    j->begun_at = mm_now();
    j->threads = later && helpers ? helpers : helpers + 1;
    mm_offer(&j->job, (int)helpers);
}

void mm_abandon(mm_decoding_job *j) {
    __atomic_store_n(&j->is_abandoned, true, __ATOMIC_RELAXED);
    mm_complete(&j->job);
}

void mm_note_disk_reads(mm_decoding_job *j) {
    const bool is_slow = j->log.cold || mm_now() - j->begun_at > SLOW_NS;
    if (is_slow && mm_thread_read_disk())
        __atomic_store_n(&j->has_read_disk, true, __ATOMIC_RELAXED);
}
