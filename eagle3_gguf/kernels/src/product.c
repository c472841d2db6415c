// Multiplies weights by any number of tokens. The tokens are grouped by the matrix that they use, so that a
// layer's experts are each read once.
#include "panels.h"

#define INPUT_BYTES_IN_CACHE 196608  // Tokens are taken in batches that stay in a core's second-level cache.
#define MIN_BATCH 16
#define PREPARED_TOGETHER 8192  // A thread claims about this many input values at a time.
#define MIN_PIECE_BYTES 32768   // Fewer weights than this are not worth claiming apart.
#define PREFETCH_BYTES 4096     // This counts from the end of a tile, because some types read that end first.

// A batch is some rows of the output that use one matrix. They are `count` entries of the list of rows.
struct batch {
    int32_t matrix, first, count;
};

struct row {
    int32_t input, output;
};

// The sizes of a product, and the parts of its scratch memory.
struct layout {
    int type;  // This is the type that is multiplied, after any expansion.
    int64_t tiles, panels, rows, inputs, batch_size;
    size_t input_bytes, panel_bytes, expanded_bytes, own_bytes;
    size_t batches_at, rows_at, ends_at, inputs_at, own_at;  // The scratch starts with the number of batches.
};

static struct layout layout_of(const struct e3_product *p) {
    const struct e3_weights *w = &p->weights;
    struct layout l = {.type = e3_has(w->type, E3_CODEBOOK) ? E3_TYPE_BYTES : w->type,
                       .rows = p->inner * p->outer};
    l.tiles = w->columns / E3_FORMATS[l.type].weights;
    l.panels = E3_CEIL(w->rows, PANEL_ROWS);
    l.inputs = p->inner_stride ? l.rows : p->outer;
    // An odd number of cache lines keeps the tokens' inputs from competing for the same sets of the cache.
    l.input_bytes = E3_ALIGN(e3_type_kernels[l.type].input_bytes(l.tiles)) | 64;
    l.panel_bytes = PANEL_ROWS * e3_row_bytes(w->type, w->columns);
    l.expanded_bytes = l.type == w->type ? 0 : E3_ALIGN(PANEL_ROWS * e3_row_bytes(l.type, w->columns));
    l.own_bytes = l.expanded_bytes + (w->is_packed ? 0 : E3_ALIGN(l.panel_bytes));
    // Packing and expanding are done again for each batch, which is worth larger batches.
    const int64_t in_cache = INPUT_BYTES_IN_CACHE * (l.own_bytes ? 4 : 1) / l.input_bytes;
    l.batch_size = E3_MAX(MIN_BATCH, in_cache / MAX_TOKENS * MAX_TOKENS);
    l.batches_at = sizeof(int64_t);
    l.rows_at = l.batches_at + (w->matrices + l.rows / l.batch_size) * sizeof(struct batch);
    l.ends_at = l.rows_at + l.rows * sizeof(struct row);
    l.inputs_at = E3_ALIGN(l.ends_at + w->matrices * sizeof(int32_t));
    l.own_at = l.inputs_at + l.inputs * l.input_bytes;
    return l;
}

// Returns the matrix of one row of the output. A negative expert means that the row is zero.
E3_INLINE int32_t matrix_of(const struct e3_product *p, int64_t outer, int64_t inner) {
    const int32_t matrices = p->weights.matrices;
    if (!p->experts) return matrices == 1 ? 0 : outer / (p->outer / matrices);
    const int32_t expert = ((const int32_t *)(p->experts + outer * p->experts_stride))[inner];
    return E3_MIN(expert, matrices - 1);
}

