// Packed weights times any number of tokens.
#include "tile.h"

#define PRIVATE_TOKENS 8             // up to here each thread rounds the input itself, which beats waiting
#define INPUT_BYTES_IN_CACHE 196608  // tokens are taken in batches that stay in a core's second-level cache
#define PIECE_BYTES 262144           // of weights; less is not worth claiming apart
#define PREFETCH_BYTES 4096

// Where a pass over a panel reads ahead: it starts at `from` and moves by `step` with each tile.
struct lookahead {
    const uint8_t *from;
    size_t step;
};

typedef void (*panel_kernel)(const uint8_t *panel, int64_t tiles, struct lookahead, const uint32_t *input,
                             float *output, int64_t output_stride);
typedef void (*row_quantiser)(const float *x, int64_t blocks, uint32_t *row);

E3_INLINE void multiply_panel(const int type, const int tokens, const uint8_t *tile, int64_t tiles,
                              struct lookahead ahead, const uint32_t *input, float *output,
                              int64_t output_stride) {
    floats totals[MAX_TOKENS][VECTORS] = {0};
    const uint32_t *blocks[MAX_TOKENS];
    EACH_TOKEN (t) blocks[t] = input + t * tiles * block_words(type);
    for (; tiles > 0; tiles--, tile += PANEL_ROWS * e3_block_bytes(type), ahead.from += ahead.step) {
        add_tile(type, tokens, tile, ahead.from, blocks, totals);
        EACH_TOKEN (t) blocks[t] += block_words(type);
    }
    EACH_TOKEN (t)
        EACH_VECTOR (v) store_floats(output + t * output_stride + v * LANES, totals[t][v]);
}

#define PANEL_KERNEL(TYPE, TOKENS)                                                                   \
    static void panel_##TYPE##_##TOKENS(const uint8_t *panel, int64_t tiles, struct lookahead ahead, \
                                        const uint32_t *input, float *output, int64_t stride) {      \
        multiply_panel(GG_TYPE_##TYPE, TOKENS, panel, tiles, ahead, input, output, stride);          \
    }
#define KERNELS(TYPE)                                                                           \
    PANEL_KERNEL(TYPE, 1)                                                                       \
    PANEL_KERNEL(TYPE, 2)                                                                       \
    PANEL_KERNEL(TYPE, 3)                                                                       \
    PANEL_KERNEL(TYPE, 4)                                                                       \
    static void quantise_##TYPE(const float *x, int64_t blocks, uint32_t *row) {                \
        const int type = GG_TYPE_##TYPE;                                                        \
        for (int64_t b = 0; b < blocks; b++)                                                    \
            quantise_block(type, x + b * e3_format(type).weights, row + b * block_words(type)); \
    }
