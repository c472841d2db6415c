// The buffer type that holds packed weights. It does not claim to be host memory: llama.cpp would read files
// straight into it, and they would never be packed.
#define _DEFAULT_SOURCE
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "backend.h"

#define HUGE_PAGE ((size_t)2 << 20)
#define MAX_BLOCK_BYTES 256

struct memory {
    const struct e3_kernels *kernels;  // whose panels these are
    void *mapping;
    size_t mapped_bytes;
};

bool e3_holds(const struct gg_tensor *tensor) {
    const struct gg_backend_buffer *buffer = tensor->view_src ? tensor->view_src->buffer : tensor->buffer;
    return buffer && buffer->buft == &e3_weights_type;
}

const struct e3_kernels *e3_kernels_of(const struct gg_tensor *weights) {
    return ((const struct memory *)weights->buffer->context)->kernels;
}

static struct e3_matrix describe(const struct gg_tensor *weights, const struct e3_kernels *kernels) {
    return (struct e3_matrix){weights->type, kernels->panel_rows, weights->ne[1], weights->ne[0],
                              weights->data};
}

struct e3_matrix e3_matrix_of(const struct gg_tensor *weights) {
    return describe(weights, e3_kernels_of(weights));
}

void e3_look_up_rows(struct gg_tensor *node, int thread, int threads, void *original) {
    (void)node;
    const struct gg_tensor *out = original, *ids = out->src[1];
    const struct e3_matrix table = e3_matrix_of(out->src[0]);
    const int size = e3_format(table.type).weights;
    for (int64_t i = ids->ne[0] * thread / threads; i < ids->ne[0] * (thread + 1) / threads; i++) {
        const int32_t row = *(const int32_t *)((const char *)ids->data + i * ids->nb[0]);
        float *values = (float *)((char *)out->data + i * out->nb[1]);
        for (int64_t index = 0; index < table.columns / size; index++) {
            _Alignas(8) uint8_t block[MAX_BLOCK_BYTES] = {0};
            if (row >= 0 && row < table.rows) e3_unpack_block(&table, row, index, block);
            ggml.get_type_traits(table.type)->to_float(block, values + index * size, size);
        }
    }
}

static void release_pages(const void *start, size_t size) {
    const uintptr_t page = sysconf(_SC_PAGESIZE), first = E3_CEIL((uintptr_t)start, page) * page;
    const uintptr_t end = ((uintptr_t)start + size) / page * page;
    if (first < end) madvise((void *)first, end - first, MADV_DONTNEED);
}

static void set_tensor(struct gg_backend_buffer *buffer, struct gg_tensor *tensor, const void *data,
                       size_t offset, size_t size) {
    (void)buffer;
    const struct e3_matrix matrix = e3_matrix_of(tensor);
    const size_t row_bytes = e3_row_bytes(&matrix);
    if (offset % row_bytes || size % row_bytes) abort();  // llama.cpp only ever sets whole tensors
    for (size_t at = 0; at < size; at += row_bytes)
        e3_pack_row(&matrix, (offset + at) / row_bytes, (const uint8_t *)data + at);
    if (e3_selected.releases_source) release_pages(data, size);
}

// The scheduler calls this for an operation that wants the weights as they were, even through a view.
static void get_tensor(struct gg_backend_buffer *buffer, const struct gg_tensor *tensor, void *data,
                       size_t offset, size_t size) {
    (void)buffer;
    const struct e3_matrix matrix = e3_matrix_of(tensor->view_src ? tensor->view_src : tensor);
    const size_t row_bytes = e3_row_bytes(&matrix), block_bytes = e3_block_bytes(matrix.type);
    offset += (const uint8_t *)tensor->data - matrix.data;
    for (size_t done = 0; done < size;) {
        uint8_t block[MAX_BLOCK_BYTES];
        const size_t at = offset + done, skip = at % block_bytes,
                     count = E3_MIN(block_bytes - skip, size - done);
        e3_unpack_block(&matrix, at / row_bytes, at % row_bytes / block_bytes, block);
        memcpy((uint8_t *)data + done, block + skip, count);
        done += count;
    }
}

static void *get_base(struct gg_backend_buffer *buffer) {
    const struct memory *memory = buffer->context;
    return (void *)(E3_CEIL((uintptr_t)memory->mapping, HUGE_PAGE) * HUGE_PAGE);
}

static void clear(struct gg_backend_buffer *buffer, uint8_t value) {
    memset(get_base(buffer), value, buffer->size);
}

static void free_buffer(struct gg_backend_buffer *buffer) {
    struct memory *memory = buffer->context;
    munmap(memory->mapping, memory->mapped_bytes);
    free(memory);
}

static struct gg_backend_buffer *alloc_buffer(struct gg_backend_buffer_type *type, size_t size) {
    static const struct gg_backend_buffer_i interface = {.free_buffer = free_buffer,
                                                         .get_base = get_base,
                                                         .set_tensor = set_tensor,
                                                         .get_tensor = get_tensor,
                                                         .clear = clear};
    struct memory *memory = malloc(sizeof *memory);
    if (!memory) return NULL;
    // Fresh pages are zero, which is what the rows that pad a panel must be.
    *memory = (struct memory){e3_selected.kernels, NULL, size + HUGE_PAGE};
    memory->mapping = mmap(NULL, memory->mapped_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
    if (memory->mapping == MAP_FAILED) {
        free(memory);
        return NULL;
    }
#ifdef MADV_HUGEPAGE
    madvise(memory->mapping, memory->mapped_bytes, MADV_HUGEPAGE);
#endif
    return ggml.backend_buffer_init(type, interface, memory, size);
}

static size_t get_alloc_size(struct gg_backend_buffer_type *type, const struct gg_tensor *tensor) {
    (void)type;
    const struct e3_matrix matrix = describe(tensor, e3_selected.kernels);
    return e3_packed_bytes(&matrix);
}

static const char *get_name(struct gg_backend_buffer_type *type) { return (void)type, E3_NAME; }
static size_t get_alignment(struct gg_backend_buffer_type *type) { return (void)type, 64; }

struct gg_backend_buffer_type e3_weights_type = {
    .iface = {.get_name = get_name,
              .alloc_buffer = alloc_buffer,
              .get_alignment = get_alignment,
              .get_alloc_size = get_alloc_size},
    .device = &e3_device,
};
