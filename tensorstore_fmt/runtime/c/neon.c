/* The operations of plain.c with NEON, which every 64-bit ARM processor has. */

#include "core.h"

#ifdef HAS_NEON
#include <arm_neon.h>

#define KERNELS tsf_neon
#define NAME "neon"
#define KERNEL static inline
#define LANES 16

typedef uint64x2_t vector;

KERNEL uint8x16_t lane_bits(void) { return (uint8x16_t)vdupq_n_u64(0x8040201008040201u); }

KERNEL vector load_once(const uint8_t *from) {
    uint8x16_t value = vld1q_u8(from);
    __asm__("" : "+w"(value));
    return (vector)value;
}

/* These processors notice a run of stores themselves. */
KERNEL void stream(uint8_t *to, vector value) { vst1q_u8(to, (uint8x16_t)value); }
KERNEL void fence(void) {}

KERNEL vector multiply(vector a, vector b) { return vmull_u32(vmovn_u64(a), vmovn_u64(b)); }
KERNEL vector swap(vector value) { return vextq_u64(value, value, 1); }
KERNEL vector splat(uint8_t byte) { return (vector)vdupq_n_u8(byte); }
KERNEL size_t count_bits(uint64_t mask) { return (size_t)__builtin_popcountll(mask); }

KERNEL uint64_t mask_of(uint8x16_t chosen) {
    uint8x16_t bits = vandq_u8(chosen, lane_bits());
    return vaddv_u8(vget_low_u8(bits)) | (uint64_t)vaddv_u8(vget_high_u8(bits)) << 8;
}

KERNEL uint64_t top_bits(vector value) { return mask_of(vcltzq_s8((int8x16_t)value)); }

KERNEL uint64_t equal(vector a, vector b) {
    return mask_of(vceqq_u8((uint8x16_t)a, (uint8x16_t)b));
}

KERNEL vector spread(uint64_t mask) {
    uint8x16_t copies = vcombine_u8(vdup_n_u8((uint8_t)mask), vdup_n_u8((uint8_t)(mask >> 8)));
    return (vector)vtstq_u8(copies, lane_bits());
}

KERNEL void zip(vector a, vector b, vector *out) {
    out[0] = (vector)vzip1q_u8((uint8x16_t)a, (uint8x16_t)b);
    out[1] = (vector)vzip2q_u8((uint8x16_t)a, (uint8x16_t)b);
}

KERNEL void pack(uint8_t *to, const uint8_t *group, uint64_t mask) {
    for (int at = 0; at < GROUP; at += 8) {
        uint8_t eight = (uint8_t)(mask >> at);
        vst1_u8(to, vtbl1_u8(vld1_u8(group + at), vcreate_u8(tsf_chosen_lanes[eight])));
        to += count_bits(eight);
    }
}

/* A lane's byte is the one whose number is the count of the chosen lanes before it. */
KERNEL vector unpack(const uint8_t *from, uint64_t mask, vector chosen) {
    (void)mask;
    const uint8x16_t zero = vdupq_n_u8(0);
    uint8x16_t before = vextq_u8(zero, (uint8x16_t)(chosen & splat(1)), 15);
    before = vaddq_u8(before, vextq_u8(zero, before, 15));
    before = vaddq_u8(before, vextq_u8(zero, before, 14));
    before = vaddq_u8(before, vextq_u8(zero, before, 12));
    before = vaddq_u8(before, vextq_u8(zero, before, 8));
    return (vector)vqtbl1q_u8(vld1q_u8(from), before);
}

#include "kernels.h"
#endif
