/* Runs of the index: entries of an 8-byte key and a value, sorted by key. They come from files that may
   be damaged. Any bytes are safe here, and can only give a wrong answer, which the caller checks. */
#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

#include "location.h"

enum { KEY = 8, ENTRY = KEY + PS_HIT, GUESSES = 3, BUFFERED = 8192 };

static uint64_t key_at(const uint8_t *bytes) { return __builtin_bswap64(load64(bytes)); }

/* Keys are hashes, so a key's size says about where it lies. */
static size_t guess(uint64_t key, size_t count) { return (size_t)((double)key * 0x1p-64 * (double)(count - 1)); }

static const uint8_t *find(const uint8_t *run, size_t count, uint64_t key) {
    size_t low = 0, high = count, at = guess(key, count);
    for (size_t tries = 0, step = 1; low < high; tries++) {
        uint64_t found = key_at(run + at * ENTRY);
        if (found == key) return run + at * ENTRY;
        if (found < key) low = at + 1;
        else high = at;
        size_t jump = tries < GUESSES ? 1 + guess(found < key ? key - found : found - key, count) : (step *= 2);
        at = found < key ? at + jump : at - jump;
        if (at < low || at >= high || step > count) at = low + (high - low) / 2, step = count + 1;
    }
    return NULL;
}

void ps_index_find(const uint8_t **runs, const uint64_t *counts, size_t run_count, const uint8_t *keys,
                   size_t count, uint8_t *hits) {
    memset(hits, 0, count * PS_HIT);
    for (size_t run = 0; run < run_count; run++) {
        for (size_t i = 0; counts[run] && i < count; i++) {
            if (i + 8 < count) __builtin_prefetch(runs[run] + guess(key_at(keys + (i + 8) * KEY), counts[run]) * ENTRY);
            const uint8_t *entry = is_zero_id(hits + i * PS_HIT) ? find(runs[run], counts[run], key_at(keys + i * KEY)) : NULL;
            if (entry) memcpy(hits + i * PS_HIT, entry + KEY, PS_HIT);
        }
    }
}

static int write_all(int fd, const uint8_t *bytes, size_t length) {
    for (ssize_t wrote; length; bytes += wrote, length -= (size_t)wrote)
        if ((wrote = write(fd, bytes, length)) <= 0) return wrote ? errno : EIO;
    return 0;
}

int ps_index_merge(const uint8_t **runs, uint64_t *counts, size_t run_count, int fd) {
    uint8_t *buffer = malloc(BUFFERED * ENTRY);
    int error = buffer ? 0 : ENOMEM;
    size_t held = 0;
    for (const uint8_t *last = NULL; !error;) {
        size_t least = run_count;
        for (size_t run = 0; run < run_count; run++)
            if (counts[run] && (least == run_count || key_at(runs[run]) < key_at(runs[least]))) least = run;
        if (least == run_count) break;
        if (!last || key_at(last) != key_at(runs[least])) memcpy(buffer + held++ * ENTRY, last = runs[least], ENTRY);
        runs[least] += ENTRY;
        counts[least]--;
        if (held == BUFFERED) error = write_all(fd, buffer, held * ENTRY), held = 0;
    }
    if (!error) error = write_all(fd, buffer, held * ENTRY);
    free(buffer);
    return error;
}
