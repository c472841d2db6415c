// Runs a graph: our kernels for the nodes that they cover, and llama.cpp's for the rest.
//
// Our nodes are swapped for custom operations, and the whole graph goes to llama.cpp's CPU executor. So there
// is one team of threads, with OpenMP or without, and a pass never changes backend.
#include <stdlib.h>
#include <string.h>

#include "backend.h"

static bool is_matrix(const struct gg_tensor *t) { return t->ne[2] == 1 && t->ne[3] == 1; }

static bool is_packed(const struct gg_tensor *t) {
    return e3_holds(t) && !t->view_src && e3_format(t->type).weights && is_matrix(t);
}

static bool has_even_rows(const struct gg_tensor *t) {
    return t->nb[0] == 4 && (t->ne[2] == 1 || t->nb[2] == t->ne[1] * t->nb[1]) &&
           (t->ne[3] == 1 || t->nb[3] == t->ne[2] * t->ne[1] * t->nb[1]);
}

static float parameter(const struct gg_tensor *node, int index) {
    float value;
    memcpy(&value, node->op_params + index, sizeof value);
    return value;
}

static bool is_cache(const struct gg_tensor *t) {
    return t->type == GG_TYPE_F16 && t->nb[0] == 2 && t->ne[0] % E3_HEAD_MULTIPLE == 0 &&
           t->ne[1] % E3_CELL_MULTIPLE == 0 && t->ne[3] == 1;
}

static bool is_plain_attention(const struct gg_tensor *node) {
    const struct gg_tensor *q = node->src[0], *k = node->src[1], *v = node->src[2], *mask = node->src[3];
    const bool alibi = parameter(node, 1) != 0, soft_cap = parameter(node, 2) != 0, cell_list = node->src[5];
    const bool sparse = node->op_params[4];  // llama.cpp skips single cells, and we only runs of them
    if (alibi || soft_cap || cell_list || sparse) return false;
    return q->type == GG_TYPE_F32 && q->nb[0] == 4 && q->ne[3] == 1 && is_cache(k) && is_cache(v) &&
           k->ne[2] == v->ne[2] && mask && mask->type == GG_TYPE_F16 && is_matrix(mask);
}

bool e3_computes(const struct gg_tensor *node) {
    const struct gg_tensor *second = node->src[1];
    switch (node->op) {
    case GG_OP_MUL_MAT:
        return is_packed(node->src[0]) && second->type == GG_TYPE_F32 && has_even_rows(second) &&
               !node->src[2];
    case GG_OP_GET_ROWS:
        return is_packed(node->src[0]) && second->type == GG_TYPE_I32 && second->ne[1] == 1 &&
               is_matrix(second);
    case GG_OP_FLASH_ATTN_EXT: return e3_selected.kernels && is_plain_attention(node);
    case GG_OP_FILL:
    case GG_OP_SET_ROWS: return e3_selected.kernels && e3_scatters(node);
    default: return false;
    }
}

bool e3_reserve(struct e3_growable *block, size_t bytes) {
    if (bytes > block->bytes) {
        free(block->data);
        block->data = aligned_alloc(64, E3_ALIGN(bytes));
        block->bytes = block->data ? bytes : 0;
    }
    return bytes <= block->bytes;
}

struct takeover {
    _Alignas(64) struct e3_job job;
    struct e3_plan plan;
    struct gg_tensor stand_ins[2];
};

#define MAX_MASKS 2  // a model may have layers with a sliding window and layers without

struct state {
    struct gg_backend backend;
    int threads;
    struct e3_growable nodes, takeovers, scratch, work;
    struct e3_views views[MAX_MASKS];
};

static struct e3_heads heads_of(const struct gg_tensor *t) {
    return (struct e3_heads){t->data, t->ne[1], t->ne[2], t->ne[0], t->nb[1], t->nb[2]};
}

// Each sequence's own view of the cache. NULL where one product or attention serves the whole pass.
static const struct e3_views *views_for(struct state *state, const struct gg_tensor *node) {
    if (!e3_selected.ledger || node->op != GG_OP_FLASH_ATTN_EXT) return NULL;
    for (struct e3_views *views = state->views; views < state->views + MAX_MASKS; views++) {
        if (!views->mask) e3_cut_views(e3_selected.ledger, node->src[3], views);
        if (views->mask == node->src[3]) return views->usable ? views : NULL;
    }
    return NULL;
}

static int jobs_for(const struct e3_views *views) { return views ? e3_selected.ledger->count : 1; }

static struct e3_plan plan(const struct gg_tensor *node, const struct e3_views *views, int share,
                           struct e3_job *job, int threads) {
    struct gg_tensor *const *src = node->src;
    atomic_init(&job->claimed, 0);
    if (node->op == GG_OP_MUL_MAT) {
        const int64_t tokens = src[1]->ne[1] * src[1]->ne[2] * src[1]->ne[3];
        job->product =
            (struct e3_product){e3_matrix_of(src[0]), tokens, src[1]->data, src[1]->nb[1], node->data};
        return e3_kernels_of(src[0])->plan_product(&job->product, threads);
    }
    job->attention = (struct e3_attention){heads_of(src[0]),   heads_of(src[1]), heads_of(src[2]),
                                           src[3]->data,       src[3]->nb[1],    src[4] ? src[4]->data : NULL,
                                           parameter(node, 0), node->data,       NULL};
    if (views) e3_narrow(views, share, &job->attention);
    return e3_selected.kernels->plan_attention(&job->attention, threads);
}

static void run_step(struct gg_tensor *stand_in, int thread, int threads, void *userdata) {
    struct takeover *takeover = userdata;
    takeover->plan.steps[stand_in - takeover->stand_ins](&takeover->job, thread, threads);
}

