// This evaluation callback for llama.cpp copies layers' outputs from graphs that do not offer hidden states.
//
// It is asked about every node of every pass, so in Python it would cost more than a small model does.
#include <stdlib.h>
#include <string.h>

#include "kernels.h"

struct e3_catcher {
    void (*read_tensor)(const struct gg_tensor *, void *data, size_t offset, size_t size);
    const int32_t *layers;
    int32_t *filled;  // This counts each layer's rows so far. It is -1 once something did not fit.
    float *rows;      // Its shape is layers by capacity by width.
    int32_t count, capacity, width;
};

static int index_of(const struct e3_catcher *catcher, const char *name) {
    static const char prefix[] = "l_out-";
    if (strncmp(name, prefix, sizeof prefix - 1)) return -1;
    char *end;
    const long layer = strtol(name + sizeof prefix - 1, &end, 10);
    if (*end) return -1;  // This is a view of the layer's output.
    for (int i = 0; i < catcher->count; i++)
        if (catcher->layers[i] == layer) return i;
    return -1;
}

E3_EXPORT bool e3_catch(struct gg_tensor *node, bool asking, struct e3_catcher *catcher) {
    const int index = index_of(catcher, node->name);
    if (asking) return index >= 0;
    if (index < 0) return true;  // Returning false would skip the rest of the graph.
    const int64_t rows = node->ne[1] * node->ne[2] * node->ne[3], filled = catcher->filled[index];
    const size_t row_bytes = 4 * (size_t)catcher->width;
    const bool is_dense =
        node->nb[0] == 4 && node->nb[1] == row_bytes && node->nb[2] == row_bytes * node->ne[1];
    if (node->type != GG_TYPE_F32 || node->ne[0] != catcher->width || !is_dense || filled < 0 ||
        filled + rows > catcher->capacity) {
        catcher->filled[index] = -1;
    } else if (rows) {
        float *next = catcher->rows + ((int64_t)index * catcher->capacity + filled) * catcher->width;
        catcher->read_tensor(node, next, 0, rows * row_bytes);
        catcher->filled[index] += rows;
    }
    return true;
}
