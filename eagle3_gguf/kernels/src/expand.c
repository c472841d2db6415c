// The general path, for the types whose weights come out of a codebook. They are too costly to look up for
// every few tokens, so a product expands each panel to bytes, exactly, once for a whole batch of tokens.
#include "unpack.h"

#define PLACES 8  // A block has this many places of 32 weights. In `struct rows`, the stage is the place.

// What a vector of rows holds at one place.
struct place {
    words entries[8];  // These are indices in the codebook: four entries of 8 weights, or eight of 4.
    words signs;       // A set bit negates its weight.
    words scales;      // Each half of the place has a byte here. A stored n means 2n + 1.
    floats block_scale;
};

// These return the byte, or the pair of bytes, at an index that counts from the end of the head.
E3_INLINE words byte_at(struct rows r, size_t index) { return word(r, index / 4) >> index % 4 * 8 & 0xff; }
E3_INLINE words short_at(struct rows r, size_t index) {
    return word(r, index / 2) >> index % 2 * 16 & 0xffff;
}

E3_INLINE words twice(words byte) { return byte | byte << 8; }
E3_INLINE words both_nibbles(words byte) { return nibbles(byte | byte << 4, false); }

// Some types store seven signs of eight, and the number of negative weights is even.
E3_INLINE words with_parity(words sevens) {
    words parity = sevens ^ sevens >> 4;
    parity ^= parity >> 2;
    return sevens | field(parity ^ parity >> 1, 0, 1, 7);
}

// Reads a word that holds four sets of seven signs, and a scale.
E3_INLINE void read_signs_and_scale(struct place *p, words bits) {
    p->signs =
        with_parity((bits & 0x7f) | (bits << 1 & 0x7f00) | (bits << 2 & 0x7f0000) | (bits << 3 & 0x7f000000));
    p->scales = twice(bits >> 28);
}

#define READ(name) E3_INLINE void read_##name(struct rows r, struct place *p)
#define EACH_ENTRY(i, count) \
    UNROLL(8)                \
    for (int i = 0; i < count; i++)

READ(IQ2_XXS) {
    EACH_ENTRY (i, 4) p->entries[i] = word(r, 2 * r.stage) >> 8 * i & 0xff;
    read_signs_and_scale(p, word(r, 2 * r.stage + 1));
    p->block_scale = (floats)half(r, 0) / 8;
}

READ(IQ2_XS) {
    words sevens = {0};
    EACH_ENTRY (i, 4) {
        const words bits = word(r, 2 * r.stage + i / 2) >> i % 2 * 16;
        p->entries[i] = bits & 511;
        sevens |= (bits >> 9 & 0x7f) << 8 * i;
    }
    p->signs = with_parity(sevens);
    p->scales = both_nibbles(byte_at(r, 64 + r.stage));
    p->block_scale = (floats)half(r, 0) / 8;
}

READ(IQ2_S) {
    const words high = byte_at(r, 64 + r.stage);
    EACH_ENTRY (i, 4) p->entries[i] = (word(r, r.stage) >> 8 * i & 0xff) | (high << (8 - 2 * i) & 0x300);
    p->signs = word(r, 8 + r.stage);
    p->scales = both_nibbles(byte_at(r, 72 + r.stage));
    p->block_scale = (floats)half(r, 0) / 8;
}

READ(IQ3_XXS) {
    EACH_ENTRY (i, 8) p->entries[i] = word(r, 2 * r.stage + i / 4) >> i % 4 * 8 & 0xff;
    read_signs_and_scale(p, word(r, 16 + r.stage));
    p->block_scale = (floats)half(r, 0) / 4;
}

READ(IQ3_S) {
    const words high = byte_at(r, 64 + r.stage);
    EACH_ENTRY (i, 8)
        p->entries[i] = (word(r, 2 * r.stage + i / 4) >> i % 4 * 8 & 0xff) | (high << (8 - i) & 0x100);
    p->signs = word(r, 18 + r.stage);
    p->scales = twice(word(r, 26) >> 4 * r.stage & 15);
    p->block_scale = (floats)half(r, 0);
}

// An IQ1 weight is -1, 0 or 1, shifted by an eighth either way. Its codebook here holds eight times the
// weight shifted up, and from entry 2048 the same shifted down.
READ(IQ1_S) {
    const words bits = short_at(r, 16 + r.stage);
    EACH_ENTRY (i, 4)
        p->entries[i] = (word(r, r.stage) >> 8 * i & 0xff) | (bits >> 3 * i & 7) << 8 | bits >> 15 << 11;
    p->scales = twice(bits >> 12 & 7);
    p->block_scale = (floats)half(r, 0) / 8;
}

