// Decides which of a graph's nodes our kernels compute, and describes those nodes to the kernels.
#include <string.h>

#include "backend.h"

#define FLOAT_BLOCK 16

static bool is_matrix(const struct gg_tensor *t) { return t->ne[2] == 1 && t->ne[3] == 1; }

static bool is_packed(const struct gg_tensor *t) {
    return e3_holds(t) && !t->view_src && e3_is_known(t->type) && t->ne[0] % FLOAT_BLOCK == 0 &&
           t->ne[3] == 1;
}

// Returns whether these are weights in ordinary memory, as ggml stores them, of a type that we can read.
static bool is_unpacked(const struct gg_tensor *t) {
    const struct gg_backend_buffer *buffer = t->view_src ? t->view_src->buffer : t->buffer;
    if (!e3_selected.kernels || !buffer || buffer->usage != GG_BACKEND_BUFFER_USAGE_WEIGHTS) return false;
    if (!buffer->buft->iface.is_host || !buffer->buft->iface.is_host(buffer->buft)) return false;
    return e3_is_known(t->type) && t->nb[0] == ggml.get_type_traits(t->type)->type_size &&
           t->ne[0] % FLOAT_BLOCK == 0 && t->ne[3] == 1;
}

static bool is_product(const struct gg_tensor *node) {
    const struct gg_tensor *weights = node->src[0], *input = node->src[1], *experts = node->src[2];
    if (input->type != GG_TYPE_F32 || input->nb[0] != 4 || !(is_packed(weights) || is_unpacked(weights)))
        return false;
    if (node->op == GG_OP_MUL_MAT_ID) return experts->nb[0] == 4 && !node->src[3];
    const bool has_three_axes =
        input->ne[3] == 1 || (is_matrix(weights) && input->nb[3] == input->ne[2] * input->nb[2]);
    return has_three_axes && !node->src[2] && node->op_params[1] != GG_HINT_SRC0_IS_HADAMARD;
}

static float parameter(const struct gg_tensor *node, int index) {
    float value;
    memcpy(&value, node->op_params + index, sizeof value);
    return value;
}

static bool is_cache(const struct gg_tensor *t) {
    return (t->type == GG_TYPE_F16 || t->type == GG_TYPE_Q8_0) &&
           t->nb[0] == ggml.get_type_traits(t->type)->type_size && t->ne[0] % E3_HEAD_MULTIPLE == 0 &&
           t->ne[1] % E3_CELL_MULTIPLE == 0 && t->ne[3] == 1;
}

static bool is_attention(const struct gg_tensor *node) {
    const struct gg_tensor *q = node->src[0], *k = node->src[1], *v = node->src[2], *mask = node->src[3];
    const bool alibi = parameter(node, 1) != 0, cell_list = node->src[5];
    const bool sparse = node->op_params[4];  // llama.cpp skips single cells, and we skip only runs of them.
    if (alibi || cell_list || sparse) return false;
    return q->type == GG_TYPE_F32 && q->nb[0] == 4 && q->ne[3] == 1 && is_cache(k) && is_cache(v) &&
           k->ne[2] == v->ne[2] && mask && mask->type == GG_TYPE_F16 && is_matrix(mask);
}

bool e3_computes(const struct gg_tensor *node) {
    const struct gg_tensor *second = node->src[1];
    switch (node->op) {
    case GG_OP_MUL_MAT:
    case GG_OP_MUL_MAT_ID: return is_product(node);
    case GG_OP_GET_ROWS:
        return is_packed(node->src[0]) && is_matrix(node->src[0]) && second->type == GG_TYPE_I32 &&
               second->ne[1] == 1 && is_matrix(second);
    case GG_OP_FLASH_ATTN_EXT: return e3_selected.kernels && is_attention(node);
    case GG_OP_MUL: return e3_selected.kernels && e3_scales_rows(node);
    case GG_OP_FILL:
    case GG_OP_SET_ROWS: return e3_selected.kernels && e3_scatters(node);
    default: return false;
    }
}

struct e3_product e3_product_of(const struct gg_tensor *node) {
    const struct gg_tensor *input = node->src[1], *experts = node->src[2];
    return (struct e3_product){.weights = e3_weights_of(node->src[0]),
                               .inner = node->ne[1],
                               .outer = node->ne[2] * node->ne[3],
                               .input = input->data,
                               .inner_stride = input->ne[1] == 1 ? 0 : input->nb[1],
                               .outer_stride = input->nb[2],
                               .experts = experts ? experts->data : NULL,
                               .experts_stride = experts ? experts->nb[1] : 0,
                               .output = node->data};
}

static struct e3_heads heads_of(const struct gg_tensor *t) {
    return (struct e3_heads){t->type, t->data, t->ne[1], t->ne[2], t->ne[0], t->nb[1], t->nb[2]};
}

struct e3_attention e3_attention_of(const struct gg_tensor *node) {
    struct gg_tensor *const *src = node->src;
    return (struct e3_attention){.queries = heads_of(src[0]),
                                 .keys = heads_of(src[1]),
                                 .values = heads_of(src[2]),
                                 .mask = src[3]->data,
                                 .mask_stride = src[3]->nb[1],
                                 .sinks = src[4] ? src[4]->data : NULL,
                                 .scale = parameter(node, 0),
                                 .soft_cap = parameter(node, 2),
                                 .output = node->data};
}
