// What the parts of the ggml backend share.
#pragma once

#include "kernels.h"

#define E3_NAME "EAGLE3"

// Set once by the loader.
extern struct gg_functions ggml;
extern struct gg_backend_device *e3_cpu_device;
extern struct gg_backend_device e3_device;
extern struct gg_backend_buffer_type e3_weights_type;

// Says how sequences share a cache. Its memory is the caller's.
struct e3_ledger {
    int32_t *places;  // for each cell, the one that its token would have in a cache of its own
    const struct e3_share { int32_t tokens, first_place; } * shares;  // of the pass, one for each sequence
    int32_t cells, count;
};

struct e3_growable {
    void *data;
    size_t bytes;
};

// What the calling thread wants of the backend. With nothing selected, it leaves every model alone.
struct e3_selection {
    const struct e3_kernels *kernels;
    uint32_t loading_types;  // while a model loads, a bit for each weight type to take
    bool takes_embedding;    // a tied one, which is also the head
    bool releases_source;    // weights come from a mapped file, whose pages can go once they are packed
    bool only_caches;        // a one-layer graph whose outputs nobody reads can stop at its attention
    const struct e3_ledger *ledger;
};

extern _Thread_local struct e3_selection e3_selected;

// weights.c
bool e3_holds(const struct gg_tensor *tensor);
const struct e3_kernels *e3_kernels_of(const struct gg_tensor *weights);
struct e3_matrix e3_matrix_of(const struct gg_tensor *weights);
void e3_look_up_rows(struct gg_tensor *node, int thread, int threads, void *original);

// scatter.c
bool e3_scatters(const struct gg_tensor *node);
void e3_fill(struct gg_tensor *node, int thread, int threads, void *original);
void e3_scatter(struct gg_tensor *node, int thread, int threads, void *original);

// shares.c
struct e3_views {
    const struct gg_tensor *mask;  // that they were cut from
    bool usable;
    struct e3_growable memory;
};

void e3_record_places(const struct e3_ledger *ledger, const struct gg_cgraph *graph);
void e3_cut_views(const struct e3_ledger *ledger, const struct gg_tensor *mask, struct e3_views *views);
void e3_narrow(const struct e3_views *views, int share, struct e3_attention *attention);

// graph.c
bool e3_reserve(struct e3_growable *block, size_t bytes);
bool e3_computes(const struct gg_tensor *node);
struct gg_backend *e3_open_backend(struct gg_backend_device *device, const char *parameters);
void e3_set_threads(struct gg_backend *backend, int threads);
