// This attention reads each key and value once for all the tokens, and all the heads, that share it.
//
// The cache is cut into fixed chunks. A query gets a partial result from each, and merges them in order.
// Masked cells add exactly nothing while their values are finite, so the result is the same however the work
// is batched or divided.
#include "chunk.h"

#define BLOCK_QUERIES 128  // This many queries share one reading of a chunk.
#define MAX_SHARED_BYTES (32 << 20)
#define SMALL_MERGE_BYTES 32768

// A partial result is the values' weighted sum, then the largest score, the sum of weights, and padding.
static int64_t partial_floats(const struct e3_attention *a) { return a->values.size + 8; }
static int64_t group_size(const struct e3_attention *a) { return a->queries.heads / a->keys.heads; }
// Counts the queries of one key head, which are each token's group of heads in turn.
static int64_t head_queries(const struct e3_attention *a) { return a->queries.length * group_size(a); }

struct span {
    int64_t first, end;
};

static int64_t length(struct span span) { return span.end - span.first; }

// A block is the same queries of each of some key heads.
struct block {
    struct span heads, queries;
};

struct workspace {
    uint16_t *strip, *dequantised;
    float *scores, *queries, *partials, *merged;
    size_t bytes;
};

static struct workspace workspace(const struct e3_attention *a, char *scratch, int thread) {
    const size_t strip = 2 * STRIP * E3_MAX(a->keys.size, a->values.size), scores = 2 * strip,
                 queries = scores + 4 * BLOCK_QUERIES * CHUNK;
    const size_t partials = queries + 4 * BLOCK_QUERIES * a->keys.size,
                 results = 4 * BLOCK_QUERIES * partial_floats(a);
    const size_t bytes = partials + 2 * results;
    if (!scratch) return (struct workspace){.bytes = bytes};
    char *own = scratch + thread * bytes;
    return (struct workspace){(uint16_t *)own,
                              (uint16_t *)(own + strip),
                              (float *)(own + scores),
                              (float *)(own + queries),
                              (float *)(own + partials),
                              (float *)(own + partials + results),
                              bytes};
}

static bool any_sees(const struct e3_attention *a, struct span tokens, int64_t cell) {
    const uint64_t masked = 0xfc00fc00fc00fc00;  // These are four halves of -inf.
    for (int64_t token = tokens.end - 1; token >= tokens.first; token--) {
        uint64_t mask[E3_CELL_MULTIPLE / 4], differing = 0;
        memcpy(mask, a->mask + token * a->mask_stride + 2 * cell, sizeof mask);
        for (int i = 0; i < E3_CELL_MULTIPLE / 4; i++) differing |= mask[i] ^ masked;
        if (differing) return true;
    }
    return false;
}

// Narrows a range of cells to those that some of the queries can see.
static struct span visible(const struct e3_attention *a, struct span queries, int64_t first, int64_t end) {
    const struct span tokens = {queries.first / group_size(a), E3_CEIL(queries.end, group_size(a))};
    end = E3_MIN(end, a->keys.length);
    while (first < end && !any_sees(a, tokens, end - E3_CELL_MULTIPLE)) end -= E3_CELL_MULTIPLE;
    while (first < end && !any_sees(a, tokens, first)) first += E3_CELL_MULTIPLE;
    return (struct span){first, end};
}

static const char *row_of(const struct e3_heads *rows, int64_t head, int64_t index) {
    return rows->data + head * rows->head_stride + index * rows->stride;
}

static const int32_t in_order[STRIP] = {0,  1,  2,  3,  4,  5,  6,  7,  8,  9,  10, 11, 12, 13, 14, 15,
                                        16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31};

static struct strip strip_at(const struct e3_attention *a, const struct e3_heads *cache, int64_t head,
                             int64_t cell) {
    if (a->cells) return (struct strip){row_of(cache, head, 0), cache->stride, a->cells + cell};
    return (struct strip){row_of(cache, head, cell), cache->stride, in_order};
}

// Prefetches the first strip of `cells`. In llama.cpp's cache a cell's heads lie together, so this reads in
// order.
static struct fetcher fetcher(const struct e3_attention *a, const struct e3_heads *cache, struct span heads,
                              struct span cells) {
    if (length(cells) <= 0) return (struct fetcher){0};
    const size_t row_bytes =
        cache->type == GG_TYPE_F16 ? 2 * (size_t)cache->size : e3_row_bytes(GG_TYPE_Q8_0, cache->size);
    return (struct fetcher){strip_at(a, cache, heads.first, cells.first), row_bytes * length(heads), 0,
                            E3_MIN(length(cells), STRIP)};
}

static void gather_queries(const struct e3_attention *a, struct block b, float *out) {
    const int64_t group = group_size(a), size = a->keys.size;
    for (int64_t head = b.heads.first; head < b.heads.end; head++)
        for (int64_t query = b.queries.first; query < b.queries.end; query++, out += size)
            memcpy(out, row_of(&a->queries, head * group + query % group, query / group), 4 * size);
}

