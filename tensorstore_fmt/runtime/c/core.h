/* The compiled core does the work on one chunk, without Python. kernels.h has the algorithms, and
 * each instruction set's file includes it after defining a few vector operations. */

#ifndef TSF_CORE_H
#define TSF_CORE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#if defined(__x86_64__) && defined(__GNUC__)
#define HAS_X86 1
#elif defined(__aarch64__) && defined(__GNUC__)
#define HAS_NEON 1
#endif

enum {
    GROUP = 64,      /* The bytes that one 64-bit mask stands for. */
    BLOCK = 1 << 16, /* The elements that are coded together, while they are in the cache. */
    LEVELS = 4,
    SAMPLES = 512, /* The elements of a block by which its symbols are ranked. */
    MAX_WIDTH = 4,
    DEPTH = 3, /* How deeply sparse planes may nest. */
    /* A chunk's planes, and at each depth a mask and its bytes. Little of it is ever touched. */
    ROOM = 1 + 2 * DEPTH,
    SHORTEST_HASH = 256,
    /* Encoding can pass the length of its input by so much before it gives up. */
    SPARE = (MAX_WIDTH + 2) * BLOCK + 4 * GROUP,
};

/* A vector operation may touch up to a group past the symbols that it is meant for. */
typedef uint8_t Plane[BLOCK + 5 * GROUP];

typedef struct {
    Plane planes[MAX_WIDTH];
    Plane passed[2];
} Scratch;

typedef struct {
    uint64_t low, high;
} Digest;

typedef uint16_t Histogram[256];

/* `streaming` writes past the cache, for bytes that will not be read again soon. */
typedef struct {
    const char *name;
    /* XXH3-128 of at least SHORTEST_HASH bytes. With a `copy`, the length is a multiple of GROUP.
     * Each byte is then read once, so that the copy has the very bytes that were hashed. */
    Digest (*hash)(const uint8_t *data, size_t length, uint8_t *copy, bool streaming);
    /* Gives the stored length, or 0 if that would be no less than `length`. `out` holds SPARE bytes
     * more than `data`. `samples` gets a histogram for each plane of each block. */
    size_t (*encode)(const uint8_t *data, size_t length, size_t width, uint8_t exponent,
                     uint8_t *out, Histogram *samples, Scratch *scratch);
    /* Takes any bytes at all, even ones that change meanwhile. Gives what is wrong, or NULL. */
    const char *(*decode)(const uint8_t *stored, size_t stored_length, uint8_t *out, size_t length,
                          bool streaming, Scratch *scratch);
    /* Splits the differences of `count` elements from the base's into planes, one after another. */
    void (*subtract)(const uint8_t *data, const uint8_t *base, size_t count, size_t width,
                     uint8_t *planes);
    /* Marks the bytes that are not 0, a bit each, and counts them. `packed` gets those bytes, and
     * has room for `count`. */
    size_t (*squeeze)(const uint8_t *plane, size_t count, uint8_t *mask, uint8_t *packed);
    /* Decodes differences from any bytes at all, and says whether they were valid. The length is a
     * multiple of GROUP, and `room` is ROOM times as long. */
    bool (*apply)(const uint8_t *stored, size_t stored_length, const uint8_t *base, uint8_t *out,
                  size_t length, bool streaming, uint8_t *room, Scratch *scratch);
} Kernels;

extern const Kernels tsf_avx512, tsf_avx2, tsf_neon, tsf_plain;

/* For each mask of 8 bits, the numbers of the bits that are set, a byte each. */
extern uint64_t tsf_chosen_lanes[256];

enum { MAX_KERNELS = 3 };

/* Call this first. It counts and lists the kernels that this processor runs, fastest first. */
size_t tsf_find_kernels(const Kernels *found[MAX_KERNELS]);

#endif
