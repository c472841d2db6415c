// Runs the kernels with no ggml and no Python, for the sanitisers and the emulators.
// Cases come on standard input and their outputs go to standard output. Every array is allocated at its exact
// size.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#ifdef _WIN32
#include <fcntl.h>
#include <io.h>
#endif

#include "backend.h"

enum { PRODUCT, ATTENTION, UNSUPPORTED_CPU = 3 };

static void *take(size_t bytes) {
    if (!bytes) return NULL;
    void *data = malloc(bytes);
    if (fread(data, 1, bytes, stdin) != bytes) exit(1);
    return data;
}

struct task {
    const struct e3_job *job;
    struct e3_step step;
};

static void run_step(void *argument, e3_counter *claimed, int thread) {
    const struct task *task = argument;
    task->step.run(task->job, claimed, thread);
}

static void run(struct e3_job *job, struct e3_plan plan, const float *output, size_t count) {
#ifdef _WIN32
    job->scratch = e3_allocate(plan.scratch_bytes);
#else
    if (posix_memalign((void **)&job->scratch, 64, plan.scratch_bytes)) exit(1);
#endif
    memset(job->scratch, 0xff, plan.scratch_bytes);  // This is NaN, so reading what was never written shows.
    struct e3_team *team = e3_take_team();
    for (int step = 0; step < E3_MAX_STEPS && plan.steps[step].run; step++)
        e3_run_task(team, job->threads, run_step, &(struct task){job, plan.steps[step]});
    e3_return_team(team);
    fwrite(output, sizeof *output, count, stdout);
    e3_free(job->scratch);
}

// Replaces the weights by packed ones, and checks that every block can be restored.
static void pack(struct e3_weights *w) {
    uint8_t *rows = w->data, block[256];
    const size_t block_bytes = e3_block_bytes(w->type);
    w->data = calloc(1, e3_packed_bytes(w, e3_kernels.panel_rows)), w->is_packed = true;
    for (int64_t panel = 0; panel < w->matrices * E3_CEIL(w->rows, e3_kernels.panel_rows); panel++)
        e3_kernels.pack_panel(w, rows, panel);
    for (size_t at = 0; at < w->matrices * w->matrix_stride; at += block_bytes) {
        e3_kernels.unpack_block(w, at / w->row_stride, at % w->row_stride / block_bytes, block);
        if (memcmp(block, rows + at, block_bytes)) exit(2);
    }
    free(rows);
}

static void product(const int64_t *n, int threads) {
    const int64_t matrices = n[1], rows = n[2], row_bytes = n[3], tokens = n[4], inputs = n[5],
                  columns = n[6], used = n[7];
    struct e3_job job = {.threads = threads};
    struct e3_product *p = &job.product;
    struct e3_weights *w = &p->weights;
    *w = (struct e3_weights){n[0], columns, rows, matrices, NULL, false, row_bytes, rows * row_bytes, NULL};
    w->codebook = take(n[9]);
    w->data = take(matrices * w->matrix_stride);
    if (n[8]) pack(w);
    p->input = take(4 * tokens * inputs * columns);
    p->inner = E3_MAX(used, 1), p->outer = tokens;
    p->inner_stride = inputs > 1 ? 4 * columns : 0, p->outer_stride = 4 * inputs * columns;
    p->experts = take(4 * tokens * used), p->experts_stride = 4 * used;
    p->output = malloc(4 * tokens * p->inner * rows);
    run(&job, e3_kernels.plan_product(p, threads), p->output, tokens * p->inner * rows);
    const void *arrays[] = {w->codebook, w->data, p->input, p->experts, p->output};
    for (int i = 0; i < 5; i++) free((void *)arrays[i]);
}

static struct e3_heads take_heads(int type, int64_t length, int64_t heads, int64_t size) {
    const size_t bytes = e3_row_bytes(type, size);
    return (struct e3_heads){type, take(length * heads * bytes), length, heads, size, heads * bytes, bytes};
}

static void attention(const int64_t *n, int threads) {
    const int64_t tokens = n[0], heads = n[1], size = n[2], cells = n[3], kv_heads = n[4], value_size = n[5];
    struct e3_job job = {.attention = {.scale = 0.125f, .soft_cap = n[9]}, .threads = threads};
    struct e3_attention *a = &job.attention;
    a->queries = take_heads(GG_TYPE_F32, tokens, heads, size);
    a->keys = take_heads(n[6], cells, kv_heads, size);
    a->values = take_heads(n[7], cells, kv_heads, value_size);
    a->mask = take(2 * tokens * cells), a->mask_stride = 2 * cells;
    a->sinks = take(4 * heads * n[8]);
    a->output = malloc(4 * tokens * heads * value_size);
    run(&job, e3_kernels.plan_attention(a, threads), a->output, tokens * heads * value_size);
    const void *arrays[] = {a->queries.data, a->keys.data, a->values.data, a->mask, a->sinks, a->output};
    for (int i = 0; i < 6; i++) free((void *)arrays[i]);
}

int main(int count, char **arguments) {
#ifdef _WIN32
    _setmode(0, _O_BINARY), _setmode(1, _O_BINARY);
#endif
    if (count > 1 && !e3_cpu_runs(arguments[1])) return UNSUPPORTED_CPU;
    for (int64_t header[12]; fread(header, sizeof header, 1, stdin);)
        (header[0] == PRODUCT ? product : attention)(header + 2, header[1]);
    return 0;
}
