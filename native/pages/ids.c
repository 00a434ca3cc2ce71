/* Open-addressed tables from ids to non-zero values. */
#include <stdlib.h>

#include "location.h"

typedef struct {
    uint64_t low, high, value;
} entry;

struct ps_ids {
    entry *entries;
    size_t count;
    unsigned bits;
};

struct ps_packs {
    ps_ids *numbers;
    uint8_t *ids;
    size_t room;
};

static entry *probe(const ps_ids *table, uint64_t low, uint64_t high) {
    /* The ids of one writer's packs differ only in their last bytes, so both halves count. */
    size_t at = (low ^ __builtin_bswap64(high)) * 0x9E3779B97F4A7C15u >> (64 - table->bits);
    for (;; at = (at + 1) & (((size_t)1 << table->bits) - 1)) {
        entry *found = table->entries + at;
        if (!found->value || (found->low == low && found->high == high)) return found;
    }
}

static int grow(ps_ids *table) {
    ps_ids larger = {calloc((size_t)2 << table->bits, sizeof(entry)), table->count, table->bits + 1};
    if (!larger.entries) return PS_NO_MEMORY;
    for (size_t i = 0; i < (size_t)1 << table->bits; i++) {
        entry old = table->entries[i];
        if (old.value) *probe(&larger, old.low, old.high) = old;
    }
    free(table->entries);
    *table = larger;
    return 0;
}

/* The id's value, which becomes `value` if it had none; 0 when memory runs out. */
static uint64_t find_or_add(ps_ids *table, const uint8_t *id, uint64_t value) {
    if (table->count >= (size_t)3 << (table->bits - 2) && grow(table)) return 0;
    entry *found = probe(table, load64(id), load64(id + 8));
    if (!found->value) {
        *found = (entry){load64(id), load64(id + 8), value};
        table->count++;
    }
    return found->value;
}

ps_ids *ps_ids_new(void) {
    ps_ids *table = malloc(sizeof *table);
    if (!table) return NULL;
    *table = (ps_ids){calloc(64, sizeof(entry)), 0, 6};
    if (table->entries) return table;
    free(table);
    return NULL;
}

void ps_ids_free(ps_ids *table) {
    if (table) free(table->entries);
    free(table);
}

size_t ps_ids_count(const ps_ids *table) { return table->count; }

int ps_ids_add(ps_ids *table, const uint8_t *ids, size_t count, uint64_t first) {
    for (size_t i = 0; i < count; i++, ids += PS_ID)
        if (!is_zero_id(ids) && !find_or_add(table, ids, first + i)) return PS_NO_MEMORY;
    return 0;
}

size_t ps_ids_find(const ps_ids *table, const uint8_t *ids, size_t count, uint64_t *locations) {
    size_t unknown = 0;
    for (size_t i = 0; i < count; i++, ids += PS_ID) {
        if (locations[i] != PS_UNKNOWN) continue;
        uint64_t found;
        if (is_zero_id(ids)) locations[i] = PS_ZERO;
        else if ((found = probe(table, load64(ids), load64(ids + 8))->value)) locations[i] = found;
        else unknown++;
    }
    return unknown;
}

int64_t ps_ids_assign(ps_ids *table, const uint8_t *ids, const uint8_t *pages, size_t count,
                      uint64_t *locations, uint64_t next, size_t room, uint8_t *new_ids,
                      uint8_t *new_pages) {
    size_t copied = 0;
    for (size_t i = 0; i < count && copied < room; i++) {
        if (locations[i] != PS_UNKNOWN) continue;
        locations[i] = find_or_add(table, ids + i * PS_ID, next + copied);
        if (!locations[i]) return PS_NO_MEMORY;
        if (locations[i] != next + copied) continue;
        memcpy(new_ids + copied * PS_ID, ids + i * PS_ID, PS_ID);
        memcpy(new_pages + copied++ * PS_PAGE, pages + i * PS_PAGE, PS_PAGE);
    }
    return (int64_t)copied;
}

ps_packs *ps_packs_new(void) {
    ps_packs *packs = calloc(1, sizeof *packs);
    if (packs && (packs->numbers = ps_ids_new())) return packs;
    free(packs);
    return NULL;
}

void ps_packs_free(ps_packs *packs) {
    ps_ids_free(packs->numbers);
    free(packs->ids);
    free(packs);
}

uint32_t ps_packs_count(const ps_packs *packs) { return (uint32_t)packs->numbers->count; }

uint32_t ps_packs_number(ps_packs *packs, const uint8_t *id) {
    size_t count = packs->numbers->count;
    if (count == packs->room) {
        uint8_t *ids = realloc(packs->ids, (2 * count + 16) * PS_ID);
        if (!ids) return 0;
        packs->ids = ids;
        packs->room = 2 * count + 16;
    }
    uint64_t number = find_or_add(packs->numbers, id, count + 1);
    if (number == count + 1) memcpy(packs->ids + count * PS_ID, id, PS_ID);
    return (uint32_t)number;
}

const uint8_t *ps_packs_id(const ps_packs *packs, uint32_t number) {
    return packs->ids + (size_t)(number - 1) * PS_ID;
}
