// The product of one tile of packed weights with one block of each of a few tokens.
//
// Integer sums are exact, and the float operations come in a fixed order. So a token's result is the same in
// any batch, on any thread, and with any instruction set.
#pragma once

#include "unpack.h"

#define EACH_TOKEN(t) \
    UNROLL(8)         \
    for (int t = 0; t < tokens; t++)
#define EACH_VECTOR(v) \
    UNROLL(2)          \
    for (int v = 0; v < VECTORS; v++)

typedef words sums_t[MAX_TOKENS][VECTORS];
typedef floats totals_t[MAX_TOKENS][VECTORS];

// When the innermost sums need the registers, the compiler picks badly what else to move out of them.
#if defined(E3_EMULATED)
#define KEEP_IN_MEMORY(vector) (void)(vector)
#else
#define KEEP_IN_MEMORY(vector)                                                  \
    do {                                                                        \
        if (REGISTERS == 16 || tokens > 4) __asm__ volatile("" : "+m"(vector)); \
    } while (0)
#endif

// Without this, the compiler puts off scaling a run's sums until the last run, and spills them all.
#if defined(E3_EMULATED) || defined(__aarch64__)
#define COMPUTE_NOW(vector) KEEP_IN_MEMORY(vector)
#else
#define COMPUTE_NOW(vector)                  \
    do {                                     \
        __asm__ volatile("" : "+v"(vector)); \
        KEEP_IN_MEMORY(vector);              \
    } while (0)
#endif

// Without this barrier, the compiler keeps loaded words for later groups, and spills.
#define FORGET_LOADS() __asm__ volatile("" ::: "memory")

// Returns bytes 0 and 2 of each lane, or 1 and 3, as 16-bit numbers.
E3_INLINE words byte_pair(words four, int which) { return four >> 8 * which & 0x00ff00ff; }

// Returns whether a run's sum is scaled by a 16-bit multiplication, which is cheaper than a 32-bit one.
E3_INLINE bool scales_as_pairs(int type) {
    return has_narrow_sums(type) || (UNSIGNED_BYTES && fits_16_bits(type, E3_FORMATS[type].run));
}

// Returns a run's integer scale, out of a word of four. For narrow sums, and for scaling weights, it fills
// both halves of the lane.
E3_INLINE words run_scale(int type, words four, int run) {
#if !defined(__aarch64__)
    if (scales_as_pairs(type)) {
        const bool fills_both = has_narrow_sums(type) || scales_weights(type);
        words lanes;  // An index with its top bit set gives a zero.
        for (int lane = 0; lane < LANES; lane++)
            lanes[lane] = (lane % 4 * 4 + run % 4) * 0x01010101u | (fills_both ? 0 : 0x80800000);
        return (words)((shorts)X86(shuffle_epi8)((native)four, (native)lanes) >> 8);
    }
#endif
    return (void)type, (words)((ints)(four << (24 - run % 4 * 8)) >> 24);
}

// Returns a run's sum as one 32-bit number in each lane.
E3_INLINE words whole_sums(int type, words sums) {
    if (is_widened(type)) return (words)((ints)sums >> 8);
    return NARROW_SUMS ? multiply_pairs(sums, splat_word(0x00010001)) : sums;
}

E3_INLINE words add_scaled(int type, words exact, words sums, words scale) {
    return scales_as_pairs(type) ? add_pair_products(exact, sums, scale)
                                 : exact + whole_sums(type, sums) * scale;
}

#if defined(__aarch64__)

