/* Locations as runs. docs/format.md, "Runs", specifies the bytes. */
#include <stdlib.h>

#include "location.h"

enum { ZEROS, UNCHANGED, ASCENDING, REPEATED, END = 0xFF };

typedef struct {
    uint32_t number;    /* encoding: the pack's place in this list of runs, plus 1 */
    uint32_t next_slot; /* slots are stored relative to the end of the pack's previous run */
} pack_state;

static uint8_t *put_varint(uint8_t *out, uint64_t value) {
    for (; value >= 0x80; value >>= 7) *out++ = (uint8_t)(value | 0x80);
    *out++ = (uint8_t)value;
    return out;
}

static int get_varint(const uint8_t **in, const uint8_t *end, uint64_t *value) {
    *value = 0;
    for (unsigned shift = 0; shift < 35 && *in < end; shift += 7) {
        uint8_t byte = *(*in)++;
        *value |= (uint64_t)(byte & 0x7F) << shift;
        if (byte < 0x80) return 1;
    }
    return 0;
}

/* How many locations, from the first, each exceed the one before by `step`. */
static size_t run_length(const uint64_t *locations, size_t count, uint64_t step) {
    size_t length = 1;
    while (length < count && length < 8 && locations[length] == locations[0] + length * step) length++;
    for (; length % 8 == 0 && length + 8 <= count; length += 8) {
        uint64_t differ = 0;
        for (size_t i = length; i < length + 8; i++) differ |= (locations[i] - locations[i - 1]) ^ step;
        if (differ) break;
    }
    while (length < count && locations[length] == locations[0] + length * step) length++;
    return length;
}

size_t ps_runs_bound(size_t count) { return count * (1 + 4 + PS_ID + 3) + 8; }

int64_t ps_runs_encode(const ps_packs *packs, const uint64_t *locations, size_t count, uint8_t *out) {
    pack_state *states = calloc((size_t)ps_packs_count(packs) + 1, sizeof *states);
    if (!states) return PS_NO_MEMORY;
    uint8_t *at = out;
    uint32_t named = 0;
    for (size_t i = 0, length; i < count; i += length) {
        uint32_t pack = pack_of(locations[i]), slot = slot_of(locations[i]);
        int repeats = !pack || (i + 1 < count && locations[i + 1] == locations[i]);
        length = run_length(locations + i, count - i, !repeats);
        int kind = pack ? (repeats ? REPEATED : ASCENDING) : (slot == PS_UNCHANGED ? UNCHANGED : ZEROS);
        at = put_varint(at, (uint64_t)length << 2 | kind);
        if (!pack) continue;
        pack_state *state = states + pack;
        at = put_varint(at, state->number);
        if (!state->number) {
            state->number = ++named;
            memcpy(at, ps_packs_id(packs, pack), PS_ID);
            at += PS_ID;
        }
        at = put_varint(at, (slot - state->next_slot) % PS_PACK_SLOTS);
        state->next_slot = slot + (repeats ? 1 : (uint32_t)length);
    }
    /* Never end on a zero, which could fill a page of its own that would then not be stored. */
    *at++ = END;
    free(states);
    return at - out;
}

static int decode(ps_packs *packs, const uint8_t *in, const uint8_t *end, int allow_unchanged,
                  uint64_t *locations, size_t count, pack_state *states) {
    size_t named = 0;
    while (count) {
        uint64_t head, place, gap, first, step = 0;
        if (!get_varint(&in, end, &head)) return PS_MALFORMED;
        size_t length = head >> 2;
        int kind = head & 3;
        if (!length || length > count || (kind == UNCHANGED && !allow_unchanged)) return PS_MALFORMED;
        if (kind == ZEROS || kind == UNCHANGED) {
            first = kind == ZEROS ? PS_ZERO : PS_UNCHANGED;
        } else {
            if (!get_varint(&in, end, &place) || place > named) return PS_MALFORMED;
            if (!place) {
                if (end - in < PS_ID) return PS_MALFORMED;
                place = ++named;
                states[place] = (pack_state){ps_packs_number(packs, in), 0};
                if (!states[place].number) return PS_NO_MEMORY;
                in += PS_ID;
            }
            if (!get_varint(&in, end, &gap) || gap >= PS_PACK_SLOTS) return PS_MALFORMED;
            uint32_t slot = (uint32_t)((states[place].next_slot + gap) % PS_PACK_SLOTS);
            step = kind == ASCENDING;
            if (step && slot + length > PS_PACK_SLOTS) return PS_MALFORMED;
            states[place].next_slot = slot + (step ? (uint32_t)length : 1);
            first = locate(states[place].number, slot);
        }
        for (size_t i = 0; i < length; i++, first += step) locations[i] = first;
        locations += length;
        count -= length;
    }
    return in < end && *in == END ? 0 : PS_MALFORMED;
}

int ps_runs_decode(ps_packs *packs, const uint8_t *in, size_t length, int allow_unchanged,
                   uint64_t *locations, size_t count) {
    pack_state *states = malloc((length / PS_ID + 1) * sizeof *states);
    if (!states) return PS_NO_MEMORY;
    int result = decode(packs, in, in + length, allow_unchanged, locations, count, states);
    free(states);
    return result;
}
