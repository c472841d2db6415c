// Prepares a token's input for the weights that it will meet, by rounding it to bytes block by block.
#pragma once

#include "arithmetic.h"

// These are 32 rounded values.
struct rounded {
    uint32_t bytes[8];
    uint32_t widened[16];  // Each group is two words here: its values 0 and 2, and then 1 and 3.
    int32_t sums[2][2];    // Each half has the sum of its groups' first pairs, and that of their last pairs.
};

E3_INLINE struct rounded round_values(const float *x, float factor) {
    struct rounded out;
#if defined(__aarch64__)
    for (int half = 0; half < 2; half++) {
        int16x4_t quarters[4];
        for (int i = 0; i < 4; i++)
            quarters[i] = vmovn_s32(vcvtnq_s32_f32(vmulq_n_f32(vld1q_f32(x + 16 * half + 4 * i), factor)));
        const int8x16_t bytes = vcombine_s8(vmovn_s16(vcombine_s16(quarters[0], quarters[1])),
                                            vmovn_s16(vcombine_s16(quarters[2], quarters[3])));
        memcpy(out.bytes + 4 * half, &bytes, 16);
        out.sums[half][0] = vaddlvq_s8(bytes);  // Where sums are wide, only their total matters.
        out.sums[half][1] = 0;
    }
#else
    __m256i whole[4];
    for (int i = 0; i < 4; i++)
        whole[i] = _mm256_cvtps_epi32(_mm256_mul_ps(_mm256_loadu_ps(x + 8 * i), _mm256_set1_ps(factor)));
    __m256i halves[2];
    for (int i = 0; i < 2; i++) {
        halves[i] = _mm256_permute4x64_epi64(_mm256_packs_epi32(whole[2 * i], whole[2 * i + 1]), 0xd8);
        const __m256i reordered = _mm256_shufflehi_epi16(_mm256_shufflelo_epi16(halves[i], 0xd8), 0xd8);
        _mm256_storeu_si256((__m256i *)out.widened + i, reordered);
    }
    const __m256i bytes = _mm256_permute4x64_epi64(_mm256_packs_epi16(halves[0], halves[1]), 0xd8);
    _mm256_storeu_si256((__m256i *)out.bytes, bytes);
    __m256i sums = _mm256_maddubs_epi16(_mm256_set1_epi8(1), bytes);
    sums = _mm256_add_epi16(sums, _mm256_shuffle_epi32(sums, 0x4e));
    sums = _mm256_add_epi16(sums, _mm256_shuffle_epi32(sums, 0xb1));
    const uint32_t pairs[2] = {_mm256_extract_epi32(sums, 0), _mm256_extract_epi32(sums, 4)};
    for (int half = 0; half < 2; half++) {
        out.sums[half][0] = (int16_t)pairs[half];
        out.sums[half][1] = (int16_t)(pairs[half] >> 16);
    }
#endif
    return out;
}

E3_INLINE uint32_t pair_of(int32_t low, int32_t high) { return (uint16_t)low | (uint32_t)high << 16; }

E3_INLINE uint32_t starting_sum(int type, int32_t first_pairs, int32_t last_pairs) {
    const int32_t offset = -weight_offset(type);
    return NARROW_SUMS ? pair_of(offset * first_pairs, offset * last_pairs)
                       : (uint32_t)(offset * (first_pairs + last_pairs));
}

E3_INLINE void prepare_block(const int type, const float *x, uint32_t *block) {
    const int size = E3_FORMATS[type].weights, runs = block_runs(type);
    if (is_float(type)) return (void)memcpy(block, x, 4 * size);
    floats peaks = {0};
    for (int i = 0; i < size; i += LANES) peaks = larger(peaks, (floats)(load_words(x + i) & 0x7fffffff));
    // Below this the factor would overflow, and the block is as good as zero.
    const float peak = largest(peaks), factor = peak > 1e-30f ? 127 / peak : 0,
                scale = factor ? peak / 127 : 0;
    memcpy(block, &scale, 4);

    int32_t sums[MAX_RUNS][2] = {0};
    for (int at = 0; at < size; at += 32) {
        const struct rounded r = round_values(x + at, factor);
        if (is_widened(type))
            memcpy(block + values_at(type) + at / 2, r.widened, sizeof r.widened);
        else
            memcpy(block + values_at(type) + at / 4, r.bytes, sizeof r.bytes);
        for (int half = 0; half < 2; half++)
            for (int pair = 0; pair < 2; pair++)
                sums[(at + 16 * half) / E3_FORMATS[type].run][pair] += r.sums[half][pair];
    }
    int32_t totals[MAX_RUNS];
    for (int run = 0; run < runs; run++) {
        totals[run] = sums[run][0] + sums[run][1];
        if (weight_offset(type)) block[1 + run] = starting_sum(type, sums[run][0], sums[run][1]);
    }
    if (!has_minimums(type)) return;
    const float total = scale * totals[0];
    if (runs == 1) memcpy(block + totals_at(type), &total, 4);
    // Several totals are paired as the minimums come out of their words: bytes 0 and 2, and then 1 and 3.
    for (int i = 0; i < runs / 2; i++)
        block[totals_at(type) + i] = pair_of(totals[i / 2 * 4 + i % 2], totals[i / 2 * 4 + i % 2 + 2]);
}
