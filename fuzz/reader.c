/* Fuzz the reader and the layers against an array of bytes. The input damages the data object and chooses
   the requests. A request may find pages missing, but must never return a wrong byte.

   clang -O1 -g -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all -Inative \
       fuzz/reader.c $(find native -name "*.c") -o /tmp/fuzz-reader && /tmp/fuzz-reader -max_total_time=600 */
#define _GNU_SOURCE
#include <assert.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "serve/serve.h"

enum { SLOTS = 40, FRAMES = 4, PAGES = 24, SIZE = PAGES * PS_PAGE - 700, STORED_FRAME = 4, PACK = 1, COPY = 2 };

static const uint8_t *input, *input_end;
static uint8_t base[PAGES * PS_PAGE], model[PAGES * PS_PAGE], room[(PAGES + 2) * PS_PAGE];

static unsigned next(void) { return input < input_end ? *input++ : 0; }
static unsigned below(unsigned limit) { return (next() | next() << 8 | next() << 16) % limit; }

/* A stand-in codec: a frame is its index four times, and each page is filled with its slot. */
static int open_frame(const ps_seal *seal, uint32_t index, const uint8_t *stored, size_t length, uint8_t *out,
                      size_t pages) {
    static const uint8_t first_slots[FRAMES] = {0, 16, 17, 24};
    for (size_t i = 0; i < length; i++)
        if (stored[i] != index + seal->seed) return PS_MALFORMED;
    for (size_t page = 0; out && page < pages; page++) memset(out + page * PS_PAGE, first_slots[index] + page + 1, PS_PAGE);
    return 0;
}

static ps_data *damaged_data(int fd, uint8_t seed) {
    static const uint8_t live[] = {255, 255, 255, 255, 255}, frame_pages[FRAMES] = {16, 1, 7, 16};
    uint32_t places[SLOTS], offsets[FRAMES + 1];
    uint8_t bytes[FRAMES * 3 * STORED_FRAME];
    assert(!ps_table_expand(live, SLOTS, frame_pages, FRAMES, NULL, SLOTS, places, NULL));
    for (unsigned frame = 0; frame <= FRAMES; frame++) offsets[frame] = frame * 3 * STORED_FRAME;
    for (size_t i = 0; i < sizeof bytes; i++) bytes[i] = (uint8_t)(i / (3 * STORED_FRAME) + seed);
    for (unsigned flips = next() % 3; flips; flips--) bytes[next() % sizeof bytes] ^= (uint8_t)next();
    assert(write(fd, bytes, sizeof bytes - next() % 4 * 9) >= 0);
    char path[40];
    sprintf(path, "/proc/self/fd/%d", fd);
    return ps_data_new(&(ps_seal){.seed = seed}, path, places, SLOTS, frame_pages, offsets, FRAMES);
}

static void serve(ps_file *file, ps_request request) {
    int error;
    for (int attempts = 0; (error = ps_file_serve(file, &request)) == PS_MISSING; attempts++) {
        assert(attempts < PAGES && request.count && request.first + request.count <= PAGES);
        request.supplied = base + request.first * PS_PAGE;
    }
    assert(!error);
}

static void fold(ps_overlay *overlay, ps_layer *layer, ps_layer *under) {
    uint64_t runs[2 * PAGES];
    for (size_t i = 0, count = ps_layer_runs(layer, runs, PAGES); i < count; i++) {
        ssize_t got = pread(ps_layer_fd(layer), room, runs[2 * i + 1] * PS_PAGE, runs[2 * i] * PS_PAGE);
        assert(pwrite(ps_layer_fd(under), room, got, runs[2 * i] * PS_PAGE) == got);
    }
    ps_overlay_fold(overlay, layer);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static char stem[40];
    if (!*stem) ps_codec_load(open_frame, 1), sprintf(stem, "/dev/shm/fuzz-reader-%d", getpid());
    input = data, input_end = data + size;
    ps_decoded_limit(next() % 4 * PS_FRAME_PAGES * PS_PAGE);
    int fds[2] = {memfd_create("pack", 0), memfd_create("copy", 0)};
    ps_data *objects[2] = {damaged_data(fds[0], 1), damaged_data(fds[1], 101)};
    uint64_t locations[PAGES], originals[SLOTS], copies[SLOTS], copy_count = 0;
    for (unsigned page = 0, slot = 0; page < PAGES; page++) {
        unsigned choice = next();
        slot = choice < 128 ? slot + 1 : choice % (SLOTS + 2);
        locations[page] = choice % 16 == 15 ? PS_ZERO : (uint64_t)PACK << 32 | slot;
        memset(base + page * PS_PAGE, locations[page] ? slot + 1 : 0, PS_PAGE);
    }
    for (uint64_t slot = next() % SLOTS, step = 1 + next() % 4; slot < SLOTS; slot += step)
        originals[copy_count] = (uint64_t)PACK << 32 | slot, copies[copy_count++] = (uint64_t)COPY << 32 | slot;
    memcpy(model, base, sizeof model);

    ps_reader *reader = ps_reader_new();
    ps_image *image = ps_image_new(reader, PAGES, (uint64_t[]){0}, 1);
    ps_overlay *overlay = ps_overlay_new(stem, SIZE);
    ps_touches *touches = ps_touches_new();
    ps_file *file = ps_file_new(image, SIZE, overlay, touches);
    ps_layer *frozen = NULL, *layer;
    assert(!ps_touches_start(touches, 50));
    unsigned steps = 0;
    for (; input < input_end && steps < 60; steps++) {
        unsigned action = next() % 12, offset = next() % 2 ? below(SIZE + 9) : below(PAGES) * PS_PAGE;
        unsigned length = next() % 2 ? below(SIZE) : below(PAGES) * PS_PAGE;
        unsigned inside = offset > SIZE ? 0 : length < SIZE - offset ? length : SIZE - offset;
        if (action < 3) {
            serve(file, (ps_request){.kind = PS_READ, .offset = offset, .size = length, .data = room});
            assert(!inside || !memcmp(room + offset % PS_PAGE, model + offset, inside));
        } else if (action < 5) {
            uint8_t byte = action == 3 ? (uint8_t)next() : 0, *written = memset(malloc(inside), byte, inside);
            serve(file, (ps_request){action == 3 ? PS_WRITE : PS_WRITE_ZEROS, 0, offset, length, written, 0, 0, NULL});
            if (inside) memset(model + offset, byte, inside);
            free(written);
        } else if (action == 5 && (layer = ps_overlay_freeze(overlay))) {
            if (frozen && next() % 2) fold(overlay, layer, frozen);
            else frozen = layer;
        } else if (action == 6) ps_image_add(image, 0, locations, PAGES);
        else if (action == 7) ps_reader_add(reader, PACK, objects[0]);
        else if (action == 8) ps_reader_add(reader, COPY, objects[1]);
        else if (action == 9) assert(!ps_reader_set_copies(reader, originals, copies, copy_count));
        else if (action == 10) ps_image_read(image, offset / PS_PAGE, length / PS_PAGE, NULL);
        else ps_decoded_expire();
    }
    assert(ps_touches_stop(touches) <= 50);
    ps_file_free(file), ps_touches_free(touches), ps_overlay_free(overlay), ps_image_free(image), ps_reader_free(reader);
    for (int i = 0; i < 2; i++) ps_data_release(objects[i]), close(fds[i]);
    char path[60];
    for (unsigned number = 1; number <= steps; number++) sprintf(path, "%s.%u", stem, number), unlink(path);
    return 0;
}
