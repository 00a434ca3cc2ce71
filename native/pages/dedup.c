/* The loops on either side of the index. */
#include "location.h"

enum { KEY = 8 };

size_t ps_unknown_keys(const uint8_t *ids, const uint64_t *locations, size_t count, uint8_t *keys) {
    size_t written = 0;
    for (size_t i = 0; i < count; i++)
        if (locations[i] == PS_UNKNOWN) memcpy(keys + KEY * written++, ids + i * PS_ID, KEY);
    return written;
}

int ps_candidates(ps_packs *packs, const uint8_t *hits, const uint64_t *locations, size_t count,
                  uint64_t *candidates) {
    for (size_t i = 0; i < count; i++) {
        candidates[i] = PS_ZERO;
        if (locations[i] != PS_UNKNOWN) continue;
        if (!is_zero_id(hits)) {
            uint32_t slot, pack = ps_packs_number(packs, hits);
            if (!pack) return PS_NO_MEMORY;
            memcpy(&slot, hits + PS_ID, sizeof slot);
            candidates[i] = locate(pack, slot);
        }
        hits += PS_HIT;
    }
    return 0;
}

size_t ps_confirm(const uint8_t *ids, const uint64_t *candidates, size_t count,
                  const uint8_t **tables, const uint32_t *slots, size_t packs, uint64_t *locations) {
    size_t unknown = 0;
    for (size_t i = 0; i < count; i++, ids += PS_ID) {
        if (locations[i] != PS_UNKNOWN) continue;
        uint32_t pack = pack_of(candidates[i]), slot = slot_of(candidates[i]);
        if (is_zero_id(ids))
            locations[i] = PS_ZERO;
        else if (pack < packs && tables[pack] && slot < slots[pack] &&
                 !memcmp(tables[pack] + (size_t)slot * PS_ID, ids, PS_ID))
            locations[i] = candidates[i];
        else
            unknown++;
    }
    return unknown;
}

size_t ps_index_pairs(const uint8_t *ids, size_t slots, uint32_t pack, uint64_t *keys,
                      uint64_t *locations) {
    size_t written = 0;
    for (uint32_t slot = 0; slot < slots; slot++, ids += PS_ID) {
        if (is_zero_id(ids)) continue;
        /* Big-endian, so that numeric order is the index's bytewise order. */
        keys[written] = __builtin_bswap64(load64(ids));
        locations[written++] = locate(pack, slot);
    }
    return written;
}

void ps_index_entries(const ps_packs *packs, const uint64_t *keys, const uint64_t *locations,
                      size_t count, uint8_t *entries) {
    for (size_t i = 0; i < count; i++, entries += KEY + PS_HIT) {
        uint64_t key = __builtin_bswap64(keys[i]);
        uint32_t slot = slot_of(locations[i]);
        memcpy(entries, &key, KEY);
        memcpy(entries + KEY, ps_packs_id(packs, pack_of(locations[i])), PS_ID);
        memcpy(entries + KEY + PS_ID, &slot, sizeof slot);
    }
}