// Works through a strip of every head before the next strip, and meanwhile fetches that one. `after` is what
// the caller will want first.
static void attend_chunk(const struct e3_attention *a, const struct workspace *w, struct block b,
                         struct span cells, struct fetcher after, float *partials) {
    const int queries = length(b.queries), heads = length(b.heads), size = a->keys.size,
              value_size = a->values.size;
    const int64_t stride = partial_floats(a), group = group_size(a);
    if (length(cells) <= 0) {
        for (int i = 0; i < heads * queries; i++) partials[i * stride + value_size] = -INFINITY;
        return;
    }
    for (int64_t cell = cells.first; cell < cells.end; cell += STRIP) {
        const int count = E3_MIN(STRIP, cells.end - cell);
        const struct span rest = {cell + count, cells.end};
        struct fetcher f =
            length(rest) ? fetcher(a, &a->keys, b.heads, rest) : fetcher(a, &a->values, b.heads, cells);
        for (int h = 0; h < heads; h++) {
            struct strip keys = strip_at(a, &a->keys, b.heads.first + h, cell);
            if (a->keys.type == GG_TYPE_Q8_0) {
                dequantise(keys, count, size, w->dequantised, &f);
                keys = (struct strip){(const char *)w->dequantised, 2 * size, in_order};
            }
            transpose_keys(keys, count, size, w->strip, &f);
            float *scores = w->scores + h * queries * CHUNK + (cell - cells.first);
            multiply(queries,
                     (struct multiplication){w->queries + h * queries * size, size, w->strip, size, count,
                                             scores, CHUNK, false},
                     &f);
        }
    }
    for (int q = 0; q < queries; q++) {
        const char *mask = a->mask + (b.queries.first + q) / group * a->mask_stride + 2 * cells.first;
        for (int i = q; i < heads * queries; i += queries) {
            float *tail = partials + i * stride + value_size;
            if (a->soft_cap) cap_scores(w->scores + i * CHUNK, length(cells), a->scale / a->soft_cap);
            tail[0] = weigh(w->scores + i * CHUNK, mask, length(cells), a->soft_cap ? a->soft_cap : a->scale,
                            tail + 1);
        }
    }
    for (int64_t cell = cells.first; cell < cells.end; cell += STRIP) {
        const int count = E3_MIN(STRIP, cells.end - cell);
        const struct span rest = {cell + count, cells.end};
        struct fetcher f = length(rest) ? fetcher(a, &a->values, b.heads, rest) : after;
        for (int h = 0; h < heads; h++) {
            (a->values.type == GG_TYPE_Q8_0 ? dequantise : gather_values)(
                strip_at(a, &a->values, b.heads.first + h, cell), count, value_size, w->strip, &f);
            const float *weights = w->scores + h * queries * CHUNK + (cell - cells.first);
            multiply(queries,
                     (struct multiplication){weights, CHUNK, w->strip, count, value_size,
                                             partials + h * queries * stride, stride, cell > cells.first},
                     &f);
        }
    }
}

static void start_merging(const struct e3_attention *a, int64_t head, int64_t query, float *merged) {
    const int64_t size = a->values.size;
    memset(merged, 0, 4 * size);
    merged[size] = a->sinks ? a->sinks[head * group_size(a) + query % group_size(a)] : -INFINITY;
    merged[size + 1] = a->sinks ? 1 : 0;
}

static void merge(float *merged, const float *partial, int64_t size) {
    if (partial[size] == -INFINITY) return;
    const bool higher = partial[size] > merged[size];
    const float *low = higher ? merged : partial, *high = higher ? partial : merged;
    const floats shrink = exponential(splat(low[size] - high[size]));
    for (int64_t i = 0; i < size; i += LANES)
        store_floats(merged + i, fused(load_floats(low + i), shrink, load_floats(high + i)));
    merged[size + 1] = fmaf(low[size + 1], shrink[0], high[size + 1]);
    merged[size] = high[size];
}

static void finish(const struct e3_attention *a, int64_t head, int64_t query, const float *merged) {
    const int64_t size = a->values.size, group = group_size(a);
    float *out = a->output + (query / group * a->queries.heads + head * group + query % group) * size;
    const float factor = merged[size + 1] ? 1 / merged[size + 1] : 0;
    for (int64_t i = 0; i < size; i += LANES) store_floats(out + i, load_floats(merged + i) * factor);
}

