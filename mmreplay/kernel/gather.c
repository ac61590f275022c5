/* Reading values and observations of scattered rows. Each pass first asks for all that it needs,
 * so that the waits for memory, or for the disk, overlap. */
#include <stdlib.h>

#include "log.h"

#define TAKE_ROWS 256
#define COLD_ROWS 256            /* batch rows asked of the disk at once */
#define MAX_SLOTS (2 * MM_MAX_DEPTH)
#define BYPASS_BYTES (8u << 20)  /* a larger output would only sweep the cache */

static inline void take_values(mm_log *log, size_t index, mm_segment *const *segments, const uint64_t *places,
                               size_t n, size_t width, uint8_t *out) {
    for (size_t i = 0; i < n; i++, out += width) {
        if (segments[i]) mm_copy(log, segments[i]->files + index, places[i] * width, out, width);
        else memset(out, 0, width);
    }
}

static size_t width_of(const mm_log *log, size_t index) {
    return index == MM_FLAGS_FILE ? 1 : index == MM_LINK_FILE ? sizeof(mm_link) : log->widths[index - MM_FIXED_FILES];
}

void mm_take(mm_log *log, const size_t *files, uint8_t *const *outs, size_t count, const int64_t *indices,
             size_t n, bool refs) {
    mm_segment *segments[TAKE_ROWS];
    uint64_t places[TAKE_ROWS];
    for (size_t done = 0; done < n; done += TAKE_ROWS) {
        size_t rows = n - done < TAKE_ROWS ? n - done : TAKE_ROWS;
        for (size_t i = 0; i < rows; i++) {
            int64_t index = indices[done + i];
            segments[i] = index < 0 ? NULL : mm_locate(log, index >> refs);
            if (!segments[i]) continue;
            places[i] = (uint64_t)(index - (segments[i]->first << refs));
            for (size_t f = 0; f < count; f++) {
                size_t width = width_of(log, files[f]);
                mm_want(log, segments[i]->files + files[f], places[i] * width, width);
            }
        }
        for (size_t f = 0; f < count; f++) {
            size_t width = width_of(log, files[f]);
            uint8_t *out = outs[f] + done * width;
            switch (width) { /* constant sizes turn the copies into single moves */
                case 1: take_values(log, files[f], segments, places, rows, 1, out); break;
                case 4: take_values(log, files[f], segments, places, rows, 4, out); break;
                case 8: take_values(log, files[f], segments, places, rows, 8, out); break;
                default: take_values(log, files[f], segments, places, rows, width, out);
            }
        }
    }
}

typedef struct {
    uint32_t start, size, base;
} record;

/* The frames decoded last, in a ring of slots. */
typedef struct {
    mm_log *log;
    size_t screen;
    mm_segment *segment;
    const mm_layout *layout;
    mm_file *files;
    size_t size, n_slots, next_slot;
    uint32_t numbers[MAX_SLOTS];
    const uint8_t *frames[MAX_SLOTS]; /* in the slot, or in the heap if stored raw */
    mm_buffer space;                  /* slots, then room for one record, then lane masks */
    uint8_t *slots;
} decoder;

static bool read_entry(mm_log *log, mm_file *table, uint32_t number, mm_entry *entry) {
    return mm_copy(log, table, (uint64_t)number * sizeof *entry, entry, sizeof *entry);
}

static bool find_record(mm_log *log, mm_file *table, uint32_t number, record *found) {
    mm_entry before = {0}, entry;
    if ((number && !read_entry(log, table, number - 1, &before)) || !read_entry(log, table, number, &entry))
        return false;
    *found = (record){before.end, entry.end - before.end, entry.base};
    if (entry.end >= before.end && (entry.base >= MM_KEY_FRAME || entry.base < number)) return true;
    return mm_fail(log, table, (uint64_t)number * sizeof entry);
}

/* The frames of an observation, oldest first. False if it reads as zeros, or on a fault. */
static bool find_frames(mm_log *log, mm_segment *segment, size_t screen, int64_t ref, uint32_t *numbers) {
    mm_file *files = mm_screen_files(log, segment, screen);
    uint32_t window, depth = segment->layouts[screen].depth;
    uint64_t at = (uint64_t)(ref / 2 - segment->first) * sizeof window;
    if (!mm_copy(log, files + MM_WINDOW_FILE, at, &window, sizeof window)) return false;
    uint32_t number = window >> 8, shift = window & 255;
    if (shift == MM_UNKNOWN_SHIFT && ref % 2) return false;
    if (shift == MM_UNKNOWN_SHIFT || ref % 2) shift = 0;
    for (uint32_t k = depth + shift; k--;) {
        mm_entry entry;
        if (k < depth) numbers[k] = number;
        if (!k) break;
        if (!read_entry(log, files + MM_TABLE_FILE, number, &entry)) return false;
        if (entry.previous >= number) return mm_fail(log, files + MM_TABLE_FILE, (uint64_t)number * sizeof entry);
        number = entry.previous;
    }
    return true;
}

