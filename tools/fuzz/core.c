/* The compiled core without Python, for sanitizers and emulators. core.py builds and runs it.
 *
 *     core fuzz ROUNDS SEED   every instruction set must agree, on valid and on damaged chunks
 *     core serve              the fastest one answers requests on its standard input
 */

#include <stdio.h>
#include <stdlib.h>

#include "core.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(start, size) ((void)(start))
#endif

#define CHECK(condition)                                                                           \
    if (!(condition)) exit(printf("line %d: %s\n", __LINE__, #condition) > 0)

enum { LONGEST = 3 * BLOCK * MAX_WIDTH, HISTOGRAMS = 4 * MAX_WIDTH, DAMAGES = 24 };

static const Kernels *kernels[MAX_KERNELS];
static size_t kernel_count;
static _Alignas(GROUP) Scratch scratch;
static uint64_t state, accepted, refused;

static size_t below(size_t limit) {
    state = state * 6364136223846793005u + 1442695040888963407u;
    return (size_t)(state >> 33) % limit;
}

/* Of the exact size, so that the sanitizer sees any step past either end. */
static uint8_t *copy_of(const uint8_t *data, size_t length) {
    void *copy = NULL;
    CHECK(!posix_memalign(&copy, GROUP, length));
    return data ? memcpy(copy, data, length) : copy;
}

static void make_data(uint8_t *data, size_t length, size_t width) {
    for (size_t k = 0; k < width; k++) {
        size_t varying = below(2) ? 0xFF : below(256), constant = below(256), spread = below(40);
        for (size_t at = k; at < length; at += width) {
            size_t byte = k + 1 < width ? below(256) : below(below(spread + 1) + 1);
            data[at] = (uint8_t)((byte & varying) ^ constant);
        }
    }
}

static size_t damage(uint8_t *stored, size_t size) {
    /* Masks and symbols come first, and the codes last. */
    size_t at = below(3) ? below(size) : below(size < 32 ? size : 32), left = size - at;
    switch (below(6)) {
    case 0: stored[at] ^= (uint8_t)(1 << below(8)); return size;
    case 1: stored[at] = (uint8_t)below(256); return size;
    case 2: memset(stored + at, below(2) ? 0xFF : 0, below(left) + 1); return size;
    case 3: memmove(stored + at, stored + at + 1, left - 1); return size - 1;
    case 4: return at;
    default: /* Every symbol is passed on, and there are enough bytes for that. */
        memset(stored + at, 0xFF, left + SPARE);
        return size + below(below(2) ? 2 * size < SPARE ? 2 * size : SPARE : GROUP);
    }
}

static void decode_alike(const uint8_t *bytes, size_t size, size_t length, const uint8_t *data) {
    uint8_t *stored = copy_of(bytes, size), *first = copy_of(NULL, length);
    uint8_t *out = copy_of(NULL, length);
    const char *problem = kernels[0]->decode(stored, size, first, length, below(2), &scratch);
    CHECK(!data || (!problem && !memcmp(first, data, length)));
    for (size_t i = 1; i < kernel_count; i++) {
        CHECK(!problem == !kernels[i]->decode(stored, size, out, length, below(2), &scratch));
        CHECK(problem || !memcmp(first, out, length));
    }
    ++*(problem ? &refused : &accepted);
    free(stored), free(first), free(out);
}

static void hash_alike(const uint8_t *data, size_t length) {
    if (length < SHORTEST_HASH) return;
    Digest first = kernels[0]->hash(data, length, NULL, false);
    for (size_t i = 0; i < kernel_count; i++) {
        uint8_t *copy = length % GROUP ? NULL : copy_of(NULL, length);
        Digest digest = kernels[i]->hash(data, length, copy, below(2));
        CHECK(digest.low == first.low && digest.high == first.high);
        CHECK(!copy || !memcmp(copy, data, length));
        free(copy);
    }
}

static uint8_t *write_form(uint8_t *out, const uint8_t *plane, size_t count, size_t depth) {
    static Histogram samples[4 * HISTOGRAMS];
    uint8_t *mask = copy_of(NULL, (count + 7) / 8), *packed = copy_of(NULL, count);
    uint8_t *coded = copy_of(NULL, count + SPARE);
    const Kernels *chosen = kernels[below(kernel_count)];
    uint32_t kept = (uint32_t)chosen->squeeze(plane, count, mask, packed);
    uint32_t size = (uint32_t)chosen->encode(plane, count, 1, 0xFC, coded, samples, &scratch);
    if (!kept && below(4)) {
        *out++ = 0;
    } else if (kept < count && depth < DEPTH && below(3)) {
        *out++ = 3, memcpy(out, &kept, 4);
        out = write_form(out + 4, mask, (count + 7) / 8, depth + 1);
        out = write_form(out, packed, kept, depth + 1);
    } else if (size && below(4)) {
        *out++ = 2, memcpy(out, &size, 4), memcpy(out + 4, coded, size), out += 4 + size;
    } else {
        *out++ = 1, memcpy(out, plane, count), out += count;
    }
    free(mask), free(packed), free(coded);
    return out;
}

static void apply_alike(const uint8_t *bytes, size_t size, const uint8_t *base, size_t length,
                        const uint8_t *data) {
    uint8_t *stored = copy_of(bytes, size), *first = copy_of(NULL, length);
    uint8_t *out = copy_of(NULL, length), *room = copy_of(NULL, ROOM * length);
    bool valid = kernels[0]->apply(stored, size, base, first, length, below(2), room, &scratch);
    CHECK(!data || (valid && !memcmp(first, data, length)));
    for (size_t i = 1; i < kernel_count; i++) {
        CHECK(valid ==
              kernels[i]->apply(stored, size, base, out, length, below(2), room, &scratch));
        CHECK(!valid || !memcmp(first, out, length));
    }
    ++*(valid ? &accepted : &refused);
    free(stored), free(first), free(out), free(room);
}

/* The data against a base that has some of its bytes, in forms that are chosen at random. */
static void fuzz_differences(const uint8_t *data, size_t length, size_t width) {
    static uint8_t stored[2 * LONGEST], damaged[2 * LONGEST + 4 * SPARE];
    uint8_t *base = copy_of(data, length), *planes = copy_of(NULL, length), *end = stored;
    size_t count = length / width, rarity = below(200) + 1;
    for (size_t at = 0; at < length; at += below(rarity) + 1) base[at] += (uint8_t)below(5);
    kernels[below(kernel_count)]->subtract(data, base, count, width, planes);
    *end++ = (uint8_t)width;
    for (size_t k = 0; k < width; k++) end = write_form(end, planes + k * count, count, 0);
    apply_alike(stored, (size_t)(end - stored), base, length, data);
    for (size_t round = 0; round < DAMAGES / 2; round++) {
        memcpy(damaged, stored, (size_t)(end - stored));
        apply_alike(damaged, damage(damaged, (size_t)(end - stored)), base, length, NULL);
    }
    free(base), free(planes);
}

static void fuzz_once(void) {
    static uint8_t damaged[LONGEST + 4 * SPARE];
    static const uint8_t exponents[] = {0xFF, 0x7C, 0x78};
    static Histogram samples[HISTOGRAMS];
    size_t width = (size_t)1 << below(3), most = below(50) ? 4096 : 3 * BLOCK * width;
    size_t length = below(8) ? (below(most / GROUP) + 1) * GROUP : below(most) + 1;
    uint8_t exponent = exponents[below(3)], *data = copy_of(NULL, length);
    uint8_t *stored = copy_of(NULL, length + SPARE), *other = copy_of(NULL, length + SPARE);
    make_data(data, length, width);
    hash_alike(data, length);
    if (length % GROUP == 0) fuzz_differences(data, length, width);
    size_t size = kernels[0]->encode(data, length, width, exponent, stored, samples, &scratch);
    for (size_t i = 1; i < kernel_count; i++) {
        CHECK(size == kernels[i]->encode(data, length, width, exponent, other, samples, &scratch));
        CHECK(!memcmp(stored, other, size));
    }
    if (size) decode_alike(stored, size, length, data);
    for (size_t round = 0; size && round < DAMAGES; round++) {
        memcpy(damaged, stored, size);
        size_t left = size;
        for (size_t times = below(3) + 1; left && times--;) left = damage(damaged, left);
        decode_alike(damaged, left, below(8) ? length : below(2 * length), NULL);
    }
    free(data), free(stored), free(other);
}

static void reply(const void *data, uint64_t size) {
    fwrite(&size, sizeof size, 1, stdout);
    fwrite(data, 1, size, stdout);
    fflush(stdout);
}

/* A request is four 64-bit integers and the input. Each has two replies. */
static void serve(void) {
    static Histogram samples[HISTOGRAMS];
    struct {
        uint64_t action, size, first, second;
    } request;
    while (fread(&request, sizeof request, 1, stdin)) {
        size_t size = request.size;
        uint8_t *in = copy_of(NULL, size), *out = copy_of(NULL, LONGEST + SPARE);
        CHECK(size <= LONGEST && request.first <= LONGEST && fread(in, 1, size, stdin) == size);
        if (request.action == 'h') {
            Digest digest = kernels[0]->hash(in, size, request.first ? out : NULL, request.second);
            reply(&digest, sizeof digest), reply(out, request.first ? size : 0);
        } else if (request.action == 'e') {
            uint8_t exponent = (uint8_t)request.second;
            reply(out,
                  kernels[0]->encode(in, size, request.first, exponent, out, samples, &scratch));
            reply(samples, sizeof samples);
        } else {
            const char *problem =
                kernels[0]->decode(in, size, out, request.first, request.second, &scratch);
            reply(out, request.first), reply(problem ? problem : "", problem ? strlen(problem) : 0);
        }
        free(in), free(out);
    }
}

int main(int count, char **arguments) {
    kernel_count = tsf_find_kernels(kernels);
    /* Each plane may be overrun by a group, and no further. */
    for (size_t k = 0; k < sizeof scratch / sizeof(Plane); k++)
        ASAN_POISON_MEMORY_REGION((uint8_t *)&scratch + k * sizeof(Plane) + BLOCK + GROUP,
                                  sizeof(Plane) - BLOCK - GROUP);
    if (count < 4) {
        serve();
        return 0;
    }
    state = strtoull(arguments[3], NULL, 10);
    for (size_t rounds = strtoull(arguments[2], NULL, 10); rounds--;) fuzz_once();
    printf("%lu %lu", (unsigned long)accepted, (unsigned long)refused);
    for (size_t i = 0; i < kernel_count; i++) printf(" %s", kernels[i]->name);
    return 0;
}
