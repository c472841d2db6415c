// Runs the kernels with no ggml and no Python, for the sanitisers and the emulators.
// Cases come on standard input and their outputs go to standard output. Every array is allocated at its exact
// size.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "kernels.h"

enum { PRODUCT, ATTENTION, UNSUPPORTED_CPU = 3 };

static void *take(size_t bytes) {
    void *data = malloc(bytes);
    if (fread(data, 1, bytes, stdin) != bytes) exit(1);
    return data;
}

static void run(struct e3_job *job, struct e3_plan plan, int threads, const float *output, size_t count) {
    if (posix_memalign((void **)&job->scratch, 64, plan.scratch_bytes)) exit(1);
    memset(job->scratch, 0xff, plan.scratch_bytes);  // NaN, so that reading what was never written shows
    for (int step = 0; step < 2 && plan.steps[step]; step++)
        for (int thread = threads - 1; thread >= 0; thread--) plan.steps[step](job, thread, threads);
    fwrite(output, sizeof *output, count, stdout);
    free(job->scratch);
}

static void product(const int64_t *n, int threads) {
    struct e3_matrix matrix = {n[0], e3_kernels.panel_rows, n[1], n[2], NULL};
    const size_t row_bytes = e3_row_bytes(&matrix), block_bytes = e3_block_bytes(matrix.type), tokens = n[3];
    uint8_t *blocks = take(matrix.rows * row_bytes), block[256];
    matrix.data = calloc(1, e3_packed_bytes(&matrix));
    for (int64_t row = 0; row < matrix.rows; row++) e3_pack_row(&matrix, row, blocks + row * row_bytes);
    for (size_t at = 0; at < matrix.rows * row_bytes; at += block_bytes) {
        e3_unpack_block(&matrix, at / row_bytes, at % row_bytes / block_bytes, block);
        if (memcmp(block, blocks + at, block_bytes)) exit(2);
    }
    char *input = take(4 * tokens * matrix.columns);
    struct e3_job job = {
        .product = {matrix, tokens, input, 4 * matrix.columns, malloc(4 * tokens * matrix.rows)}};
    run(&job, e3_kernels.plan_product(&job.product, threads), threads, job.product.output,
        tokens * matrix.rows);
    free(blocks), free(matrix.data), free(input), free(job.product.output);
}

static struct e3_heads take_heads(int64_t length, int64_t heads, int64_t size, int bytes) {
    return (struct e3_heads){
        take(length * heads * size * bytes), length, heads, size, heads * size * bytes, size * bytes};
}

static void attention(const int64_t *n, int threads) {
    const int64_t tokens = n[0], heads = n[1], cells = n[2], kv_heads = n[3], size = n[4], value_size = n[5];
    struct e3_job job = {0};
    struct e3_attention *a = &job.attention;
    a->queries = take_heads(tokens, heads, size, 4);
    a->keys = take_heads(cells, kv_heads, size, 2);
    a->values = take_heads(cells, kv_heads, value_size, 2);
    a->mask = take(2 * tokens * cells), a->mask_stride = 2 * cells;
    a->sinks = n[6] ? take(4 * heads) : NULL;
    a->scale = 0.125f;
    a->output = malloc(4 * tokens * heads * value_size);
    run(&job, e3_kernels.plan_attention(a, threads), threads, a->output, tokens * heads * value_size);
    const void *arrays[] = {a->queries.data, a->keys.data, a->values.data, a->mask, a->sinks, a->output};
    for (int i = 0; i < 6; i++) free((void *)arrays[i]);
}

int main(int count, char **arguments) {
    if (count > 1 && !e3_cpu_runs(arguments[1])) return UNSUPPORTED_CPU;
    for (int64_t header[9]; fread(header, sizeof header, 1, stdin);)
        (header[0] == PRODUCT ? product : attention)(header + 2, header[1]);
    return 0;
}
