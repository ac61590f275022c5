/* Splitting an observation into frames and joining it again, compiled like codec.h.
 *
 * The including file defines ROUTINE. The loops are plain, with constant sizes
 * for the common stacks, so that the compiler vectorises them.
 */

#define SIZED(call, inner)                                                                         \
    switch (inner) {                                                                               \
    case 1: call(1); break;                                                                        \
    case 2: call(2); break;                                                                        \
    case 3: call(3); break;                                                                        \
    case 4: call(4); break;                                                                        \
    default: call((size_t)(inner));                                                                \
    }

ROUTINE static void split4(const uint8_t *restrict in, size_t n, uint8_t *restrict a,
                           uint8_t *restrict b, uint8_t *restrict c, uint8_t *restrict d) {
    for (size_t i = 0; i < n; i++) {
        a[i] = in[4 * i];
        b[i] = in[4 * i + 1];
        c[i] = in[4 * i + 2];
        d[i] = in[4 * i + 3];
    }
}

ROUTINE static void join4(uint8_t *restrict out, size_t n, const uint8_t *restrict a,
                          const uint8_t *restrict b, const uint8_t *restrict c,
                          const uint8_t *restrict d) {
    for (size_t i = 0; i < n; i++) {
        out[4 * i] = a[i];
        out[4 * i + 1] = b[i];
        out[4 * i + 2] = c[i];
        out[4 * i + 3] = d[i];
    }
}

ROUTINE static void split(const mm_layout *layout, const uint8_t *observation, uint8_t *frames) {
    const size_t depth = layout->depth, outer = layout->outer, size = mm_frame_size(layout);
    if (depth == 4 && layout->inner == 1) {
        split4(observation, outer, frames, frames + size, frames + 2 * size, frames + 3 * size);
        return;
    }
    for (size_t k = 0; k < depth; k++) {
#define SPLIT(inner)                                                                               \
    for (size_t i = 0; i < outer; i++)                                                             \
    memcpy(frames + k * size + i * inner, observation + (i * depth + k) * inner, inner)
        SIZED(SPLIT, layout->inner)
    }
}

ROUTINE static void join(const mm_layout *layout, const uint8_t *const *frames,
                         uint8_t *observation) {
    const size_t depth = layout->depth, outer = layout->outer, size = mm_frame_size(layout);
    if (outer == 1) {
        for (size_t k = 0; k < depth; k++) memcpy(observation + k * size, frames[k], size);
    } else if (depth == 4 && layout->inner == 1) {
        join4(observation, outer, frames[0], frames[1], frames[2], frames[3]);
    } else {
        for (size_t k = 0; k < depth; k++) {
            const uint8_t *frame = frames[k];
#define JOIN(inner)                                                                                \
    for (size_t i = 0; i < outer; i++)                                                             \
    memcpy(observation + (i * depth + k) * inner, frame + i * inner, inner)
            SIZED(JOIN, layout->inner)
        }
    }
}
