// The general path, for types that have no kernels of their own. Their weights stay as they are in the file,
// and a product converts each row to a tuned type, exactly, once for all its tokens.
//
// The codebook types (IQ1, IQ2 and IQ3) become bytes. Any other type becomes floats, by ggml's own function.
#include "panels.h"

struct byte_block {
    float scale;
    int8_t run_scales[16];
    int8_t values[256];
};

// A block while it is expanded. Each eight values have a byte of signs, in which a set bit negates.
struct expansion {
    const int8_t *codebook;
    struct byte_block *out;
    uint8_t signs[32];
};

E3_INLINE uint32_t read_bits(const uint8_t *from, int count) {
    uint32_t bits = 0;
    memcpy(&bits, from, count);
    return bits;
}

// Copies an entry of the codebook, which has `size` values, to be the block's entry at `place`.
E3_INLINE void copy_entry(const struct expansion *e, int size, int place, size_t entry) {
    memcpy(e->out->values + size * place, e->codebook + size * entry, size);
}

// Some types store seven signs of eight, and the number of negative values is even.
E3_INLINE uint8_t with_parity(uint32_t seven) { return (seven & 127) | __builtin_parity(seven & 127) << 7; }

// Every integer scale is stored as n, and means 2n + 1. This one covers `runs` runs.
E3_INLINE void set_scale(const struct expansion *e, int runs, int place, uint32_t n) {
    memset(e->out->run_scales + runs * place, 2 * n + 1, runs);
}

E3_INLINE void set_nibble_scales(const struct expansion *e, int runs, const uint8_t *nibbles) {
    for (int i = 0; i < 16 / runs; i++) set_scale(e, runs, i, nibbles[i / 2] >> i % 2 * 4 & 15);
}

// Reads a word that holds four sets of seven signs and a scale, for the 32 values at `place`.
E3_INLINE void set_signs_and_scale(struct expansion *e, int place, const uint8_t *word) {
    const uint32_t bits = read_bits(word, 4);
    UNROLL(4)
    for (int i = 0; i < 4; i++) e->signs[4 * place + i] = with_parity(bits >> 7 * i);
    set_scale(e, 2, place, bits >> 28);
}

// Each of these functions expands a block, and returns its scale.
#define EXPAND(name) E3_INLINE float expand_##name(struct expansion *e, const uint8_t *block)

EXPAND(IQ2_XXS) {
    for (int place = 0; place < 8; place++) {
        UNROLL(4)
        for (int i = 0; i < 4; i++) copy_entry(e, 8, 4 * place + i, block[2 + 8 * place + i]);
        set_signs_and_scale(e, place, block + 6 + 8 * place);
    }
    return splat_half(block)[0] / 8;
}

EXPAND(IQ2_XS) {
    UNROLL(8)
    for (int i = 0; i < 32; i++) {
        const uint32_t bits = read_bits(block + 2 + 2 * i, 2);
        copy_entry(e, 8, i, bits & 511);
        e->signs[i] = with_parity(bits >> 9);
    }
    set_nibble_scales(e, 1, block + 66);
    return splat_half(block)[0] / 8;
}

EXPAND(IQ2_S) {
    UNROLL(32)
    for (int i = 0; i < 32; i++)
        copy_entry(e, 8, i, block[2 + i] | (block[66 + i / 4] >> i % 4 * 2 & 3) << 8);
    memcpy(e->signs, block + 34, 32);
    set_nibble_scales(e, 1, block + 74);
    return splat_half(block)[0] / 8;
}

EXPAND(IQ3_XXS) {
    for (int place = 0; place < 8; place++) {
        UNROLL(8)
        for (int i = 0; i < 8; i++) copy_entry(e, 4, 8 * place + i, block[2 + 8 * place + i]);
        set_signs_and_scale(e, place, block + 66 + 4 * place);
    }
    return splat_half(block)[0] / 4;
}

