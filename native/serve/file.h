#pragma once
#include <pthread.h>
#include <stdatomic.h>

#include "serve.h"

struct ps_file {
    ps_image *image;
    uint64_t size;
    ps_overlay *overlay;
    ps_touches *touches;
    atomic_bool closed;
    pthread_mutex_t writing; /* a write to part of a page reads the rest of it first */
};

/* How many pages some bytes touch. */
static inline size_t pages_touched(uint64_t offset, uint64_t size) {
    return (offset % PS_PAGE + size + PS_PAGE - 1) / PS_PAGE;
}
