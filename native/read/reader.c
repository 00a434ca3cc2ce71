/* The packs and map segments that Python has loaded for an open snapshot. Both are kept in direct-mapped
   tables, which bounds their memory: one that was pushed out is missing until Python adds it again. */
#include <pthread.h>
#include <stdlib.h>

#include "data.h"

enum { MOST_PACKS = 4096, MOST_SEGMENTS = 2048, BATCH = 256 };

struct ps_reader {
    pthread_mutex_t lock; /* also guards its images' segments */
    struct {
        uint32_t number;
        ps_data *data;
    } packs[MOST_PACKS];
    uint64_t *originals, *copies;
    size_t copy_count;
};

typedef struct {
    uint64_t index, locations[PS_SEGMENT_PAGES];
} segment;

struct ps_image {
    ps_reader *reader;
    uint64_t pages;
    bool *occupied;
    size_t room;
    segment *segments[];
};

ps_reader *ps_reader_new(void) {
    ps_reader *reader = calloc(1, sizeof *reader);
    if (reader) pthread_mutex_init(&reader->lock, NULL);
    return reader;
}

void ps_reader_free(ps_reader *reader) {
    for (size_t i = 0; i < MOST_PACKS; i++) ps_data_release(reader->packs[i].data);
    pthread_mutex_destroy(&reader->lock);
    free(reader->originals);
    free(reader);
}

void ps_reader_add(ps_reader *reader, uint32_t pack, ps_data *data) {
    atomic_fetch_add(&data->references, 1);
    pthread_mutex_lock(&reader->lock);
    ps_data *replaced = reader->packs[pack % MOST_PACKS].data;
    reader->packs[pack % MOST_PACKS].number = pack;
    reader->packs[pack % MOST_PACKS].data = data;
    pthread_mutex_unlock(&reader->lock);
    ps_data_release(replaced);
}

static ps_data *acquire(ps_reader *reader, uint32_t pack) {
    pthread_mutex_lock(&reader->lock);
    ps_data *data = reader->packs[pack % MOST_PACKS].number == pack ? reader->packs[pack % MOST_PACKS].data : NULL;
    if (data) atomic_fetch_add(&data->references, 1);
    pthread_mutex_unlock(&reader->lock);
    return data;
}

int ps_reader_set_copies(ps_reader *reader, const uint64_t *originals, const uint64_t *copies, size_t count) {
    uint64_t *both = malloc((2 * count + 1) * sizeof *both);
    if (!both) return PS_NO_MEMORY;
    for (size_t i = 0; i < count; i++) both[i] = originals[i], both[count + i] = copies[i];
    pthread_mutex_lock(&reader->lock);
    free(reader->originals);
    reader->originals = both;
    reader->copies = both + count;
    reader->copy_count = count;
    pthread_mutex_unlock(&reader->lock);
    return 0;
}

void ps_reader_copies(ps_reader *reader, const uint64_t *locations, size_t count, uint64_t *copies) {
    pthread_mutex_lock(&reader->lock);
    for (size_t i = 0; i < count; i++) {
        size_t at = first_not_below(reader->originals, reader->copy_count, locations[i]);
        copies[i] = at < reader->copy_count && reader->originals[at] == locations[i] ? reader->copies[at] : 0;
    }
    pthread_mutex_unlock(&reader->lock);
}

static size_t read_packs(ps_reader *reader, uint64_t *locations, uint64_t *targets, size_t count, uint8_t *out,
                         bool keep) {
    size_t missing = 0;
    for (size_t i = 0, run; i < count; i += run) {
        uint32_t pack = pack_of(locations[i]);
        for (run = 1; pack && i + run < count && pack_of(locations[i + run]) == pack;) run++;
        if (locations[i] == PS_ZERO) {
            if (out) memset(out + targets[i] * PS_PAGE, 0, PS_PAGE);
            continue;
        }
        ps_data *data = pack ? acquire(reader, pack) : NULL;
        size_t left = data ? ps_data_read(data, NULL, locations + i, targets + i, run, out, keep) : run;
        ps_data_release(data);
        missing = keep_pairs(locations, targets, missing, i, left);
    }
    return missing;
}

