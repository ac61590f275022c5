/* Feeds the frame decoders mutated records, in buffers of exactly the promised size, and checks that
 * all routines agree. Built with sanitizers by tools/faults/fuzz. Usage: fuzz_codec SECONDS */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "simd.h"

#define REQUIRE(condition) ((condition) ? (void)0 : (fprintf(stderr, "failed: %s\n", #condition), abort()))

static size_t below(size_t bound) { return (size_t)rand() % bound; }

static void scribble(uint8_t *bytes, size_t size, size_t count) {
    while (size && count--) bytes[below(size)] = (uint8_t)(below(4) ? below(256) : 255);
}

static bool decode(const mm_routines *routines, uint8_t *frame, const uint8_t *base, size_t lanes, size_t pitch,
                   const uint8_t *record, size_t size) {
    uint8_t *exact = calloc(size + MM_LANE, 1), *masks = malloc(lanes);
    memcpy(exact, record, size);
    if (base) memcpy(frame, base, lanes * MM_LANE);
    bool sound = base ? routines->patch(frame, lanes, exact, size)
                      : routines->unfold(frame, lanes, pitch, exact, size, masks);
    free(exact);
    free(masks);
    return sound;
}

static size_t trial(void) {
    const size_t size = 1 + below(below(8) ? 600 : 12000), lanes = mm_lanes(size), limit = below(2 * size);
    const size_t pitch = below(4) ? MM_LANE + below(size) : 0;
    uint8_t *frame = calloc(mm_padded(size), 1), *other = calloc(mm_padded(size), 1);
    uint8_t *records[2] = {malloc(limit + 4 * MM_LANE), malloc(limit + 4 * MM_LANE)};
    uint8_t *outs[2] = {malloc(lanes * MM_LANE), malloc(lanes * MM_LANE)};
    scribble(other, size, below(1 + (size >> below(12))));
    memcpy(frame, other, size);
    scribble(frame, size, below(1 + (size >> below(12))));
    const uint8_t *base = below(2) ? other : NULL;

    size_t length = mm_simd->encode(frame, base, lanes, pitch, records[0], limit), decoded = 0;
    REQUIRE(length == mm_portable.encode(frame, base, lanes, pitch, records[1], limit));
    REQUIRE(length == MM_TOO_BIG || (length <= limit && !memcmp(records[0], records[1], length)));
    for (; length != MM_TOO_BIG && decoded < 20; decoded++) {
        bool sound = decode(mm_simd, outs[0], base, lanes, pitch, records[0], length);
        REQUIRE(sound == decode(&mm_portable, outs[1], base, lanes, pitch, records[0], length));
        REQUIRE(!sound || !memcmp(outs[0], outs[1], size));
        REQUIRE(decoded || (sound && !memcmp(outs[0], frame, size)));
        memcpy(records[0], records[1], length);
        if (!below(5)) length = below(length + 1);
        scribble(records[0], length, 1 + below(3));
    }
    void *buffers[] = {frame, other, records[0], records[1], outs[0], outs[1]};
    for (size_t i = 0; i < sizeof buffers / sizeof *buffers; i++) free(buffers[i]);
    return decoded;
}

int main(int argc, char **argv) {
    size_t records = 0;
    mm_choose_routines(false);
    for (time_t end = time(NULL) + (argc > 1 ? atoi(argv[1]) : 600); time(NULL) <= end;) records += trial();
    printf("%zu records decoded by the %s and the portable routines\n", records, mm_simd->name);
    return 0;
}
