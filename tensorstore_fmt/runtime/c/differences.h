/* The steps of the codec "differences" of spec/format.md that touch every byte. */

/* The sign goes to the lowest bit, so that a small difference of either sign is a small number. */
#define SUBTRACT(type)                                                                             \
    for (size_t i = 0; i < count; i++) {                                                           \
        type element, before;                                                                      \
        memcpy(&element, data + i * sizeof(type), sizeof(type));                                   \
        memcpy(&before, base + i * sizeof(type), sizeof(type));                                    \
        type change = (type)(element - before);                                                    \
        type folded = (type)(change << 1 ^ -(change >> (8 * sizeof(type) - 1)));                   \
        for (size_t k = 0; k < sizeof(type); k++)                                                  \
            planes[k * count + i] = (uint8_t)(folded >> 8 * k);                                    \
    }

#define ADD(type)                                                                                  \
    for (size_t i = 0; i < count; i++) {                                                           \
        type folded = 0, element;                                                                  \
        for (size_t k = 0; k < sizeof(type); k++) folded |= (type)((type)own[k][i] << 8 * k);      \
        memcpy(&element, base + i * sizeof(type), sizeof(type));                                   \
        element = (type)(element + (type)(folded >> 1 ^ -(folded & 1)));                           \
        memcpy(out + i * sizeof(type), &element, sizeof(type));                                    \
    }

KERNEL void subtract(const uint8_t *data, const uint8_t *base, size_t count, size_t width,
                     uint8_t *restrict planes) {
    if (width == 1) SUBTRACT(uint8_t)
    if (width == 2) SUBTRACT(uint16_t)
    if (width == 4) SUBTRACT(uint32_t)
}

KERNEL void add(const uint8_t *const *planes, const uint8_t *base, size_t count, size_t width,
                uint8_t *restrict out) {
    const uint8_t *own[MAX_WIDTH] = {NULL};
    memcpy(own, planes, width * sizeof *own);
    if (width == 1) ADD(uint8_t)
    if (width == 2) ADD(uint16_t)
    if (width == 4) ADD(uint32_t)
}

KERNEL size_t squeeze(const uint8_t *plane, size_t count, uint8_t *mask, uint8_t *packed) {
    size_t at = 0, kept = 0;
    for (; count - at >= GROUP; at += GROUP) {
        uint64_t zeros = 0;
        for (size_t lane = 0; lane < GROUP; lane += LANES)
            zeros |= equal(load(plane + at + lane), splat(0)) << lane;
        write_mask(mask + at / 8, ~zeros);
        pack(packed + kept, plane + at, ~zeros);
        kept += count_bits(~zeros);
    }
    for (; at < count; at++) {
        uint8_t byte = packed[kept] = plane[at], before = at % 8 ? mask[at / 8] : 0;
        mask[at / 8] = (uint8_t)(before | (byte != 0) << at % 8);
        kept += byte != 0;
    }
    return kept;
}

KERNEL bool unsqueeze(const uint8_t *mask, const uint8_t *packed, size_t kept, uint8_t *plane,
                      size_t count) {
    /* A vector's worth is read at a time, so the last bytes come from a copy with room after it. */
    uint8_t last[2 * GROUP] = {0};
    size_t at = 0;
    for (bool copied = false; count - at >= LANES; at += LANES) {
        if (kept < LANES && !copied) {
            packed = memcpy(last, packed, kept);
            copied = true;
        }
        uint64_t bits = mask_at(mask + at / 8);
        if (count_bits(bits) > kept) return false;
        vector chosen = spread(bits);
        store(plane + at, unpack(packed, bits, chosen) & chosen);
        packed += count_bits(bits);
        kept -= count_bits(bits);
    }
    for (; at < count; at++) {
        size_t is_set = mask[at / 8] >> at % 8 & 1;
        if (is_set > kept) return false;
        plane[at] = is_set ? *packed++ : 0;
        kept -= is_set;
    }
    return !kept;
}
