/* The least that sampling raw frames can cost: stacks of four, copied into arrays that exist. */
#include <stdint.h>
#include <string.h>

enum { FRAME = 84 * 84, STACK = 4 * FRAME };

void gather(const uint8_t *frames, const int64_t *starts, int64_t count, uint8_t *obs,
            uint8_t *next_obs) {
    for (int64_t i = 0; i < count; i++) {
        memcpy(obs + i * STACK, frames + starts[i] * FRAME, STACK);
        memcpy(next_obs + i * STACK, frames + (starts[i] + 1) * FRAME, STACK);
    }
}
