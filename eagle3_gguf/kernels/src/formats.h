// The tables of weight types. Each type also has a function in unpack.h, or in expand.c if it has a codebook.
#pragma once

#include "ggml_abi.h"

#define E3_INLINE static inline __attribute__((always_inline))

// expand.c converts the codebook types to this one, which ggml does not have. Its block is a float scale, 16
// signed scales of a byte each, and 256 signed bytes.
#define E3_TYPE_BYTES GG_TYPE_COUNT
#define E3_TYPE_SLOTS (E3_TYPE_BYTES + 1)

// A block of weights is a head of 0, 1, 2 or 4 bytes and at least four 32-bit words. A quantised weight is a
// small integer, times its run's integer scale if the block has several runs, times the block's scale. A
// minimum, which is scaled in the same way, may be added to that.
struct e3_format {
    int weights, head_bytes, words;
    int run;              // The number of weights in a run. It is 0 for a type of floats.
    int lowest, highest;  // The range of the small integers.
    int stages;           // The number of times that the layout repeats within a block.
    int flags;
};

enum {
    E3_HEAD_LAST = 1,  // The head follows the words.
    E3_MINIMUMS = 2,   // The type has minimums.
    E3_LOOKED_UP = 4,  // The small integers come out of a table, so they are too costly to unpack twice.
    E3_CODEBOOK = 8,   // The type is expanded to E3_TYPE_BYTES before it is multiplied.
    // Packing reorders the words that these describe.
    E3_HALVES = 16,       // Each word is two half-precision weights.
    E3_FIFTH_BITS = 32,   // The first word has one bit of each weight.
    E3_SINGLE_BITS = 64,  // Each word is 32 consecutive weights.
    E3_BIT_PAIRS = 128,   // Each word is 16 consecutive weights.
};

// clang-format off
#define E3_EACH_FORMAT(ROW) \
    /*  name    number           weights head words  run lowest highest stages flags */ \
    ROW(F32,    GG_TYPE_F32,          16,   0,   16,   0,     0,      0,     1, 0) \
    ROW(F16,    GG_TYPE_F16,          16,   0,    8,   0,     0,      0,     1, E3_HALVES) \
    ROW(BF16,   GG_TYPE_BF16,         16,   0,    8,   0,     0,      0,     1, 0) \
    ROW(F8_E4M3, GG_TYPE_F8_E4M3,     16,   0,    4,   0,     0,      0,     1, 0) \
    ROW(NVFP4,  GG_TYPE_NVFP4,        64,   0,    9,   0,     0,      0,     4, 0) \
    ROW(Q1_0,   GG_TYPE_Q1_0,        128,   2,    4,  32,    -1,      1,     4, E3_SINGLE_BITS) \
    ROW(Q2_0,   GG_TYPE_Q2_0,         64,   2,    4,  32,    -1,      2,     2, E3_BIT_PAIRS) \
    ROW(Q4_0,   GG_TYPE_Q4_0,         32,   2,    4,  32,    -8,      7,     1, 0) \
    ROW(Q4_1,   GG_TYPE_Q4_1,         32,   4,    4,  32,     0,     15,     1, E3_MINIMUMS) \
    ROW(Q5_0,   GG_TYPE_Q5_0,         32,   2,    5,  32,   -16,     15,     1, E3_FIFTH_BITS) \
    ROW(Q5_1,   GG_TYPE_Q5_1,         32,   4,    5,  32,   -16,     15,     1, E3_FIFTH_BITS | E3_MINIMUMS) \
    ROW(Q8_0,   GG_TYPE_Q8_0,         32,   2,    8,  32,  -128,    127,     1, 0) \
    ROW(IQ4_NL, GG_TYPE_IQ4_NL,       32,   2,    4,  32,  -128,    127,     1, E3_LOOKED_UP) \
    ROW(MXFP4,  GG_TYPE_MXFP4,        32,   1,    4,  32,   -12,     12,     1, E3_LOOKED_UP) \
    ROW(Q2_K,   GG_TYPE_Q2_K,        256,   4,   20,  16,     0,      3,     2, E3_HEAD_LAST | E3_MINIMUMS) \
    ROW(Q3_K,   GG_TYPE_Q3_K,        256,   2,   27,  16,    -4,      3,     2, E3_HEAD_LAST) \
    ROW(Q4_K,   GG_TYPE_Q4_K,        256,   4,   35,  32,     0,     15,     4, E3_MINIMUMS) \
    ROW(Q5_K,   GG_TYPE_Q5_K,        256,   4,   43,  32,     0,     31,     4, E3_MINIMUMS) \
    ROW(Q6_K,   GG_TYPE_Q6_K,        256,   2,   52,  16,   -32,     31,     2, E3_HEAD_LAST) \
    ROW(IQ4_XS, GG_TYPE_IQ4_XS,      256,   4,   33,  32,  -128,    127,     8, E3_LOOKED_UP) \
    ROW(TQ1_0,  GG_TYPE_TQ1_0,       256,   2,   13,  32,    -1,      1,     8, E3_HEAD_LAST) \
    ROW(TQ2_0,  GG_TYPE_TQ2_0,       256,   2,   16,  32,    -1,      2,     8, E3_HEAD_LAST) \
    ROW(BYTES,  E3_TYPE_BYTES,       256,   0,   69,  16,  -128,    127,     8, 0)

// Here a run is an entry of the codebook, and the range is that of its values. If those are all positive,
// each weight has a sign of its own.
#define E3_EACH_CODEBOOK_FORMAT(ROW) \
    ROW(IQ1_S,   GG_TYPE_IQ1_S,      256,   2,   12,   8,    -9,      9,     8, E3_CODEBOOK) \
    ROW(IQ1_M,   GG_TYPE_IQ1_M,      256,   0,   14,   8,    -9,      9,     8, E3_CODEBOOK) \
    ROW(IQ2_XXS, GG_TYPE_IQ2_XXS,    256,   2,   16,   8,     8,     43,     8, E3_CODEBOOK) \
    ROW(IQ2_XS,  GG_TYPE_IQ2_XS,     256,   2,   18,   8,     8,     43,     8, E3_CODEBOOK) \
    ROW(IQ2_S,   GG_TYPE_IQ2_S,      256,   2,   20,   8,     8,     43,     8, E3_CODEBOOK) \
    ROW(IQ3_XXS, GG_TYPE_IQ3_XXS,    256,   2,   24,   4,     4,     62,     8, E3_CODEBOOK) \
    ROW(IQ3_S,   GG_TYPE_IQ3_S,      256,   2,   27,   4,     1,     15,     8, E3_CODEBOOK)
// clang-format on

#define E3_FORMAT_ROW(name, number, ...) [number] = {__VA_ARGS__},
static const struct e3_format E3_FORMATS[E3_TYPE_SLOTS] = {E3_EACH_FORMAT(E3_FORMAT_ROW)
                                                               E3_EACH_CODEBOOK_FORMAT(E3_FORMAT_ROW)};

E3_INLINE bool e3_is_known(int type) { return type >= 0 && type < E3_TYPE_SLOTS && E3_FORMATS[type].weights; }
E3_INLINE bool e3_has(int type, int flag) { return E3_FORMATS[type].flags & flag; }
E3_INLINE size_t e3_block_bytes(int type) { return E3_FORMATS[type].head_bytes + 4 * E3_FORMATS[type].words; }

// Returns the size of a row of a type in these tables.
E3_INLINE size_t e3_row_bytes(int type, int64_t columns) {
    return columns / E3_FORMATS[type].weights * e3_block_bytes(type);
}
