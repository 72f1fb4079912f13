/* The operations of plain.c with AVX-512, which packs and unpacks bytes by itself from VBMI2 on. */

#include "core.h"

#ifdef HAS_X86
#include <immintrin.h>

#define KERNELS tsf_avx512
#define NAME "avx512"
#define KERNEL static inline __attribute__((target("avx512f,avx512bw,avx512vbmi2,popcnt")))
#define LANES 64

typedef uint64_t vector __attribute__((vector_size(LANES)));

KERNEL vector load_once(const uint8_t *from) {
    __m512i value = _mm512_loadu_si512(from);
    __asm__("" : "+v"(value));
    return (vector)value;
}

KERNEL void stream(uint8_t *to, vector value) { _mm512_stream_si512((void *)to, (__m512i)value); }
KERNEL void fence(void) { _mm_sfence(); }

KERNEL vector multiply(vector a, vector b) {
    return (vector)_mm512_mul_epu32((__m512i)a, (__m512i)b);
}

KERNEL vector swap(vector value) {
    return (vector)_mm512_shuffle_epi32((__m512i)value, _MM_PERM_BADC);
}

KERNEL vector splat(uint8_t byte) { return (vector)_mm512_set1_epi8((char)byte); }
KERNEL size_t count_bits(uint64_t mask) { return (size_t)__builtin_popcountll(mask); }
KERNEL uint64_t top_bits(vector value) { return _mm512_movepi8_mask((__m512i)value); }
KERNEL uint64_t equal(vector a, vector b) { return _mm512_cmpeq_epi8_mask((__m512i)a, (__m512i)b); }
KERNEL vector spread(uint64_t mask) { return (vector)_mm512_movm_epi8(mask); }

KERNEL void zip(vector a, vector b, vector *out) {
    const __m512i order = _mm512_setr_epi64(0, 4, 1, 5, 2, 6, 3, 7);
    __m512i first = _mm512_permutexvar_epi64(order, (__m512i)a);
    __m512i second = _mm512_permutexvar_epi64(order, (__m512i)b);
    out[0] = (vector)_mm512_unpacklo_epi8(first, second);
    out[1] = (vector)_mm512_unpackhi_epi8(first, second);
}

/* These two work between registers, because AMD's processors are slow at the forms for memory. */
KERNEL void pack(uint8_t *to, const uint8_t *group, uint64_t mask) {
    __m512i bytes = _mm512_loadu_si512(group);
    _mm512_storeu_si512(to, _mm512_mask_compress_epi8(bytes, mask, bytes));
}

KERNEL vector unpack(const uint8_t *from, uint64_t mask, vector chosen) {
    (void)chosen;
    return (vector)_mm512_maskz_expand_epi8(mask, (__m512i)load_once(from));
}

#include "kernels.h"
#endif
