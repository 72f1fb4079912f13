/* The codec "exponents" of spec/format.md. Counts of elements are multiples of GROUP. */

enum { SYMBOLS = 3 * LEVELS };

KERNEL size_t smaller(size_t a, size_t b) { return a < b ? a : b; }
KERNEL size_t whole_groups(size_t count) { return (count + GROUP - 1) / GROUP * GROUP; }

KERNEL uint64_t read_mask(const uint8_t *from) {
    uint64_t mask;
    memcpy(&mask, from, sizeof mask);
    return mask;
}

KERNEL void write_mask(uint8_t *to, uint64_t mask) { memcpy(to, &mask, sizeof mask); }

/* The compiler turns these loops into vector code. */
KERNEL void split(const uint8_t *restrict data, size_t count, size_t width,
                  Plane *restrict planes) {
    if (width == 1) {
        memcpy(planes[0], data, count);
    } else if (width == 2) {
        for (size_t i = 0; i < count; i++) {
            uint16_t element;
            memcpy(&element, data + 2 * i, 2);
            uint8_t low = (uint8_t)element, high = (uint8_t)(element >> 8);
            uint8_t moved = (low ^ high) & 0x80;
            planes[0][i] = low ^ moved;
            planes[1][i] = high ^ moved;
        }
    } else {
        for (size_t i = 0; i < count; i++) {
            uint8_t low = data[4 * i + 2], high = data[4 * i + 3];
            uint8_t moved = (low ^ high) & 0x80;
            planes[0][i] = data[4 * i];
            planes[1][i] = data[4 * i + 1];
            planes[2][i] = low ^ moved;
            planes[3][i] = high ^ moved;
        }
    }
}

/* `width` vectors of elements, from one vector of each of their planes. */
INLINE void join(const vector *planes, size_t width, vector *out) {
    vector even[2], odd[2];
    if (width == 1) out[0] = planes[0];
    if (width == 2) zip(planes[0], planes[1], out);
    if (width == 4) {
        zip(planes[0], planes[2], even);
        zip(planes[1], planes[3], odd);
        zip(even[0], odd[0], out);
        zip(even[1], odd[1], out + 2);
    }
}

/* Encoding. Each function takes where to write, and gives where it stopped. */

KERNEL uint8_t varying_bits(const uint8_t *plane, size_t count) {
    uint8_t varying = 0;
    for (size_t at = 0; at < count && varying != 0xFF; at += GROUP)
        for (size_t i = 0; i < GROUP; i++) varying |= plane[at + i] ^ plane[0];
    return varying;
}

KERNEL uint8_t *write_bits(uint8_t *out, const uint8_t *plane, size_t count, uint8_t bits) {
    *out++ = bits;
    if (bits == 0xFF) {
        memcpy(out, plane, count);
        return out + count;
    }
    for (int bit = 0; bit < 8; bit++) {
        if (!(bits >> bit & 1)) continue;
        for (size_t at = 0; at < count; at += LANES, out += LANES / 8) {
            uint64_t mask = top_bits(load(plane + at) << (7 - bit));
            memcpy(out, &mask, LANES / 8);
        }
    }
    return out;
}

/* Steps of the golden ratio do not fall in with rows of any length. */
KERNEL void sample(const uint8_t *plane, size_t count, Histogram histogram) {
    memset(histogram, 0, sizeof(Histogram));
    for (uint32_t i = 0; i < SAMPLES; i++)
        histogram[plane[(uint64_t)(i * 0x9E3779B9u) * count >> 32]]++;
}

/* Finds the most frequent symbols, the lower first among equals. Gives the bits that the levels
 * would take for the sample. */
KERNEL uint32_t rank(const Histogram bytes, uint8_t bits, uint8_t *symbols) {
    uint32_t counts[256] = {0}, best[SYMBOLS + 1] = {0};
    for (size_t byte = 0; byte < 256; byte++) counts[byte & bits] += bytes[byte];
    for (uint32_t symbol = 0; symbol < 256; symbol++) {
        uint32_t score = counts[symbol] << 8 | (255 - symbol);
        size_t place = SYMBOLS;
        for (; place && best[place - 1] < score; place--) best[place] = best[place - 1];
        best[place] = score;
    }
    uint32_t left = SAMPLES, cost = 0;
    for (size_t place = 0; place < SYMBOLS; place++) {
        symbols[place] = (uint8_t)~best[place];
        cost += place % 3 ? 0 : 2 * left;
        left -= best[place] >> 8;
    }
    return cost + 8 * left;
}

/* Levels suit few symbols. Where exponents spread widely, as in Adam's second moments, their lowest
 * bit joins the `bits` that are stored as they are. Gives those. */
KERNEL uint8_t choose_symbols(const Histogram bytes, uint8_t bits, uint8_t lowest,
                              uint8_t *symbols) {
    uint32_t cost = rank(bytes, (uint8_t)~bits, symbols);
    uint8_t others[SYMBOLS], more = bits | lowest;
    if (cost <= 3 * SAMPLES || cost <= SAMPLES + rank(bytes, (uint8_t)~more, others)) return bits;
    memcpy(symbols, others, SYMBOLS);
    return more;
}

