// A token's input, rounded to bytes block by block and laid out for the weights that it will meet.
#pragma once

#include "simd.h"

// Weights are summed in runs that share a scale and whose sums fit 16 bits. A group is four weights.
E3_INLINE int run_groups(int type) { return type == GG_TYPE_Q6_K ? 4 : 8; }
E3_INLINE int block_runs(int type) { return e3_format(type).weights / 4 / run_groups(type); }
E3_INLINE bool has_minimums(int type) { return type == GG_TYPE_Q4_K || type == GG_TYPE_Q5_K; }

// Products of whole bytes overflow 16 bits, so there Q8_0 is multiplied as 16-bit numbers instead.
E3_INLINE bool widened(int type) { return NARROW_SUMS && type == GG_TYPE_Q8_0; }

// How much larger each weight is as the kernels read it. Starting a run's sum at minus that many times the
// sum of its inputs cancels it. Narrow sums may wrap around on the way, and still end up right.
E3_INLINE int weight_offset(int type) {
    switch (type) {
    case GG_TYPE_Q4_0: return 8;
    case GG_TYPE_Q5_0: return 16;
    case GG_TYPE_Q5_K: return NARROW_SUMS ? 16 : 0;  // only so that sums fit; it is added back
    case GG_TYPE_Q6_K: return 32;
#ifdef E3_VNNI
    case GG_TYPE_Q8_0: return 128;
#endif
    default: return 0;
    }
}

// A block is words: its scale, any starting sums, any sums that meet the minimums, then its values.
E3_INLINE int totals_at(int type) { return 1 + (weight_offset(type) ? block_runs(type) : 0); }
E3_INLINE int values_at(int type) { return totals_at(type) + (has_minimums(type) ? 4 : 0); }
E3_INLINE int block_words(int type) {
    return values_at(type) + e3_format(type).weights / (widened(type) ? 2 : 4);
}

// Rounds 32 values. Returns them as bytes, and for each half the sums of its groups' first and last pairs.
struct rounded {
    uint32_t bytes[8];
    uint32_t widened[16];  // each group as its values 0 and 2, then 1 and 3
    int32_t sums[2][2];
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
        out.sums[half][0] = vaddlvq_s8(bytes);  // only their total matters where sums are wide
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

E3_INLINE void quantise_block(const int type, const float *x, uint32_t *block) {
    const int size = e3_format(type).weights;
    floats peaks = {0};
    for (int i = 0; i < size; i += LANES) peaks = larger(peaks, (floats)(load_words(x + i) & 0x7fffffff));
    // Below this the factor would overflow, and the block is as good as zero.
    const float peak = largest(peaks), factor = peak > 1e-30f ? 127 / peak : 0,
                scale = factor ? peak / 127 : 0;
    memcpy(block, &scale, 4);

    int32_t totals[8];
    for (int part = 0; part < size / 32; part++) {
        const struct rounded r = round_values(x + 32 * part, factor);
        if (widened(type))
            memcpy(block + values_at(type), r.widened, sizeof r.widened);
        else
            memcpy(block + values_at(type) + 8 * part, r.bytes, sizeof r.bytes);
        const int32_t first = r.sums[0][0] + r.sums[1][0], last = r.sums[0][1] + r.sums[1][1];
        totals[part] = first + last;
        if (type == GG_TYPE_Q6_K)
            for (int half = 0; half < 2; half++)
                block[1 + 2 * part + half] = starting_sum(type, r.sums[half][0], r.sums[half][1]);
        else if (weight_offset(type))
            block[1 + part] = starting_sum(type, first, last);
    }
    // Paired as the minimums come out of their words: bytes 0 and 2, then 1 and 3.
    if (has_minimums(type))
        for (int i = 0; i < 4; i++)
            block[totals_at(type) + i] = pair_of(totals[i + (i & 2)], totals[i + (i & 2) + 2]);
}
