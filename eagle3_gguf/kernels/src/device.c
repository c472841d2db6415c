// The accelerator device that llama.cpp sees, and the calls that the loader makes.
#include <string.h>

#include "backend.h"

struct gg_functions ggml;
struct gg_backend_device *e3_cpu_device;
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
    return e3_computes(node) && (e3_selected.loading_types >> weights->type & 1) &&
           (node->op == GG_OP_MUL_MAT || is_head);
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
                                            struct gg_backend_device *cpu) {
    ggml = *functions;
    e3_cpu_device = cpu;
    return &registry;
}

E3_EXPORT void e3_select(const struct e3_kernels *kernels, uint32_t loading_types, bool takes_embedding,
                         bool releases_source) {
    e3_selected =
        (struct e3_selection){kernels, loading_types, takes_embedding, releases_source, false, NULL};
}

// Calls llama_decode or llama_encode with the kernels selected. They take a llama_batch by value.
struct batch {
    int32_t tokens;
    void *arrays[6];
};

E3_EXPORT int e3_run(const struct e3_kernels *kernels, bool only_caches, const struct e3_ledger *ledger,
                     int (*pass)(void *, struct batch), void *context, const struct batch *batch) {
    e3_selected = (struct e3_selection){.kernels = kernels, .only_caches = only_caches, .ledger = ledger};
    const int status = pass(context, *batch);
    e3_selected = (struct e3_selection){0};
    return status;
}
