/* What the files of the reader share. */
#pragma once
#include <stdatomic.h>
#include <stdbool.h>

#include "../pages/location.h"
#include "read.h"

enum { FRAME_BYTES = PS_FRAME_PAGES * PS_PAGE };

typedef struct decoded decoded;

struct ps_data {
    atomic_size_t references;
    ps_seal seal;
    char *path;
    size_t slots, frames;
    uint32_t *places, *offsets;
    uint8_t *frame_pages;
    /* By frame, and guarded by the lock in decoded.c. */
    decoded **held;
    bool *decoded_before;
};

struct decoded {
    decoded *newer, *older;
    ps_data *data;
    uint32_t frame, users, period;
    uint32_t unserved; /* a bit for each page that nobody has taken */
    bool ready, lasting;
    _Alignas(16) uint8_t pages[FRAME_BYTES];
};

typedef enum {
    IF_HELD,        /* never make room for it */
    IF_SEEN_BEFORE, /* make room only if the frame was decoded before */
    ALWAYS,
    IF_ABSENT /* make room, and return nothing if another thread has it or is decoding it */
} claim;

/* Return a frame to copy from or, if it is not `ready`, to decode into. NULL leaves the caller on its own. */
decoded *decoded_claim(ps_data *data, uint32_t frame, claim when);
/* End a claim. `served` has a bit for each page taken. `intact` is false if decoding it failed. */
void decoded_release(decoded *entry, uint32_t served, bool intact);
void decoded_forget(ps_data *data);

/* Buffers and library contexts for one thread at a time. */
typedef struct {
    void *decoder, *cipher;
    uint8_t stored[PS_MOST_FRAME_BYTES], plain[PS_MOST_FRAME_BYTES], pages[FRAME_BYTES];
} workspace;

workspace *workspace_borrow(void);
void workspace_return(workspace *space);
int open_frame(workspace *space, const ps_seal *seal, uint32_t index, const uint8_t *stored, size_t length,
               uint8_t *out, size_t pages);

/* Move `count` pairs from index `from` down to follow the first `kept`. Returns how many are then kept. */
static inline size_t keep_pairs(uint64_t *locations, uint64_t *targets, size_t kept, size_t from, size_t count) {
    memmove(locations + kept, locations + from, count * sizeof *locations);
    memmove(targets + kept, targets + from, count * sizeof *targets);
    return kept + count;
}