// Sorts the output's rows by matrix, with a counting sort, and cuts each matrix's rows into batches.
static void group_rows(const struct e3_product *p, const struct layout *l, char *scratch) {
    struct batch *batches = (struct batch *)(scratch + l->batches_at), *next = batches;
    struct row *rows = (struct row *)(scratch + l->rows_at);
    int32_t *ends = memset(scratch + l->ends_at, 0, p->weights.matrices * sizeof *ends);
    for (int64_t outer = 0; outer < p->outer; outer++)
        for (int64_t inner = 0; inner < p->inner; inner++) {
            const int32_t matrix = matrix_of(p, outer, inner);
            if (matrix >= 0) ends[matrix]++;
        }
    for (int32_t matrix = 0, first = 0; matrix < p->weights.matrices; matrix++) {
        const int32_t end = first + ends[matrix];
        for (ends[matrix] = first; first < end; first += next++->count)
            *next = (struct batch){matrix, first, E3_MIN(l->batch_size, end - first)};
    }
    for (int32_t outer = 0, row = 0; outer < p->outer; outer++)
        for (int32_t inner = 0; inner < p->inner; inner++, row++) {
            const int32_t matrix = matrix_of(p, outer, inner);
            if (matrix >= 0)
                rows[ends[matrix]++] = (struct row){p->inner_stride ? row : outer, row};
            else
                memset(p->output + row * p->weights.rows, 0, p->weights.rows * sizeof(float));
        }
    *(int64_t *)scratch = next - batches;
}

static void prepare(const struct e3_job *job, e3_counter *claimed, int thread) {
    (void)thread;
    const struct e3_product *p = &job->product;
    const struct layout l = layout_of(p);
    const int64_t piece = E3_CEIL(PREPARED_TOGETHER, p->weights.columns), inner = l.inputs / p->outer;
    for (int64_t first; (first = e3_claim(claimed, piece)) < l.inputs;) {
        if (first == 0) group_rows(p, &l, job->scratch);
        for (int64_t i = first; i < E3_MIN(first + piece, l.inputs); i++) {
            const char *values = p->input + i / inner * p->outer_stride + i % inner * p->inner_stride;
            e3_type_kernels[l.type].prepare_input(
                (const float *)values, l.tiles, (uint32_t *)(job->scratch + l.inputs_at + i * l.input_bytes));
        }
    }
}

// Returns where a panel's weights are, whether they are packed or not.
static const uint8_t *weights_at(const struct e3_weights *w, const struct layout *l, int64_t matrix,
                                 int64_t panel) {
    if (w->is_packed) return w->data + (matrix * l->panels + panel) * l->panel_bytes;
    return w->data + matrix * w->matrix_stride + panel * PANEL_ROWS * w->row_stride;
}

// Packs some rows into a thread's own memory, and meanwhile prefetches the first half of the `next` panel.
static void pack_for_now(const struct e3_weights *w, const struct layout *l, const uint8_t *rows, int count,
                         const uint8_t *next, uint8_t *own) {
    if (count < PANEL_ROWS) memset(own, 0, l->panel_bytes);
    for (int first = 0; first < count; first += PACKED_TOGETHER, rows += PACKED_TOGETHER * w->row_stride) {
        const int some = E3_MIN(PACKED_TOGETHER, count - first);
        const struct lookahead ahead = {next + first * w->row_stride / 2,
                                        PACKED_TOGETHER * w->row_stride / 2 / l->tiles};
        e3_pack_rows(w->type, l->tiles, rows, w->row_stride, some, own, first, ahead);
    }
}

