/* The frame codec, written once and compiled into each instruction set's file.
 *
 * The including file defines ROUTINE (function attributes), and these lane operations:
 *   differs4(a, b)                  whether any of four lanes differs
 *   diff_mask(a, b)                 one bit for each word that differs
 *   pack(lane, mask, end)           writes the masked words so that they end at `end`;
 *                                   may scribble on the MM_LANE bytes before `end`
 *   blend(out, base, words, mask)   out = base with the masked words replaced
 *   word_bytes(mask)                twice the number of bits set
 *
 * Patch headers (gap, mask) grow from the front of a record and their words from the back, so
 * finding the next header never waits on the previous mask.
 */

static const uint8_t no_prediction[MM_LANE];

ROUTINE static size_t encode(const uint8_t *frame, const uint8_t *base, size_t lanes, size_t pitch,
                             uint8_t *out, size_t limit) {
    uint8_t *const end = out + limit + 4 * MM_LANE;
    uint8_t *front = out, *back = end;
    size_t cursor = 0;
    for (size_t lane = 0; lane < lanes; lane++) {
        if (base && lane % 4 == 0) {
            while (lane < lanes && !differs4(frame + lane * MM_LANE, base + lane * MM_LANE)) lane += 4;
            if (lane >= lanes) break;
        }
        size_t at = lane * MM_LANE;
        const uint8_t *guess = base ? base + at : pitch && at >= pitch ? frame + at - pitch : no_prediction;
        unsigned mask = diff_mask(frame + at, guess);
        while (lane - cursor > 255) {
            if (back - front < 4 * MM_LANE) return MM_TOO_BIG;
            if (!mask) break;
            *front++ = 255;
            *front++ = 0;
            cursor += 256;
        }
        /* Written whether or not the lane differs, and kept only if it does: no branch to mispredict. */
        front[0] = (uint8_t)(lane - cursor);
        front[1] = (uint8_t)mask;
        pack(frame + at, mask, back);
        back -= word_bytes(mask);
        front += mask ? 2 : 0;
        cursor = mask ? lane + 1 : cursor;
        if (back - front < 4 * MM_LANE) return MM_TOO_BIG;
    }
    memmove(front, back, (size_t)(end - back));
    return (size_t)(front - out) + (size_t)(end - back);
}

ROUTINE static bool patch(uint8_t *frame, size_t lanes, const uint8_t *record, size_t size) {
    ptrdiff_t front = 0, back = (ptrdiff_t)size;
    for (size_t lane = 0; back - front >= 2; lane++) {
        unsigned mask = record[front + 1];
        lane += record[front];
        front += 2;
        back -= word_bytes(mask);
        if (lane >= lanes || back < front) return false;
        blend(frame + lane * MM_LANE, frame + lane * MM_LANE, record + back, mask);
    }
    return front == back;
}

ROUTINE static bool unfold(uint8_t *frame, size_t lanes, size_t pitch, const uint8_t *record,
                           size_t size, uint8_t *masks) {
    ptrdiff_t front = 0, back = (ptrdiff_t)size;
    memset(masks, 0, lanes);
    for (size_t lane = 0; back - front >= 2; lane++) {
        unsigned mask = record[front + 1];
        lane += record[front];
        front += 2;
        back -= word_bytes(mask);
        if (lane >= lanes) return false;
        masks[lane] = (uint8_t)mask;
    }
    if (front != back) return false;

    const uint8_t *words = record + size;
    size_t lane = 0, top = pitch && mm_lanes(pitch) < lanes ? mm_lanes(pitch) : lanes;
    for (; lane < top; lane++) {
        words -= word_bytes(masks[lane]);
        blend(frame + lane * MM_LANE, no_prediction, words, masks[lane]);
    }
    for (; lane < lanes; lane++) {
        words -= word_bytes(masks[lane]);
        blend(frame + lane * MM_LANE, frame + lane * MM_LANE - pitch, words, masks[lane]);
    }
    return true;
}
