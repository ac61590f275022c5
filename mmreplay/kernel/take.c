/* Reading the plain columns of scattered rows. */
#include "log.h"

#define TAKE_ROWS 256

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
