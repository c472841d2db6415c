// Converts between ggml's rows of blocks and the panels that kernels.h describes.
#include "panels.h"

typedef uint32_t four_words __attribute__((vector_size(16)));
typedef uint16_t eight_halves __attribute__((vector_size(16)));

// Some words hold a bit, or a pair of bits, of consecutive weights. The kernels want those of weight i in
// byte i % 4, at place i / 4. That permutes the five bits of each bit's index, by four swaps or by the middle
// two of them.
E3_INLINE four_words reorder_bits(const int type, int index, four_words bits, bool back) {
    const bool singles = e3_has(type, E3_SINGLE_BITS) || (e3_has(type, E3_FIFTH_BITS) && index == 0);
    if (!singles && !e3_has(type, E3_BIT_PAIRS)) return bits;
    static const uint32_t masks[4] = {0x0a0a0a0a, 0x00cc00cc, 0x0000f0f0, 0x0000ff00},
                          distances[4] = {3, 6, 12, 8};
    UNROLL(4)
    for (int i = !singles; i < 3 + singles; i++) {
        const int swap = back ? 3 - i : i;
        const four_words differing = (bits ^ bits >> distances[swap]) & masks[swap];
        bits ^= differing ^ differing << distances[swap];
    }
    return bits;
}

E3_INLINE int head_at(int type) { return e3_has(type, E3_HEAD_LAST) ? 4 * E3_FORMATS[type].words : 0; }
E3_INLINE int words_at(int type) { return e3_has(type, E3_HEAD_LAST) ? 0 : E3_FORMATS[type].head_bytes; }
// The head is packed as one byte, or as one or two halves.
E3_INLINE int head_unit(int type) { return E3_FORMATS[type].head_bytes == 1 ? 1 : 2; }

E3_INLINE size_t packed_word_at(int type, int index) {
    return (E3_FORMATS[type].head_bytes + 4 * index) * PANEL_ROWS;
}

// Stores the word at `index` of four rows, from the row `first`.
E3_INLINE void store_word(const int type, uint8_t *tile, int index, int first, four_words words) {
    uint8_t *to = tile + packed_word_at(type, index);
    words = reorder_bits(type, index, words, false);
    if (!e3_has(type, E3_HALVES)) return (void)memcpy(to + 4 * first, &words, 16);
    const eight_halves apart = SHUFFLE((eight_halves)words, (eight_halves)words, 0, 2, 4, 6, 1, 3, 5, 7);
    memcpy(to + 2 * first, &apart, 8);
    memcpy(to + 2 * (PANEL_ROWS + first), (const char *)&apart + 8, 8);
}

E3_INLINE void pack_rows(const int type, int64_t tiles, const uint8_t *rows, size_t stride, int count,
                         uint8_t *tile, int first, struct lookahead ahead) {
    const int words = E3_FORMATS[type].words, unit = head_unit(type), size = e3_block_bytes(type);
    const uint8_t *from[PACKED_TOGETHER];
    for (int row = 0; row < PACKED_TOGETHER; row++) from[row] = rows + E3_MIN(row, count - 1) * stride;
    for (size_t at = 0; at < (size_t)tiles * size;
         at += size, tile += PANEL_ROWS * size, ahead.from += ahead.step) {
        for (int line = 0; line < E3_CEIL(PACKED_TOGETHER * size, 64); line++)
            __builtin_prefetch(ahead.from + 64 * line);
        for (int i = 0; i < E3_FORMATS[type].head_bytes; i += unit)
            for (int row = 0; row < PACKED_TOGETHER; row++)
                memcpy(tile + i * PANEL_ROWS + unit * (first + row), from[row] + at + head_at(type) + i,
                       unit);
        // Squares of four words by four rows are transposed. The last square may overlap the one before.
        for (int next = 0; next < words; next += 4) {
            const int index = E3_MIN(next, words - 4);
            four_words square[4];
            for (int row = 0; row < 4; row++)
                memcpy(square + row, from[row] + at + words_at(type) + 4 * index, 16);
            for (int round = 0; round < 2; round++) {
                const four_words a = square[0], b = square[1], c = square[2], d = square[3];
                square[0] = SHUFFLE(a, c, 0, 4, 1, 5), square[1] = SHUFFLE(a, c, 2, 6, 3, 7);
                square[2] = SHUFFLE(b, d, 0, 4, 1, 5), square[3] = SHUFFLE(b, d, 2, 6, 3, 7);
            }
            for (int i = 0; i < 4; i++)
                if (index + i >= next) store_word(type, tile, index + i, first, square[i]);
        }
    }
}

void e3_pack_rows(int type, int64_t tiles, const uint8_t *rows, size_t stride, int count, uint8_t *panel,
                  int first, struct lookahead ahead) {
    // With the type a constant, the loops unroll.
#define CASE(name, number, ...) \
    case number: return pack_rows(number, tiles, rows, stride, count, panel, first, ahead);
    switch (type) { E3_EACH_FORMAT(CASE) E3_EACH_CODEBOOK_FORMAT(CASE) }
#undef CASE
}

void e3_pack_panel(const struct e3_weights *w, const uint8_t *rows, int64_t panel) {
    const size_t row_bytes = e3_row_bytes(w->type, w->columns);
    const int64_t panels = E3_CEIL(w->rows, PANEL_ROWS), start = panel % panels * PANEL_ROWS;
    rows += (panel / panels * w->rows + start) * row_bytes;
    for (int first = 0; first < E3_MIN(PANEL_ROWS, w->rows - start); first += PACKED_TOGETHER) {
        const uint8_t *from = rows + first * row_bytes;
        const struct lookahead ahead = {from + 2 * PACKED_TOGETHER * row_bytes,
                                        PACKED_TOGETHER * e3_block_bytes(w->type)};
        e3_pack_rows(w->type, w->columns / E3_FORMATS[w->type].weights, from, row_bytes,
                     E3_MIN(PACKED_TOGETHER, w->rows - start - first),
                     w->data + panel * PANEL_ROWS * row_bytes, first, ahead);
    }
}

void e3_unpack_block(const struct e3_weights *w, int64_t row, int64_t index, uint8_t *block) {
    const int type = w->type, unit = head_unit(type), lane = row % w->rows % PANEL_ROWS;
    const int64_t panel = row / w->rows * E3_CEIL(w->rows, PANEL_ROWS) + row % w->rows / PANEL_ROWS;
    const uint8_t *tile =
        w->data + PANEL_ROWS * (panel * e3_row_bytes(type, w->columns) + index * e3_block_bytes(type));
    for (int i = 0; i < E3_FORMATS[type].head_bytes; i += unit)
        memcpy(block + head_at(type) + i, tile + i * PANEL_ROWS + unit * lane, unit);
    for (int i = 0; i < E3_FORMATS[type].words; i++) {
        const uint8_t *from = tile + packed_word_at(type, i);
        four_words word = {0};
        if (e3_has(type, E3_HALVES)) {
            memcpy(&word, from + 2 * lane, 2);
            memcpy((char *)&word + 2, from + 2 * (PANEL_ROWS + lane), 2);
        } else {
            memcpy(&word, from + 4 * lane, 4);
        }
        word = reorder_bits(type, i, word, true);
        memcpy(block + words_at(type) + 4 * i, &word, 4);
    }
}
