/* One instruction set's `Kernels`, made of the operations that plain.c describes. */

#ifdef __GNUC__
#define INLINE KERNEL __attribute__((always_inline))
#else
#define INLINE KERNEL
#endif

KERNEL vector load(const void *from) {
    vector value;
    memcpy(&value, from, LANES);
    return value;
}

KERNEL void store(void *to, vector value) { memcpy(to, &value, LANES); }

KERNEL void put(uint8_t *to, vector value, bool streaming) {
    if (streaming)
        stream(to, value);
    else
        store(to, value);
}

/* Streaming stores are fast only where they fill whole cache lines. */
KERNEL bool can_stream(const uint8_t *to) { return (uintptr_t)to % GROUP == 0; }

KERNEL void prefetch(const uint8_t *from) {
#ifdef __GNUC__
    __builtin_prefetch(from);
#else
    (void)from;
#endif
}

#include "codec.h"
#include "differences.h"
#include "hash.h"

const Kernels KERNELS = {NAME, hash, encode, decode, subtract, squeeze, apply};
