// AVX-512 and VNNI by way of SIMDe, for machines that lack them.
#define E3_EMULATED
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <immintrin.h>
#include <simde/x86/avx512.h>
#include <string.h>

// SIMDe does not have these two.
#undef _mm512_cvtps_ph
#define _mm512_cvtps_ph(floats, rounding) emulated_cvtps(floats)
static inline __m256i emulated_cvtps(simde__m512 whole) {
    __m256 parts[2];
    memcpy(parts, &whole, sizeof whole);
    return _mm256_set_m128i(_mm256_cvtps_ph(parts[1], _MM_FROUND_TO_NEAREST_INT),
                            _mm256_cvtps_ph(parts[0], _MM_FROUND_TO_NEAREST_INT));
}

#undef _mm512_cvtph_ps
#define _mm512_cvtph_ps emulated_cvtph
static inline simde__m512 emulated_cvtph(__m256i halves) {
    const __m256 parts[2] = {_mm256_cvtph_ps(_mm256_castsi256_si128(halves)),
                             _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1))};
    simde__m512 whole;
    memcpy(&whole, parts, sizeof whole);
    return whole;
}

// Its alias for this one is misdeclared.
#undef _mm512_madd_epi16
#define _mm512_madd_epi16 simde_mm512_madd_epi16