// Four 16-bit numbers each hold the scales of two places, and a nibble of the block's scale.
READ(IQ1_M) {
    const words high = short_at(r, 16 + r.stage), two = short_at(r, 24 + r.stage / 2) >> r.stage % 2 * 6;
    EACH_ENTRY (i, 4) p->entries[i] = (word(r, r.stage) >> 8 * i & 0xff) | (high >> 4 * i & 15) << 8;
    p->scales = (two & 7) | (two << 5 & 0x700);
    words scale = {0};
    EACH_ENTRY (i, 4) scale |= short_at(r, 24 + i) >> 12 << 4 * i;
    uint16_t halves[LANES];
    for (int lane = 0; lane < LANES; lane++) halves[lane] = scale[lane];
    p->block_scale = load_halves(halves) / 8;
}

E3_INLINE struct place read_place(struct rows r) {
    struct place p = {0};
#define CASE(name, number, ...) \
    case number: read_##name(r, &p); break;
    switch (r.type) { E3_EACH_CODEBOOK_FORMAT(CASE) }
#undef CASE
    return p;
}

// Negates those of a group's weights whose bit of `signs` is set.
E3_INLINE words with_signs(words four, words signs, int group) {
    const words nibble = signs >> 4 * group & 15;
    const words ones = nibble * 0x00204081 & 0x01010101;
    // No weight is zero, so adding one to its complement carries nothing into the next.
    return (four ^ ((ones << 8) - ones)) + ones;
}

// Expands one vector of rows of a tile. `out` is that vector's first word in a tile of E3_TYPE_BYTES.
E3_INLINE void expand_rows(struct rows r, const int8_t *codebook, words *out) {
    const int size = E3_FORMATS[r.type].run, entries = 32 / size;
    const bool has_signs = E3_FORMATS[r.type].lowest > 0;
    words indices[PLACES * 8], signs[PLACES], found[PLACES * 8];
    store_floats(out, read_place(r).block_scale);
    UNROLL(8)
    for (r.stage = 0; r.stage < PLACES; r.stage++) {
        const struct place p = read_place(r);
        EACH_ENTRY (i, entries) indices[r.stage * entries + i] = p.entries[i];
        signs[r.stage] = p.signs;
        words *scales = out + VECTORS * (1 + r.stage / 2);
        *scales = r.stage % 2 ? *scales | (2 * p.scales + 0x0101) << 16 : 2 * p.scales + 0x0101;
    }
    // Plain loads and stores are faster than the gather instructions of most CPUs.
    const volatile uint32_t *index = (const uint32_t *)indices;
    UNROLL(16)
    for (int i = 0; i < PLACES * entries * LANES; i++)
        memcpy((char *)found + size * i, codebook + (size_t)size * index[i], size);
    for (int place = 0; place < PLACES; place++)
        EACH_ENTRY (group, 8) {
            const words *pair = found + 8 * place + group / 2 * 2;
            const words four = size == 4   ? pair[group % 2]
                               : group % 2 ? odd_lanes(pair[0], pair[1])
                                           : even_lanes(pair[0], pair[1]);
            out[VECTORS * (5 + 8 * place + group)] = has_signs ? with_signs(four, signs[place], group) : four;
        }
}

E3_INLINE void expand_panel(const int type, const int8_t *codebook, const struct panel_pass *pass,
                            words *out) {
    const uint8_t *tile = pass->panel, *ahead = pass->ahead.from;
    for (int64_t index = 0; index < pass->tiles; index++) {
        for (size_t at = 0; at < pass->ahead.step; at += 64) __builtin_prefetch(ahead + at);
        for (int v = 0; v < VECTORS; v++) expand_rows((struct rows){tile, type, v, 0}, codebook, out + v);
        tile += PANEL_ROWS * e3_block_bytes(type), ahead += pass->ahead.step;
        out += VECTORS * E3_FORMATS[E3_TYPE_BYTES].words;
    }
}

void e3_expand_panel(const struct e3_weights *w, const struct panel_pass *pass, uint8_t *expanded) {
#define CASE(name, number, ...) \
    case number: return expand_panel(number, w->codebook, pass, (words *)expanded);
    switch (w->type) { E3_EACH_CODEBOOK_FORMAT(CASE) }
#undef CASE
}
