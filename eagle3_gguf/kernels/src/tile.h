// The product of one tile of packed weights with one block of each of a few tokens.
//
// Integer sums are exact, and the few float operations come in a fixed order. So a token's result is the same
// in any company, on any thread, and with any instruction set.
#pragma once

#include "activations.h"

#define VECTORS 2  // each load of an input serves this many vectors of rows
#define PANEL_ROWS (VECTORS * LANES)
#define MAX_TOKENS 4  // as many as leave AVX2 registers for the weights

#define EACH_TOKEN(t) \
    UNROLL(4)         \
    for (int t = 0; t < tokens; t++)
#define EACH_VECTOR(v) \
    UNROLL(2)          \
    for (int v = 0; v < VECTORS; v++)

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

// Where a block's layout repeats, the kernels loop over stages. Wholly unrolled, they outgrow the CPU's cache
// of decoded instructions.
E3_INLINE int block_stages(int type) { return type == GG_TYPE_Q4_K ? 4 : type == GG_TYPE_Q6_K ? 2 : 1; }

// Group `g` of a stage, a byte for each weight, larger by weight_offset.
E3_INLINE words tile_group(const int type, const uint8_t *tile, size_t stage, int g, int v) {
#define WORD(per_stage, index) tile_word(type, tile + stage * (per_stage * 4 * PANEL_ROWS), index, v)
    const int part = g / 8, column = g % 8;  // the K types interleave parts of 32 weights
    switch (type) {
    case GG_TYPE_Q4_0: return nibbles(WORD(0, g % 4), g / 4);
    case GG_TYPE_Q5_0: return nibbles(WORD(0, 1 + g % 4), g / 4) | upper_bits(WORD(0, 0), g, 0x10101010);
    case GG_TYPE_Q4_K: return nibbles(WORD(8, 3 + column), part);
    case GG_TYPE_Q5_K:
        return nibbles(WORD(0, 11 + part / 2 * 8 + column), part % 2) |
               upper_bits(WORD(0, 3 + column), part, 0x10101010);
    case GG_TYPE_Q6_K:
        return nibbles(WORD(16, part % 2 * 8 + column), part / 2) |
               upper_bits(WORD(8, 32 + column), 2 * part, 0x30303030);
    default: return weight_offset(type) ? WORD(0, g) ^ 0x80808080 : WORD(0, g);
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

E3_INLINE words scale_sums(words sums, words scale) {
    return NARROW_SUMS ? multiply_pairs(sums, scale) : sums * scale;
}

// For the types with no integer scale.
E3_INLINE words whole_sums(int type, words sums) {
    if (widened(type)) return (words)((ints)sums >> 8);
    return NARROW_SUMS ? multiply_pairs(sums, splat_word(0x00010001)) : sums;
}

// AVX2's registers are all needed for a run's sums, and the compiler picks badly what to move out.
#if LANES == 8 && !defined(E3_EMULATED)
#define KEEP_IN_MEMORY(vector) __asm__ volatile("" : "+m"(vector))
#else
#define KEEP_IN_MEMORY(vector) (void)(vector)
#endif

typedef words sums_t[MAX_TOKENS][VECTORS];

#if defined(__aarch64__)

// Adds four groups, from `g` on.
E3_INLINE void add_groups(const int type, const int tokens, const uint8_t *tile, size_t stage, int g,
                          const uint32_t *const *values, sums_t sums) {
    int8x16_t w[VECTORS][4], x[MAX_TOKENS];
    UNROLL(4)
    for (int i = 0; i < 4; i++)
        EACH_VECTOR (v) w[v][i] = (int8x16_t)tile_group(type, tile, stage, g + i, v);
    EACH_TOKEN (t) x[t] = (int8x16_t)load_words(values[t] + g);
    int paired = 0;
#ifdef __ARM_FEATURE_MATMUL_INT8
    // One instruction multiplies eight values of two tokens by eight weights of two rows.
    UNROLL(2)
    for (; paired + 2 <= tokens; paired += 2) {
        const int64x2_t first = (int64x2_t)x[paired], second = (int64x2_t)x[paired + 1];
        const int8x16_t both[2] = {(int8x16_t)vzip1q_s64(first, second),
                                   (int8x16_t)vzip2q_s64(first, second)};
        EACH_VECTOR (v) {
            int32x4_t low = {0}, high = {0};
            UNROLL(2)
            for (int i = 0; i < 2; i++) {
                const int32x4_t even = (int32x4_t)w[v][2 * i], odd = (int32x4_t)w[v][2 * i + 1];
                low = vmmlaq_s32(low, both[i], (int8x16_t)vzip1q_s32(even, odd));
                high = vmmlaq_s32(high, both[i], (int8x16_t)vzip2q_s32(even, odd));
            }
            sums[paired][v] += (words)vzip1q_s64((int64x2_t)low, (int64x2_t)high);
            sums[paired + 1][v] += (words)vzip2q_s64((int64x2_t)low, (int64x2_t)high);
        }
    }
#endif
    UNROLL(4)
    for (int t = paired; t < tokens; t++)
        EACH_VECTOR (v) {
            int32x4_t sum = (int32x4_t)sums[t][v];
            sum = vdotq_laneq_s32(vdotq_laneq_s32(sum, w[v][0], x[t], 0), w[v][1], x[t], 1);
            sums[t][v] = (words)vdotq_laneq_s32(vdotq_laneq_s32(sum, w[v][2], x[t], 2), w[v][3], x[t], 3);
        }
}

#else

E3_INLINE void add_groups(const int type, const int tokens, const uint8_t *tile, size_t stage, int g,
                          const uint32_t *const *values, sums_t sums) {
    UNROLL(8)
    for (int step = 0; step < 4 << widened(type); step++) {
        const int group = g + (step >> widened(type)), odd = step & widened(type);
        words w[VECTORS];
        EACH_VECTOR (v) {
            w[v] = tile_group(type, tile, stage, group, v);
            // A byte in the top of its 16 bits keeps its sign, and is 256 times too large.
            if (widened(type)) w[v] = odd ? w[v] & 0xff00ff00 : (words)X86(slli_epi16)((native)w[v], 8);
        }
        EACH_TOKEN (t) {
            const words x = splat_word(values[t][widened(type) ? 2 * group + odd : group]);
            const bool first = !weight_offset(type) && group % run_groups(type) == 0 && !odd;
            EACH_VECTOR (v) {
                if (!widened(type))
                    sums[t][v] = add_byte_products(sums[t][v], w[v], x, first);
                else
                    sums[t][v] =
                        first ? multiply_pairs(w[v], x) : add_words(sums[t][v], multiply_pairs(w[v], x));
            }
        }
        __asm__ volatile("" ::: "memory");  // or the compiler keeps loaded words for later groups, and spills
    }
}

#endif

// Fetches a share of some later tile. The shares are spread through the work so that it never waits for them.
E3_INLINE void prefetch_share(const int type, const uint8_t *ahead, int share, int shares) {
    const int lines = E3_CEIL(PANEL_ROWS * e3_block_bytes(type), 64);
    UNROLL(32)
    for (int line = lines * share / shares; line < lines * (share + 1) / shares; line++)
        __builtin_prefetch(ahead + 64 * line);
}

#define MAX_RUNS 16

E3_INLINE void unpack_scales(const int type, const uint8_t *tile, words scales[MAX_RUNS][VECTORS]) {
    UNROLL(16)
    for (int run = 0; run < block_runs(type); run++) {
        EACH_VECTOR (v) {
            const words four = has_minimums(type) ? six_bit_numbers(type, tile, 0, run / 4, v)
                                                  : tile_word(type, tile, 48 + run / 4, v);
            scales[run][v] = run_scale(four, run);
            KEEP_IN_MEMORY(scales[run][v]);
        }
    }
}

// The exact integer product of a tile and a block, each run under its own integer scale.
E3_INLINE void sum_runs(const int type, const int tokens, const uint8_t *tile, const uint8_t *ahead,
                        const uint32_t *const *blocks, sums_t exact) {
    const int stages = block_stages(type), runs = block_runs(type) / stages, groups = run_groups(type);
    words scales[MAX_RUNS][VECTORS];
    if (runs > 1) unpack_scales(type, tile, scales);
    EACH_TOKEN (t)
        EACH_VECTOR (v) exact[t][v] = (words){0};

    int hidden = stages;
    if (stages > 1) __asm__("" : "+r"(hidden));  // a count that the compiler can see, it unrolls
    for (int stage = 0; stage < hidden; stage++, ahead += PANEL_ROWS * e3_block_bytes(type) / stages) {
        const uint32_t *values[MAX_TOKENS];
        EACH_TOKEN (t) values[t] = blocks[t] + values_at(type) + stage * runs * groups;
        UNROLL(8)
        for (int run = 0; run < runs; run++) {
            sums_t sums;
            EACH_TOKEN (t) {
                const uint32_t start = weight_offset(type) ? blocks[t][1 + stage * runs + run] : 0;
                EACH_VECTOR (v) sums[t][v] = splat_word(start);
            }
            UNROLL(2)
            for (int g = run * groups; g < (run + 1) * groups; g += 4) {
                prefetch_share(type, ahead, g / 4, stages * runs * groups / 4);
                add_groups(type, tokens, tile, stage, g, values, sums);
            }
            EACH_VECTOR (v) {
                const words scale = runs > 1 ? scales[stage * runs + run][v] : (words){0};
                EACH_TOKEN (t) {
                    exact[t][v] += runs > 1 ? scale_sums(sums[t][v], scale) : whole_sums(type, sums[t][v]);
                    if (runs > 1) KEEP_IN_MEMORY(exact[t][v]);
                }
            }
        }
    }
}

// For each token, the sum over runs of a scale (which = 0) or a minimum (1) times the total of its inputs.
E3_INLINE void times_totals(const int type, const int tokens, const uint8_t *tile, int which, int v,
                            const uint32_t *const *blocks, words sums[MAX_TOKENS]) {
    EACH_TOKEN (t) sums[t] = (words){0};
    UNROLL(4)
    for (int i = 0; i < 4; i++) {
        const words pair = byte_pair(six_bit_numbers(type, tile, which, i / 2, v), i % 2);
        EACH_TOKEN (t) sums[t] += multiply_pairs(pair, splat_word(blocks[t][totals_at(type) + i]));
    }
}

E3_INLINE void add_tile(const int type, const int tokens, const uint8_t *tile, const uint8_t *ahead,
                        const uint32_t *const *blocks, floats totals[MAX_TOKENS][VECTORS]) {
    sums_t exact;
    sum_runs(type, tokens, tile, ahead, blocks, exact);
    EACH_VECTOR (v) {
        words extra[MAX_TOKENS];
        if (has_minimums(type) && weight_offset(type)) {
            times_totals(type, tokens, tile, 0, v, blocks, extra);
            EACH_TOKEN (t) exact[t][v] += extra[t] * weight_offset(type);
        }
        if (has_minimums(type)) times_totals(type, tokens, tile, 1, v, blocks, extra);
        const floats scale = tile_half(tile, 0, v),
                     shift = has_minimums(type) ? -tile_half(tile, 1, v) : (floats){0};
        EACH_TOKEN (t) {
            const floats input_scale = (floats)splat_word(blocks[t][0]);
            totals[t][v] = fused(to_floats(exact[t][v]), scale * input_scale, totals[t][v]);
            if (has_minimums(type))
                totals[t][v] = fused(to_floats(extra[t]), shift * input_scale, totals[t][v]);
        }
    }
}
