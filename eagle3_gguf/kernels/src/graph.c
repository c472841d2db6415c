// Runs a graph: our kernels for the nodes that they cover, and llama.cpp's for the rest.
//
// Our nodes are first swapped for stand-ins, which are custom operations. Usually our own team then runs the
// graph: llama.cpp's small nodes on the calling thread, and its large ones in slices. If llama.cpp has heavy
// work that cannot be sliced, the whole graph goes to its threads instead, so that two teams never compete.
#include <stdlib.h>
#include <string.h>

#include "backend.h"

#define PARTS_PER_THREAD 2

bool e3_reserve(struct e3_growable *block, size_t bytes) {
    if (bytes > block->bytes) {
        e3_free(block->data);
        block->data = e3_allocate(bytes);
        block->bytes = block->data ? bytes : 0;
    }
    return bytes <= block->bytes;
}

// A stand-in runs one step of one of our nodes.
struct stand_in {
    struct gg_tensor tensor;
    struct e3_step step;
    const struct e3_job *job;
    e3_counter claimed;  // This serves llama.cpp's threads. A team has a counter of its own.
};

struct takeover {
    struct e3_job job;  // It comes first, so that `run_parts` can find the node from it.
    const struct gg_tensor *node;
    struct stand_in stand_ins[E3_MAX_STEPS];
};

struct state {
    struct gg_backend backend;
    int threads;
    struct e3_growable nodes, takeovers, scratch, work;
    struct e3_cell_maps cell_maps;
};

// Runs one of the simple operations, which need no plan of their own.
static void run_parts(const struct e3_job *job, e3_counter *claimed, int thread) {
    (void)thread;
    const struct gg_tensor *node = ((const struct takeover *)job)->node;
    const int parts = PARTS_PER_THREAD * job->threads;
    for (int part; (part = e3_claim(claimed, 1)) < parts;)
        (node->op == GG_OP_FILL       ? e3_fill
         : node->op == GG_OP_MUL      ? e3_scale_rows
         : node->op == GG_OP_SET_ROWS ? e3_scatter
                                      : e3_look_up_rows)(node, part, parts);
}

static struct e3_plan plan_job(const struct gg_tensor *node, const struct e3_view *views, int span,
                               struct e3_job *job) {
    switch (node->op) {
    case GG_OP_MUL_MAT:
    case GG_OP_MUL_MAT_ID:
        job->product = e3_product_of(node);
        return e3_kernels_of(node->src[0])->plan_product(&job->product, job->threads);
    case GG_OP_FLASH_ATTN_EXT:
        job->attention = e3_attention_of(node);
        if (views) e3_narrow(views, span, &job->attention);
        return e3_selected.kernels->plan_attention(&job->attention, job->threads);
    default: return (struct e3_plan){0, {{run_parts, node->ne[0] * node->ne[1] * node->ne[2] < 16384}}};
    }
}

static void run_as_custom_operation(struct gg_tensor *tensor, int thread, int threads, void *unused) {
    (void)threads, (void)unused;
    struct stand_in *stand_in = (struct stand_in *)tensor;
    if (thread == 0 || !stand_in->step.is_small)
        stand_in->step.run(stand_in->job, &stand_in->claimed, thread);
}

static struct gg_tensor *set_up(struct stand_in *stand_in, struct e3_step step, const struct e3_job *job) {
    const struct gg_custom_op_params params = {run_as_custom_operation, GG_N_TASKS_MAX, NULL};
    *stand_in = (struct stand_in){
        {.ne = {1, 1, 1, 1}, .op = GG_OP_CUSTOM, .flags = GG_TENSOR_FLAG_COMPUTE}, step, job, 0};
    memcpy(stand_in->tensor.op_params, &params, sizeof params);
    return &stand_in->tensor;
}

static bool is_computed(const struct gg_tensor *node) {
    const bool is_view = node->op == GG_OP_NONE || (node->op >= GG_OP_RESHAPE && node->op <= GG_OP_TRANSPOSE);
    return !is_view && (node->flags & GG_TENSOR_FLAG_COMPUTE) && node->ne[0] && node->ne[1] && node->ne[2] &&
           node->ne[3];
}

// Fills `swapped` with the nodes that compute something, ours replaced by their stand-ins.
static bool swap_nodes(struct state *state, const struct gg_cgraph *graph, struct gg_cgraph *swapped) {
    const int spans = e3_selected.spans ? e3_selected.spans->count : 1;
    size_t most = 0, scratch_bytes = 0;
    for (int i = 0; i < graph->n_nodes; i++)
        if (e3_computes(graph->nodes[i])) most += graph->nodes[i]->op == GG_OP_FLASH_ATTN_EXT ? spans : 1;
    if (!e3_reserve(&state->nodes, (graph->n_nodes + E3_MAX_STEPS * most) * sizeof(void *))) return false;
    if (!e3_reserve(&state->takeovers, most * sizeof(struct takeover))) return false;

    e3_start_graph(&state->cell_maps);
    struct gg_tensor **nodes = state->nodes.data;
    struct takeover *takeovers = state->takeovers.data, *next = takeovers;
    int size = 0;
    for (int i = 0; i < graph->n_nodes; i++) {
        struct gg_tensor *node = graph->nodes[i];
        if (e3_selected.only_caches && node->op == GG_OP_FLASH_ATTN_EXT) break;
        if (!is_computed(node)) continue;
        if (!e3_computes(node)) {
            nodes[size++] = node;
            continue;
        }
        const struct e3_view *views = e3_views_for(&state->cell_maps, graph, i);
        for (int span = 0; span < (views ? spans : 1); span++, next++) {
            next->node = node, next->job.threads = state->threads;
            const struct e3_plan plan = plan_job(node, views, span, &next->job);
            scratch_bytes = E3_MAX(scratch_bytes, plan.scratch_bytes);
            for (int step = 0; step < E3_MAX_STEPS && plan.steps[step].run; step++)
                nodes[size++] = set_up(next->stand_ins + step, plan.steps[step], &next->job);
        }
    }
    if (!e3_reserve(&state->scratch, scratch_bytes)) return false;
    while (next > takeovers) (--next)->job.scratch = state->scratch.data;
    *swapped = *graph;
    swapped->nodes = nodes;
    swapped->size = swapped->n_nodes = size;
    return true;
}

