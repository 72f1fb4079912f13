/* The operations of plain.c with AVX2. */

#include "core.h"

#ifdef HAS_X86
#include <immintrin.h>

#define KERNELS tsf_avx2
#define NAME "avx2"
#define KERNEL static inline __attribute__((target("avx2,popcnt")))
#define LANES 32

typedef uint64_t vector __attribute__((vector_size(LANES)));

KERNEL vector load_once(const uint8_t *from) {
    __m256i value = _mm256_loadu_si256((const void *)from);
    __asm__("" : "+x"(value));
    return (vector)value;
}

KERNEL void stream(uint8_t *to, vector value) { _mm256_stream_si256((void *)to, (__m256i)value); }
KERNEL void fence(void) { _mm_sfence(); }

KERNEL vector multiply(vector a, vector b) {
    return (vector)_mm256_mul_epu32((__m256i)a, (__m256i)b);
}

KERNEL vector swap(vector value) { return (vector)_mm256_shuffle_epi32((__m256i)value, 0x4E); }
KERNEL vector splat(uint8_t byte) { return (vector)_mm256_set1_epi8((char)byte); }
KERNEL size_t count_bits(uint64_t mask) { return (size_t)__builtin_popcountll(mask); }
KERNEL uint64_t top_bits(vector value) { return (uint32_t)_mm256_movemask_epi8((__m256i)value); }

KERNEL uint64_t equal(vector a, vector b) {
    return top_bits((vector)_mm256_cmpeq_epi8((__m256i)a, (__m256i)b));
}

KERNEL vector spread(uint64_t mask) {
    const int64_t ones = 0x0101010101010101;
    const __m256i bytes = _mm256_setr_epi64x(0, ones, 2 * ones, 3 * ones);
    const __m256i bits = _mm256_set1_epi64x((int64_t)0x8040201008040201u);
    __m256i copies = _mm256_shuffle_epi8(_mm256_set1_epi32((int)mask), bytes);
    return (vector)_mm256_cmpeq_epi8(copies & bits, bits);
}

KERNEL void zip(vector a, vector b, vector *out) {
    __m256i low = _mm256_unpacklo_epi8((__m256i)a, (__m256i)b);
    __m256i high = _mm256_unpackhi_epi8((__m256i)a, (__m256i)b);
    out[0] = (vector)_mm256_inserti128_si256(low, _mm256_castsi256_si128(high), 1);
    out[1] = (vector)_mm256_permute2x128_si256(low, high, 0x31);
}

KERNEL void pack(uint8_t *to, const uint8_t *group, uint64_t mask) {
    for (int at = 0; at < GROUP; at += 8) {
        uint8_t eight = (uint8_t)(mask >> at);
        __m128i lanes = _mm_loadl_epi64((const void *)&tsf_chosen_lanes[eight]);
        __m128i bytes = _mm_loadl_epi64((const void *)(group + at));
        _mm_storel_epi64((void *)to, _mm_shuffle_epi8(bytes, lanes));
        to += count_bits(eight);
    }
}

/* A lane's byte is the one whose number is the count of the chosen lanes before it. A shuffle works
 * on halves of 16 lanes. */
KERNEL vector unpack(const uint8_t *from, uint64_t mask, vector chosen) {
    __m256i before = _mm256_slli_si256((__m256i)(chosen & splat(1)), 1);
    before = _mm256_add_epi8(before, _mm256_slli_si256(before, 1));
    before = _mm256_add_epi8(before, _mm256_slli_si256(before, 2));
    before = _mm256_add_epi8(before, _mm256_slli_si256(before, 4));
    before = _mm256_add_epi8(before, _mm256_slli_si256(before, 8));
    __m128i first = _mm_loadu_si128((const void *)from);
    __m128i second = _mm_loadu_si128((const void *)(from + count_bits(mask & 0xFFFF)));
    return (vector)_mm256_shuffle_epi8(_mm256_set_m128i(second, first), before);
}

#include "kernels.h"
#endif
