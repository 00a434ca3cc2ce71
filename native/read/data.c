/* The pages of one data object. Nothing records which frames its file holds: a hole fails the frame's
   check just as damage does, and both are reported as missing. */
#define _GNU_SOURCE
#include "data.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

enum { NOT_OPENED = -2 };

/* Where one call gets its frames from. The file is opened for each call, since the cache may replace it. */
typedef struct {
    ps_data *data;
    const ps_fetched *fetched;
    workspace *space;
    int fd;
    uint64_t data_from, data_until; /* a stretch of the file that has no hole */
} source;

static void *duplicate(const void *from, size_t bytes) {
    void *to = malloc(bytes + 1);
    return to && bytes ? memcpy(to, from, bytes) : to;
}

ps_data *ps_data_new(const ps_seal *seal, const char *path, const uint32_t *places, size_t slots,
                     const uint8_t *frame_pages, const uint32_t *offsets, size_t frames) {
    ps_data *data = malloc(sizeof *data);
    if (!data) return NULL;
    *data = (ps_data){
        .references = 1,
        .seal = *seal,
        .path = path ? strdup(path) : NULL,
        .slots = slots,
        .places = duplicate(places, slots * sizeof *places),
        .offsets = duplicate(offsets, (frames + 1) * sizeof *offsets),
        .frame_pages = duplicate(frame_pages, frames),
        .held = calloc(frames + 1, sizeof *data->held),
        .decoded_before = calloc(frames + 1, sizeof *data->decoded_before),
    };
    if ((data->path || !path) && data->places && data->offsets && data->frame_pages && data->held && data->decoded_before) {
        data->frames = frames;
        return data;
    }
    ps_data_release(data);
    return NULL;
}

void ps_data_release(ps_data *data) {
    if (!data || atomic_fetch_sub(&data->references, 1) > 1) return;
    decoded_forget(data);
    free(data->path);
    free(data->places);
    free(data->offsets);
    free(data->frame_pages);
    free(data->held);
    free(data->decoded_before);
    free(data);
}

static bool has_workspace(source *from) { return from->space || (from->space = workspace_borrow()); }

static void close_source(source *from) {
    if (from->space) workspace_return(from->space);
    if (from->fd >= 0) close(from->fd);
}

/* Reading a hole would fill the page cache with zeros, far ahead of it too. */
static bool is_written(source *from, uint64_t start, uint64_t end) {
    if (start < from->data_from || end > from->data_until) {
        off_t hole = lseek(from->fd, (off_t)start, SEEK_HOLE);
        from->data_from = start;
        from->data_until = hole >= 0 ? (uint64_t)hole : errno == ENXIO ? start : UINT64_MAX;
    }
    return end <= from->data_until;
}

/* Check a frame and, unless `out` is NULL, decode it. */
static bool load(source *from, uint32_t frame, uint8_t *out) {
    const ps_data *data = from->data;
    const ps_fetched *fetched = from->fetched;
    uint64_t start = data->offsets[frame], length = data->offsets[frame + 1] - start;
    size_t pages = data->frame_pages[frame];
    if (length > PS_MOST_FRAME_BYTES || !has_workspace(from)) return false;
    if (fetched && start >= fetched->start && start + length <= fetched->start + fetched->length)
        return !open_frame(from->space, &data->seal, frame, fetched->bytes + (start - fetched->start), length, out, pages);
    if (from->fd == NOT_OPENED) from->fd = data->path ? open(data->path, O_RDONLY | O_CLOEXEC | O_NONBLOCK) : -1;
    return from->fd >= 0 && is_written(from, start, start + length) &&
           pread(from->fd, from->space->stored, length, (off_t)start) == (ssize_t)length &&
           !open_frame(from->space, &data->seal, frame, from->space->stored, length, out, pages);
}

static uint32_t place_of(const ps_data *data, uint64_t location) {
    return slot_of(location) < data->slots ? data->places[slot_of(location)] : DEAD_PLACE;
}

static bool warm(source *from, uint32_t frame) {
    decoded *entry = decoded_claim(from->data, frame, IF_ABSENT);
    bool intact = !entry || load(from, frame, entry->pages);
    if (entry) decoded_release(entry, 0, intact);
    return intact;
}

/* Serve locations that all lie in one frame. */
static bool serve(source *from, uint32_t frame, const uint64_t *locations, const uint64_t *targets, size_t count,
                  uint8_t *out, bool keep) {
    ps_data *data = from->data;
    bool whole = count == data->frame_pages[frame];
    uint32_t served = 0;
    for (size_t i = 0; i < count; i++) {
        uint32_t index = place_of(data, locations[i]) % PS_FRAME_PAGES;
        whole &= index == i && targets[i] == targets[0] + i;
        served |= 1u << index;
    }
    decoded *entry = decoded_claim(data, frame, !keep ? IF_HELD : whole ? IF_SEEN_BEFORE : ALWAYS);
    if (!entry && whole) return load(from, frame, out + targets[0] * PS_PAGE);
    if (!entry && !has_workspace(from)) return false;
    uint8_t *pages = entry ? entry->pages : from->space->pages;
    bool intact = (entry && entry->ready) || load(from, frame, pages);
    for (size_t i = 0; i < count && intact; i++)
        memcpy(out + targets[i] * PS_PAGE, pages + place_of(data, locations[i]) % PS_FRAME_PAGES * PS_PAGE, PS_PAGE);
    if (entry) decoded_release(entry, served, intact);
    return intact;
}

size_t ps_data_read(ps_data *data, const ps_fetched *fetched, uint64_t *locations, uint64_t *targets,
                    size_t count, uint8_t *out, int keep) {
    source from = {data, fetched, NULL, NOT_OPENED, 0, 0};
    size_t missing = 0;
    for (size_t i = 0, run; i < count; i += run) {
        uint32_t frame = place_of(data, locations[i]) / PS_FRAME_PAGES;
        for (run = 1; i + run < count && place_of(data, locations[i + run]) / PS_FRAME_PAGES == frame;) run++;
        if (frame < data->frames && (out ? serve(&from, frame, locations + i, targets + i, run, out, keep) : warm(&from, frame)))
            continue;
        missing = keep_pairs(locations, targets, missing, i, run);
    }
    close_source(&from);
    return missing;
}

size_t ps_data_absent(ps_data *data, uint64_t *frames, size_t count) {
    source from = {data, NULL, NULL, NOT_OPENED, 0, 0};
    size_t absent = 0;
    for (size_t i = 0; i < count; i++)
        if (frames[i] >= data->frames || !load(&from, (uint32_t)frames[i], NULL)) frames[absent++] = frames[i];
    close_source(&from);
    return absent;
}
