// Vectors of 32-bit lanes, and the few operations on them that the compiler's own operators don't give.
// The compiler's flags choose the instruction set.
#pragma once

#include <string.h>

#include "kernels.h"

#if defined(__aarch64__)
#include <arm_neon.h>
#define LANES 4
#define REGISTERS 32
#define NARROW_SUMS 0
#define UNSIGNED_BYTES 0
#else
#ifndef E3_EMULATED  // The tests emulate the instructions that their machine lacks.
#include <immintrin.h>
#endif
#ifdef E3_AVX512
#define LANES 16
#define REGISTERS 32
#define X86(name) _mm512_##name
typedef __m512i native;
#else
#define LANES 8
#define REGISTERS 16
#define X86(name) _mm256_##name
typedef __m256i native;
#endif
// Without VNNI, byte products are summed in the two 16-bit halves of each lane.
#ifdef E3_VNNI
#define NARROW_SUMS 0
#else
#define NARROW_SUMS 1
#endif
#define UNSIGNED_BYTES (!NARROW_SUMS)
#endif

typedef uint32_t words __attribute__((vector_size(4 * LANES)));
typedef int32_t ints __attribute__((vector_size(4 * LANES)));
typedef int16_t shorts __attribute__((vector_size(4 * LANES)));
typedef uint8_t bytes __attribute__((vector_size(4 * LANES)));
typedef float floats __attribute__((vector_size(4 * LANES)));

#define PRAGMA(text) _Pragma(#text)
#ifndef UNROLL
#define UNROLL(count) PRAGMA(GCC unroll count)
#endif

#ifdef __clang__
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (__typeof__(a)){__VA_ARGS__})
#endif

#if LANES == 4
#define EVERY_OTHER(n) n, n + 2, n + 4, n + 6
#elif LANES == 8
#define EVERY_OTHER(n) n, n + 2, n + 4, n + 6, n + 8, n + 10, n + 12, n + 14
#else
#define EVERY_OTHER(n)                                                                                     \
    n, n + 2, n + 4, n + 6, n + 8, n + 10, n + 12, n + 14, n + 16, n + 18, n + 20, n + 22, n + 24, n + 26, \
        n + 28, n + 30
#endif

E3_INLINE words even_lanes(words first, words second) { return SHUFFLE(first, second, EVERY_OTHER(0)); }
E3_INLINE words odd_lanes(words first, words second) { return SHUFFLE(first, second, EVERY_OTHER(1)); }

E3_INLINE words load_words(const void *from) {
    words vector;
    memcpy(&vector, from, sizeof vector);
    return vector;
}

E3_INLINE floats load_floats(const void *from) { return (floats)load_words(from); }
E3_INLINE void store_floats(void *to, floats vector) { memcpy(to, &vector, sizeof vector); }
E3_INLINE words splat_word(uint32_t word) { return (words){0} + word; }
// Subtracting zero changes nothing, so it costs nothing. Adding zero would lose the sign of -0.
E3_INLINE floats splat(float value) { return value - (floats){0}; }
E3_INLINE floats to_floats(words vector) { return __builtin_convertvector((ints)vector, floats); }

#if defined(__aarch64__) || defined(E3_EMULATED)
E3_INLINE words load_widened_bytes(const void *from) {
    uint8_t __attribute__((vector_size(LANES))) narrow;
    memcpy(&narrow, from, sizeof narrow);
    return __builtin_convertvector(narrow, words);
}

E3_INLINE words load_widened_shorts(const void *from) {
    uint16_t __attribute__((vector_size(2 * LANES))) narrow;
    memcpy(&narrow, from, sizeof narrow);
    return __builtin_convertvector(narrow, words);
}
#elif defined(E3_AVX512)
E3_INLINE words load_widened_bytes(const void *from) {
    return (words)_mm512_cvtepu8_epi32(_mm_loadu_si128(from));
}
E3_INLINE words load_widened_shorts(const void *from) {
    return (words)_mm512_cvtepu16_epi32(_mm256_loadu_si256(from));
}
#else
E3_INLINE words load_widened_bytes(const void *from) {
    return (words)_mm256_cvtepu8_epi32(_mm_loadl_epi64(from));
}
E3_INLINE words load_widened_shorts(const void *from) {
    return (words)_mm256_cvtepu16_epi32(_mm_loadu_si128(from));
}
#endif

