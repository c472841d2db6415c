// Compiles the product of one panel, for every tuned type and every number of tokens.
#include "activations.h"
#include "tile.h"

E3_INLINE void multiply_panel(const int type, const int tokens, const struct panel_pass *pass) {
    totals_t totals;
    const uint32_t *inputs[MAX_TOKENS];
    EACH_TOKEN (t) {
        inputs[t] = pass->inputs[t];
        EACH_VECTOR (v) totals[t][v] = (floats){0};
    }
    const uint8_t *tile = pass->panel, *ahead = pass->ahead.from;
    for (int64_t index = 0; index < pass->tiles; index++) {
        if (is_float(type))
            add_float_tile(type, tokens, tile, ahead, inputs, totals);
        else
            add_quantised_tile(type, tokens, tile, ahead, inputs, totals);
        tile += PANEL_ROWS * e3_block_bytes(type), ahead += pass->ahead.step;
        EACH_TOKEN (t) inputs[t] += input_words(type);
    }
    EACH_TOKEN (t)
        EACH_VECTOR (v) store_floats(pass->outputs[t] + v * LANES, totals[t][v]);
}

// clang-format off
#if MAX_TOKENS == 8
#define EACH_COUNT(DO, ...) DO(1, __VA_ARGS__) DO(2, __VA_ARGS__) DO(3, __VA_ARGS__) DO(4, __VA_ARGS__) \
                            DO(5, __VA_ARGS__) DO(6, __VA_ARGS__) DO(7, __VA_ARGS__) DO(8, __VA_ARGS__)
#else
#define EACH_COUNT(DO, ...) DO(1, __VA_ARGS__) DO(2, __VA_ARGS__) DO(3, __VA_ARGS__) DO(4, __VA_ARGS__)
#endif

#define DEFINE_PRODUCT(tokens, name, type) \
    static void multiply_##name##_##tokens(const struct panel_pass *pass) { multiply_panel(type, tokens, pass); }
#define NAME_PRODUCT(tokens, name) multiply_##name##_##tokens,

#define DEFINE_KERNELS(name, type, ...) \
    EACH_COUNT(DEFINE_PRODUCT, name, type) \
    static size_t measure_##name(int64_t blocks) { return 4 * blocks * input_words(type); } \
    static void prepare_##name(const float *values, int64_t blocks, uint32_t *input) { \
        for (int64_t b = 0; b < blocks; b++) \
            prepare_block(type, values + b * E3_FORMATS[type].weights, input + b * input_words(type)); \
    }
#define NAME_KERNELS(name, type, ...) [type] = {measure_##name, prepare_##name, {EACH_COUNT(NAME_PRODUCT, name)}},
// clang-format on

E3_EACH_FORMAT(DEFINE_KERNELS)

const struct type_kernels e3_type_kernels[E3_TYPE_SLOTS] = {E3_EACH_FORMAT(NAME_KERNELS)};
