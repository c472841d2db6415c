// A function for each type in formats.h, which reads one part of a packed tile for a vector of rows.
#pragma once

#include "arithmetic.h"

enum part {
    // For a type of floats, this is the stage's weight at `index`. Otherwise it is the stage's group at
    // `index`, with a byte for each weight that is larger by `bias`.
    WEIGHTS,
    SCALE,         // The block's scale as a float, or the stage's for a type of floats.
    MINIMUM,       // The float that is added to each weight, times its run's minimum if there are runs.
    RUN_SCALES,    // The scales of the four runs from 4 * `index`, as signed bytes.
    RUN_MINIMUMS,  // The minimums of the same runs, as unsigned bytes.
};

// One vector of rows in a tile, at one stage.
struct rows {
    const uint8_t *tile;
    int type, vector;
    size_t stage;
};

E3_INLINE const uint8_t *head_at(struct rows r, int size, int index) {
    return r.tile + size * (index * PANEL_ROWS + r.vector * LANES);
}

E3_INLINE words half(struct rows r, int index) { return (words)load_halves(head_at(r, 2, index)); }
E3_INLINE words negative(words value) { return (words)(-(floats)value); }

E3_INLINE words word(struct rows r, size_t index) {
    return load_words(r.tile + (E3_FORMATS[r.type].head_bytes + 4 * index) * PANEL_ROWS +
                      4 * r.vector * LANES);
}

// Returns `width` bits of each byte, starting at bit `from`, moved to bit `to`.
E3_INLINE words field(words packed, int from, int width, int to) {
    const words moved = from < to ? packed << (to - from) : packed >> (from - to);
    return moved & ((1u << width) - 1) * 0x01010101 << to;
}

E3_INLINE words nibbles(words packed, bool high) { return field(packed, 4 * high, 4, 0); }
E3_INLINE words less_32(words four) { return (words)((bytes)four - 32); }
E3_INLINE words biased(struct rows r, words four) { return bias(r.type) ? four ^ 0x80808080 : four; }

typedef int8_t sixteen_values __attribute__((vector_size(16)));

E3_INLINE words looked_up(struct rows r, sixteen_values values, words indices) {
    typedef uint8_t unsigned_values __attribute__((vector_size(16)));
    const unsigned_values table = (unsigned_values)values + (uint8_t)bias(r.type);
    return look_up_bytes(&table, indices);
}

#define UNPACK(name) E3_INLINE words unpack_##name(struct rows r, enum part part, int index)

UNPACK(F32) { return (void)part, word(r, index); }
UNPACK(F16) { return (void)part, half(r, index); }
UNPACK(BF16) { return (void)part, index % 2 ? word(r, index / 2) & 0xffff0000 : word(r, index / 2) << 16; }

// Returns the value of the 8-bit float in the low seven bits of each lane. Subnormal floats would be slow, so
// it is first read as if it had a leading one. If it has none, taking that away gives the smaller number.
E3_INLINE floats e4m3(words bits) {
    const floats normal = (floats)(((bits & 0x7f) << 20) + (120u << 23));
    return -larger(-normal, fused(normal, splat(-2), splat(0x1p-6f)));
}

UNPACK(F8_E4M3) {
    const words bits = word(r, index / 4) >> index % 4 * 8;
    return (void)part, (words)e4m3(bits) ^ bits >> 7 << 31;
}

#define DOUBLED_FP4_VALUES \
    (sixteen_values) { 0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12 }

// A weight is looked up in the top byte of its lane, so the scale takes that factor out with the doubling.
UNPACK(NVFP4) {
    if (part == SCALE) {
        const words bits = word(r, 0) >> 8 * r.stage & 0xff;
        return (words)(e4m3(bits) * 0x1p-25f) & (words)(bits != 0x7f);
    }
    const int from = index % 4 * 8 + index / 8 * 4;
    const words packed = word(r, 1 + 2 * r.stage + index % 8 / 4),
                table_index = (from < 24 ? packed << (24 - from) : packed >> (from - 24)) & 0x0f000000;
    return (words)to_floats(looked_up(r, DOUBLED_FP4_VALUES, table_index));
}

UNPACK(Q4_0) { return part == SCALE ? half(r, 0) : nibbles(word(r, index % 4), index / 4); }
UNPACK(Q4_1) { return part == MINIMUM ? half(r, 1) : unpack_Q4_0(r, part, index); }

UNPACK(Q5_0) {
    if (part == SCALE) return half(r, 0);
    return nibbles(word(r, 1 + index % 4), index / 4) | field(word(r, 0), index, 1, 4);
}

// Its integers are counted from -16 so that their sums fit 16 bits, and the minimum makes up for that.
UNPACK(Q5_1) {
    if (part == MINIMUM) return (words)fused((floats)half(r, 0), splat(16), (floats)half(r, 1));
    return unpack_Q5_0(r, part, index);
}

UNPACK(Q8_0) { return part == SCALE ? half(r, 0) : biased(r, word(r, index)); }

#define IQ4_VALUES \
    (sixteen_values) { -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113 }

UNPACK(IQ4_NL) { return part == SCALE ? half(r, 0) : looked_up(r, IQ4_VALUES, unpack_Q4_0(r, part, index)); }