// Returns bit `from` of each byte, moved to bit `to`. `from` need not be a constant.
E3_INLINE words bit_of_bytes(words packed, uint32_t from, int to) {
#if defined(__aarch64__)
    const words moved = (words)vshlq_u32((uint32x4_t)packed, vdupq_n_s32(to - (int)from));
#elif defined(E3_AVX512) && !defined(E3_EMULATED)
    const words moved = (words)_mm512_rorv_epi32((native)packed, (native)splat_word(from - to));
#else
    const words moved = (words)X86(srlv_epi32)((native)packed, (native)splat_word(from)) << to;
#endif
    return moved & 0x01010101u << to;
}

#if defined(__aarch64__)

E3_INLINE words look_up_bytes(const void *table, words indices) {
    return (words)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)indices);
}

E3_INLINE floats load_halves(const void *from) {
    return (floats)vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from)));
}
E3_INLINE void store_halves(void *to, floats vector) {
    vst1_u16(to, vreinterpret_u16_f16(vcvt_f16_f32(vector)));
}
E3_INLINE floats splat_half(const void *from) {
    uint16_t bits;
    memcpy(&bits, from, 2);
    return (floats)vcvt_f32_f16(vreinterpret_f16_u16(vdup_n_u16(bits)));
}
E3_INLINE floats fused(floats a, floats b, floats c) { return (floats)vfmaq_f32(c, a, b); }
E3_INLINE floats larger(floats a, floats b) { return (floats)vmaxq_f32(a, b); }
E3_INLINE float largest(floats vector) { return vmaxvq_f32(vector); }

// Multiplies the low signed halves of each lane, and the high ones, and adds the two products.
E3_INLINE words multiply_pairs(words a, words b) {
    const int16x8_t x = (int16x8_t)a, y = (int16x8_t)b;
    return (words)vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y));
}

#else

E3_INLINE floats fused(floats a, floats b, floats c) { return X86(fmadd_ps)(a, b, c); }
E3_INLINE floats larger(floats a, floats b) { return X86(max_ps)(a, b); }
E3_INLINE words multiply_pairs(words a, words b) { return (words)X86(madd_epi16)((native)a, (native)b); }

// Returns the byte of a table of 16 at each index.
E3_INLINE words look_up_bytes(const void *table, words indices) {
    uint32_t four[4];
    memcpy(four, table, sizeof four);
    const words repeated = {
#ifdef E3_AVX512
        four[0], four[1], four[2], four[3], four[0], four[1], four[2], four[3],
#endif
        four[0], four[1], four[2], four[3], four[0], four[1], four[2], four[3]};
    return (words)X86(shuffle_epi8)((native)repeated, (native)indices);
}

E3_INLINE floats load_halves(const void *from) {
#ifdef E3_AVX512
    return _mm512_cvtph_ps(_mm256_loadu_si256(from));
#else
    return _mm256_cvtph_ps(_mm_loadu_si128(from));
#endif
}

E3_INLINE floats splat_half(const void *from) {
    uint16_t bits;
    memcpy(&bits, from, 2);
    return splat(_cvtsh_ss(bits));
}

E3_INLINE void store_halves(void *to, floats vector) {
#ifdef E3_AVX512
    _mm256_storeu_si256(to, _mm512_cvtps_ph(vector, _MM_FROUND_TO_NEAREST_INT));
#else
    _mm_storeu_si128(to, _mm256_cvtps_ph(vector, _MM_FROUND_TO_NEAREST_INT));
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

// These add to a running sum. The compiler would reorder intrinsics, run out of registers and spill.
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

// Adds `multiply_pairs` of two vectors to a sum, which VNNI does in one instruction.
E3_INLINE words add_pair_products(words sums, words a, words b) {
#if !defined(E3_VNNI) || defined(E3_EMULATED)
    return sums + multiply_pairs(a, b);
#elif defined(E3_AVX512)
    return (words)_mm512_dpwssd_epi32((native)sums, (native)a, (native)b);
#else
    return (words)_mm256_dpwssd_avx_epi32((native)sums, (native)a, (native)b);
#endif
}

// Returns e to the x for x <= 0, to 3 parts in 10 million. Below -50, and at -inf, it returns exactly 0.
E3_INLINE floats exponential(floats x) {
    const float rounder = 12582912;  // Adding this leaves a whole number in the low bits.
    const floats power = x * 1.44269504f, shifted = power + rounder, r = power - (shifted - rounder);
    floats series = fused(splat(1.3276473e-3f), r, splat(9.6755410e-3f));
    series = fused(series, r, splat(5.5507133e-2f));
    series = fused(series, r, splat(2.4022120e-1f));
    series = fused(series, r, splat(6.9314697e-1f));
    series = fused(series, r, splat(1.0000001f));
    // The cut-off is well above the subnormal numbers, which are slow to multiply.
    return (floats)(((words)series + ((words)shifted << 23)) & (words)(x > splat(-50)));
}
