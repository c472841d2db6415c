// Vectors of 32-bit lanes, and the few operations on them that the compiler's own operators don't give.
// The compiler's flags choose the instruction set.
#pragma once

#include <string.h>

#include "kernels.h"

#if defined(__aarch64__)
#include <arm_neon.h>
#define LANES 4
#define NARROW_SUMS 0
#else
#ifndef E3_EMULATED  // the tests stand in for instructions that their machine lacks
#include <immintrin.h>
#endif
#ifdef E3_AVX512
#define LANES 16
#define X86(name) _mm512_##name
typedef __m512i native;
#else
#define LANES 8
#define X86(name) _mm256_##name
typedef __m256i native;
#endif
// Without VNNI, byte products are summed in the two 16-bit halves of each lane.
#ifdef E3_VNNI
#define NARROW_SUMS 0
#else
#define NARROW_SUMS 1
#endif
#endif

typedef uint32_t words __attribute__((vector_size(4 * LANES)));
typedef int32_t ints __attribute__((vector_size(4 * LANES)));
typedef int16_t shorts __attribute__((vector_size(4 * LANES)));
typedef float floats __attribute__((vector_size(4 * LANES)));

#define PRAGMA(text) _Pragma(#text)
#ifndef UNROLL
#define UNROLL(count) PRAGMA(GCC unroll count)
#endif

E3_INLINE words load_words(const void *from) {
    words vector;
    memcpy(&vector, from, sizeof vector);
    return vector;
}

E3_INLINE floats load_floats(const void *from) { return (floats)load_words(from); }
E3_INLINE void store_floats(void *to, floats vector) { memcpy(to, &vector, sizeof vector); }
E3_INLINE words splat_word(uint32_t word) { return (words){0} + word; }
E3_INLINE floats splat(float value) {
    return value - (floats){0};
}  // adding zero would lose a sign, so it costs
E3_INLINE floats to_floats(words vector) { return __builtin_convertvector((ints)vector, floats); }

#if defined(__aarch64__)

E3_INLINE floats load_halves(const void *from) {
    return (floats)vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from)));
}
E3_INLINE floats fused(floats a, floats b, floats c) { return (floats)vfmaq_f32(c, a, b); }
E3_INLINE floats larger(floats a, floats b) { return (floats)vmaxq_f32(a, b); }
E3_INLINE float largest(floats vector) { return vmaxvq_f32(vector); }

// In each lane, the products of the low and of the high signed halves, added.
E3_INLINE words multiply_pairs(words a, words b) {
    const int16x8_t x = (int16x8_t)a, y = (int16x8_t)b;
    return (words)vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y));
}

#else

E3_INLINE floats fused(floats a, floats b, floats c) { return X86(fmadd_ps)(a, b, c); }
E3_INLINE floats larger(floats a, floats b) { return X86(max_ps)(a, b); }
E3_INLINE words multiply_pairs(words a, words b) { return (words)X86(madd_epi16)((native)a, (native)b); }

E3_INLINE floats load_halves(const void *from) {
#ifdef E3_AVX512
    return _mm512_cvtph_ps(_mm256_loadu_si256(from));
#else
    return _mm256_cvtph_ps(_mm_loadu_si128(from));
#endif
}

E3_INLINE float largest(floats vector) {
    __m128 quarters[LANES / 4];
    memcpy(quarters, &vector, sizeof vector);
    __m128 most = quarters[0];
    for (int i = 1; i < LANES / 4; i++) most = _mm_max_ps(most, quarters[i]);
    most = _mm_max_ps(most, _mm_movehl_ps(most, most));
    return _mm_cvtss_f32(_mm_max_ss(most, _mm_shuffle_ps(most, most, 1)));
}

// Additions to a running sum. As intrinsics, the compiler reorders them, runs out of registers and spills.
#ifdef E3_EMULATED
E3_INLINE words add_shorts(words sums, words more) {
    return (words)X86(add_epi16)((native)sums, (native)more);
}
E3_INLINE words add_words(words sums, words more) { return sums + more; }
#else
E3_INLINE words add_shorts(words sums, words more) {
    __asm__("vpaddw %1, %0, %0" : "+v"(sums) : "v"(more));
    return sums;
}

E3_INLINE words add_words(words sums, words more) {
    __asm__("vpaddd %1, %0, %0" : "+v"(sums) : "v"(more));
    return sums;
}
#endif

// Adds, in each lane, the products of four unsigned bytes with four signed ones.
E3_INLINE words add_byte_products(words sums, words a, words b, bool sums_are_zero) {
    (void)sums_are_zero;
#if NARROW_SUMS
    const words products = (words)X86(maddubs_epi16)((native)a, (native)b);
    return sums_are_zero ? products : add_shorts(sums, products);
#elif defined(E3_AVX512) || defined(E3_EMULATED)
    return (words)X86(dpbusd_epi32)((native)sums, (native)a, (native)b);
#else
    return (words)_mm256_dpbusd_avx_epi32((native)sums, (native)a, (native)b);
#endif
}

#endif

// e to the x for x <= 0, to 3 parts in 10 million. What is too small to count, and -inf, give exactly 0.
E3_INLINE floats exponential(floats x) {
    const float rounder = 12582912;  // adding it leaves a whole number in the low bits
    const floats power = x * 1.44269504f, shifted = power + rounder, r = power - (shifted - rounder);
    floats series = fused(splat(1.3276473e-3f), r, splat(9.6755410e-3f));
    series = fused(series, r, splat(5.5507133e-2f));
    series = fused(series, r, splat(2.4022120e-1f));
    series = fused(series, r, splat(6.9314697e-1f));
    series = fused(series, r, splat(1.0000001f));
    // Well above the subnormal numbers, which are slow to multiply.
    return (floats)(((words)series + ((words)shifted << 23)) & (words)(x > splat(-50)));
}
