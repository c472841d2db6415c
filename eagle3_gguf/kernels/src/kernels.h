// The arithmetic's interface, which knows nothing of ggml's graphs. Each instruction set has its own library
// of these kernels, and all of them give the same bits.
#pragma once

#include <stdatomic.h>

#include "ggml_abi.h"

#define E3_EXPORT __attribute__((visibility("default")))
#define E3_INLINE static inline __attribute__((always_inline))
#define E3_MIN(a, b) ((a) < (b) ? (a) : (b))
#define E3_MAX(a, b) ((a) > (b) ? (a) : (b))
#define E3_CEIL(a, b) (((a) + (b)-1) / (b))
#define E3_ALIGN(size) (E3_CEIL(size, 64) * 64)

// A quantised block is one or two half-precision scales and some 32-bit words.
struct e3_format {
    int weights;
    int halves;
    int words;
};

E3_INLINE struct e3_format e3_format(int type) {
    switch (type) {
    case GG_TYPE_Q4_0: return (struct e3_format){32, 1, 4};
    case GG_TYPE_Q5_0: return (struct e3_format){32, 1, 5};
    case GG_TYPE_Q8_0: return (struct e3_format){32, 1, 8};
    case GG_TYPE_Q4_K: return (struct e3_format){256, 2, 35};
    case GG_TYPE_Q5_K: return (struct e3_format){256, 2, 43};
    case GG_TYPE_Q6_K: return (struct e3_format){256, 1, 52};
    default: return (struct e3_format){0, 0, 0};
    }
}

E3_INLINE size_t e3_block_bytes(int type) { return 2 * e3_format(type).halves + 4 * e3_format(type).words; }

// Packed weights come in panels of `panel_rows` rows, the last one padded. A panel has a tile for each block:
// every row's first scale, every row's second, then every row's first word, and so on. One vector load then
// gives four weights of several rows, and a product never needs a sum across lanes.
struct e3_matrix {
    int type;
    int panel_rows;
    int64_t rows, columns;
    uint8_t *data;
};

E3_INLINE size_t e3_row_bytes(const struct e3_matrix *matrix) {
    return matrix->columns / e3_format(matrix->type).weights * e3_block_bytes(matrix->type);
}

E3_INLINE size_t e3_packed_bytes(const struct e3_matrix *matrix) {
    return E3_CEIL(matrix->rows, matrix->panel_rows) * matrix->panel_rows * e3_row_bytes(matrix);
}

void e3_pack_row(const struct e3_matrix *matrix, int64_t row, const uint8_t *blocks);
void e3_unpack_block(const struct e3_matrix *matrix, int64_t row, int64_t index, uint8_t *block);

struct e3_product {
    struct e3_matrix weights;
    int64_t tokens;
    const char *input;
    size_t input_stride;
    float *output;  // tokens by rows
};

// Rows of some heads at some tokens or cache cells. Strides are in bytes.
struct e3_heads {
    const char *data;
    int64_t length, heads, size;
    size_t stride, head_stride;
};

#define E3_HEAD_MULTIPLE 16
#define E3_CELL_MULTIPLE 16

struct e3_attention {
    struct e3_heads queries;       // float
    struct e3_heads keys, values;  // half
    const char *mask;              // halves added to the scores: a row of cells for each token
    size_t mask_stride;
    const float *sinks;  // a score for each head that takes weight and gives nothing; or NULL
    float scale;
    float *output;         // tokens by heads by the values' size
    const int32_t *cells;  // where each column of the mask lies among the keys and values; NULL if in order
};

// Every thread runs a job's first step, then all wait, then the second step runs if the plan has one.
struct e3_job {
    union {
        struct e3_product product;
        struct e3_attention attention;
    };
    char *scratch;            // aligned to 64 bytes
    _Atomic int64_t claimed;  // pieces of work taken beyond each thread's first; starts at 0
};

typedef void (*e3_step)(struct e3_job *job, int thread, int threads);

struct e3_plan {
    size_t scratch_bytes;
    e3_step steps[2];
};

struct e3_kernels {
    int panel_rows;
    struct e3_plan (*plan_product)(const struct e3_product *, int threads);
    struct e3_plan (*plan_attention)(const struct e3_attention *, int threads);
};

struct e3_plan e3_plan_product(const struct e3_product *product, int threads);
struct e3_plan e3_plan_attention(const struct e3_attention *attention, int threads);
E3_EXPORT extern const struct e3_kernels e3_kernels;

// Every library carries a checksum of the sources that it was built from, so that a stale one is never used.
#ifndef E3_STAMP
#define E3_STAMP 0
#endif
E3_EXPORT extern const uint32_t e3_stamp;

// Whether this CPU and system can run the library of that name.
E3_EXPORT bool e3_cpu_runs(const char *variant);

E3_INLINE int64_t e3_claim(struct e3_job *job, int threads) {
    return threads + atomic_fetch_add_explicit(&job->claimed, 1, memory_order_relaxed);
}
