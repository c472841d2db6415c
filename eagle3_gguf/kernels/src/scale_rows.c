// Multiplies each row by a number of its own, as a mixture does to weigh its experts' outputs.
//
// llama.cpp treats each value as a separate row here, which is a large part of a small mixture's pass.
#include "backend.h"

static bool is_plain_floats(const struct gg_tensor *t) {
    return t->type == GG_TYPE_F32 && t->nb[0] == 4 && t->ne[3] == 1 && !e3_holds(t);
}

bool e3_scales_rows(const struct gg_tensor *node) {
    const struct gg_tensor *factors = node->src[1];
    return is_plain_floats(node) && is_plain_floats(node->src[0]) && is_plain_floats(factors) &&
           factors->ne[0] == 1 && factors->ne[1] == node->ne[1] && factors->ne[2] == node->ne[2];
}

static float *row_of(const struct gg_tensor *t, int64_t row) {
    return (float *)((char *)t->data + row % t->ne[1] * t->nb[1] + row / t->ne[1] * t->nb[2]);
}

void e3_scale_rows(const struct gg_tensor *out, int part, int parts) {
    const int64_t rows = out->ne[1] * out->ne[2], length = out->ne[0];
    for (int64_t row = rows * part / parts; row < rows * (part + 1) / parts; row++) {
        const float *from = row_of(out->src[0], row), factor = *row_of(out->src[1], row);
        float *to = row_of(out, row);
        for (int64_t i = 0; i < length; i++) to[i] = from[i] * factor;
    }
}
