// Holds back llama.cpp's copies of a pass's outputs from a device, so that the caller can take only what it
// needs. llama.cpp asks for the logits first, and for the other outputs after them.
#include "kernels.h"

#define MAX_WATCHED 64
#define MAX_HELD 16

struct e3_holder {
    int64_t columns, rows;  // These give the shape of the logits.
    int32_t capacity, count;
    struct e3_copy {
        struct gg_backend *backend;
        const struct gg_tensor *tensor;
        void *destination;
        size_t bytes;
    } copies[MAX_HELD];
};

static struct watched {
    struct gg_backend_device *device;
    struct gg_backend *(*open)(struct gg_backend_device *, const char *);
    void (*read)(struct gg_backend *, const struct gg_tensor *, void *, size_t, size_t);
} watched[MAX_WATCHED];

static _Thread_local struct e3_holder *holder;

// Returns the device's entry, or else a free one, or else NULL.
static struct watched *entry_of(const struct gg_backend_device *device) {
    for (int i = 0; i < MAX_WATCHED; i++)
        if (watched[i].device == device || !watched[i].device) return &watched[i];
    return NULL;
}

static bool are_the_logits(const struct gg_tensor *tensor, size_t bytes) {
    return tensor->flags & GG_TENSOR_FLAG_OUTPUT && tensor->ne[0] == holder->columns &&
           bytes == 4 * (size_t)(holder->columns * holder->rows);
}

static void read_or_hold(struct gg_backend *backend, const struct gg_tensor *tensor, void *destination,
                         size_t offset, size_t bytes) {
    if (holder && holder->count < holder->capacity && !offset && tensor->type == GG_TYPE_F32 &&
        (holder->count || are_the_logits(tensor, bytes)))
        holder->copies[holder->count++] = (struct e3_copy){backend, tensor, destination, bytes};
    else
        entry_of(backend->device)->read(backend, tensor, destination, offset, bytes);
}

static struct gg_backend *open_backend(struct gg_backend_device *device, const char *settings) {
    struct watched *entry = entry_of(device);
    struct gg_backend *backend = entry->open(device, settings);
    if (backend && backend->device == device && backend->iface.get_tensor_async &&
        backend->iface.get_tensor_async != read_or_hold) {
        entry->read = backend->iface.get_tensor_async;
        backend->iface.get_tensor_async = read_or_hold;
    }
    return backend;
}

// Patches the device's later backends, for good. They behave as before unless e3_hold says otherwise.
E3_EXPORT void e3_watch(struct gg_backend_device *device) {
    struct watched *entry = entry_of(device);
    if (!entry || entry->device) return;
    *entry = (struct watched){device, device->iface.init_backend, NULL};
    device->iface.init_backend = open_backend;
}

// Holds back the calling thread's copies, until it is called again with NULL.
E3_EXPORT void e3_hold(struct e3_holder *chosen) { holder = chosen; }
