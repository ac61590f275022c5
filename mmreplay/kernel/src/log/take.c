/* Reading the plain columns of scattered rows. */
#include "log.h"

static const uint8_t already_copied[1];

#define TAKE_VALUES (2 * MM_MAX_TAKINGS) /* asked for at once */

static inline void copy_values(uint8_t *out, const uint8_t *const *sources, size_t n,
                               size_t width) {
    for (size_t i = 0; i < n; i++, out += width) {
        if (sources[i] == already_copied) continue;
        if (sources[i])
            memcpy(out, sources[i], width);
        else
            memset(out, 0, width);
    }
}

void mm_take(mm_log *log, const mm_taking *takings, size_t count, const int64_t *indices, size_t n,
             bool refs) {
    const size_t step = TAKE_VALUES / (count < 4 ? 4 : count);
    for (size_t done = 0; done < n; done += step) {
        const size_t rows = n - done < step ? n - done : step;
        const uint8_t *sources[TAKE_VALUES];
        /* If cold, a first pass only asks the disk: checking a block would wait for it. */
        for (int pass = !log->cold; pass < 2; pass++) {
            for (size_t i = 0; i < rows; i++) {
                const int64_t index = indices[done + i];
                mm_segment *segment = index < 0 ? NULL : mm_locate(log, index >> refs);
                for (size_t k = 0; k < count; k++) {
                    sources[k * rows + i] = NULL;
                    if (!segment) continue;
                    const size_t column = takings[k].column, width = log->widths[column];
                    const uint64_t row = (uint64_t)((index >> refs) - segment->first);
                    const uint64_t at = width * ((row << log->paired[column]) +
                                                 (refs ? index & 1 : takings[k].next));
                    mm_file *file = segment->files + MM_FIXED_FILES + column;
                    if (!pass) {
                        mm_file_advise(file, at, width);
                        continue;
                    }
                    const uint8_t *source = sources[k * rows + i] = mm_file_read(file, at, width);
                    if (!source) {
                        mm_fail(log, file, at);
                    } else if (mm_file_is_unmapped(file)) {
                        memcpy(takings[k].out + (done + i) * width, source, width);
                        sources[k * rows + i] = already_copied;
                    } else if (width) {
                        __builtin_prefetch(source, 0, 2);
                        __builtin_prefetch(source + width - 1, 0, 2);
                    }
                }
            }
        }
        for (size_t k = 0; k < count; k++) {
            const size_t width = log->widths[takings[k].column];
            uint8_t *out = takings[k].out + done * width;
            switch (width) { /* constant sizes turn the copies into single moves */
            case 1: copy_values(out, sources + k * rows, rows, 1); break;
            case 4: copy_values(out, sources + k * rows, rows, 4); break;
            case 8: copy_values(out, sources + k * rows, rows, 8); break;
            default: copy_values(out, sources + k * rows, rows, width);
            }
        }
    }
}
