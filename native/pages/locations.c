/* Arrays of page numbers and locations. */
#include <stdlib.h>

#include "location.h"

void ps_count_up(uint64_t *out, size_t count, uint64_t first) {
    for (size_t i = 0; i < count; i++) out[i] = first + i;
}

int ps_sort(uint64_t *keys, uint64_t *values, size_t count) {
    uint64_t varying = 0;
    int sorted = 1;
    for (size_t i = 1; i < count; i++) {
        varying |= keys[i] ^ keys[0];
        sorted &= keys[i - 1] <= keys[i];
    }
    if (sorted) return 0;
    uint64_t *spare = malloc(2 * count * sizeof *spare);
    if (!spare) return PS_NO_MEMORY;
    uint64_t *from[2] = {keys, values}, *to[2] = {spare, spare + count};
    for (unsigned shift = 0; shift < 64; shift += 8) {
        if (!(varying >> shift & 0xFF)) continue;
        size_t starts[257] = {0};
        for (size_t i = 0; i < count; i++) starts[(from[0][i] >> shift & 0xFF) + 1]++;
        for (int digit = 0; digit < 256; digit++) starts[digit + 1] += starts[digit];
        for (size_t i = 0; i < count; i++) {
            size_t at = starts[from[0][i] >> shift & 0xFF]++;
            to[0][at] = from[0][i];
            to[1][at] = from[1][i];
        }
        for (int side = 0; side < 2; side++) {
            uint64_t *filled = to[side];
            to[side] = from[side];
            from[side] = filled;
        }
    }
    if (from[0] != keys) {
        memcpy(keys, from[0], count * sizeof *keys);
        memcpy(values, from[1], count * sizeof *values);
    }
    free(spare);
    return 0;
}

size_t ps_keep_from(uint64_t *keys, uint64_t *values, size_t count, uint64_t least) {
    size_t kept = 0;
    for (size_t i = 0; i < count; i++) {
        if (keys[i] < least) continue;
        keys[kept] = keys[i];
        values[kept++] = values[i];
    }
    return kept;
}

size_t ps_groups(const uint64_t *values, size_t count, unsigned shift, uint64_t *out) {
    size_t written = 0;
    for (size_t i = 0; i < count; i++)
        if (!written || out[written - 1] != values[i] >> shift) out[written++] = values[i] >> shift;
    return written;
}

void ps_take(const uint64_t *values, const uint64_t *indexes, size_t count, uint64_t base, uint64_t *out) {
    for (size_t i = 0; i < count; i++) out[i] = values[indexes[i] - base];
}

int64_t ps_put(uint64_t *values, const uint64_t *indexes, size_t count, uint64_t base, const uint64_t *in) {
    int64_t change = 0;
    for (size_t i = 0; i < count; i++) {
        uint64_t *value = values + (indexes[i] - base);
        change += (pack_of(in[i]) != 0) - (pack_of(*value) != 0);
        *value = in[i];
    }
    return change;
}

void ps_fill_unchanged(uint64_t *over, const uint64_t *under, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (over[i] == PS_UNCHANGED) over[i] = under[i];
}

size_t ps_differing(const uint64_t *a, const uint64_t *b, size_t count, uint64_t first, uint64_t *out) {
    size_t written = 0;
    for (size_t i = 0; i < count; i++)
        if (a[i] != b[i]) out[written++] = first + i;
    return written;
}

size_t ps_keep_differing_ids(const uint8_t *a, const uint8_t *b, size_t count, uint64_t *numbers) {
    size_t kept = 0;
    for (size_t i = 0; i < count; i++)
        if (memcmp(a + i * PS_ID, b + i * PS_ID, PS_ID)) numbers[kept++] = numbers[i];
    return kept;
}

size_t ps_stretches(const uint64_t *numbers, size_t count, uint64_t *out) {
    size_t written = 0;
    for (size_t i = 0; i < count; i++) {
        if (i && numbers[i] == numbers[i - 1] + 1) {
            out[2 * written - 1]++;
        } else {
            out[2 * written] = numbers[i];
            out[2 * written++ + 1] = 1;
        }
    }
    return written;
}

int ps_from_stretches(const uint32_t *pairs, size_t count, uint64_t limit, uint64_t *out) {
    for (uint64_t i = 0, end = 0; i < count; i++) {
        uint64_t first = pairs[2 * i], length = pairs[2 * i + 1];
        if (first < end || first + length > limit) return PS_MALFORMED;
        ps_count_up(out, length, first);
        out += length;
        end = first + length;
    }
    return 0;
}

size_t ps_keep_unflagged(uint64_t *values, const uint64_t *flags, size_t count) {
    size_t kept = 0;
    for (size_t i = 0; i < count; i++)
        if (!flags[i]) values[kept++] = values[i];
    return kept;
}

void ps_count_packs(const uint64_t *locations, size_t count, uint64_t *counts) {
    for (size_t i = 0, run; i < count; i += run) {
        for (run = 1; i + run < count && pack_of(locations[i + run]) == pack_of(locations[i]);) run++;
        counts[pack_of(locations[i])] += run;
    }
}

size_t ps_in_packs(const uint64_t *locations, size_t count, const uint8_t *chosen, uint64_t first, uint64_t *out) {
    size_t written = 0;
    for (size_t i = 0; i < count; i++)
        if (chosen[pack_of(locations[i])]) out[written++] = first + i;
    return written;
}

void ps_mark(const uint64_t *locations, size_t count, uint8_t *bits) {
    for (size_t i = 0; i < count; i++) {
        size_t pack = pack_of(locations[i]), slot = slot_of(locations[i]);
        if (pack) bits[(pack * PS_PACK_SLOTS + slot) / 8] |= (uint8_t)(1 << slot % 8);
    }
}
