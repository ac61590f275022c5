#define _GNU_SOURCE
#define _DARWIN_C_SOURCE
#include "file.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#define ADVICE_STEP (128 << 10) /* Linux cuts one request down to its read-ahead window */

bool mm_reserve(mm_buffer *buffer, size_t more) {
    if (buffer->size + more <= buffer->room) return true;
    size_t room = buffer->size + more + buffer->size / 2;
    uint8_t *bytes = realloc(buffer->bytes, room);
    if (!bytes) return false;
    buffer->bytes = bytes;
    buffer->room = room;
    return true;
}

void mm_buffer_free(mm_buffer *buffer) {
    free(buffer->bytes);
    *buffer = (mm_buffer){0};
}

static void unmap(mm_map *map) {
    if (map->bytes) munmap((void *)map->bytes, map->room);
    *map = (mm_map){0};
}

int mm_map_file(mm_map *map, const char *path, size_t size, bool growing, bool anew) {
    if (!size || (size <= map->room && !anew)) return 0;
    /* Room to grow saves faulting every page in again. But the first map gets none: on overlayfs,
     * the first write goes to a copy of the file, which no older map shows. */
    size_t room = growing && map->bytes ? 4 * size : size;
    int descriptor = open(path, O_RDONLY | O_CLOEXEC);
    if (descriptor < 0) return errno;
    void *bytes = mmap(NULL, room, PROT_READ, MAP_SHARED, descriptor, 0);
    int error = errno;
    close(descriptor);
    if (bytes == MAP_FAILED) return error;
    madvise(bytes, room, MADV_RANDOM);
    unmap(map);
    *map = (mm_map){bytes, room};
    return 0;
}

bool mm_file_prepare(mm_file *file, uint64_t stored) {
    size_t size = stored / MM_BLOCK / 8 + 1;
    if (size <= file->checked.size) return true;
    if (!mm_reserve(&file->checked, size - file->checked.size)) return false;
    memset(file->checked.bytes + file->checked.size, 0, size - file->checked.size);
    file->checked.size = size;
    return true;
}

void mm_file_settle(mm_file *file, uint64_t stored, uint32_t tail_sum) {
    uint64_t grown = file->stored / MM_BLOCK;
    file->n_checked -= mm_is_checked(file, grown);
    file->trusted = 0;
    file->checked.bytes[grown / 8] &= (uint8_t)~(1u << grown % 8);
    file->stored = stored;
    file->tail_sum = tail_sum;
    mm_buffer_free(&file->pending);
}

/* Seeding ties a block to its place: a whole block from elsewhere does not pass. */
static uint32_t seed(const mm_file *file, uint64_t block) { return file->salt + (uint32_t)block; }

uint32_t mm_file_pending_sums(const mm_file *file, uint32_t *sums) {
    uint32_t sum = file->tail_sum;
    for (uint64_t at = file->stored, end = mm_file_size(file); at < end;) {
        uint64_t size = MM_BLOCK - at % MM_BLOCK < end - at ? MM_BLOCK - at % MM_BLOCK : end - at;
        if (at % MM_BLOCK == 0) sum = seed(file, at / MM_BLOCK);
        sum = mm_simd->crc(sum, file->pending.bytes + (at - file->stored), size);
        at += size;
        if (at % MM_BLOCK == 0) {
            *sums++ = sum;
            sum = 0;
        }
    }
    return sum;
}

bool mm_file_check(mm_file *file, uint64_t block) {
    bool whole = block < file->stored / MM_BLOCK;
    uint32_t expected = whole ? ((const uint32_t *)file->sums.bytes)[block] : file->tail_sum;
    size_t size = whole ? MM_BLOCK : file->stored % MM_BLOCK;
    if (mm_simd->crc(seed(file, block), file->data.bytes + block * MM_BLOCK, size) != expected) return false;
    const uint8_t bit = (uint8_t)(1u << block % 8);
    if (!(__atomic_fetch_or(file->checked.bytes + block / 8, bit, __ATOMIC_RELAXED) & bit) &&
        __atomic_add_fetch(&file->n_checked, 1, __ATOMIC_RELAXED) * MM_BLOCK >= file->stored)
        __atomic_store_n(&file->trusted, file->stored, __ATOMIC_RELAXED);
    return true;
}

static void ask_disk(const mm_map *map, uint64_t at, uint64_t end) {
    for (at -= at % (uint64_t)getpagesize(); at < end; at += ADVICE_STEP)
        madvise((void *)(map->bytes + at), end - at < ADVICE_STEP ? end - at : ADVICE_STEP, MADV_WILLNEED);
}

void mm_file_advise(mm_file *file, uint64_t at, uint64_t size) {
    uint64_t end = at + size < file->stored ? at + size : file->stored;
    if (at >= end) return;
    uint64_t first = at / MM_BLOCK, stop = (end - 1) / MM_BLOCK + 1, whole = file->stored / MM_BLOCK;
    if (first + 1 == file->advised && ++first == stop) return;
    file->advised = stop;
    ask_disk(&file->data, first * MM_BLOCK, end);
    if (first < whole && !(mm_is_checked(file, first) && mm_is_checked(file, stop - 1)))
        ask_disk(&file->sums, 4 * first, 4 * (stop < whole ? stop : whole));
}

void mm_file_close(mm_file *file) {
    unmap(&file->data);
    unmap(&file->sums);
    mm_buffer_free(&file->checked);
    mm_buffer_free(&file->pending);
    file->stored = file->trusted = file->n_checked = 0;
}

#ifndef RUSAGE_THREAD
#define RUSAGE_THREAD RUSAGE_SELF
#endif

bool mm_thread_read_disk(void) {
    static _Thread_local struct rusage before;
    struct rusage now;
    if (getrusage(RUSAGE_THREAD, &now)) return false;
    bool read = now.ru_majflt - before.ru_majflt > 2 || now.ru_inblock - before.ru_inblock > 16;
    before = now;
    return read;
}

void mm_start_writeback(int descriptor) {
#ifdef SYNC_FILE_RANGE_WRITE
    sync_file_range(descriptor, 0, 0, SYNC_FILE_RANGE_WRITE);
#else
    (void)descriptor;
#endif
}
