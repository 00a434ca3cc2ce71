/* Where a pack's slots lie among its frames. */
#include "location.h"

static int bit(const uint8_t *bits, size_t index) { return bits[index / 8] >> index % 8 & 1; }

int ps_table_expand(const uint8_t *live, size_t slots, const uint8_t *frame_pages, size_t frames,
                    const uint8_t *live_ids, size_t live_count, uint32_t *places, uint8_t *ids) {
    size_t frame = 0, index = 0, taken = 0;
    for (size_t slot = 0; slot < slots; slot++) {
        if (!bit(live, slot)) {
            places[slot] = DEAD_PLACE;
            if (ids) memset(ids + slot * PS_ID, 0, PS_ID);
            continue;
        }
        if (frame == frames || taken == live_count) return PS_MALFORMED;
        if (!frame_pages[frame] || frame_pages[frame] > PS_FRAME_PAGES) return PS_MALFORMED;
        places[slot] = (uint32_t)(frame * PS_FRAME_PAGES + index);
        if (ids) memcpy(ids + slot * PS_ID, live_ids + taken * PS_ID, PS_ID);
        taken++;
        if (++index == frame_pages[frame]) frame++, index = 0;
    }
    return frame == frames && taken == live_count ? 0 : PS_MALFORMED;
}

size_t ps_set_bits(const uint8_t *bits, size_t count, uint64_t first, uint64_t *out) {
    size_t written = 0;
    for (size_t i = 0; i < count; i++)
        if (bit(bits, i)) out[written++] = first + i;
    return written;
}

void ps_slot_ids(const uint8_t *ids, const uint64_t *locations, size_t count, const uint64_t *targets,
                 uint8_t *out) {
    for (size_t i = 0; i < count; i++)
        memcpy(out + targets[i] * PS_ID, ids + (size_t)slot_of(locations[i]) * PS_ID, PS_ID);
}

int64_t ps_plan_frames(const uint32_t *places, size_t slots, const uint64_t *locations, size_t count,
                       uint64_t *frames, uint64_t *ends) {
    int64_t written = 0;
    for (size_t i = 0; i < count; i++) {
        size_t slot = slot_of(locations[i]);
        if (slot >= slots || places[slot] == DEAD_PLACE) return PS_MALFORMED;
        uint64_t frame = places[slot] / PS_FRAME_PAGES;
        if (!written || frames[written - 1] != frame) frames[written++] = frame;
        ends[written - 1] = i + 1;
    }
    return written;
}
