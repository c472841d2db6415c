// What the source files of the ggml backend share.
#pragma once

#include "kernels.h"

#define E3_NAME "EAGLE3"

// The loader sets these once.
extern struct gg_functions ggml;
extern struct gg_backend_device *e3_cpu_device;
extern struct gg_backend_device e3_device;
extern struct gg_backend_buffer_type e3_weights_type;
extern const int8_t *e3_codebooks[GG_TYPE_COUNT];
extern int e3_packing_threads;

// The sequences of a pass, in the batch's order. Its memory is the caller's.
struct e3_spans {
    const struct e3_span { int32_t tokens, first_position; } * each;
    int32_t count;
};

struct e3_growable {
    void *data;
    size_t bytes;
};

// What the calling thread wants of the backend. With nothing selected, it leaves every model alone.
struct e3_selection {
    const struct e3_kernels *kernels;
    uint64_t loading_types;  // While a model loads, this has a bit for each weight type to pack.
    bool takes_embedding;    // The embedding is also the head, so it is packed too.
    bool releases_source;    // Weights come from a mapped file, whose pages can go once they are packed.
    bool only_caches;        // Nobody reads this one-layer graph's outputs, so it can stop at its attention.
    bool shares_threads;     // Part of the pass runs in llama.cpp's own backend, so its threads run ours too.
    const struct e3_spans *spans;
    const int32_t *positions;  // These are the positions of the batch's tokens.
};

extern _Thread_local struct e3_selection e3_selected;

// memory.c
// Returns memory that is aligned to 64 bytes, or NULL. Only `e3_free` may free it.
void *e3_allocate(size_t bytes);
void e3_free(void *data);
// Returns fresh pages, or NULL. They are huge pages if the system has any.
void *e3_map_zeros(size_t bytes);
void e3_unmap(void *start, size_t bytes);
// Lets the system drop these pages of a mapped file. They are read again if they are touched.
void e3_release_pages(const void *start, size_t bytes);

// weights.c
bool e3_holds(const struct gg_tensor *tensor);
const struct e3_kernels *e3_kernels_of(const struct gg_tensor *weights);
struct e3_weights e3_weights_of(const struct gg_tensor *weights);
void e3_look_up_rows(const struct gg_tensor *node, int part, int parts);

// scatter.c
bool e3_scatters(const struct gg_tensor *node);
void e3_fill(const struct gg_tensor *node, int part, int parts);
void e3_scatter(const struct gg_tensor *node, int part, int parts);

// scale_rows.c
bool e3_scales_rows(const struct gg_tensor *node);
void e3_scale_rows(const struct gg_tensor *node, int part, int parts);

// nodes.c
bool e3_computes(const struct gg_tensor *node);
struct e3_product e3_product_of(const struct gg_tensor *node);
struct e3_attention e3_attention_of(const struct gg_tensor *node);

// cell_map.c
struct e3_cell_maps {
    struct e3_cell_map *first;
};

// Forgets the last graph's views.
void e3_start_graph(struct e3_cell_maps *maps);
// Returns each sequence's view of the KV cache for the attention at `index`, or NULL if there are none.
const struct e3_view *e3_views_for(struct e3_cell_maps *maps, const struct gg_cgraph *graph, int index);
void e3_narrow(const struct e3_view *views, int span, struct e3_attention *attention);
void e3_free_cell_maps(struct e3_cell_maps *maps);

// slices.c
// Returns into how many slices one of llama.cpp's nodes is worth cutting. It is 1 if it cannot be cut.
int e3_count_slices(const struct gg_tensor *node, int threads);
void e3_compute_slice(const struct gg_tensor *node, int slice, int slices, struct gg_cplan plan);

// team.c
typedef void (*e3_task)(void *argument, e3_counter *claimed, int thread);

// Returns a team that no other thread is using. If all are in use it returns NULL, which has no helpers.
struct e3_team *e3_take_team(void);
void e3_return_team(struct e3_team *team);
// Runs a task on the caller, as thread 0, and on as many of `threads` - 1 helpers as arrive in time.
void e3_run_task(struct e3_team *team, int threads, e3_task task, void *argument);

// graph.c
bool e3_reserve(struct e3_growable *block, size_t bytes);
struct gg_backend *e3_open_backend(struct gg_backend_device *device, const char *parameters);
void e3_set_threads(struct gg_backend *backend, int threads);