static void run_stand_in(void *argument, e3_counter *claimed, int thread) {
    const struct stand_in *stand_in = argument;
    stand_in->step.run(stand_in->job, claimed, thread);
}

struct sliced_node {
    const struct gg_tensor *node;
    int slices;
    struct gg_cplan plan;  // Its work memory has a part of this size for each thread.
};

static void run_slices(void *argument, e3_counter *claimed, int thread) {
    const struct sliced_node *sliced = argument;
    struct gg_cplan plan = sliced->plan;
    plan.work_data += thread * plan.work_size;
    for (int slice; (slice = e3_claim(claimed, 1)) < sliced->slices;)
        e3_compute_slice(sliced->node, slice, sliced->slices, plan);
}

static int run_on_our_team(struct state *state, const struct gg_cgraph *graph) {
    struct gg_cplan plan = ggml.graph_plan(graph, 1, NULL);
    plan.work_size = E3_ALIGN(plan.work_size + 1);
    if (!e3_reserve(&state->work, state->threads * plan.work_size)) return GG_STATUS_ALLOC_FAILED;
    plan.work_data = state->work.data;
    struct e3_team *team = e3_take_team();
    struct gg_cgraph small = *graph;  // These are llama.cpp's small nodes since the last task.
    small.n_nodes = 0;
    int status = 0;
    for (int i = 0; i <= graph->n_nodes && !status; i++) {
        struct gg_tensor *node = i < graph->n_nodes ? graph->nodes[i] : NULL;
        struct sliced_node sliced = {node, node ? e3_count_slices(node, state->threads) : 0, plan};
        if (sliced.slices == 1 && node->op != GG_OP_CUSTOM) {
            small.n_nodes++;
            continue;
        }
        if (small.n_nodes) status = ggml.graph_compute(&small, &plan);
        small.nodes = graph->nodes + i + 1, small.n_nodes = 0;
        if (sliced.slices > 1)
            e3_run_task(team, state->threads, run_slices, &sliced);
        else if (node)
            e3_run_task(team, ((struct stand_in *)node)->step.is_small ? 1 : state->threads, run_stand_in,
                        node);
    }
    e3_return_team(team);
    return status;
}

// Without OpenMP, llama.cpp would start threads for every graph. One pool serves all contexts, so that a
// drafter's idle threads never compete with its target's. With OpenMP the pool is only bookkeeping.
static atomic_flag pool_taken = ATOMIC_FLAG_INIT;

static struct gg_threadpool *take_pool(int threads) {
    static struct gg_threadpool *pool;
    static int size;
    if (atomic_flag_test_and_set(&pool_taken)) return NULL;  // Another engine has it, and llama.cpp makes do.
    if (threads > size) {
        if (pool) ggml.threadpool_free(pool);
        // The least polling bridges the gap between passes, and then the threads sleep.
        pool = ggml.threadpool_new(&(struct gg_threadpool_params){.n_threads = threads, .poll = 1});
        size = threads;
    }
    return pool;
}

static int run_on_llama_cpp_threads(struct state *state, struct gg_cgraph *graph) {
    struct gg_threadpool *pool = take_pool(state->threads);
    struct gg_cplan plan = ggml.graph_plan(graph, state->threads, pool);
    int status = GG_STATUS_ALLOC_FAILED;
    if (e3_reserve(&state->work, plan.work_size)) {
        plan.work_data = state->work.data;
        status = ggml.graph_compute(graph, &plan);
    }
    if (pool) atomic_flag_clear(&pool_taken);
    return status;
}

static bool leaves_heavy_work(const struct gg_cgraph *graph) {
    for (int i = 0; i < graph->n_nodes; i++) {
        const struct gg_tensor *node = graph->nodes[i];
        const bool is_product = node->op == GG_OP_MUL_MAT && node->op_params[1] != GG_HINT_SRC0_IS_HADAMARD;
        if (is_product || node->op == GG_OP_MUL_MAT_ID || node->op == GG_OP_FLASH_ATTN_EXT) return true;
    }
    return false;
}

static int graph_compute(struct gg_backend *backend, struct gg_cgraph *graph) {
    struct state *state = backend->context;
    struct gg_cgraph swapped;
    if (!swap_nodes(state, graph, &swapped)) return GG_STATUS_ALLOC_FAILED;
    if (e3_selected.shares_threads || leaves_heavy_work(&swapped))
        return run_on_llama_cpp_threads(state, &swapped);
    return run_on_our_team(state, &swapped);
}

static const char *get_name(struct gg_backend *backend) { return (void)backend, E3_NAME; }

static void free_backend(struct gg_backend *backend) {
    struct state *state = backend->context;
    e3_free(state->nodes.data);
    e3_free(state->takeovers.data);
    e3_free(state->scratch.data);
    e3_free(state->work.data);
    e3_free_cell_maps(&state->cell_maps);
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
