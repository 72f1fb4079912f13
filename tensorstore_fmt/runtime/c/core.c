/* Choosing the instruction set at run time. */

#include "core.h"

uint64_t tsf_chosen_lanes[256];

size_t tsf_find_kernels(const Kernels *found[MAX_KERNELS]) {
    for (uint64_t mask = 0; mask < 256; mask++) {
        uint64_t lanes = 0;
        for (uint64_t lane = 8; lane--;)
            if (mask >> lane & 1) lanes = lanes << 8 | lane;
        tsf_chosen_lanes[mask] = lanes;
    }
    size_t count = 0;
#ifdef HAS_X86
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vbmi2"))
        found[count++] = &tsf_avx512;
    if (__builtin_cpu_supports("avx2")) found[count++] = &tsf_avx2;
#endif
#ifdef HAS_NEON
    found[count++] = &tsf_neon;
#endif
    found[count++] = &tsf_plain;
    return count;
}