EXPAND(IQ3_S) {
    for (int place = 0; place < 8; place++) {
        const uint32_t ninth_bits = block[66 + place];
        UNROLL(8)
        for (int i = 0; i < 8; i++)
            copy_entry(e, 4, 8 * place + i, block[2 + 8 * place + i] | (ninth_bits << (8 - i) & 256));
    }
    memcpy(e->signs, block + 74, 32);
    set_nibble_scales(e, 2, block + 106);
    return splat_half(block)[0];
}

// An IQ1 value is -1, 0 or 1, shifted by an eighth either way. Its codebook here holds eight times the value
// shifted up, and from entry 2048 the same shifted down.
EXPAND(IQ1_S) {
    for (int place = 0; place < 8; place++) {
        const uint32_t bits = read_bits(block + 34 + 2 * place, 2);
        UNROLL(4)
        for (int i = 0; i < 4; i++)
            copy_entry(e, 8, 4 * place + i,
                       block[2 + 4 * place + i] | (bits >> 3 * i & 7) << 8 | bits >> 15 << 11);
        set_scale(e, 2, place, bits >> 12 & 7);
    }
    return splat_half(block)[0] / 8;
}

// Four 16-bit numbers each hold four runs' scales, and a nibble of the block's scale.
EXPAND(IQ1_M) {
    UNROLL(32)
    for (int i = 0; i < 32; i++) copy_entry(e, 8, i, block[i] | (block[32 + i / 2] >> i % 2 * 4 & 15) << 8);
    uint16_t scale = 0;
    for (int place = 0; place < 4; place++) {
        const uint32_t bits = read_bits(block + 48 + 2 * place, 2);
        for (int i = 0; i < 4; i++) set_scale(e, 1, 4 * place + i, bits >> 3 * i & 7);
        scale |= bits >> 12 << 4 * place;
    }
    return splat_half(&scale)[0] / 8;
}

E3_INLINE void apply_signs(const struct expansion *e) {
    for (int at = 0; at < 256; at += sizeof(bytes)) {
        uint8_t table[16] = {0};
        memcpy(table, e->signs + at / 8, sizeof(bytes) / 8);
        bytes which, bit;
        for (size_t i = 0; i < sizeof(bytes); i++) which[i] = i / 8, bit[i] = 1 << i % 8;
        const bytes negates = (bytes)(((bytes)look_up_bytes(table, (words)which) & bit) == bit);
        const bytes values = ((bytes)load_words(e->out->values + at) ^ negates) - negates;
        memcpy(e->out->values + at, &values, sizeof values);
    }
}

// clang-format off
#define EACH_CODEBOOK_TYPE(ROW) \
    /*  name     bytes  has signs */ \
    ROW(IQ1_S,      50, false) \
    ROW(IQ1_M,      56, false) \
    ROW(IQ2_XXS,    66, true) \
    ROW(IQ2_XS,     74, true) \
    ROW(IQ2_S,      82, true) \
    ROW(IQ3_XXS,    98, true) \
    ROW(IQ3_S,     110, true)
// clang-format on

int e3_tuned_type(const struct e3_weights *w) {
    return e3_is_tuned(w->type) ? w->type : w->codebook ? E3_TYPE_BYTES : GG_TYPE_F32;
}

void e3_expand_row(const struct e3_weights *w, const uint8_t *row, uint8_t *expanded) {
    if (!w->codebook) return w->to_float(row, (float *)expanded, w->columns);
    struct expansion e = {w->codebook, (struct byte_block *)expanded, {0}};
#define CASE(name, size, has_signs)                                                     \
    case GG_TYPE_##name:                                                                \
        for (int64_t left = w->columns / 256; left > 0; left--, row += size, e.out++) { \
            e.out->scale = expand_##name(&e, row);                                      \
            if (has_signs) apply_signs(&e);                                             \
        }                                                                               \
        break;
    switch (w->type) { EACH_CODEBOOK_TYPE(CASE) }
#undef CASE
}
