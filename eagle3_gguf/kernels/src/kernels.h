// The interface of the arithmetic, which knows nothing of ggml's graphs. Each instruction set has its own
// library of these kernels, and all of them give the same bits.
#pragma once

#include <stdatomic.h>

#include "formats.h"

#ifdef _WIN32
#define E3_EXPORT __attribute__((dllexport))
#else
#define E3_EXPORT __attribute__((visibility("default")))
#endif
#define E3_MIN(a, b) ((a) < (b) ? (a) : (b))
#define E3_MAX(a, b) ((a) > (b) ? (a) : (b))
#define E3_CEIL(a, b) (((a) + (b)-1) / (b))
#define E3_ALIGN(size) (E3_CEIL(size, 64) * 64)

// A stack of matrices of one shape: a layer's experts, or a single matrix.
//
// Packed weights come in panels of `panel_rows` rows, and each matrix's last panel is padded. A panel has a
// tile for each block: every row's first scale, every row's second, then every row's first word, and so on.
// One vector load then gives four weights of several rows, and a product never needs a sum across lanes.
//
// Weights that are not packed lie as they do in their file. A product packs them a panel at a time.
struct e3_weights {
    int type;
    int64_t columns, rows, matrices;
    uint8_t *data;
    bool is_packed;
    size_t row_stride, matrix_stride;  // These describe unpacked weights, in bytes.
    const int8_t *codebook;            // It is NULL for a type that has none.
};

E3_INLINE size_t e3_packed_bytes(const struct e3_weights *w, int panel_rows) {
    return w->matrices * E3_CEIL(w->rows, panel_rows) * panel_rows * e3_row_bytes(w->type, w->columns);
}

// The output has a row of floats for each of `outer` times `inner` pairs of indices, and each row is the
// product of one matrix with one input. `experts` names the matrix, and without it the outer index does.
struct e3_product {
    struct e3_weights weights;
    int64_t inner, outer;
    const char *input;
    size_t inner_stride, outer_stride;  // An inner stride of 0 gives all of a token's experts one input.
    const char *experts;                // This has a row of 32-bit integers for each outer index, or is NULL.
    size_t experts_stride;
    float *output;
};

// The rows of some heads, at some tokens or KV cells. Strides are in bytes.
struct e3_heads {
    int type;
    const char *data;
    int64_t length, heads, size;
    size_t stride, head_stride;
};

#define E3_HEAD_MULTIPLE 16
#define E3_CELL_MULTIPLE 16
#define E3_CHUNK 128  // Attention sums this many cells into each partial result.

struct e3_attention {
    struct e3_heads queries;       // The queries are F32.
    struct e3_heads keys, values;  // Each of these is F16 or Q8_0.
    const char *mask;              // Each token has a row of halves, which are added to its scores.
    size_t mask_stride;
    const float *sinks;  // Each head may have a score that takes weight and adds no value.
    float scale, soft_cap;
    float *output;         // Its shape is tokens by heads by the size of a value.
    const int32_t *cells;  // This gives the cell of each column of the mask. NULL means that they are equal.
};

struct e3_job {
    union {
        struct e3_product product;
        struct e3_attention attention;
    };
    int threads;    // No more threads than this take part.
    char *scratch;  // It is aligned to 64 bytes.
};

// Counts the pieces of a step that threads have claimed. It starts at 0.
typedef _Atomic int64_t e3_counter;

E3_INLINE int64_t e3_claim(e3_counter *claimed, int64_t pieces) {
    return atomic_fetch_add_explicit(claimed, pieces, memory_order_relaxed);
}

// A step claims pieces of work until none is left, so it is complete whether one thread runs it or many. It
// must end on every thread before the next step starts.
struct e3_step {
    void (*run)(const struct e3_job *job, e3_counter *claimed, int thread);
    bool is_small;  // A second thread would cost more than it saves.
};

#define E3_MAX_STEPS 2

struct e3_plan {
    size_t scratch_bytes;
    struct e3_step steps[E3_MAX_STEPS];  // An unused step has no function.
};

struct e3_kernels {
    int panel_rows;
    struct e3_plan (*plan_product)(const struct e3_product *, int threads);
    struct e3_plan (*plan_attention)(const struct e3_attention *, int threads);
    // Packs one panel of `weights` from `rows`, which holds all its matrices with no gaps.
    void (*pack_panel)(const struct e3_weights *weights, const uint8_t *rows, int64_t panel);
    // Restores one block as ggml stores it. `row` counts through all the matrices.
    void (*unpack_block)(const struct e3_weights *weights, int64_t row, int64_t index, uint8_t *block);
};

E3_EXPORT extern const struct e3_kernels e3_kernels;

// Every library carries a checksum of the sources that it was built from, so that a stale one is never used.
#ifndef E3_STAMP
#define E3_STAMP 0
#endif
E3_EXPORT extern const uint32_t e3_stamp;

// Returns whether this CPU and system can run the library of that name.
E3_EXPORT bool e3_cpu_runs(const char *variant);
