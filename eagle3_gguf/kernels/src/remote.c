// An RPC worker drops all its stored graphs when any of its buffers is freed. llama.cpp's client would still
// ask for them by their ids, and the worker would hang up. So the ids change whenever that may have happened.
#include <stdatomic.h>

#include "kernels.h"

#define ERA_SHIFT 40  // ggml counts its ids up from 1, so they stay below these bits.

// These original functions are the same for every worker.
static struct gg_backend *(*open)(struct gg_backend_device *, const char *);
static struct gg_backend_buffer *(*allocate)(struct gg_backend_buffer_type *, size_t);
static int (*compute)(struct gg_backend *, struct gg_cgraph *);

static _Atomic uint64_t era;

E3_EXPORT void e3_forget_graphs(void) { era++; }

// The function that frees a buffer can't be replaced, because llama.cpp recognises RPC buffers by its
// address. But a buffer that grows is allocated again here, and Python calls e3_forget_graphs when it closes
// a model or a context.
static struct gg_backend_buffer *allocate_and_forget(struct gg_backend_buffer_type *type, size_t bytes) {
    e3_forget_graphs();
    return allocate(type, bytes);
}

static int compute_in_era(struct gg_backend *backend, struct gg_cgraph *graph) {
    struct gg_cgraph renamed = *graph;
    if (renamed.uid) renamed.uid += era << ERA_SHIFT;
    return compute(backend, &renamed);
}

static struct gg_backend *open_backend(struct gg_backend_device *device, const char *settings) {
    struct gg_backend *backend = open(device, settings);
    if (backend) {
        compute = backend->iface.graph_compute;
        backend->iface.graph_compute = compute_in_era;
    }
    return backend;
}

// Patches a worker's device for good. It must be called before any other use of the device.
E3_EXPORT void e3_watch_worker(struct gg_backend_device *device) {
    struct gg_backend_buffer_type *type = device->iface.get_buffer_type(device);
    if (!type || type->iface.alloc_buffer == allocate_and_forget) return;
    allocate = type->iface.alloc_buffer;
    type->iface.alloc_buffer = allocate_and_forget;
    open = device->iface.init_backend;
    device->iface.init_backend = open_backend;
}