// The table holds twice the 4-bit floats, so the scale is half of the power of two that its byte stands for.
UNPACK(MXFP4) {
    if (part == WEIGHTS) return looked_up(r, DOUBLED_FP4_VALUES, unpack_Q4_0(r, part, index));
    const words exponent = load_widened_bytes(head_at(r, 1, 0)), is_subnormal = (words)((ints)exponent < 2);
    return ((exponent + 1) << 21 & is_subnormal) | ((exponent - 1) << 23 & ~is_subnormal);
}

// The K types interleave stretches of 32 weights, so `index / 8` picks the bits and `index % 8` the word.
UNPACK(Q2_K) {
    switch (part) {
    case SCALE: return half(r, 0);
    case MINIMUM: return negative(half(r, 1));
    case WEIGHTS: return field(word(r, 4 + 8 * r.stage + index % 8), index / 8 * 2, 2, 0);
    default: return nibbles(word(r, index), part == RUN_MINIMUMS);
    }
}

UNPACK(Q3_K) {
    if (part == SCALE) return half(r, 0);
    if (part == RUN_SCALES)
        return less_32(nibbles(word(r, 24 + index % 2), index / 2) | field(word(r, 26), 2 * index, 2, 4));
    return field(word(r, 8 + 8 * r.stage + index % 8), index / 8 * 2, 2, 0) |
           bit_of_bytes(word(r, index % 8), 4 * r.stage + index / 8, 2);
}

// Three words hold eight 6-bit scales and eight 6-bit minimums.
UNPACK(Q4_K) {
    if (part == SCALE) return half(r, 0);
    if (part == MINIMUM) return negative(half(r, 1));
    if (part == WEIGHTS) return nibbles(word(r, 3 + 8 * r.stage + index % 8), index / 8);
    const words first_four = word(r, part == RUN_MINIMUMS);
    if (index == 0) return field(first_four, 0, 6, 0);
    return nibbles(word(r, 2), part == RUN_MINIMUMS) | field(first_four, 6, 2, 4);
}

UNPACK(Q5_K) {
    if (part != WEIGHTS) return unpack_Q4_K(r, part, index);
    return nibbles(word(r, 11 + 8 * r.stage + index % 8), index / 8) |
           bit_of_bytes(word(r, 3 + index % 8), 2 * r.stage + index / 8, 4);
}

UNPACK(Q6_K) {
    if (part == SCALE) return half(r, 0);
    if (part == RUN_SCALES) return word(r, 48 + index);
    return nibbles(word(r, 16 * r.stage + index % 16), index / 16) |
           field(word(r, 32 + 8 * r.stage + index % 8), index / 8 * 2, 2, 4);
}

// The first word has the low four bits of each run's scale, and the head has the high two.
UNPACK(IQ4_XS) {
    if (part == SCALE) return half(r, 0);
    if (part == WEIGHTS)
        return looked_up(r, IQ4_VALUES, nibbles(word(r, 1 + 4 * r.stage + index % 4), index / 4));
    words low = word(r, 0) >> 16 * index & 0xffff,
          high = load_widened_shorts(head_at(r, 2, 1)) >> 8 * index & 0xff;
    low = (low | low << 8) & 0x00ff00ff;
    high |= high << 12;
    return less_32(field(low | low << 4, 0, 4, 0) |
                   field((high & 0x000f000f) | (high & 0x000c000c) << 6, 0, 2, 4));
}

// These four types have one scale for a long block, so the scale of every run is 1.
E3_INLINE words only_scale(struct rows r, enum part part) {
    return part == SCALE ? half(r, 0) : splat_word(0x01010101);
}

UNPACK(Q1_0) { return part == WEIGHTS ? field(word(r, r.stage), index, 1, 1) : only_scale(r, part); }

UNPACK(Q2_0) {
    return part == WEIGHTS ? field(word(r, 2 * r.stage + index / 4), index % 4 * 2, 2, 0)
                           : only_scale(r, part);
}

UNPACK(TQ2_0) {
    if (part != WEIGHTS) return only_scale(r, part);
    return word(r, r.stage / 4 * 8 + index) >> r.stage % 4 * 2 & 0x03030303;
}

// A byte is a fraction in base 3, whose digits are weights. Eight words, then four and then one each give all
// their first digits, then all their second digits, and so on.
UNPACK(TQ1_0) {
    if (part != WEIGHTS) return only_scale(r, part);
    typedef uint16_t pairs __attribute__((vector_size(sizeof(words))));
    static const uint16_t powers[5] = {1, 3, 9, 27, 81};
    const size_t group = 8 * r.stage + index;
    const uint16_t power = powers[group < 40 ? r.stage : group < 60 ? (group - 40) / 4 : group - 60];
    const pairs both = (pairs)word(r, group < 40 ? index : group < 60 ? 8 + index % 4 : 12);
    return (words)((both * power & 0xff) * 3 >> 8 | (((both >> 8) * power & 0xff) * 3 & 0xff00));
}

UNPACK(BYTES) {
    if (part == WEIGHTS) return biased(r, word(r, 5 + 8 * r.stage + index));
    return word(r, part == SCALE ? 0 : 1 + index);
}

E3_INLINE words unpack(struct rows r, enum part part, int index) {
#define CASE(name, number, ...) \
    case number: return unpack_##name(r, part, index);
    switch (r.type) {
        E3_EACH_FORMAT(CASE)
    default: __builtin_unreachable();
    }
#undef CASE
}