// With many queries there is enough work to hand out whole blocks of them, a head at a time.
static void attend_by_blocks(const struct e3_job *job, e3_counter *claimed, int thread) {
    const struct e3_attention *a = &job->attention;
    const struct workspace w = workspace(a, job->scratch, thread);
    const int64_t blocks = E3_CEIL(head_queries(a), BLOCK_QUERIES), stride = partial_floats(a);
    for (int64_t piece; (piece = e3_claim(claimed, 1)) < blocks * a->keys.heads;) {
        const int64_t head = piece / blocks,
                      index = blocks - 1 - piece % blocks;  // Late tokens take longest.
        const struct block b = {{head, head + 1},
                                {head_queries(a) * index / blocks, head_queries(a) * (index + 1) / blocks}};
        const int64_t count = length(b.queries);
        gather_queries(a, b, w.queries);
        for (int64_t i = 0; i < count; i++)
            start_merging(a, head, b.queries.first + i, w.merged + i * stride);
        for (int64_t cell = 0; cell < a->keys.length; cell += CHUNK) {
            const struct fetcher after =
                fetcher(a, &a->keys, b.heads, (struct span){cell + CHUNK, a->keys.length});
            attend_chunk(a, &w, b, visible(a, b.queries, cell, cell + CHUNK), after, w.partials);
            for (int64_t i = 0; i < count; i++)
                merge(w.merged + i * stride, w.partials + i * stride, a->values.size);
        }
        for (int64_t i = 0; i < count; i++) finish(a, head, b.queries.first + i, w.merged + i * stride);
    }
}

// With few, threads take a chunk at a time, and a second step merges what they found.
static int64_t chunk_floats(const struct e3_attention *a) {
    return a->keys.heads * head_queries(a) * partial_floats(a);
}

static float *shared_partials(const struct e3_job *job) {
    return (float *)(job->scratch + job->threads * workspace(&job->attention, NULL, 0).bytes);
}

static struct span visible_chunks(const struct e3_attention *a) {
    const struct span cells = visible(a, (struct span){0, head_queries(a)}, 0, a->keys.length);
    return (struct span){cells.first / CHUNK, E3_CEIL(cells.end, CHUNK)};
}

static void attend_by_chunks(const struct e3_job *job, e3_counter *claimed, int thread) {
    const struct e3_attention *a = &job->attention;
    const struct workspace w = workspace(a, job->scratch, thread);
    const struct span chunks = visible_chunks(a), queries = {0, head_queries(a)};
    if (length(chunks) <= 0) return;
    // Whole cells stream best, so heads are divided only to fit the workspace or to occupy the threads.
    const int64_t heads = a->keys.heads, fewest = E3_CEIL(heads, BLOCK_QUERIES / queries.end);
    const int64_t parts = E3_MAX(fewest, E3_MIN(heads, E3_CEIL(3 * job->threads, length(chunks))));
    for (int64_t piece = e3_claim(claimed, 1), next; piece < parts * length(chunks); piece = next) {
        next = e3_claim(claimed, 1);  // The next piece is claimed early, to prefetch its keys.
        struct span its_heads[2], cells[2];
        for (int i = 0; i < 2; i++) {
            const int64_t part = (i ? next : piece) % parts,
                          chunk = chunks.first + (i ? next : piece) / parts;
            its_heads[i] = (struct span){heads * part / parts, heads * (part + 1) / parts};
            cells[i] = visible(a, queries, chunk * CHUNK, (chunk + 1) * CHUNK);
        }
        const struct block b = {its_heads[0], queries};
        float *partials = shared_partials(job) + (chunks.first + piece / parts) * chunk_floats(a);
        gather_queries(a, b, w.queries);
        attend_chunk(a, &w, b, cells[0], fetcher(a, &a->keys, its_heads[1], cells[1]),
                     partials + b.heads.first * queries.end * partial_floats(a));
    }
}

static void merge_chunks(const struct e3_job *job, e3_counter *claimed, int thread) {
    const struct e3_attention *a = &job->attention;
    float *merged = workspace(a, job->scratch, thread).merged;
    const float *partials = shared_partials(job);
    const struct span chunks = visible_chunks(a);
    const int64_t count = head_queries(a), total = count * a->keys.heads, stride = partial_floats(a);
    // Queries merge side by side, so that the partial results are read in the order that they lie in.
    const int64_t piece = E3_MIN(BLOCK_QUERIES, E3_CEIL(total, job->threads));
    for (int64_t first; (first = e3_claim(claimed, piece)) < total;) {
        const int64_t some = E3_MIN(piece, total - first);
        for (int64_t i = 0; i < some; i++)
            start_merging(a, (first + i) / count, (first + i) % count, merged + i * stride);
        for (int64_t chunk = chunks.first; chunk < chunks.end; chunk++) {
            const float *partial = partials + chunk * chunk_floats(a) + first * stride;
            for (int64_t i = 0; i < some; i++)
                merge(merged + i * stride, partial + i * stride, a->values.size);
        }
        for (int64_t i = 0; i < some; i++)
            finish(a, (first + i) / count, (first + i) % count, merged + i * stride);
    }
}

struct e3_plan e3_plan_attention(const struct e3_attention *a, int threads) {
    const size_t own = threads * workspace(a, NULL, 0).bytes;
    const size_t shared = 4 * E3_CEIL(a->keys.length, CHUNK) * chunk_floats(a);
    if (head_queries(a) > BLOCK_QUERIES || shared > MAX_SHARED_BYTES)
        return (struct e3_plan){own, {{attend_by_blocks, false}}};
    return (struct e3_plan){own + shared,
                            {{attend_by_chunks, false}, {merge_chunks, shared <= SMALL_MERGE_BYTES}}};
}
