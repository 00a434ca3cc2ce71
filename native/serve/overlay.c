/* A stack of layers. Each holds whole pages at their own offsets, and a bitmap of them. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "serve.h"

/* The bitmap is made in chunks as it is needed, so that a layer stays small over a large image. */
enum { CHUNK_WORDS = 64, CHUNK_PAGES = 64 * CHUNK_WORDS };

struct ps_layer {
    ps_layer *below;
    int fd;
    uint32_t number;
    size_t chunk_count;
    uint64_t *chunks[];
};

struct ps_overlay {
    pthread_mutex_t lock;
    char *stem;
    uint64_t size;
    ps_layer *top;
    uint32_t made;
    bool top_is_open, closed;
};

ps_overlay *ps_overlay_new(const char *stem, uint64_t size) {
    ps_overlay *overlay = calloc(1, sizeof *overlay);
    if (!overlay || !(overlay->stem = strdup(stem))) {
        free(overlay);
        return NULL;
    }
    overlay->size = size;
    pthread_mutex_init(&overlay->lock, NULL);
    return overlay;
}

static void free_layer(ps_layer *layer) {
    for (size_t i = 0; i < layer->chunk_count; i++) free(layer->chunks[i]);
    close(layer->fd);
    free(layer);
}

void ps_overlay_close(ps_overlay *overlay) {
    pthread_mutex_lock(&overlay->lock);
    for (ps_layer *layer; (layer = overlay->top); free_layer(layer)) overlay->top = layer->below;
    overlay->top_is_open = false;
    overlay->closed = true;
    pthread_mutex_unlock(&overlay->lock);
}

void ps_overlay_free(ps_overlay *overlay) {
    ps_overlay_close(overlay);
    pthread_mutex_destroy(&overlay->lock);
    free(overlay->stem);
    free(overlay);
}

static bool holds(const ps_layer *layer, uint64_t page) {
    const uint64_t *chunk = layer->chunks[page / CHUNK_PAGES];
    return chunk && chunk[page % CHUNK_PAGES / 64] >> page % 64 & 1;
}

static bool is_inside(const ps_overlay *overlay, uint64_t first, size_t count) {
    uint64_t pages = (overlay->size + PS_PAGE - 1) / PS_PAGE;
    return first <= pages && count <= pages - first;
}

/* The image's last page may be short. */
static size_t bytes_in(const ps_overlay *overlay, uint64_t first, size_t count) {
    uint64_t left = overlay->size - first * PS_PAGE;
    return left < count * PS_PAGE ? left : count * PS_PAGE;
}

static int transfer(int fd, bool writing, uint8_t *bytes, size_t length, uint64_t offset) {
    for (size_t done = 0; done < length;) {
        off_t at = (off_t)(offset + done);
        ssize_t moved = writing ? pwrite(fd, bytes + done, length - done, at) : pread(fd, bytes + done, length - done, at);
        if (moved < 0 && errno == EINTR) continue;
        if (moved <= 0) return moved ? errno : EIO;
        done += (size_t)moved;
    }
    return 0;
}

int ps_overlay_read(ps_overlay *overlay, uint64_t first, size_t count, uint8_t *held, uint8_t *out) {
    if (!is_inside(overlay, first, count)) return EINVAL;
    memset(held, 0, count);
    pthread_mutex_lock(&overlay->lock);
    int error = overlay->closed ? ESTALE : 0;
    for (const ps_layer *layer = overlay->top; layer && !error; layer = layer->below) {
        for (size_t i = 0, run; i < count && !error; i += run + 1) {
            for (run = 0; i + run < count && !held[i + run] && holds(layer, first + i + run); run++) held[i + run] = 1;
            if (!run || !out) continue;
            size_t length = bytes_in(overlay, first + i, run);
            memset(out + i * PS_PAGE + length, 0, run * PS_PAGE - length);
            error = transfer(layer->fd, false, out + i * PS_PAGE, length, (first + i) * PS_PAGE);
        }
    }
    pthread_mutex_unlock(&overlay->lock);
    return error;
}

