// The buffer type that holds packed weights. It does not claim to be host memory: llama.cpp would read files
// straight into it, and they would never be packed.
#include <stdlib.h>
#include <string.h>

#include "backend.h"

#define HUGE_PAGE ((size_t)2 << 20)
#define MAX_BLOCK_BYTES 256

struct memory {
    const struct e3_kernels *kernels;  // The panels have these kernels' number of rows.
    void *mapping;
    size_t mapped_bytes;
};

bool e3_holds(const struct gg_tensor *tensor) {
    const struct gg_backend_buffer *buffer = tensor->view_src ? tensor->view_src->buffer : tensor->buffer;
    return buffer && buffer->buft == &e3_weights_type;
}

const struct e3_kernels *e3_kernels_of(const struct gg_tensor *weights) {
    return e3_holds(weights) ? ((const struct memory *)weights->buffer->context)->kernels
                             : e3_selected.kernels;
}

struct e3_weights e3_weights_of(const struct gg_tensor *t) {
    return (struct e3_weights){.type = t->type,
                               .columns = t->ne[0],
                               .rows = t->ne[1],
                               .matrices = t->ne[2],
                               .data = t->data,
                               .is_packed = e3_holds(t),
                               .row_stride = t->nb[1],
                               .matrix_stride = t->nb[2],
                               .codebook = e3_codebooks[t->type]};
}

void e3_look_up_rows(const struct gg_tensor *out, int part, int parts) {
    const struct gg_tensor *ids = out->src[1];
    const struct e3_weights table = e3_weights_of(out->src[0]);
    const struct e3_kernels *kernels = e3_kernels_of(out->src[0]);
    const int size = E3_FORMATS[table.type].weights;
    for (int64_t i = ids->ne[0] * part / parts; i < ids->ne[0] * (part + 1) / parts; i++) {
        const int32_t row = *(const int32_t *)((const char *)ids->data + i * ids->nb[0]);
        float *values = (float *)((char *)out->data + i * out->nb[1]);
        for (int64_t index = 0; index < table.columns / size; index++, values += size) {
            _Alignas(8) uint8_t block[MAX_BLOCK_BYTES] = {0};
            if (row >= 0 && row < table.rows) kernels->unpack_block(&table, row, index, block);
            if (table.type == GG_TYPE_F32)
                memcpy(values, block, 4 * size);
            else
                ggml.get_type_traits(table.type)->to_float(block, values, size);
        }
    }
}

struct packing {
    const struct e3_kernels *kernels;
    struct e3_weights weights;
    const uint8_t *rows;
};

// Each thread claims about a huge page at a time, so that no two wait for the same page to be cleared.
static void pack_panels(void *argument, e3_counter *claimed, int thread) {
    (void)thread;
    const struct packing *p = argument;
    const int panel_rows = p->kernels->panel_rows;
    const int64_t panels = p->weights.matrices * E3_CEIL(p->weights.rows, panel_rows);
    const size_t bytes = e3_packed_bytes(&p->weights, panel_rows);
    const int64_t piece = E3_CEIL(panels, E3_MAX((int64_t)(bytes / HUGE_PAGE), e3_packing_threads));
    for (int64_t first; (first = e3_claim(claimed, piece)) < panels;)
        for (int64_t panel = first; panel < E3_MIN(first + piece, panels); panel++)
            p->kernels->pack_panel(&p->weights, p->rows, panel);
}

static void set_tensor(struct gg_backend_buffer *buffer, struct gg_tensor *tensor, const void *data,
                       size_t offset, size_t size) {
    (void)buffer;
    if (offset || size != tensor->ne[2] * tensor->nb[2]) abort();  // llama.cpp only ever sets whole tensors.
    struct e3_team *team = e3_take_team();
    e3_run_task(team, e3_packing_threads, pack_panels,
                &(struct packing){e3_kernels_of(tensor), e3_weights_of(tensor), data});
    e3_return_team(team);
    if (e3_selected.releases_source) e3_release_pages(data, size);
}

// The scheduler calls this for an operation that wants the weights as they were, even through a view.
static void get_tensor(struct gg_backend_buffer *buffer, const struct gg_tensor *tensor, void *data,
                       size_t offset, size_t size) {
    const struct e3_kernels *kernels = ((const struct memory *)buffer->context)->kernels;
    const struct e3_weights weights = e3_weights_of(tensor->view_src ? tensor->view_src : tensor);
    const size_t row_bytes = weights.row_stride, block_bytes = e3_block_bytes(weights.type);
    offset += (const uint8_t *)tensor->data - weights.data;
    for (size_t done = 0; done < size;) {
        uint8_t block[MAX_BLOCK_BYTES];
        const size_t at = offset + done, skip = at % block_bytes,
                     count = E3_MIN(block_bytes - skip, size - done);
        kernels->unpack_block(&weights, at / row_bytes, at % row_bytes / block_bytes, block);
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
    e3_unmap(memory->mapping, memory->mapped_bytes);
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
    // Fresh pages are zero, so the rows that pad a panel hold no numbers that are slow to multiply.
    *memory = (struct memory){e3_selected.kernels, e3_map_zeros(size + HUGE_PAGE), size + HUGE_PAGE};
    if (!memory->mapping) return free(memory), NULL;
    return ggml.backend_buffer_init(type, interface, memory, size);
}

static size_t get_alloc_size(struct gg_backend_buffer_type *type, const struct gg_tensor *tensor) {
    (void)type;
    const struct e3_weights weights = e3_weights_of(tensor);
    return e3_packed_bytes(&weights, e3_selected.kernels->panel_rows);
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
