#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>

#include "serve.h"

struct ps_touches {
    pthread_mutex_t lock;
    atomic_bool recording;
    uint64_t *pages;
    size_t count, most;
};

ps_touches *ps_touches_new(void) {
    ps_touches *touches = calloc(1, sizeof *touches);
    if (touches) pthread_mutex_init(&touches->lock, NULL);
    return touches;
}

void ps_touches_free(ps_touches *touches) {
    pthread_mutex_destroy(&touches->lock);
    free(touches->pages);
    free(touches);
}

int ps_touches_start(ps_touches *touches, size_t most) {
    uint64_t *pages = malloc((most + 1) * sizeof *pages);
    if (!pages) return PS_NO_MEMORY;
    pthread_mutex_lock(&touches->lock);
    free(touches->pages);
    touches->pages = pages;
    touches->count = 0;
    touches->most = most;
    touches->recording = true;
    pthread_mutex_unlock(&touches->lock);
    return 0;
}

void ps_touches_add(ps_touches *touches, uint64_t first, size_t count) {
    if (!touches->recording) return;
    pthread_mutex_lock(&touches->lock);
    for (size_t i = 0; touches->recording && i < count && touches->count < touches->most; i++)
        touches->pages[touches->count++] = first + i;
    pthread_mutex_unlock(&touches->lock);
}

size_t ps_touches_stop(ps_touches *touches) {
    pthread_mutex_lock(&touches->lock);
    touches->recording = false;
    size_t count = touches->count;
    pthread_mutex_unlock(&touches->lock);
    return count;
}

void ps_touches_take(ps_touches *touches, uint64_t *out) {
    pthread_mutex_lock(&touches->lock);
    for (size_t i = 0; i < touches->count; i++) out[i] = touches->pages[i];
    free(touches->pages);
    touches->pages = NULL;
    touches->count = 0;
    pthread_mutex_unlock(&touches->lock);
}
