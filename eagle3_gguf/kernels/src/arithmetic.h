// How this instruction set multiplies each type, which follows from the table in formats.h.
#pragma once

#include "panels.h"

E3_INLINE bool is_float(int type) { return !E3_FORMATS[type].run; }
E3_INLINE bool has_minimums(int type) { return e3_has(type, E3_MINIMUMS); }

#define MAX_RUNS 16

// A group is the four weights that one lane holds.
E3_INLINE int run_groups(int type) { return E3_FORMATS[type].run / 4; }
E3_INLINE int block_runs(int type) {
    return is_float(type) ? 0 : E3_FORMATS[type].weights / E3_FORMATS[type].run;
}

E3_INLINE bool fills_bytes(int type) { return E3_FORMATS[type].highest - E3_FORMATS[type].lowest > 127; }

// Products of whole bytes overflow narrow sums, so such weights are multiplied as 16-bit numbers instead.
E3_INLINE bool is_widened(int type) { return NARROW_SUMS && fills_bytes(type); }
E3_INLINE bool has_narrow_sums(int type) { return NARROW_SUMS && !fills_bytes(type); }

// Returns whether `count` products of this type with inputs of up to 127 always add up within 16 bits.
E3_INLINE bool fits_16_bits(int type, int count) {
    return E3_MAX(-E3_FORMATS[type].lowest, E3_FORMATS[type].highest) * 127 * count <= INT16_MAX;
}

// Where a run would overflow narrow sums, this is taken off each weight, and added back after the runs.
E3_INLINE int centre(int type) {
    const bool overflows = has_narrow_sums(type) && !fits_16_bits(type, E3_FORMATS[type].run / 2);
    return overflows ? (E3_FORMATS[type].highest + 1) / 2 : 0;
}

// Returns how much larger each weight is as unpack.h gives it. VNNI needs unsigned bytes, while the other
// instruction sets take whole bytes with their signs.
E3_INLINE int bias(int type) { return fills_bytes(type) && !UNSIGNED_BYTES ? 0 : -E3_FORMATS[type].lowest; }

// A run's sum starts at minus this many times the sum of its inputs, which cancels the bias. Narrow sums may
// wrap around on the way, and still end up right.
E3_INLINE int weight_offset(int type) { return bias(type) + centre(type); }

// With VNNI, scaling the sums of short runs is a large part of the work. A 2-bit weight times its run's scale
// still fits a byte, so such weights are scaled instead, once for all tokens.
E3_INLINE bool scales_weights(int type) {
    return UNSIGNED_BYTES && E3_FORMATS[type].run == 16 && E3_FORMATS[type].lowest == 0 &&
           E3_FORMATS[type].highest == 3;
}

// A block of prepared input is words: its scale, any starting sums, any totals for the minimums, and then its
// values. For a type of floats it is the floats alone.
E3_INLINE int totals_at(int type) { return 1 + (weight_offset(type) ? block_runs(type) : 0); }
E3_INLINE int values_at(int type) {
    return totals_at(type) + (has_minimums(type) ? E3_CEIL(block_runs(type), 2) : 0);
}
E3_INLINE int input_words(int type) {
    const int weights = E3_FORMATS[type].weights;
    return is_float(type) ? weights : values_at(type) + weights / (is_widened(type) ? 2 : 4);
}
