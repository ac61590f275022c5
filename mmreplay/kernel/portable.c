/* The routines for any processor, and the choice between instruction sets.
 *
 * Lanes are the compiler's generic vectors, which become NEON on Arm and SSE2 on x86. Shuffles and
 * CRC-32C, which C has no words for, use Arm's instructions where there are any.
 */
#include <string.h>

#include "simd.h"

#ifdef __aarch64__
#include <arm_acle.h>
#include <arm_neon.h>
#endif
#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

#define ROUTINE

typedef uint8_t lane __attribute__((vector_size(MM_LANE)));
typedef uint16_t lane_words __attribute__((vector_size(MM_LANE)));
typedef uint64_t lane_halves __attribute__((vector_size(MM_LANE)));

_Alignas(64) uint8_t mm_spread_order[256][MM_LANE], mm_pack_order[256][MM_LANE], mm_repeat_order[MM_LANE + 1][MM_LANE];
uint16_t mm_strides[256];
static uint8_t bytes_of_mask[256];
static uint32_t crc_table[8][256];

static inline uint64_t load64(const uint8_t *bytes) {
    uint64_t value;
    memcpy(&value, bytes, sizeof value);
    return value;
}

static inline size_t word_bytes(size_t mask) { return bytes_of_mask[mask]; }

static inline lane load(const uint8_t *bytes) {
    lane value;
    memcpy(&value, bytes, sizeof value);
    return value;
}

static inline void store(uint8_t *bytes, lane value) { memcpy(bytes, &value, sizeof value); }

static inline unsigned changed_lanes(const uint8_t *a, const uint8_t *b) {
    unsigned changed = 0;
    for (int i = 0; i < 8; i++) {
        const lane_halves bits = (lane_halves)(load(a + i * MM_LANE) ^ load(b + i * MM_LANE));
        changed |= (unsigned)((bits[0] | bits[1]) != 0) << i;
    }
    return changed;
}

static inline unsigned diff_mask(lane a, lane b) {
    const lane_words differs = (lane_words)((lane_words)a != (lane_words)b);
    const lane_halves bits = (lane_halves)(differs & (lane_words){1, 2, 4, 8, 16, 32, 64, 128});
    return (unsigned)((bits[0] | bits[1]) * 0x0001000100010001u >> 48);
}

#ifdef __aarch64__

static inline lane shuffle(lane bytes, lane order) { return (lane)vqtbl1q_u8((uint8x16_t)bytes, (uint8x16_t)order); }

static inline void pack(lane bytes, unsigned mask, uint8_t *end) {
    store(end - MM_LANE, shuffle(bytes, load(mm_pack_order[mask])));
}

static inline lane blend(lane base, const uint8_t *words, size_t mask) {
    return (lane)vqtbx1q_u8((uint8x16_t)base, vld1q_u8(words), vld1q_u8(mm_spread_order[mask]));
}

#else

static inline lane shuffle(lane bytes, lane order) {
    if (order[0] == 0) return bytes;
    if (order[0] == MM_LANE - 1) return (lane){0} + bytes[MM_LANE - 1];
    lane result;
    for (int i = 0; i < MM_LANE; i++) result[i] = bytes[order[i]];
    return result;
}

static inline void pack(lane bytes, unsigned mask, uint8_t *end) {
    for (int word = 7; word >= 0; word--) {
        const uint16_t value = ((lane_words)bytes)[word];
        memcpy(end - 2, &value, 2);
        end -= 2 * (mask >> word & 1);
    }
}

/* With no shuffle, each word moves up by 4, 2 and 1 places as the table says. */
static lane_words moves[256][4];

static inline lane_words choose(lane_words where, lane_words a, lane_words b) { return (where & a) | (~where & b); }

static inline lane blend(lane base, const uint8_t *words, size_t mask) {
    lane_halves v = (lane_halves)load(words);
    v = (lane_halves)choose(moves[mask][2], (lane_words)(lane_halves){0, v[0]}, (lane_words)v);
    v = (lane_halves)choose(moves[mask][1], (lane_words)(v << 32 | (lane_halves){0, v[0]} >> 32), (lane_words)v);
    v = (lane_halves)choose(moves[mask][0], (lane_words)(v << 16 | (lane_halves){0, v[0]} >> 48), (lane_words)v);
    return (lane)choose(moves[mask][3], (lane_words)v, (lane_words)base);
}

static void plan_move(unsigned mask, unsigned from, unsigned to) {
    for (int bit = 2; bit >= 0; bit--)
        if ((to - from) >> bit & 1) moves[mask][bit][from += 1u << bit] = 0xFFFF;
    moves[mask][3][to] = 0xFFFF;
}

#endif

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

#ifdef __aarch64__
__attribute__((target("+crc"))) static uint32_t crc32c_arm(uint32_t crc, const uint8_t *bytes, size_t size) {
    crc = ~crc;
    for (; size >= 8; size -= 8, bytes += 8) crc = __crc32cd(crc, load64(bytes));
    for (; size; size--) crc = __crc32cb(crc, *bytes++);
    return ~crc;
}
#endif

mm_routines mm_portable = {"portable", fold, diff, unfold, patch, split, join, copy_out, crc32c};
const mm_routines *mm_simd = &mm_portable;

static void fill_tables(void) {
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t crc = byte;
        for (int bit = 0; bit < 8; bit++) crc = crc >> 1 ^ (crc & 1 ? 0x82F63B78u : 0);
        crc_table[0][byte] = crc;
        const uint32_t gap = byte >> 2 < MM_LEAP ? byte >> 2 : MM_LEAP * ((byte >> 2) - MM_LEAP + 1);
        mm_strides[byte] = (uint16_t)((gap + 1) * MM_LANE);
        bytes_of_mask[byte] = (uint8_t)(2 * __builtin_popcount(byte));
    }
    for (int k = 1; k < 8; k++)
        for (int byte = 0; byte < 256; byte++)
            crc_table[k][byte] = crc_table[k - 1][byte] >> 8 ^ crc_table[0][crc_table[k - 1][byte] & 255];
    for (unsigned mask = 0; mask < 256; mask++) {
        unsigned packed = 0, start = MM_LANE - bytes_of_mask[mask];
        for (unsigned byte = 0; byte < MM_LANE; byte++) {
            bool chosen = mask >> byte / 2 & 1;
            mm_spread_order[mask][byte] = chosen ? (uint8_t)packed : 0x80;
#ifndef __aarch64__
            if (chosen) plan_move(mask, packed / 2, byte / 2);
#endif
            if (chosen) mm_pack_order[mask][start + packed++] = (uint8_t)byte;
        }
    }
    for (unsigned n = 1; n <= MM_LANE; n++)
        for (unsigned byte = 0; byte < MM_LANE; byte++) mm_repeat_order[n][byte] = (uint8_t)(MM_LANE - n + byte % n);
#if defined(__aarch64__) && defined(__linux__)
    if (getauxval(AT_HWCAP) & HWCAP_CRC32) mm_portable.crc = crc32c_arm;
#elif defined(__ARM_FEATURE_CRC32)
    mm_portable.crc = crc32c_arm;
#endif
}

void mm_choose_routines(bool portable) {
    if (!crc_table[0][1]) fill_tables();
    const mm_routines *fastest = portable ? NULL : mm_avx2_routines();
    mm_simd = fastest ? fastest : &mm_portable;
}