static int open_layer(ps_overlay *overlay) {
    size_t chunk_count = overlay->size / PS_PAGE / CHUNK_PAGES + 1;
    ps_layer *layer = calloc(1, sizeof *layer + chunk_count * sizeof *layer->chunks);
    char *path;
    if (!layer || asprintf(&path, "%s.%u", overlay->stem, overlay->made + 1) < 0) {
        free(layer);
        return ENOMEM;
    }
    int fd = open(path, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    int error = fd < 0 || ftruncate(fd, (off_t)overlay->size) ? errno : 0;
    if (error && fd >= 0) {
        close(fd);
        unlink(path);
    }
    free(path);
    if (error) {
        free(layer);
        return error;
    }
    *layer = (ps_layer){overlay->top, fd, ++overlay->made, chunk_count};
    overlay->top = layer;
    overlay->top_is_open = true;
    return 0;
}

static int write_layer(ps_overlay *overlay, uint64_t first, size_t count, const uint8_t *pages) {
    ps_layer *layer = overlay->top;
    for (size_t i = first / CHUNK_PAGES; i <= (first + count - 1) / CHUNK_PAGES; i++)
        if (!layer->chunks[i] && !(layer->chunks[i] = calloc(CHUNK_WORDS, sizeof(uint64_t)))) return ENOMEM;
    int error = transfer(layer->fd, true, (uint8_t *)pages, bytes_in(overlay, first, count), first * PS_PAGE);
    for (uint64_t page = first; page < first + count && !error; page++)
        layer->chunks[page / CHUNK_PAGES][page % CHUNK_PAGES / 64] |= 1ull << page % 64;
    return error;
}

int ps_overlay_write(ps_overlay *overlay, uint64_t first, size_t count, const uint8_t *pages) {
    if (!count || !is_inside(overlay, first, count)) return EINVAL;
    pthread_mutex_lock(&overlay->lock);
    int error = overlay->closed ? ESTALE : overlay->top_is_open ? 0 : open_layer(overlay);
    if (!error) error = write_layer(overlay, first, count, pages);
    pthread_mutex_unlock(&overlay->lock);
    return error;
}

ps_layer *ps_overlay_freeze(ps_overlay *overlay) {
    pthread_mutex_lock(&overlay->lock);
    ps_layer *frozen = overlay->top_is_open ? overlay->top : NULL;
    overlay->top_is_open = false;
    pthread_mutex_unlock(&overlay->lock);
    return frozen;
}

uint32_t ps_layer_number(const ps_layer *layer) { return layer->number; }

int ps_layer_fd(const ps_layer *layer) { return layer->fd; }

size_t ps_layer_runs(const ps_layer *layer, uint64_t *runs, size_t room) {
    size_t found = 0;
    uint64_t end = UINT64_MAX;
    for (size_t chunk = 0; chunk < layer->chunk_count; chunk++) {
        for (size_t word = 0; layer->chunks[chunk] && word < CHUNK_WORDS; word++) {
            for (uint64_t bits = layer->chunks[chunk][word]; bits; bits &= bits - 1) {
                uint64_t page = chunk * CHUNK_PAGES + word * 64 + (uint64_t)__builtin_ctzll(bits);
                if (page != end && ++found <= room) runs[2 * found - 2] = page, runs[2 * found - 1] = 0;
                if (found <= room) runs[2 * found - 1]++;
                end = page + 1;
            }
        }
    }
    return found;
}

void ps_overlay_fold(ps_overlay *overlay, ps_layer *layer) {
    pthread_mutex_lock(&overlay->lock);
    ps_layer *below = layer->below, **link = &overlay->top;
    for (size_t i = 0; i < layer->chunk_count; i++) {
        if (!below->chunks[i]) below->chunks[i] = layer->chunks[i], layer->chunks[i] = NULL;
        for (size_t word = 0; layer->chunks[i] && word < CHUNK_WORDS; word++) below->chunks[i][word] |= layer->chunks[i][word];
    }
    while (*link != layer) link = &(*link)->below;
    *link = below;
    pthread_mutex_unlock(&overlay->lock);
    free_layer(layer);
}