/* Serve what can be served from copies. Returns the number of pairs left at the front. */
static size_t read_copies(ps_reader *reader, uint64_t *locations, uint64_t *targets, size_t count, uint8_t *out,
                          bool keep) {
    size_t left = 0;
    for (size_t start = 0; start < count; start += BATCH) {
        uint64_t copies[BATCH];
        size_t some = count - start < BATCH ? count - start : BATCH;
        ps_reader_copies(reader, locations + start, some, copies);
        for (size_t i = 0; i < some; i++) {
            uint64_t target = targets[start + i];
            if (copies[i] && !read_packs(reader, copies + i, &target, 1, out, keep)) continue;
            locations[left] = locations[start + i];
            targets[left++] = target;
        }
    }
    return left;
}

size_t ps_reader_read(ps_reader *reader, uint64_t *locations, uint64_t *targets, size_t count, uint8_t *out,
                      int keep) {
    /* Copies are taken one page at a time, which is only cheap if their frames stay decoded. */
    return read_packs(reader, locations, targets, read_copies(reader, locations, targets, count, out, true), out, keep);
}

ps_image *ps_image_new(ps_reader *reader, uint64_t pages, const uint64_t *occupied, size_t count) {
    size_t segments = pages / PS_SEGMENT_PAGES + 1, room = segments < MOST_SEGMENTS ? segments : MOST_SEGMENTS;
    ps_image *image = calloc(1, sizeof *image + room * sizeof *image->segments);
    bool *flags = calloc(segments, sizeof *flags);
    if (!image || !flags) {
        free(image);
        free(flags);
        return NULL;
    }
    *image = (ps_image){reader, pages, flags, room};
    for (size_t i = 0; i < count; i++)
        if (occupied[i] < segments) flags[occupied[i]] = true;
    return image;
}

void ps_image_free(ps_image *image) {
    for (size_t i = 0; i < image->room; i++) free(image->segments[i]);
    free(image->occupied);
    free(image);
}

void ps_image_add(ps_image *image, uint64_t index, const uint64_t *locations, size_t count) {
    segment *added = count <= PS_SEGMENT_PAGES ? malloc(sizeof *added) : NULL;
    if (!added) return;
    added->index = index;
    for (size_t i = 0; i < PS_SEGMENT_PAGES; i++) added->locations[i] = i < count ? locations[i] : PS_UNKNOWN;
    pthread_mutex_lock(&image->reader->lock);
    segment *replaced = image->segments[index % image->room];
    image->segments[index % image->room] = added;
    pthread_mutex_unlock(&image->reader->lock);
    free(replaced);
}

void ps_image_locate(ps_image *image, uint64_t first, size_t count, uint64_t *locations) {
    pthread_mutex_lock(&image->reader->lock);
    for (uint64_t page = first; page < first + count; page++) {
        uint64_t index = page / PS_SEGMENT_PAGES;
        const segment *known = image->segments[index % image->room];
        if (page >= image->pages) *locations++ = PS_UNKNOWN;
        else if (!image->occupied[index]) *locations++ = PS_ZERO;
        else *locations++ = known && known->index == index ? known->locations[page % PS_SEGMENT_PAGES] : PS_UNKNOWN;
    }
    pthread_mutex_unlock(&image->reader->lock);
}

int ps_image_read(ps_image *image, uint64_t first, size_t count, uint8_t *out) {
    for (size_t done = 0; done < count; done += BATCH) {
        uint64_t locations[BATCH], targets[BATCH];
        size_t some = count - done < BATCH ? count - done : BATCH;
        ps_image_locate(image, first + done, some, locations);
        ps_count_up(targets, some, done);
        if (ps_reader_read(image->reader, locations, targets, some, out, true)) return 0;
    }
    return 1;
}