static bool enter_segment(decoder *d, mm_segment *segment, size_t width) {
    d->segment = segment;
    d->layout = segment->layouts + d->screen;
    d->files = mm_screen_files(d->log, segment, d->screen);
    d->size = mm_frame_size(d->layout);
    /* One more than a stack, so that decoding a stack never overwrites a frame of it. */
    d->n_slots = d->layout->depth + (width > 1 && d->layout->depth == 1 ? 8 : 1);
    d->next_slot = 0;
    for (size_t slot = 0; slot < d->n_slots; slot++) d->numbers[slot] = MM_NO_FRAME;
    if (!mm_reserve(&d->space, (d->n_slots + 2) * mm_padded(d->size) + 128)) {
        d->log->out_of_memory = true;
        return false;
    }
    d->slots = d->space.bytes + (64 - (uintptr_t)d->space.bytes % 64);
    return true;
}

static const uint8_t *cached(const decoder *d, uint32_t number) {
    for (size_t slot = 0; slot < d->n_slots; slot++)
        if (d->numbers[slot] == number) return d->frames[slot];
    return NULL;
}

static bool apply(decoder *d, const record *r, uint8_t *frame) {
    mm_file *heap = d->files + MM_HEAP_FILE;
    uint8_t *spare = d->slots + d->n_slots * mm_padded(d->size);
    const uint8_t *bytes = r->size <= d->size ? mm_file_read(heap, r->start, r->size) : NULL;
    if (!bytes) return mm_fail(d->log, heap, r->start);
    uint64_t edge = r->start < heap->stored ? heap->stored : mm_file_size(heap);
    if ((uint64_t)r->start + r->size + MM_LANE > edge) bytes = memcpy(spare, bytes, r->size);
    bool sound = r->base == MM_KEY_FRAME
                     ? mm_simd->unfold(frame, mm_lanes(d->size), d->layout->pitch, bytes, r->size,
                                       spare + mm_padded(d->size) + MM_LANE)
                     : mm_simd->patch(frame, mm_lanes(d->size), bytes, r->size);
    return sound || mm_fail(d->log, heap, r->start);
}

/* `busy` lists frames that must stay where they are. Returns NULL on a fault. */
static const uint8_t *decode(decoder *d, uint32_t wanted, const uint32_t *busy, size_t n_busy) {
    record chain[MM_MAX_CHAIN];
    size_t length = 0;
    const uint8_t *origin = NULL;
    for (uint32_t number = wanted; !(origin = cached(d, number)); number = chain[length - 1].base) {
        record *r = chain + length;
        if (length == MM_MAX_CHAIN) return mm_fail(d->log, d->files + MM_TABLE_FILE, 0), NULL;
        if (!find_record(d->log, d->files + MM_TABLE_FILE, number, r)) return NULL;
        if (r->base == MM_RAW_FRAME) {
            origin = r->size == d->size ? mm_file_read(d->files + MM_HEAP_FILE, r->start, r->size) : NULL;
            if (!origin) return mm_fail(d->log, d->files + MM_HEAP_FILE, r->start), NULL;
            break;
        }
        length++;
        if (r->base == MM_KEY_FRAME) break;
    }
    if (!length) return origin;

    size_t slot;
    for (bool taken = true; taken;) {
        slot = d->next_slot;
        d->next_slot = slot + 1 < d->n_slots ? slot + 1 : 0;
        taken = false;
        for (size_t k = 0; k < n_busy; k++) taken |= busy[k] == d->numbers[slot];
    }
    uint8_t *frame = d->slots + slot * mm_padded(d->size);
    if (origin && origin != frame) memcpy(frame, origin, d->size);
    while (length--)
        if (!apply(d, chain + length, frame)) return NULL;
    d->numbers[slot] = wanted;
    return d->frames[slot] = frame;
}

