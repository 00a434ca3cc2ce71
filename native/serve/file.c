#include "file.h"

#include <errno.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

enum { BATCH = 256 };

static uint8_t zeros[BATCH * PS_PAGE];

ps_file *ps_file_new(ps_image *image, uint64_t size, ps_overlay *overlay, ps_touches *touches) {
    ps_file *file = malloc(sizeof *file);
    if (file) *file = (ps_file){image, size, overlay, touches, false, PTHREAD_MUTEX_INITIALIZER};
    return file;
}

void ps_file_close(ps_file *file) { file->closed = true; }

void ps_file_free(ps_file *file) { free(file); }

/* The range that a request lacks only grows, so that supplying it again and again must end. */
static int note_missing(ps_request *request, uint64_t first, size_t count) {
    uint64_t end = first + count;
    if (request->count && request->first < first) first = request->first;
    if (request->count && request->first + request->count > end) end = request->first + request->count;
    request->first = first;
    request->count = end - first;
    request->supplied = NULL;
    return PS_MISSING;
}

static int read_image(ps_file *file, ps_request *request, uint64_t first, size_t count, uint8_t *out) {
    if (request->supplied && first >= request->first && first + count <= request->first + request->count) {
        memcpy(out, request->supplied + (first - request->first) * PS_PAGE, count * PS_PAGE);
        return 0;
    }
    ps_touches_add(file->touches, first, count);
    return ps_image_read(file->image, first, count, out) ? 0 : note_missing(request, first, count);
}

static int read_pages(ps_file *file, ps_request *request, uint64_t first, size_t count, uint8_t *out) {
    int outcome = 0;
    for (size_t done = 0; done < count; done += BATCH) {
        uint8_t held[BATCH] = {0};
        size_t some = count - done < BATCH ? count - done : BATCH;
        int error = file->overlay ? ps_overlay_read(file->overlay, first + done, some, held, out + done * PS_PAGE) : 0;
        if (error) return error;
        for (size_t i = 0, run; i < some; i += run + 1) {
            for (run = 0; i + run < some && !held[i + run];) run++;
            if (run && read_image(file, request, first + done + i, run, out + (done + i) * PS_PAGE)) outcome = PS_MISSING;
        }
    }
    return outcome;
}

/* Reaches the overlay in one call, so that no freeze falls inside it. */
static int write_bytes(ps_file *file, ps_request *request, uint64_t offset, uint64_t size, const uint8_t *data) {
    uint64_t first = offset / PS_PAGE, end = offset + size;
    size_t count = pages_touched(offset, size);
    if (offset % PS_PAGE == 0 && (end % PS_PAGE == 0 || end == file->size))
        return ps_overlay_write(file->overlay, first, count, data);
    uint8_t *pages = malloc(count * PS_PAGE);
    if (!pages) return ENOMEM;
    int error = offset % PS_PAGE ? read_pages(file, request, first, 1, pages) : 0;
    if (!error && end % PS_PAGE && end < file->size)
        error = read_pages(file, request, first + count - 1, 1, pages + (count - 1) * PS_PAGE);
    memcpy(pages + offset % PS_PAGE, data, size);
    if (!error) error = ps_overlay_write(file->overlay, first, count, pages);
    free(pages);
    return error;
}

/* A guest trims all its free space, most of which is zeros already. Those pages are left alone. */
static int write_zero_pages(ps_file *file, uint64_t first, uint64_t end) {
    int error = 0;
    for (; first < end && !error; first += BATCH) {
        uint8_t held[BATCH];
        uint64_t locations[BATCH];
        size_t some = end - first < BATCH ? end - first : BATCH;
        ps_image_locate(file->image, first, some, locations);
        error = ps_overlay_read(file->overlay, first, some, held, NULL);
        for (size_t i = 0, run; i < some && !error; i += run + 1) {
            for (run = 0; i + run < some && (held[i + run] || locations[i + run] != PS_ZERO);) run++;
            if (run) error = ps_overlay_write(file->overlay, first + i, run, zeros);
        }
    }
    return error;
}

/* An edge that is done leaves the request, so that it never lacks both ends of a wide range. */
static int write_zeros(ps_file *file, ps_request *request) {
    int error = 0;
    if (request->offset % PS_PAGE) {
        uint64_t rest = PS_PAGE - request->offset % PS_PAGE, head = rest < request->size ? rest : request->size;
        if ((error = write_bytes(file, request, request->offset, head, zeros))) return error;
        *request = (ps_request){.kind = PS_WRITE_ZEROS, .offset = request->offset + head, .size = request->size - head};
    }
    uint64_t end = request->offset + request->size, tail = request->size % PS_PAGE;
    if (tail) error = write_bytes(file, request, end - tail, tail, zeros);
    return error ? error : write_zero_pages(file, request->offset / PS_PAGE, end / PS_PAGE);
}

int ps_file_serve(ps_file *file, ps_request *request) {
    if (file->closed) return ESTALE;
    if (request->kind != PS_READ && !file->overlay) return EROFS;
    uint64_t left = request->offset < file->size ? file->size - request->offset : 0;
    if (request->size > left) request->size = left;
    if (!request->size) return 0;
    if (request->kind == PS_READ)
        return read_pages(file, request, request->offset / PS_PAGE, pages_touched(request->offset, request->size), request->data);
    pthread_mutex_lock(&file->writing);
    int outcome = request->kind == PS_WRITE ? write_bytes(file, request, request->offset, request->size, request->data)
                                            : write_zeros(file, request);
    pthread_mutex_unlock(&file->writing);
    return outcome;
}
