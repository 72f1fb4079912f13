/* The codec "differences" of spec/format.md. Python chooses each plane's form when writing. */

enum { ZEROS, RAW, LEVELS_OF_BYTES, SPARSE };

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

KERNEL void subtract(const uint8_t *data, const uint8_t *base, size_t count, size_t width,
                     uint8_t *restrict planes) {
    if (width == 1) SUBTRACT(uint8_t)
    if (width == 2) SUBTRACT(uint16_t)
    if (width == 4) SUBTRACT(uint32_t)
}

/* Unfolds and adds the elements inside each 64 bits at once, with no carry from one to the next. */
INLINE vector add_folded(vector base, vector folded, size_t width) {
    const uint64_t lowest = ~(uint64_t)0 / (((uint64_t)1 << 8 * width) - 1);
    const uint64_t highest = lowest << (8 * width - 1);
    vector signs = folded & lowest;
    vector change = (folded >> 1 & ~highest) ^ ((signs << 8 * width) - signs);
    return ((base & ~highest) + (change & ~highest)) ^ ((base ^ change) & highest);
}

INLINE void add(const uint8_t *const *planes, const uint8_t *base, size_t count, size_t width,
                uint8_t *out, bool streaming) {
    vector parts[MAX_WIDTH], folded[MAX_WIDTH];
    size_t at = 0;
    for (; count - at >= LANES; at += LANES) {
        for (size_t k = 0; k < width; k++) parts[k] = load(planes[k] + at);
        join(parts, width, folded);
        for (size_t k = 0; k < width; k++, base += LANES, out += LANES)
            put(out, add_folded(load(base), folded[k], width), streaming);
    }
    /* What is left fills whole vectors of elements, but not of a plane. */
    uint8_t rest[MAX_WIDTH * LANES];
    for (size_t i = 0; i < (count - at) * width; i++) rest[i] = planes[i % width][at + i / width];
    for (size_t i = 0; i < (count - at) * width; i += LANES)
        store(out + i, add_folded(load(base + i), load(rest + i), width));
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

/* False unless the mask marks exactly `kept` bytes. */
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

/* Gives the stored bytes themselves, or `plane`, or NULL if they break a rule. `spare` has room for
 * the planes inside this one. Each of those is no longer than it is. */
KERNEL const uint8_t *read_form(Input *input, size_t count, size_t depth, uint8_t *plane,
                                uint8_t *spare, Scratch *scratch) {
    const uint8_t *head = take(input, 1), *bytes;
    if (!head) return NULL;
    uint8_t form = *head;
    if (form == ZEROS) return memset(plane, 0, count);
    if (form == RAW) return take(input, count);
    uint32_t size;
    if (form > SPARSE || !(bytes = take(input, sizeof size))) return NULL;
    memcpy(&size, bytes, sizeof size);
    if (size >= count) return NULL;
    if (form == LEVELS_OF_BYTES)
        return (bytes = take(input, size)) && !decode(bytes, size, plane, count, false, scratch)
                   ? plane
                   : NULL;
    if (depth == DEPTH) return NULL;
    const uint8_t *mask =
        read_form(input, (count + 7) / 8, depth + 1, spare, spare + count, scratch);
    spare += (count + 7) / 8;
    bytes = mask ? read_form(input, size, depth + 1, spare, spare + size, scratch) : NULL;
    return bytes && unsqueeze(mask, bytes, size, plane, count) ? plane : NULL;
}

KERNEL bool apply(const uint8_t *stored, size_t stored_length, const uint8_t *base, uint8_t *out,
                  size_t length, bool streaming, uint8_t *room, Scratch *scratch) {
    Input input = {stored, stored_length};
    const uint8_t *first = take(&input, 1), *planes[MAX_WIDTH] = {NULL};
    size_t width = first ? *first : 0;
    if (width != 1 && width != 2 && width != 4) return false;
    size_t count = length / width;
    for (size_t k = 0; k < width; k++)
        if (!(planes[k] = read_form(&input, count, 0, room + k * count, room + length, scratch)))
            return false;
    streaming = streaming && can_stream(out);
    if (width == 1) add(planes, base, count, 1, out, streaming);
    if (width == 2) add(planes, base, count, 2, out, streaming);
    if (width == 4) add(planes, base, count, 4, out, streaming);
    fence();
    return !input.left;
}
