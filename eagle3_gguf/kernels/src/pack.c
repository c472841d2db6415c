// Between ggml's rows of blocks and the panels that kernels.h describes.
#include <string.h>

#include "kernels.h"

// Q5_0 keeps weight i's fifth bit at bit i. Packed, it is in the same byte of the word as the weight's other
// bits are in theirs: bit i / 4 of byte i % 4. That rotates the five bits of i, which is four swaps of two.
E3_INLINE uint32_t swap_bits(uint32_t bits, uint32_t mask, int distance) {
    const uint32_t differing = (bits ^ bits >> distance) & mask;
    return bits ^ differing ^ differing << distance;
}

E3_INLINE uint32_t spread_fifth_bits(uint32_t bits) {
    bits = swap_bits(bits, 0x0a0a0a0a, 3);
    bits = swap_bits(bits, 0x00cc00cc, 6);
    bits = swap_bits(bits, 0x0000f0f0, 12);
    return swap_bits(bits, 0x0000ff00, 8);
}

E3_INLINE uint32_t gather_fifth_bits(uint32_t bits) {
    bits = swap_bits(bits, 0x0000ff00, 8);
    bits = swap_bits(bits, 0x0000f0f0, 12);
    bits = swap_bits(bits, 0x00cc00cc, 6);
    return swap_bits(bits, 0x0a0a0a0a, 3);
}

E3_INLINE uint8_t *first_tile(const struct e3_matrix *matrix, int64_t row) {
    return matrix->data + (row - row % matrix->panel_rows) * e3_row_bytes(matrix);
}

// Only Q6_K has its scale after its words.
E3_INLINE int halves_at(int type) { return type == GG_TYPE_Q6_K ? 4 * e3_format(type).words : 0; }
E3_INLINE int words_at(int type) { return type == GG_TYPE_Q6_K ? 0 : 2 * e3_format(type).halves; }

E3_INLINE void pack_row(const int type, const struct e3_matrix *matrix, int64_t row, const uint8_t *block) {
    const struct e3_format format = e3_format(type);
    const size_t rows = matrix->panel_rows, lane = row % rows, bytes = e3_block_bytes(type);
    uint8_t *tile = first_tile(matrix, row);
    for (int64_t left = matrix->columns / format.weights; left > 0;
         left--, block += bytes, tile += rows * bytes) {
        for (int i = 0; i < format.halves; i++)
            memcpy(tile + 2 * (i * rows + lane), block + halves_at(type) + 2 * i, 2);
        for (int i = 0; i < format.words; i++) {
            uint32_t word;
            memcpy(&word, block + words_at(type) + 4 * i, 4);
            if (type == GG_TYPE_Q5_0 && i == 0) word = spread_fifth_bits(word);
            memcpy(tile + 2 * format.halves * rows + 4 * (i * rows + lane), &word, 4);
        }
    }
}

void e3_pack_row(const struct e3_matrix *matrix, int64_t row, const uint8_t *blocks) {
    // With the type a constant, the loops unroll.
    switch (matrix->type) {
    case GG_TYPE_Q4_0: pack_row(GG_TYPE_Q4_0, matrix, row, blocks); break;
    case GG_TYPE_Q5_0: pack_row(GG_TYPE_Q5_0, matrix, row, blocks); break;
    case GG_TYPE_Q8_0: pack_row(GG_TYPE_Q8_0, matrix, row, blocks); break;
    default: pack_row(matrix->type, matrix, row, blocks);
    }
}

void e3_unpack_block(const struct e3_matrix *matrix, int64_t row, int64_t index, uint8_t *block) {
    const int type = matrix->type;
    const struct e3_format format = e3_format(type);
    const size_t rows = matrix->panel_rows, lane = row % rows;
    const uint8_t *tile = first_tile(matrix, row) + index * rows * e3_block_bytes(type);
    for (int i = 0; i < format.halves; i++)
        memcpy(block + halves_at(type) + 2 * i, tile + 2 * (i * rows + lane), 2);
    for (int i = 0; i < format.words; i++) {
        uint32_t word;
        memcpy(&word, tile + 2 * format.halves * rows + 4 * (i * rows + lane), 4);
        if (type == GG_TYPE_Q5_0 && i == 0) word = gather_fifth_bits(word);
        memcpy(block + words_at(type) + 4 * i, &word, 4);
    }
}
