// The product of one tile of packed weights with one block of each of a few tokens.
//
// Integer sums are exact, and the few float operations come in a fixed order. So a token's result is the same
// in any company, on any thread, and with any instruction set.
#pragma once

#include "activations.h"

#define VECTORS 2  // each load of an input serves this many vectors of rows
#define PANEL_ROWS (VECTORS * LANES)
#define MAX_TOKENS 4  // as many as leave AVX2 registers for the weights

#define EACH_TOKEN UNROLL(4) for (int t = 0; t < tokens; t++)
#define EACH_VECTOR UNROLL(2) for (int v = 0; v < VECTORS; v++)

E3_INLINE floats tile_half(const uint8_t *tile, int index, int v) {
    return load_halves(tile + 2 * (index * PANEL_ROWS + v * LANES));
}

E3_INLINE words tile_word(const int type, const uint8_t *tile, int index, int v) {
    return load_words(tile + 2 * e3_format(type).halves * PANEL_ROWS + 4 * (index * PANEL_ROWS + v * LANES));
}

E3_INLINE words nibbles(words packed, bool high) { return (high ? packed >> 4 : packed) & 0x0f0f0f0f; }

// Bytes 0 and 2, or 1 and 3, as 16-bit numbers.
E3_INLINE words byte_pair(words four, int which) { return four >> 8 * which & 0x00ff00ff; }

// Moves the bits at `from` of each byte to bit 4, and keeps only `mask` there.
E3_INLINE words upper_bits(words packed, int from, uint32_t mask) {
    return (from < 4 ? packed << (4 - from) : packed >> (from - 4)) & mask;
}

// Group `g` of a block, a byte for each weight, larger by weight_offset.
E3_INLINE words tile_group(const int type, const uint8_t *tile, int g, int v) {
#define WORD(index) tile_word(type, tile, index, v)
    const int part = g / 8, column = g % 8;  // the K types interleave parts of 32 weights
    switch (type) {
    case GG_TYPE_Q4_0: return nibbles(WORD(g % 4), g / 4);
    case GG_TYPE_Q5_0: return nibbles(WORD(1 + g % 4), g / 4) | upper_bits(WORD(0), g, 0x10101010);
    case GG_TYPE_Q4_K: return nibbles(WORD(3 + part / 2 * 8 + column), part % 2);
    case GG_TYPE_Q5_K:
        return nibbles(WORD(11 + part / 2 * 8 + column), part % 2) | upper_bits(WORD(3 + column), part, 0x10101010);
    case GG_TYPE_Q6_K:
        return nibbles(WORD(part / 4 * 16 + part % 2 * 8 + column), part % 4 / 2) |
               upper_bits(WORD(32 + part / 4 * 8 + column), part % 4 * 2, 0x30303030);
    default: return weight_offset(type) ? WORD(g) ^ 0x80808080 : WORD(g);
    }
#undef WORD
}

// Q4_K and Q5_K squeeze eight 6-bit scales (which = 0) and eight minimums (1) into three words.
// Returns four of them, a byte each.
E3_INLINE words six_bit_numbers(const int type, const uint8_t *tile, int which, bool last_four, int v) {
    const words first = tile_word(type, tile, which, v);
    return last_four ? nibbles(tile_word(type, tile, 2, v), which) | upper_bits(first, 6, 0x30303030)
                     : first & 0x3f3f3f3f;
}

// A run's integer scale, out of a word of four. Where sums are narrow it fills both halves of the lane.
E3_INLINE words run_scale(words four, int run) {
#if NARROW_SUMS
    words lanes;
    for (int lane = 0; lane < LANES; lane++) lanes[lane] = (lane % 4 * 4 + run % 4) * 0x01010101;
    return (words)((shorts)X86(shuffle_epi8)((native)four, (native)lanes) >> 8);
#else
    return (words)((ints)(four << (24 - run % 4 * 8)) >> 24);
#endif
}

E3_INLINE words scale_sums(words sums, words scale) { return NARROW_SUMS ? multiply_pairs(sums, scale) : sums * scale; }

// AVX2's registers are all needed for a run's sums, and the compiler picks badly what to move out.
#if LANES == 8 && !defined(E3_EMULATED)
#define KEEP_IN_MEMORY(vector) __asm__ volatile("" : "+m"(vector))
#else
#define KEEP_IN_MEMORY(vector) (void)(vector)
#endif

typedef words sums_t[MAX_TOKENS][VECTORS];

#if defined(__aarch64__)

// Adds four groups, from `g` on.
E3_INLINE void add_groups(const int type, const int tokens, const uint8_t *tile, int g, const uint32_t *const *values,
                          sums_t sums) {
    int8x16_t w[VECTORS][4], x[MAX_TOKENS];
    EACH_VECTOR UNROLL(4) for (int i = 0; i < 4; i++) w[v][i] = (int8x16_t)tile_group(type, tile, g + i, v);
    EACH_TOKEN x[t] = (int8x16_t)load_words(values[t] + g);
    int paired = 0;
#ifdef __ARM_FEATURE_MATMUL_INT8
    // One instruction multiplies eight values of two tokens by eight weights of two rows.
    UNROLL(2) for (; paired + 2 <= tokens; paired += 2) {
        const int64x2_t first = (int64x2_t)x[paired], second = (int64x2_t)x[paired + 1];
        const int8x16_t both[2] = {(int8x16_t)vzip1q_s64(first, second), (int8x16_t)vzip2q_s64(first, second)};
        EACH_VECTOR {
            int32x4_t low = {0}, high = {0};
            UNROLL(2) for (int i = 0; i < 2; i++) {
                const int32x4_t even = (int32x4_t)w[v][2 * i], odd = (int32x4_t)w[v][2 * i + 1];
                low = vmmlaq_s32(low, both[i], (int8x16_t)vzip1q_s32(even, odd));
                high = vmmlaq_s32(high, both[i], (int8x16_t)vzip2q_s32(even, odd));
            }
            sums[paired][v] += (words)vzip1q_s64((int64x2_t)low, (int64x2_t)high);
            sums[paired + 1][v] += (words)vzip2q_s64((int64x2_t)low, (int64x2_t)high);
        }
    }
#endif
    UNROLL(4) for (int t = paired; t < tokens; t++) EACH_VECTOR {
        int32x4_t sum = (int32x4_t)sums[t][v];
        sum = vdotq_laneq_s32(vdotq_laneq_s32(sum, w[v][0], x[t], 0), w[v][1], x[t], 1);
        sums[t][v] = (words)vdotq_laneq_s32(vdotq_laneq_s32(sum, w[v][2], x[t], 2), w[v][3], x[t], 3);
    }
}

