/* Fuzz the C that reads stored bytes, and the hash paths against each other.

   clang -O1 -g -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all -Inative \
       fuzz/pages.c $(find native -name "*.c") -o /tmp/fuzz-pages && /tmp/fuzz-pages -max_total_time=600 */
#include <assert.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>

#include "read/read.h"

static void runs(const uint8_t *data, size_t size, size_t count) {
    ps_packs *packs = ps_packs_new();
    uint64_t *first = malloc(8 * count), *second = malloc(8 * count);
    if (ps_runs_decode(packs, data, size, 1, first, count) == 0) {
        uint8_t *encoded = malloc(ps_runs_bound(count));
        int64_t length = ps_runs_encode(packs, first, count, encoded);
        assert(ps_runs_decode(packs, encoded, (size_t)length, 1, second, count) == 0);
        assert(!memcmp(first, second, 8 * count));
        uint8_t *bits = calloc(ps_packs_count(packs) + 1, PS_PACK_SLOTS / 8);
        ps_mark(first, count, bits);
        assert(ps_sort(first, second, count) == 0);
        for (size_t i = 1; i < count; i++) assert(first[i - 1] <= first[i]);
        free(bits);
        free(encoded);
    }
    free(first);
    free(second);
    ps_packs_free(packs);
}

static void table(const uint8_t *data, size_t size, size_t slots) {
    size_t live_bytes = (slots + 7) / 8;
    if (size < live_bytes) return;
    size_t frames = size - live_bytes;
    uint64_t *live = malloc(8 * slots), *planned = malloc(8 * slots), *ends = malloc(8 * slots);
    size_t count = ps_set_bits(data, slots, 0, live);
    uint8_t *live_ids = calloc(count, PS_ID), *ids = malloc(slots * PS_ID);
    uint32_t *places = malloc(4 * slots);
    if (ps_table_expand(data, slots, data + live_bytes, frames, live_ids, count, places, ids) == 0) {
        assert(ps_plan_frames(places, slots, live, count, planned, ends) == (int64_t)frames);
        for (size_t i = 0; i < count; i++)
            assert(places[live[i]] % PS_FRAME_PAGES < data[live_bytes + places[live[i]] / PS_FRAME_PAGES]);
    }
    free(live), free(planned), free(ends), free(live_ids), free(ids), free(places);
}

static void hashes(const uint8_t *data, size_t size, size_t count) {
    uint8_t key[32] = {1}, *pages = calloc(count, PS_PAGE), *expected = malloc(count * PS_ID), *ids = malloc(count * PS_ID);
    for (size_t i = 0; i < size && count; i++) pages[i * 1031 % (count * PS_PAGE)] = data[i];
    ps_hash_pages(PS_PORTABLE, key, pages, count, expected);
    for (int path = PS_AVX2; path <= PS_AVX512; path++) {
        if (!ps_path_runs(path)) continue;
        ps_hash_pages(path, key, pages, count, ids);
        assert(!memcmp(ids, expected, count * PS_ID));
    }
    free(pages), free(expected), free(ids);
}

static void frame(const uint8_t *data, size_t size, size_t pages) {
    static uint64_t (*checksum)(const void *, size_t, uint64_t);
    if (!checksum) {
        assert(ps_codec_load(NULL, 0));
        *(void **)&checksum = dlsym(dlopen("libxxhash.so.0", RTLD_NOW), "XXH3_64bits_withSeed");
    }
    uint8_t *in = malloc(size + 12), *out = malloc(pages * PS_PAGE);
    memcpy(in, "\x28\xB5\x2F\xFD", 4);
    memcpy(in + 4, data, size);
    uint64_t sum = __builtin_bswap64(checksum(in, size + 4, 0));
    memcpy(in + 4 + size, &sum, sizeof sum);
    assert(ps_open_frame(&(ps_seal){0}, 0, in, size + 12, out, pages) != PS_NO_MEMORY);
    assert(ps_open_frame(&(ps_seal){.encrypted = 1}, 0, in, size + 12, out, pages) == PS_MALFORMED);
    free(in), free(out);
}

static void index_runs(const uint8_t *data, size_t size, size_t cut) {
    enum { ENTRY = 8 + PS_HIT };
    size_t entries = size / ENTRY, first = entries ? cut % entries : 0;
    const uint8_t *runs[2] = {data, data + first * ENTRY};
    uint64_t counts[2] = {first, entries - first};
    uint8_t *hits = malloc(size / 8 * PS_HIT + 1);
    ps_index_find(runs, counts, 2, data, size / 8, hits);
    static int null;
    if (!null) null = open("/dev/null", O_WRONLY);
    assert(!ps_index_merge(runs, counts, 2, null) && !counts[0] && !counts[1]);
    free(hits);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    if (size < 3) return 0;
    size_t count = (size_t)(data[1] | data[2] << 8) % (PS_PACK_SLOTS + 1);
    if (data[0] == 0xFF) hashes(data + 3, size - 3, count % 20);
    else if (data[0] >= 0xC0) frame(data + 3, size - 3, 1 + count % PS_FRAME_PAGES);
    else if (data[0] >= 0xA0) index_runs(data + 3, size - 3, count);
    else if (data[0] % 2) runs(data + 3, size - 3, count);
    else table(data + 3, size - 3, count);
    return 0;
}