#define TABLE_ROW(T) \
    [GG_TYPE_##T] = {quantise_##T, {panel_##T##_1, panel_##T##_2, panel_##T##_3, panel_##T##_4}},
#define EACH_TYPE(DO) DO(Q4_0) DO(Q5_0) DO(Q8_0) DO(Q4_K) DO(Q5_K) DO(Q6_K)

EACH_TYPE(KERNELS)

static const struct {
    row_quantiser quantise;
    panel_kernel multiply[MAX_TOKENS];
} BY_TYPE[] = {EACH_TYPE(TABLE_ROW)};

static int64_t row_blocks(const struct e3_product *p) {
    return p->weights.columns / e3_format(p->weights.type).weights;
}
static int64_t token_words(const struct e3_product *p) {
    return row_blocks(p) * block_words(p->weights.type);
}
static size_t input_bytes(const struct e3_product *p) { return E3_ALIGN(4 * p->tokens * token_words(p)); }

static void quantise_tokens(const struct e3_product *p, int64_t first, int64_t end, uint32_t *input) {
    for (int64_t token = first; token < end; token++)
        BY_TYPE[p->weights.type].quantise((const float *)(p->input + token * p->input_stride), row_blocks(p),
                                          input + token * token_words(p));
}

static void multiply_panels(const struct e3_product *p, const uint32_t *input, int64_t first_panel,
                            int64_t end_panel, int64_t first_token, int64_t tokens) {
    const int type = p->weights.type;
    const int64_t tiles = row_blocks(p), rows = p->weights.rows, words_each = token_words(p);
    const size_t tile_bytes = PANEL_ROWS * e3_block_bytes(type), panel_bytes = tiles * tile_bytes;
    // Passes are kept level, since 3 + 2 tokens cost less than 4 + 1.
    const int64_t passes = E3_CEIL(tokens, MAX_TOKENS), fewest = tokens / passes, with_more = tokens % passes;
    const size_t step = tile_bytes / passes;

    for (int64_t index = first_panel; index < end_panel; index++) {
        const uint8_t *panel = p->weights.data + index * panel_bytes;
        const int64_t real_rows = E3_MIN(PANEL_ROWS, rows - index * PANEL_ROWS);
        for (int64_t pass = 0, token = first_token; pass < passes; pass++) {
            const int count = fewest + (pass < with_more);
            // Later passes find the panel in the cache, so all of them share in fetching the next one.
            const size_t lead = passes == 1 ? PREFETCH_BYTES : panel_bytes + pass * tiles * step;
            const struct lookahead ahead = {panel + lead, step};
            const panel_kernel multiply = BY_TYPE[type].multiply[count - 1];
            float *output = p->output + token * rows + index * PANEL_ROWS, padded[MAX_TOKENS][PANEL_ROWS];
            if (real_rows == PANEL_ROWS) {
                multiply(panel, tiles, ahead, input + token * words_each, output, rows);
            } else {
                multiply(panel, tiles, ahead, input + token * words_each, padded[0], PANEL_ROWS);
                for (int t = 0; t < count; t++) memcpy(output + t * rows, padded[t], 4 * real_rows);
            }
            token += count;
        }
    }
}

static void multiply(struct e3_job *job, const uint32_t *input, int thread, int threads) {
    const struct e3_product *p = &job->product;
    const int64_t panels = E3_CEIL(p->weights.rows, PANEL_ROWS);
    const int64_t batch = E3_MAX(16, INPUT_BYTES_IN_CACHE / (4 * token_words(p)) / MAX_TOKENS * MAX_TOKENS);
    const int64_t batches = E3_CEIL(p->tokens, batch);
    // Long pieces stream best. Several for each thread let a fast core help a slow one.
    const int64_t each = e3_packed_bytes(&p->weights) / PIECE_BYTES / threads;
    const int64_t pieces = threads * E3_MAX(1, E3_MIN(each, 16));
    for (int64_t piece = thread; piece < batches * pieces; piece = e3_claim(job, threads)) {
        const int64_t part = piece % pieces, first_token = piece / pieces * batch;
        multiply_panels(p, input, panels * part / pieces, panels * (part + 1) / pieces, first_token,
                        E3_MIN(batch, p->tokens - first_token));
    }
}

static void quantise_and_multiply(struct e3_job *job, int thread, int threads) {
    uint32_t *input = (uint32_t *)(job->scratch + thread * input_bytes(&job->product));
    quantise_tokens(&job->product, 0, job->product.tokens, input);
    multiply(job, input, thread, threads);
}

static void quantise_together(struct e3_job *job, int thread, int threads) {
    const int64_t tokens = job->product.tokens;
    quantise_tokens(&job->product, tokens * thread / threads, tokens * (thread + 1) / threads,
                    (uint32_t *)job->scratch);
}

static void multiply_together(struct e3_job *job, int thread, int threads) {
    multiply(job, (const uint32_t *)job->scratch, thread, threads);
}

struct e3_plan e3_plan_product(const struct e3_product *product, int threads) {
    if (product->tokens <= PRIVATE_TOKENS)
        return (struct e3_plan){threads * input_bytes(product), {quantise_and_multiply}};
    return (struct e3_plan){input_bytes(product), {quantise_together, multiply_together}};
}

const uint32_t e3_stamp = E3_STAMP;
const struct e3_kernels e3_kernels = {PANEL_ROWS, e3_plan_product, e3_plan_attention};
