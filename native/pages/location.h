#pragma once
#include <string.h>

#include "pages.h"

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "snapstore needs a little-endian processor"
#endif

#define DEAD_PLACE UINT32_MAX

static inline uint32_t pack_of(uint64_t location) { return (uint32_t)(location >> 32); }
static inline uint32_t slot_of(uint64_t location) { return (uint32_t)location; }
static inline uint64_t locate(uint32_t pack, uint32_t slot) { return (uint64_t)pack << 32 | slot; }

static inline uint64_t load64(const uint8_t *bytes) {
    uint64_t value;
    memcpy(&value, bytes, sizeof value);
    return value;
}

static inline int is_zero_id(const uint8_t *id) { return !(load64(id) | load64(id + 8)); }

/* The index of the first of some sorted values that is at least `wanted`. */
static inline size_t first_not_below(const uint64_t *sorted, size_t count, uint64_t wanted) {
    size_t low = 0;
    while (low < count) {
        size_t middle = low + (count - low) / 2;
        if (sorted[middle] < wanted) low = middle + 1;
        else count = middle;
    }
    return low;
}