static struct gg_tensor *stand_in(struct gg_tensor *tensor, struct gg_custom_op_params params) {
    *tensor = (struct gg_tensor){.ne = {1, 1, 1, 1}, .op = GG_OP_CUSTOM, .flags = GG_TENSOR_FLAG_COMPUTE};
    memcpy(tensor->op_params, &params, sizeof params);
    return tensor;
}

static struct gg_custom_op_params copying(struct gg_tensor *node) {
    struct gg_custom_op_params params = {e3_look_up_rows, GG_N_TASKS_MAX, node};
    if (node->op == GG_OP_FILL) params.fun = e3_fill;
    if (node->op == GG_OP_SET_ROWS) params.fun = e3_scatter;
    return params;
}

static bool is_ours(const struct gg_tensor *node) {
    const bool empty = !(node->ne[0] && node->ne[1] && node->ne[2] && node->ne[3]);
    return (node->flags & GG_TENSOR_FLAG_COMPUTE) && !empty && e3_computes(node);
}

// Fills `swapped` with the graph's nodes, ours replaced.
static bool swap_nodes(struct state *state, const struct gg_cgraph *graph, struct gg_cgraph *swapped) {
    size_t count = 0, scratch_bytes = 0;
    if (e3_selected.ledger) e3_record_places(e3_selected.ledger, graph);
    for (int i = 0; i < MAX_MASKS; i++) state->views[i].mask = NULL;
    for (int i = 0; i < graph->n_nodes; i++)
        if (is_ours(graph->nodes[i])) count += jobs_for(views_for(state, graph->nodes[i]));
    if (!e3_reserve(&state->nodes, (graph->n_nodes + 2 * count) * sizeof(void *))) return false;
    if (!e3_reserve(&state->takeovers, count * sizeof(struct takeover))) return false;

    struct gg_tensor **nodes = state->nodes.data;
    struct takeover *takeovers = state->takeovers.data, *next = takeovers;
    int size = 0;
    for (int i = 0; i < graph->n_nodes; i++) {
        struct gg_tensor *node = graph->nodes[i];
        if (e3_selected.only_caches && node->op == GG_OP_FLASH_ATTN_EXT) break;
        if (!is_ours(node)) {
            nodes[size++] = node;
        } else if (node->op != GG_OP_MUL_MAT && node->op != GG_OP_FLASH_ATTN_EXT) {
            nodes[size++] = stand_in(next++->stand_ins, copying(node));
        } else {
            const struct e3_views *views = views_for(state, node);
            for (int share = 0; share < jobs_for(views); share++, next++) {
                next->plan = plan(node, views, share, &next->job, state->threads);
                scratch_bytes = E3_MAX(scratch_bytes, next->plan.scratch_bytes);
                for (int step = 0; step < 2 && next->plan.steps[step]; step++)
                    nodes[size++] = stand_in(next->stand_ins + step,
                                             (struct gg_custom_op_params){run_step, GG_N_TASKS_MAX, next});
            }
        }
    }
    if (!e3_reserve(&state->scratch, scratch_bytes)) return false;
    for (size_t i = 0; i < count; i++) takeovers[i].job.scratch = state->scratch.data;
    *swapped = *graph;
    swapped->nodes = nodes;
    swapped->size = swapped->n_nodes = size;
    return true;
}

// Without OpenMP, llama.cpp would start threads for every graph. One pool serves all contexts, so that a
// drafter's idle threads never compete with its target's. With OpenMP the pool is only bookkeeping.
static atomic_flag pool_taken = ATOMIC_FLAG_INIT;

static struct gg_threadpool *take_pool(int threads) {
    static struct gg_threadpool *pool;
    static int size;
    if (atomic_flag_test_and_set(&pool_taken)) return NULL;  // another engine has it; llama.cpp makes do
    if (threads > size) {
        if (pool) ggml.threadpool_free(pool);
        // The least polling: it bridges the gap between passes, and then the threads sleep.
        pool = ggml.threadpool_new(&(struct gg_threadpool_params){.n_threads = threads, .poll = 1});
        size = threads;
    }
    return pool;
}

static int graph_compute(struct gg_backend *backend, struct gg_cgraph *graph) {
    struct state *state = backend->context;
    struct gg_cgraph swapped;
    if (!swap_nodes(state, graph, &swapped)) return GG_STATUS_ALLOC_FAILED;
    struct gg_threadpool *pool = take_pool(state->threads);
    struct gg_cplan plan = ggml.graph_plan(&swapped, state->threads, pool);
    int status = GG_STATUS_ALLOC_FAILED;
    if (e3_reserve(&state->work, plan.work_size)) {
        plan.work_data = state->work.data;
        status = ggml.graph_compute(&swapped, &plan);
    }
    if (pool) atomic_flag_clear(&pool_taken);
    return status;
}

static const char *get_name(struct gg_backend *backend) { return (void)backend, E3_NAME; }

static void free_backend(struct gg_backend *backend) {
    struct state *state = backend->context;
    free(state->nodes.data);
    free(state->takeovers.data);
    free(state->scratch.data);
    free(state->work.data);
    for (int i = 0; i < MAX_MASKS; i++) free(state->views[i].memory.data);
    free(state);
}

struct gg_backend *e3_open_backend(struct gg_backend_device *device, const char *parameters) {
    (void)parameters;
    static uint8_t guid[16] = "eagle3-kernels";
    struct state *state = calloc(1, sizeof *state);
    if (!state) return NULL;
    state->threads = 1;
    state->backend = (struct gg_backend){
        &guid, {.get_name = get_name, .free = free_backend, .graph_compute = graph_compute}, device, state};
    return &state->backend;
}

void e3_set_threads(struct gg_backend *backend, int threads) {
    ((struct state *)backend->context)->threads = threads;
}
