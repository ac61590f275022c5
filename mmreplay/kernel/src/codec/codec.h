/* The frame codec, written once and compiled into each instruction set's file.
 *
 * The including file defines ROUTINE (function attributes), the type `block16`, and these:
 *
 * - load(bytes) and store(bytes, block16).
 * - shuffle(block16, order), whose byte i is block[order[i]].
 * - blend(base, bytes, mask), which is base with the masked bytes replaced.
 * - pack(block16, mask, end), which writes the masked bytes so that they end at `end`. It may
 *   scribble on the 2 * MM_BLOCK16 bytes before `end`.
 * - changed_bytes(a, b), with one bit for each byte that differs.
 * - changed_blocks(a, b), with one bit for each of eight blocks that differs.
 *
 * docs/format.md describes the records.
 */

enum { FROM_BASE, FROM_LEFT, FROM_ABOVE, FROM_KEY }; /* what predicts a patched block */

static const uint8_t no_prediction[MM_BLOCK16];

ROUTINE static inline unsigned diff_mask(block16 a, block16 b) {
    return mm_covering_mask[changed_bytes(a, b)];
}

/* Headers grow from the front of a record and their bytes from the back, so finding the next header
 * never waits on the previous mask. A key frame has a mask for every block16, unless it is blank.
 */
ROUTINE static size_t encode_key(const mm_layout *layout, const uint8_t *frame, uint8_t *out,
                                 size_t limit) {
    const size_t blocks = mm_blocks16(mm_frame_size(layout)), pitch = layout->pitch;
    if (blocks > limit) return MM_TOO_BIG;
    uint8_t *const end = out + limit + 4 * MM_BLOCK16;
    uint8_t *back = end;
    for (size_t index = 0; index < blocks; index++) {
        const size_t at = index * MM_BLOCK16;
        const block16 here = load(frame + at);
        const unsigned mask =
            diff_mask(here, load(pitch && at >= pitch ? frame + at - pitch : no_prediction));
        out[index] = (uint8_t)mask;
        pack(here, mask, back);
        back -= mm_mask_size[mask];
        if (back < out + blocks + 4 * MM_BLOCK16) return MM_TOO_BIG;
    }
    memmove(out + blocks, back, (size_t)(end - back));
    return back == end ? 0 : blocks + (size_t)(end - back);
}

/* The least of these is the cheapest prediction. */
ROUTINE static inline unsigned rate(block16 here, block16 guess, unsigned source) {
    return diff_mask(here, guess) << 2 | source;
}

static inline unsigned least(unsigned a, unsigned b) { return a < b ? a : b; }

ROUTINE static size_t encode_patch(const mm_layout *layout, const uint8_t *frame,
                                   const uint8_t *base, const uint8_t *key, uint8_t *out,
                                   size_t limit) {
    const size_t blocks = mm_blocks16(mm_frame_size(layout)), pitch = layout->pitch;
    const block16 repeat = load(mm_repeat_order[layout->pixel]);
    uint8_t *const end = out + limit + 4 * MM_BLOCK16;
    uint8_t *front = out, *back = end;
    for (size_t first = 0, cursor = 0; first < blocks; first += 64) {
        uint64_t changed = 0;
        for (size_t k = 0; k < 64 && first + k < blocks; k += 8)
            changed |= (uint64_t)changed_blocks(frame + (first + k) * MM_BLOCK16,
                                                base + (first + k) * MM_BLOCK16)
                       << k;
        for (; changed; changed &= changed - 1) {
            const size_t index = first + (size_t)__builtin_ctzll(changed), at = index * MM_BLOCK16;
            while (index - cursor > MM_LEAP) {
                const size_t leaps =
                    (index - cursor - 1) / MM_LEAP < 8 ? (index - cursor - 1) / MM_LEAP : 8;
                if (back - front < 4 * MM_BLOCK16) return MM_TOO_BIG;
                *front++ = (uint8_t)((MM_LEAP - 1 + leaps) << 2);
                *front++ = 0;
                cursor += MM_LEAP * leaps + 1;
            }
            const block16 here = load(frame + at);
            unsigned best =
                least(rate(here, load(base + at), FROM_BASE), rate(here, load(key + at), FROM_KEY));
            if (at)
                best = least(best,
                             rate(here, shuffle(load(frame + at - MM_BLOCK16), repeat), FROM_LEFT));
            if (pitch && at >= pitch)
                best = least(best, rate(here, load(frame + at - pitch), FROM_ABOVE));
            *front++ = (uint8_t)((index - cursor) << 2 | (best & 3));
            *front++ = (uint8_t)(best >> 2);
            pack(here, best >> 2, back);
            back -= mm_mask_size[best >> 2];
            cursor = index + 1;
            if (back - front < 4 * MM_BLOCK16) return MM_TOO_BIG;
        }
    }
    memmove(front, back, (size_t)(end - back));
    return (size_t)(front - out) + (size_t)(end - back);
}

/* Tables serve all four sources, so that choosing among them is no branch. */
ROUTINE static bool decode_patch(const mm_layout *layout, uint8_t *frame, const uint8_t *key,
                                 const uint8_t *record, size_t size, uintptr_t *coming) {
    const size_t end = mm_blocks16(mm_frame_size(layout)) * MM_BLOCK16;
    const uint8_t *const sources[4] = {frame, frame - MM_BLOCK16, frame - layout->pitch, key};
    const block16 same = load(mm_repeat_order[MM_BLOCK16]);
    const block16 orders[4] = {same, load(mm_repeat_order[layout->pixel]), same, same};
    const size_t *const strides = mm_strides, *const sizes = mm_mask_size;
    const uint8_t *front = record, *back = record + size;
    uintptr_t line = *coming;
    for (size_t at = -(size_t)MM_BLOCK16; front < back; line += 64) {
        __builtin_prefetch((const void *)line, 0, 2);
        const size_t head = front[0], mask = front[1];
        at += strides[head];
        front += 2;
        back -= sizes[mask];
        if (__builtin_expect(at >= end, 0)) return false;
        store(frame + at,
              blend(shuffle(load(sources[head & 3] + at), orders[head & 3]), back, mask));
    }
    *coming = line;
    return front == back;
}

ROUTINE static bool decode_key(const mm_layout *layout, uint8_t *frame, const uint8_t *record,
                               size_t size, uintptr_t *coming) {
    const size_t blocks = mm_blocks16(mm_frame_size(layout)), pitch = layout->pitch;
    if (!size) memset(frame, 0, blocks * MM_BLOCK16);
    if (size < blocks) return !size;

    const uint8_t *back = record + size, *above = frame - pitch;
    const size_t top = pitch && mm_blocks16(pitch) < blocks ? mm_blocks16(pitch) : blocks;
    const uintptr_t first_line = *coming - 64 * top;
    size_t index = 0;
    for (; index < top; index++) {
        back -= mm_mask_size[record[index]];
        if (back < record) return false;
        store(frame + index * MM_BLOCK16, blend(load(no_prediction), back, record[index]));
    }
#pragma GCC unroll 4
    for (; index < blocks; index++) {
        const size_t mask = record[index];
        back -= mm_mask_size[mask];
        if (__builtin_expect(back < record, 0)) return false;
        store(frame + index * MM_BLOCK16, blend(load(above + index * MM_BLOCK16), back, mask));
        __builtin_prefetch((const void *)(first_line + 64 * index), 0, 2);
    }
    *coming = first_line + 64 * blocks;
    return back == record + blocks;
}
