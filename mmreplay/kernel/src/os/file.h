/* An append-only file: a mapped, checksummed part on disk, then a pending part in memory. */
#ifndef MM_FILE_H
#define MM_FILE_H

#include "codec/simd.h"

#define MM_BLOCK 4096 /* bytes under one checksum */

typedef struct {
    uint8_t *bytes;
    size_t size, room;
} mm_buffer;

typedef struct {
    const uint8_t *bytes;
    size_t room; /* may reach past the end of the file, where nothing is ever read */
} mm_map;

typedef struct {
    uint64_t trusted;  /* `stored` once all blocks are checked, and 0 until then */
    mm_map data;
    uint64_t stored;   /* bytes on disk; no value straddles this point */
    mm_buffer checked; /* one bit per block that has passed its checksum */
    uint64_t n_checked;
    mm_buffer pending;
    mm_map sums;       /* one checksum per whole block */
    uint32_t tail_sum; /* the checksum of the last, partial block */
    uint32_t salt;
    uint64_t advised;  /* the block after the last one asked of the disk */
} mm_file;

bool mm_reserve(mm_buffer *, size_t more);
void mm_buffer_free(mm_buffer *);

/* Makes the first `size` bytes of a file readable; with `anew`, never by the old map. Returns 0 or an errno. */
int mm_map_file(mm_map *, const char *path, size_t size, bool growing, bool anew);
/* Prepares for mm_file_settle(file, stored, ...), which then cannot fail. */
bool mm_file_prepare(mm_file *, uint64_t stored);
/* Takes the first `stored` bytes from the map, and forgets what was pending. */
void mm_file_settle(mm_file *, uint64_t stored, uint32_t tail_sum);
/* Writes the checksums of the blocks that the pending bytes complete; returns the new tail sum. */
uint32_t mm_file_pending_sums(const mm_file *, uint32_t *sums);
bool mm_file_check(mm_file *, uint64_t block);
void mm_file_advise(mm_file *, uint64_t at, uint64_t size);
void mm_file_close(mm_file *);

/* Whether this thread has read more than a few pages from disk since it last asked. */
bool mm_thread_read_disk(void);
/* A hint that lets a later sync find its work done. */
void mm_start_writeback(int descriptor);

static inline uint64_t mm_file_size(const mm_file *file) { return file->stored + file->pending.size; }

/* Decoding threads share the bits; at worst two of them check the same block. */
static inline bool mm_is_checked(const mm_file *file, uint64_t block) {
    return __atomic_load_n(file->checked.bytes + block / 8, __ATOMIC_RELAXED) >> block % 8 & 1;
}

/* The only way to a file's bytes. NULL if they lie outside it or fail their checksum. */
static inline const uint8_t *mm_file_read(mm_file *file, uint64_t at, uint64_t size) {
    static const uint8_t nothing[MM_LANE];
    if (!size) return nothing;
    if (at + size <= __atomic_load_n(&file->trusted, __ATOMIC_RELAXED)) return file->data.bytes + at;
    if (at + size > file->stored) {
        bool pending = at >= file->stored && at + size <= mm_file_size(file);
        return pending ? file->pending.bytes + (at - file->stored) : NULL;
    }
    for (uint64_t block = at / MM_BLOCK; block <= (at + size - 1) / MM_BLOCK; block++)
        if (!mm_is_checked(file, block) && !mm_file_check(file, block)) return NULL;
    return file->data.bytes + at;
}

#endif
