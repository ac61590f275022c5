/* The routines in plain C11, and the choice between instruction sets. */
#include <string.h>

#include "simd.h"

#define ROUTINE

static uint8_t bytes_of_mask[256];
static uint32_t crc_table[8][256];

static inline uint64_t load64(const uint8_t *bytes) {
    uint64_t value;
    memcpy(&value, bytes, sizeof value);
    return value;
}

static inline unsigned word_bytes(unsigned mask) { return bytes_of_mask[mask]; }

static inline bool differs4(const uint8_t *a, const uint8_t *b) {
    uint64_t bits = 0;
    for (int i = 0; i < 4 * MM_LANE; i += 8) bits |= load64(a + i) ^ load64(b + i);
    return bits != 0;
}

static inline unsigned diff_mask(const uint8_t *a, const uint8_t *b) {
    uint16_t x[8], y[8];
    unsigned mask = 0;
    memcpy(x, a, MM_LANE);
    memcpy(y, b, MM_LANE);
    for (int word = 0; word < 8; word++) mask |= (unsigned)(x[word] != y[word]) << word;
    return mask;
}

static inline void pack(const uint8_t *lane, unsigned mask, uint8_t *end) {
    for (int word = 7; word >= 0; word--) {
        memcpy(end - 2, lane + 2 * word, 2);
        end -= 2 * (mask >> word & 1);
    }
}

static inline void blend(uint8_t *out, const uint8_t *base, const uint8_t *words, unsigned mask) {
    if (out != base) memcpy(out, base, MM_LANE);
    for (; mask; mask &= mask - 1, words += 2) memcpy(out + 2 * __builtin_ctz(mask), words, 2);
}

static void copy_out(uint8_t *to, const uint8_t *from, size_t size, bool large) {
    (void)large;
    memcpy(to, from, size);
}

#include "codec.h"
#include "stacks.h"

static uint32_t crc32c(uint32_t crc, const uint8_t *bytes, size_t size) {
    crc = ~crc;
    for (; size >= 8; size -= 8, bytes += 8) {
        uint64_t word = load64(bytes) ^ crc;
        crc = 0;
        for (int i = 0; i < 8; i++) crc ^= crc_table[7 - i][word >> 8 * i & 255];
    }
    for (; size; size--) crc = crc >> 8 ^ crc_table[0][(crc ^ *bytes++) & 255];
    return ~crc;
}

const mm_routines mm_portable = {"portable", encode, patch, unfold, split, join, copy_out, crc32c};
const mm_routines *mm_simd = &mm_portable;

static void fill_tables(void) {
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t crc = byte;
        for (int bit = 0; bit < 8; bit++) crc = crc >> 1 ^ (crc & 1 ? 0x82F63B78u : 0);
        crc_table[0][byte] = crc;
        bytes_of_mask[byte] = (uint8_t)(2 * __builtin_popcount(byte));
    }
    for (int k = 1; k < 8; k++)
        for (int byte = 0; byte < 256; byte++)
            crc_table[k][byte] = crc_table[k - 1][byte] >> 8 ^ crc_table[0][crc_table[k - 1][byte] & 255];
}

void mm_choose_routines(bool portable) {
    if (!crc_table[0][1]) fill_tables();
    const mm_routines *fastest = portable ? NULL : mm_avx2_routines();
    mm_simd = fastest ? fastest : &mm_portable;
}
