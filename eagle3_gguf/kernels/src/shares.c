// Gives each sequence in a shared cache the attention that it would get in a cache of its own.
//
// llama.cpp puts a token in any free cell, so sequences end up interleaved and out of order. A view lists one
// sequence's cells in its own order. Attention then reads no other's, and rounds the same whatever else runs.
// A view always holds exactly what the mask shows, so a wrong ledger could change nothing but the rounding.
#include <string.h>

#include "backend.h"

#define MASKED 0xfc00  // -inf as a half

struct view {
    int64_t first_token, tokens, length;
    int32_t *cells;
    uint16_t *mask;
};

static int64_t pass_tokens(const struct e3_ledger *ledger) {
    int64_t tokens = 0;
    for (int i = 0; i < ledger->count; i++) tokens += ledger->shares[i].tokens;
    return tokens;
}

static int64_t view_length(struct e3_share share) {
    return E3_CEIL((int64_t)share.first_place + share.tokens, E3_CELL_MULTIPLE) * E3_CELL_MULTIPLE;
}

// The first rows that a graph stores are the new tokens' keys, and their indices are the cells.
void e3_record_places(const struct e3_ledger *ledger, const struct gg_cgraph *graph) {
    for (int i = 0; i < graph->n_nodes; i++) {
        const struct gg_tensor *node = graph->nodes[i], *indices = node->src[1];
        if (node->op != GG_OP_SET_ROWS || node->type != GG_TYPE_F16) continue;
        if (indices->op != GG_OP_NONE || indices->type != GG_TYPE_I64 ||
            indices->ne[0] != pass_tokens(ledger))
            continue;
        const int64_t *cell = indices->data;
        for (const struct e3_share *share = ledger->shares; share < ledger->shares + ledger->count; share++)
            for (int token = 0; token < share->tokens; token++, cell++)
                if (*cell >= 0 && *cell < ledger->cells) ledger->places[*cell] = share->first_place + token;
        return;
    }
}

static const uint16_t *mask_row(const struct gg_tensor *mask, int64_t token) {
    return (const uint16_t *)((const char *)mask->data + token * mask->nb[1]);
}

// Fails if the ledger does not give each visible cell a place of its own.
static bool fill_view(const struct e3_ledger *ledger, const struct gg_tensor *mask, const struct view *view,
                      uint16_t *seen) {
    const int64_t cells = mask->ne[0];
    memset(seen, 0, 2 * cells);
    for (int64_t token = 0; token < view->tokens; token++) {
        const uint16_t *row = mask_row(mask, view->first_token + token);
        for (int64_t cell = 0; cell < cells; cell++) seen[cell] |= row[cell] ^ MASKED;
    }
    memset(view->cells, -1, 4 * view->length);
    int32_t any = 0;
    for (int32_t cell = 0; cell < cells; cell++) {
        if (!seen[cell]) continue;
        const int32_t place = ledger->places[cell];
        if (place < 0 || place >= view->length || view->cells[place] >= 0) return false;
        view->cells[place] = any = cell;
    }
    for (int64_t token = 0; token < view->tokens; token++) {
        const uint16_t *row = mask_row(mask, view->first_token + token);
        uint16_t *own = view->mask + token * view->length;
        for (int64_t place = 0; place < view->length; place++)
            own[place] = view->cells[place] < 0 ? MASKED : row[view->cells[place]];
    }
    // Masked places are read too, so they must be real cells.
    for (int64_t place = 0; place < view->length; place++)
        if (view->cells[place] < 0) view->cells[place] = any;
    return true;
}

void e3_cut_views(const struct e3_ledger *ledger, const struct gg_tensor *mask, struct e3_views *views) {
    views->mask = mask;
    views->usable = false;
    // A mask that the graph itself computes is not there yet.
    if (mask->op != GG_OP_NONE || mask->ne[1] != pass_tokens(ledger) || mask->ne[0] > ledger->cells) return;
    const size_t heading = E3_ALIGN(ledger->count * sizeof(struct view)),
                 seen_bytes = E3_ALIGN(2 * mask->ne[0]);
    size_t bytes = heading + seen_bytes;
    for (int i = 0; i < ledger->count; i++)
        bytes += view_length(ledger->shares[i]) * (4 + 2 * ledger->shares[i].tokens);
    if (!e3_reserve(&views->memory, bytes)) return;

    struct view *view = views->memory.data;
    char *seen = (char *)views->memory.data + heading, *next = seen + seen_bytes;
    for (int64_t i = 0, first_token = 0; i < ledger->count; first_token += ledger->shares[i++].tokens) {
        const int64_t tokens = ledger->shares[i].tokens, length = view_length(ledger->shares[i]);
        view[i] =
            (struct view){first_token, tokens, length, (int32_t *)next, (uint16_t *)(next + 4 * length)};
        next += length * (4 + 2 * tokens);
        if (!fill_view(ledger, mask, view + i, (uint16_t *)seen)) return;
    }
    views->usable = true;
}

void e3_narrow(const struct e3_views *views, int share, struct e3_attention *a) {
    const struct view *view = (const struct view *)views->memory.data + share;
    a->queries.data += view->first_token * a->queries.stride;
    a->queries.length = view->tokens;
    a->keys.length = a->values.length = view->length;
    a->mask = (const char *)view->mask;
    a->mask_stride = 2 * view->length;
    a->output += view->first_token * a->queries.heads * a->values.size;
    a->cells = view->cells;
}