// Multiplies one panel by a batch. `next` is where the weights that follow it are.
static void multiply_panel(const struct e3_job *job, const struct layout *l, struct batch batch,
                           int64_t panel, const uint8_t *next, int thread) {
    const struct e3_weights *w = &job->product.weights;
    const struct row *rows = (const struct row *)(job->scratch + l->rows_at) + batch.first;
    const int real_rows = E3_MIN(PANEL_ROWS, w->rows - panel * PANEL_ROWS);
    // Passes are kept level, since 3 + 2 tokens cost less than 4 + 1.
    const int passes = E3_CEIL(batch.count, MAX_TOKENS), fewest = batch.count / passes,
              with_more = batch.count % passes;
    struct panel_pass pass;
    pass.panel = weights_at(w, l, batch.matrix, panel), pass.tiles = l->tiles;
    // Later passes find the panel in the cache, so all of them take part in prefetching the next one.
    const int readers = l->expanded_bytes ? 1 : passes;
    const size_t tile_bytes = PANEL_ROWS * e3_block_bytes(w->type);
    pass.ahead = (struct lookahead){readers > 1 ? next : pass.panel + tile_bytes + PREFETCH_BYTES,
                                    tile_bytes / readers};
    uint8_t *own = (uint8_t *)job->scratch + l->own_at + thread * l->own_bytes;
    if (!w->is_packed) {
        const size_t half = PANEL_ROWS * w->row_stride / 2;
        pack_for_now(w, l, pass.panel, real_rows, next, own + l->expanded_bytes);
        pass.panel = own + l->expanded_bytes,
        pass.ahead = (struct lookahead){next + half, half / l->tiles / readers};
    }
    if (l->expanded_bytes) {
        e3_expand_panel(w, &pass, own);
        pass.panel = own, pass.ahead = (struct lookahead){own, 0};
    }
    float *output = job->product.output + panel * PANEL_ROWS, padded[MAX_TOKENS][PANEL_ROWS];
    for (int index = 0; index < passes; index++, pass.ahead.from += l->tiles * pass.ahead.step) {
        const int count = fewest + (index < with_more);
        for (int t = 0; t < count; t++) {
            pass.inputs[t] = (const uint32_t *)(job->scratch + l->inputs_at + rows[t].input * l->input_bytes);
            pass.outputs[t] = real_rows == PANEL_ROWS ? output + rows[t].output * w->rows : padded[t];
        }
        e3_type_kernels[l->type].multiply[count - 1](&pass);
        for (int t = 0; t < count && real_rows < PANEL_ROWS; t++)
            memcpy(output + rows[t].output * w->rows, padded[t], 4 * real_rows);
        rows += count;
    }
}

// The work is every panel of every batch. Long pieces stream best, and short ones let the threads finish
// together, so the pieces shrink as the work runs out.
static void multiply(const struct e3_job *job, e3_counter *claimed, int thread) {
    const struct e3_weights *w = &job->product.weights;
    const struct layout l = layout_of(&job->product);
    const struct batch *batches = (const struct batch *)(job->scratch + l.batches_at);
    const int64_t total = *(const int64_t *)job->scratch * l.panels;
    const int64_t shortest = E3_CEIL(MIN_PIECE_BYTES, l.panel_bytes);
    for (;;) {
        const int64_t left = total - atomic_load_explicit(claimed, memory_order_relaxed);
        const int64_t piece = E3_MAX(shortest, E3_MIN(left / (2 * job->threads), 2 * l.panels));
        const int64_t first = left > 0 ? e3_claim(claimed, piece) : total, end = E3_MIN(first + piece, total);
        if (first >= total) return;
        for (int64_t item = first, index = first / l.panels, panel = first % l.panels; item < end; item++) {
            const struct batch batch = batches[index];
            const int64_t current = panel++;
            if (panel == l.panels) panel = 0, index += item + 1 < total;
            multiply_panel(job, &l, batch, current, weights_at(w, &l, batches[index].matrix, panel), thread);
        }
    }
}

static struct e3_plan plan_product(const struct e3_product *p, int threads) {
    const struct layout l = layout_of(p);
    const bool few_inputs = l.inputs * p->weights.columns <= 2 * PREPARED_TOGETHER;
    const bool few_weights = l.rows * l.panels * l.panel_bytes <= MIN_PIECE_BYTES;
    return (struct e3_plan){l.own_at + threads * l.own_bytes,
                            {{prepare, few_inputs}, {multiply, few_weights}}};
}

const uint32_t e3_stamp = E3_STAMP;
const struct e3_kernels e3_kernels = {PANEL_ROWS, plan_product, e3_plan_attention, e3_pack_panel,
                                      e3_unpack_block};