#else

E3_INLINE void add_groups(const int type, const int tokens, const uint8_t *tile, int g, const uint32_t *const *values,
                          sums_t sums) {
    UNROLL(4) for (int group = g; group < g + 4; group++) UNROLL(2) for (int odd = 0; odd <= widened(type); odd++) {
        words w[VECTORS];
        EACH_VECTOR {
            w[v] = tile_group(type, tile, group, v);
            // A byte in the top of its 16 bits keeps its sign, and is 256 times too large.
            if (widened(type)) w[v] = odd ? w[v] & 0xff00ff00 : (words)X86(slli_epi16)((native)w[v], 8);
        }
        EACH_TOKEN {
            const words x = splat_word(values[t][widened(type) ? 2 * group + odd : group]);
            const bool first = !weight_offset(type) && group % run_groups(type) == 0 && !odd;
            EACH_VECTOR {
                if (!widened(type)) sums[t][v] = add_byte_products(sums[t][v], w[v], x, first);
                else sums[t][v] = first ? multiply_pairs(w[v], x) : add_words(sums[t][v], multiply_pairs(w[v], x));
            }
        }
        __asm__ volatile("" ::: "memory");  // or the compiler keeps loaded words for later groups, and spills
    }
}

#endif

// Fetches a share of some later tile. The shares are spread through the work so that it never waits for them.
E3_INLINE void prefetch_share(const int type, const uint8_t *ahead, int share, int shares) {
    const int lines = E3_CEIL(PANEL_ROWS * e3_block_bytes(type), 64);
    UNROLL(32) for (int line = lines * share / shares; line < lines * (share + 1) / shares; line++)
        __builtin_prefetch(ahead + 64 * line);
}

E3_INLINE void add_tile(const int type, const int tokens, const uint8_t *tile, const uint8_t *ahead,
                        const uint32_t *const *blocks, floats totals[MAX_TOKENS][VECTORS]) {
    const int runs = block_runs(type), groups = run_groups(type);
    const uint32_t *values[MAX_TOKENS];
    EACH_TOKEN values[t] = blocks[t] + values_at(type);
    sums_t scaled;
    words scales[2][VECTORS];
    if (has_minimums(type)) UNROLL(2) for (int i = 0; i < 2; i++) EACH_VECTOR {
        scales[i][v] = six_bit_numbers(type, tile, 0, i, v);
        KEEP_IN_MEMORY(scales[i][v]);
    }

    UNROLL(16) for (int run = 0; run < runs; run++) {
        sums_t sums;
        EACH_TOKEN EACH_VECTOR sums[t][v] = splat_word(weight_offset(type) ? blocks[t][1 + run] : 0);
        UNROLL(2) for (int g = run * groups; g < (run + 1) * groups; g += 4) {
            prefetch_share(type, ahead, g / 4, runs * groups / 4);
            add_groups(type, tokens, tile, g, values, sums);
        }
        EACH_VECTOR {
            words scale = splat_word(0x00010001);
            if (runs > 1) scale = run_scale(has_minimums(type) ? scales[run / 4][v] : tile_word(type, tile, 48 + run / 4, v), run);
            EACH_TOKEN {
                if (runs > 1) scaled[t][v] = (run ? scaled[t][v] : (words){0}) + scale_sums(sums[t][v], scale);
                else if (widened(type)) scaled[t][v] = (words)((ints)sums[t][v] >> 8);
                else scaled[t][v] = NARROW_SUMS ? multiply_pairs(sums[t][v], scale) : sums[t][v];
                if (runs > 1) KEEP_IN_MEMORY(scaled[t][v]);
            }
        }
    }

    EACH_VECTOR {
        const floats tile_scale = tile_half(tile, 0, v);
        words minimums[4];
        if (has_minimums(type))
            UNROLL(4) for (int i = 0; i < 4; i++)
                minimums[i] = byte_pair(six_bit_numbers(type, tile, 1, i / 2, v), i % 2);
        EACH_TOKEN {
            const floats input_scale = (floats)splat_word(blocks[t][0]);
            words exact = scaled[t][v];
            if (has_minimums(type) && weight_offset(type)) UNROLL(4) for (int i = 0; i < 4; i++)
                exact += multiply_pairs(byte_pair(scales[i / 2][v], i % 2) * weight_offset(type), splat_word(blocks[t][totals_at(type) + i]));
            totals[t][v] = fused(to_floats(exact), tile_scale * input_scale, totals[t][v]);
            if (has_minimums(type)) {
                words shift = {0};
                UNROLL(4) for (int i = 0; i < 4; i++) shift -= multiply_pairs(minimums[i], splat_word(blocks[t][totals_at(type) + i]));
                totals[t][v] = fused(to_floats(shift), tile_half(tile, 1, v) * input_scale, totals[t][v]);
            }
        }
    }
}
