// What the source files of one instruction set's library share.
#pragma once

#include "simd.h"

#define VECTORS 2  // Each load of an input serves this many vectors of rows.
#define PANEL_ROWS (VECTORS * LANES)
// A load of weights serves this many tokens, whose sums take half of the vector registers.
#define MAX_TOKENS (REGISTERS / 4)

// Says what to prefetch during a pass over a panel. It starts at `from` and moves by `step` with each tile.
struct lookahead {
    const uint8_t *from;
    size_t step;
};

// The operands of one pass over a panel. Each token has a prepared input and PANEL_ROWS floats of output.
struct panel_pass {
    const uint8_t *panel;
    int64_t tiles;
    struct lookahead ahead;
    const uint32_t *inputs[MAX_TOKENS];
    float *outputs[MAX_TOKENS];
};

struct type_kernels {
    size_t (*input_bytes)(int64_t blocks);
    void (*prepare_input)(const float *values, int64_t blocks, uint32_t *input);
    void (*multiply[MAX_TOKENS])(const struct panel_pass *);  // The index is the number of tokens, less one.
};

// tiles.c
extern const struct type_kernels e3_type_kernels[E3_TYPE_SLOTS];

// pack.c
#define PACKED_TOGETHER 4

// Packs up to PACKED_TOGETHER rows into a panel, from its row `first`. If there are fewer, the last repeats.
void e3_pack_rows(int type, int64_t tiles, const uint8_t *rows, size_t stride, int count, uint8_t *panel,
                  int first, struct lookahead ahead);
void e3_pack_panel(const struct e3_weights *weights, const uint8_t *rows, int64_t panel);
void e3_unpack_block(const struct e3_weights *weights, int64_t row, int64_t index, uint8_t *block);

// expand.c
// Expands the panel of a pass, which is of a codebook type, to E3_TYPE_BYTES. It prefetches as a pass does.
void e3_expand_panel(const struct e3_weights *weights, const struct panel_pass *pass, uint8_t *expanded);

// attention.c
struct e3_plan e3_plan_attention(const struct e3_attention *attention, int threads);