/* Writes one level's codes, and counts the symbols that it passes on. While the processor is busy
 * with that, it can fetch `ahead` bytes for each symbol from `next`. */
KERNEL size_t write_level(uint8_t *out, const uint8_t *in, size_t count, const uint8_t *symbols,
                          uint8_t *passed, const uint8_t *next, size_t ahead) {
    vector first = splat(symbols[0]), second = splat(symbols[1]), third = splat(symbols[2]);
    size_t passed_count = 0;
    for (size_t at = 0; at < count; at += GROUP, out += 16) {
        for (size_t line = 0; line < ahead; line++) prefetch(next + at * ahead + line * GROUP);
        uint64_t is_first = 0, is_second = 0, is_third = 0;
        for (size_t lane = 0; lane < GROUP; lane += LANES) {
            vector bytes = load(in + at + lane);
            is_first |= equal(bytes, first) << lane;
            is_second |= equal(bytes, second) << lane;
            is_third |= equal(bytes, third) << lane;
        }
        uint64_t low = ~(is_first | is_third), high = ~(is_first | is_second);
        write_mask(out, low);
        write_mask(out + 8, high);
        pack(passed + passed_count, in + at, low & high);
        passed_count += count_bits(low & high);
    }
    return passed_count;
}

KERNEL uint8_t *write_levels(uint8_t *out, uint8_t *in, size_t count, const uint8_t *symbols,
                             Scratch *scratch, const uint8_t *next, size_t ahead) {
    for (size_t level = 0; level < LEVELS; level++, symbols += 3, ahead = 0) {
        uint8_t *passed = scratch->passed[level % 2];
        size_t padded = whole_groups(count);
        memset(in + count, symbols[0], padded - count);
        count = write_level(out, in, padded, symbols, passed, next, ahead);
        out += padded / 4;
        in = passed;
    }
    memcpy(out, in, count);
    return out + count;
}

KERNEL size_t encode(const uint8_t *data, size_t length, size_t width, uint8_t exponent,
                     uint8_t *start, Histogram *samples, Scratch *scratch) {
    uint8_t *out = start, *top = scratch->planes[width - 1];
    uint8_t lowest = width > 1 && exponent & 0x80 ? 0x80 : exponent & (uint8_t)-exponent;
    *out++ = (uint8_t)width;
    for (size_t left = length / width / GROUP * GROUP; left && out < start + length;) {
        size_t count = smaller(left, BLOCK);
        /* All that follows works on this copy, which no other thread can change. */
        split(data, count, width, scratch->planes);
        data += count * width;
        left -= count;
        for (size_t k = 0; k + 1 < width; k++) {
            uint8_t *plane = scratch->planes[k], varying = varying_bits(plane, count);
            sample(plane, count, *samples++);
            *out++ = plane[0] & (uint8_t)~varying;
            out = write_bits(out, plane, count, varying);
        }
        sample(top, count, *samples);
        uint8_t bits = varying_bits(top, exponent == 0xFF ? 0 : count) & (uint8_t)~exponent;
        uint8_t *symbols = out;
        bits = choose_symbols(*samples++, bits, lowest, symbols);
        out = write_bits(out + SYMBOLS, top, count, bits);
        if (bits)
            for (size_t at = 0; at < count; at += LANES)
                store(top + at, load(top + at) & ~splat(bits));
        out = write_levels(out, top, count, symbols, scratch, data, left >= count ? width : 0);
    }
    size_t tail = length % (width * GROUP), size = (size_t)(out - start) + tail;
    if (size >= length) return 0;
    memcpy(out, data, tail);
    return size;
}

/* Decoding. Stored bytes are reached only through `take`, which checks their length. Every other
 * access is to a `Plane`, at a place that no content can move past its end. */

typedef struct {
    const uint8_t *at;
    size_t left;
} Input;

KERNEL const uint8_t *take(Input *input, size_t count) {
    if (count > input->left) return NULL;
    input->left -= count;
    input->at += count;
    return input->at - count;
}

typedef struct {
    uint8_t bits;
    const uint8_t *bytes; /* NULL if the input ended. */
} Bits;

KERNEL Bits take_bits(Input *input, size_t count) {
    const uint8_t *mask = take(input, 1);
    Bits found = {mask ? *mask : 0, NULL};
    if (mask) found.bytes = take(input, count / 8 * count_bits(found.bits));
    return found;
}

/* The mask of one vector, from an array of bits. */
INLINE uint64_t mask_at(const uint8_t *from) {
    uint64_t mask = 0;
    memcpy(&mask, from, LANES / 8);
    return mask;
}

/* The vector at `at` with its stored bits set. */
INLINE vector add_bits(vector bytes, Bits stored, size_t at, size_t count) {
    for (unsigned left = stored.bits; left; left &= left - 1, at += count)
        bytes |= spread(mask_at(stored.bytes + at / 8)) & splat((uint8_t)(left & -left));
    return bytes;
}

typedef struct {
    vector first, to_second, to_third, all;
    const uint8_t *codes, *passed;
} Level;

