// The arithmetic of attention over one chunk of the cache.
#pragma once

#include <math.h>

#include "panels.h"

#define CHUNK E3_CHUNK
#define STRIP 32       // This many cells are read together.
#define MAX_QUERIES 6  // AVX2 has registers for two vectors of sums for this many queries.

#define EACH_QUERY(q) \
    UNROLL(6)         \
    for (int q = 0; q < queries; q++)

// The keys or the values of some cells.
struct strip {
    const char *base;
    size_t stride;
    const int32_t *cells;
};

E3_INLINE const char *strip_row(struct strip strip, int index) {
    return strip.base + strip.cells[index] * strip.stride;
}

// Rows of memory to fetch, a few lines at a time so that the arithmetic between need not wait.
struct fetcher {
    struct strip rows;
    size_t row_bytes, offset;
    int rows_left;
};

E3_INLINE void fetch(struct fetcher *f, int lines) {
    struct strip rows = f->rows;
    size_t offset = f->offset;
    int rows_left = f->rows_left;
    for (; lines > 0 && rows_left > 0; lines -= 2) {
        __builtin_prefetch(strip_row(rows, 0) + offset, 0, 2);
        __builtin_prefetch(strip_row(rows, 0) + offset + 64, 0, 2);
        if ((offset += 128) >= f->row_bytes) offset = 0, rows.cells++, rows_left--;
    }
    f->rows.cells = rows.cells, f->offset = offset, f->rows_left = rows_left;
}

// This multiplies floats by halves: out[q][n] is the sum of left[q][k] * right[k][n], in the order of k. It
// serves for the scores, once the keys are transposed, and for the values as they lie.
struct multiplication {
    const float *left;
    size_t left_stride;
    const uint16_t *right;  // It has no gaps between its rows.
    int depth, columns;
    float *out;
    size_t out_stride;
    bool adds;  // The product is added to what `out` holds.
};

E3_INLINE void multiply_columns(const int queries, const int vectors, const struct multiplication *m,
                                int column) {
    const uint16_t *right = m->right + column;
    float *out = m->out + column;
    floats sums[MAX_QUERIES][4];
    UNROLL(4)
    for (int v = 0; v < vectors; v++)
        EACH_QUERY (q) sums[q][v] = m->adds ? load_floats(out + q * m->out_stride + v * LANES) : (floats){0};
    UNROLL(2)
    for (int k = 0; k < m->depth; k++, right += m->columns) {
        floats row[4];
        UNROLL(4)
        for (int v = 0; v < vectors; v++) row[v] = load_halves(right + v * LANES);
        EACH_QUERY (q) {
            const floats factor = splat(m->left[q * m->left_stride + k]);
            UNROLL(4)
            for (int v = 0; v < vectors; v++) sums[q][v] = fused(factor, row[v], sums[q][v]);
        }
    }
    UNROLL(4)
    for (int v = 0; v < vectors; v++)
        EACH_QUERY (q) store_floats(out + q * m->out_stride + v * LANES, sums[q][v]);
}

E3_INLINE void multiply_queries(const int queries, const struct multiplication m, struct fetcher *f) {
    const int most = (LANES == 8 && queries <= 2) || LANES == 4 ? 4 : 2;
    int column = 0;
    for (; column + most * LANES <= m.columns; column += most * LANES) {
        fetch(f, 16);
        multiply_columns(queries, most, &m, column);
    }
    for (; column < m.columns; column += LANES) multiply_columns(queries, 1, &m, column);
}

static void multiply(int queries, struct multiplication m, struct fetcher *f) {
    for (int passes = E3_CEIL(queries, MAX_QUERIES); passes > 0; passes--) {
        const int count = E3_CEIL(queries, passes);
#define CASE(COUNT) \
    case COUNT: multiply_queries(COUNT, m, f); break;
        switch (count) {
            CASE(1)
            CASE(2)
            CASE(3)
            CASE(4)
            CASE(5)
            CASE(6)
        }
#undef CASE
        m.left += count * m.left_stride, m.out += count * m.out_stride, queries -= count;
    }
}

#if defined(__aarch64__)
typedef uint16x8_t halves;
E3_INLINE halves zip_low(halves a, halves b) { return vzip1q_u16(a, b); }
E3_INLINE halves zip_high(halves a, halves b) { return vzip2q_u16(a, b); }
#else
typedef __m256i halves;  // Its two halves zip apart, so it transposes two squares at once.
E3_INLINE halves zip_low(halves a, halves b) { return _mm256_unpacklo_epi16(a, b); }
E3_INLINE halves zip_high(halves a, halves b) { return _mm256_unpackhi_epi16(a, b); }
#endif

