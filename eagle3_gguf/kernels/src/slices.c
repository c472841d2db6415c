// Cuts those of llama.cpp's operations that work row by row into slices, which threads can claim.
//
// A slice is a copy of the node and its sources that covers part of one axis. llama.cpp computes it on one
// thread, with the same arithmetic for each row as for the whole node.
#include <string.h>

#include "backend.h"

#define SLICE_VALUES 16384  // Fewer values than this are not worth claiming apart.
#define WHOLE (-1)          // Every slice reads all of this source.
#define UNKNOWN (-2)

static int outermost_axis(const struct gg_tensor *node) {
    int axis = 3;
    while (axis > 0 && node->ne[axis] == 1) axis--;
    return axis;
}

static bool works_by_rows(const struct gg_tensor *node) {
    switch (node->op) {
    case GG_OP_ADD:
    case GG_OP_ADD_ID:
    case GG_OP_SUB:
    case GG_OP_MUL:
    case GG_OP_DIV:
    case GG_OP_NORM:
    case GG_OP_RMS_NORM:
    case GG_OP_L2_NORM:
    case GG_OP_SCALE:
    case GG_OP_CLAMP:
    case GG_OP_ROPE:
    case GG_OP_ARGSORT:
    case GG_OP_UNARY:
    case GG_OP_GLU: return true;
    case GG_OP_MUL_MAT: return node->op_params[1] == GG_HINT_SRC0_IS_HADAMARD;
    case GG_OP_CONCAT: return node->op_params[0] < outermost_axis(node);
    case GG_OP_CONT: return !memcmp(node->ne, node->src[0]->ne, sizeof node->ne);
    default: return false;
    }
}

// Returns the axis of a source that runs along the node's `axis`.
static int matching_axis(const struct gg_tensor *node, int index, int axis) {
    const struct gg_tensor *source = node->src[index];
    if (node->op == GG_OP_MUL_MAT && index == 0) return WHOLE;
    if (node->op == GG_OP_ROPE && index > 0) {  // These are each token's position, and the frequencies.
        if (axis != 2) return UNKNOWN;
        return index == 2 ? WHOLE : source->ne[0] == node->ne[2] ? 0 : UNKNOWN;
    }
    if (node->op == GG_OP_ADD_ID && index > 0)  // These are the biases, and each token's experts.
        return axis != 2 ? UNKNOWN : index == 1 ? WHOLE : 1;
    return source->ne[axis] == node->ne[axis] ? axis : source->ne[axis] == 1 ? WHOLE : UNKNOWN;
}

int e3_count_slices(const struct gg_tensor *node, int threads) {
    const int64_t worthwhile = node->ne[0] * node->ne[1] * node->ne[2] * node->ne[3] / SLICE_VALUES;
    const int axis = outermost_axis(node);
    if (worthwhile < 2 || threads < 2 || axis == 0 || !works_by_rows(node)) return 1;
    for (int i = 0; i < GG_MAX_SRC; i++)
        if (node->src[i] && matching_axis(node, i, axis) == UNKNOWN) return 1;
    return E3_MIN(E3_MIN(worthwhile, node->ne[axis]), 4 * threads);
}

static struct gg_tensor cut(struct gg_tensor tensor, int axis, int64_t first, int64_t end) {
    if (axis != WHOLE)
        tensor.data = (char *)tensor.data + first * tensor.nb[axis], tensor.ne[axis] = end - first;
    return tensor;
}

void e3_compute_slice(const struct gg_tensor *node, int slice, int slices, struct gg_cplan plan) {
    const int axis = outermost_axis(node);
    const int64_t first = node->ne[axis] * slice / slices, end = node->ne[axis] * (slice + 1) / slices;
    struct gg_tensor part = cut(*node, axis, first, end), sources[GG_MAX_SRC], *nodes[] = {&part};
    for (int i = 0; i < GG_MAX_SRC; i++) {
        if (!node->src[i]) continue;
        sources[i] = cut(*node->src[i], matching_axis(node, i, axis), first, end);
        part.src[i] = sources + i;
    }
    // llama.cpp looks a norm up in the graph's table of nodes, to see whether it can be fused. This table is
    // empty.
    uint32_t used = 0;
    struct gg_tensor *key = NULL;
    ggml.graph_compute(
        &(struct gg_cgraph){.size = 1, .n_nodes = 1, .nodes = nodes, .visited_hash_set = {1, &used, &key}},
        &plan);
}