INLINE Level begin_level(const uint8_t *symbols, const uint8_t *codes, const uint8_t *passed) {
    vector first = splat(symbols[0]), second = splat(symbols[1]), third = splat(symbols[2]);
    return (Level){first, first ^ second, first ^ third, first ^ second ^ third, codes, passed};
}

/* The level's next vector, which starts at symbol `at`. */
INLINE vector read_symbols(Level *level, size_t at) {
    const uint8_t *codes = level->codes + at / GROUP * 16 + at % GROUP / 8;
    uint64_t lows = mask_at(codes), highs = mask_at(codes + 8);
    vector low = spread(lows), high = spread(highs), both = low & high;
    vector own = level->first ^ (low & level->to_second) ^ (high & level->to_third);
    vector others = unpack(level->passed, lows & highs, both);
    level->passed += count_bits(lows & highs);
    /* Where both bits are set, `own` has come to `all`. */
    return own ^ (both & (others ^ level->all));
}

/* Reads all levels but the first, whose codes it gives. They pass their symbols to passed[0]. */
KERNEL const uint8_t *read_levels(Input *input, size_t count, const uint8_t *symbols,
                                  Plane *passed) {
    const uint8_t *codes[LEVELS];
    size_t counts[LEVELS];
    for (size_t number = 0; number < LEVELS; number++) {
        counts[number] = whole_groups(count);
        if (!(codes[number] = take(input, counts[number] / 4))) return NULL;
        count = 0;
        for (const uint8_t *pair = codes[number]; pair < input->at; pair += 16)
            count += count_bits(read_mask(pair) & read_mask(pair + 8));
    }
    const uint8_t *rest = take(input, count);
    if (!rest) return NULL;
    memcpy(passed[(LEVELS - 1) % 2], rest, count);
    for (size_t number = LEVELS - 1; number; number--) {
        Level level = begin_level(symbols + 3 * number, codes[number], passed[number % 2]);
        for (size_t at = 0; at < counts[number]; at += LANES)
            store(passed[(number - 1) % 2] + at, read_symbols(&level, at));
    }
    return codes[0];
}

/* A plane below the top one: the stored bytes themselves, or else `plane`. */
KERNEL const uint8_t *read_plane(Input *input, size_t count, uint8_t *plane) {
    const uint8_t *constant = take(input, 1);
    Bits stored = take_bits(input, count);
    if (!constant || !stored.bytes) return NULL;
    if (stored.bits == 0xFF) return stored.bytes;
    vector bytes = splat(*constant);
    for (size_t at = 0; at < count; at += LANES)
        store(plane + at, add_bits(bytes, stored, at, count));
    return plane;
}

/* The first level and the join share a loop, which computes while memory takes its results. */
INLINE bool read_block(Input *input, uint8_t *out, size_t count, size_t width, bool streaming,
                       Scratch *scratch) {
    const uint8_t *planes[MAX_WIDTH] = {NULL};
    for (size_t k = 0; k + 1 < width; k++)
        if (!(planes[k] = read_plane(input, count, scratch->planes[k]))) return false;
    const uint8_t *symbols = take(input, SYMBOLS);
    Bits stored = take_bits(input, count);
    if (!symbols || !stored.bytes || stored.bits == 0xFF) return false;
    const uint8_t *codes = read_levels(input, count, symbols, scratch->passed);
    if (!codes) return false;
    Level level = begin_level(symbols, codes, scratch->passed[0]);
    for (size_t at = 0; at < count; at += LANES) {
        vector parts[MAX_WIDTH], joined[MAX_WIDTH];
        for (size_t k = 0; k + 1 < width; k++) parts[k] = load(planes[k] + at);
        parts[width - 1] = add_bits(read_symbols(&level, at), stored, at, count);
        if (width > 1) {
            vector moved = (parts[width - 2] ^ parts[width - 1]) & splat(0x80);
            parts[width - 2] ^= moved;
            parts[width - 1] ^= moved;
        }
        join(parts, width, joined);
        for (size_t k = 0; k < width; k++, out += LANES) put(out, joined[k], streaming);
    }
    return true;
}

KERNEL const char *decode(const uint8_t *stored, size_t stored_length, uint8_t *out, size_t length,
                          bool streaming, Scratch *scratch) {
    Input input = {stored, stored_length};
    const uint8_t *first = take(&input, 1);
    size_t width = first ? *first : 0;
    if (width != 1 && width != 2 && width != 4) return "its width is not 1, 2 or 4";
    streaming = streaming && can_stream(out);
    bool is_whole = true;
    while (is_whole && length >= width * GROUP) {
        size_t count = smaller(length / width / GROUP * GROUP, BLOCK);
        /* Each width gets code of its own. */
        is_whole = width == 1   ? read_block(&input, out, count, 1, streaming, scratch)
                   : width == 2 ? read_block(&input, out, count, 2, streaming, scratch)
                                : read_block(&input, out, count, 4, streaming, scratch);
        out += count * width;
        length -= count * width;
    }
    fence();
    if (!is_whole || input.left != length) return "its parts do not add up to its size";
    memcpy(out, input.at, length);
    return NULL;
}
