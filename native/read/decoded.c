/* Decoded frames, the least recently used leaving first.
 *
 * A page that was served now lies in the page cache or in a guest, and is seldom asked for again. So a
 * frame leaves as soon as all its pages were taken, unless it had to be decoded a second time. */
#include <pthread.h>
#include <stdlib.h>

#include "data.h"

enum { SPARE_ENTRIES = 32 };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t settled = PTHREAD_COND_INITIALIZER;
static decoded *newest, *oldest;
static size_t held_count, most_held = (64 << 20) / FRAME_BYTES;
static uint32_t period;
/* Faulting in fresh memory costs about as much as decoding into it. */
static decoded *spares[SPARE_ENTRIES];
static size_t spare_count;

static void unlink_entry(decoded *entry) {
    *(entry->newer ? &entry->newer->older : &newest) = entry->older;
    *(entry->older ? &entry->older->newer : &oldest) = entry->newer;
}

static void link_newest(decoded *entry) {
    entry->newer = NULL;
    entry->older = newest;
    entry->period = period;
    *(newest ? &newest->newer : &oldest) = entry;
    newest = entry;
}

static void drop(decoded *entry) {
    unlink_entry(entry);
    entry->data->held[entry->frame] = NULL;
    held_count--;
    if (spare_count < SPARE_ENTRIES) spares[spare_count++] = entry;
    else free(entry);
}

static decoded *make_room(ps_data *data, uint32_t frame) {
    for (decoded *entry = oldest, *next; entry && held_count >= most_held; entry = next) {
        next = entry->newer;
        if (!entry->users) drop(entry);
    }
    decoded *entry = spare_count ? spares[--spare_count] : malloc(sizeof *entry);
    if (!entry) return NULL;
    entry->data = data;
    entry->frame = frame;
    entry->users = 1;
    entry->unserved = (1u << data->frame_pages[frame]) - 1;
    entry->ready = false;
    entry->lasting = data->decoded_before[frame];
    link_newest(entry);
    held_count++;
    return data->held[frame] = entry;
}

decoded *decoded_claim(ps_data *data, uint32_t frame, claim when) {
    pthread_mutex_lock(&lock);
    decoded *entry;
    while ((entry = data->held[frame]) && !entry->ready && when != IF_ABSENT) pthread_cond_wait(&settled, &lock);
    if (entry && when == IF_ABSENT) {
        entry = NULL;
    } else if (entry) {
        entry->users++;
        unlink_entry(entry);
        link_newest(entry);
    } else if (when == IF_SEEN_BEFORE && !data->decoded_before[frame]) {
        data->decoded_before[frame] = true;
    } else if (when != IF_HELD) {
        entry = make_room(data, frame);
    }
    pthread_mutex_unlock(&lock);
    return entry;
}

void decoded_release(decoded *entry, uint32_t served, bool intact) {
    pthread_mutex_lock(&lock);
    if (!entry->ready) {
        entry->ready = true;
        entry->data->decoded_before[entry->frame] |= intact;
        pthread_cond_broadcast(&settled);
    }
    entry->unserved &= ~served;
    if (!--entry->users && (!intact || (!entry->unserved && !entry->lasting))) drop(entry);
    pthread_mutex_unlock(&lock);
}

void decoded_forget(ps_data *data) {
    pthread_mutex_lock(&lock);
    for (size_t frame = 0; frame < data->frames; frame++)
        if (data->held[frame]) drop(data->held[frame]);
    pthread_mutex_unlock(&lock);
}

void ps_decoded_limit(size_t bytes) {
    pthread_mutex_lock(&lock);
    most_held = bytes / FRAME_BYTES;
    pthread_mutex_unlock(&lock);
}

size_t ps_decoded_expire(void) {
    pthread_mutex_lock(&lock);
    size_t before = held_count;
    for (decoded *entry = oldest, *next; entry && entry->period != period; entry = next) {
        next = entry->newer;
        if (!entry->users) drop(entry);
    }
    period++;
    size_t dropped = before - held_count;
    pthread_mutex_unlock(&lock);
    return dropped;
}
