// Spreads a reduced head's logits over the whole vocabulary.
//
// The drafter's graph does it with rows of one value, and llama.cpp's cost for each row makes that take
// longer than the rest of its pass.
#include <string.h>

#include "backend.h"

static bool is_column_of_floats(const struct gg_tensor *t) {
    return t->type == GG_TYPE_F32 && t->ne[0] == 1 && t->nb[1] == 4 && t->ne[3] == 1;
}

bool e3_scatters(const struct gg_tensor *node) {
    if (!is_column_of_floats(node)) return false;
    if (node->op == GG_OP_FILL) return true;
    const struct gg_tensor *ids = node->src[1];
    return is_column_of_floats(node->src[0]) && ids->type == GG_TYPE_I64 && ids->nb[0] == 8 &&
           ids->ne[1] == 1 && ids->ne[2] == 1;
}

static float *column(const struct gg_tensor *t, int64_t index) {
    return (float *)((char *)t->data + index * t->nb[2]);
}

void e3_fill(const struct gg_tensor *out, int part, int parts) {
    const int64_t first = out->ne[1] * part / parts, end = out->ne[1] * (part + 1) / parts;
    float value;
    memcpy(&value, out->op_params, sizeof value);
    for (int64_t token = 0; token < out->ne[2]; token++) {
        float *to = column(out, token);
        for (int64_t i = first; i < end; i++) to[i] = value;
    }
}

void e3_scatter(const struct gg_tensor *out, int part, int parts) {
    const struct gg_tensor *values = out->src[0];
    const int64_t *ids = out->src[1]->data, size = out->ne[1];
    const int64_t first = values->ne[1] * part / parts, end = values->ne[1] * (part + 1) / parts;
    for (int64_t token = 0; token < out->ne[2]; token++) {
        const float *from = column(values, token);
        float *to = column(out, token);
        for (int64_t i = first; i < end; i++)
            if (ids[i] >= 0 && ids[i] < size) to[ids[i]] = from[i];
    }
}