static bool read_observation(decoder *d, int64_t ref, size_t width, uint8_t *out, bool bypass) {
    uint32_t numbers[MM_MAX_DEPTH];
    const uint8_t *frames[MM_MAX_DEPTH];
    mm_segment *segment = ref < 0 ? NULL : mm_locate(d->log, ref / 2);
    if (!segment || !find_frames(d->log, segment, d->screen, ref, numbers)) {
        memset(out, 0, d->log->screen_sizes[d->screen]);
        return !d->log->fault;
    }
    if (segment != d->segment && !enter_segment(d, segment, width)) return false;
    for (size_t k = 0; k < d->layout->depth; k++)
        if (!(frames[k] = decode(d, numbers[k], numbers, k))) return false;
    mm_simd->join(d->layout, frames, out, bypass);
    return true;
}

enum { WANT_WINDOW, WANT_TABLE, WANT_HEAP };
#define TABLE_SPAN 24 /* entries before a frame that its stack and its patches usually reach */

/* Asks for one stage of what a ref needs. Reads only what the stages before have asked for. */
static void want(mm_log *log, size_t screen, int64_t ref, int stage) {
    if (ref < 0) return;
    mm_segment *segment = mm_locate(log, ref / 2);
    mm_file *files = mm_screen_files(log, segment, screen);
    uint64_t at = (uint64_t)(ref / 2 - segment->first) * sizeof(uint32_t);
    uint32_t window;
    if (stage == WANT_WINDOW) {
        mm_want(log, files + MM_WINDOW_FILE, at, sizeof window);
        return;
    }
    if (!mm_copy(log, files + MM_WINDOW_FILE, at, &window, sizeof window)) return;
    uint64_t number = window >> 8, low = number > TABLE_SPAN ? number - TABLE_SPAN : 0;
    if (stage == WANT_TABLE) {
        mm_want(log, files + MM_TABLE_FILE, low * sizeof(mm_entry), (number + 1 - low) * sizeof(mm_entry));
        return;
    }
    /* Back through both stacks, then through the patches under the oldest frame. Records that lie
     * next to each other are asked for together. */
    uint32_t frames = segment->layouts[screen].depth + ((window & 255) == MM_UNKNOWN_SHIFT ? 0 : window & 255);
    uint64_t from = 0, to = 0;
    for (uint32_t k = 1; number < MM_KEY_FRAME && k < MM_MAX_CHAIN; k++) {
        record r;
        mm_entry entry;
        if (!find_record(log, files + MM_TABLE_FILE, (uint32_t)number, &r)) return;
        if ((uint64_t)r.start + r.size != from) {
            mm_want(log, files + MM_HEAP_FILE, from, to - from);
            to = (uint64_t)r.start + r.size;
        }
        from = r.start;
        if (k < frames && !read_entry(log, files + MM_TABLE_FILE, (uint32_t)number, &entry)) return;
        number = k < frames ? entry.previous : r.base;
    }
    mm_want(log, files + MM_HEAP_FILE, from, to - from);
}

static void want_rows(mm_log *log, size_t screen, const int64_t *const refs[2], size_t from, size_t to,
                      size_t width, int stage) {
    for (size_t i = from * width; i < to * width; i++) {
        if (!log->cold && stage == WANT_HEAP && i % width % 8) continue; /* neighbours share their records */
        if (refs[0]) want(log, screen, refs[0][i], stage);
        if (refs[1] && (!refs[0] || refs[1][i] != refs[0][i] + 1)) want(log, screen, refs[1][i], stage);
    }
}

void mm_gather(mm_log *log, size_t screen, const int64_t *const refs[2], uint8_t *const outs[2], size_t n,
               size_t width) {
    const size_t size = log->screen_sizes[screen], ahead = width < COLD_ROWS ? COLD_ROWS / width : 1;
    const bool bypass = n * width * size * (!!refs[0] + !!refs[1]) > BYPASS_BYTES;
    decoder d = {.log = log, .screen = screen};
    bool sound = true;
    for (size_t row = 0; row < n && sound; row++) {
        if (row % ahead == 0) {
            size_t to = row + ahead < n ? row + ahead : n;
            for (int stage = WANT_WINDOW; stage <= (log->cold ? WANT_HEAP : WANT_TABLE); stage++)
                want_rows(log, screen, refs, row, to, width, stage);
        }
        if (!log->cold && row + 1 < n) want_rows(log, screen, refs, row + 1, row + 2, width, WANT_HEAP);

        const size_t end = (row + 1) * width;
        size_t at[2] = {refs[0] ? row * width : end, refs[1] ? row * width : end};
        while (sound && (at[0] < end || at[1] < end)) {
            int side = at[0] == end || (at[1] < end && refs[1][at[1]] < refs[0][at[0]]);
            sound = read_observation(&d, refs[side][at[side]], width, outs[side] + at[side] * size, bypass);
            at[side]++;
        }
    }
    if (bypass) mm_fence();
    mm_buffer_free(&d.space);
}