// Adds the products of four groups, from `g` on.
E3_INLINE void add_groups(const int type, const int tokens, const uint8_t *tile, size_t stage, int g,
                          const uint32_t *const *values, const words *scales, sums_t sums) {
    (void)scales;
    int8x16_t w[VECTORS][4];
    UNROLL(4)
    for (int i = 0; i < 4; i++)
        EACH_VECTOR (v) w[v][i] = (int8x16_t)unpack((struct rows){tile, type, v, stage}, WEIGHTS, g + i);
    int paired = 0;
#ifdef __ARM_FEATURE_MATMUL_INT8
    // One instruction multiplies eight values of two tokens by eight weights of two rows.
    UNROLL(4)
    for (; paired + 2 <= tokens; paired += 2) {
        const int64x2_t first = (int64x2_t)load_words(values[paired] + g),
                        second = (int64x2_t)load_words(values[paired + 1] + g);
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
    UNROLL(8)
    for (int t = paired; t < tokens; t++) {
        const int8x16_t x = (int8x16_t)load_words(values[t] + g);
        EACH_VECTOR (v) {
            int32x4_t sum = (int32x4_t)sums[t][v];
            sum = vdotq_laneq_s32(vdotq_laneq_s32(sum, w[v][0], x, 0), w[v][1], x, 1);
            sums[t][v] = (words)vdotq_laneq_s32(vdotq_laneq_s32(sum, w[v][2], x, 2), w[v][3], x, 3);
        }
    }
}

#else

E3_INLINE void add_groups(const int type, const int tokens, const uint8_t *tile, size_t stage, int g,
                          const uint32_t *const *values, const words *scales, sums_t sums) {
    words four[VECTORS] = {0}, scale[VECTORS] = {0};
    if (scales_weights(type))
        EACH_VECTOR (v) scale[v] = scales[v];  // These copies outlast FORGET_LOADS.
    UNROLL(8)
    for (int step = 0; step < 4 << is_widened(type); step++) {
        const int group = g + (step >> is_widened(type)), odd = step & is_widened(type);
        words w[VECTORS];
        EACH_VECTOR (v) {
            if (!odd || !e3_has(type, E3_LOOKED_UP))
                four[v] = unpack((struct rows){tile, type, v, stage}, WEIGHTS, group);
            w[v] = scales_weights(type) ? (words)((shorts)four[v] * (shorts)scale[v]) : four[v];
            // A byte in the top of its 16 bits keeps its sign, and is 256 times too large.
            if (is_widened(type)) w[v] = odd ? w[v] & 0xff00ff00 : (words)X86(slli_epi16)((native)w[v], 8);
        }
        EACH_TOKEN (t) {
            const words x = splat_word(values[t][is_widened(type) ? 2 * group + odd : group]);
            const bool first = !weight_offset(type) && group % run_groups(type) == 0 && !odd;
            EACH_VECTOR (v) {
                if (!is_widened(type))
                    sums[t][v] = add_byte_products(sums[t][v], w[v], x, first);
                else
                    sums[t][v] =
                        first ? multiply_pairs(w[v], x) : add_words(sums[t][v], multiply_pairs(w[v], x));
            }
        }
        FORGET_LOADS();
    }
}

#endif

// Prefetches one of several portions of a later tile. They are spread through the work, which never waits.
E3_INLINE void prefetch_portion(const int type, const uint8_t *ahead, int portion, int portions) {
    const int lines = E3_CEIL(PANEL_ROWS * e3_block_bytes(type), 64);
    UNROLL(32)
    for (int line = E3_CEIL(lines * portion, portions); line < E3_CEIL(lines * (portion + 1), portions);
         line++)
        __builtin_prefetch(ahead + 64 * line);
}

// Computes the exact integer product of a tile and a block, with each run under its own integer scale.
E3_INLINE void sum_runs(const int type, const int tokens, const uint8_t *tile, const uint8_t *ahead,
                        const uint32_t *const *blocks, sums_t exact) {
    const int stages = E3_FORMATS[type].stages, runs = block_runs(type) / stages, groups = run_groups(type);
    const bool has_scales = block_runs(type) > 1;
    words scales[MAX_RUNS][VECTORS];
    UNROLL(16)
    for (int run = 0; run < block_runs(type) * has_scales; run++)
        EACH_VECTOR (v) {
            scales[run][v] =
                run_scale(type, unpack((struct rows){tile, type, v, 0}, RUN_SCALES, run / 4), run);
            KEEP_IN_MEMORY(scales[run][v]);
        }
    EACH_TOKEN (t)
        EACH_VECTOR (v) exact[t][v] = (words){0};

    // The compiler would unroll a count that it can see, and the code would outgrow the CPU's cache of
    // decoded instructions.
    int hidden = stages;
    if (stages > 1) __asm__("" : "+r"(hidden));
    for (int stage = 0; stage < hidden; stage++, ahead += PANEL_ROWS * e3_block_bytes(type) / stages) {
        const uint32_t *values[MAX_TOKENS];
        EACH_TOKEN (t) values[t] = blocks[t] + values_at(type) + (stage * runs * groups << is_widened(type));
        UNROLL(8)
        for (int run = 0; run < runs; run++) {
            sums_t sums;
            EACH_TOKEN (t) {
                const uint32_t start = weight_offset(type) ? blocks[t][1 + stage * runs + run] : 0;
                EACH_VECTOR (v) sums[t][v] = splat_word(start);
            }
            UNROLL(2)
            for (int g = run * groups; g < (run + 1) * groups; g += 4) {
                prefetch_portion(type, ahead, g / 4, stages * runs * groups / 4);
                add_groups(type, tokens, tile, stage, g, values, scales[stage * runs + run],
                           scales_weights(type) ? exact : sums);
            }
            if (scales_weights(type)) continue;
            EACH_VECTOR (v) {
                const words scale = has_scales ? scales[stage * runs + run][v] : (words){0};
                EACH_TOKEN (t) {
                    exact[t][v] = has_scales ? add_scaled(type, exact[t][v], sums[t][v], scale)
                                             : whole_sums(type, sums[t][v]);
                    if (has_scales) COMPUTE_NOW(exact[t][v]);
                }
            }
        }
    }
}

// Sums, for each token, every run's scale or minimum times the total of that run's inputs.
E3_INLINE void times_totals(const struct rows r, const int tokens, enum part part,
                            const uint32_t *const *blocks, words sums[MAX_TOKENS]) {
    EACH_TOKEN (t) sums[t] = (words){0};
    UNROLL(8)
    for (int i = 0; i < block_runs(r.type) / 2; i++) {
        const words pair = byte_pair(unpack(r, part, i / 2), i % 2);
        EACH_TOKEN (t)
            sums[t] = add_pair_products(sums[t], pair, splat_word(blocks[t][totals_at(r.type) + i]));
    }
}

E3_INLINE void add_quantised_tile(const int type, const int tokens, const uint8_t *tile, const uint8_t *ahead,
                                  const uint32_t *const *blocks, totals_t totals) {
    const bool has_run_minimums = has_minimums(type) && block_runs(type) > 1;
    sums_t exact;
    sum_runs(type, tokens, tile, ahead, blocks, exact);
    EACH_VECTOR (v) {
        const struct rows r = {tile, type, v, 0};
        words extra[MAX_TOKENS];
        if (centre(type)) {
            times_totals(r, tokens, RUN_SCALES, blocks, extra);
            EACH_TOKEN (t) exact[t][v] += extra[t] * centre(type);
        }
        if (has_run_minimums) times_totals(r, tokens, RUN_MINIMUMS, blocks, extra);
        const floats scale = (floats)unpack(r, SCALE, 0);
        const floats minimum = has_minimums(type) ? (floats)unpack(r, MINIMUM, 0) : (floats){0};
        EACH_TOKEN (t) {
            const floats input_scale = (floats)splat_word(blocks[t][0]);
            totals[t][v] = fused(to_floats(exact[t][v]), scale * input_scale, totals[t][v]);
            if (has_run_minimums)
                totals[t][v] = fused(to_floats(extra[t]), minimum * input_scale, totals[t][v]);
            else if (has_minimums(type))
                totals[t][v] = fused(minimum, (floats)splat_word(blocks[t][totals_at(type)]), totals[t][v]);
            if (tokens > 4) KEEP_IN_MEMORY(totals[t][v]);
        }
    }
}

// Each stage's sum starts afresh, so that the CPU can work on the next while it waits for this one. A type
// with several stages has a scale for each.
E3_INLINE void add_float_tile(const int type, const int tokens, const uint8_t *tile, const uint8_t *ahead,
                              const uint32_t *const *blocks, totals_t totals) {
    const int stages = E3_FORMATS[type].stages, weights = E3_FORMATS[type].weights / stages;
    UNROLL(1)
    for (int stage = 0; stage < stages; stage++, ahead += PANEL_ROWS * e3_block_bytes(type) / stages) {
        totals_t sums = {0};
        UNROLL(16)
        for (int index = 0; index < weights; index++) {
            prefetch_portion(type, ahead, index, E3_FORMATS[type].weights);
            floats w[VECTORS];
            EACH_VECTOR (v) w[v] = (floats)unpack((struct rows){tile, type, v, stage}, WEIGHTS, index);
            EACH_TOKEN (t) {
                const floats x = (floats)splat_word(blocks[t][stage * weights + index]);
                EACH_VECTOR (v) sums[t][v] = index ? fused(w[v], x, sums[t][v]) : w[v] * x;
            }
            FORGET_LOADS();
        }
        EACH_VECTOR (v) {
            const floats scale = (floats)unpack((struct rows){tile, type, v, stage}, SCALE, 0);
            EACH_TOKEN (t) {
                totals[t][v] =
                    stages > 1 ? fused(sums[t][v], scale, totals[t][v]) : totals[t][v] + sums[t][v];
                if (tokens > 2) KEEP_IN_MEMORY(totals[t][v]);
            }
        }
    }
}
