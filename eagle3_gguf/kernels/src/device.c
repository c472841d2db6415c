// Defines the accelerator device that llama.cpp sees, and the calls that the loader makes.
#include <string.h>

#include "backend.h"

#define MIN_PACKED_ROWS 16

struct gg_functions ggml;
struct gg_backend_device *e3_cpu_device;
const int8_t *e3_codebooks[GG_TYPE_COUNT];
int e3_packing_threads = 1;
_Thread_local struct e3_selection e3_selected;

// llama.cpp asks this once to place a model's weights, and again for each context's working memory.
// Given the CPU's own type it keeps weights elsewhere, and shares working memory with no copies.
static struct gg_backend_buffer_type *get_buffer_type(struct gg_backend_device *device) {
    (void)device;
    return e3_selected.loading_types ? &e3_weights_type : e3_cpu_device->iface.get_buffer_type(e3_cpu_device);
}

static bool takes_weights(const struct gg_tensor *node) {
    const struct gg_tensor *weights = node->src[0];
    const bool is_head = e3_selected.takes_embedding && !strcmp(weights->name, "token_embd.weight");
    // A matrix with few rows would be mostly padding, and some graphs use such weights in other operations.
    return e3_holds(weights) && e3_computes(node) && (e3_selected.loading_types >> weights->type & 1) &&
           weights->ne[1] >= MIN_PACKED_ROWS && (node->op != GG_OP_GET_ROWS || is_head);
}

static bool supports_op(struct gg_backend_device *device, const struct gg_tensor *node) {
    (void)device;
    if (node->op == GG_OP_NONE || (node->op >= GG_OP_RESHAPE && node->op <= GG_OP_TRANSPOSE))
        return e3_selected.kernels || e3_holds(node);
    for (int i = 0; i < GG_MAX_SRC; i++)
        if (node->src[i] && e3_holds(node->src[i]))
            return e3_selected.loading_types ? takes_weights(node) : e3_computes(node);
    // The common operations are claimed only to pass them on, which keeps the graph in one piece. llama.cpp
    // would turn its fused recurrent ones off if they were not on the CPU's own device.
    const bool common = node->op <= GG_OP_FLASH_ATTN_EXT || node->op == GG_OP_UNARY || node->op == GG_OP_GLU;
    return e3_selected.kernels && !e3_selected.loading_types && common &&
           e3_cpu_device->iface.supports_op(e3_cpu_device, node);
}

static bool supports_buft(struct gg_backend_device *device, struct gg_backend_buffer_type *type) {
    (void)device;
    return type == &e3_weights_type || e3_cpu_device->iface.supports_buft(e3_cpu_device, type);
}

static const char *get_name(struct gg_backend_device *device) { return (void)device, E3_NAME; }
static int get_type(struct gg_backend_device *device) { return (void)device, GG_BACKEND_DEVICE_TYPE_ACCEL; }
static void get_memory(struct gg_backend_device *device, size_t *free, size_t *total) {
    (void)device, *free = *total = 0;
}

static void get_props(struct gg_backend_device *device, struct gg_backend_dev_props *props) {
    *props = (struct gg_backend_dev_props){.name = E3_NAME, .description = E3_NAME, .type = get_type(device)};
}

static const char *get_registry_name(struct gg_backend_reg *registry) { return (void)registry, E3_NAME; }
static size_t get_device_count(struct gg_backend_reg *registry) { return (void)registry, 1; }
static struct gg_backend_device *get_device(struct gg_backend_reg *registry, size_t index) {
    return (void)registry, (void)index, &e3_device;
}

static void *get_proc_address(struct gg_backend_reg *registry, const char *name) {
    (void)registry;
    return strcmp(name, "ggml_backend_set_n_threads") ? NULL : (void *)e3_set_threads;
}

static struct gg_backend_reg registry = {
    GG_BACKEND_API_VERSION, {get_registry_name, get_device_count, get_device, get_proc_address}, NULL};

struct gg_backend_device e3_device = {
    .iface = {.get_name = get_name,
              .get_description = get_name,
              .get_memory = get_memory,
              .get_type = get_type,
              .get_props = get_props,
              .init_backend = e3_open_backend,
              .get_buffer_type = get_buffer_type,
              .supports_op = supports_op,
              .supports_buft = supports_buft},
    .reg = &registry,
};

const uint32_t e3_stamp = E3_STAMP;

E3_EXPORT int e3_api_version(void) { return GG_BACKEND_API_VERSION; }

// Returns what to register with ggml.
E3_EXPORT struct gg_backend_reg *e3_connect(const struct gg_functions *functions,
                                            struct gg_backend_device *cpu, int packing_threads) {
    ggml = *functions;
    e3_cpu_device = cpu;
    e3_packing_threads = packing_threads;
    return &registry;
}

static bool (*blas_supports_op)(struct gg_backend_device *, const struct gg_tensor *);

static bool supports_op_unless_ours(struct gg_backend_device *device, const struct gg_tensor *node) {
    return !e3_selected.kernels && blas_supports_op(device, node);
}

// llama.cpp asks its BLAS device before ours, and it would take the large batches of weights that are not
// packed. Their logits would then depend on the batch, so it is made to decline all work while our
// kernels are selected, which also keeps the graph in one piece.
E3_EXPORT void e3_precede(struct gg_backend_device *blas) {
    if (blas_supports_op) return;
    blas_supports_op = blas->iface.supports_op;
    blas->iface.supports_op = supports_op_unless_ours;
}

// Gives the codebook of a type that expand.c knows. Its memory must last as long as the process.
E3_EXPORT void e3_set_codebook(int type, const int8_t *codebook) { e3_codebooks[type] = codebook; }

E3_EXPORT void e3_select(const struct e3_kernels *kernels, uint64_t loading_types, bool takes_embedding,
                         bool releases_source) {
    e3_selected = (struct e3_selection){.kernels = kernels,
                                        .loading_types = loading_types,
                                        .takes_embedding = takes_embedding,
                                        .releases_source = releases_source};
}

// This is a llama_batch, which llama_decode and llama_encode take by value.
struct batch {
    int32_t count;
    const void *tokens, *embeddings;
    const int32_t *positions;
    const void *unused[3];
};

enum { ONLY_CACHES = 1, SHARES_THREADS = 2 };

// Calls llama_decode or llama_encode with the kernels selected.
E3_EXPORT int e3_run(const struct e3_kernels *kernels, int flags, const struct e3_spans *spans,
                     int (*pass)(void *, struct batch), void *context, const struct batch *batch) {
    e3_selected = (struct e3_selection){.kernels = kernels,
                                        .only_caches = flags & ONLY_CACHES,
                                        .shares_threads = flags & SHARES_THREADS,
                                        .spans = spans,
                                        .positions = batch->positions};
    const int status = pass(context, *batch);
    e3_selected = (struct e3_selection){0};
    return status;
}

// Computes a graph of our own on one of our backends, with the kernels selected.
E3_EXPORT int e3_compute(const struct e3_kernels *kernels, int flags, struct gg_backend *backend,
                         struct gg_cgraph *graph) {
    e3_selected = (struct e3_selection){.kernels = kernels, .shares_threads = flags & SHARES_THREADS};
    const int status = backend->iface.graph_compute(backend, graph);
    e3_selected = (struct e3_selection){0};
    return status;
}