// Turns a row for each cell into a row for each channel, in squares of 8.
static void transpose_keys(struct strip keys, int cells, int size, uint16_t *out, struct fetcher *f) {
    for (int cell = 0; cell < cells; cell += 8) {
        fetch(f, size / 8);
        const char *from[8];
        UNROLL(8)
        for (int i = 0; i < 8; i++) from[i] = strip_row(keys, cell + i);
        for (int channel = 0; channel < size; channel += sizeof(halves) / 2) {
            halves rows[8], zipped[8];
            UNROLL(8)
            for (int i = 0; i < 8; i++) memcpy(rows + i, from[i] + 2 * channel, sizeof(halves));
            UNROLL(3)
            for (int round = 0; round < 3; round++) {
                UNROLL(4)
                for (int i = 0; i < 4; i++) {
                    zipped[2 * i] = zip_low(rows[i], rows[i + 4]);
                    zipped[2 * i + 1] = zip_high(rows[i], rows[i + 4]);
                }
                UNROLL(8)
                for (int i = 0; i < 8; i++) rows[i] = zipped[i];
            }
            UNROLL(8)
            for (int i = 0; i < 8; i++) {
                uint16_t *to = out + (channel + i) * cells + cell;
#if defined(__aarch64__)
                vst1q_u16(to, rows[i]);
#else
                _mm_storeu_si128((void *)to, _mm256_castsi256_si128(rows[i]));
                _mm_storeu_si128((void *)(to + 8 * cells), _mm256_extracti128_si256(rows[i], 1));
#endif
            }
        }
    }
}

// Copies values next to each other. Cells often lie a power of two apart, and then their rows push each other
// out of the first-level cache.
static void gather_values(struct strip values, int cells, int size, uint16_t *out, struct fetcher *f) {
    for (int cell = 0; cell < cells; cell++) {
        if (cell % 16 == 0) fetch(f, size / 8);
        const char *from = strip_row(values, cell);
        for (int channel = 0; channel < size; channel += sizeof(halves) / 2) {
            halves some;
            memcpy(&some, from + 2 * channel, sizeof some);
            memcpy(out + cell * size + channel, &some, sizeof some);
        }
    }
}

// Converts the rows of a Q8_0 cache to halves, with no gaps between them.
static void dequantise(struct strip rows, int cells, int size, uint16_t *out, struct fetcher *f) {
    for (int cell = 0; cell < cells; cell++) {
        if (cell % 16 == 0) fetch(f, size / 8);
        const char *block = strip_row(rows, cell);
        for (int channel = 0; channel < size; channel += 32, block += e3_block_bytes(GG_TYPE_Q8_0)) {
            const floats scale = splat_half(block);
            UNROLL(8)
            for (int i = 0; i < 32; i += LANES, out += LANES) {
                const ints values = (ints)(load_widened_bytes(block + 2 + i) << 24) >> 24;
                store_halves(out, to_floats((words)values) * scale);
            }
        }
    }
}

// Replaces each score s by tanh(s * scale).
static void cap_scores(float *scores, int cells, float scale) {
    for (int cell = 0; cell < cells; cell += LANES) {
        const words doubled = (words)(load_floats(scores + cell) * (2 * scale));
        const floats small = exponential((floats)(doubled | 0x80000000));
        store_floats(scores + cell, (floats)((words)((1 - small) / (1 + small)) ^ (doubled & 0x80000000)));
    }
}

// Turns a query's scores into weights relative to the largest. It returns that score, and puts the weights'
// total in `sum`.
static float weigh(float *scores, const char *mask, int cells, float scale, float *sum) {
    floats peaks = splat(-INFINITY);
    for (int cell = 0; cell < cells; cell += LANES) {
        const floats score = fused(load_floats(scores + cell), splat(scale), load_halves(mask + 2 * cell));
        store_floats(scores + cell, score);
        peaks = larger(peaks, score);
    }
    const float peak = largest(peaks);
    // Whole numbers add up the same in any lanes, so a tree's node may lie anywhere in its chunk.
    const float unit = 1 << 24;
    words sums = {0};
    for (int cell = 0; cell < cells; cell += LANES) {
        const floats weight = exponential(load_floats(scores + cell) - peak);
        store_floats(scores + cell, weight);
        sums += (words) __builtin_convertvector(fused(weight, splat(unit), splat(0.5f)), ints);
    }
    uint32_t total = 0;
    for (int lane = 0; lane < LANES; lane++) total += sums[lane];
    *sum = total / unit;
    return peak;
}
