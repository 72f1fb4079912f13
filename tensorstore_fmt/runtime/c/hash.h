/* XXH3-128 with seed 0 for long inputs, as its specification defines it. A stripe is a group of 64
 * bytes. The low half of such a digest is the input's XXH3-64. */

enum { VECTORS = GROUP / LANES, STRIPES_IN_A_ROUND = 16, AHEAD = 2048 };

static const uint64_t SECRET[24] = {
    0xBE4BA423396CFEB8, 0x1CAD21F72C81017C, 0xDB979083E96DD4DE, 0x1F67B3B7A4A44072,
    0x78E5C0CC4EE679CB, 0x2172FFCC7DD05A82, 0x8E2443F7744608B8, 0x4C263A81E69035E0,
    0xCB00C391BB52283C, 0xA32E531B8B65D088, 0x4EF90DA297486471, 0xD8ACDEA946EF1938,
    0x3F349CE33F76FAA8, 0x1D4F0BC7C7BBDCF9, 0x3159B4CD4BE0518A, 0x647378D9C97E9FC8,
    0xC3EBD33483ACC5EA, 0xEB6313FAFFA081C5, 0x49DAF0B751DD0D17, 0x9E68D429265516D3,
    0xFCA1477D58BE162B, 0xCE31D07AD1B8F88F, 0x280416958F3ACB45, 0x7E404BBBCAFBD7AF,
};
/* Where each step takes its part of the secret, in bytes. */
enum { LAST_STRIPE_KEY = 121, SCRAMBLE_KEY = 128, LOW_KEY = 11, HIGH_KEY = 117 };

#define PRIME32_1 0x9E3779B1u
#define PRIME64_1 0x9E3779B185EBCA87u
#define PRIME64_2 0xC2B2AE3D27D4EB4Fu

static const uint64_t INITIAL[8] = {
    0xC2B2AE3D,         PRIME64_1,  PRIME64_2,          0x165667B19E3779F9,
    0x85EBCA77C2B2AE63, 0x85EBCA77, 0x27D4EB2F165667C5, PRIME32_1,
};

KERNEL const uint8_t *key(size_t offset) { return (const uint8_t *)SECRET + offset; }

KERNEL void add_stripe(vector *sums, const uint8_t *data, size_t at, size_t key_offset,
                       uint8_t *copy, bool streaming) {
    prefetch((const uint8_t *)((uintptr_t)data + at + AHEAD));
    for (size_t i = 0; i < VECTORS; i++) {
        vector value = load_once(data + at + i * LANES);
        if (copy) put(copy + at + i * LANES, value, streaming);
        vector keyed = value ^ load(key(key_offset + i * LANES));
        sums[i] += multiply(keyed, keyed >> 32);
        sums[i ^ (LANES == 8)] += swap(value);
    }
}

KERNEL void scramble(vector *sums) {
    const vector prime = splat(0) + PRIME32_1;
    for (size_t i = 0; i < VECTORS; i++) {
        vector mixed = sums[i] ^ sums[i] >> 47 ^ load(key(SCRAMBLE_KEY + i * LANES));
        sums[i] = multiply(mixed, prime) + (multiply(mixed >> 32, prime) << 32);
    }
}

/* The two halves of the 128-bit product, combined. */
KERNEL uint64_t folded_product(uint64_t a, uint64_t b) {
    uint64_t a_low = (uint32_t)a, b_low = (uint32_t)b;
    uint64_t first = (a >> 32) * b_low + (a_low * b_low >> 32);
    uint64_t second = a_low * (b >> 32) + (uint32_t)first;
    return a * b ^ ((a >> 32) * (b >> 32) + (first >> 32) + (second >> 32));
}

KERNEL uint64_t merge(const uint64_t *sums, size_t key_offset, uint64_t result) {
    uint64_t keys[8];
    memcpy(keys, key(key_offset), sizeof keys);
    for (size_t i = 0; i < 8; i += 2)
        result += folded_product(sums[i] ^ keys[i], sums[i + 1] ^ keys[i + 1]);
    result = (result ^ result >> 37) * 0x165667919E3779F9u;
    return result ^ result >> 32;
}

KERNEL Digest hash(const uint8_t *data, size_t length, uint8_t *copy, bool streaming) {
    streaming = streaming && can_stream(copy);
    vector sums[VECTORS];
    for (size_t i = 0; i < VECTORS; i++) sums[i] = load((const uint8_t *)INITIAL + i * LANES);
    size_t at = 0, last = (length - 1) / GROUP * GROUP;
    while (last - at >= STRIPES_IN_A_ROUND * GROUP) {
        for (size_t stripe = 0; stripe < STRIPES_IN_A_ROUND; stripe++, at += GROUP)
            add_stripe(sums, data, at, 8 * stripe, copy, streaming);
        scramble(sums);
    }
    for (size_t stripe = 0; at < last; stripe++, at += GROUP)
        add_stripe(sums, data, at, 8 * stripe, copy, streaming);
    add_stripe(sums, data, length - GROUP, LAST_STRIPE_KEY, copy, streaming);
    fence();
    uint64_t words[8];
    for (size_t i = 0; i < VECTORS; i++) store((uint8_t *)words + i * LANES, sums[i]);
    return (Digest){merge(words, LOW_KEY, length * PRIME64_1),
                    merge(words, HIGH_KEY, ~(length * PRIME64_2))};
}
