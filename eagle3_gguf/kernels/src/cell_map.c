// Gives each sequence the attention that plain decoding would give it in a KV cache of its own.
//
// llama.cpp puts a token in any free cell. So sequences interleave, a tree's accepted branch leaves holes,
// and a sliding window recycles cells. A view lists one sequence's cells in the order of their positions.
// Attention then reads no other cells, and sums in the same order whatever else has run.
//
// A view always holds exactly what the mask shows, so a wrong map could change nothing but the rounding.
#include <stdlib.h>
#include <string.h>

#include "backend.h"

#define MASKED 0xfc00  // This is -inf as a half.

struct e3_view {
    int64_t first_token, tokens;
    int64_t start, length;  // These are the places that it covers.
    int32_t *cells;         // It is NULL if every cell is at its own place.
    uint16_t *mask;
    size_t mask_stride;
};

// A cell's place is its token's position. During a pass, the new tokens' places are consecutive instead,
// because the nodes of a tree share positions.
struct e3_cell_map {
    struct e3_cell_map *next;
    const void *cache;             // These are the keys of the first layer that uses the mask.
    const struct gg_tensor *mask;  // It is NULL until this graph's views are cut.
    bool has_views;
    struct e3_growable views;
    int64_t cells;
    int32_t places[];
};

static int64_t pass_tokens(const struct e3_spans *spans) {
    int64_t tokens = 0;
    for (int i = 0; i < spans->count; i++) tokens += spans->each[i].tokens;
    return tokens;
}

static const uint16_t *mask_row(const struct gg_tensor *mask, int64_t token) {
    return (const uint16_t *)((const char *)mask->data + token * mask->nb[1]);
}

