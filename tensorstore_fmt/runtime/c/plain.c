/* Standard C for any processor and compiler, with a 64-bit integer as a vector of 8 bytes. It also
 * defines what each operation means. Bit i of a mask stands for byte i of a vector. */

#include "core.h"

#define KERNELS tsf_plain
#define NAME "plain"
#define KERNEL static inline
#define LANES 8

typedef uint64_t vector;

#define ONES 0x0101010101010101u

/* Reads the bytes exactly once, which matters if another thread changes them. */
KERNEL vector load_once(const uint8_t *from) {
    vector value;
    memcpy(&value, from, LANES);
    volatile vector held = value;
    return held;
}

/* A store that may pass the cache by, to an aligned address. `fence` follows the last one. */
KERNEL void stream(uint8_t *to, vector value) { memcpy(to, &value, LANES); }
KERNEL void fence(void) {}

/* Multiplies the low 32 bits of each 64. */
KERNEL vector multiply(vector a, vector b) { return (a & 0xFFFFFFFFu) * (b & 0xFFFFFFFFu); }

/* Exchanges each 64 bits with their neighbour, if the vector has that. */
KERNEL vector swap(vector value) { return value; }

KERNEL vector splat(uint8_t byte) { return ONES * byte; }
KERNEL size_t count_bits(uint64_t mask) {
    mask -= mask >> 1 & ONES * 0x55;
    mask = (mask & ONES * 0x33) + (mask >> 2 & ONES * 0x33);
    return (size_t)(((mask + (mask >> 4)) & ONES * 0x0F) * ONES >> 56);
}

/* The mask of the bytes whose top bit is set. */
KERNEL uint64_t top_bits(vector value) { return (value >> 7 & ONES) * 0x0102040810204080u >> 56; }

/* The mask of the bytes that are equal. */
KERNEL uint64_t equal(vector a, vector b) {
    vector different = a ^ b;
    return top_bits(~(((different & splat(0x7F)) + splat(0x7F)) | different));
}

/* 0xFF for each bit that is set among a mask's first LANES, and 0 for the others. */
KERNEL vector spread(uint64_t mask) {
    return (((splat((uint8_t)mask) & 0x8040201008040201u) + splat(0x7F)) >> 7 & ONES) * 0xFF;
}

/* Two vectors that have the bytes of `a` and `b` in turn. */
KERNEL void zip(vector a, vector b, vector *out) {
    for (int half = 0; half < 2; half++, a >>= 32, b >>= 32) {
        vector pair[2] = {(uint32_t)a, (uint32_t)b};
        for (int i = 0; i < 2; i++) {
            pair[i] = (pair[i] | pair[i] << 16) & 0x0000FFFF0000FFFFu;
            pair[i] = (pair[i] | pair[i] << 8) & 0x00FF00FF00FF00FFu;
        }
        out[half] = pair[0] | pair[1] << 8;
    }
}

/* Writes the chosen bytes of a group side by side, and anything after them, up to a group. */
KERNEL void pack(uint8_t *to, const uint8_t *group, uint64_t mask) {
    for (int lane = 0; lane < GROUP; lane++) {
        *to = group[lane];
        to += mask >> lane & 1;
    }
}

/* Puts consecutive bytes into the chosen lanes, and anything into the others. `chosen` is the
 * spread mask. */
KERNEL vector unpack(const uint8_t *from, uint64_t mask, vector chosen) {
    (void)chosen;
    vector value = 0;
    for (int lane = 0; lane < LANES; lane++) {
        value |= (vector)*from << 8 * lane;
        from += mask >> lane & 1;
    }
    return value;
}

#include "kernels.h"
