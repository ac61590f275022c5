/* Helper threads for decoding, shared by the whole process. They sleep between jobs. */
#ifndef MM_POOL_H
#define MM_POOL_H

/* Calls work(job) here and on up to `threads - 1` helpers, and returns when every call has. A
 * helper that wakes late, or is busy elsewhere, is not waited for, so one call must be able to do
 * the whole job. */
void mm_share(void (*work)(void *), void *job, int threads);

#endif