// Fails if the map does not give each visible cell a place of its own.
static bool fill_view(const struct e3_cell_map *map, struct e3_view *view, uint16_t *seen) {
    const struct gg_tensor *mask = map->mask;
    const int64_t cells = mask->ne[0];
    memset(seen, 0, 2 * cells);
    for (int64_t token = 0; token < view->tokens; token++) {
        const uint16_t *row = mask_row(mask, view->first_token + token);
        for (int64_t cell = 0; cell < cells; cell++) seen[cell] |= row[cell] ^ MASKED;
    }
    memset(view->cells, -1, 4 * view->length);
    int32_t any = 0;
    bool is_in_order = view->length <= cells;
    for (int32_t cell = 0; cell < cells; cell++) {
        if (!seen[cell]) continue;
        const int64_t place = map->places[cell] - view->start;
        if (place < 0 || place >= view->length || view->cells[place] >= 0) return false;
        view->cells[place] = any = cell;
        is_in_order &= place == cell;
    }
    if (is_in_order) {
        view->cells = NULL, view->mask = (uint16_t *)mask_row(mask, view->first_token),
        view->mask_stride = mask->nb[1];
        return true;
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

// A sequence can see no more places than there are cells, so with a sliding window its view starts late.
static struct e3_view extent_of(struct e3_span span, int64_t cells) {
    const int64_t start = E3_MAX(span.first_position - cells, 0) / E3_CHUNK * E3_CHUNK;
    const int64_t length =
        E3_CEIL(span.first_position + span.tokens - start, E3_CELL_MULTIPLE) * E3_CELL_MULTIPLE;
    return (struct e3_view){
        .tokens = span.tokens, .start = start, .length = length, .mask_stride = 2 * length};
}

static size_t view_bytes(struct e3_view view) { return view.length * (4 + 2 * view.tokens); }

static bool cut_views(struct e3_cell_map *map, const struct e3_spans *spans) {
    const int64_t cells = map->mask->ne[0];
    const size_t heading = E3_ALIGN(spans->count * sizeof(struct e3_view)), seen_bytes = E3_ALIGN(2 * cells);
    size_t bytes = heading + seen_bytes;
    for (int i = 0; i < spans->count; i++) bytes += view_bytes(extent_of(spans->each[i], cells));
    if (!e3_reserve(&map->views, bytes)) return false;

    struct e3_view *view = map->views.data;
    char *seen = (char *)map->views.data + heading, *next = seen + seen_bytes;
    for (int64_t i = 0, first_token = 0; i < spans->count; first_token += spans->each[i++].tokens, view++) {
        *view = extent_of(spans->each[i], cells);
        view->first_token = first_token, view->cells = (int32_t *)next,
        view->mask = (uint16_t *)(next + 4 * view->length);
        next += view_bytes(*view);
        if (!fill_view(map, view, (uint16_t *)seen)) return false;
    }
    return true;
}

// Returns the cells of the pass's tokens, from the node before `index` that stores their keys, or NULL.
static const int64_t *new_cells(const struct gg_cgraph *graph, int index, const struct gg_tensor *cache,
                                int64_t tokens) {
    while (index-- > 0) {
        const struct gg_tensor *node = graph->nodes[index], *cells = node->src[1];
        if (node->op != GG_OP_SET_ROWS || node->view_src != cache) continue;
        if (cells->op != GG_OP_NONE || cells->type != GG_TYPE_I64 || cells->ne[0] != tokens) return NULL;
        // A cache that keeps each sequence apart, as DeepSeek-V4's does, numbers its cells across them all.
        for (int64_t token = 0; token < tokens; token++)
            if (((const uint64_t *)cells->data)[token] >= (uint64_t)cache->ne[1]) return NULL;
        return cells->data;
    }
    return NULL;
}

static struct e3_cell_map *map_of(struct e3_cell_maps *maps, const struct gg_tensor *cache) {
    struct e3_cell_map *map = maps->first;
    while (map && (map->cache != cache->data || map->cells != cache->ne[1])) map = map->next;
    if (map || !(map = calloc(1, sizeof *map + 4 * cache->ne[1]))) return map;
    map->next = maps->first, map->cache = cache->data, map->cells = cache->ne[1];
    return maps->first = map;
}

const struct e3_view *e3_views_for(struct e3_cell_maps *maps, const struct gg_cgraph *graph, int index) {
    const struct e3_spans *spans = e3_selected.spans;
    const struct gg_tensor *node = graph->nodes[index], *mask = node->src[3];
    if (!spans || node->op != GG_OP_FLASH_ATTN_EXT) return NULL;
    struct e3_cell_map *map = maps->first;
    while (map && map->mask != mask) map = map->next;
    if (map) return map->has_views ? map->views.data : NULL;

    // A mask that the graph itself computes is not there yet.
    const struct gg_tensor *cache = node->src[1]->view_src;
    const int64_t tokens = pass_tokens(spans);
    if (!cache || mask->op != GG_OP_NONE || mask->ne[1] != tokens || mask->ne[0] > cache->ne[1]) return NULL;
    const int64_t *cells = new_cells(graph, index, cache, tokens);
    if (!cells || !(map = map_of(maps, cache))) return NULL;
    for (int64_t i = 0, token = 0; i < spans->count; i++)
        for (int32_t own = 0; own < spans->each[i].tokens; own++)
            map->places[cells[token++]] = spans->each[i].first_position + own;
    map->mask = mask;
    map->has_views = cut_views(map, spans);
    for (int64_t token = 0; token < tokens; token++) map->places[cells[token]] = e3_selected.positions[token];
    return map->has_views ? map->views.data : NULL;
}

void e3_narrow(const struct e3_view *views, int span, struct e3_attention *a) {
    const struct e3_view *view = views + span;
    a->queries.data += view->first_token * a->queries.stride;
    a->queries.length = view->tokens;
    a->keys.length = a->values.length = view->length;
    a->mask = (const char *)view->mask;
    a->mask_stride = view->mask_stride;
    a->output += view->first_token * a->queries.heads * a->values.size;
    a->cells = view->cells;
}

void e3_start_graph(struct e3_cell_maps *maps) {
    for (struct e3_cell_map *map = maps->first; map; map = map->next) map->mask = NULL;
}

void e3_free_cell_maps(struct e3_cell_maps *maps) {
    for (struct e3_cell_map *map; (map = maps->first); e3_free(map->views.data), free(map))
        maps->first = map->next;
}
