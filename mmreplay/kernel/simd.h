/* The byte-level routines, in one version per instruction set. All versions give the same bytes. */
#ifndef MM_SIMD_H
#define MM_SIMD_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#if defined(__BYTE_ORDER__) && __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "mmreplay needs a little-endian machine"
#endif

#define MM_LANE 16           /* a patch covers one lane: eight 2-byte words */
#define MM_TOO_BIG SIZE_MAX  /* the encoder passed its limit */

static inline size_t mm_padded(size_t size) { return (size + 63) & ~(size_t)63; }
static inline size_t mm_lanes(size_t size) { return (size + MM_LANE - 1) / MM_LANE; }

/* An observation is outer * depth * inner bytes, and frame k is its slice [:, k, :]. */
typedef struct {
    uint32_t depth, outer, inner;
    uint32_t pitch; /* bytes from a pixel to the one above it; 0, or at least MM_LANE */
    bool raw;       /* the writer stores frames as they are */
} mm_layout;

static inline size_t mm_frame_size(const mm_layout *l) { return (size_t)l->outer * l->inner; }

/* Frames given to the codec are padded with zeros to mm_padded(size). Records are described in
 * docs/format.md. */
typedef struct {
    const char *name;
    /* Predicts from `base`, or from the row above if that is NULL. `out` has room for
     * limit + 4 * MM_LANE bytes. Returns the record's size, or MM_TOO_BIG. */
    size_t (*encode)(const uint8_t *frame, const uint8_t *base, size_t lanes, size_t pitch,
                     uint8_t *out, size_t limit);
    /* The decoders accept any bytes, and return false for a malformed record. They may load, but
     * never use, MM_LANE bytes past its end. `masks` is scratch space of `lanes` bytes. */
    bool (*patch)(uint8_t *frame, size_t lanes, const uint8_t *record, size_t size);
    bool (*unfold)(uint8_t *frame, size_t lanes, size_t pitch, const uint8_t *record, size_t size,
                   uint8_t *masks);
    /* Between an observation and its frames. */
    void (*split)(const mm_layout *, const uint8_t *observation, uint8_t *frames);
    void (*join)(const mm_layout *, const uint8_t *const *frames, uint8_t *observation);
    /* Part of a `large` output may skip the cache, so the caller must end with mm_fence. */
    void (*copy)(uint8_t *to, const uint8_t *from, size_t size, bool large);
    /* CRC-32C; `crc` is the value of the bytes before these, or any seed. */
    uint32_t (*crc)(uint32_t crc, const uint8_t *bytes, size_t size);
} mm_routines;

extern const mm_routines *mm_simd;
extern const mm_routines mm_portable;

/* Sets mm_simd: to the portable routines, or to the fastest that this processor runs. */
void mm_choose_routines(bool portable);
const mm_routines *mm_avx2_routines(void); /* NULL where the processor lacks AVX2 */

#endif
