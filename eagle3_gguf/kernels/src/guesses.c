// Finds a drafter's likeliest tokens in a row of its logits.
#include <math.h>

#include "simd.h"

// Writes the `most` likeliest of `count` tokens in order, with their probabilities. `tokens` ascends, and
// `scratch` has room for a float for each token, rounded up to 16.
E3_EXPORT void e3_likeliest(const float *logits, const int32_t *tokens, int count, float *scratch, int most,
                            int32_t *chosen, float *probabilities) {
    float *top = probabilities;
    for (int rank = 0; rank < most; rank++) chosen[rank] = tokens[0], top[rank] = -INFINITY;
    if (tokens[count - 1] == count - 1)
        memcpy(scratch, logits, count * sizeof *scratch);
    else
        for (int i = 0; i < count; i++) scratch[i] = logits[tokens[i]];
    for (int i = count; i % LANES; i++) scratch[i] = -INFINITY;
    for (int first = 0; first < count; first += LANES) {
        if (largest(load_floats(scratch + first)) <= top[most - 1]) continue;
        for (int i = first; i < first + LANES; i++) {
            if (!(scratch[i] > top[most - 1])) continue;
            int rank = most - 1;
            for (; rank > 0 && scratch[i] > top[rank - 1]; rank--)
                top[rank] = top[rank - 1], chosen[rank] = chosen[rank - 1];
            top[rank] = scratch[i], chosen[rank] = tokens[i];
        }
    }
    const float peak = top[0];
    floats sums = {0};
    for (int i = 0; i < count; i += LANES) sums += exponential(load_floats(scratch + i) - peak);
    float total = 0;
    for (int lane = 0; lane < LANES; lane++) total += sums[lane];
    for (int rank = 0; rank < most; rank++)
        probabilities[rank] = total ? exponential(splat(top[rank] - peak))[0] / total : 0;
}
